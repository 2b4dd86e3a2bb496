"""Each option that the quantisers' libraries offer is read rightly, or refused by name."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors import CompressionFormat
from compressed_tensors.quantization import QuantizationStrategy
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)
from transformers.utils.quantization_config import AwqFormat, QuantizationMethod

import tensorhaul
from tensorhaul import UnsupportedError
from tensorhaul._quantization.conv1d import CONV1D_LAYERS, CONV1D_MODELS

from support import FIND_SUPPORT, run_python
from support.quantized import CASES, ORACLES, compressed

pytestmark = [pytest.mark.xdist_group("quantisers"), pytest.mark.filterwarnings("ignore")]


def check_right(made, folder):
    got = tensorhaul.load(made.write(folder), "torch", dequantize=True, dtype=made.values.dtype)
    assert list(got) == [f"layer.{made.name}", "norm"]
    assert torch.equal(got[f"layer.{made.name}"], made.values)


def check_refused(made, folder, cause):
    with pytest.raises(UnsupportedError, match=cause):
        tensorhaul.load(made.write(folder), dequantize=True)


# For each method that is read, a layer and all the settings that transformers writes for it.
READ = {
    "bitsandbytes": ("nf4", lambda: transformers.BitsAndBytesConfig(load_in_4bit=True)),
    "gptq": ("gptq-shuffled", lambda: transformers.GPTQConfig(4, group_size=64, dataset="c4")),
    "awq": ("awq", lambda: transformers.AwqConfig(group_size=32)),
    "auto-round": ("gptq-4", lambda: transformers.AutoRoundConfig(group_size=32)),
    "fbgemm_fp8": ("FP8_DYNAMIC", transformers.FbgemmFp8Config),
    "fp8": ("fp8", transformers.FineGrainedFP8Config),
    "mxfp8": (
        "fp8-powers",
        lambda: transformers.FineGrainedFP8Config(weight_block_size=(1, 32), quant_method="mxfp8"),
    ),
    "mxfp4": ("gpt-oss", transformers.Mxfp4Config),
    "compressed-tensors": (
        "W4A16",
        lambda: transformers.CompressedTensorsConfig({"W4A16": ["Linear"]}, "pack-quantized"),
    ),
}


@pytest.mark.parametrize("method", [method.value for method in QuantizationMethod])
def test_transformers_methods(method, tmp_path):
    if method in READ:
        name, make_config = READ[method]
        settings = json.loads(json.dumps(make_config().to_dict(), default=str))
        assert settings["quant_method"] == method
        check_right(CASES[name]()._replace(settings=settings), tmp_path)
    else:
        made = CASES["fp8-tensor"]()._replace(settings={"quant_method": method})
        check_refused(made, tmp_path, f"quant_method is '{method}'")


@pytest.mark.parametrize("layout", [layout.value for layout in AwqFormat if layout != "gemm"])
def test_awqs_other_layouts(layout, tmp_path):
    made = CASES["awq"]()
    check_refused(made._replace(settings=made.settings | {"format": layout}), tmp_path, layout)


@pytest.mark.parametrize("preset", [name for name in PRESET_SCHEMES if name != "UNQUANTIZED"])
def test_compressed_tensors_presets(preset, tmp_path):
    if preset.startswith("LUTB"):
        weights = PRESET_SCHEMES[preset]["weights"].model_dump(mode="json")
        groups = {"a": {"targets": ["Linear"], "weights": weights}}
        made = CASES["W8A8"]()
        made = made._replace(settings=made.settings | {"config_groups": groups})
        check_refused(made, tmp_path, "codebook")
    elif preset.startswith("MXFP6"):
        check_refused(compressed(preset, (8, 256)), tmp_path, "mxfp6")
    else:
        check_right(compressed(preset, (8, 256)), tmp_path)


@pytest.mark.parametrize("format", [format.value for format in CompressionFormat])
def test_compressed_tensors_formats(format, tmp_path):
    """A format that is read says only how the codes are packed, which their names show too."""
    made = compressed("W8A8", (8, 16))
    made = made._replace(settings=made.settings | {"format": format})
    if format.startswith(("sparse-", "marlin-", "mxfp6-", "lut-")):
        check_refused(made, tmp_path, format)
    else:
        check_right(made, tmp_path)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "FP8_DYNAMIC"])
@pytest.mark.parametrize("strategy", [strategy.value for strategy in QuantizationStrategy])
def test_compressed_tensors_strategies(strategy, preset, tmp_path):
    if strategy in ("token", "attn_head"):  # they are for activations
        made = compressed(preset, (8, 256))
        made.settings["config_groups"]["group_0"]["weights"]["strategy"] = strategy
        check_refused(made, tmp_path, strategy)
    else:
        group_size = 16 if strategy.endswith("group") else None
        blocks = [8, 16] if strategy == "block" else None
        options = {"strategy": strategy, "group_size": group_size, "block_structure": blocks}
        made = compressed(preset, (16, 32), **options)
        if strategy == "tensor_group":  # it is NVFP4's, and not every other format applies it
            check_refused(made, tmp_path, "weight_global_scale")
        else:
            check_right(made, tmp_path)


def test_transformers_models_with_a_conv1d():
    folders, layers = set(), set()
    for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        if found := re.findall(rb"self\.(\w+) = Conv1D\(", file.read_bytes()):
            folders.add(file.parent.name)
            layers.update(name.decode() for name in found)
    assert layers == CONV1D_LAYERS
    known = CONV1D_MODELS.intersection(CONFIG_MAPPING_NAMES)
    assert set(map(model_type_to_module_name, known)) == folders


def test_model_optimizers_recipes_and_algorithms(tmp_path):
    paths = os.pathsep.join([FIND_SUPPORT["PYTHONPATH"], str(ORACLES)])
    code = "from support import modelopt_sweep; modelopt_sweep.main(sys.argv[1])"
    printed = run_python(code, tmp_path, env=os.environ | {"PYTHONPATH": paths})
    found = json.loads(printed.splitlines()[-1])
    read = ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"]
    assert found["accepted"] == found["right"] == read
    assert {"W4A16_AWQ", "MIXED_PRECISION", "MXFP8"} <= set(found["refused"])
