"""The steps of PaddleFormers' trainer, and what it loads of ours."""

import numpy as np
import paddle
import pytest
from paddleformers.trainer import Trainer, TrainingArguments
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

import tensorhaul

TOKENS = np.arange(8) * 3 % 31
BATCH = {"input_ids": TOKENS, "labels": np.roll(TOKENS, -1)}
PADDLES_LAYOUT = {"convert_from_hf": False, "load_checkpoint_format": "unified_checkpoint"}


class Repeated(paddle.io.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return BATCH


def llama():
    sizes = {"vocab_size": 31, "hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, **heads, fuse_rms_norm=False, _attn_implementation="eager")
    return LlamaForCausalLM(config)


def train(folder, layout, for_torch):
    arguments = TrainingArguments(
        output_dir=str(folder),
        max_steps=5,
        save_steps=2,
        logging_steps=1,
        per_device_train_batch_size=1,
        learning_rate=0.01,
        max_grad_norm=0,
        device="cpu",
        report_to=[],
        amp_master_grad=False,
        save_checkpoint_format=layout,
        save_to_hf=for_torch,
    )
    trainer = Trainer(model=llama(), args=arguments, train_dataset=Repeated())
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("for_torch", [False, True])
@pytest.mark.parametrize("layout", ["flex_checkpoint", "unified_checkpoint", "sharding_io"])
def test_a_run_resumes_with_the_same_loss(tmp_path, layout, for_torch):
    losses = train(tmp_path, layout, for_torch)
    model = llama()
    scheduler = paddle.optimizer.lr.LambdaDecay(0.01, lambda step: 1 - step / 5)
    optimizer = paddle.optimizer.AdamW(scheduler, parameters=model.parameters(), weight_decay=0.0)
    run = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    tensorhaul.load_state(tmp_path / "checkpoint-2", into=run)
    for expected in losses[2:]:
        loss = model(**{name: paddle.to_tensor(ids[None]) for name, ids in BATCH.items()})[0]
        assert loss.item() == pytest.approx(expected, abs=1e-6)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        scheduler.step()


@pytest.mark.parametrize("shard_size", [None, "2KB"])
@pytest.mark.parametrize("format", ["safetensors", "pdparams"])
def test_it_loads_what_we_write(tmp_path, format, shard_size):
    model = llama()
    tensorhaul.save(model.state_dict(), tmp_path / "in/model_state.pdparams")
    model.config.save_pretrained(str(tmp_path / "in"))
    tensorhaul.convert(tmp_path / "in", tmp_path / "out", format=format, max_shard_size=shard_size)
    loaded = LlamaForCausalLM.from_pretrained(str(tmp_path / "out"), **PADDLES_LAYOUT)
    assert tensorhaul.diff(model.state_dict(), loaded.state_dict()).equal


def test_it_loads_a_saved_layer_and_a_transposed_folder(tmp_path):
    model = llama()
    model.config.save_pretrained(str(tmp_path / "in"))
    tensorhaul.save(model, tmp_path / "in")
    loaded = LlamaForCausalLM.from_pretrained(str(tmp_path / "in"), **PADDLES_LAYOUT)
    assert tensorhaul.diff(model.state_dict(), loaded.state_dict()).equal
    tensorhaul.convert(tmp_path / "in", tmp_path / "out", transpose="*_proj.weight")
    loaded = LlamaForCausalLM.from_pretrained(str(tmp_path / "out"))
    assert tensorhaul.diff(model.state_dict(), loaded.state_dict()).equal
