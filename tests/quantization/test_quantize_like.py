"""`quantize_like=`, against the makers' own quantisers."""

import itertools
import json
import types

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import tensorhaul
from tensorhaul._api.convert import _reported
from tensorhaul._quantization import bands, encoder

from support import floats, quantized, run_python
from support.architectures import disturb
from support.quantized import CASES, write_model
from support.shell import run

pytestmark = pytest.mark.filterwarnings("ignore:.*are carried over")
CALIBRATED = {"gptq": "GPTQModel", "awq": "AutoAWQ", "nf4": "bitsandbytes", "fp4": "bitsandbytes"}
WRITTEN = [name for name in CASES if name.partition("-")[0] not in CALIBRATED]


@pytest.fixture(autouse=True, params=["one band", "many bands"])
def band_size(request, monkeypatch):
    """With many, nothing is kept either, and the scales of tall tiles take a pass of their own."""
    if request.param == "many bands":
        monkeypatch.setattr(bands, "_VALUES", 2000)
        monkeypatch.setattr(bands, "_MOST_VALUES", 1000)
        monkeypatch.setattr(encoder, "Latest", lambda room: bands.Latest(0))


def stored(folder):
    return tensorhaul.load(folder, "torch")


def assert_same_bytes(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        as_bytes = [t.contiguous().reshape(-1).view(torch.uint8) for t in (ours[name], tensor)]
        assert torch.equal(*as_bytes), name


def tuned(*shape):
    """With a block of zeros."""
    weight = torch.tensor(floats(*shape, seed=5)) / 30
    weight[..., :128, :128][..., : shape[-2] // 2 + 28, : shape[-1] // 2] = 0
    return weight


def requantized(folder, tensors, **options):
    report = tensorhaul.convert(tensors, folder / "out", quantize_like=folder / "base", **options)
    return stored(folder / "out"), report


@pytest.mark.parametrize("name", WRITTEN)
def test_every_scheme(name, tmp_path):
    case = CASES[name]()
    base = case.write(tmp_path / "base")
    for dtype in ("float32", "bfloat16"):
        tensorhaul.convert(base, tmp_path / "plain", dequantize=True, dtype={"layer.*": dtype})
        result, report = requantized(tmp_path, tmp_path / "plain")
        assert_same_bytes(result, stored(base))
        assert report == tensorhaul.QuantizationReport(0, {}, [f"layer.{case.name}"])
    configs = [json.loads((f / "config.json").read_text()) for f in (base, tmp_path / "out")]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]

    weight = tuned(*case.values.shape)
    source = {f"layer.{case.name}": weight, "norm": torch.zeros(3, dtype=torch.float16)}
    result, report = requantized(tmp_path, source, max_shard_size=3000, checksums=True)
    outlines = [{n: (t.dtype, t.shape) for n, t in ts.items()} for ts in (result, stored(base))]
    assert outlines[0] == outlines[1]
    values = tensorhaul.load(tmp_path / "out", "torch", dequantize=True)[f"layer.{case.name}"]
    assert report.error == pytest.approx(((values - weight).norm() / weight.norm()).item(), 1e-4)
    assert 0 < report.error < {"W2A16": 0.6, "W3A16": 0.3}.get(name, 0.16)
    assert not values[weight == 0].any()


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
@pytest.mark.parametrize("shape", [(256, 384), (3, 256, 256)])
def test_fp8_has_the_bits_of_transformers(shape, scale_fmt, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)
    maker = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    write_model(tmp_path / "base", maker.convert({"a.weight": torch.ones(shape)}), config.to_dict())
    source = {"a.weight": tuned(*shape).bfloat16()}
    assert_same_bytes(requantized(tmp_path, source)[0], maker.convert(source))


def compressed(preset, weight, **changes):
    """The settings, the tensors and the decoded values of compressed-tensors' own rounding."""
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors.base import compress_module
    from compressed_tensors.quantization import utils

    scheme = q.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = q.QuantizationArgs(**scheme.weights.model_dump() | changes)
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    layer.requires_grad_(False).weight.data = weight.clone()
    q.initialize_module_for_quantization(layer, scheme)
    whole = None
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = whole = utils.generate_gparam(weight.min(), weight.max())
    rows, groups = (*layer.weight_scale.shape, 1)[:2]
    tiles = weight.reshape(rows, -1, groups, weight.shape[1] // groups)
    scale, zero = utils.calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments, whole)
    layer.weight_scale.data = scale.reshape(layer.weight_scale.shape)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data = zero.reshape(layer.weight_scale.shape)
    compress_module(layer)
    config = q.QuantizationConfig(config_groups={"group_0": scheme}, format=scheme.format)
    tensors = {f"a.{n}": t for n, t in layer.state_dict().items() if not n.startswith("input")}
    return tensors, config.model_dump(mode="json")


PRESETS = ["W2A16", "W3A16", "W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC"]
PRESETS += ["FP8_BLOCK", "NVFP4", "MXFP4A16", "MXFP8A16"]


@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors(preset, tmp_path):
    weight = tuned(256, 256)
    write_model(tmp_path / "base", *compressed(preset, torch.tensor(floats(256, 256))))
    assert_same_bytes(requantized(tmp_path, {"a.weight": weight})[0], compressed(preset, weight)[0])

    # In bfloat16 it rounds its steps too.
    weight = weight.bfloat16()
    write_model(tmp_path / "base", *compressed(preset, weight + 1))
    theirs = write_model(tmp_path / "theirs", *compressed(preset, weight))
    values = tensorhaul.load(theirs, "torch", dequantize=True)["a.weight"]
    their_error = (values - weight.float()).norm() / weight.float().norm()
    assert requantized(tmp_path, {"a.weight": weight})[1].error <= their_error * 1.001


def test_model_optimizer(tmp_path):
    script = f"""
        import sys, torch, safetensors.torch
        sys.path.insert(0, {str(quantized.ORACLES)!r})
        from modelopt.torch.export.quant_utils import to_quantized_weight
        from modelopt.torch.quantization.qtensor import NVFP4QTensor

        torch.manual_seed(0)
        for name in ("old", "new"):
            weight = torch.randn(64, 96).bfloat16()
            weight[0, :32] = 0
            codes, scale, whole = NVFP4QTensor.quantize(weight, 16)
            largest = weight.abs().max().float() / 448
            parts = {{
                "plain": {{"a.weight": weight}},
                "NVFP4": {{"a.weight": codes._quantized_data, "a.weight_scale": scale,
                           "a.weight_scale_2": whole}},
                "FP8": {{"a.weight": to_quantized_weight(weight, largest, "fp8"),
                         "a.weight_scale": largest}},
            }}
            for kind, tensors in parts.items():
                safetensors.torch.save_file(tensors, f"{{name}}-{{kind}}.safetensors")
    """
    if bands._VALUES == 2000:
        pytest.skip("Model Optimizer is slow to import")
    run_python(script, cwd=tmp_path)
    for kind in ("NVFP4", "FP8"):
        base = write_model(tmp_path / "base", stored(tmp_path / f"old-{kind}.safetensors"))
        settings = json.dumps({"quantization": {"quant_algo": kind}})
        (base / "hf_quant_config.json").write_text(settings)
        result, _ = requantized(tmp_path, tmp_path / "new-plain.safetensors")
        assert_same_bytes(result, stored(tmp_path / f"new-{kind}.safetensors"))
        assert (tmp_path / "out/hf_quant_config.json").read_text() == settings


def test_a_factor_that_layers_share_stays_shared(tmp_path):
    tensors, settings = compressed("NVFP4", tuned(64, 64))
    names = ["attn.q_proj", "attn.k_proj", "other.v_proj"]
    base = {layer + name[1:]: tensor for layer in names for name, tensor in tensors.items()}
    plain = tensorhaul.load(write_model(tmp_path / "base", base, settings), dequantize=True)

    def factors(*gains):
        source = {name: plain[name] * gain for name, gain in zip(sorted(plain), gains, strict=True)}
        result, _ = requantized(tmp_path, source)
        old = tensors["a.weight_global_scale"].item()
        return [round(old / result[f"{name}.weight_global_scale"].item(), 3) for name in names]

    assert factors(2, 4, 2) == [4, 4, 2]
    assert factors(1, 0.5, 1) == [1, 1, 1]


def test_experts_with_fused_scales(tmp_path):
    base = {"experts.gate_up_proj_scale_inv": torch.rand(2, 4, 1)}
    for name in (f"experts.{n}.{p}.weight" for n in range(2) for p in ("w1", "w3")):
        base[name] = quantized.fp8_codes(8, 4)
    write_model(tmp_path / "base", base, {"quant_method": "fp8", "weight_block_size": [4, 4]})
    plain = tensorhaul.load(tmp_path / "base", "torch", dequantize=True)
    plain["experts.1.w1.weight"] *= 100
    result, report = requantized(tmp_path, plain)
    assert result.keys() == base.keys()
    assert list(report.errors) == ["experts.1.w1.weight"]
    values = tensorhaul.load(tmp_path / "out", "torch", dequantize=True)
    torch.testing.assert_close(values, plain, rtol=0.07, atol=0.1)


@pytest.mark.parametrize("name", ["gptq-4", "awq", "nf4"])
def test_other_schemes_name_their_tool(name, tmp_path):
    base = CASES[name]().write(tmp_path / "base")
    with pytest.raises(tensorhaul.UnsupportedError, match=CALIBRATED[name.partition("-")[0]]):
        requantized(tmp_path, base)


def test_what_does_not_fit_is_named(tmp_path):
    base = CASES["fp8"]().write(tmp_path / "base")
    source = {"layer.weight": tuned(256, 384), "norm": torch.ones(3)}
    with pytest.raises(tensorhaul.NoMatchError, match=r"lacks 'more'.*it lacks 'norm'"):
        requantized(tmp_path, {"layer.weight": source["layer.weight"], "more": torch.ones(1)})
    with pytest.raises(ValueError, match=r"'layer.weight' is F32 \(384, 256\)"):
        requantized(tmp_path, source | {"layer.weight": tuned(384, 256)})
    for value in (np.nan, -np.nan, np.inf, -np.inf):
        source["layer.weight"][200, 3] = value
        with pytest.raises(ValueError, match=r"'layer.weight' has a NaN or an infinity"):
            requantized(tmp_path, source)
    assert not list(tmp_path.glob("out/*"))
    with pytest.raises(ValueError, match="no quantised weight"):
        tensorhaul.convert(base, tmp_path / "out", quantize_like=source)
    gguf = quantized.write_gguf(tmp_path / "m.gguf", {"w": ("Q8_0", np.zeros((1, 34), "u1"))})
    with pytest.raises(tensorhaul.UnsupportedError, match="llama-quantize"):
        tensorhaul.convert(base, tmp_path / "out", quantize_like=gguf)


@pytest.mark.filterwarnings("ignore:.*the cast leaves")
def test_with_other_options(tmp_path):
    CASES["fp8"]().write(tmp_path / "base")
    source = {"old": tuned(384, 256), "norm": torch.ones(3)}
    options = {"rename": {"old": "layer.weight"}, "transpose": "layer.*", "dtype": "bfloat16"}
    options |= {"quantize_like": tmp_path / "base"}
    with pytest.warns(UserWarning, match="'layer.input_scale', are carried over"):
        plan = tensorhaul.convert(source, tmp_path / "out", dry_run=True, **options)
    assert not (tmp_path / "out").exists()
    report = tensorhaul.convert(source, tmp_path / "out", background=True, **options).result()
    result = stored(tmp_path / "out")
    assert list(result) == plan.names
    assert list(report.errors) == ["layer.weight"]
    assert result["norm"].dtype is torch.bfloat16
    assert result["layer.weight_scale_inv"].dtype is torch.float32
    tensorhaul.convert(source, tmp_path / "out", exclude="norm", **options)
    assert stored(tmp_path / "out").keys() == result.keys() - {"norm"}


@pytest.mark.filterwarnings("ignore::Warning:peft", "ignore::Warning:transformers")
def test_a_lora_on_an_fp8_model(tmp_path):
    model = quantized.tiny_llama()
    quantized.save_as_fp8(model, base := tmp_path / "base", block=(32, 32))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    disturb(adapted)
    adapted.save_pretrained(tmp_path / "adapter")
    done = run("merge", base, tmp_path / "adapter", tmp_path / "out", "--quantize-like", base)
    assert "Quantised 1 weight" in done
    old, new = (
        safetensors.torch.load_file(tmp_path / f / "model.safetensors") for f in ("base", "out")
    )
    assert_same_bytes(*({n: t for n, t in ts.items() if "q_proj" not in n} for ts in (new, old)))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="float32")
    expected = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(loaded.state_dict(), expected, rtol=0.07, atol=0.001)


def with_a_head(folder, head, tie, is_quantized=False):
    """`head` is None, "same" or "own"."""
    tensors = {"embed_tokens.weight": tuned(8, 8), "a.weight": tuned(8, 8)}
    if head is not None:
        tensors["lm_head.weight"] = tuned(8, 8) + (head == "own")
    settings = None
    if is_quantized:
        tensors |= {"a.weight": quantized.fp8_codes(8, 8), "a.weight_scale_inv": torch.ones(1, 1)}
        settings = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    return write_model(folder, tensors, settings, tie_word_embeddings=tie)


@pytest.mark.parametrize(
    ("source", "reference", "result"),
    [
        (("same", False), (None, True), (None, True)),
        ((None, True), ("own", False), ("same", False)),  # quantisers untie a head that they take
        (("own", False), ("same", True), ("own", False)),
        (("own", True), ("own", False), ("own", False)),
    ],
)
def test_the_config_ties_what_is_stored_once(source, reference, result, tmp_path):
    with_a_head(tmp_path / "base", *reference, is_quantized=True)
    ours, _ = requantized(tmp_path, with_a_head(tmp_path / "source", *source))
    expected = stored(with_a_head(tmp_path / "expected", *result))
    torch.testing.assert_close(ours.get("lm_head.weight"), expected.get("lm_head.weight"))
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["tie_word_embeddings"] is result[1]


def test_leaving_out_excuses_only_what_it_names(tmp_path):
    base = with_a_head(tmp_path / "base", "own", False, is_quantized=True)
    tensors = {"embed_tokens.weight": tuned(8, 8), "value": tuned(8, 8)}
    source = write_model(tmp_path / "source", tensors, tie_word_embeddings=True)
    with pytest.raises(tensorhaul.NoMatchError, match=r"it lacks 'a.weight'\."):
        requantized(tmp_path, source, exclude="value")
    result, _ = requantized(tmp_path, source, exclude=["value", "a.*"])
    assert result.keys() == {"embed_tokens.weight", "lm_head.weight"}
    old = {f"old.{name}": t for name, t in tensorhaul.load(base, dequantize=True).items()}
    result, _ = requantized(tmp_path, old, exclude="old.a.*", rename={r"^old\.": ""})
    assert result.keys() == {"embed_tokens.weight", "lm_head.weight"}


def test_a_selection_and_the_head(tmp_path):
    with_a_head(tmp_path / "base", "own", False, is_quantized=True)
    tied = with_a_head(tmp_path / "tied", None, True)
    assert "lm_head.weight" in requantized(tmp_path, tied, select=["a.*", "embed*"])[0]
    with_a_head(tmp_path / "base", None, True, is_quantized=True)
    with pytest.warns(RuntimeWarning, match="the result's head is its embedding"):
        requantized(tmp_path, with_a_head(tmp_path / "own", "own", False), exclude="lm_head.*")
    two = stored(with_a_head(tmp_path / "same", "same", True)) | {"ema.lm_head.weight": tuned(8, 8)}
    requantized(tmp_path, two, exclude="ema.*")  # another model's head is no loss


def test_a_files_own_config_comes_along(tmp_path):
    base = with_a_head(tmp_path / "base", "own", False, is_quantized=True)
    source = with_a_head(tmp_path / "source", None, True)
    (source / "config.json").write_text('{"model_type": "own"}')
    (source / "private.txt").write_text("")
    for folder in (base, source):
        (folder / "chat_template.jinja").write_text(folder.name)
    tensorhaul.save(stored(source), source / "model.x.safetensors")
    with pytest.raises(ValueError, match="variants share one config"):
        tensorhaul.convert(source, source, variant="x", quantize_like=base)
    for target in (tmp_path / "out", source):
        tensorhaul.convert(source / "model.safetensors", f"{target}/", quantize_like=base)
        config = json.loads((target / "config.json").read_text())
        assert config.keys() == {"model_type", "quantization_config", "tie_word_embeddings"}
        assert (target / "chat_template.jinja").read_text() == "source"
    assert not (tmp_path / "out/private.txt").exists()


def test_heads_that_no_config_explains(tmp_path):
    with_a_head(tmp_path / "base", "same", True, is_quantized=True)
    with pytest.warns(RuntimeWarning, match="set tie_word_embeddings to false"):
        requantized(tmp_path, stored(with_a_head(tmp_path / "own", "own", False)))
    with pytest.raises(tensorhaul.NoMatchError, match=r"it lacks 'lm_head.weight'"):
        requantized(tmp_path, with_a_head(tmp_path / "headless", None, False))


@pytest.mark.filterwarnings("ignore:.*the cast leaves")
def test_a_cast_rounds_once_and_reaches_the_config(tmp_path):
    base = with_a_head(tmp_path / "base", None, True, is_quantized=True)
    tensorhaul.convert(base, base, dtype="bfloat16")
    source = {"embed_tokens.weight": tuned(8, 8) + 1, "a.weight": tuned(8, 8)}
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    result, _ = requantized(tmp_path, source, dtype="float32")
    assert torch.equal(result["embed_tokens.weight"], source["embed_tokens.weight"])
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "float32"


def test_mistrals_params_stay_the_sources(tmp_path):
    scheme = {"quantization": {"qformat_weight": "fp8_e4m3"}}
    codes = {"wq.weight": quantized.fp8_codes(8, 8), "wq.qscale_weight": torch.ones(1)}
    base = write_model(tmp_path / "base", codes)
    source = write_model(tmp_path / "source", {"wq.weight": tuned(8, 8)})
    (base / "params.json").write_text(json.dumps({"rope_theta": 1} | scheme))
    (source / "params.json").write_text(json.dumps({"rope_theta": 2}))
    (base / "model.safetensors").rename(base / "consolidated.safetensors")
    requantized(tmp_path, source)
    assert (tmp_path / "out/consolidated.safetensors").exists()
    assert json.loads((tmp_path / "out/params.json").read_text()) == {"rope_theta": 2} | scheme


def test_structured_sparsity_is_refused(tmp_path):
    base = CASES["W4A16"]().write(tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"]["sparsity_config"] = {"sparsity_structure": "2:4"}
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(tensorhaul.UnsupportedError, match="'2:4' sparsity; use llm-compressor"):
        requantized(tmp_path, base)


@pytest.mark.parametrize("name", ["fp8", "W4A16"])
def test_a_change_that_rounding_undoes_gets_a_warning(name, tmp_path):
    base = CASES[name]().write(tmp_path / "base")
    source = tensorhaul.load(base, "torch", dequantize=True, dtype={"layer.*": "float32"})
    weight = source["layer.weight"]
    with pytest.warns(RuntimeWarning, match="rounding undid most of the tuning"):
        requantized(tmp_path, source | {"layer.weight": weight * 1.003})
    requantized(tmp_path, source | {"layer.weight": weight * 1.1})


def test_a_large_slice_of_a_reshaped_weight(tmp_path):
    codes = {"a.weight": quantized.fp8_codes(1024, 1280), "a.weight_scale_inv": torch.ones(8, 10)}
    write_model(tmp_path / "base", codes, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    tensorhaul.save({"w": (weight := tuned(1536, 1024))}, tmp_path / "w.safetensors")
    with tensorhaul.open(tmp_path / "w.safetensors") as source:
        lazy = (source.lazy()["w"] * 2).reshape(1024, 1536)[:, :1280]
        ours, _ = requantized(tmp_path, {"a.weight": lazy})
    theirs, _ = requantized(tmp_path, {"a.weight": (weight * 2).reshape(1024, 1536)[:, :1280]})
    assert_same_bytes(ours, theirs)


def test_a_few_changed_rows_of_a_decoded_weight_get_the_makers_scales(tmp_path):
    """The old scales would give less error overall, and clip these rows."""
    base = write_model(tmp_path / "base", *compressed("W4A16", torch.tensor(floats(256, 256))))
    weight = tensorhaul.load(base, "torch", dequantize=True)["a.weight"]
    weight[7] *= 20
    result, _ = requantized(tmp_path, {"a.weight": weight})
    assert_same_bytes(result, compressed("W4A16", weight)[0])


def test_an_embeddings_other_names_are_left_out(tmp_path):
    base = one_fp8_layer(tmp_path / "base", {"shared.weight": (table := tuned(8, 8))})
    source = dict.fromkeys(["shared.weight", "encoder.embed_tokens.weight", "a.weight"], table)
    assert requantized(tmp_path, source)[0].keys() == stored(base).keys()
    with pytest.raises(tensorhaul.NoMatchError, match=r"lacks 'encoder.embed_tokens.weight'"):
        requantized(tmp_path, source | {"encoder.embed_tokens.weight": table + 1})


def test_patterns_for_the_names_in_memory(tmp_path):
    tensors, settings = compressed("W4A16", tuned(256, 256))
    settings["config_groups"]["group_0"]["targets"] = [r"re:model\.language_model\..*"]
    write_model(tmp_path / "base", tensors, settings)
    assert_same_bytes(requantized(tmp_path, {"a.weight": tuned(256, 256)})[0], tensors)


@pytest.mark.parametrize("inputs", [8, 16])
def test_fbgemms_down_projections_have_a_scale_for_each_output(inputs, tmp_path):
    codes = quantized.fp8_codes(2, inputs, 8)
    scales = torch.rand(2, 8, 1) + 0.5
    tensors = {"experts.down_proj": codes, "experts.down_proj_scale": scales}
    base = write_model(tmp_path / "base", tensors, {"quant_method": "fbgemm_fp8"})
    old = tensorhaul.load(base, "torch", dequantize=True)["experts.down_proj"]
    assert torch.equal(old, codes.float() * scales.mT)
    weight = torch.tensor(floats(2, inputs, 8)) * torch.logspace(-1, 1, 8)
    new, _ = requantized(tmp_path, {"experts.down_proj": weight})
    values = new["experts.down_proj"].float() * new["experts.down_proj_scale"].mT
    torch.testing.assert_close(values, weight, rtol=0.07, atol=0.001)


@pytest.mark.parametrize("has_inputs_first", [False, True])
@pytest.mark.parametrize("inner", [4, 8, 6])  # each of the first two makes one stack square
def test_stacked_experts_are_taken_apart(inner, has_inputs_first, tmp_path):
    shapes = {"gate": (inner, 8), "up": (inner, 8), "down": (8, inner)}
    base, single = {}, {}
    for seed, (number, kind) in enumerate(itertools.product(range(2), shapes)):
        name = f"experts.{number}.{kind}_proj.weight"
        base |= {name: quantized.fp8_codes(*shapes[kind]), f"{name}_scale": torch.ones(1)}
        single[name] = torch.tensor(floats(*shapes[kind], seed=seed))
    write_model(tmp_path / "base", base, {"quant_method": "fp8"})
    gate, up, down = (
        torch.stack([single[f"experts.{n}.{kind}_proj.weight"] for n in range(2)])
        for kind in shapes
    )
    stacks = {"experts.gate_up_proj": torch.cat([gate, up], 1), "experts.down_proj": down}
    stacks = {name: stack.mT if has_inputs_first else stack for name, stack in stacks.items()}
    expected = requantized(tmp_path, single)[0]
    assert_same_bytes(requantized(tmp_path, stacks)[0], expected)
    with pytest.raises(tensorhaul.NoMatchError, match=r"lacks 'experts\.gate_up_proj'"):
        requantized(tmp_path, stacks | {"experts.gate_up_proj_bias": torch.ones(2, 2 * inner)})


def one_fp8_layer(folder, others, **config):
    codes = {"a.weight": quantized.fp8_codes(8, 8), "a.weight_scale": torch.ones(1)}
    return write_model(folder, codes | others, {"quant_method": "fp8"}, **config)


def test_which_embedding_a_head_shares(tmp_path):
    parts = ["decoder", "encoder", "layers.9"]
    inputs = {f"{part}.embed_tokens.weight": tuned(8, 8) + n for n, part in enumerate(parts)}
    one_fp8_layer(tmp_path / "base", inputs | {"lm_head.weight": tuned(8, 8)})
    tensors = inputs | {"a.weight": tuned(8, 8)}
    result, _ = requantized(tmp_path, write_model(tmp_path / "source", tensors, model_type="m"))
    assert torch.equal(result["lm_head.weight"], inputs["decoder.embed_tokens.weight"])
    write_model(tmp_path / "source", tensors, text_config={"tie_word_embeddings": False})
    with pytest.raises(tensorhaul.NoMatchError, match=r"it lacks 'lm_head.weight'"):
        requantized(tmp_path, tmp_path / "source")


def test_the_config_takes_the_experts_dtype_but_no_doubtful_tie(tmp_path):
    others = {"table.weight": tuned(8, 8), "lm_head.weight": tuned(8, 8) + 1}
    one_fp8_layer(tmp_path / "base", others, expert_dtype="fp4", tie_word_embeddings=True)
    own = {"expert_dtype": "fp8", "tie_word_embeddings": False}
    requantized(tmp_path, write_model(tmp_path / "own", others | {"a.weight": tuned(8, 8)}, **own))
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["expert_dtype"], config["tie_word_embeddings"]) == ("fp4", False)


def test_in_place_mistrals_other_copy_keeps_its_config(tmp_path):
    base = one_fp8_layer(tmp_path / "base", {})
    (base / "params.json").write_text('{"quantization": {"qformat_weight": "fp8_e4m3"}}')
    source = write_model(tmp_path / "source", {"a.weight": tuned(8, 8)})
    tensorhaul.save({"w": tuned(8, 8)}, source / "consolidated.safetensors")
    (source / "params.json").write_text("{}")
    tensorhaul.convert(source, source, quantize_like=base)
    assert (source / "params.json").read_text() == "{}"
    assert "quantization_config" in (source / "config.json").read_text()


def test_the_references_chat_template_does_not_hide_the_sources(tmp_path):
    base = one_fp8_layer(tmp_path / "base", {})
    (base / "chat_template.jinja").write_text("theirs")
    tensorhaul.save({"a.weight": tuned(8, 8)}, f"{tmp_path}/source/")
    (tmp_path / "source/tokenizer_config.json").write_text('{"chat_template": "own"}')
    requantized(tmp_path, tmp_path / "source")
    assert not (tmp_path / "out/chat_template.jinja").exists()


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "W4A16_ASYM"])
def test_a_model_that_transformers_decoded_to_train_it(preset, tmp_path):
    model = quantized.tiny_llama()
    name = "model.layers.0.self_attn.q_proj"
    tensors = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    changes = {"group_size": 16} if preset == "W4A16_ASYM" else {}
    parts, settings = compressed(preset, tensors.pop(f"{name}.weight"), **changes)
    settings["config_groups"]["group_0"]["targets"] = [name]
    tensors |= {name + key[1:]: part for key, part in parts.items()}
    settings["quantization_status"] = "compressed"
    base = write_model(tmp_path / "base", tensors, settings, **model.config.to_dict())
    loaded = transformers.AutoModelForCausalLM.from_pretrained(base)
    loaded(torch.tensor([[1, 2]]))
    weight = loaded.get_submodule(name).weight.data.mul_(1.5)
    loaded.save_pretrained(tmp_path / "tuned")
    assert f"{name}.weight_scale" in stored(tmp_path / "tuned")

    plain = tensorhaul.load(tmp_path / "tuned", "torch", dequantize=True)
    assert plain.keys() == model.state_dict().keys()
    assert torch.equal(plain[f"{name}.weight"], weight)
    result, report = requantized(tmp_path, tmp_path / "tuned")
    assert result.keys() == tensors.keys()
    assert list(report.errors) == [f"{name}.weight"]


@pytest.mark.parametrize("settings", [{"quant_method": "other"}, {"quant_method": "fp8"}])
def test_a_reference_that_is_not_understood_gets_a_cure_of_its_own(settings, tmp_path):
    write_model(tmp_path / "base", {"a.weight": quantized.fp8_codes(8, 8)}, settings)
    with pytest.raises(tensorhaul.UnsupportedError, match=r"the tool that made this one$"):
        requantized(tmp_path, {"a.weight": tuned(8, 8)})


def test_the_report_takes_each_weight_from_the_rank_that_saw_all_of_it():
    for of_ranks in itertools.permutations([{"a": (1, 100)}, {"a": (1, 4)}]):
        assert _reported(of_ranks).errors == {"a": 0.1}
