"""The quick routes of `verify`, `diff` and `inspect --stats`, against plain NumPy."""

import os

import numpy as np
import pytest

import tensorhaul
from tensorhaul._checks import statistics
from tensorhaul._common.values.dtypes import NUMPY

from support import floats
from support.shell import run

FLOATS = ["F64", "F32", "F16", "BF16"]
SIZE = 1_700_001  # more than one piece of float32


@pytest.mark.parametrize("dtype", [*FLOATS, "F8_E5M2"])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, -np.nan])
def test_one_value_that_is_not_finite(dtype, value):
    values = np.array([-0.0, 57344, -57344, 1], "f4").astype(NUMPY[dtype])
    assert tensorhaul.verify(tensorhaul.dumps({"w": values}), finite=True)
    values[3] = value
    report = tensorhaul.verify(tensorhaul.dumps({"w": values}), finite=True)
    assert "has 1 values that are not finite" in report.problems[0]


@pytest.mark.parametrize(("atol", "rtol"), [(0, 0), (0.01, 0), (0.001, 0.02)])
@pytest.mark.parametrize("dtypes", [("F32", "F32"), ("BF16", "BF16"), ("F64", "F16")])
def test_differences(dtypes, atol, rtol):
    a = floats(SIZE).astype(NUMPY[dtypes[0]])
    b = (floats(SIZE) + floats(SIZE, seed=1) / 100).astype(NUMPY[dtypes[1]])
    differs = ~np.isclose(a.astype("f8"), b.astype("f8"), rtol, atol)
    largest = np.abs(a.astype("f8") - b.astype("f8"))[differs].max()
    sides = (tensorhaul.dumps({"w": values, "same": a}) for values in (a, b))
    changed = tensorhaul.diff(*sides, atol=atol, rtol=rtol, ignore_dtype=True).changed
    assert changed == {"w": f"{differs.sum()} of {SIZE} values differ, by up to {largest:.3g}"}


@pytest.mark.parametrize("kept", [0, 1 << 30])
@pytest.mark.parametrize("dtype", ["F32", "BF16"])
def test_statistics(path, monkeypatch, dtype, kept):
    monkeypatch.setattr(statistics, "_KEPT", kept)
    values = floats(SIZE).astype(NUMPY[dtype])
    values[[5, -5, 70, 900_000]] = np.nan, np.inf, -np.inf, np.inf
    tensorhaul.save({"w": values, "flat": np.ones(3), "none": np.ones(0)}, path)
    found, flat, none = run("inspect", "--stats", "--json", path)["tensors"]
    finite = values.astype("f8")[np.isfinite(values.astype("f8"))]
    assert (found["min"], found["max"]) == (finite.min(), finite.max())
    assert (found["nan"], found["inf"], found["mean"]) == (1, 3, pytest.approx(finite.mean()))
    assert [found["std"], found["norm"]] == pytest.approx([finite.std(), np.linalg.norm(finite)])
    assert found["histogram"] == np.histogram(finite, 8)[0].tolist()
    assert (flat["histogram"][0], none["mean"], sum(none["histogram"])) == (3, None, 0)


def test_a_histogram_of_the_narrowest_range(path):
    tensorhaul.save({"w": np.array([0.9600753565835246, 0.9600753565835247])}, path)
    (found,) = run("inspect", "--stats", "--json", path)["tensors"]
    assert min(found["histogram"]) == 0 and sum(found["histogram"]) == 2


@pytest.mark.heavy
def test_a_transposed_tensor_that_is_cut_off_meanwhile(tmp_path):
    import torch

    torch.save(
        {"w": torch.ones(8192, 4096).T},
        source := tmp_path / "m.pt",
        _use_new_zipfile_serialization=False,
    )
    with tensorhaul.open(source) as checkpoint:
        os.truncate(source, source.stat().st_size // 2)
        with pytest.raises(tensorhaul.FormatError, match="cut off"):
            tensorhaul.diff(checkpoint, checkpoint)
        assert tensorhaul.verify(checkpoint, finite=True).damaged == ["w"]


def test_the_deviation_beside_a_large_mean(path):
    tensorhaul.save({"w": (values := floats(SIZE).astype("f8") + 1e9)}, path)
    (found,) = run("inspect", "--stats", "--json", path)["tensors"]
    assert found["std"] == pytest.approx(values.std())
