"""What a release promised: its signatures, and the files that it wrote. Add; never change."""

import dataclasses
import inspect
from pathlib import Path

import numpy as np
import pytest
import typer.main

import tensorhaul
from tensorhaul._cli import app

from support import assert_same

DATA = Path(__file__).parent / "data"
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


def _parameters(owner, function):
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        if p.name != "self" and not p.name.startswith("_"):
            place = "keyword" if p.kind is p.KEYWORD_ONLY else f"at {position}"
            yield f"{owner} {p.name} {place}" + (
                "" if p.default is p.empty else f" = {p.default!r}"
            )


def surface():
    for name in tensorhaul.__all__:
        yield name
        value = getattr(tensorhaul, name)
        if inspect.isfunction(value):
            yield from _parameters(name, value)
            continue
        members = (
            {*vars(value), *(f.name for f in dataclasses.fields(value))}
            if dataclasses.is_dataclass(value)
            else vars(value)
        )
        for member in sorted(members):
            if not member.startswith("_"):
                yield f"{name}.{member}"
            if inspect.isfunction(function := vars(value).get(member)) and (
                member[0] != "_" or member == "__init__"
            ):
                yield from _parameters(f"{name}.{member}", function)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (
            f"$ {name} {option}" for parameter in command.params for option in parameter.opts
        )


def test_the_public_surface_is_the_recorded_one():
    assert set(surface()) == set((DATA / "surface.txt").read_text().splitlines())
