"""What a release promised: its signatures, and the files that it wrote. Add; never change."""

import dataclasses
import importlib
import inspect
import io
import pickle
import pkgutil
from pathlib import Path

import numpy as np
import pytest

import tensorhaul
from tensorhaul._cli import app

from support import assert_same

DATA = Path(__file__).parents[1] / "data"
WEIGHT = np.arange(12, dtype="f4").reshape(3, 4)
TENSORS = {"w": WEIGHT, "flags": np.array([True, False, True]), "tie": WEIGHT}
TENSORS |= {"half": WEIGHT.astype("bfloat16"), "step": np.array(7, "i8")}


@pytest.mark.parametrize(
    "name", ["plain.safetensors", "tied.safetensors", "summed.safetensors", "sharded"]
)
def test_files_of_the_first_release(name):
    path = DATA / "release-0.1" / name
    assert_same(loaded := tensorhaul.load(path), TENSORS)
    assert (loaded["tie"] is loaded["w"]) == (name in ("tied.safetensors", "sharded"))
    assert tensorhaul.open(path).metadata == {"k": "v"}
    report = tensorhaul.verify(path)
    assert report and report.checksummed == {"summed.safetensors": 5, "sharded": 4}.get(name, 0)


def test_shards_as_a_bucket_holds_them():
    """Beside them lies one that a killed save left."""
    assert_same(tensorhaul.load(DATA / "bucket-1"), TENSORS)


def test_a_state_of_version_1():
    state = tensorhaul.load_state(DATA / "state-1")
    assert state.pop("w").tolist() == [1, 1] and state[3][5].a == 1
    assert state == {
        3: (1 << 70, float("inf"), b"a", 1j, {1}, (1,), range(2)),
        "o": {"a": [None, True, "x", 0.5]},
    }


def test_a_convention_of_version_1():
    import torch

    path, model = DATA / "convention-1.safetensors", torch.nn.Linear(2, 2, bias=False)
    with pytest.warns(UserWarning, match='convention="paddle"'):
        tensorhaul.load_into(model, path)
    tensorhaul.load_into(model, path, convention="paddle")
    assert model.weight.tolist() == [[1, 3], [2, 4]]


def test_the_convention_of_flax():
    import torch

    with pytest.raises(tensorhaul.NoMatchError, match='convention="flax"'):
        tensorhaul.load_into(torch.nn.Linear(2, 2), DATA / "convention-1-flax.safetensors")


def test_scalar_weights_of_version_1():
    tensorhaul.convert(DATA / "scalar-weights-1.safetensors", half := io.BytesIO(), dtype="float16")
    state = tensorhaul.load_state(half.getvalue(), framework="numpy")
    assert state["model"]["weight"].dtype == "float16" and state["step"].dtype == "float32"


def test_a_step_of_version_1():
    """Its checksums cover its records too."""
    manager = tensorhaul.CheckpointManager(DATA / "run-1")
    assert manager.restore(state := {}) == 5 and state["seen"] == 40
    assert manager.metrics(5) == {"loss": 0.5, "best": float("inf")}


def _parameters(owner, function):
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        if p.name != "self" and not p.name.startswith("_"):
            place = "keyword" if p.kind is p.KEYWORD_ONLY else f"at {position}"
            yield f"{owner} {p.name} {place}" + (
                "" if p.default is p.empty else f" = {p.default!r}"
            )


def _described(name, value):
    yield name
    if inspect.isfunction(value):
        yield from _parameters(name, value)
    if not inspect.isclass(value):
        return
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    for member in sorted({*vars(value), *(field.name for field in fields)}):
        if not member.startswith("_"):
            yield f"{name}.{member}"
        function = vars(value).get(member)
        if inspect.isfunction(function) and (member[0] != "_" or member == "__init__"):
            yield from _parameters(f"{name}.{member}", function)


def public_modules():
    yield tensorhaul
    for found in pkgutil.walk_packages(tensorhaul.__path__, "tensorhaul."):
        if "._" not in found.name:
            yield importlib.import_module(found.name)


def surface():
    seen = set()
    for module in public_modules():
        prefix = f"{module.__name__}.".removeprefix("tensorhaul.")
        for name in module.__all__:
            value = getattr(module, name)
            yield from [prefix + name] if id(value) in seen else _described(prefix + name, value)
            seen.add(id(value))
    # Classes that are returned, and not exported.
    from tensorhaul import Slice
    from tensorhaul.safetensors._open import PySafeSlice, TensorMeta
    from tensorhaul.safetensors._prefetch import PrefetchLoader

    for kind in (Slice, PySafeSlice, TensorMeta, PrefetchLoader):
        yield from (line for line in _described(f"<{kind.__name__}>", kind) if "__" not in line)
    for name, command in app.commands.items():
        yield from (
            f"$ {name} {option}" for parameter in command.params for option in parameter.opts
        )


def test_the_public_surface_is_the_recorded_one():
    assert set(surface()) == set((DATA / "surface.txt").read_text().splitlines())


def test_no_helper_of_ours_is_public_by_accident():
    exported = [getattr(module, name) for module in public_modules() for name in module.__all__]
    for module in public_modules():
        for name, value in vars(module).items():
            if name[0] == "_" or any(value is known for known in exported):
                continue
            origin = value.__name__ if inspect.ismodule(value) else value.__module__
            assert "tensorhaul._" not in origin and "safetensors._" not in origin, name


def test_pickles_of_the_first_release():
    """They name the modules that define these classes, so those paths have to stay."""
    assert pickle.loads((DATA / "release-0.1" / "objects.pickle").read_bytes()) == [
        tensorhaul.RawTensor("U8", [2], b"ab"),
        tensorhaul.Rank(1, 2),
        tensorhaul.TensorInfo("w", tensorhaul.DType.F32, (3,), 12, "file", 64),
        tensorhaul.LoadReport(["a"], []),
        tensorhaul.VerifyReport(1, 0, [], []),
        tensorhaul.DiffReport(1, [], [], {}, {}),
    ]


def test_pickles_of_the_second_release():
    """The released code wrote this file. Its objects named modules that have moved since."""
    functions, error, advised, info = pickle.loads((DATA / "release-2.pickle").read_bytes())
    assert functions and all(f is getattr(tensorhaul, f.__name__) for f in functions)
    assert isinstance(error, tensorhaul.FormatError) and "max_shard_size" in str(advised)
    assert info.dtype.value == "complex128"
