"""diffusers and PEFT under `install()`."""

import copy

import diffusers
import peft
import pytest
import transformers
from integrations.ecosystem.round_trip import check


def state(model):
    return {name: (value.dtype, value.tolist()) for name, value in model.state_dict().items()}


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_diffusers(tmp_path, shard_size):
    model = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    check(
        tmp_path,
        lambda folder: model.save_pretrained(folder, max_shard_size=shard_size),
        lambda folder: state(diffusers.AutoencoderKL.from_pretrained(folder)),
    )


def test_peft(tmp_path):
    config = transformers.LlamaConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    config.vocab_size = 32
    base = transformers.LlamaForCausalLM(config)
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(base), lora)
    check(
        tmp_path,
        model.save_pretrained,
        lambda folder: state(peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)),
    )
