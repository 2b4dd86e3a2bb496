"""What a cast leaves alone, and says so."""

import io

import numpy as np
import pytest

import tensorhaul

from support import assert_same, floats, sample

SCHEMES = {
    "fp8": {"l.weight": "F8_E4M3", "l.weight_scale_inv": "F32", "l.input_scale": "F32"},
    "another shard": {"l.weight_scale": "F32"},
    "experts": {"e.up_proj": "F8_E4M3", "e.up_proj_scale": "F32"},
    "fused": {"e.w13_weight": "F8_E4M3", "e.w13_input_scale": "F32"},
    "gptq": {"l.qweight": "I32", "l.qzeros": "I32", "l.scales": "F16"},
    "mlx": {"l.weight": "U32", "l.scales": "F16", "l.biases": "F16"},
    "packed": {"l.weight_packed": "U8", "l.weight_global_scale": "F32"},
    "nf4": {"l.weight": "U8", "l.weight.absmax": "F32", "l.weight.nested_quant_map": "F32"},
    "nf4 in floats": {"l.weight.absmax": "F32", "l.weight": "F16"},
    "int8": {"l.weight": "I8", "l.SCB": "F32"},
    "mistral": {"l.weight": "F8_E4M3", "l.qscale_weight": "F32", "l.qscale_act": "F32"},
    "deepseek": {"l.weight": "F8_E4M3", "l.scale": "F32"},
    "static experts": {"e.up": "F8_E4M3", "e.up_activation_scale": "F32"},
    "modelopt's experts": {"e.up": "U8", "e.up_weight_scale_2": "F32", "e.up_input_scale": "F32"},
    "paddle": {"l.quant_weight": "I8", "l.quant_scale": "F32"},
    "aqlm": {"l.codes": "I16", "l.codebooks": "F16", "l.scales": "F16"},
    "only the cache": {"a.k_proj.k_scale": "F32", "a.v_proj.v_scale": "F32"},
}
PLAIN = ["l.bias", "norm.scale", "logit_scale", "p.weight", "p.weight_scale", "attn.k_scale"]


def written(tensors):
    tensorhaul.save(tensors, file := io.BytesIO(), dtype="bf16")
    return tensorhaul.load(file.getvalue())


ROUTES = {
    "load": lambda data: tensorhaul.load(data, dtype="bf16"),
    "glob": lambda data: tensorhaul.load(data, dtype={"*": "bf16"}),
    "open": lambda data: dict(tensorhaul.open(data, dtype="bf16")),
    "stream": lambda data: dict(tensorhaul.stream(data, dtype="bf16", max_memory=8)),
    "save": lambda data: written(tensorhaul.load(data)),
    "one by one": lambda data: written(tensorhaul.stream(data)),
    "convert": lambda data: written(tensorhaul.open(data)),
    "handle": lambda data: tensorhaul.load(tensorhaul.dumps(tensorhaul.open(data, dtype="bf16"))),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_scales_stay_and_the_rest_is_cast(scheme, route):
    kept = {name: sample(dtype, (4, 2)) for name, dtype in SCHEMES[scheme].items()}
    plain = dict.fromkeys(PLAIN, floats(4))
    with pytest.warns(RuntimeWarning, match="quantised") as caught:
        got = ROUTES[route](tensorhaul.dumps(kept | plain))
    assert len(caught) == 1
    assert_same(got, kept | {name: array.astype("bfloat16") for name, array in plain.items()})


def test_a_selected_scale_is_known_by_its_weight_in_another_shard(tmp_path):
    tensors = {"l.qweight": sample("I32", (2,)), "l.scales": floats(2)}
    tensorhaul.save(tensors, tmp_path, max_shard_size=1)
    with pytest.warns(RuntimeWarning, match="quantised"):
        assert tensorhaul.load(tmp_path, dtype="f16", select="*.scales")["l.scales"].dtype == "f4"


def test_an_exact_name_casts_a_scale():
    data = tensorhaul.dumps({"l.weight": sample("I8", (2,)), "l.weight_scale": floats(1)})
    assert tensorhaul.load(data, dtype={"l.weight_scale": "f16"})["l.weight_scale"].dtype == "f2"


def test_a_scale_that_came_before_its_weight_is_named():
    with pytest.warns(RuntimeWarning, match="'l.scales' came before"):
        written(iter([("l.scales", floats(2)), ("l.weight", sample("U32", (2,)))]))


@pytest.mark.parametrize("call", [tensorhaul.load, tensorhaul.open, tensorhaul.stream])
def test_an_exact_rule_that_cannot_apply_says_so(call):
    tensors = {"step": np.array([3]), "w": sample("F8_E5M2", (2,))}
    with pytest.warns(RuntimeWarning, match="dtype names 'w'") as caught:
        got = dict(call(tensorhaul.dumps(tensors), dtype={"w": "f32", "s*": "f32"}))
        assert tensorhaul.dumps(tensors, dtype={"w": "f32"}) == tensorhaul.dumps(tensors)
    assert len(caught) == 2
    assert_same(got, tensors)


def test_the_caches_scales_are_told_from_learnt_ones_by_their_pair():
    cache = dict.fromkeys(["a.k_scale", "a.v_scale"], floats(1))
    learnt = dict.fromkeys(["b.q_scale", "b.k_scale"], floats(1))
    with pytest.warns(RuntimeWarning, match="quantised"):
        got = tensorhaul.load(tensorhaul.dumps(cache | learnt), dtype="f16")
    assert_same(got, cache | {name: array.astype("f2") for name, array in learnt.items()})
