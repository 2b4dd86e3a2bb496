"""Every route to a save keeps what is known of the tensors, or says what it drops."""

import argparse
import collections
import itertools
import json
import random
import re
import warnings

import numpy as np
import paddle
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp

import tensorhaul

from support.shell import run

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:.*are not tensors", "ignore:.*TypedStorage"
)


class Tied(torch.nn.Module):
    def __init__(self, first="embed"):
        super().__init__()
        self.temperature = torch.nn.Parameter(torch.tensor(2.0))
        self.add_module(first, torch.nn.Linear(4, 4, bias=False))
        self.head = torch.nn.Linear(4, 4)
        self.head.weight = getattr(self, first).weight

    def forward(self, x):
        return self.head(x) * self.temperature


def torch_run(seed=0, steps=0, first="embed"):
    torch.manual_seed(seed)
    model = Tied(first)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5 + seed)
    if steps:
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        for own in optimizer.state.values():
            own["step"].fill_(steps)
    return {"net": model, "optim": optimizer, "step": steps}


def as_dicts(state):
    return {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}


WRITERS = {
    "tensorhaul": lambda state, path: tensorhaul.save_state(state, path, max_shard_size=60),
    "torch": lambda state, path: torch.save(as_dicts(state), path),
    "dcp": lambda state, path: dcp.save(as_dicts(state), checkpoint_id=path),
}


def flags(select=None, rename=None, dtype=None, dedupe=False, transpose=None):
    given = [("--select", pattern) for pattern in select or ()]
    given += [("--rename", f"{old}={new}") for old, new in (rename or {}).items()]
    given += [("--dtype", dtype)] * bool(dtype) + [("--transpose", transpose)] * bool(transpose)
    return [*itertools.chain(*given), *["--dedupe"] * dedupe]


def by_save(source, target, dtype=None, dedupe=False):
    with tensorhaul.open(source) as checkpoint:
        tensorhaul.save(checkpoint, target, dtype=dtype, dedupe=dedupe)


def by_save_of_a_cast_handle(source, target, dtype=None, dedupe=False):
    with tensorhaul.open(source, dtype=dtype) as checkpoint:
        tensorhaul.save(checkpoint, target, dedupe=dedupe)


def by_convert_of_a_cast_handle(source, target, dtype=None, **options):
    with tensorhaul.open(source, dtype=dtype) as checkpoint:
        tensorhaul.convert(checkpoint, target, **options)


def by_convert_in_the_background(source, target, **options):
    tensorhaul.convert(source, target, background=True, **options).result()


def by_command(source, target, **options):
    run("convert", source, target, *flags(**options))


def by_merge(source, target, **options):
    run("merge", source, source, target, "--weights", "1,3", *flags(**options))


WHOLE_ROUTES = [by_save, by_save_of_a_cast_handle, by_merge]
EDITING_ROUTES = [
    tensorhaul.convert,
    by_convert_of_a_cast_handle,
    by_convert_in_the_background,
    by_command,
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    with warnings.catch_warnings(action="ignore"):
        for name, write in WRITERS.items():
            write(torch_run(steps=301), folder / name)
    return folder


def drawn(seed):
    """A route, and options that it takes."""
    rng = random.Random(seed)
    route = (WHOLE_ROUTES + EDITING_ROUTES)[seed % 7]
    options = {"dtype": rng.choice([None, "bfloat16", "float16"]), "dedupe": rng.random() < 0.5}
    return rng, route, options


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:.*too small for float16")
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("seed", range(35))
def test_a_run_resumes_after_any_two_routes(runs, tmp_path, writer, seed):
    keys = {"net": "net", "optim": "optim"}
    source, has_optimizer, is_cast, is_deduped = runs / writer, True, False, writer != "dcp"
    for hop in range(2):
        rng, route, options = drawn(seed + 1000 * hop)
        if route in EDITING_ROUTES:
            if rng.random() < 0.3:
                options["select"], has_optimizer = [keys["net"] + ".*"], False
            if rng.random() < 0.6:
                key = rng.choice(["net", "optim"] if has_optimizer else ["net"])
                options["rename"] = {rf"^{keys[key]}\.": f"{keys[key]}{hop}."}
                keys[key] += str(hop)
        route(source, source := f"{tmp_path}/{hop}/", **options)
        is_cast |= options["dtype"] is not None
        is_deduped &= options["dedupe"]

    before, after = torch_run(steps=301), torch_run(seed=1)
    into = {keys["net"]: after["net"], "step": 0}
    if has_optimizer:
        into[keys["optim"]] = after["optim"]
    whole = tensorhaul.load_state(source, into=into)
    tolerance = {"rtol": 0.01, "atol": 1e-4} if is_cast else {}
    assert set(whole) == set(into) and into["step"] == 301
    torch.testing.assert_close(after["net"].state_dict(), before["net"].state_dict(), **tolerance)
    if has_optimizer:
        got, want = after["optim"].state_dict(), before["optim"].state_dict()
        torch.testing.assert_close(got["state"], want["state"], **tolerance)
        assert [float(own["step"]) for own in got["state"].values()] == [301] * 3
        assert got["param_groups"][0]["lr"] == 0.5

    stored = tensorhaul.load(source, select=keys["net"] + ".*")
    assert len({tensor.dtype for tensor in stored.values()}) == 1  # the single value too
    head, embed = (stored[f"{keys['net']}.{name}.weight"] for name in ("head", "embed"))
    assert (head is embed) == is_deduped


@pytest.mark.parametrize("writer", ["layer", "pdparams", "state"])
@pytest.mark.parametrize("seed", range(14))
def test_paddles_convention_survives_any_route(tmp_path, writer, seed):
    layer, source = paddle.nn.Linear(4, 4), str(tmp_path / "source.safetensors")
    if writer == "pdparams":
        paddle.save(layer.state_dict(), source := str(tmp_path / "source.pdparams"))
    else:
        (tensorhaul.save if writer == "layer" else tensorhaul.save_state)(layer, source)
    rng, route, options = drawn(seed)
    if route in EDITING_ROUTES and rng.random() < 0.5:
        options["select"] = ["weight"]
    route(source, target := tmp_path / "target.safetensors", **options)
    model = torch.nn.Linear(4, 4, bias="select" not in options)
    with pytest.warns(UserWarning, match="It is paddle's"):
        tensorhaul.load_into(model, target)
    with pytest.warns(UserWarning, match="It is paddle's"):
        tensorhaul.load_state(target, into=model)


@pytest.mark.filterwarnings("ignore:.*the cast leaves")
@pytest.mark.parametrize("seed", range(14))
def test_a_scale_is_never_rounded_whatever_it_is_called(tmp_path, seed):
    scale = torch.tensor([1.0001])
    tensors = {"l.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "l.weight_scale": scale}
    tensorhaul.save(tensors, source := tmp_path / "source.safetensors")
    _, route, options = drawn(seed)
    if route is by_merge:
        assert "--dequantize" in run("merge", source, source, tmp_path / "target", status=2)
        return
    name = "l.weight_scale"
    if route in EDITING_ROUTES:
        options["rename"], name = {"weight_scale": "s"}, "l.s"
    route(source, target := tmp_path / "target.safetensors", **options | {"dtype": "bfloat16"})
    assert torch.equal(tensorhaul.load(target, "torch")[name], scale)
    loaded = tensorhaul.load(source, "torch", rename={"weight_scale": "s"}, dtype="bfloat16")
    assert torch.equal(loaded["l.s"], scale)


def test_torchs_convention_survives_other_metadata(tmp_path):
    torch.save(torch.nn.Linear(4, 4).state_dict(), tmp_path / "a.pt")
    tensorhaul.convert(tmp_path / "a.pt", target := tmp_path / "b.safetensors", metadata={"k": "v"})
    assert tensorhaul.open(target).metadata == {"k": "v"}
    with pytest.warns(UserWarning, match="It is torch's"):
        tensorhaul.load_into(paddle.nn.Linear(4, 4), target)


def test_a_format_that_cannot_record_the_convention_says_so(tmp_path):
    tensorhaul.save(torch.nn.Linear(4, 4), source := tmp_path / "a.safetensors")
    with pytest.warns(RuntimeWarning, match="the tensors are torch's, which pdparams cannot"):
        tensorhaul.convert(source, tmp_path / "b.pdparams")
    assert "warning" in run("convert", source, tmp_path / "c.pdparams")
    assert "warning" not in run("convert", source, tmp_path / "d.pdparams", "--transpose", "weight")


def test_transposing_keeps_ties_and_the_state(runs, tmp_path):
    by_command(runs / "tensorhaul", f"{tmp_path}/", transpose="net.*", dedupe=True)
    state = tensorhaul.load_state(tmp_path)
    assert state["net"]["head.weight"] is state["net"]["embed.weight"] and state["step"] == 301
    assert torch.equal(state["net"]["head.weight"], torch_run(steps=1)["net"].head.weight.T)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_model_is_taken_out_of_a_run(runs, tmp_path, writer):
    with pytest.warns(RuntimeWarning, match="only a model, so the run's 'step' cannot be resumed"):
        tensorhaul.convert(runs / writer, f"{tmp_path}/", select="net.*", rename={r"^net\.": ""})
    tensorhaul.load_state(tmp_path, into=(model := Tied()))
    torch.testing.assert_close(model.state_dict(), torch_run(steps=1)["net"].state_dict())
    model.load_state_dict(tensorhaul.load_state(tmp_path, framework="torch"))


@pytest.mark.parametrize("outer", [[], ["run"]])
def test_a_model_whose_own_names_begin_like_its_key(tmp_path, outer):
    model = torch.nn.ModuleDict({key: torch.nn.Linear(2, 2) for key in ("model", "lm_head")})
    state = {"model": model, "step": 5}
    tensorhaul.save_state({"run": state} if outer else state, tmp_path / "run")
    rename = {"^" + "".join(rf"{key}\." for key in [*outer, "model"]): ""}
    with pytest.warns(RuntimeWarning, match="only a model"):
        tensorhaul.convert(tmp_path / "run", f"{tmp_path}/out/", rename=rename)
    model.load_state_dict(tensorhaul.load_state(tmp_path / "out", framework="torch"))


def test_a_key_that_a_state_lacks_gets_near_matches(tmp_path):
    tensorhaul.save_state({"optimizer": torch.ones(1), "step": 1}, tmp_path)
    with pytest.raises(tensorhaul.NoMatchError, match=r"Did you mean 'optimizer'\?"):
        tensorhaul.load_state(tmp_path, into={"optim": torch.ones(1)})


@pytest.mark.filterwarnings("ignore:.*only a model")
def test_a_model_is_taken_out_of_its_wrapper(tmp_path):
    state = as_dicts(torch_run(steps=1))
    torch.save({"model": state.pop("net"), **state}, tmp_path / "a.pt")
    tensorhaul.convert(tmp_path / "a.pt", f"{tmp_path}/b/", exclude="optim.*")
    Tied().load_state_dict(tensorhaul.load_state(tmp_path / "b"))


def test_moments_that_a_transpose_leaves_behind_are_named(runs, tmp_path):
    with pytest.warns(RuntimeWarning, match="exp_avg.* may belong to weights that are transposed"):
        tensorhaul.convert(runs / "torch", f"{tmp_path}/", transpose="net.*")
    tensorhaul.convert(runs / "torch", f"{tmp_path}/", transpose="*")


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("left_out", [0, 1])
def test_an_item_that_was_left_out_stays_as_it_is(tmp_path, kind, left_out):
    tensorhaul.save_state({"l": kind([numbered(1), numbered(1)])}, tmp_path)
    into = {"l": kind([numbered(0), numbered(0)])}
    with pytest.warns(UserWarning, match=f"it lacks 'l.{left_out}'"):
        tensorhaul.load_state(tmp_path, into, exclude=f"l.{left_out}", strict=False)
    assert outline(into["l"]) == kind([left_out, 1 - left_out])


@pytest.mark.parametrize("wrapper", ["model", "state_dict"])
def test_a_wrapper_that_names_leave_out(tmp_path, wrapper):
    """Both uses work: as the state that it was, and as the model that its names make it."""
    torch.save({wrapper: (want := Tied().state_dict()), "epoch": 3}, tmp_path / "a.ckpt")
    tensorhaul.convert(tmp_path / "a.ckpt", target := tmp_path / "b.safetensors")
    state = tensorhaul.load_state(target, into={wrapper: Tied(), "epoch": 0})
    assert state["epoch"] == 3
    tensorhaul.load_state(target, into=(model := Tied()))
    for got in (state[wrapper], model):
        torch.testing.assert_close(got.state_dict(), want)


@pytest.mark.parametrize("kind", ["Adam", "Adamax", "NAdam", "RAdam"])
@pytest.mark.parametrize("has_scheduler", [False, True])
def test_paddles_optimizer_file_resumes_after_a_cast(tmp_path, has_scheduler, kind):
    layer = paddle.nn.Linear(2, 2)
    rate = paddle.optimizer.lr.StepDecay(0.1, 1) if has_scheduler else 0.1
    optimizer = getattr(paddle.optimizer, kind)(rate, parameters=layer.parameters())
    layer(paddle.ones([2])).sum().backward()
    optimizer.step()
    paddle.save(saved := optimizer.state_dict(), str(tmp_path / "a.pdopt"))
    tensorhaul.convert(tmp_path / "a.pdopt", tmp_path / "b.safetensors", dtype="bfloat16")
    state = tensorhaul.load_state(tmp_path / "b.safetensors", framework="numpy")
    powers = [name for name in saved if re.search("pow|rho|mu_product", name)]
    assert powers and all(np.array_equal(state[name], saved[name]) for name in powers)
    assert state.get("LR_Scheduler") == saved.get("LR_Scheduler")


def test_slices_and_lazy_tensors_bring_their_facts(runs, tmp_path):
    with tensorhaul.open(runs / "tensorhaul") as checkpoint:
        name = "optim.state.0.step"
        tensors = {"a": checkpoint.slice(name), "b": checkpoint.lazy()[name]}
        saved = tensorhaul.load(tensorhaul.dumps(iter(tensors.items()), dtype="bfloat16"))
    assert [float(step) for step in saved.values()] == [301, 301]


def test_a_counter_is_cast_when_it_is_named(runs, tmp_path):
    name = "optim.state.0.step"
    tensorhaul.convert(runs / "tensorhaul", f"{tmp_path}/", dtype={name: "float64"})
    assert tensorhaul.load(tmp_path)[name].dtype == np.float64


def test_an_average_takes_the_first_runs_counters(tmp_path):
    for steps in (100, 301):
        tensorhaul.save_state(torch_run(steps=steps), tmp_path / str(steps))
    run("merge", tmp_path / "100", tmp_path / "301", f"{tmp_path}/out/")
    state = tensorhaul.load_state(tmp_path / "out")
    assert state["step"] == 100 == state["optim"]["state"][0]["step"]


def test_leaving_out_part_of_an_optimizer_is_said(runs, tmp_path):
    with pytest.warns(RuntimeWarning, match="some tensors of 'optim' are left out"):
        tensorhaul.convert(runs / "torch", f"{tmp_path}/", select=lambda name: "sq" not in name)


def outline(node):
    if isinstance(node, dict):
        return {key: outline(item) for key, item in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(map(outline, node))
    return int(node[0]) if isinstance(node, np.ndarray) else node


def numbered(number):
    return np.full(2, number)


PLAIN_OF_A = {"y": {"n": "n"}, "k": "k"}
NESTED = {
    "a": {"x": numbered(1), "y": {"z": numbered(2), "n": "n"}, "k": "k"},
    "list": [numbered(3), {"w": numbered(4)}],
    "s": "s",
}


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({"rename": {"x": "q"}}, {"a": {"q": 1, "y": {"z": 2, "n": "n"}, "k": "k"}}),
        ({"rename": {"y": "q"}}, {"a": {"x": 1, "q": {"z": 2, "n": "n"}, "k": "k"}}),
        ({"rename": {r"^a\.y": "b"}}, {"a": {"x": 1, "k": "k"}, "b": {"z": 2, "n": "n"}}),
        ({"rename": {r"^a\.": ""}}, {"a": None, "x": 1, "y": {"z": 2, "n": "n"}, "k": "k"}),
        ({"rename": {"w": "v"}}, {"list": [3, {"v": 4}]}),
        ({"rename": {"list": "row"}}, {"list": None, "row": [3, {"w": 4}]}),
        ({"rename": {r"list\.0": "first"}}, {"first": 3, "list": [None, {"w": 4}]}),
        ({"rename": {r"t\.0": "t.2"}}, {"list": [None, {"w": 4}, 3]}),
        ({"select": "list.1.*", "rename": {"1": "0"}}, {"list": [{"w": 4}], "a": PLAIN_OF_A}),
        (
            {"select": ["a.x", "list.1.*"]},
            {"a": {"x": 1, "y": {"n": "n"}, "k": "k"}, "list": [None, {"w": 4}]},
        ),
        ({"select": "a.*"}, {"list": None}),
    ],
)
def test_the_nesting_follows_the_names(tmp_path, options, changes):
    tensorhaul.save_state(NESTED, tmp_path / "a")
    tensorhaul.convert(tmp_path / "a", tmp_path / "b", **options)
    expected = {key: item for key, item in (outline(NESTED) | changes).items() if item is not None}
    assert outline(tensorhaul.load_state(tmp_path / "b")) == expected


def test_a_namespace_is_a_container_like_another(tmp_path):
    tensorhaul.save_state(argparse.Namespace(**torch_run(steps=3)), tmp_path / "a")
    tensorhaul.convert(tmp_path / "a", tmp_path / "b", select="net.*", rename={"net": "model"})
    assert vars(tensorhaul.load_state(tmp_path / "b")).keys() == {"model", "step"}
    with pytest.warns(RuntimeWarning, match="only a model"):
        tensorhaul.convert(tmp_path / "b", tmp_path / "c", rename={r"^model\.": ""})
    tensorhaul.load_state(tmp_path / "c", into=(model := Tied()))
    torch.testing.assert_close(model.state_dict(), torch_run(steps=1)["net"].state_dict())


def test_an_objects_keys_are_its_own(tmp_path):
    tensorhaul.save_state(torch_run(steps=3)["optim"], tmp_path / "a")
    tensorhaul.convert(tmp_path / "a", tmp_path / "b", rename={"exp_avg_sq": "v"})
    tensorhaul.load_state(tmp_path / "b", into=(optimizer := torch_run()["optim"]))
    want = torch_run(steps=3)["optim"].state_dict()["state"]
    torch.testing.assert_close(optimizer.state_dict()["state"], want)


def test_a_generator_that_is_left_out_is_left_out_whole(tmp_path):
    tensorhaul.save_state({"w": numbered(1), "rng": np.random.RandomState(0)}, tmp_path / "a")
    tensorhaul.convert(tmp_path / "a", tmp_path / "b", select="w")
    assert outline(tensorhaul.load_state(tmp_path / "b")) == {"w": 1}


def weights_equal(a, b):
    return all(map(np.array_equal, a.state_dict().values(), b.state_dict().values()))


@pytest.mark.parametrize("kind", [list, lambda models: dict(enumerate(models))])
def test_positions_may_be_swapped(tmp_path, kind):
    a, b, c, d = (Tied() for _ in range(4))
    tensorhaul.save_state({"m": kind([a, b])}, tmp_path / "a")
    tensorhaul.convert(tmp_path / "a", tmp_path / "b", rename={"0": "x", "1": "0", r"\.x": ".1"})
    tensorhaul.load_state(tmp_path / "b", into={"m": kind([c, d])})
    assert weights_equal(a, d) and weights_equal(b, c)


@pytest.mark.parametrize("prefix", ["net", "model"])
@pytest.mark.parametrize("write", [torch.save, tensorhaul.save_state])
def test_a_prefix_may_be_added(tmp_path, prefix, write):
    write({"model": (model := Tied()).state_dict(), "step": 1}, tmp_path / "a")

    def rename(name):
        return f"{prefix}.{name.removeprefix('model.')}"

    tensorhaul.convert(tmp_path / "a", f"{tmp_path}/b/", rename=rename)
    for container in (dict, torch.nn.ModuleDict):
        tensorhaul.load_state(tmp_path / "b", into=(into := container({prefix: Tied()})))
        assert weights_equal(into[prefix], model)


def test_a_pickle_that_holds_one_tensor_twice(tmp_path):
    paddle.save({"model": (saved := paddle.nn.LSTM(2, 2)).state_dict()}, str(tmp_path / "a"))
    tensorhaul.convert(tmp_path / "a", f"{tmp_path}/b/", rename={"^model": "net"})
    tensorhaul.load_state(tmp_path / "b", into={"net": (layer := paddle.nn.LSTM(2, 2))})
    assert weights_equal(layer, saved)
    torch.save({"last": (state := Tied().state_dict()), "best": state}, tmp_path / "c")
    tensorhaul.convert(tmp_path / "c", f"{tmp_path}/d/", select="best.*")
    assert {k: list(v) for k, v in tensorhaul.load_state(tmp_path / "d").items()} == {
        "best": list(state)
    }


def test_single_values_that_are_learnt_are_averaged(tmp_path):
    for value in (0.0, 1.0):
        one = torch.tensor([value])
        state = {"net": {"bias": one, "gain": one + 0}, "log_alpha": one + 0, "step": one + 0}
        tensorhaul.save_state(state, tmp_path / str(value))
    run("merge", tmp_path / "0.0", tmp_path / "1.0", f"{tmp_path}/out/", "--dtype", "float16")
    got = {name: (t[0], t.itemsize) for name, t in tensorhaul.load(tmp_path / "out").items()}
    assert got == {
        "net.bias": (0.5, 2),
        "net.gain": (0.5, 2),
        "log_alpha": (0.5, 4),
        "step": (0, 4),
    }


def test_optimizers_in_different_orders_are_not_averaged(tmp_path):
    for order in ("ab", "ba"):
        model = torch.nn.ModuleDict([(key, torch.nn.Linear(2, 2)) for key in order])
        state = {"net": model, "optim": torch.optim.SGD(model.parameters())}
        tensorhaul.save_state(state, tmp_path / order)
    said = run("merge", tmp_path / "ab", tmp_path / "ba", f"{tmp_path}/out/", status=2)
    assert "list their parameters differently" in said


def test_each_model_of_a_state_has_its_own_convention(tmp_path):
    tensorhaul.save_state({"net": paddle.nn.Linear(4, 4), "rng": torch.Generator()}, tmp_path)
    with pytest.warns(UserWarning, match="It is paddle's"):
        tensorhaul.load_state(tmp_path, into={"net": torch.nn.Linear(4, 4)})


def test_a_distributed_state_that_is_saved_again_keeps_its_milestones(tmp_path):
    def scheduler(milestone):
        return torch.optim.lr_scheduler.MultiStepLR(torch_run()["optim"], [milestone])

    dcp.save({"sched": scheduler(2).state_dict()}, checkpoint_id=tmp_path / "a")
    tensorhaul.save_state(tensorhaul.load_state(tmp_path / "a"), tmp_path / "b")
    restored = tensorhaul.load_state(tmp_path / "b", into={"sched": scheduler(9)})
    assert list(restored["sched"].milestones.elements()) == [2]


@pytest.mark.parametrize("writer", WRITERS)
def test_second_moments_in_float16_are_warned_of(runs, tmp_path, writer):
    with pytest.warns(RuntimeWarning, match="exp_avg_sq.* too small for float16"):
        tensorhaul.convert(runs / writer, f"{tmp_path}/", dtype="float16")
    tensorhaul.convert(runs / writer, f"{tmp_path}/", dtype={"*_sq": "bfloat16", "*": "float16"})


def square_run(kind):
    model = torch.nn.ModuleDict({key: torch.nn.Linear(2, 2) for key in "ab"})
    optimizer = getattr(torch.optim, kind)(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return {"net": model, "optim": optimizer}


@pytest.mark.parametrize(
    "kind", ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop"]
)
def test_whatever_an_optimizer_divides_by_is_warned_of_in_float16(tmp_path, kind):
    tensorhaul.save_state(square_run(kind), tmp_path / "a")
    with pytest.warns(RuntimeWarning, match="too small for float16"):
        tensorhaul.convert(tmp_path / "a", tmp_path / "b", dtype="float16")


@pytest.mark.parametrize(
    ("kind", "transpose", "warning"),
    [
        ("Adafactor", "net.a.weight", "by row and by column"),
        ("Adafactor", "*", "by row and by column"),
        ("Adam", "optim.*", "may belong to 'net.a.weight', 'net.b.weight', which are not"),
        ("Adam", ["optim.*", "net.a.weight"], "may belong to 'net.b.weight', which are not"),
    ],
)
def test_moments_that_no_longer_fit_their_weights(tmp_path, kind, transpose, warning):
    tensorhaul.save_state(square_run(kind), tmp_path / "a")
    with pytest.warns(RuntimeWarning, match=warning):
        tensorhaul.convert(tmp_path / "a", tmp_path / "b", transpose=transpose)


def test_a_mapping_beside_a_ported_model_is_warned_of(tmp_path):
    saved = torch.nn.Linear(4, 4)
    ema = {name: tensor.clone() for name, tensor in saved.state_dict().items()}
    tensorhaul.save_state({"net": saved, "ema": ema}, tmp_path)
    layer = paddle.nn.Linear(4, 4)
    into = {"net": layer, "ema": {name: t.clone() for name, t in layer.state_dict().items()}}
    with pytest.warns(Warning, match="'ema.weight' would be transposed"):
        tensorhaul.load_state(tmp_path, into, convention="torch")


def test_numbers_as_keys_of_a_distributed_checkpoint(tmp_path):
    saved = torch.Generator().manual_seed(3)
    dcp.save({"rng": {0: saved.get_state()}}, checkpoint_id=tmp_path)
    tensorhaul.load_state(tmp_path, {"rng": {0: (restored := torch.Generator())}})
    assert torch.equal(restored.get_state(), saved.get_state())


def test_optaxs_moments_are_known_too(tmp_path):
    w = np.ones((2, 2), "f4")
    adam = collections.namedtuple("ScaleByAdamState", "mu nu")({"w": w + 1}, {"w": w + 2})
    tensorhaul.save_state({"params": {"w": w}, "opt": (adam,)}, tmp_path / "a")
    with pytest.warns(RuntimeWarning, match="'opt.0.mu.w', 'opt.0.nu.w' may belong"):
        tensorhaul.convert(tmp_path / "a", tmp_path / "b", transpose="params.w")
    with pytest.warns(RuntimeWarning, match="'opt.0.nu.w' .* too small for float16"):
        tensorhaul.convert(tmp_path / "a", tmp_path / "b", dtype="float16")


def unnamed_run(layers):
    model = torch.nn.ModuleDict([(key, torch.nn.Linear(2, 2)) for key in layers])
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return {"net": model, "optim": optimizer}


def test_unnamed_moments_do_not_go_to_other_layers(tmp_path):
    for layers in ("ab", "ba"):
        torch.save(as_dicts(unnamed_run(layers)), tmp_path / layers)
    with pytest.raises(ValueError, match=r"the saved model lacks 'net\.c\.weight'"):
        tensorhaul.load_state(tmp_path / "ab", unnamed_run("bc"), strict=False)
    with pytest.raises(ValueError, match="list their parameters differently"):
        tensorhaul.merge([tmp_path / "ab", tmp_path / "ba"], f"{tmp_path}/out/")
    tensorhaul.merge([tmp_path / "ab", tmp_path / "ba"], f"{tmp_path}/out/", select="net.*")


def test_a_model_takes_its_extra_state_out_of_a_run(tmp_path):
    tensorhaul.save_state({"net": {"w": numbered(1), "_extra_state": 7}, "step": 1}, tmp_path / "a")
    with pytest.warns(RuntimeWarning, match="the run's 'step' cannot"):
        tensorhaul.convert(tmp_path / "a", tmp_path / "b", rename={r"^net\.": ""})
    assert outline(tensorhaul.load_state(tmp_path / "b")) == {"w": 1, "_extra_state": 7}


def values_in(node):
    if isinstance(node, dict | list | tuple):
        items = node.values() if isinstance(node, dict) else node
        return [value for item in items for value in values_in(item)]
    return [] if node is None else [node]


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(150))
def test_no_renaming_loses_a_value(tmp_path, seed):
    rng, count = random.Random(seed), itertools.count()

    def node(depth):
        kind = rng.choice(["tensor", "tensor", "text"] + ["dict", "dict", "list"] * (depth < 3))
        if kind == "dict":
            return {key: node(depth + 1) for key in rng.sample(["a", "b", "c", "a.b", 0], 2)}
        if kind == "list":
            return [node(depth + 1), node(depth + 1)]
        return numbered(next(count)) if kind == "tensor" else f"text {next(count)}"

    def new_name(name):
        parts = [rng.choice([part] * 4 + ["", "a", "c.d"]) for part in name.split(".")]
        return ".".join(filter(None, parts)) or "a"

    state = {"a": node(0), "b": node(0), "z": numbered(next(count))}
    tensorhaul.save_state(state, source := tmp_path / "a.safetensors")
    names = {new_name(name): name for name in tensorhaul.open(source)}
    kept = [int(tensor[0]) for tensor in tensorhaul.load(source, select=names.values()).values()]
    with warnings.catch_warnings(record=True, action="always") as said:
        rename = {old: new for new, old in names.items()}.get
        tensorhaul.convert(source, tmp_path / "b.safetensors", rename=rename)
    got = values_in(outline(tensorhaul.load_state(tmp_path / "b.safetensors")))
    assert sorted(value for value in got if isinstance(value, int)) == sorted(kept)
    texts = {value for value in values_in(outline(state)) if isinstance(value, str)}
    assert texts <= set(got) or "only a model" in str(said[-1].message)


def test_a_conversion_that_leaves_no_tensor_is_refused(tmp_path):
    tensorhaul.save({"w": np.ones(2)}, f"{tmp_path}/m/")
    with pytest.raises(tensorhaul.NoMatchError, match="would leave none of its tensors"):
        tensorhaul.convert(tmp_path / "m", tmp_path / "m", rename={"misspelt": "x"}.get)
    assert list(tensorhaul.load(tmp_path / "m")) == ["w"]
    torch.save({"step": 3}, tmp_path / "plain.pt")
    with pytest.raises(tensorhaul.NoMatchError, match="no tensor was found"):
        tensorhaul.convert(tmp_path / "plain.pt", tmp_path / "plain.safetensors")


@pytest.mark.parametrize(("options", "count"), [({}, 3), ({"dedupe": False}, 4)])
def test_a_modules_ties_are_stored_once_unless_the_caller_says(path, options, count):
    tensorhaul.save(Tied(), path, **options)
    assert len(safetensors.numpy.load_file(path)) == count


def test_a_rule_with_a_lookahead(tmp_path):
    tensorhaul.save({"a.a": np.ones(1)}, source := tmp_path / "a.safetensors")
    by_command(source, tmp_path / "b.safetensors", rename={r"a(?=\.)": "z=z"})
    assert list(tensorhaul.load(tmp_path / "b.safetensors")) == ["z=z.a"]


def test_a_name_with_another_formats_suffix_is_no_folder(tmp_path):
    tensorhaul.save({"w": np.ones(1)}, f"{tmp_path}/m/")
    (tmp_path / "m/config.json").write_text(json.dumps({}))
    with pytest.warns(RuntimeWarning, match="written as safetensors"):
        tensorhaul.convert(tmp_path / "m", tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").is_file()
