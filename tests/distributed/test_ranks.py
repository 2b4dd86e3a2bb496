"""Loading across ranks, with real processes."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorhaul
from tensorhaul import DType, Rank
from tensorhaul._distributed import schedule

import support
from rank_worker import ARRAYS, SPLIT, parts
from support import assert_same, floats, launching, run_python, sample

pytestmark = pytest.mark.xdist_group("ranks")
HERE = Path(__file__).parent
WORKER = HERE / "rank_worker.py"
GROUPS = [name for name in ("torch", "paddle") if name in support.FRAMEWORKS]


@pytest.fixture
def folder(tmp_path):
    tensorhaul.save(ARRAYS, tmp_path / "model", max_shard_size="4MB")
    for stem in "abc":
        tensors = {f"{stem}.{i}": floats(4, 6, seed=ord(stem) + i) for i in (2, 0, 1, 3)}
        metadata = {"k": "v"} if stem == "a" else None
        tensorhaul.save(tensors, tmp_path / f"{stem}.safetensors", metadata=metadata)
    return tmp_path


def run_scenario(size, name, folder, scenario):
    launching.run_ranks(size, WORKER, name, folder, scenario, warm=name)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_a_rank_alone(folder, size, io):
    for index in range(size):
        options = {"split": SPLIT, "group": Rank(index, size), "io": io}
        assert_same(tensorhaul.load(folder / "model", **options), parts(index, size))
        got = dict(tensorhaul.stream(folder / "model", dtype="bf16", **options))
        assert_same(got, parts(index, size, "bf16"))


@pytest.mark.parametrize("dtype", DType)
def test_parts_of_every_dtype_are_torch_chunks(dtype):
    import torch

    data = tensorhaul.dumps({"a": (array := sample(dtype, (5, 4)))})
    for dim in (0, 1):
        chunks = [*torch.arange(array.shape[dim]).chunk(4), torch.arange(0)]
        for index in range(4):
            got = tensorhaul.load(data, split=dim, group=Rank(index, 4))
            assert_same(got, {"a": array.take(chunks[index].numpy(), dim)})


def test_a_rank_reads_only_its_part(path):
    tensorhaul.save({"rows": floats(64, 1 << 15), "cols": floats(64, 1 << 15)}, path)
    before = support.bytes_read()
    tensorhaul.load(path, split={"rows": 0, "cols": 1}, group=Rank(1, 4), io="read")
    assert support.bytes_read() - before < (4 << 20) + 200_000


def test_bad_arguments():
    data = tensorhaul.dumps({"a": floats(2)})
    for options, error in (
        ({"split": 0}, ValueError),
        ({"split": 1, "group": Rank(0, 2)}, ValueError),
        ({"split": "rows", "group": Rank(0, 2)}, TypeError),
        ({"group": 2}, TypeError),
    ):
        with pytest.raises(error):
            tensorhaul.load(data, **options)
    with pytest.raises(ValueError, match="index"):
        Rank(2, 2)


@given(
    st.lists(st.tuples(st.integers(1, 9000), st.integers(1, 5000), st.booleans())),
    st.integers(1, 9),
)
def test_rounds_cover_each_row_once_and_are_balanced(shapes, size):
    tensors = [
        schedule.SharedTensor(number, rows, row * size, row if split else 0)
        for number, (rows, row, split) in enumerate(shapes)
    ]
    covered, read = [np.zeros(tensor.rows, int) for tensor in tensors], [0] * size
    planned = schedule.plan_rounds(tensors, size)
    for turns in planned:
        for rank, blocks in enumerate(turns):
            for block in blocks:
                covered[block.tensor.number][block.first : block.first + block.rows] += 1
                read[rank] += block.rows * block.tensor.row
            sent = sum(b.rows * (b.tensor.chunk or b.tensor.row) * size for b in blocks)
            assert sent <= schedule.BUDGET + 5001 * size * size
    assert all((counts == 1).all() for counts in covered)
    assert max(read) - min(read) <= 4 * 5000 * size + 2 * len(planned) * size * size


@pytest.mark.parametrize("scenario", ["results", "failures"])
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", GROUPS)
def test_ranks_load_one_checkpoint(name, size, scenario, folder):
    run_scenario(size, name, folder, scenario)


@pytest.mark.parametrize("name", GROUPS)
def test_a_subgroup(name, folder):
    run_scenario(3, name, folder, "subgroup")


@pytest.mark.parametrize("name", GROUPS)
def test_a_killed_rank_ends_the_others(name, folder):
    (code, output), (killed, _) = launching.launch(2, WORKER, name, folder, "killed", warm=name)
    assert killed == -9 and code != 0 and "finished" not in output
    assert name == "paddle" or "rank 0 lost its group" in output


def test_dtensors_of_fsdp_over_tensor_parallel(folder):
    run_scenario(4, "torch", folder, "dtensors")


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", GROUPS)
def test_the_fastsafetensors_drop_in_by_difference(name, size, folder):
    run_scenario(size, name, folder, "drop_in")


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "size"), [("torch:gloo", 2), ("torch:nccl", 1)])
def test_groups_on_one_gpu(name, size, folder):
    launching.run_ranks(size, WORKER, name, folder, "on_cuda")


@pytest.mark.cuda
def test_a_commit_may_outlast_nccls_timeout(tmp_path):
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    worker = HERE / "save_worker.py"
    scenario = "a_commit_that_outlasts_nccls_timeout"
    launching.run_ranks(2, worker, "torch", tmp_path, scenario)


def test_the_drop_ins_signatures_and_install(folder):
    import fastsafetensors

    from tensorhaul import fastsafetensors as ours

    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, getattr(p.default, "value", p.default)) for p in found]

    for name in ours.__all__:
        for method, function in vars(getattr(ours, name)).items():
            if method[0] != "_" or (method == "__init__" and name != "FilesBufferOnDevice"):
                assert parameters(function) == parameters(
                    getattr(getattr(fastsafetensors, name), method)
                )
    code = """
        from fastsafetensors import SafeTensorsFileLoader, SingleGroup
        tensorhaul.install()
        from fastsafetensors.parallel_loader import ParallelLoader
        from fastsafetensors.st_types import Device, DType
        loader = SafeTensorsFileLoader(SingleGroup())
        loader.add_filenames({0: [sys.argv[1]]})
        tensor = loader.copy_files_to_device().get_tensor("a.0", Device.from_str("cpu"), DType.F16)
        print(type(loader).__module__[:10], ParallelLoader.__module__[:10], tensor.dtype)
    """
    printed = run_python(code, folder / "a.safetensors", warm="torch")
    assert printed == "tensorhaul tensorhaul torch.float16"


JAX_PROCESS = """
import os, sys, jax, numpy as np, tensorhaul
rank = int(os.environ["RANK"])
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
jax.distributed.initialize(address, 2, rank, **options)
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
whole, read = tensorhaul.load(sys.argv[1], io="read")["a"], []
store = tensorhaul._storage.local.local_store.LocalStore
real = store.read_into
store.read_into = lambda self, offset, out: (read.append(len(out)), real(self, offset, out))
for spec in (jax.P("x"), jax.P(("x", "y")), jax.P("x", "y")):
    read.clear()
    array = tensorhaul.load(sys.argv[1], "jax", jax.NamedSharding(mesh, spec), io="read")["a"]
    assert sum(read) == whole.nbytes // 2, read
    assert all(np.array_equal(s.data, whole[s.index]) for s in array.addressable_shards)
try:
    data = tensorhaul.dumps({"odd": np.ones(3, "f4")})
    tensorhaul.load(data, "jax", jax.NamedSharding(mesh, jax.P("x")))
except tensorhaul.UnsupportedError as error:
    print("finished" if "'odd'" in str(error) else error)
"""


def test_each_jax_process_reads_only_its_shards(path, tmp_path):
    tensorhaul.save({"a": floats(8, 1 << 16)}, path)
    (tmp_path / "worker.py").write_text(JAX_PROCESS)
    launching.run_ranks(2, tmp_path / "worker.py", path, warm="jax")


LAUNCHERS = {
    "torch": "torch.distributed.run --nnodes 1 --nproc-per-node 2 --master-addr 127.0.0.1 "
    "--master-port {port} --local-addr 127.0.0.1",
    "paddle": "paddle.distributed.launch --master 127.0.0.1:{port} --host 127.0.0.1 --nnodes 1 "
    "--nproc_per_node 2",
}


@pytest.mark.parametrize(
    ("example", "size"),
    [
        ("torch_ranks", 1),
        ("torch_ranks", 2),
        ("paddle_ranks", 1),
        ("paddle_ranks", 2),
        ("jax_sharding", 4),
    ],
)
def test_examples(example, size, folder):
    command = [HERE.parents[1] / "examples" / f"{example}.py", folder / "a.safetensors"]
    if size == 2:
        launcher = LAUNCHERS[example.partition("_")[0]].format(port=launching.free_ports(1)[0])
        command = ["-m", *launcher.split(), *command]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo"}
    done = subprocess.run(
        [sys.executable, *command],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert f"{size} " in done.stdout and "equal to the checkpoint: True" in done.stdout


def test_the_fastsafetensors_drop_in_splits_for_a_rank(path):
    from tensorhaul.fastsafetensors import SafeTensorsFileLoader

    tensorhaul.save({"w": np.arange(4.0)}, path)
    loader = SafeTensorsFileLoader(tensorhaul.Rank(1, 2))
    loader.add_filenames({0: [path]})
    assert loader.copy_files_to_device().get_sharded("w", 0).tolist() == [2, 3]
