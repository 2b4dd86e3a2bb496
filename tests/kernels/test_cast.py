"""The kernels, the NumPy fallback, torch and exact arithmetic agree on every cast."""

import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorhaul
from tensorhaul import CastOverflowWarning, DType
from tensorhaul._common.values.dtypes import NUMPY
from tensorhaul._frameworks.torch.dtypes import NATIVE
from tensorhaul._kernels import cast

from support import WHOLE, assert_same, emulated, floats, handmade, sample

PAIRS = list(itertools.permutations(cast.KINDS, 2))


def inputs(dtype):
    """Every 16-bit value; for wider ones, those, the ties between them, and neighbours."""
    every = np.arange(1 << 16, dtype=np.uint16)
    if dtype.bits == 16:
        return every.view(NUMPY[dtype])
    kind, integer = NUMPY[dtype], np.dtype(f"u{dtype.bits // 8}")
    rng = np.random.default_rng(0)
    singles = rng.integers(0, 1 << 32, 20_000, np.uint32)
    parts = [np.array([65520, 3.3961775e38, 3.4028235677973366e38])]
    with np.errstate(all="ignore"):
        for low, narrow in ((every, "float16"), (every, "bfloat16"), (singles, "float32")):
            a, b = low.view(narrow).astype("f8"), (low + 1).view(narrow).astype("f8")
            parts += [a, (a + b) / 2]
        bits = np.concatenate(parts).astype(kind).view(integer)
    noise = rng.integers(0, 1 << dtype.bits, 100_003, integer)
    return np.concatenate([bits, bits + 1, bits - 1, noise]).view(kind)


def run(route, values, source, dtype):
    # One byte off, since nothing promises that a file's data is aligned.
    data = np.empty(values.nbytes + 1, np.uint8)[1:]
    data[:] = values.view(np.uint8)
    out = np.empty(len(values), NUMPY[dtype])
    if route == "numpy":
        overflowed = cast.cast_with_numpy(data, source, out.view(np.uint8), dtype)
    else:
        kinds = cast.KINDS[source], cast.KINDS[dtype]
        overflowed = (emulated if route == "emulated" else cast.kernels).cast(
            data, kinds[0], out.view("u1"), kinds[1], route == "portable"
        )
    return out, overflowed


def test_the_default_install_has_the_kernels():
    assert cast.kernels.name in ("avx2", "portable")


@pytest.mark.parametrize("route", emulated.ROUTES)
@pytest.mark.parametrize(("source", "dtype"), PAIRS)
def test_all_routes_give_the_same_bits(source, dtype, route):
    values = inputs(source)
    expected, overflowed = run("numpy", values, source, dtype)
    got, flag = run(route, values, source, dtype)
    assert np.array_equal(got.view(np.uint8), expected.view(np.uint8))
    assert flag == overflowed


@pytest.mark.parametrize(("source", "dtype"), PAIRS)
def test_torch_gives_the_same_bits(source, dtype):
    values = inputs(source)
    with np.errstate(all="ignore"):
        if source == "F64" and dtype.bits == 16:  # torch rounds these twice
            values = values.astype(np.float32).astype(np.float64)
        nan = np.isnan(values)
        got, _ = run("best", values, source, dtype)
        assert np.isnan(got[nan]).all()
    theirs = torch.from_numpy(values[~nan].view(np.uint8)).view(NATIVE[source]).to(NATIVE[dtype])
    assert np.array_equal(got[~nan].view(np.uint8), theirs.view(torch.uint8).numpy())


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16])
def test_float64_is_rounded_once(dtype):
    values = inputs(DType.F64)[::211]
    with np.errstate(all="ignore"):
        values = values[(values > 0) & (values < float(ml_dtypes.finfo(NUMPY[dtype]).max))]
    got, _ = run("best", values, DType.F64, dtype)
    for value, bits in zip(values.tolist(), got.view(np.uint16).tolist(), strict=True):
        codes = np.array([bits, max(bits - 1, 0), bits + 1], np.uint16)
        error, *others = (
            abs(Fraction(x) - Fraction(value)) if np.isfinite(x) else np.inf
            for x in codes.view(NUMPY[dtype]).astype("f8").tolist()
        )
        assert error < min(others) or (error == min(others) and bits % 2 == 0)


@pytest.mark.parametrize("route", ["best", "portable", "numpy"])
@pytest.mark.parametrize(("source", "dtype"), PAIRS)
def test_overflow_is_flagged_exactly(route, source, dtype):
    values = inputs(source)
    got, _ = run("numpy", values, source, dtype)
    with np.errstate(all="ignore"):
        over = np.isinf(got) & np.isfinite(values)
        culprits = values[over][np.argsort(np.abs(values[over].astype("f8")))]
    assert not run(route, values[~over], source, dtype)[1]
    for culprit in [*culprits[:2], *culprits[-2:]]:
        for position in (0, 20, 40):
            few = np.zeros(41, values.dtype)
            few[position] = culprit
            assert run(route, few, source, dtype)[1]


def test_kernels_keep_subnormals_when_torch_flushes_them():
    values = np.full(64, 1e-40)
    expected = values.astype(np.float32).tobytes()
    torch.set_flush_denormal(True)
    try:
        got, _ = run("best", values, DType.F64, DType.F32)
    finally:
        torch.set_flush_denormal(False)
    assert got.tobytes() == expected


@pytest.mark.parametrize("sizes", [(8, 1, 2, 2), (7, 1, 2, 2), (8, 1, 8, 1), (8, 9, 4, 2)])
def test_kernels_check_sizes(sizes):
    with pytest.raises(ValueError, match="sizes"):
        cast.kernels.cast(bytes(sizes[0]), sizes[1], bytearray(sizes[2]), sizes[3])


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_large_casts_on_load_and_save(path, io, system, dtype):
    tensors = {"odd": floats(3), "big": floats(3001, 1001), "small": floats(7, 5)}
    expected = {name: array.astype(dtype) for name, array in tensors.items()}
    path.write_bytes(handmade(tensors, start=3))
    assert_same(tensorhaul.load(path, dtype=dtype, io=io), expected)
    tensorhaul.save(tensors, path, dtype=dtype, durable=False)
    assert_same(tensorhaul.load(path, io=io), expected)


def test_only_wide_floats_are_cast():
    kept = {dtype.value: sample(dtype, (4,)) for dtype in WHOLE if dtype not in cast.KINDS}
    assert_same(tensorhaul.load(tensorhaul.dumps(kept, dtype="fp16"), dtype="bf16"), kept)


def test_rules_take_exact_names_then_the_first_glob():
    data = tensorhaul.dumps({name: floats(2) for name in ("a.w", "a.norm", "b.w", "c")})
    rules = {"a.*": "F16", "*.w": torch.bfloat16, "a.norm": np.float64, "c": None}
    got = [array.dtype.name for array in tensorhaul.load(data, dtype=rules).values()]
    assert got == ["float16", "float64", "bfloat16", "float32"]


def test_one_warning_names_the_tensors_that_overflow():
    tensors = {"a": np.array([1e6]), "inf": np.array([np.inf]), "b": np.float32([-7e4])}
    for call in (
        lambda: tensorhaul.dumps(tensors, dtype="float16"),
        lambda: tensorhaul.load(tensorhaul.dumps(tensors), dtype="float16"),
    ):
        with pytest.warns(CastOverflowWarning, match="of 'a', 'b' into") as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("dtype", "error"),
    [("int8", ValueError), ("F8_E4M3", ValueError), ("x", ValueError), (16, TypeError)],
)
def test_bad_dtypes(dtype, error, path):
    with pytest.raises(error):
        tensorhaul.save({"a": floats(1)}, path, dtype=dtype)
    assert not path.exists()
