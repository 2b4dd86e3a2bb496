"""Quantised safetensors give the values that their makers' code gives, through every call."""

import functools
import json
import os

import numpy as np
import paddle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tensorhaul
from tensorhaul import DType, UnsupportedError
from tensorhaul._common.values.dtypes import NUMPY
from tensorhaul._quantization.parts import values_of as table_of

from support import assert_same, bytes_read, floats, run_python
from support.quantized import (
    CASES,
    fp8,
    gguf_values,
    random_blocks,
    save_as_fp8,
    tiny_llama,
    write_gguf,
)
from support.servers import Server
from support.shell import run

pytestmark = [
    pytest.mark.xdist_group("quantisers"),
    pytest.mark.filterwarnings("ignore::Warning:torch"),
    pytest.mark.filterwarnings("ignore:.*zero points are ambiguous"),  # they are random here
]
# The schemes that their makers decode straight to bfloat16.
ROUNDED = ("NVFP4", "MXFP4A16", "MXFP8A16")


@functools.cache
def case(name):
    return CASES[name]()


def values_of(source, **options):
    return tensorhaul.load(source, dequantize=True, **options)


@pytest.mark.parametrize("name", CASES)
def test_bit_for_bit(name, tmp_path, system):
    made = case(name)
    loaded = values_of(made.write(tmp_path), framework="torch", dtype=made.values.dtype)
    assert made.values.dtype is torch.float32 or name in ROUNDED
    assert list(loaded) == [f"layer.{made.name}", "norm"]
    assert_same({"w": loaded[f"layer.{made.name}"]}, {"w": made.values})
    assert len(tensorhaul.load(tmp_path)) == len(made.parts) + 1


@pytest.mark.parametrize("name", [*CASES, "Q4_K", "Q5_1"])
def test_any_slice(name, tmp_path):
    if name in CASES:
        source, key = case(name).write(tmp_path), f"layer.{case(name).name}"
    else:
        source, key = write_gguf(tmp_path / "m", {"w": (name, random_blocks(name, (3, 5), 3))}), "w"
    with tensorhaul.open(source, dequantize=True) as checkpoint:
        whole, lazy = checkpoint[key], checkpoint.lazy()[key]

        @given(basic_indices(whole.shape), st.booleans())
        @settings(max_examples=25)
        def check(index, is_transposed):
            assert_same({"w": checkpoint.slice(key)[index]}, {"w": whole[index]})
            if is_transposed:
                assert_same({"w": lazy[index].T.read()}, {"w": whole[index].T})

        check()


def test_every_framework_and_route(tmp_path, framework):
    made = case("fp8-edges")
    folder = made.write(tmp_path / "m", dtype="bfloat16")
    expected = {"layer.weight": made.values.bfloat16(), "norm": torch.ones(3)}
    options = {"framework": framework, "dequantize": True}
    assert_same(tensorhaul.load(folder, **options), expected)
    assert_same(dict(tensorhaul.stream(folder, **options)), expected)
    with Server({f"m/{f.name}": f.read_bytes() for f in folder.iterdir()}) as server:
        assert_same(tensorhaul.load(f"{server.url}/m/", **options), expected)
    options |= {"select": "layer.weight", "rename": {"layer.weight": "w"}}
    for dtype in (torch.float32, torch.float16):  # not by way of the config's
        assert_same(tensorhaul.load(folder, dtype=dtype, **options), {"w": made.values.to(dtype)})
    part = tensorhaul.load(folder, split=1, group=tensorhaul.Rank(1, 4), **options)
    assert_same(part, {"w": expected["layer.weight"][:, 75:150]})


def test_load_into(tmp_path):
    made = case("gptq-shuffled")
    folder, (rows, columns) = made.write(tmp_path, dtype="float16"), made.values.shape
    options = {"select": "layer.*", "rename": {"layer.": ""}}
    ours = torch.nn.Linear(columns, rows, bias=False)
    with pytest.raises(tensorhaul.NoMatchError, match="dequantize=True"):
        tensorhaul.load_into(ours, folder, **options)
    tensorhaul.load_into(ours, folder, dequantize=True, **options)
    assert_same(ours.state_dict(), {"weight": made.values})
    twin = paddle.nn.Linear(columns, rows, bias_attr=False)
    tensorhaul.load_into(twin, folder, dequantize=True, convention="torch", **options)
    assert_same(twin.state_dict(), {"weight": made.values.T})


@pytest.mark.heavy
def test_a_slice_reads_only_its_blocks(tmp_path):
    blocks = ("Q4_0", random_blocks("Q4_0", (4096,), 64))
    sources = (
        fp8((4096, 1024)).write(tmp_path),
        write_gguf(tmp_path / "m", {"layer.weight": blocks}),
    )
    for source in sources:
        with tensorhaul.open(source, dequantize=True, io="read") as checkpoint:
            checkpoint.slice("layer.weight")[0]
            before = bytes_read()
            checkpoint.slice("layer.weight")[1000:1100]
            assert 100_000 < bytes_read() - before < 150_000


def test_what_is_not_quantised_is_left_alone(path):
    tensors = {"a.weight": np.arange(4), "a.scale": floats(1), "b.scales": floats(2)}
    tensorhaul.save(tensors, path)
    for source in (path, path.read_bytes(), tensors):
        assert_same(values_of(source), tensors)


def test_settings_in_the_quantisers_own_file(tmp_path):
    made = case("gptq-4")
    folder = made.write(tmp_path / "m", quantization_config=None, model_type="llama")
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    tensorhaul.convert(folder, tmp_path / "plain/", dequantize=True)
    assert sorted(os.listdir(tmp_path / "plain")) == ["config.json", "model.safetensors"]
    assert_same(tensorhaul.load(tmp_path / "plain", select="l*"), {"layer.weight": made.values})


def test_gptq_v2_adds_nothing_to_its_zeros(tmp_path):
    made = case("gptq-8")
    parts = made.parts | {"qzeros": (made.parts["qzeros"].view(torch.uint8) + 1).view(torch.int32)}
    made._replace(settings=made.settings | {"format": "gptq_v2"}, parts=parts).write(tmp_path)
    assert_same(values_of(tmp_path, select="l*"), {"layer.weight": made.values})


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("fp8", None, "no config.json beside it has a quantization_config"),
        ("fp8", {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("fp8", {"weight_block_size": [0, 1]}, "weight_block_size"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("gptq-4", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "marlin"),
        ("W4A16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("W4A16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_an_unknown_scheme_is_refused(name, changes, cause, tmp_path):
    made = case(name)
    made._replace(settings=changes and made.settings | changes).write(tmp_path)
    with pytest.raises(UnsupportedError, match=f"{cause}.*dequantize=False"):
        values_of(tmp_path)
    assert "not decoded" in run("inspect", tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "parts", "cause"),
    [
        ("fp8", {"weight_block_size": [64, 64]}, {}, r"F8_E4M3 \[256, 384\].* do not fit"),
        ("fp8", {"weight_block_size": None}, {}, "do not fit"),
        ("fp8", {}, {"weight_scale_inv": None}, "no weight_scale_inv"),
        ("fp8", {}, {"weight_scale": torch.ones(2, 3)}, "does not explain"),
        ("fp8", {}, {"pre_quant_scale": torch.ones(384)}, "does not explain"),
        ("gptq-4", {"bits": 8}, {}, "words do not hold"),
        ("gptq-4", {}, {"g_idx": torch.full((192,), 6)}, "do not fit"),
        ("gptq-4", {"quant_method": "awq"}, {}, "words do not hold"),
        ("W4A16_ASYM", {}, {"weight_zero_point": None}, "no weight_zero_point"),
        ("W4A16", {}, {"weight_shape": torch.tensor([136, -256])}, "do not"),
        ("nf4", {}, {"weight.absmax": torch.ones(3)}, "do not fit"),
    ],
)
def test_a_weight_that_does_not_fit_fails_alone(name, changes, parts, cause, tmp_path):
    made = case(name)
    parts = {name: part for name, part in (made.parts | parts).items() if part is not None}
    made._replace(settings=made.settings | changes, parts=parts).write(tmp_path)
    assert list(values_of(tmp_path, select="norm")) == ["norm"]
    with pytest.raises(UnsupportedError, match=f"'layer.weight': .*{cause}"):
        values_of(tmp_path)


def test_groups_that_cannot_be_told_apart(tmp_path):
    made = case("W4A16")
    (four,) = made.settings["config_groups"].values()
    eight = four | {"weights": four["weights"] | {"num_bits": 8}}
    twin = four | {"weights": four["weights"] | {"group_size": 130}}
    for other, target in [(eight, "Conv"), (twin, "re:.*mlp"), (twin, "Conv")]:
        groups = {"a": four, "b": other | {"targets": [target]}}
        made._replace(settings=made.settings | {"config_groups": groups}).write(tmp_path)
        if (other, target) != (twin, "Conv"):
            assert_same(values_of(tmp_path, select="l*"), {"layer.weight": made.values})
    with pytest.raises(UnsupportedError, match="several of the config's groups"):
        values_of(tmp_path)


def test_the_commands(tmp_path):
    made = case("W4A16")
    folder, plain = made.write(tmp_path / "m", model_type="llama", dtype="float16"), tmp_path / "p"
    found = run("inspect", folder, "--json")["quantization"]
    assert found["parameters"] == 136 * 256 + 3
    assert found["schemes"]["INT4"]["bits_per_weight"] == pytest.approx(4.25, abs=0.01)
    run("convert", folder, plain, "--dequantize", "--dtype", "bfloat16")
    config = json.loads((plain / "config.json").read_text())
    assert config == {"model_type": "llama", "dtype": "bfloat16"}
    assert_same(tensorhaul.load(plain, select="l*"), {"layer.weight": made.values.bfloat16()})
    original = {"layer.weight": floats(136, 256), "norm": np.ones(3, np.float32)}
    tensorhaul.save(original, plain)
    error = np.linalg.norm(made.values.numpy() - floats(136, 256)) / np.linalg.norm(
        floats(136, 256)
    )
    shown = " ".join(run("diff", folder, plain, "--dequantize", status=1).split())
    assert f"relative RMS error {error:.3g}" in shown


def test_transformers_loads_a_conversion(tmp_path):
    import transformers

    save_as_fp8(model := tiny_llama(), tmp_path, (32, 64))
    run("convert", tmp_path, tmp_path, "--dequantize", "--force")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(loaded.state_dict(), model.state_dict())


def test_a_conversion_is_bounded(tmp_path):
    blocks = np.tile(random_blocks("Q4_K", (64,), 32), (200, 1))  # 400 MiB of values
    source = write_gguf(tmp_path / "m.gguf", {"w": ("Q4_K", blocks)})
    code = "print(growth(lambda: tensorhaul.convert(*sys.argv[1:])))"
    target = tmp_path / "m.safetensors"
    assert int(run_python(code, source, target)) < 128
    expected = gguf_values(write_gguf(source, {"w": ("Q4_K", blocks[:64])}))
    assert_same({"w": tensorhaul.open(target).slice("w")[-64:]}, expected)


def test_awq_with_scaled_activations_is_refused(tmp_path):
    made = case("awq")
    made._replace(parts=made.parts | {"act.scales": torch.ones(72)}).write(tmp_path)
    with pytest.raises(UnsupportedError, match="scales an activation"):
        values_of(tmp_path)


@pytest.mark.parametrize("dtype", [DType.F8_E4M3, DType.F8_E8M0, DType.F4])
def test_tables_equal_ml_dtypes(dtype):
    expected = np.arange(1 << dtype.bits, dtype="u1").view(NUMPY[dtype]).astype("f4")
    assert table_of(dtype).tobytes() == expected.tobytes()


def test_conversions_that_would_mislead(tmp_path):
    source = write_gguf(tmp_path / "m.gguf", {"w": ("Q4_0", random_blocks("Q4_0", (2,), 1))})
    assert "read, not written" in run("convert", source, source, "--force", status=2)
    assert list(gguf_values(source)) == ["w"]
    made = case("gptq-4")
    for name in ("a", "b"):
        (made.write(tmp_path / name) / "quantize_config.json").write_text("{}")
    tensorhaul.save({"v": floats(1)}, tmp_path / "a" / "value_head.safetensors")
    with pytest.warns(RuntimeWarning) as caught:
        tensorhaul.convert(tmp_path / "a", tmp_path / "b", dequantize=True)
    said = " ".join(str(warning.message) for warning in caught)
    assert "'value_head.safetensors', which is left out" in said
    assert "b/quantize_config.json does not describe" in said


def test_plain_weights_beside_a_quantised_config_warn(tmp_path):
    file = case("fp8").write(tmp_path / "a") / "model.safetensors"
    expected = values_of(file)
    tensorhaul.convert(file, tmp_path / "elsewhere.safetensors", dequantize=True)
    with pytest.warns(RuntimeWarning, match="the config beside it says"):
        tensorhaul.convert(file, file, dequantize=True)
    assert_same(tensorhaul.load(file), expected)


def test_a_selection_that_loses_scales_warns(tmp_path):
    source, target = case("fp8").write(tmp_path / "a"), tmp_path / "b"
    with pytest.warns(RuntimeWarning, match="without their scales, .*weight_scale_inv"):
        tensorhaul.convert(source, target, select="*weight")
    assert "without their" in run("convert", source, target, "--force", "--select", "*weight")
    # None of these warns.
    tensorhaul.convert(source, tmp_path / "c", select="*weight", dequantize=True)
    tensorhaul.convert(source, tmp_path / "d", rename={"_inv$": ""})
    tensorhaul.convert(source, tmp_path / "e", select="*_inv")
