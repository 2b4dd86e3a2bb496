"""`load_state` with the caller's own classes, shared parameters and wrappers."""

import types

import paddle
import pytest
import torch
from accelerate.scheduler import AcceleratedScheduler
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.optim import lr_scheduler

import tensorhaul
from tensorhaul import NoMatchError, Rank, load_state, save_state
from tensorhaul._distributed import inventory
from tensorhaul._formats import structure

import support
from support import assert_same


def watcher(held, look):
    """An object that looks at what it holds when it is restored."""

    class Watcher:
        def __init__(self):
            self.held = held

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            self.seen = look(self.held)

    return Watcher()


@pytest.mark.parametrize(
    ("hold", "look"),
    [
        (lambda run: run["optim"], lambda held: held.param_groups[0]["lr"]),
        (lambda run: run["sched"], lambda held: held.optimizer.param_groups[0]["lr"]),
        (lambda run: types.SimpleNamespace(a=[0, run["model"]]), lambda h: h.a[1].weight.item()),
        (lambda run: run["model"].weight.detach()[0], lambda held: held.item()),
        (lambda run: lambda: run["model"].weight.item(), lambda held: held()),
        (lambda run: run["config"], lambda held: held["rate"]),
    ],
)
def test_an_object_sees_what_came_before_it_restored(tmp_path, hold, look):
    def new_run(value):
        model = nn.Linear(1, 1)
        nn.init.constant_(model.weight, value)
        optimizer = torch.optim.SGD(model.parameters(), lr=value)
        run = {"model": model, "optim": optimizer, "config": {"rate": value}}
        run["sched"] = lr_scheduler.StepLR(optimizer, 1)
        return run | {"watcher": watcher(hold(run), look)}

    save_state(new_run(3.0), tmp_path)
    load_state(tmp_path, into=(run := new_run(5.0)))
    assert run["watcher"].seen == 3


def test_an_object_may_hold_any_tensor(tmp_path):
    held = [torch.ones(2).to_sparse(), torch.empty(2, device="meta"), nn.UninitializedBuffer()]
    held += [torch.ones(2, 2).T, torch.ones(2, dtype=torch.cfloat).conj(), paddle.ones([2])]
    state = {"watchers": [watcher([tensor], len) for tensor in held], "model": nn.Linear(1, 1)}
    save_state(state, tmp_path)
    load_state(tmp_path, into=state)
    assert [one.seen for one in state["watchers"]] == [1] * len(held)


class WithDefault(nn.PReLU):
    def _load_from_state_dict(self, state, prefix, *others):
        state.setdefault(prefix + "weight", torch.zeros(1))
        super()._load_from_state_dict(state, prefix, *others)


class WithExtra(nn.Identity):
    def get_extra_state(self):
        return {"version": 1}

    def set_extra_state(self, state):
        assert state == {"version": 1}


@pytest.mark.parametrize("last", [WithExtra, PerChannelMinMaxObserver])
def test_loaders_and_hooks_find_no_key_missing(tmp_path, last):
    old = nn.Sequential(WithDefault(init=7), nn.utils.spectral_norm(nn.Linear(2, 2)), last())
    new = nn.Sequential(WithDefault(), nn.utils.spectral_norm(nn.Linear(2, 2)), last())
    missing = []
    new.register_load_state_dict_post_hook(lambda _, keys: missing.extend(keys.missing_keys))
    old(torch.ones(3, 2))
    save_state(old, tmp_path)
    load_state(tmp_path, into=new)
    assert new[0].weight == 7 and not missing
    assert_same(new[1].state_dict(), old[1].state_dict())


def momentum(parameters):
    return torch.optim.SGD(parameters, momentum=0.9)


def step(optimizer):
    """Give each parameter its position, from 1, as its gradient."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for number, parameter in enumerate(parameters, 1):
        parameter.grad = torch.full_like(parameter, number)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("listed", [nn.Module.parameters, nn.Module.named_parameters])
def test_the_optimizer_of_a_model_with_the_same_names_is_refused(tmp_path, listed):
    first, second = nn.PReLU(), nn.PReLU()
    save_state({"g": first, "d": second, "optim": step(momentum(listed(first)))}, tmp_path)
    with pytest.raises(ValueError, match=r"none of its.*'g\.weight'"):
        load_state(tmp_path, into={"d": second, "optim": momentum(listed(second))})


@pytest.mark.parametrize("kept", ["forwards", "backwards"])
def test_a_shared_parameter_is_found_by_any_of_its_names(tmp_path, kept):
    def new_run():
        forwards = nn.Sequential(nn.PReLU(), nn.PReLU())
        backwards = nn.Sequential(*reversed(forwards))
        optimizer = momentum(backwards.parameters())
        return {"forwards": forwards, "backwards": backwards, "optim": optimizer}

    old = new_run()
    step(old["optim"])
    save_state(old, tmp_path / "a")
    selected = [f"{kept}.*", "optim.*"]
    tensorhaul.convert(tmp_path / "a", tmp_path / "b", select=selected, rename={kept: "net"})
    for source, key in (("a", kept), ("b", "net")):
        new = new_run()
        load_state(tmp_path / source, into={key: new[kept], "optim": new["optim"]})
        assert new["optim"].state[new["backwards"][0].weight]["momentum_buffer"] == 1


def test_a_rank_may_have_several_keys_in_one_dict():
    states = [{f"rng_rank{rank}": rank, f"data_rank{rank}": rank} for rank in range(2)]
    reports = [inventory.report([], [state], set()) for state in states]
    merged = inventory.Inventory(reports, [inventory.packed([])] * 2).state[0]
    data = support.file_bytes({"__metadata__": structure.encode(merged)})
    with pytest.raises(NoMatchError, match="kept for one of 2 ranks"):
        load_state(data, into=dict.fromkeys(states[0]))
    assert load_state(data, into=dict.fromkeys(states[1]), group=Rank(1, 2)) == states[1]
    assert load_state(data, into={"rng_rank0": None, "rng_rank1": None})["rng_rank1"] == 1


class WithSection(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, momentum=0.9)

    def state_dict(self):
        return super().state_dict() | {"slow": {0: 1.0, 1: 2.0}}


class WithOwnLayout(WithSection):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


@pytest.mark.parametrize("kind", [WithSection, WithOwnLayout])
def test_a_subclass_with_more_state_resumes_only_in_the_saved_order(tmp_path, kind):
    def new_run(order):
        model = nn.ModuleDict([(name, nn.PReLU()) for name in order])
        return {"model": model, "optim": kind(model.parameters())}

    old = new_run("ab")
    step(old["optim"])
    save_state(old, tmp_path)
    load_state(tmp_path, into=(new := new_run("ab")))
    assert new["optim"].state[new["model"].b.weight]["momentum_buffer"] == 2
    with pytest.raises(ValueError, match=r"cannot be reordered.*Nothing was changed"):
        load_state(tmp_path, into=new_run("ba"))


def test_one_of_adams_groups_may_decouple_its_decay(tmp_path):
    def new_optimizer(is_decoupled):
        layer = nn.Linear(1, 1)
        first = {"params": [layer.weight], "decoupled_weight_decay": is_decoupled}
        return torch.optim.Adam([first, {"params": [layer.bias]}])

    torch.save({"optim": step(new_optimizer(True)).state_dict()}, tmp_path / "a.pt")
    assert len(load_state(tmp_path, into={"optim": new_optimizer(True)})["optim"].state) == 2
    with pytest.raises(ValueError, match="another kind"):
        load_state(tmp_path, into={"optim": new_optimizer(False)})


def test_accelerates_wrapper_has_the_kind_of_its_scheduler(tmp_path):
    def wrapped(kind, period):
        optimizer = momentum(nn.PReLU().parameters())
        return AcceleratedScheduler(kind(optimizer, period), optimizer)

    save_state(wrapped(lr_scheduler.StepLR, 3), tmp_path)
    assert load_state(tmp_path, into=wrapped(lr_scheduler.StepLR, 5)).scheduler.step_size == 3
    with pytest.raises(ValueError, match="another kind"):
        load_state(tmp_path, into=wrapped(lr_scheduler.CosineAnnealingLR, 3))
