"""`save_state` and `load_state` in one process."""

import argparse
import collections
import copy
import io
import json
import math
import os
import struct

import jax
import numpy as np
import paddle
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

import tensorhaul
from tensorhaul import FormatError, NoMatchError, UnsupportedError, load_state, save_state

import support
from support import assert_same, floats, run_python
from support.runs.in_flax import LinenRun, NnxRun
from support.runs.in_paddle import PaddleRun
from support.runs.in_torch import TorchRun

Pair = collections.namedtuple("Pair", "left right")
KEYS = (
    st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.tuples(st.integers())
)
SCALARS = KEYS | st.floats() | st.complex_numbers() | st.frozensets(st.integers(0, 7))
SCALARS |= st.just(20_000).map(lambda bits: 1 << bits)
SCALARS |= st.sampled_from([-(1 << 63), "\ud800", bytearray(b"a"), range(1, 9, 2)])


def containers(inner):
    pairs = st.dictionaries(KEYS, inner, max_size=3)
    lists = st.lists(inner, max_size=3)
    ordered = pairs.map(collections.OrderedDict)
    return pairs | ordered | lists | lists.map(tuple) | st.builds(Pair, inner, inner)


def exactly(value):
    """Something that is equal only for equal types, orders and bits."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return type(value).__name__, [(exactly(key), exactly(item)) for key, item in items]
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    return type(value), support.summary(value) if hasattr(value, "shape") else value


@given(st.recursive(SCALARS | st.just(2).map(floats), containers, max_leaves=12))
def test_any_state_comes_back_as_it_was(state):
    save_state(state, file := io.BytesIO())
    assert exactly(load_state(file.getvalue())) == exactly(state)


def test_tensors_come_back_in_their_frameworks_under_their_paths(tmp_path):
    state = {
        "t": [torch.ones(2), {3: paddle.ones([1])}],
        "j": jax.numpy.ones(2),
        "s": np.float64(2),
    }
    state |= {"a.b": floats(1), "a": {"b": floats(2)}, "counts": collections.Counter([1, 1])}
    save_state(state, tmp_path / "run", metadata={"note": "text"}, max_shard_size=8)
    assert exactly(load_state(tmp_path / "run")) == exactly(state)
    checkpoint = tensorhaul.open(tmp_path / "run")
    assert list(checkpoint) == ["t.0", "t.1.3", "j", "s", "a.b", "a.b#2"]
    assert checkpoint.metadata == {"note": "text"}
    assert isinstance(load_state(tmp_path / "run", framework="torch")["j"], torch.Tensor)


def test_what_cannot_be_stored_is_refused_by_its_path(tmp_path):
    looped = {}
    looped["again"] = looped
    for state, phrase in (
        ({"a": [0, {"args": object()}]}, r"'a\.1\.args' is a object"),
        ({"a": {object(): 1}}, "'a' has a key"),
        ({"a": {"b": torch.ones(1).to_sparse()}}, r"'a\.b'.*sparse"),
        (looped, "in itself"),
    ):
        with pytest.raises(UnsupportedError, match=phrase):
            save_state(state, tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ('{"version":3}', UnsupportedError),
        ('{"version":1,"state":["exec","1"]}', FormatError),
        ('{"version":1,"state":["dict",["list"],1]}', FormatError),
        ('{"version":1,"state":["tensor","gone","numpy"]}', NoMatchError),
        ('{"version":1,"state":' + '["list",' * 900 + "1" + "]" * 900 + "}", FormatError),
    ],
)
def test_a_structure_that_is_newer_or_damaged(text, error):
    data = support.file_bytes({"__metadata__": {"tensorhaul.state": text}})
    assert tensorhaul.load(data) == {}
    with pytest.raises(error):
        load_state(data)


RESUME = """
    import importlib, json, warnings
    warnings.simplefilter("ignore")
    kind = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    kind(5), kind(6)
    run = kind(1)
    tensorhaul.load_state(sys.argv[3], into=run.state)
    print(json.dumps([run.step() for _ in range(4)]))
"""


@pytest.mark.heavy
@pytest.mark.parametrize("kind", [TorchRun, PaddleRun, NnxRun, LinenRun])
@pytest.mark.filterwarnings(
    "ignore:When training", "ignore:AmpScaler", "ignore::DeprecationWarning"
)
def test_a_run_resumes_in_a_new_process_with_equal_losses(kind, tmp_path):
    run = kind(0)
    for _ in range(3):
        run.step()
    saving = save_state(run.state, tmp_path, background=True)
    losses = [run.step() for _ in range(4)]
    saving.result()
    resumed = run_python(
        RESUME, kind.__module__, kind.__name__, tmp_path, env=os.environ | support.FIND_SUPPORT
    )
    assert json.loads(resumed.splitlines()[-1]) == losses
    load_state(tmp_path, into=run.state)  # and into objects that have gone further
    assert [run.step() for _ in range(4)] == losses


def test_paddles_master_weights_and_generator_states(tmp_path):
    half = paddle.nn.initializer.Constant(0.5)

    def fresh():
        layer = paddle.nn.Linear(2, 2)
        layer.weight = layer.create_parameter([2, 2], dtype="float16", default_initializer=half)
        optimizer = paddle.optimizer.Adam(parameters=layer.parameters(), multi_precision=True)
        return {"layer": layer, "optimizer": optimizer, "random": paddle.get_rng_state()}

    old, new = fresh(), fresh()
    block = paddle.static.default_main_program().global_block()
    old["optimizer"]._create_accumulators(block, old["layer"].parameters())
    old["optimizer"]._master_weights[old["layer"].weight.name].add_(paddle.ones([2, 2]))
    save_state(old, tmp_path)
    paddle.set_rng_state(old["random"])
    expected = paddle.rand([2]).tolist()
    paddle.set_rng_state(load_state(tmp_path, into=new)["random"])
    assert paddle.rand([2]).tolist() == expected
    master = new["optimizer"].state_dict()["master_weights"][new["layer"].weight.name]
    assert np.array_equal(master.numpy(), np.full((2, 2), 1.5))


def test_a_misfit_changes_nothing(tmp_path):
    run, other = TorchRun(0), TorchRun(1)
    run.step()
    save_state(run.state | {"step": 1}, tmp_path)
    before = copy.deepcopy(other.model.state_dict())
    few = torch.optim.AdamW(other.model[0].parameters())
    strangers = torch.optim.AdamW(TorchRun(2).model.parameters())
    for extra, error, phrase in (
        ({"optimizer": few}, ValueError, "'optimizer' of `into`.*groups"),
        ({"optimizer": torch.optim.SGD(other.model.parameters())}, ValueError, "another kind"),
        ({"optimizer": strangers}, ValueError, "none of its parameters"),
        ({"step": torch.ones(1)}, ValueError, "'step' of `into`"),
        ({"steps": 0}, NoMatchError, "lacks 'steps'"),
    ):
        with pytest.raises(error, match=phrase):
            load_state(tmp_path, into={"model": other.model, **extra})
        assert_same(other.model.state_dict(), before)
    into = {"model": other.model, "step": 0, "steps": 5}
    with pytest.warns(UserWarning, match="lacks 'steps'"):
        state = load_state(tmp_path, into=into, strict=False)
    assert list(into.values()) == [state["model"], 1, 5] and "param_groups" in state["optimizer"]
    assert_same(other.model.state_dict(), run.model.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:.*nothing in a file")
@pytest.mark.parametrize("distributed", [False, True])
def test_torchs_own_checkpoints_keep_their_nesting(tmp_path, distributed):
    run, other = TorchRun(0), TorchRun(1)
    run.step()
    names = ("model", "optimizer", "scheduler")
    state = {name: run.state[name].state_dict() for name in names}
    plain = {"values": (1, b"\xff", math.inf, None), "list": [torch.ones(1), "a"], "n": floats(2)}
    if distributed:
        dcp.save(state | plain, checkpoint_id=tmp_path)
    else:
        torch.save(state | plain, tmp_path / "m.pt")
    loaded = load_state(tmp_path, into={name: other.state[name] for name in names})
    assert exactly({name: loaded[name] for name in plain}) == exactly(plain)
    assert_same(other.model.state_dict(), state["model"])
    assert exactly(other.optimizer.state_dict()) == exactly(state["optimizer"])
    assert other.scheduler.state_dict() == run.scheduler.state_dict()


def test_paddles_own_checkpoints_keep_their_nesting(tmp_path):
    state = {"model": {"fc.w": paddle.ones([2])}, "more": {"a": {"b": paddle.zeros([1])}}}
    paddle.distributed.save_state_dict(state, str(tmp_path / "ranks"))
    assert exactly(load_state(tmp_path / "ranks")) == exactly(state)
    paddle.save(state := state | {3: (1, 2.0, "a")}, str(tmp_path / "m.pdparams"))
    assert exactly(load_state(tmp_path / "m.pdparams")) == exactly(state)


def test_the_commands_work_on_a_state(tmp_path):
    def command(*arguments, returncode=0):
        code = "from tensorhaul._cli import main; main()"
        return run_python(code, *arguments, returncode=returncode, cwd=tmp_path)

    run = TorchRun(0)
    for step in (1, 2):
        save_state({"model": run.model, "step": step}, tmp_path / str(step))
    assert "State\n  step: 1" in command("inspect", "1")
    assert "step: '1' against '2'" in command("diff", "1", "2")
    command("convert", "2", "whole/", "--max-shard-size", "50")
    assert load_state(tmp_path / "whole")["step"] == 2
    command("convert", "2", "part/", "--select", "model.*")
    load_state(tmp_path / "part", into={"model": (other := TorchRun(1).model)})
    assert_same(other.state_dict(), run.model.state_dict())


def test_save_takes_a_model_with_its_ties(path):
    layer = paddle.nn.Sequential(paddle.nn.Linear(2, 2), paddle.nn.Linear(2, 2))
    layer[1].weight = layer[0].weight
    module = TorchRun(0).model
    for model, tied in ((torch.nn.DataParallel(module), "3.weight"), (layer, "1.weight")):
        tensorhaul.save(model, path)
        loaded = tensorhaul.load(path)
        assert_same(loaded, getattr(model, "module", model).state_dict())
        tensorhaul.load_into(model, path)
        assert loaded[tied] is loaded["0.weight"]


def test_a_meta_model_trains_on_with_its_optimizer(tmp_path):
    run = TorchRun(0)
    run.step()
    save_state(run.state, tmp_path, background=True)  # which the load waits for
    losses = [run.step() for _ in range(3)]
    with torch.device("meta"):
        other = TorchRun(1)
    load_state(tmp_path, into=other.state)
    assert [other.step() for _ in range(3)] == losses


def test_counters_are_never_cast(tmp_path):
    state = {"step": torch.tensor(1001.0), "w": torch.ones(2), "model": torch.nn.Linear(1, 1)}
    save_state(state, tmp_path, dtype="bfloat16")
    assert [info.dtype for info in tensorhaul.open(tmp_path).info.values()] == [
        "F32",
        *["BF16"] * 3,
    ]


def test_a_paddle_optimizer_goes_back_to_before_its_first_step(tmp_path):
    layer = paddle.nn.Linear(2, 2)
    optimizer = paddle.optimizer.Adam(parameters=layer.parameters())

    def losses():
        for _ in range(3):
            (loss := layer(paddle.ones([1, 2])).square().sum()).backward()
            optimizer.step()
            optimizer.clear_grad()
            yield loss.item()
        optimizer.set_lr(0.1)

    optimizer.set_lr(0.5)
    save_state([layer, optimizer], tmp_path)
    first = list(losses())
    load_state(tmp_path, into=[layer, optimizer])
    assert list(losses()) == first


class Tracker:
    def __init__(self, seen):
        self.state = {"args": argparse.Namespace(), "seen": seen, "hooks": [{}], "off": {}}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:.*nothing in a file")
@pytest.mark.parametrize("distributed", [False, True])
def test_what_torchs_formats_lose_is_mended(tmp_path, distributed):
    model = torch.nn.Linear(1, 1)
    state = {"t": Tracker({1}).state, "off": {}, "m": torch.nn.DataParallel(model).state_dict()}
    dcp.save(state, checkpoint_id=tmp_path) if distributed else torch.save(state, tmp_path / "m.pt")
    into = {
        "t": Tracker(set()),
        "off": torch.amp.GradScaler(enabled=False),
        "m": torch.nn.Linear(1, 1),
    }
    with pytest.warns(UserWarning, match=r"'t\.args' are objects"):
        load_state(tmp_path, into=into)
    assert into["t"].state == state["t"] and into["m"].weight == model.weight
