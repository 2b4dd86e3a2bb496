"""The GPU pipeline: on a simulated device always, and on real ones with `pytest -m cuda`."""

import concurrent.futures
import functools
import logging
import os
import threading
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import tensorhaul
from tensorhaul import FormatError, GroupError
from tensorhaul._common.runtime import host_memory
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.base import Device
from tensorhaul._gpu import gds, pinned_pool
from tensorhaul._read.session import LoadSession
from tensorhaul._storage.folder_destination import FolderDestination
from tensorhaul._write import background, tensor_source
from tensorhaul._write.snapshot import Buffers

import support
from support import assert_same, direct, floats, handmade, sample, simulated_gpu

ARRAYS = {
    "odd": sample("U8", (3,)),
    "big": floats(2500, 2001),
    "empty": floats(0, 2),
    "s": floats(),
}
ARRAYS |= {f"expert.{i}": floats(33, 100 * i + 1, seed=i) for i in range(40)}
ARRAYS |= {
    d.value: sample(d, (5, 7)) for d in support.WHOLE if d in ("BOOL", "I64", "F8_E4M3", "C64")
}


class Simulated:
    name = "simulated"

    def __init__(self, monkeypatch):
        self.driver, self.adapter = simulated_gpu.Driver(), simulated_gpu.Adapter()
        pool = pinned_pool.PinnedPool(self.driver)
        monkeypatch.setattr(pinned_pool, "current_pool", lambda: pool)
        monkeypatch.setattr(pinned_pool, "SLOT", 1 << 20)
        monkeypatch.setattr(pinned_pool, "SLOTS", 3)
        monkeypatch.setattr(frameworks, "_registered", {self.name: self.adapter})

    def host(self, tensor):
        return tensor.numpy()

    def fill_later(self, tensor, array):
        tensor.fill_later(array)


class Torch:
    name = "torch"

    def host(self, tensor):
        assert tensor.is_cuda
        return tensor.cpu()

    def fill_later(self, tensor, array):
        import torch

        values = torch.from_numpy(array).cuda()
        torch.cuda._sleep(200_000_000)
        tensor.copy_(values)


class Paddle:
    name = "paddle"

    def host(self, tensor):
        assert tensor.place.is_gpu_place()
        return tensor.cpu()

    def fill_later(self, tensor, array):
        tensor.set_value(array)


@pytest.fixture
def simulated(monkeypatch):
    gpu = Simulated(monkeypatch)
    yield gpu
    assert gpu.driver.in_flight() == 0
    assert gpu.driver.pinned <= 3 * ((1 << 20) + 4096)


REAL = [
    pytest.param(name, marks=pytest.mark.cuda)
    for name in ("torch", "paddle")
    if name in support.FRAMEWORKS
]


@pytest.fixture(params=["simulated", *REAL])
def gpu(request):
    if request.param == "simulated":
        return request.getfixturevalue("simulated")
    return Torch() if request.param == "torch" else Paddle()


@pytest.fixture
def saved(path):
    path.write_bytes(handmade(ARRAYS, start=3))
    return path


def on_host(gpu, tensors):
    return {name: gpu.host(tensor) for name, tensor in tensors.items()}


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [None, "bfloat16", "float64"])
def test_loads(gpu, saved, io, dtype):
    loaded = tensorhaul.load(saved, gpu.name, "cuda", io=io, dtype=dtype)
    assert_same(on_host(gpu, loaded), tensorhaul.load(saved, dtype=dtype))


def test_shards_buffers_and_streams(gpu, tmp_path):
    tensorhaul.save(ARRAYS, tmp_path, max_shard_size="3MB")
    assert_same(on_host(gpu, tensorhaul.load(tmp_path, gpu.name, 0)), ARRAYS)
    assert_same(on_host(gpu, tensorhaul.load(tensorhaul.dumps(ARRAYS), gpu.name, "cuda:0")), ARRAYS)
    assert_same(
        on_host(gpu, dict(tensorhaul.stream(tmp_path, gpu.name, 0, max_memory="2MB"))), ARRAYS
    )


def test_lazy_and_quantised_tensors(gpu, tmp_path):
    codes = (floats(2000, 768) * 50).astype("float8_e4m3fn")
    scale = floats(2000, 1, seed=1)
    tensorhaul.save({"a.weight": codes, "a.weight_scale": scale}, tmp_path)
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    values = codes.astype("f4") * scale
    loaded = tensorhaul.load(tmp_path, gpu.name, 0, dequantize=True, dtype="bfloat16")
    assert_same(on_host(gpu, loaded), {"a.weight": values.astype("bfloat16")})
    with tensorhaul.open(tmp_path, dequantize=True) as checkpoint:
        part = checkpoint.lazy()["a.weight"].T[5:].read(gpu.name, 0)
    assert_same({"": gpu.host(part)}, {"": values.T[5:]})


def test_slices_from_many_threads(gpu, saved):
    indices = [
        np.s_[5:],
        np.s_[:, 1000:],
        np.s_[::-2],
        np.s_[[3, 2000]],
        np.s_[7, 7],
        np.s_[:0],
    ] * 3
    with (
        tensorhaul.open(saved, gpu.name, "cuda") as c,
        concurrent.futures.ThreadPoolExecutor(6) as pool,
    ):
        parts = list(pool.map(c.slice("big").__getitem__, indices))
    for index, part in zip(indices, parts, strict=True):
        assert_same({"": gpu.host(part)}, {"": ARRAYS["big"][index]})


@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, {"checksums": True, "dedupe": True}])
def test_saves_wait_for_queued_work(gpu, saved, tmp_path, options):
    loaded = tensorhaul.load(saved, gpu.name, "cuda")
    gpu.fill_later(loaded["big"], changed := ARRAYS["big"] + 1)
    tensorhaul.save(loaded, tmp_path / "gpu", **options)
    tensorhaul.save(ARRAYS | {"big": changed}, tmp_path / "host", **options)
    assert (tmp_path / "gpu").read_bytes() == (tmp_path / "host").read_bytes()


@pytest.fixture
def snapshots(gpu, monkeypatch, tmp_path):
    """Gives what saves in the background to its end. Nothing of the snapshots may stay pinned."""

    def save(*arguments, meanwhile=lambda: None, **options):
        before = set(threading.enumerate())
        saving = tensorhaul.save(*arguments, background=True, **options)
        meanwhile()
        support.join_threads(set(threading.enumerate()) - before)
        saving.result()

    monkeypatch.setattr(background, "_idle_buffers", {})
    yield save
    save({}, tmp_path / "nothing.safetensors")


@pytest.mark.parametrize("dtype", [None, "f16"])
def test_a_background_save_has_its_snapshot_when_it_returns(gpu, saved, path, dtype, snapshots):
    loaded, pinned = tensorhaul.load(saved, gpu.name, "cuda"), []
    for step in (1, 2):
        gpu.fill_later(loaded["big"], changed := ARRAYS["big"] + step)
        overwrite = functools.partial(gpu.fill_later, loaded["big"], changed * 0)
        snapshots(loaded, path, dtype=dtype, meanwhile=overwrite)
        assert path.read_bytes() == tensorhaul.dumps(ARRAYS | {"big": changed}, dtype=dtype)
        pinned.append(dict(gpu.driver.registered) if gpu.name == "simulated" else None)
    assert pinned[0] == pinned[1]


@pytest.mark.parametrize("options", [{}, {"dtype": "f16"}, {"checksums": True}])
def test_direct_writes_from_a_gpu_and_from_its_snapshot(
    gpu, saved, path, snapshots, monkeypatch, options
):
    loaded = tensorhaul.load(saved, gpu.name, "cuda")
    tensorhaul.save(ARRAYS, path, **options)
    expected = path.read_bytes()
    direct.force(monkeypatch.setattr, block=64 << 10)
    for save in (tensorhaul.save, snapshots):
        path.unlink()
        save(loaded, path, **options)
        assert path.read_bytes() == expected


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_cold_stream(gpu, saved, dtype):
    direct.evict(saved)
    streamed = dict(tensorhaul.stream(saved, gpu.name, "cuda", dtype=dtype, max_memory="3MiB"))
    assert_same(on_host(gpu, streamed), tensorhaul.load(saved, dtype=dtype))


def test_pinned_snapshots_follow_the_states_size(gpu, path, snapshots, monkeypatch):
    """A real driver refuses to pin an address again that was freed while pinned."""
    driver, pinned = pinned_pool.current_pool().driver, {}
    pin, unpin = driver.pin, driver.unpin
    states = [{"a": floats(mib << 18, seed=mib)} for mib in (9, 21, 1, 21, 3)]
    on_gpu = [tensorhaul.load(tensorhaul.dumps(state), gpu.name, "cuda") for state in states]
    monkeypatch.setattr(driver, "pin", lambda at, size: pin(at, size) or pinned.update({at: size}))
    monkeypatch.setattr(driver, "unpin", lambda at: unpin(at) or pinned.pop(at))
    for state, tensors in zip(states, on_gpu, strict=True):
        snapshots(tensors, path)
        assert_same(tensorhaul.load(path), state)
        assert 0 <= sum(pinned.values()) - state["a"].nbytes <= 2 << 20


def test_pinned_memory_that_loses_its_owner_is_not_freed(simulated, saved):
    loaded = tensorhaul.load(saved, simulated.name, "cuda", select="big")
    before, mappings = simulated.driver.pinned, len(host_memory._mappings)
    source = tensor_source.from_tensor("big", loaded["big"], simulated.adapter)
    Buffers().copy([source])  # as those of a save in a signal handler
    assert simulated.driver.pinned > before and len(host_memory._mappings) > mappings
    with simulated.driver.device(0):
        pinned_pool.current_pool().unpin_unused()
    assert simulated.driver.pinned == before and len(host_memory._mappings) <= mappings


def test_a_snapshot_that_cannot_be_pinned_is_only_slower(simulated, saved):
    loaded = tensorhaul.load(saved, simulated.name, "cuda", select="big")
    simulated.driver.room_to_pin = simulated.driver.pinned
    [copy] = Buffers().copy([tensor_source.from_tensor("big", loaded["big"], simulated.adapter)])
    assert b"".join(piece.tobytes() for piece in copy.pieces()) == ARRAYS["big"].tobytes()


def test_load_into_waits_for_queued_work(gpu, saved):
    zeros = tensorhaul.dumps({name: np.zeros_like(array) for name, array in ARRAYS.items()})
    target = tensorhaul.load(zeros, gpu.name, "cuda", dtype={"expert.*": "f16"})
    gpu.fill_later(target["big"], ARRAYS["big"] + 1)
    tensorhaul.load_into(target, saved)
    assert_same(on_host(gpu, target), tensorhaul.load(saved, dtype={"expert.*": "f16"}))


def test_a_short_file_fails_cleanly(gpu, saved):
    with tensorhaul.open(saved, gpu.name, "cuda") as checkpoint:
        os.truncate(saved, 15 << 20)
        with pytest.raises(FormatError, match="cut off"):
            checkpoint["big"]
    assert_same(on_host(gpu, tensorhaul.load(tensorhaul.dumps(ARRAYS), gpu.name, 0)), ARRAYS)


def test_gds_gives_the_right_bytes_and_says_what_ran(gpu, saved, caplog):
    with (
        warnings.catch_warnings(record=True) as caught,
        caplog.at_level(logging.INFO, "tensorhaul"),
    ):
        warnings.simplefilter("always")
        loaded = tensorhaul.load(saved, gpu.name, "cuda", io="gds")
    assert_same(on_host(gpu, loaded), ARRAYS)
    (said,) = [str(warning.message) for warning in caught] + caplog.messages
    assert "GPUDirect Storage" in said
    print(said)


def test_two_devices(simulated, saved):
    loaded = tensorhaul.load(saved, simulated.name, {"expert.*": 1, "*": 0})
    assert_same(on_host(simulated, loaded), ARRAYS)
    assert (loaded["big"].index, loaded["expert.3"].index) == (0, 1)


def test_without_a_driver_the_framework_moves_the_tensors(simulated, saved, monkeypatch):
    monkeypatch.setattr(pinned_pool, "current_pool", lambda: None)
    loaded = tensorhaul.load(saved, simulated.name, "cuda")
    tensorhaul.load_into(loaded, saved)
    assert tensorhaul.dumps(loaded) == tensorhaul.dumps(ARRAYS)


@pytest.mark.parametrize("fault", ["allocation", "copy"])
def test_out_of_memory_leaves_no_copy_in_flight(simulated, saved, fault):
    driver, adapter = simulated.driver, simulated.adapter
    changes = {"allocation": (adapter, "room", 1 << 20)}
    owner, attribute, value = changes.get(fault, (driver, "fail_at_copy", 7))
    before = getattr(owner, attribute)
    setattr(owner, attribute, value)
    with pytest.raises(MemoryError):
        tensorhaul.load(saved, simulated.name, "cuda")
    assert driver.in_flight() == 0
    setattr(owner, attribute, before)
    assert_same(on_host(simulated, tensorhaul.load(saved, simulated.name, "cuda")), ARRAYS)


def test_little_room_to_pin_means_fewer_slots(simulated, saved):
    simulated.driver.room_to_pin = 2 << 20
    loaded = tensorhaul.load(saved, simulated.name, "cuda")
    assert tensorhaul.dumps(loaded) == tensorhaul.dumps(ARRAYS) and simulated.driver.copies > 40


@pytest.mark.heavy
@pytest.mark.parametrize("fault", ["pin", "error", "upload", "download"])
def test_a_ring_that_fails_its_test_is_not_used(simulated, saved, monkeypatch, fault):
    changes = {"pin": ("room_to_pin", 0), "error": ("fail_at_copy", 1)}
    monkeypatch.setattr(simulated.driver, *changes.get(fault, (fault, lambda *_: None)))
    with pytest.warns(RuntimeWarning, match="its own transfers are used") as caught:
        loaded = tensorhaul.load(saved, simulated.name, "cuda")
        tensorhaul.load_into(loaded, saved)
        assert tensorhaul.dumps(loaded) == tensorhaul.dumps(ARRAYS)
    assert len(caught) == 1 and simulated.driver.copies <= 2


def test_the_ring_passes_its_test(gpu):
    assert pinned_pool.checked_pool(frameworks.get(gpu.name), 0) is not None


def test_a_failed_save_gives_its_slots_back(simulated, saved):
    class Full:
        def write(self, data):
            raise OSError("full")

    loaded = tensorhaul.load(saved, simulated.name, "cuda", select="big")
    for _ in range(4):
        with pytest.raises(OSError, match="full"):
            tensorhaul.save(loaded, Full())
        assert simulated.driver.in_flight() == 0


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({}, None),
        ({"counts": [4096, 1, 70_000]}, None),
        ({"direct": False}, "compatibility mode"),
        ({"counts": [4096, -5027]}, "-5027"),
        ({"counts": [-1]}, "gave -1"),
        ({"counts": [100, 0]}, "gave 0"),
    ],
)
def test_cufile_counts_and_codes(simulated, saved, monkeypatch, options, phrase):
    cufile = simulated_gpu.CuFile(**options)
    monkeypatch.setattr(gds, "cufile", lambda: cufile)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with tensorhaul.open(saved, simulated.name, "cuda", io="gds") as checkpoint:
            loaded = dict(checkpoint)
    assert_same(on_host(simulated, loaded), ARRAYS)
    assert [phrase in str(warning.message) for warning in caught] == [True] * bool(phrase)
    assert not cufile.handles and (phrase or cufile.bytes_read >= ARRAYS["big"].nbytes)


def test_gds_on_the_cpu_falls_back(saved):
    with pytest.warns(RuntimeWarning, match="needs a CUDA device") as caught:
        assert_same(tensorhaul.load(saved, io="gds"), ARRAYS)
    assert len(caught) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_the_drop_in_and_its_prefetch(saved, device):
    from tensorhaul.safetensors import SafetensorError, safe_open
    from tensorhaul.safetensors.torch import load_file, save

    loaded = load_file(saved, device)
    assert_same(loaded, tensorhaul.load(saved, select=list(loaded)))
    assert str(loaded["big"].device) == device
    assert save(loaded) == save({name: tensor.cpu() for name, tensor in loaded.items()})
    with safe_open(saved, "pt", device) as file:
        assert_same({"": file.get_slice("big")[:, 5:9]}, {"": ARRAYS["big"][:, 5:9]})
        with file.prefetch({"s": None, "big": slice(3, 9), "odd": None}) as loader:
            assert (loader.names(), len(loader)) == (["odd", "big", "s"], 3)
            assert_same({"": loader.take("big")}, {"": ARRAYS["big"][3:9]})
            with pytest.raises(SafetensorError, match="already taken"):
                loader.take("big")
            assert_same(dict(loader), {"odd": ARRAYS["odd"], "s": ARRAYS["s"]})
        assert_same(dict(file.prefetch()), loaded)
        for plan in ({"big": slice(None, None, 2)}, {"s": slice(1)}, {"no": None}):
            with pytest.raises(SafetensorError):
                file.prefetch(plan)


@pytest.mark.cuda
def test_torch_modules_streams_and_views_on_cuda(path):
    import torch

    source = torch.nn.Linear(1000, 3000).cuda()
    views = {"t": source.weight.T, "z": torch.complex(source.weight, source.weight).conj()}
    assert tensorhaul.dumps(views) == tensorhaul.dumps({k: v.cpu() for k, v in views.items()})
    tensorhaul.save(source.state_dict(), path)
    with torch.device("meta"):
        target = torch.nn.Linear(1000, 3000)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensorhaul.load_into(target, path, device="cuda")
        assert torch.equal(target.weight, source.weight)
    strided = {"weight": torch.zeros(1000, 3000, device="cuda").T}
    tensorhaul.load_into(strided, path, strict=False)
    assert torch.equal(strided["weight"], source.weight)


@pytest.mark.cuda
@pytest.mark.parametrize("name", [name for name in ("jax",) if name in support.FRAMEWORKS])
def test_frameworks_that_move_their_own_tensors(name, saved):
    for device in (None, "cuda:0"):
        loaded = tensorhaul.load(saved, name, device, select=lambda key: key != "I64")
        assert {d.platform for d in loaded["big"].devices()} == {"gpu"}
        assert tensorhaul.dumps(loaded) == tensorhaul.dumps({key: ARRAYS[key] for key in loaded})


def test_gds_says_so_when_a_cast_keeps_it_out(simulated, saved):
    with pytest.warns(RuntimeWarning, match="casts"):
        tensorhaul.load(saved, simulated.name, "cuda", io="gds", dtype="f16", select="big")


def on_ranks(simulated, monkeypatch, size, work, network=None):
    network = network or simulated_gpu.Network(size)
    monkeypatch.setattr(frameworks, "process_group", lambda group: group)
    groups = [simulated_gpu.Group(simulated.adapter, network, index) for index in range(size)]
    with concurrent.futures.ThreadPoolExecutor(size) as threads:
        return list(threads.map(work, groups)), network


@pytest.mark.heavy
@pytest.mark.parametrize("dim", [None, 1])
@pytest.mark.parametrize("has_driver", [True, False])
def test_a_group_uploads_each_byte_once(simulated, saved, monkeypatch, dim, has_driver):
    if not has_driver:
        monkeypatch.setattr(pinned_pool, "current_pool", lambda: None)

    def load(group):
        options = {"select": ["big", "expert.*"], "split": {"big": dim}, "group": group}
        return tensorhaul.load(saved, simulated.name, group.index, **options)

    results, network = on_ranks(simulated, monkeypatch, 4, load)
    expected = {name: array for name, array in ARRAYS.items() if name in results[0]}
    for rank, loaded in enumerate(results):
        part = ARRAYS["big"] if dim is None else ARRAYS["big"][:, 501 * rank : 501 * (rank + 1)]
        assert_same(on_host(simulated, loaded), expected | {"big": part})
    total = sum(array.nbytes for array in expected.values())
    assert max(network.sent) < 0.27 * total and max(network.collectives) < 20
    if has_driver:  # beyond the data, only votes and each device's test of the pool travel
        assert total <= simulated.driver.uploaded < 1.05 * total
        assert simulated.adapter.moved < 0.05 * total


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_copies_that_differ_only_at_their_end_are_refused(simulated, tmp_path, monkeypatch, dtype):
    def save(group):
        values = floats(600_000)
        values[-1] = group.index
        tensors = tensorhaul.load(tensorhaul.dumps({"w": values}), simulated.name, group.index)
        with pytest.raises(GroupError, match="'w' differs between ranks"):
            tensorhaul.save(tensors, tmp_path / "run", group=group, dtype=dtype)

    on_ranks(simulated, monkeypatch, 2, save)
    assert not (tmp_path / "run").exists()


def test_no_rank_waits_for_a_commit_on_the_gpus_network(simulated, saved, tmp_path, monkeypatch):
    network, publish = simulated_gpu.Network(2), FolderDestination.publish

    def publish_once_the_other_waits(*arguments):
        networks = network, network.besides["waits"]
        while not any(each.barrier.n_waiting for each in networks):
            time.sleep(0.001)
        waiting.extend(each.barrier.n_waiting for each in networks)
        publish(*arguments)

    def save(group):
        tensors = tensorhaul.load(saved, simulated.name, group.index, select="expert.*")
        tensorhaul.save(tensors, tmp_path / "run", group=group)
        return tensors

    waiting = []
    monkeypatch.setattr(FolderDestination, "publish", publish_once_the_other_waits)
    results, _ = on_ranks(simulated, monkeypatch, 2, save, network)
    assert waiting == [0, 1]
    assert_same(tensorhaul.load(tmp_path / "run"), on_host(simulated, results[0]))


def test_the_drop_ins_loop_over_every_key_communicates_in_batches(simulated, path, monkeypatch):
    from tensorhaul.fastsafetensors import SafeTensorsFileLoader, _loader

    monkeypatch.setitem(_loader._FRAMEWORKS, "pytorch", simulated.name)
    tensorhaul.save(arrays := {f"t.{i}": floats(16, 16, seed=i) for i in range(1000)}, path)

    def loop(group):
        loader = SafeTensorsFileLoader(group, group.index)
        loader.add_filenames({0: [path]})
        buffer = loader.copy_files_to_device()
        return {key: buffer.get_tensor(key) for key in buffer.key_to_rank_lidx}

    results, network = on_ranks(simulated, monkeypatch, 2, loop)
    for loaded in results:
        assert_same(on_host(simulated, loaded), arrays)
    assert max(network.collectives) < 70 and max(network.sent) < 0.6 * 1000 * 1024


@pytest.mark.parametrize(
    ("backends", "bound_for", "data", "votes"),
    [
        ("cpu:gloo,cuda:nccl", "cuda:1", "cuda:1", None),
        ("cpu:gloo,cuda:nccl", None, None, None),
        ("cpu:gloo,cuda:gloo", "cuda:1", None, None),
        ("cuda:nccl", "cuda:1", "cuda:1", "cuda:1"),
        ("cuda:nccl", None, "cuda", "cuda"),
        ("xpu:xccl", "xpu:2", "xpu:2", "xpu:2"),
    ],
)
def test_which_backend_a_torch_group_uses(monkeypatch, backends, bound_for, data, votes):
    import torch

    from tensorhaul._frameworks.torch.group import TorchGroup

    def device(spec):
        return spec and Device("any", native=torch.device(spec))

    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: backends)
    group = TorchGroup(SimpleNamespace(device=device), SimpleNamespace(rank=int, size=int))
    group.prefer(device(bound_for))
    assert (group.device, group.vote_device) == (device(data), device(votes))


def test_the_drop_in_reads_ahead_to_a_gpu(simulated, saved, monkeypatch):
    from tensorhaul.safetensors import _file, safe_open

    monkeypatch.setitem(_file._FRAMEWORKS, "pt", simulated.name)
    monkeypatch.setattr(_file, "_MAPPED", (simulated.name,))
    asked, one = [], LoadSession.one
    monkeypatch.setattr(
        LoadSession, "one", lambda *arguments: (asked.append(1), one(*arguments))[1]
    )
    with safe_open(saved, "pt", "cuda") as file:
        loaded = {name: file.get_tensor(name) for name in file.offset_keys()}
    assert_same(on_host(simulated, loaded), {name: ARRAYS[name] for name in loaded})
    assert len(asked) < 10
    assert len(simulated.adapter.handed_over) == len(loaded) - len(asked)


@pytest.mark.cuda
def test_a_tensor_that_was_read_ahead_is_safe_on_the_callers_stream(path):
    import torch

    from tensorhaul.safetensors import safe_open

    tensorhaul.save({f"t.{n}": np.full(1 << 20, n, "f4") for n in range(20)}, path)
    with safe_open(path, "pt", "cuda") as file:
        kept = [file.get_tensor(f"t.{n}") for n in range(10)]
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = file.get_tensor("t.10")
            torch.cuda._sleep(500_000_000)
            copy = tensor.clone()
        del tensor
        kept += [torch.full((1 << 20,), -1.0, device="cuda") for _ in range(40)]
        torch.cuda.synchronize()
    assert (copy == 10).all()
