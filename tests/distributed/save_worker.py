"""What each rank does in test_saving.py: `save_worker.py FRAMEWORK FOLDER SCENARIO`."""

import copy
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import tensorhaul
from tensorhaul import GroupError
from tensorhaul._distributed import ranks_of, save_schedule
from tensorhaul._distributed.coordinator import Coordinator
from tensorhaul._storage.folder_destination import FolderDestination
from tensorhaul._storage.local.atomic_file import AtomicFile

from support import assert_same, bytes_read, floats, sample
from support.launching import finish_rank

ARRAYS = {"rows": floats(7, 5), "columns": floats(4, 7, seed=1), "few": floats(1, 3)}
ARRAYS |= {"cube": sample("I32", (3, 8, 2)), "copied": sample("U8", (5,)), "scalar": floats()}
ARRAYS |= {"tall": floats(600, 200), "wide": floats(100, 900), "none": floats(0, 3)}
ARRAYS |= {f"stage.{number}": floats(40, seed=number) for number in range(12)}
AXES = {"rows": 0, "columns": 1, "few": 0, "cube": 1, "tall": 0, "wide": 1}


def same_files(ours, theirs):
    return {f.name: f.read_bytes() for f in ours.iterdir()} == {
        f.name: f.read_bytes() for f in theirs.iterdir()
    }


def distributed():
    """Each rank has only its own stages."""
    whole = tensorhaul.load(tensorhaul.dumps(ARRAYS), name)
    return {
        key: spread(tensor, AXES.get(key))
        for key, tensor in whole.items()
        if not key.startswith("stage") or int(key[6:]) * size // 12 == rank
    }


def as_one_process_would():
    tensors = distributed()
    for budget in (20_000, save_schedule.BUDGET):
        save_schedule.BUDGET = budget
        for number, options in enumerate([{}, {"checksums": True}, {"dtype": "bf16"}]):
            options = options | {"max_shard_size": 300_000, "metadata": {"k": "v"}}
            tensorhaul.save(ARRAYS, alone := folder / f"alone{rank}-{number}", **options)
            tensorhaul.save(tensors, folder / "group", group=world, **options)
            assert same_files(folder / "group", alone)
    tensorhaul.save(tensors, folder / "even", group=world)
    assert len(list(folder.glob("even/*.safetensors"))) == size
    tensorhaul.save(tensors, folder / "one.safetensors", group=world)
    assert (folder / "one.safetensors").read_bytes() == tensorhaul.dumps(ARRAYS)
    assert_same(tensorhaul.load(folder / "even"), ARRAYS)

    zeros = tensorhaul.load(tensorhaul.dumps({k: v * 0 for k, v in ARRAYS.items()}), name)
    into = {key: spread(t, t.ndim - 1 if key in AXES else None) for key, t in zeros.items()}
    loaded = tensorhaul.load_state(folder / "even", into=into, group=world)
    tensorhaul.save(loaded, folder / "one.safetensors", group=world)
    assert (folder / "one.safetensors").read_bytes() == tensorhaul.dumps(ARRAYS)


def a_conversion():
    save_schedule.BUDGET = 20_000
    source, options = folder / "source", {"dtype": "f16", "max_shard_size": 200_000}
    tensorhaul.save(ARRAYS, source, group=world)
    if rank == 0:
        (source / "config.json").write_text('{"dtype": "float32"}')
    total(0)
    tensorhaul.convert(source, alone := folder / f"converted{rank}", **options)
    tensorhaul.convert(source, folder / "converted", group=world, **options)
    assert same_files(folder / "converted", alone)

    save_schedule.BUDGET = 1_000_000
    square = floats(2000, 1000)
    tensorhaul.save(dict.fromkeys("abcdef", square), source, group=world)
    with tensorhaul.open(source) as checkpoint:
        doubled, before = {key: t.T * 2 for key, t in checkpoint.lazy().items()}, bytes_read()
        tensorhaul.save(doubled, folder / "doubled", group=world)
        assert bytes_read() - before < (6 / size + 1) * square.nbytes
        into = {"a": spread(doubled["a"].read(name) * 0, 0)}
        tensorhaul.load_into(into, {"a": doubled["a"]}, group=world)
    tensorhaul.save(into, one := folder / "one.safetensors", group=world)
    assert tensorhaul.diff(one, {"a": square.T * 2})
    assert tensorhaul.diff(folder / "doubled", dict.fromkeys("abcdef", square.T * 2))


def dequantising():
    save_schedule.BUDGET = 20_000
    source, one = folder / "fp8", folder / "one.safetensors"
    codes, scale = (floats(70, 96) * 50).astype("float8_e4m3fn"), floats(70, 1, seed=1)
    tensorhaul.save({"a.weight": codes, "a.weight_scale": scale}, source, group=world)
    if rank == 0:
        (source / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    total(0)
    values, options = codes.astype("f4") * scale, {"dequantize": True, "group": world}
    part = tensorhaul.load(source, name, split=1, **options)
    assert_same(part, {"a.weight": np.split(values, size, 1)[rank]})
    whole = tensorhaul.load({"a": values * 0}, name)["a"]
    tensorhaul.load_into(into := {"a.weight": spread(whole, 0)}, source, **options)
    tensorhaul.save(into, one, group=world)
    tensorhaul.convert(source, folder / "plain", **options)
    assert tensorhaul.diff(one, {"a.weight": values}) and tensorhaul.diff(folder / "plain", one)

    tuned = {"a.weight": floats(70, 96, seed=2)}
    alone = tensorhaul.convert(tuned, folder / f"tuned{rank}", quantize_like=source)
    assert tensorhaul.convert(tuned, folder / "tuned", quantize_like=source, group=world) == alone
    assert tensorhaul.diff(folder / "tuned", folder / f"tuned{rank}")


def in_the_background():
    tensors = distributed()
    for step in range(3):
        state = {"model": tensors, "step": step, "own": {rank: np.full(2, rank)}}
        saving = tensorhaul.save_state(state, folder / "run", group=world, background=True)
        state["own"][rank] += 9
        for _ in range(20):
            assert total(rank) == sum(range(size))
    saving.result()
    state = tensorhaul.load_state(folder / "run", framework="numpy")
    assert_same(state["model"], ARRAYS)
    assert state["step"] == 2 and [own[0] for own in state["own"].values()] == list(range(size))
    into = {"own": {rank: np.zeros(2, int)}}
    assert tensorhaul.load_state(folder / "run", into=into)["own"][rank][0] == rank
    with pytest.raises(tensorhaul.NoMatchError, match=f"one of {size} ranks"):
        tensorhaul.load_state(folder / "run", into=into, group=tensorhaul.Rank(rank, size + 1))


def disagreements():
    target, last = folder / "refused", rank == size - 1
    for state, options, phrase in (
        ({"log": {"loss": 0.5 + last}}, {}, r"'log.loss' differs.*0.5 on rank 0.*{rank: value}"),
        ({"random": np.full(3, last)}, {}, "'random' differs"),
        ({"late": np.arange(1 << 20) // 900_000 * last}, {}, "'late' differs"),
        ({"cast": np.arange(1 << 21) // 2_000_000.0 * last}, {"dtype": "f16"}, "'cast' differs"),
        ({"a": floats(1 + last)}, {}, r"'a' differs.*\(1,\)"),
        ({"a": object() if last else 1}, {}, f"rank {size - 1} failed.*'a' is a object"),
        ({}, {"checksums": last}, "other options"),
    ):
        with pytest.raises(GroupError, match=phrase):
            tensorhaul.save_state(state, target, group=world, **options)
    assert not target.exists()
    tensorhaul.save({"bn.running_mean": np.full(1, rank)}, folder / "statistics", group=world)
    assert tensorhaul.load(folder / "statistics")["bn.running_mean"] == 0
    if name != "jax":
        with pytest.raises(tensorhaul.UnsupportedError, match="group="):
            tensorhaul.save(distributed(), target)


def _fail(*_):
    raise OSError(28, "No space left on device")


def failures():
    save_schedule.BUDGET, target, tensors = 20_000, folder / "kept", distributed()
    tensorhaul.save(old := {"old": floats(2)}, target, group=world)
    steps = [(1, AtomicFile, "write"), (0, AtomicFile, "write"), (1, AtomicFile, "commit")]
    steps += [(0, FolderDestination, "join_details"), (0, FolderDestination, "_seal")]
    for background in (False, True):
        for culprit, owner, method in steps:
            with pytest.MonkeyPatch.context() as patch:
                if rank == culprit:
                    patch.setattr(owner, method, _fail)
                with pytest.raises(GroupError, match=f"rank {culprit} failed.*No space"):
                    tensorhaul.save(tensors, target, group=world, background=background).result()
            assert_same(tensorhaul.load(target), old)
    tensorhaul.save(old, target, group=world)
    assert os.listdir(target) == ["model.safetensors"]


def a_slow_commit():
    seal, gather, votes = FolderDestination._seal, Coordinator._gather, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Coordinator, "_gather", lambda *a: votes.append(a[1]) or gather(*a))
        patch.setattr(FolderDestination, "_seal", lambda *a: time.sleep(6) or seal(*a))
        tensorhaul.save({"a": floats(1)}, folder / "slow", group=world)
    assert (b"\0" in votes) == (rank == 0) and list(tensorhaul.load(folder / "slow")) == ["a"]


def a_commit_beside_a_group_on_gpus():
    """The caller's group poses as one on GPUs, so the wait goes over a real gloo group of ours."""
    for_long_waits, gather = Coordinator.for_long_waits, Coordinator._gather
    publish, waits, votes = FolderDestination.publish, [], []

    def as_on_gpus(ranks):
        posing = Coordinator(copy.copy(ranks.group))
        posing.group.vote_device, posing.share = "a GPU", ranks.share
        waits.append(for_long_waits(posing))
        waits[-1].group.patience = 0.01
        return waits[-1]

    def publish_late(*arguments):
        while (waits[-1], b"\0") not in votes:
            time.sleep(0.01)
        publish(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Coordinator, "for_long_waits", as_on_gpus)
        patch.setattr(Coordinator, "_gather", lambda *a: votes.append(a) or gather(*a))
        patch.setattr(FolderDestination, "publish", publish_late)
        tensorhaul.save(distributed(), folder / "late", group=world)
    assert_same(tensorhaul.load(folder / "late"), ARRAYS)
    assert votes[-1][0] is waits[0]
    # A background save may be using its own group meanwhile.
    assert waits[0].group._group is not ranks_of(world).beside("background").group._group


def a_late_rank_joins_a_side_group():
    def agree_late(_):
        time.sleep(0.5 * (rank == late))
        return 1000 + late

    for late in range(3):
        side = ranks_of(world).group.beside(f"late {late}", agree_late)
        tensorhaul.save(ARRAYS, folder / "side", group=side._group)
    assert_same(tensorhaul.load(folder / "side"), ARRAYS)


def rows_of_a_gather_stay_on_the_host():
    """Paddle 3.0 makes missing rows with `empty_like`, on the current device."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(paddle, "empty_like")
        tensorhaul.save(distributed(), folder / "rows", group=world, background=True).result()
    assert_same(tensorhaul.load(folder / "rows"), ARRAYS)


def a_commit_that_outlasts_nccls_timeout():
    import datetime

    torch.cuda.set_device(rank)
    group = torch.distributed.new_group(backend="nccl", timeout=datetime.timedelta(seconds=15))
    publish = FolderDestination.publish
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FolderDestination, "publish", lambda *a: time.sleep(25) or publish(*a))
        tensorhaul.save({"a": torch.ones(3, device="cuda")}, folder / "nccl", group=group)
    assert tensorhaul.load(folder / "nccl")["a"].all()


def killed():
    save_schedule.BUDGET, culprit = 20_000, int(os.environ["CULPRIT"])
    tensorhaul.save({"old": floats(2)}, folder / "kept", group=world)
    if rank == culprit:
        AtomicFile.write = lambda *_: os.kill(os.getpid(), 9)
    with pytest.raises(GroupError, match="lost its group"):
        tensorhaul.save(distributed(), folder / "kept", group=world)
    finish_rank()


def to_a_bucket():
    save_schedule.BUDGET = 20_000
    tensors, url = distributed(), os.environ["BUCKET"]
    for options in ({}, {"max_shard_size": 300_000, "checksums": True}, {"max_shard_size": "1GB"}):
        tensorhaul.save(tensors, url, group=world, **options)
        assert_same(tensorhaul.load(url, name, group=world), ARRAYS)
        total(0)
    tensorhaul.save(
        {"last": floats(9)} if rank == size - 1 else {}, url + "m.safetensors", group=world
    )
    with pytest.raises((FileExistsError, GroupError), match="exists"):
        tensorhaul.save(tensors, url, group=world, overwrite=False)


def training_to_a_bucket():
    """It resumes if it can. The last rank dies in the midst of the upload that DEATH names."""
    from torch.distributed.fsdp import fully_shard

    from tensorhaul._storage.remote.upload import Upload

    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(1500, 1500), mesh=mesh)
    optimizer, url = torch.optim.AdamW(model.parameters()), os.environ["BUCKET"]
    state, commit = {"model": model, "optimizer": optimizer, "step": 0}, Upload.commit
    try:
        state = tensorhaul.load_state(url, into=state, group=world)
    except GroupError as error:
        assert isinstance(error.__cause__, FileNotFoundError)

    def die(upload):
        while not upload._queue.empty():
            time.sleep(0.01)
        os.kill(os.getpid(), 9)

    for step in range(state["step"] + 1, 4):
        loss = model(torch.tensor(floats(2, 1500, seed=step))).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print("loss", step, loss.item(), flush=True)
        Upload.commit = die if (str(step), rank) == (os.environ["DEATH"], size - 1) else commit
        tensorhaul.save_state(state | {"step": step}, url, group=world, background=True).result()


def two_dimensions():
    """FSDP2 over tensor parallelism, and rows that are dealt out in turns."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel
    from torch.distributed.tensor.placement_types import _StridedShard

    grid = dtensors.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 14), torch.nn.Linear(14, 3))
    whole = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    styles = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    fully_shard(parallel.parallelize_module(model, grid["tensor"], styles), mesh=grid["data"])
    turns = torch.arange(32.0).view(16, 2)
    local = turns.view(2, 4, 2, 2)[:, rank].reshape(4, 2)
    strided = dtensors.DTensor.from_local(local, mesh, [_StridedShard(0, split_factor=2)])
    tensorhaul.save(model.state_dict() | {"turns": strided}, folder / "grid", group=world)
    assert_same(tensorhaul.load(folder / "grid"), whole | {"turns": turns})
    half = torch.distributed.new_subgroups(2)[0]
    with pytest.raises(GroupError, match=r"hole.*all the ranks of its mesh"):
        tensorhaul.save(model, folder / f"half{rank // 2}", group=half)


def stages():
    stage = torch.nn.ModuleDict({str(rank): torch.nn.Linear(1, 1)})
    stage.register_buffer("count", torch.tensor(rank))
    with pytest.warns(RuntimeWarning, match=r"'model\.count' differ between ranks"):
        tensorhaul.save_state({"model": stage}, folder / "stages", group=world)
    tensorhaul.load_state(folder / "stages", into={"model": stage}, group=world)
    assert stage.count == 0


def a_layer_with_distributed_weights():
    def new_run(seed):
        paddle.seed(seed)
        layer = paddle.nn.Linear(3, 4)
        layer.weight = spread(layer.weight, 1)
        return layer, paddle.optimizer.Adam(0.1, parameters=layer.parameters())

    def losses(layer, optimizer):
        for _ in range(3):
            (loss := (layer(paddle.ones([2, 3])) ** 2).sum()).backward()
            optimizer.step()
            optimizer.clear_grad()
            yield loss._local_value().item()

    list(losses(*(run := new_run(0))))
    tensorhaul.save_state(run, folder / "layer", group=world)
    resumed = tensorhaul.load_state(folder / "layer", into=new_run(1), group=world)
    assert list(losses(*resumed)) == list(losses(*run))


def without_a_group():
    tensorhaul.save(distributed(), folder / "implied")
    assert_same(tensorhaul.load(folder / "implied"), ARRAYS)


def llama():
    """Two ranks train and save; any other number resumes from that."""
    import transformers
    from torch.distributed.fsdp import fully_shard

    sizes = {"hidden_size": 16, "intermediate_size": 22, "vocab_size": 50}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, num_attention_heads=2, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(size)
    model = transformers.LlamaForCausalLM(config)
    for part in (*model.model.layers, model) if size > 1 else ():
        fully_shard(part, mesh=mesh)
    optimizer, tokens = torch.optim.AdamW(model.parameters(), 0.01), torch.arange(9)[None]

    def losses(steps):
        for _ in range(steps):
            (loss := model(tokens, labels=tokens).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    state = {"model": model, "optimizer": optimizer}
    if not (folder / "run").exists():
        list(losses(2))
        tensorhaul.save(model, folder / "model", group=world)
        config.save_pretrained(folder / "model") if rank == 0 else None
        saving = tensorhaul.save_state(state, folder / "run", group=world, background=True)
        np.save(folder / f"losses{rank}.npy", list(losses(3)))
        saving.result()
    else:
        tensorhaul.load_state(folder / "run", into=state, group=world if size > 1 else None)
        tolerance = 0 if size == 2 else 1e-5  # gradients are averaged in another order
        assert np.allclose(list(losses(3)), np.load(folder / "losses0.npy"), tolerance, 0)


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if name == "torch":
        import torch
        from torch.distributed import tensor as dtensors

        torch.distributed.init_process_group("gloo")
        world, mesh = torch.distributed.group.WORLD, dtensors.init_device_mesh("cpu", (size,))

        def spread(tensor, axis):
            if axis is None:
                return tensor
            return dtensors.distribute_tensor(tensor, mesh, [dtensors.Shard(axis)])

        def total(value):
            torch.distributed.all_reduce(summed := torch.tensor([value]))
            return summed.item()

    elif name == "paddle":
        import paddle

        world = paddle.distributed.init_parallel_env()
        mesh = paddle.distributed.ProcessMesh(list(range(size)))

        def spread(tensor, axis):
            if axis is None:
                return tensor
            dist = paddle.distributed  # which cannot cut one row into three
            placement = dist.Shard(axis) if tensor.shape[axis] >= size - 1 else dist.Replicate()
            return dist.shard_tensor(tensor, mesh, [placement])

        def total(value):
            paddle.distributed.all_reduce(summed := paddle.to_tensor([value]))
            return summed.item()

    else:
        import jax
        from jax.experimental import multihost_utils

        jax.config.update("jax_num_cpu_devices", 2)
        address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
        jax.distributed.initialize(
            address,
            size,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        world, mesh = "jax", jax.sharding.Mesh(jax.devices(), ("x",))

        def spread(tensor, axis):
            if axis is None or tensor.shape[axis] % mesh.size:
                return tensor
            sharding = jax.NamedSharding(mesh, jax.P(*[None] * axis, "x"))
            return jax.make_array_from_callback(
                tensor.shape, sharding, np.asarray(tensor).__getitem__
            )

        def total(value):
            return multihost_utils.process_allgather(np.array(value)).sum()

    globals()[sys.argv[3]]()
    total(0)  # no rank leaves while another needs it
    if name == "torch":
        torch.distributed.destroy_process_group()
    if name == "jax":  # its ranks take leave of each other at the shutdown
        print("finished", flush=True)
    else:
        finish_rank()
