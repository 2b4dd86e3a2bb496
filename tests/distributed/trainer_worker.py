"""One rank of DeepSpeed, or of a trainer that saves as verl does. `test_trainers.py` starts it.

Beside each checkpoint, the first rank leaves what its library says that the checkpoint holds.
"""

import copy
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from support.launching import finish_rank

BFLOAT16 = {"bf16": {"enabled": True}}
DEEPSPEED_RUNS = {
    "stage0": {},
    "stage0-bf16": BFLOAT16,
    "stage1": BFLOAT16 | {"zero_optimization": {"stage": 1}},
    "stage1-accumulating": BFLOAT16
    | {"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}},
    "stage2": BFLOAT16 | {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "stage3": BFLOAT16 | {"zero_optimization": {"stage": 3, "sub_group_size": 30}},
}
TOKENS = torch.tensor([[1, 5, 9, 2, 7]])


class Net(torch.nn.Module):
    """With sizes that no number of ranks divides, a tie, a buffer, and a frozen layer."""

    def __init__(self, freezes=True):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(11, 7)
        self.frozen = torch.nn.Linear(7, 5).requires_grad_(not freezes)
        self.conv = torch.nn.Conv1d(5, 7, 3, padding=1)
        self.scale = torch.nn.Parameter(torch.tensor(1.5))
        self.head = torch.nn.Linear(7, 11)
        self.head.weight = self.embed.weight
        self.register_buffer("offsets", torch.arange(7))

    def forward(self, tokens):
        hidden = self.conv(self.frozen(self.embed(tokens)).mT).mT
        return self.head(hidden * self.scale + self.offsets).float().square().mean()


def optimizer_of(model, is_grouped=True):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not is_grouped:
        return torch.optim.AdamW(trained, lr=0.01)
    groups = [{"params": [p for p in trained if p.ndim > 1]}]
    groups.append({"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0})
    return torch.optim.AdamW(groups, lr=0.01)


def llama():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_attention_heads": 2, "vocab_size": 11}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def train_with_deepspeed(model, optimizer, settings, loss_of):
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # or it would compile one for half a minute
    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
    config["gradient_clipping"] = 0.0  # which fails on a parameter of no dimensions
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config | settings)
    for _ in range(2):
        engine.backward(loss_of(engine))
        engine.step()
    return engine


def unwrapped(tensors):
    return {name.replace("_checkpoint_wrapped_module.", ""): t for name, t in tensors.items()}


def with_deepspeed(folder):
    sys.path.append(str(Path(sys.prefix, "trainers")))  # `make test` fills it
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    for name, settings in DEEPSPEED_RUNS.items():
        is_zero = "zero_optimization" in settings
        model = Net(freezes=is_zero)
        if name in ("stage2", "stage3"):
            model.conv = checkpoint_wrapper(model.conv)
        optimizer = optimizer_of(model, is_grouped=is_zero)
        engine = train_with_deepspeed(model, optimizer, settings, lambda engine: engine(TOKENS))
        engine.save_checkpoint(folder / name, client_state={"seen": 10})
        trained = {key: p for key, p in model.named_parameters() if p.requires_grad}
        if is_zero:
            # Stages 1 and 2 look their moments up before the second group has any.
            getattr(engine.optimizer, "_relink_hp_params_optimizer_state", lambda: None)()
            weights = {key: safe_get_full_fp32_param(p) for key, p in trained.items()}
            moments = {k: safe_get_full_optimizer_state(p, "exp_avg") for k, p in trained.items()}
        else:
            masters = optimizer.param_groups[0]["params"]
            weights = {key: p.detach() for key, p in zip(trained, masters, strict=True)}
            moments = {
                k: optimizer.state[p]["exp_avg"] for k, p in zip(trained, masters, strict=True)
            }
        if dist.get_rank() == 0:
            expected = {"weights": weights, "moments": moments}
            if name in ("stage1", "stage2", "stage3"):
                expected["script"] = get_fp32_state_dict_from_zero_checkpoint(folder / name)
            expected = {kind: unwrapped(tensors) for kind, tensors in expected.items()}
            torch.save(expected, folder / f"{name}.pt")

    model = llama()
    settings = {"zero_optimization": {"stage": 3}}
    engine = train_with_deepspeed(
        model, optimizer_of(model), settings, lambda engine: engine(TOKENS, labels=TOKENS).loss
    )
    engine.save_checkpoint(folder / "llama")
    logits = engine(TOKENS).logits.detach()
    if dist.get_rank() == 0:
        model.config.save_pretrained(folder / "llama")
        torch.save(logits, folder / "llama.pt")


def save_as_verl(folder, **parts):
    folder.mkdir(exist_ok=True)
    for kind, state in parts.items():
        name = f"{kind}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
        torch.save(state, folder / name)


def with_fsdp(folder):
    from torch.distributed.fsdp import fully_shard

    model = llama()
    fully_shard(model.model.layers[0])
    fully_shard(model)
    optimizer = optimizer_of(model)
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    extra = {"lr_scheduler": {"last_epoch": 1}, "rng": {"cpu": torch.tensor([dist.get_rank()])}}
    save_as_verl(
        folder / "llama", model=model.state_dict(), optim=optimizer.state_dict(), extra_state=extra
    )
    moments = {k: optimizer.state[p]["exp_avg"].full_tensor() for k, p in model.named_parameters()}
    logits = model.eval()(TOKENS).logits.detach()
    if dist.get_rank() == 0:
        model.config.save_pretrained(folder / "llama/huggingface")
        (folder / "llama/fsdp_config.json").write_text("{}")
        torch.save(logits, folder / "llama.pt")
        torch.save(moments, folder / "moments.pt")


def whole(rows):
    return torch.arange(rows * 5.0).reshape(rows, 5)


def with_meshes(folder):
    """Every tensor is `whole` of its number of rows."""
    from torch.distributed._shard import sharded_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import (
        Partial,
        Replicate,
        Shard,
        distribute_tensor,
        init_device_mesh,
    )
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    placements = {
        "grid": [Shard(0), Shard(1)],
        "twice": [Shard(0), Shard(0)],
        "hybrid": [Replicate(), Shard(1)],
        "copies": [Replicate(), Replicate()],
    }
    state = {"buffer": whole(2) + dist.get_rank()}
    for rows in (1, 5, 7, 8):
        for name, own in placements.items():
            state[f"{name}{rows}"] = distribute_tensor(whole(rows), mesh, own)
        state[f"flat{rows}"] = distribute_tensor(whole(rows), mesh._flatten(), [Shard(0)])
        layer = torch.nn.Module()
        layer.weight = torch.nn.Parameter(
            distribute_tensor(whole(rows), mesh["tensor"], [Shard(0)])
        )
        state[f"nested{rows}"] = fully_shard(layer, mesh=mesh["data"]).weight.detach()
    strided = [_StridedShard(0, split_factor=3)]
    state["strided"] = distribute_tensor(whole(12), mesh["data"], strided)
    spec = ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(4)])
    state["older"] = sharded_tensor.empty(spec, 7, 5)
    for shard in state["older"].local_shards():
        shard.tensor.copy_(whole(7)[shard.metadata.shard_offsets[0] :][: len(shard.tensor)])
    save_as_verl(folder / "meshes", model=state)
    partial = distribute_tensor(whole(2), mesh["data"], [Replicate()])
    partial._spec.placements = (Partial(),)
    turned = distribute_tensor(whole(8), mesh, [Shard(0), Shard(0)])
    turned._spec = copy.copy(turned._spec)
    turned._spec.shard_order = (turned._spec.shard_order[0]._replace(mesh_dims=(1, 0)),)
    save_as_verl(folder / "odd", model={"Partial": partial, "shard_order": turned})


if __name__ == "__main__":
    os.environ["LOCAL_RANK"] = os.environ["RANK"]
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](Path(sys.argv[2]))
    dist.barrier()
    finish_rank()
