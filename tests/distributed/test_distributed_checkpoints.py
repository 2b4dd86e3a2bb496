"""Checkpoints that torch's and Paddle's ranks wrote."""

import itertools
import math
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import tensorhaul
from tensorhaul import DType, FormatError, Rank
from tensorhaul._formats import assembly
from tensorhaul._formats.stored_tensor import Chunk

import checkpoint_worker
import support
from checkpoint_worker import ARRAYS
from support import assert_same, launching, run_python, servers

pytestmark = [
    pytest.mark.xdist_group("ranks"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
KINDS = {
    "torch": ["plain", "threads", "alone", "safetensors"],
    "paddle": ["plain", "replicas", "safetensors", "flattened"],
}
SAVED = [f"{name}/{size}/{kind}" for name in KINDS for size in (2, 3) for kind in KINDS[name]]
SAVED.append("torch/4/grid")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    for run in sorted({Path(saved).parent for saved in SAVED}):
        (root / run).mkdir(parents=True)
        name = str(run.parent)
        launching.run_ranks(int(run.name), checkpoint_worker.__file__, name, root / run, warm=name)
    return root


def in_order(tensors):
    assert set(tensors) == set(ARRAYS)
    return {name: tensors[name] for name in ARRAYS}


@pytest.mark.parametrize("saved", SAVED)
def test_each_opens_as_whole_tensors(root, saved, tmp_path):
    folder = root / saved
    for io in ("auto", "map", "direct"):
        assert_same(in_order(tensorhaul.load(folder, io=io)), ARRAYS)
    assert tensorhaul.verify(folder)
    assert tensorhaul.diff(folder, tensorhaul.dumps(ARRAYS))
    with tensorhaul.open(folder, "paddle") as checkpoint:
        for name in ("rows", "columns", "cube", "large"):
            for index in (np.s_[1:, ::-2], np.s_[[2, 0], [1, 3]], np.s_[..., 1], np.s_[2:2]):
                assert_same({name: checkpoint.slice(name)[index]}, {name: ARRAYS[name][index]})
        tensorhaul.save(checkpoint, tmp_path / "m.safetensors", dtype="bf16")
    cast = tensorhaul.load(tensorhaul.dumps(ARRAYS, dtype="bf16"))
    assert_same(in_order(tensorhaul.load(tmp_path / "m.safetensors")), cast)
    assert_same(in_order(dict(tensorhaul.stream(folder, dtype="bf16", max_memory=100))), cast)
    part = tensorhaul.load(folder, select="rows", split=1, group=Rank(1, 2))
    assert_same(part, {"rows": ARRAYS["rows"][:, 3:]})


def test_the_frameworks_own_loaders_agree(root, tmp_path):
    dcp_to_torch_save(root / "torch/3/trained", tmp_path / "m.pt")
    with pytest.warns(UserWarning, match="not tensors"):
        ours = tensorhaul.load(root / "torch/3/trained")
    theirs = torch.load(tmp_path / "m.pt")
    assert np.array_equal(ours["model.0.weight"], theirs["model"]["0.weight"])
    moment = theirs["optimizer"]["state"]["2.bias"]["exp_avg"]
    assert np.array_equal(ours["optimizer.state.2.bias.exp_avg"], moment)
    assert ours["random.0"].tolist() == [0, 1, 2]
    metadata = tensorhaul.open(root / "torch/3/trained/.metadata").metadata
    assert (metadata["step"], metadata["optimizer.param_groups.0.lr"]) == ("7", "0.001")

    state = {f"model.{k}": v * 0 for k, v in checkpoint_worker.paddle_model().state_dict().items()}
    paddle.distributed.load_state_dict(state, str(root / "paddle/3/trained"))
    assert_same(tensorhaul.load(root / "paddle/3/trained"), state)


@pytest.mark.parametrize("framework", KINDS)
def test_one_command_and_no_framework_give_equal_outputs(root, framework, tmp_path):
    code = """
        sys.modules["torch"] = sys.modules["paddle"] = None
        from tensorhaul._cli import main
        main()
    """
    options = "--select", "model.*", "--rename", r"^model\.="
    run_python(code, "convert", root / framework / "2/trained", f"{tmp_path}/", *options)
    model = getattr(checkpoint_worker, f"{framework}_model")()
    tensorhaul.load_into(model, tmp_path)
    output = model({"torch": torch, "paddle": paddle}[framework].ones([2, 4])).detach()
    assert np.array_equal(output.numpy(), np.load(root / framework / "2/output0.npy"))


@pytest.mark.parametrize("saved", ["torch/3/plain", "paddle/3/plain", "torch/3/safetensors"])
def test_only_the_bytes_that_are_needed_are_read(root, saved):
    tensorhaul.load(root / saved)
    before = support.bytes_read()
    assert_same({"": tensorhaul.open(root / saved).slice("large")[250]}, {"": ARRAYS["large"][250]})
    assert support.bytes_read() - before < 100_000


@pytest.fixture
def copied(root, tmp_path):
    return lambda saved: Path(shutil.copytree(root / saved, tmp_path / "copy"))


@pytest.mark.parametrize(
    ("saved", "lost", "phrase"),
    [
        ("torch/3/plain", "__1_0.distcp", "missing.*__1_0.distcp"),
        ("paddle/3/plain", "1_0.distcp", "missing.*1_0.distcp"),
        ("torch/3/plain", ".metadata", "lacks its '.metadata'"),
        ("paddle/3/plain", "0.metadata", "lacks its '0.metadata'"),
        ("torch/3/alone", "__1.metadata", r"'rows' has a hole at \[3, 0\]"),
        ("torch/3/safetensors", "shard-00002-*", "hole at"),
    ],
)
def test_what_is_lost_is_named(copied, saved, lost, phrase):
    folder = copied(saved)
    for file in folder.glob(lost):
        file.unlink()
    with pytest.raises((FileNotFoundError, FormatError), match=phrase):
        tensorhaul.load(folder)
    assert not tensorhaul.verify(folder)
    if lost not in (".metadata", "0.metadata"):
        assert tensorhaul.load(folder, select="few")["few"].shape == (1, 3)


@pytest.mark.parametrize(("saved", "file"), [("torch", ".metadata"), ("paddle", "0.metadata")])
def test_stale_metadata_is_named(root, copied, saved, file):
    folder = copied(f"{saved}/3/plain")
    shutil.copy(root / saved / "2/plain" / file, folder)
    with pytest.raises(FormatError, match="stale"):
        tensorhaul.load(folder)
    assert "stale" in tensorhaul.verify(folder).problems[0]


def test_paddles_latest_save_is_read_and_a_repeated_one_is_noticed(tmp_path):
    save = paddle.distributed.save_state_dict
    for number in (0, 2, 10):
        save({"a": paddle.full([2], number)}, str(tmp_path), unique_id=number)
    assert tensorhaul.load(tmp_path)["a"][0] == 10
    assert tensorhaul.load(tmp_path / "2.metadata")["a"][0] == 2
    save({"a": paddle.ones([2]), "b": paddle.ones([1])}, str(tmp_path))
    with pytest.raises(FormatError, match=r"'b', which the metadata does not list.*stale"):
        tensorhaul.load(tmp_path)


def test_damage_strided_pieces_and_a_conversion_in_place(tmp_path):
    state = {"a": torch.randn(30, 20).T, "odd": torch.ones(1, dtype=torch.complex128)}
    dcp.save(state, checkpoint_id=tmp_path)
    torch.save({"epoch": 1}, tmp_path / "meta.pt")
    loaded = tensorhaul.load(tmp_path, select="a")
    assert_same(loaded, {"a": state["a"]})
    data = (file := tmp_path / "__0_0.distcp").read_bytes()
    support.flip(file, data.index(support.content(state["a"][0, 0])))
    with pytest.warns(RuntimeWarning, match="'odd'"):
        assert tensorhaul.verify(tmp_path).damaged == ["a"]
    tensorhaul.save(loaded, tmp_path)
    assert_same(tensorhaul.load(tmp_path), loaded)


@pytest.mark.parametrize("saved", ["torch/3/plain", "paddle/3/plain"])
def test_from_a_server(root, saved):
    files = {f"{saved}/{file.name}": file.read_bytes() for file in (root / saved).iterdir()}
    with servers.Server(files) as server:
        assert_same(in_order(tensorhaul.load(f"{server.url}/{saved}/")), ARRAYS)


@given(st.data())
def test_pieces_are_taken_exactly_if_they_cover_once(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 4), max_size=3)))
    cuts = sorted({0, size := math.prod(shape), *data.draw(st.sets(st.integers(0, size)))})
    ranges = itertools.pairwise(cuts) if shape else ()
    boxes = [box[:2] for run in ranges for box in assembly.flat_boxes(shape, *run)] or [((), ())]
    assert sum(math.prod(size) for _, size in boxes) == size
    if data.draw(st.booleans()):
        moved = data.draw(st.integers(0, len(boxes) - 1))
        sizes = boxes[moved][1]
        origin = [data.draw(st.integers(0, n - own)) for n, own in zip(shape, sizes, strict=True)]
        boxes[moved] = tuple(origin), sizes
    covered = np.zeros(shape, int)
    for origin, sizes in set(boxes):
        covered[tuple(slice(low, low + n) for low, n in zip(origin, sizes, strict=True))] += 1
    pieces = [Chunk(origin, sizes, "file", 0) for origin, sizes in boxes]
    tensor = assembly.assemble("a", DType.U8, shape, pieces, "file")
    assert (tensor.refusal is None) == (covered == 1).all()
