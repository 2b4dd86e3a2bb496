"""What `load_state` matches by name, takes as torch does, and refuses without changing anything."""

import argparse
import collections
import copy
import dataclasses
import enum
import io
import pathlib
import random
import types

import jax
import ml_dtypes
import numpy as np
import paddle
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.ao import quantization
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim import lr_scheduler

import tensorhaul
from tensorhaul import FormatError, NoMatchError, Rank, load_state, save_state
from tensorhaul._distributed import inventory
from tensorhaul._formats import structure
from tensorhaul._state import containers

import support
from support import assert_same

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:.*nothing in a file"
)
DATA = pathlib.Path(__file__).parents[1] / "data"


def layers(order, is_named=False):
    """A run whose layers have one shape. A layer's gradient is its name's first letter."""
    model = torch.nn.ModuleDict([(name, torch.nn.Linear(2, 2, bias=False)) for name in order])
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    if is_named:
        optimizer.param_groups[0]["param_names"] = [name for name, _ in model.named_parameters()]
    return {"optim": optimizer, "model": model}


def stepped(run):
    for name, parameter in run["model"].named_parameters():
        parameter.grad = torch.full((2, 2), float(ord(name[0])))
    run["optim"].step()
    return run


def owners(run):
    """For each layer, the letter of the layer whose momentum it has."""
    state = run["optim"].state
    weights = {name: layer.weight for name, layer in run["model"].items()}
    return {name: chr(int(state[w]["momentum_buffer"][0, 0])) for name, w in weights.items()}


def write(writer, run, folder):
    if writer == "tensorhaul":
        save_state(run, folder)
    elif writer == "torch":
        folder.mkdir(exist_ok=True)
        torch.save({key: part.state_dict() for key, part in run.items()}, folder / "run.pt")
    else:
        model, optimizer = get_state_dict(run["model"], run["optim"])
        dcp.save({"model": model, "optim": optimizer}, checkpoint_id=folder)
    return folder


@pytest.mark.parametrize(
    ("writer", "was_named", "is_named", "has_model"),
    [
        ("tensorhaul", False, False, True),
        ("tensorhaul", False, True, False),
        ("tensorhaul", True, True, True),
        ("torch", True, False, True),
        ("torch", True, True, False),
        ("dcp", False, False, True),
        ("dcp", False, True, False),
    ],
)
def test_moments_follow_any_names_that_are_known(tmp_path, writer, was_named, is_named, has_model):
    write(writer, stepped(layers("abc", was_named)), tmp_path)
    run = layers("bca", is_named)
    load_state(tmp_path, into=run if has_model else {"optim": run["optim"]})
    assert owners(run) == {"a": "a", "b": "b", "c": "c"}
    if was_named or is_named:
        assert run["optim"].param_groups[0]["param_names"] == ["b.weight", "c.weight", "a.weight"]


@pytest.mark.parametrize("writer", ["tensorhaul", "torch", "dcp"])
def test_moments_follow_parameters_that_a_conversion_renamed(tmp_path, writer):
    source = write(writer, stepped(layers("ab", is_named=True)), tmp_path / "run")
    swapped = {"model.a.weight": "net.b.weight", "model.b.weight": "net.a.weight"}
    swapped |= {"a.weight": "b.weight", "b.weight": "a.weight"}  # a pickle's names lack `model.`
    tensorhaul.convert(source, tmp_path / "new.safetensors", rename=lambda n: swapped.get(n, n))
    run = layers("ab", is_named=True)
    key = "model" if writer == "torch" else "net"
    load_state(tmp_path / "new.safetensors", into={key: run["model"], "optim": run["optim"]})
    assert owners(run) == {"a": "b", "b": "a"}


def test_parameters_outside_models_and_in_wrapped_ones_have_names(tmp_path):
    def new_run(order):
        run = layers("ab")
        extra = torch.nn.Parameter(torch.ones(2, 2))
        parameters = {"a": run["model"].a.weight, "b": run["model"].b.weight, "c": extra}
        optimizer = torch.optim.SGD([parameters[name] for name in order], momentum=0.9)
        return {"optim": optimizer, "model": run["model"], "extra": extra}

    old = new_run("abc")
    old["extra"].grad = torch.full((2, 2), 7.0)
    save_state(stepped(old) | {"model": torch.nn.DataParallel(old["model"])}, tmp_path)
    load_state(tmp_path, into=(new := new_run("cab")))
    assert owners(new) == {"a": "a", "b": "b"}
    assert new["optim"].state[new["extra"]]["momentum_buffer"][0, 0] == 7


@pytest.mark.parametrize("is_into_a_model", [True, False])
def test_a_models_state_dict_names_its_parameters_too(tmp_path, is_into_a_model):
    old, new = stepped(layers("ab")), layers("ba")
    save_state(old | {"model": old["model"].state_dict()}, tmp_path)
    model = new["model"] if is_into_a_model else new["model"].state_dict()
    load_state(tmp_path, into=new | {"model": model})
    assert owners(new) == {"a": "a", "b": "b"}


def test_without_names_another_order_of_layers_is_not_guessed_at(tmp_path):
    write("torch", stepped(layers("ab")), tmp_path)
    run = layers("ba")
    with pytest.raises(ValueError, match=r"'optim'.*'model\.a\.weight'.*another order"):
        load_state(tmp_path, into=run)
    run["optim"] = torch.optim.SGD([run["model"][name].weight for name in "ab"], momentum=0.9)
    load_state(tmp_path, into=run)
    assert owners(run) == {"a": "a", "b": "b"}


def test_without_names_shapes_may_decide_the_order(tmp_path):
    def new_run(sizes):
        model = torch.nn.ModuleDict([(str(size), torch.nn.PReLU(size)) for size in sizes])
        return {"model": model, "optim": torch.optim.Adagrad(model.parameters())}

    write("torch", new_run([2, 3]), tmp_path)
    load_state(tmp_path, into=(run := new_run([3, 2])))
    assert [len(run["optim"].state[p]["sum"]) for p in run["model"].parameters()] == [3, 2]


def test_other_parameters_or_groups_are_refused(tmp_path):
    def new_run(*groups):
        model = layers("abc")["model"]
        listed = [{"params": model[name].parameters()} for name in groups]
        return {"model": model, "optim": torch.optim.SGD(listed, momentum=0.9)}

    save_state(stepped(new_run("a", "b")), tmp_path)
    with pytest.raises(ValueError, match=r"'optim'.*none of its.*'model\.b\.weight'"):
        load_state(tmp_path, into=new_run("a", "c"))
    with pytest.raises(ValueError, match=r"'optim'.*saved in group 0"):
        load_state(tmp_path, into=new_run("b", "a"))


@pytest.mark.parametrize("writer", ["tensorhaul", "dcp"])
def test_the_optimizer_of_another_layer_is_refused(tmp_path, writer):
    def new_run(name):
        model = layers("ab")["model"]
        return {"model": model, "optim": torch.optim.SGD(model[name].parameters(), momentum=0.9)}

    write(writer, stepped(new_run("a")), tmp_path)
    with pytest.raises(ValueError, match=r"'optim'.*none of its.*a\.weight'"):
        load_state(tmp_path, into=new_run("b"))


def test_a_moment_of_another_shape_is_refused(tmp_path):
    save_state({"optim": stepped(layers("a"))["optim"]}, tmp_path)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(3))])
    with pytest.raises(ValueError, match=r"'optim'.*shape \(3,\), and its saved momentum_buffer"):
        load_state(tmp_path, into={"optim": optimizer})


def test_a_model_of_the_other_framework_is_noticed(tmp_path):
    tensorhaul.save(paddle.nn.Linear(4, 4), tmp_path)
    with pytest.warns(UserWarning, match='convention="paddle"'):
        load_state(tmp_path, into=torch.nn.Linear(4, 4))


def paddle_layers(order):
    with paddle.utils.unique_name.guard():  # as in a new process
        model = paddle.nn.LayerDict([(name, paddle.nn.Embedding(2, 2)) for name in order])
    return {"model": model, "optim": paddle.optimizer.Momentum(parameters=model.parameters())}


def test_paddles_own_file_names_the_parameters_of_a_model_beside_it(tmp_path):
    old = paddle_layers("ab")
    (old["model"]["a"].weight + 2 * old["model"]["b"].weight).sum().backward()
    old["optim"].step()
    paddle.save({key: part.state_dict() for key, part in old.items()}, str(tmp_path / "a.pdparams"))
    tensorhaul.convert(tmp_path / "a.pdparams", tmp_path / "a.safetensors")
    for name in ("a.pdparams", "a.safetensors"):
        load_state(tmp_path / name, into=(new := paddle_layers("ba")))
        velocities = new["optim"]._accumulators["velocity"]
        assert [velocities[new["model"][n].weight.name][0, 0].item() for n in "ab"] == [1, 2]


def test_a_refused_paddle_optimizer_has_no_accumulators(tmp_path):
    old, new = paddle_layers("a"), paddle_layers("a")
    old["model"]["a"].weight.sum().backward()
    old["optim"].step()
    save_state(old, tmp_path)
    with pytest.raises(NoMatchError, match="lacks 'step'"):
        load_state(tmp_path, into=new | {"step": 0})
    assert new["optim"].state_dict() == {}


@pytest.mark.parametrize("kind", [paddle.optimizer.SGD, paddle.optimizer.Momentum])
def test_paddles_master_weights_are_the_saved_ones_or_the_new_weights(tmp_path, kind):
    def new_run(value, dtype):
        layer = paddle.nn.Layer()
        start = paddle.nn.initializer.Constant(value)
        layer.weight = layer.create_parameter([2], dtype=dtype, default_initializer=start)
        return {"model": layer, "optim": kind(parameters=[layer.weight], multi_precision=True)}

    block = paddle.static.default_main_program().global_block()
    for dtype in ("float16", "float32") if kind is paddle.optimizer.Momentum else ("float16",):
        old, new = new_run(3, dtype), new_run(5, "float16")
        old["optim"]._create_accumulators(block, old["model"].parameters())
        save_state(old, tmp_path)
        load_state(tmp_path, into=new)
        assert new["optim"]._master_weights[new["model"].weight.name].tolist() == [3, 3]


class Delayed(lr_scheduler.LRScheduler):
    """It has another scheduler in its state dict, as warm-up schedulers often do."""

    def __init__(self, optimizer, inner):
        self.inner = inner
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch > 1:
            self.inner.step()
        return self.inner.get_last_lr() if self.inner else [1.0]


@pytest.mark.parametrize("writer", ["tensorhaul", "torch"])
def test_a_scheduler_inside_another_is_restored_in_place(tmp_path, writer):
    def new_run():
        optimizer = layers("a")["optim"]
        inner = lr_scheduler.StepLR(optimizer, 2, gamma=0.5)
        return {"optim": optimizer, "sched": Delayed(optimizer, inner)}

    def rates(run):
        for _ in range(4):
            run["optim"].step()
            run["sched"].step()
            yield run["optim"].param_groups[0]["lr"]

    list(rates(old := new_run()))
    write(writer, old, tmp_path)
    new = new_run()
    inner = new["sched"].inner
    load_state(tmp_path, into=new)
    assert new["sched"].inner is inner and inner.optimizer is new["optim"]
    assert list(rates(new)) == list(rates(old))


def test_an_object_never_gets_a_dict_for_an_object(tmp_path):
    optimizer = layers("a")["optim"]
    save_state({"sched": Delayed(optimizer, lr_scheduler.StepLR(optimizer, 1))}, tmp_path)
    with pytest.raises(NoMatchError, match=r"no object at 'sched\.inner'"):
        load_state(tmp_path, into={"sched": Delayed(optimizer, None)})


def test_an_object_gets_the_types_of_container_that_it_has(tmp_path):
    def new_scheduler():
        scheduler = lr_scheduler.StepLR(layers("a")["optim"], 1)
        scheduler.recent = collections.deque(maxlen=2)
        scheduler.counts = collections.defaultdict(int)
        return scheduler

    old, new = new_scheduler(), new_scheduler()
    old.recent += [1, 2]
    old.counts["a"] += 1
    save_state(old, tmp_path)
    load_state(tmp_path, into=new)
    assert repr((new.recent, new.counts)) == repr((old.recent, old.counts))


class WithExtra(torch.nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra
        self.observer = quantization.MinMaxObserver(eps=0.25)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        if isinstance(state, str):
            raise TypeError("no text")
        self.extra = state


@pytest.mark.parametrize("before", [None, torch.empty(0), {"a": 1}])
def test_extra_state_is_whatever_was_saved(tmp_path, before):
    old = WithExtra(torch.arange(5, dtype=torch.uint8))
    save_state(old, tmp_path)
    for restore in (load_state, lambda source, model: tensorhaul.load_into(model, source)):
        restore(tmp_path, new := WithExtra(before))
        assert_same(new.state_dict(), old.state_dict())
    save_state(WithExtra({"b": [2]}), tmp_path)
    assert load_state(tmp_path, into=WithExtra(before)).extra == {"b": [2]}


def test_extra_state_that_is_refused_names_its_model(tmp_path):
    save_state({"net": WithExtra("text")}, tmp_path)
    with pytest.raises(ValueError, match=r"'net' of `into`: it refused.*partly restored"):
        load_state(tmp_path, into={"net": WithExtra(1)})


def test_extra_state_that_was_not_saved_is_missed(tmp_path):
    save_state({k: v for k, v in WithExtra(1).state_dict().items() if "extra" not in k}, tmp_path)
    with pytest.raises(NoMatchError, match="lacks '_extra_state'"):
        load_state(tmp_path, into=WithExtra(1))


class Growing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("total", torch.zeros(()))

    def forward(self, values):
        self.seen = values.flatten()
        self.total += values.sum()

    def _load_from_state_dict(self, state, prefix, *others):
        self.seen = torch.empty_like(state[prefix + "seen"])
        self.known_total = state[prefix + "total"].item()
        super()._load_from_state_dict(state, prefix, *others)


@pytest.mark.parametrize(
    "new_observer",
    [
        quantization.PerChannelMinMaxObserver,
        quantization.MovingAveragePerChannelMinMaxObserver,
        quantization.HistogramObserver,
        quantization.default_per_channel_weight_fake_quant,
        quantization.default_fused_per_channel_wt_fake_quant,
        Growing,
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_observers_take_the_saved_shapes(tmp_path, new_observer):
    old = torch.nn.Sequential(new_observer())
    old(torch.tensor(support.floats(3, 4)))
    save_state(old, tmp_path)
    for restore in (load_state, lambda source, model: tensorhaul.load_into(model, source)):
        restore(tmp_path, new := torch.nn.Sequential(new_observer()))
        assert_same(new.state_dict(), old.state_dict())


def test_other_buffers_keep_their_shapes(tmp_path):
    state = torch.nn.BatchNorm1d(2).state_dict() | {"num_batches_tracked": torch.tensor([7])}
    save_state(state, tmp_path)
    assert load_state(tmp_path, into=torch.nn.BatchNorm1d(2)).num_batches_tracked == 7
    with pytest.raises(ValueError, match="has shape"):
        load_state(tmp_path, into=torch.nn.BatchNorm1d(3))


class Average:
    """It copies in place, and so changes half way before it finds a tensor that does not fit."""

    def __init__(self, value, size):
        self.shadows = [torch.full((2,), value), torch.full((size,), value)]

    def state_dict(self):
        return {"shadows": self.shadows}

    def load_state_dict(self, state):
        self.is_loaded = True
        for shadow, saved in zip(self.shadows, state["shadows"], strict=True):
            shadow.copy_(saved)


@pytest.mark.parametrize(
    ("key", "saved", "own"),
    [
        ("average", Average(1.0, 2), Average(2.0, 3)),
        ("scaler", torch.amp.GradScaler(enabled=False), torch.amp.GradScaler("cpu")),
        ("generator", np.random.default_rng(), np.random.Generator(np.random.MT19937())),
    ],
)
def test_an_object_that_refuses_is_named_and_nothing_changes(tmp_path, key, saved, own):
    def new_run(seed, last):
        run = layers("ab")
        run["sched"] = lr_scheduler.StepLR(run["optim"], seed)
        return run | {"random": random.Random(seed), "first": Average(seed, 2), key: last}

    def stored(run):
        save_state(run, file := io.BytesIO())
        return file.getvalue()

    save_state(stepped(new_run(1, saved)) | {"step": 1}, tmp_path)
    into = new_run(2, own) | {"step": 2}
    before = stored(into)
    with pytest.raises(ValueError, match=f"'{key}' of `into`: it refused.*Nothing was changed"):
        load_state(tmp_path, into=into)
    assert stored(into) == before and not hasattr(into["first"], "is_loaded")


def test_an_object_that_holds_a_model_sees_its_new_weights_once(tmp_path):
    class Watcher:
        def __init__(self):
            self.model = torch.nn.Linear(1, 1)
            self.seen = []

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            self.seen.append(self.model.weight.item())

    old, new = Watcher(), Watcher()
    save_state([old, old.model], tmp_path)
    load_state(tmp_path, into=[new, new.model])
    assert new.seen == [old.model.weight.item()]


class Phase(enum.Enum):
    WARM = 1
    DECAY = 2


class Parts(enum.Flag):
    HEAD = 1
    BODY = 2


@dataclasses.dataclass
class Progress:
    step: int = 0
    phase: Phase = Phase.WARM


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    rate: float = 0.0
    progress: Progress = dataclasses.field(default_factory=Progress)


VALUES = {
    "args": argparse.Namespace(out=pathlib.Path("/a/b"), sizes=(1, 2)),
    "simple": types.SimpleNamespace(path=pathlib.PureWindowsPath("C:/a")),
    "dtypes": [torch.bfloat16, paddle.float16, np.dtype(">f4"), np.dtype(ml_dtypes.bfloat16)],
    "types": [np.float32, ml_dtypes.bfloat16, jax.numpy.bfloat16, torch.device("cuda:1")],
}
OBJECTS = {"config": Config(0.5, Progress(3, Phase.DECAY)), "parts": Parts.HEAD | Parts.BODY}


def test_namespaces_paths_and_dtypes_come_back_as_they_were(tmp_path):
    save_state(VALUES, tmp_path)
    assert repr(load_state(tmp_path)) == repr(VALUES)
    args = argparse.Namespace(out=None)
    load_state(tmp_path, into={"args": args})
    assert args == VALUES["args"]


def test_dataclasses_and_enums_take_their_classes_from_into(tmp_path):
    save_state(OBJECTS, tmp_path)
    plain = {"config": {"rate": 0.5, "progress": {"step": 3, "phase": 2}}, "parts": 3}
    assert load_state(tmp_path) == plain
    config = Config()
    into = {"config": config, "parts": Parts.HEAD}
    load_state(tmp_path, into=into)
    assert into == OBJECTS and config.rate == 0 and config.progress is into["config"].progress


def test_an_enum_goes_by_name_and_a_dataclass_by_its_fields(tmp_path):
    save_state({"phase": Phase.DECAY, "progress": Progress(3)}, tmp_path)
    renumbered = enum.Enum("Phase", "WARM HOLD DECAY")
    assert load_state(tmp_path, into={"phase": renumbered.WARM})["phase"] is renumbered.DECAY
    progress = Progress()
    with pytest.raises(ValueError, match=r"'phase' of `into`.*no member 'DECAY'"):
        load_state(tmp_path, into={"progress": progress, "phase": enum.Enum("Phase", "A").A})
    assert progress.step == 0
    with pytest.raises(NoMatchError, match=r"lacks 'progress\.rate'.*lacks 'progress\.step'"):
        load_state(tmp_path, into={"progress": Config()})


def test_a_whole_run_may_be_a_dataclass_and_a_scheduler_may_hold_one(tmp_path):
    run_class = dataclasses.make_dataclass("Run", ["optim", "model", "sched"])

    def new_run(parts, progress):
        scheduler = lr_scheduler.StepLR(parts["optim"], 1)
        scheduler.progress = progress
        return run_class(**parts, sched=scheduler)

    save_state(new_run(stepped(layers("ab")), Progress(3, Phase.DECAY)), tmp_path)
    run = new_run(layers("ba"), progress := Progress())
    assert load_state(tmp_path, into=run) is run
    assert run.sched.progress is progress and progress == Progress(3, Phase.DECAY)
    assert owners(vars(run)) == {"a": "a", "b": "b"}


@pytest.mark.parametrize(
    ("node", "error"),
    [
        (structure.Converted("python", "os.system", "true"), tensorhaul.UnsupportedError),
        (structure.Converted("torch", "dtype", "load"), ValueError),
        (structure.Converted("python", "Namespace", [1]), ValueError),
        (structure.Noted({}, {structure.STORED_NAMES: [[1]]}), FormatError),
    ],
)
def test_a_file_cannot_name_what_to_make(node, error):
    data = support.file_bytes({"__metadata__": structure.encode({"a": node})})
    with pytest.raises(error):
        load_state(data)


def test_a_pickled_namespace_leaves_the_callers_with_a_warning(tmp_path):
    torch.save({"args": argparse.Namespace(rate=1)}, tmp_path / "a.pt")
    into = {"args": argparse.Namespace(rate=2)}
    with pytest.warns(UserWarning, match="'args' are objects"):
        load_state(tmp_path / "a.pt", into=into)
    assert into["args"].rate == 2


def saved_by_ranks(states):
    """The checkpoint that ranks with these plain states write together."""
    reports = [inventory.report([], [state], set()) for state in states]
    merged = inventory.Inventory(reports, [inventory.packed([])] * len(states)).state[0]
    return support.file_bytes({"__metadata__": structure.encode(merged)})


@pytest.mark.parametrize("key", [int, str, "dp_rank_{}".format])
def test_a_ranks_own_value_is_not_taken_by_a_run_of_another_size(key):
    data = saved_by_ranks([{"seen": {key(rank): 10 + rank}, "step": 5} for rank in range(4)])
    into = {"seen": {key(1): 0}}
    for group in (None, Rank(1, 2), Rank(1, 8)):
        with pytest.raises(NoMatchError, match=r"'seen\..*1' was kept for one of 4 ranks"):
            load_state(data, into=into, group=group)
    with pytest.warns(UserWarning, match="this run has 1 rank"):
        load_state(data, into=copy.deepcopy(into), strict=False)
    load_state(data, into=into, group=Rank(1, 4))
    assert into == {"seen": {key(1): 11}}
    assert load_state(data, into={"step": 0})["seen"] == {key(r): 10 + r for r in range(4)}


def test_what_only_some_ranks_hold_is_not_a_ranks_own():
    data = saved_by_ranks([{"experts": {2 * r: r, 2 * r + 1: r}} for r in range(2)])
    assert load_state(data, into={"experts": {0: None}})["experts"][3] == 1


def test_flat_names_are_grouped_in_one_pass():
    class Name(str):
        looks = 0

        def __getattribute__(self, attribute):
            Name.looks += 1
            return super().__getattribute__(attribute)

    items = {Name(f"layer{number}.w"): number for number in range(300)}
    grouped = containers.grouped(items, {f"layer{number}": None for number in range(300)})
    assert grouped == {f"layer{number}": {"w": number} for number in range(300)}
    assert Name.looks < 10 * len(items)


def test_a_key_may_have_a_lone_surrogate(tmp_path):
    state = {"a\udcff": {"w": np.ones(2), "n\udc80": 1}, "a\\udcff.w": np.zeros(2)}
    save_state(state, tmp_path)
    into = {"a\udcff": {"w": np.zeros(2)}}
    loaded = load_state(tmp_path, into=into)
    assert into["a\udcff"]["w"].tolist() == [1, 1] and loaded["a\udcff"]["n\udc80"] == 1
    assert loaded["a\\udcff.w"].tolist() == [0, 0]


def test_the_second_version_of_the_record_is_read():
    path = DATA / "state-2.safetensors"
    run = layers("ba") | {"config": Config(), "parts": Parts.HEAD, "seen": {0: 0}}
    state = load_state(path, into=run, group=Rank(0, 2))
    assert owners(run) == {"a": "a", "b": "b"} and state["seen"] == {0: 10}
    assert {key: state[key] for key in VALUES | OBJECTS} == VALUES | OBJECTS


def test_entries_that_share_memory_and_were_saved_apart_are_refused(tmp_path):
    saved, best, model = (torch.nn.Linear(2, 2) for _ in range(3))
    before = model.weight.clone()
    tensorhaul.save_state({"model": saved, "best": best.state_dict()}, tmp_path)
    with pytest.raises(ValueError, match=r"'model\.weight', 'best\.weight' differ, but are tied"):
        tensorhaul.load_state(tmp_path, {"model": model, "best": model.state_dict()})
    assert torch.equal(model.weight, before)
    tensorhaul.save_state({"model": saved, "best": saved.state_dict()}, tmp_path, dedupe=False)
    tensorhaul.load_state(tmp_path, {"model": model, "best": model.state_dict()})
    assert torch.equal(model.weight, saved.weight)
