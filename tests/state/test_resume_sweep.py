"""Every optimizer and scheduler that torch and Paddle have resumes exactly, or is refused.

The classes come from the libraries, so a new one is tried too. If it needs arguments that are not
here, its test fails until they are added.
"""

import inspect
import itertools

import numpy as np
import paddle
import pytest
import torch
import torch.distributed.checkpoint as dcp
from paddle.incubate import optimizer as incubating
from torch.optim import lr_scheduler, swa_utils

from tensorhaul import UnsupportedError, load_state, save_state

from support import floats

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled",
    "ignore:.*nothing in a file",
    "ignore:To copy construct:UserWarning:paddle",
    "ignore::DeprecationWarning:paddle",
)


def classes(base, *modules):
    values = [value for module in modules for value in vars(module).values()]
    found = [getattr(value, "__wrapped__", value) for value in values]  # some are deprecated
    subclasses = {c for c in found if isinstance(c, type) and issubclass(c, base) and c is not base}
    public = [kind for kind in subclasses if not kind.__name__.startswith("_")]
    return sorted(public, key=label)


def label(kind):
    return kind.__name__ + ("-incubate" if "incubate" in kind.__module__ else "")


def build(kind, needed, optional=()):
    """An instance, with those of the `needed` arguments that have no default."""
    parameters = inspect.signature(kind).parameters
    required = [n for n, p in parameters.items() if p.default is p.empty and n in needed]
    wanted = {name: value for name, value in dict(optional).items() if name in parameters}
    return kind(**{name: needed[name] for name in required} | wanted)


class TorchRun:
    """Its two layers have one shape, so only their names tell them apart."""

    def __init__(self, optimizer, scheduler=None, order="ab", dtype=torch.float32, seed=0):
        is_sparse = optimizer is torch.optim.SparseAdam
        layers = {name: torch.nn.Embedding(3, 4, sparse=is_sparse) for name in order}
        self.model = torch.nn.ModuleDict(layers).to(dtype)
        for name, layer in layers.items():
            layer.weight.data.copy_(torch.tensor(floats(3, 4, seed=seed + ord(name))))
        options = {"lr": 0.05, "momentum": 0.9, "max_iter": 2}
        if optimizer is torch.optim.Adadelta:
            options["lr"] = 9  # or it would not move a bfloat16 weight
        self.optimizer = build(optimizer, {"params": self.model.parameters()}, options)
        self.state = {"optim": self.optimizer, "model": self.model}
        if scheduler is not None:
            self.state["sched"] = torch_scheduler(scheduler, self.optimizer)

    def loss(self):
        self.optimizer.zero_grad()
        rows = torch.arange(3)
        loss = self.model.a(rows).sin().sum() + 3 * self.model.b(rows).cos().sum()
        loss.backward()
        return loss

    def steps(self, count):
        history = []
        for _ in range(count):
            self.optimizer.step(self.loss)
            if isinstance(scheduler := self.state.get("sched"), lr_scheduler.ReduceLROnPlateau):
                scheduler.step(1.0)
            elif scheduler is not None:
                scheduler.step()
            history.append([self.model[name].weight.tolist() for name in "ab"])
        return history

    def save(self, writer, folder):
        if writer == "tensorhaul":
            save_state(self.state, folder)
            return
        state = {key: part.state_dict() for key, part in self.state.items()}
        if writer == "torch":
            torch.save(state, folder / "run.pt")
        else:
            dcp.save(state, checkpoint_id=folder)


def torch_scheduler(kind, optimizer):
    needed = {"optimizer": optimizer, "lr_lambda": lambda step: 0.9 ** (step % 4), "step_size": 2}
    needed |= {"milestones": [2, 7], "gamma": 0.9, "T_max": 9, "T_0": 2, "swa_lr": 0.01}
    needed |= {"base_lr": 0.01, "max_lr": 0.05}
    if "schedulers" in inspect.signature(kind).parameters:
        inner = lr_scheduler.LinearLR, lr_scheduler.CosineAnnealingWarmRestarts, lr_scheduler.StepLR
        needed["schedulers"] = [torch_scheduler(one, optimizer) for one in inner]
    options = {"total_steps": 20, "T_mult": 2, "patience": 2, "step_size_up": 3, "total_iters": 8}
    return build(kind, needed, options)


TORCH_OPTIMIZERS = classes(torch.optim.Optimizer, torch.optim)
TORCH_SCHEDULERS = classes(lr_scheduler.LRScheduler, lr_scheduler, swa_utils)


def assert_resumes(new_run, source, save):
    """Into a fresh run with other weights, and into the run itself after it has gone further."""
    run = new_run(seed=0)
    run.steps(5)
    save(run)
    expected = run.steps(5)
    assert expected[0] != expected[-1]
    for resumed in (new_run(seed=9), run):
        load_state(source, into=resumed.state)
        assert resumed.steps(5) == expected


@pytest.mark.parametrize("writer", ["tensorhaul", "torch", "dcp"])
@pytest.mark.parametrize("kind", TORCH_OPTIMIZERS, ids=label)
def test_torchs_optimizers_resume(tmp_path, kind, writer):
    assert_resumes(
        lambda seed: TorchRun(kind, seed=seed), tmp_path, lambda run: run.save(writer, tmp_path)
    )


@pytest.mark.parametrize("kind", TORCH_OPTIMIZERS, ids=label)
def test_torchs_optimizers_resume_in_bfloat16(tmp_path, kind):
    assert_resumes(
        lambda seed: TorchRun(kind, dtype=torch.bfloat16, seed=seed),
        tmp_path,
        lambda run: save_state(run.state, tmp_path),
    )


@pytest.mark.heavy
@pytest.mark.parametrize("writer", ["tensorhaul", "torch", "dcp"])
@pytest.mark.parametrize("kind", TORCH_SCHEDULERS, ids=label)
def test_torchs_schedulers_resume(tmp_path, kind, writer):
    assert_resumes(
        lambda seed: TorchRun(torch.optim.SGD, kind, seed=seed),
        tmp_path,
        lambda run: run.save(writer, tmp_path),
    )


class PaddleRun:
    def __init__(self, optimizer, scheduler=None, order="ab", seed=0, **options):
        self.model = paddle.nn.LayerDict({name: paddle.nn.Embedding(3, 4) for name in order})
        for name in order:
            self.model[name].weight.set_value(floats(3, 4, seed=seed + ord(name)))
        self.scheduler = scheduler and paddle_scheduler(scheduler)
        self.optimizer = paddle_optimizer(optimizer, self.model, self.scheduler or 0.05, options)
        self.state = {"optim": self.optimizer, "model": self.model}

    def loss(self):
        self.optimizer.clear_grad()
        a, b = (self.model[name].weight for name in "ab")
        loss = a.sin().sum() + 3 * b.cos().sum()
        loss.backward()
        return loss

    def steps(self, count):
        history = []
        for _ in range(count):
            if type(self.optimizer).__name__ == "LBFGS":
                self.optimizer.step(self.loss)
            else:
                self.loss()
                self.optimizer.step()
            if isinstance(self.scheduler, paddle.optimizer.lr.ReduceOnPlateau):
                self.scheduler.step(1.0)
            elif self.scheduler is not None:
                self.scheduler.step()
            history.append(self.weights())
        return history

    def weights(self):
        if not isinstance(self.optimizer, incubating.ModelAverage):
            return [self.model[name].weight.tolist() for name in "ab"]
        for parameter in self.model.parameters():  # it only watches, so something else has to train
            parameter.set_value(parameter * 0.9)
        with self.optimizer.apply():
            return [self.model[name].weight.tolist() for name in "ab"]

    def save(self, writer, folder):
        if writer == "tensorhaul":
            save_state(self.state, folder)
        else:
            state = {key: part.state_dict() for key, part in self.state.items()}
            paddle.save(state, str(folder / "run.pdparams"))


def paddle_optimizer(kind, model, rate, options):
    parameters = model.parameters()
    inner = paddle.optimizer.Adam(0.05, parameters=parameters)
    needed = {"inner_optimizer": inner, "optimizer": inner, "average_window_rate": 0.5}
    given = {"learning_rate": rate, "parameters": parameters, "parameter_list": parameters}
    given |= {"momentum": 0.9, "max_iter": 2, "k": 3, "batch_num": 3}
    return build(kind, needed, given | options)


def paddle_scheduler(kind):
    needed = {"learning_rate": 0.05, "d_model": 100, "warmup_steps": 3, "gamma": 0.5, "T_0": 2}
    needed |= {"boundaries": [2, 7], "values": [0.05, 0.02, 0.01], "decay_steps": 9, "T_max": 9}
    needed |= {"start_lr": 0.01, "end_lr": 0.05, "milestones": [2, 7], "step_size": 2}
    needed |= {"lr_lambda": lambda step: 0.9 ** (step % 4), "total_steps": 20, "step_size_up": 3}
    needed |= {"max_learning_rate": 0.05, "base_learning_rate": 0.01}
    if kind is paddle.optimizer.lr.LinearWarmup:
        needed["learning_rate"] = paddle_scheduler(paddle.optimizer.lr.CosineAnnealingWarmRestarts)
    return build(kind, needed, {"T_mult": 2, "patience": 2})


ALL_OF_PADDLES = classes(object, paddle.optimizer, incubating)
# These work on a static program, or on GPUs alone.
REFUSED = [
    incubating.DistributedFusedLamb,
    incubating.GradientMergeOptimizer,
    incubating.PipelineOptimizer,
    incubating.RecomputeOptimizer,
]
PADDLE_OPTIMIZERS = [c for c in ALL_OF_PADDLES if c not in (*REFUSED, paddle.optimizer.Optimizer)]
PADDLE_SCHEDULERS = classes(paddle.optimizer.lr.LRScheduler, paddle.optimizer.lr)


@pytest.mark.parametrize("writer", ["tensorhaul", "paddle"])
@pytest.mark.parametrize("kind", PADDLE_OPTIMIZERS, ids=label)
def test_paddles_optimizers_resume(tmp_path, kind, writer):
    def check():
        assert_resumes(
            lambda seed: PaddleRun(kind, seed=seed),
            tmp_path,
            lambda run: run.save(writer, tmp_path),
        )

    if kind is incubating.LookAhead and writer == "paddle":
        with pytest.raises(ValueError, match=r"'optim'.*lacks a LookAhead's step"):
            check()
    else:
        check()


@pytest.mark.parametrize("kind", REFUSED, ids=label)
def test_paddles_other_optimizers_are_refused(tmp_path, kind):
    with pytest.raises(UnsupportedError, match=f"'optim'.*{kind.__name__}"):
        save_state({"optim": object.__new__(kind)}, tmp_path)


@pytest.mark.parametrize("writer", ["tensorhaul", "paddle"])
@pytest.mark.parametrize("kind", PADDLE_SCHEDULERS, ids=label)
def test_paddles_schedulers_resume(tmp_path, kind, writer):
    assert_resumes(
        lambda seed: PaddleRun(paddle.optimizer.Momentum, kind, seed=seed),
        tmp_path,
        lambda run: run.save(writer, tmp_path),
    )


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("kind", [paddle.optimizer.Adam, paddle.optimizer.Momentum], ids=label)
def test_paddles_fused_steps_resume(tmp_path, kind, steps):
    run = PaddleRun(kind, use_multi_tensor=True)
    run.steps(steps)
    save_state(run.state, tmp_path)
    expected = run.steps(3)
    for resumed in (PaddleRun(kind, seed=9, use_multi_tensor=True), run):
        load_state(tmp_path, into=resumed.state)
        assert resumed.steps(3) == expected


@pytest.mark.parametrize(
    ("new_run", "kind"),
    [(TorchRun, k) for k in TORCH_OPTIMIZERS] + [(PaddleRun, k) for k in PADDLE_OPTIMIZERS],
    ids=label,
)
def test_state_follows_its_parameters_into_another_order(tmp_path, new_run, kind):
    run = new_run(kind)
    run.steps(4)
    save_state(run.state, tmp_path)
    resumed = new_run(kind, order="ba", seed=9)
    if kind.__name__ == "LBFGS":
        with pytest.raises(ValueError, match=r"'optim'.*saved order"):
            load_state(tmp_path, into=resumed.state)
    else:
        load_state(tmp_path, into=resumed.state)
        assert resumed.steps(4) == run.steps(4)


def accepted_pairs(folder, kinds, new_run, writer):
    """The saved and present classes, where they differ and a restore goes through all the same."""
    sources = {}
    for kind in kinds:
        run = new_run(kind)
        run.steps(1)
        sources[kind] = folder / label(kind)
        sources[kind].mkdir()
        run.save(writer, sources[kind])

    accepted = set()
    for kind in kinds:
        run = new_run(kind, seed=9)
        for saved in kinds:
            if saved.__name__ == kind.__name__:
                continue
            try:
                load_state(sources[saved], into=run.state)
            except ValueError as error:
                assert "'optim' of `into`" in str(error) or "'sched' of `into`" in str(error)
            else:
                accepted.add((saved.__name__, kind.__name__))
                run = new_run(kind, seed=9)
        assert np.array_equal(run.steps(2), new_run(kind, seed=9).steps(2))  # nothing changed
    return accepted


def among(*names):
    return set(itertools.permutations(names, 2))


@pytest.mark.heavy
@pytest.mark.parametrize("writer", ["tensorhaul", "torch"])
def test_torch_refuses_the_state_of_another_kind(tmp_path, writer):
    def with_scheduler(kind, seed=0):
        return TorchRun(torch.optim.SGD, kind, seed=seed)

    assert not accepted_pairs(tmp_path, TORCH_OPTIMIZERS, TorchRun, writer)
    alike = among("LambdaLR", "MultiplicativeLR") if writer == "torch" else set()
    assert accepted_pairs(tmp_path, TORCH_SCHEDULERS, with_scheduler, writer) == alike


def test_paddle_refuses_the_state_of_another_kind(tmp_path):
    def with_scheduler(kind, seed=0):
        return PaddleRun(paddle.optimizer.SGD, kind, seed=seed)

    assert not accepted_pairs(tmp_path, PADDLE_OPTIMIZERS, PaddleRun, "tensorhaul")
    assert not accepted_pairs(tmp_path, PADDLE_SCHEDULERS, with_scheduler, "tensorhaul")


def test_paddles_own_files_are_refused_where_their_keys_tell(tmp_path):
    kinds = [kind for kind in PADDLE_OPTIMIZERS if kind is not incubating.LookAhead]
    accepted = accepted_pairs(tmp_path, kinds, PaddleRun, "paddle")
    alike = among("Adam", "AdamW", "Lamb") | among("Momentum", "LarsMomentumOptimizer")
    # SGD has no state, and so looks like any optimizer before its first step.
    assert {pair for pair in accepted if pair[0] != "SGD"} == alike
