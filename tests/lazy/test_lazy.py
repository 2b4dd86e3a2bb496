"""Lazy tensors, against NumPy."""

import io
import math
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorhaul
from tensorhaul import DType, Rank, concatenate, stack
from tensorhaul._common.values.dtypes import NUMPY
from tensorhaul._compute import evaluation, reshape

from support import FIND_SUPPORT, assert_same, bytes_read, floats, run_python, sample, summary


def lazy(**arrays):
    return tensorhaul.open(tensorhaul.dumps(arrays)).lazy()


def slices(size):
    bound = st.none() | st.integers(-size - 1, size + 1)
    return st.builds(slice, bound, bound, st.sampled_from([None, None, 1, 2, 3, -1, -2]))


def moved(draw, ours, theirs):
    shape, rank = theirs.shape, theirs.ndim
    kind = draw(st.sampled_from(["index", "transpose", "reshape", "concatenate", "stack"]))
    if kind == "index":
        parts = [draw(slices(n) | st.integers(-n, n - 1) if n else slices(n)) for n in shape]
        parts = parts[: draw(st.integers(0, rank))]
        parts.insert(draw(st.integers(0, len(parts))), draw(st.sampled_from([None, ...])))
        try:
            expected = np.asarray(theirs[tuple(parts)])
        except IndexError:
            with pytest.raises(IndexError):
                ours[tuple(parts)]
            return ours, theirs
        return ours[tuple(parts)], expected
    if kind == "transpose":
        axes = draw(st.permutations(range(rank)))
        return ours.transpose(*axes), theirs.transpose(axes)
    if kind == "reshape":
        sizes, rest = [], theirs.size
        while rest and len(sizes) < 3 and draw(st.booleans()):
            sizes.append(draw(st.sampled_from([n for n in range(1, rest + 1) if rest % n == 0])))
            rest //= sizes[-1]
        return ours.reshape(*sizes, -1 if rest else 0), theirs.reshape(*sizes, rest)
    if theirs.size > 600 or rank > 5 or not rank:
        return ours, theirs
    axis = draw(st.integers(-rank, rank - 1))
    joins = (stack, np.stack) if kind == "stack" else (concatenate, np.concatenate)
    return joins[0]([ours, ours[::-1]], axis), joins[1]([theirs, theirs[::-1]], axis)


def computed(draw, ours, theirs):
    kind = draw(st.sampled_from(["number", "self", "row", "product"]))
    if kind == "number" or not theirs.ndim:
        return 2 - ours * 3 / 4, np.asarray(2 - theirs * 3 / 4)
    if kind == "self":
        return ours - ours[::-1] * 2, theirs - theirs[::-1] * 2
    width = theirs.shape[-1]
    other = (np.arange(width * 3, dtype="f4") % 3 - 1).reshape(width, 3)
    if kind == "row":
        return other[:, 0] + ours, other[:, 0] + theirs
    return ours @ lazy(other=other)["other"], np.asarray(theirs @ other)


def check(draw, ours, theirs):
    """Tiles of a few values take the paths that large tensors do."""
    assert ours.shape == theirs.shape
    with pytest.MonkeyPatch.context() as patch:
        tile = draw(st.sampled_from([24, 100, 1 << 20]))
        for module in (evaluation, reshape):
            patch.setattr(module, "TILE", tile)
        patch.setattr(reshape, "_WASTE", tile // 24)
        patch.setattr(evaluation, "_BAND", 8 * tile)
        results = [ours.read()]
        if theirs.size * ours.dtype.bits % 8 == 0:
            results.append(tensorhaul.load(tensorhaul.dumps({"x": ours}))["x"])
    return results


SHAPES = st.lists(st.integers(1, 8), min_size=1, max_size=3)


@given(st.data(), st.sampled_from(list(DType)), SHAPES)
def test_moves_keep_every_bit(data, dtype, shape):
    theirs = sample(dtype, (*shape, 4))
    ours = lazy(x=theirs)["x"]
    for _ in range(data.draw(st.integers(1, 5))):
        ours, theirs = moved(data.draw, ours, theirs)
    for result in check(data.draw, ours, theirs):
        assert summary(result) == summary(theirs)


@given(st.data(), SHAPES)
def test_arithmetic_is_numpys(data, shape):
    theirs = (np.arange(math.prod(shape), dtype="f4") % 7).reshape(shape)  # so sums are exact
    ours = lazy(x=theirs)["x"]
    for _ in range(data.draw(st.integers(1, 5))):
        ours, theirs = data.draw(st.sampled_from([moved, computed]))(data.draw, ours, theirs)
    for result in check(data.draw, ours, theirs):
        np.testing.assert_allclose(result, theirs, 1e-6, strict=True)


def reduced(draw, ours, theirs):
    """Products that tiles would repeat."""
    rows, columns = theirs.shape[-2:]
    kind = draw(st.sampled_from(["centre", "gram", "scale", "permute", "append"]))
    if kind == "centre":
        mean = np.full((1, rows), 1 / rows)
        return ours - mean @ ours, theirs - mean @ theirs
    if kind == "gram":
        axes = (*range(theirs.ndim - 2), -1, -2)
        return ours.transpose(axes) @ ours / 64, theirs.transpose(axes) @ theirs / 64
    if kind == "scale":
        for ones in [np.ones((1, rows))] * draw(st.integers(1, 9)):
            ours = ours / (ones @ (ours * ours) + 1) * 3
            theirs = theirs / (ones @ (theirs * theirs) + 1) * 3
        return ours, theirs
    order = draw(st.permutations(range(columns)))
    if kind == "permute":
        return stack([ours[..., n] for n in order], -1), theirs[..., order]
    grown = ours[..., :0]
    for column in order:
        grown = concatenate([grown, ours[..., column, None]], -1)
    return grown, theirs[..., order]


@pytest.mark.heavy
@settings(max_examples=40)
@given(st.data(), st.lists(st.integers(1, 17), min_size=2, max_size=2), st.sampled_from([(), (2,)]))
def test_products_that_are_made_ahead_are_numpys(data, matrix, stacks):
    theirs = floats(*stacks, *matrix).astype("f8")
    ours = lazy(x=theirs)["x"]
    for _ in range(data.draw(st.integers(1, 3))):
        ours, theirs = reduced(data.draw, ours, theirs)
    for _ in range(data.draw(st.integers(0, 2))):
        ours, theirs = moved(data.draw, ours, theirs)
    for result in check(data.draw, ours, theirs):
        np.testing.assert_allclose(result, theirs, atol=1e-9, strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_arithmetic_is_rounded_once(dtype):
    a, b = floats(40, 30).astype(dtype), floats(40, 30, seed=1)
    w, wide = lazy(a=a, b=b), "f8" if dtype == "float64" else "f4"
    ours, exact = ((w["a"] * 0.3).T + w["b"].T) / 7, (a.astype(wide) * 0.3 + b).T / 7
    assert summary(ours.read()) == summary(exact.astype(dtype))
    assert summary(ours.astype("float32").read()) == summary(exact.astype("f4"))
    cast = (w["b"] * 0.3).astype("bfloat16") * 3
    assert summary(cast.read()) == summary((b * 0.3).astype("bfloat16") * np.array(3, "bfloat16"))


@pytest.mark.parametrize("dtype", ["U8", "BF16", "F32", "C64"])
def test_large_transposes(dtype, system):
    array = sample(dtype, (2, 100, 131))
    ours = lazy(x=array)["x"].transpose(0, 2, 1)
    assert summary(ours.read()) == summary(array.transpose(0, 2, 1))
    joined = concatenate([ours[0], ours[1, ::-1]], 1)
    assert summary(joined.read()) == summary(np.concatenate([array[0].T, array[1].T[::-1]], 1))


@pytest.mark.parametrize("shape", [(96, 16, 1536), (40, 300, 64), (33, 4, 70)])
def test_products_in_blocks(shape):
    w = lazy(a=(a := floats(*shape[:2])), b=(b := floats(*shape[1:], seed=1)))
    np.testing.assert_allclose((w["a"] @ w["b"]).read(), a @ b, atol=1e-4)


def test_overflow_warns():
    large = lazy(x=np.array([60000], "f2"))["x"] * 2
    with pytest.warns(tensorhaul.CastOverflowWarning):
        large.read()
    with pytest.warns(tensorhaul.CastOverflowWarning):
        tensorhaul.dumps({"x": large})


def test_a_long_sum():
    assert sum([lazy(x=np.ones(3, "f4"))["x"]] * 3000).read().tolist() == [3000] * 3


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda w: w["a"] + w["a"].T, ValueError, r"\(2, 3\) and \(3, 2\)"),
        (lambda w: w["a"] @ w["a"], ValueError, "matmul"),
        (lambda w: w["a"].reshape(4, -1), ValueError, "cannot take the shape"),
        (lambda w: w["a"].transpose(0, 0), ValueError, "once"),
        (lambda w: w["a"][2], IndexError, "2"),
        (lambda w: w["a"][[0, 1]], IndexError, "concatenate"),
        (lambda w: w["i"] * 2, TypeError, "astype"),
        (lambda w: concatenate([w["a"], w["i"]]), TypeError, "F32 and I64"),
        (lambda w: concatenate([w["a"], w["a"].T]), ValueError, "axis 0"),
        (lambda w: stack([w["a"], w["a"].T]), ValueError, "stacked"),
        (lambda w: stack([]), ValueError, "no tensors"),
        (lambda w: tensorhaul.load({"x": 3}), TypeError, "'x'"),
    ],
)
def test_mistakes_show_when_an_expression_is_built(build, error, words):
    with pytest.raises(error, match=words):
        build(lazy(a=floats(2, 3), i=np.zeros((2, 3), "i8")))


def test_a_closed_checkpoint_says_so(path):
    tensorhaul.save({"x": floats(3)}, path)
    with tensorhaul.open(path) as checkpoint:
        doubled = checkpoint.lazy()["x"] * 2
    with pytest.raises(ValueError, match="closed"):
        doubled.read()
    with pytest.raises(ValueError, match="closed"):
        tensorhaul.save({"x": doubled}, path)
    assert_same(tensorhaul.load(path), {"x": floats(3)})


def test_a_mapping_is_a_source(framework):
    a, b = floats(4, 6), floats(2, 6, seed=1)
    w = lazy(a=a, b=b)
    source = {"fused": concatenate(w.values()).T, "plain": w["a"], "real": b}
    expected = {"fused": np.concatenate([a, b]).T, "plain": a, "real": b}
    assert_same(tensorhaul.load(source, framework), expected)
    assert_same(dict(tensorhaul.stream(source, framework)), expected)
    assert summary(source["fused"].read(framework)) == summary(expected["fused"])
    halves = tensorhaul.load(source, framework, dtype="f16", split={"*": 1}, group=Rank(1, 2))
    assert_same(halves, {name: x[:, 3:].astype("f2") for name, x in expected.items()})
    assert tensorhaul.diff(source, expected) and not tensorhaul.diff(source, source | {"real": a})
    with tensorhaul.open(source, framework) as checkpoint:
        assert summary(checkpoint.slice("fused")[1:3]) == summary(expected["fused"][1:3])
    if framework in ("numpy", "torch", "paddle"):
        target = tensorhaul.load({name: x * 0 for name, x in expected.items()}, framework)
        tensorhaul.load_into(target, source)
        assert_same(target, expected)


def test_a_checkpoint_is_a_source_and_stays_open(path):
    tensorhaul.save(arrays := {"x": floats(3)}, path)
    with tensorhaul.open(path) as checkpoint:
        assert_same(tensorhaul.load(checkpoint), arrays)
        assert tensorhaul.diff(checkpoint, path) and tensorhaul.verify(checkpoint)
        assert_same(checkpoint, arrays)
    with tensorhaul.open(path, dtype="float16") as checkpoint:
        assert_same(tensorhaul.load(checkpoint), {"x": floats(3).astype("f2")})


def test_a_tensor_is_filled_from_itself():
    own, other = floats(1500, 1500), floats(1500, 1500, seed=1)
    expected = other + own.T
    tensorhaul.load_into({"x": own}, {"x": lazy(x=other)["x"] + own.T})
    assert np.array_equal(own, expected)


def test_a_load_shares_no_memory_with_a_real_tensor():
    array = floats(3)
    tensorhaul.load({"x": array})["x"][:] = 0
    assert array.all()


@pytest.mark.parametrize(
    "options", [{}, {"max_shard_size": 40, "checksums": True}, {"background": True}]
)
def test_a_save_over_its_own_source(tmp_path, options):
    tensorhaul.save({"a": floats(2, 5), "b": floats(7)}, tmp_path, max_shard_size=40)
    with tensorhaul.open(tmp_path) as checkpoint:
        w = {name: tensor.T for name, tensor in checkpoint.lazy().items()}
        future = tensorhaul.save(w | {"tie": w["a"]}, tmp_path, dedupe=True, **options)
    assert future is None or future.result() is None
    loaded = tensorhaul.load(tmp_path)
    assert_same(loaded, {"a": floats(2, 5).T, "b": floats(7), "tie": floats(2, 5).T})
    assert loaded["a"] is loaded["tie"]


def test_a_file_object_is_read_by_one_thread():
    array = floats(2048, 1024)
    with tensorhaul.open(io.BytesIO(tensorhaul.dumps({"x": array}))) as checkpoint:
        assert np.array_equal(checkpoint.lazy()["x"].T.read(), array.T)


def test_only_the_needed_bytes_are_read(path):
    arrays = {name: floats(1024, 1024, seed=ord(name)) for name in "qkv"}
    tensorhaul.save(arrays, path)
    whole = np.concatenate(list(arrays.values()))
    with tensorhaul.open(path, io="read") as checkpoint:
        fused = concatenate(checkpoint.lazy().values())
        part = {"split": {"*": 1}, "group": Rank(3, 4)}
        for read, expected in (
            (fused[1000:1100].read, whole[1000:1100]),
            ((fused.T * 2)[:, 2000:2100].read, whole.T[:, 2000:2100] * 2),
            (fused.reshape(12, 256, 1024)[5].read, whole[1280:1536]),
            (lambda: tensorhaul.load({"x": fused.T}, **part)["x"], whole.T[:, 2304:]),
            (fused.T.read, whole.T),
        ):
            read()  # imports are reads too
            before = bytes_read()
            assert np.array_equal(read(), expected)
            assert bytes_read() - before < 1.1 * expected.nbytes + 4096


def test_memory_and_reads_are_bounded(path, tmp_path):
    array = np.arange(8192 * 8192, dtype="u4").view("f4").reshape(8192, 8192)
    tensorhaul.save({"x": array}, path)
    code = """
        from support import bytes_read
        x = tensorhaul.open(sys.argv[1]).lazy()["x"]
        tensorhaul.save({"x": x[:9].T * 2}, sys.argv[2])
        before = bytes_read()
        print(growth(lambda: tensorhaul.save({"x": x.T}, sys.argv[2])), bytes_read() - before)
    """
    out = tmp_path / "out.safetensors"
    grown, read = map(int, run_python(code, path, out, env=os.environ | FIND_SUPPORT).split())
    assert grown < 128 and read < 3 * array.nbytes
    assert np.array_equal(tensorhaul.load(out)["x"][::97].view("u4"), array.T[::97].view("u4"))


@pytest.mark.parametrize("wanted", [DType.F8_E4M3, DType.I32, DType.BOOL, DType.BF16, DType.C64])
def test_astype_is_numpys(wanted):
    array = floats(50) * 9
    ours = lazy(x=array)["x"].astype(wanted)
    assert summary(ours.read()) == summary(array.astype(NUMPY[wanted]))
