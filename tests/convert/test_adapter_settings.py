"""Every setting, start and kind that PEFT has is merged as PEFT merges it, or refused by name."""

import dataclasses
import json
import typing

import peft
import pytest
import torch
import transformers
from peft.tuners.lora import config as lora

import tensorhaul

pytestmark = pytest.mark.filterwarnings("ignore")

USUAL = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]}
# For each of LoraConfig's fields, a value that is not its default.
MERGED = {
    "alpha_pattern": {r"1\..*q_proj": 32, "^model.layers.0.self_attn.v_proj": 1},
    "astra_config": lora.AstraConfig(),
    "auto_mapping": {"base_model_class": "LlamaForCausalLM"},
    "base_model_name_or_path": "someone/model",
    "bias": "lora_only",
    "corda_config": lora.CordaConfig(),
    "ensure_weight_tying": True,
    "eva_config": lora.EvaConfig(),
    "exclude_modules": ["1.self_attn.q_proj"],
    "fan_in_fan_out": True,
    "inference_mode": True,
    "init_lora_weights": False,
    "layers_pattern": "layers",
    "layers_to_transform": 0,
    "loftq_config": {"loftq_bits": 4},
    "lora_alpha": 0.5,
    "lora_bias": True,
    "lora_dropout": 0.5,
    "lora_ga_config": lora.LoraGAConfig(),
    "megatron_core": "other.core",
    "modules_to_save": ["norm"],
    "monteclora_config": lora.MontecloraConfig(),
    "peft_type": "LORA",
    "peft_version": "9.0",
    "qalora_group_size": 4,
    "r": 2,
    "rank_pattern": {"v_proj": 2},
    "revision": "main",
    "runtime_config": lora.LoraRuntimeConfig(ephemeral_gpu_offload=True),
    "target_modules": "all-linear",
    "target_parameters": ["up_proj.weight"],
    "task_type": "CAUSAL_LM",
    "trainable_token_indices": [6, 2],
    "use_dora": True,
    "use_rslora": True,
    "velora_config": lora.VeloraConfig(num_groups=4),
}
REFUSED = {
    "alora_invocation_tokens": [0],
    "arrow_config": lora.ArrowConfig(),
    "kasa_config": lora.KasaConfig(),
    "layer_replication": [(0, 2), (1, 2)],
    "megatron_config": {"tensor_model_parallel_size": 2},
    "use_bdlora": lora.BdLoraConfig(target_modules_bd_a=["q_proj"]),
    "use_qalora": True,
}


def literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [value for part in typing.get_args(annotation) for value in literals(part)]


HINTS = typing.get_type_hints(peft.LoraConfig)
# PEFT takes "lora_ga" too, though its annotation does not say so.
STARTS = [True, False, "Gaussian", "lora_ga", *literals(HINTS["init_lora_weights"])]
CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 8}
    config = transformers.LlamaConfig(num_hidden_layers=2, attention_bias=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def train(folder, **settings):
    """Saves an adapter, and gives PEFT's merge of the model as it was trained."""
    model = peft.get_peft_model(llama(), peft.LoraConfig(**USUAL | settings))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or "lora_" in name:
            parameter.data += torch.randn_like(parameter) / 8
    model.save_pretrained(folder)
    return dict(model.merge_and_unload().state_dict())


def merge(folder):
    return tensorhaul.load(tensorhaul.merge_lora(llama().state_dict(), folder), "torch")


def edit(folder, **settings):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(peft.LoraConfig)])
def test_every_field(tmp_path, name):
    if name in REFUSED:
        train(tmp_path)
        peft.LoraConfig(**USUAL | {name: REFUSED[name]}).save_pretrained(tmp_path)
        with pytest.raises(tensorhaul.UnsupportedError, match=name):
            merge(tmp_path)
        return
    assert name in MERGED, "PEFT has a new field; decide whether a merge understands it"
    needs = {"layers_to_transform": [1]} if name == "layers_pattern" else {}
    expected = train(tmp_path, **{name: MERGED[name]}, **needs)
    torch.testing.assert_close(merge(tmp_path), expected)


@pytest.mark.parametrize("start", STARTS)
def test_every_start(tmp_path, start):
    if str(start).startswith(CHANGE_THE_BASE):
        train(tmp_path)
        edit(tmp_path, init_lora_weights=start)
        with pytest.raises(tensorhaul.UnsupportedError, match="init_lora_weights") as caught:
            merge(tmp_path)
        assert start in str(caught.value)
        return
    expected = train(tmp_path, init_lora_weights=start)
    torch.testing.assert_close(merge(tmp_path), expected)


@pytest.mark.parametrize("bias", literals(HINTS["bias"]))
def test_every_kind_of_bias(tmp_path, bias):
    expected = train(tmp_path, bias=bias)
    torch.testing.assert_close(merge(tmp_path), expected)


def test_every_task_and_every_kind_of_adapter(tmp_path):
    expected = train(tmp_path)
    for task in (*(task.value for task in peft.TaskType), "CASUAL_LM"):
        edit(tmp_path, task_type=task)
        torch.testing.assert_close(merge(tmp_path), expected)
    for kind in set(peft.PeftType) - {peft.PeftType.LORA}:
        edit(tmp_path, peft_type=kind.value)
        with pytest.raises(tensorhaul.UnsupportedError, match=kind.value):
            tensorhaul.merge_lora({}, tmp_path)


def test_a_start_that_peft_has_converted_to_plain_lora(tmp_path):
    model = peft.get_peft_model(llama(), peft.LoraConfig(**USUAL, init_lora_weights="pissa"))
    model.save_pretrained(start := tmp_path / "start")
    edit(start, init_lora_weights=True)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 8
    model.save_pretrained(tmp_path, path_initial_model_for_weight_conversion=str(start))
    torch.testing.assert_close(merge(tmp_path), dict(model.merge_and_unload().state_dict()))


@pytest.mark.parametrize(
    "settings",
    [
        {"enable_lora": None, "merge_weights": False, "fan_in_fan_out": False},  # PEFT 0.2
        {"use_later": False, "later_config": None, "later_pattern": {}, "later_modules": []},
    ],
)
def test_older_and_later_settings_that_are_off(tmp_path, settings):
    expected = train(tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps(USUAL | settings))
    torch.testing.assert_close(merge(tmp_path), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("use_later", True),
        ("later_config", {}),
        ("enable_lora", [True, False, True]),
        ("init_lora_weights", "later"),
        ("bias", "later"),
        ("use_dora", True),  # which its tensors contradict
        ("lora_bias", True),
    ],
)
def test_what_is_not_understood_is_named(tmp_path, name, value):
    train(tmp_path)
    edit(tmp_path, **{name: value})
    with pytest.raises(tensorhaul.Error, match=rf"(uses '|its |start, |: ){name}"):
        merge(tmp_path)


def test_magnitudes_without_their_setting_are_refused(tmp_path):
    train(tmp_path, use_dora=True)
    edit(tmp_path, use_dora=False)
    with pytest.raises(tensorhaul.FormatError, match="use_dora is off"):
        merge(tmp_path)
