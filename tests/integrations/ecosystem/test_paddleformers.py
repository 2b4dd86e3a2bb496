"""PaddleFormers under `install()`."""

import pytest
from integrations.ecosystem.round_trip import check
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM


@pytest.mark.parametrize("shard_size", ["1GB", "4KB"])
def test_paddleformers(tmp_path, shard_size):
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
    )
    model = LlamaForCausalLM(config)

    def save(folder):
        model.save_pretrained(str(folder), max_shard_size=shard_size)

    def load(folder):
        loaded = LlamaForCausalLM.from_pretrained(str(folder))
        return {name: (value.dtype, value.tolist()) for name, value in loaded.state_dict().items()}

    check(tmp_path, save, load)
