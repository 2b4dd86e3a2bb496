"""One contract for every framework."""

import contextlib
import gc
import importlib
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensorhaul
from tensorhaul import DType, UnsupportedError
from tensorhaul._common.values.dtypes import NUMPY

import support
from support import assert_same, floats, handmade, sample, summary

IMMUTABLE = ("jax", "tensorflow", "mlx")


def lacks(framework):
    """The dtypes that a framework has no way to hold."""
    rare = {"F8_E5M2FNUZ", "F8_E4M3FNUZ", "F8_E8M0"}
    if framework == "paddle":
        import paddle

        return rare | {"F4"} | (set() if hasattr(paddle, "uint32") else {"U32", "U64"})
    if framework == "mlx":
        return rare | {"F8_E4M3", "F8_E5M2", "F4"}
    if framework in ("numpy", "raw"):
        return set()
    # The oldest releases lack the newest dtypes.
    homes = {"jax": "jax.numpy", "tensorflow": "tensorflow.dtypes.experimental"}
    names = dir(importlib.import_module(homes.get(framework, framework)))
    known = {name.removesuffix("_x2") for name in names}
    return {code for code in (*rare, "F4") if NUMPY[DType(code)].name not in known}


@pytest.fixture(autouse=True)
def wide_jax(framework):
    """Narrowing has tests of its own."""
    with support.wide_jax() if framework == "jax" else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("dtype", support.WHOLE)
@pytest.mark.parametrize("start", [0, 3])
def test_every_dtype_and_shape_both_ways(framework, dtype, start, path):
    shapes = [(3, 5), (), (0,), (2, 0, 3), (1, 2, 1, 2, 2), (70,)]
    arrays = {str(shape): sample(dtype, shape) for shape in shapes}
    path.write_bytes(handmade(arrays, start))
    if dtype in lacks(framework):
        with pytest.raises(UnsupportedError, match=f"{path.name}.*\\(3, 5\\).*{dtype}.*numpy"):
            tensorhaul.load(path, framework)
        return
    if (framework, dtype) == ("paddle", "U16"):
        arrays = {name: array.view("bfloat16") for name, array in arrays.items()}
    with tensorhaul.open(path, framework) as checkpoint:
        for loaded in (tensorhaul.load(path, framework), dict(checkpoint)):
            assert {support.package(tensor) for tensor in loaded.values()} == {framework}
            assert_same(loaded, arrays)
            assert tensorhaul.dumps(loaded) == tensorhaul.dumps(arrays)


@pytest.mark.heavy
@pytest.mark.parametrize("start", [0, 3, 8])
def test_tensors_are_aligned_and_independent(framework, io, start, path):
    arrays = {"odd": sample("U8", (3,)), "big": floats(700, 1000), "half": sample("F16", (9,))}
    arrays |= {"small": floats(5), "other": floats(300, 1000, seed=1)}
    path.write_bytes(before := handmade(arrays, start))
    descriptors = support.open_files()
    with tensorhaul.open(path, framework, io=io) as checkpoint:
        first, second = dict(checkpoint), dict(checkpoint)
        bulk = tensorhaul.load(path, framework, io=io)
        if framework not in IMMUTABLE:
            for tensor in (*first.values(), *bulk.values()):
                support.scribble(tensor)
                assert not any(support.content(tensor))
        third, rows = dict(checkpoint), checkpoint.slice("big")[100:]
    assert support.open_files() <= descriptors
    assert path.read_bytes() == before
    path.unlink()
    gc.collect()
    assert_same(second, arrays)
    assert_same(third, arrays)
    assert summary(rows) == summary(arrays["big"][100:])
    if framework not in ("raw", "mlx"):
        for name, tensor in (*second.items(), *bulk.items()):
            assert support.address(tensor) % arrays[name].itemsize == 0


def test_aligned_data_is_not_copied(framework, path):
    tensorhaul.save({"a": floats(512, 512), "b": floats(16)}, path)
    shares = framework != "mlx"
    with tensorhaul.open(path, framework) as checkpoint:
        tensors = [checkpoint["a"], checkpoint.slice("a")[256:]]
    for tensor in (*tensors, *tensorhaul.load(path, framework).values()):
        assert support.is_mapped(tensor, path) == shares


@pytest.mark.parametrize("io", ["read", "direct"])
def test_owned_tensors_survive_anything(framework, io, path):
    tensorhaul.save(arrays := {"a": floats(1024, 1024), "b": floats(3)}, path)
    loaded = tensorhaul.load(path, framework, io=io)
    with open(path, "r+b") as file:
        file.write(bytes(1 << 20))
    os.truncate(path, 0)
    assert_same(loaded, arrays)


def test_mapped_tensors_can_be_saved_over_their_file(framework, path):
    tensorhaul.save(arrays := {"a": floats(512, 512)}, path)
    loaded = tensorhaul.load(path, framework, io="map")
    tensorhaul.save({"new": floats(999), **loaded}, path)
    assert_same(loaded, arrays)
    assert_same(tensorhaul.load(path, select="a"), arrays)


@pytest.mark.parametrize("dtype", ["F32", "BF16", "U8"])
@given(data=st.data())
def test_slices_follow_numpy(framework, dtype, data):
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    index = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    array = sample(dtype, shape)
    with tensorhaul.open(tensorhaul.dumps({"a": array}), framework) as checkpoint:
        got = checkpoint.slice("a")[index]
    whole = np.arange(array.size).reshape(shape)[index]
    assert summary(got) == summary(array.reshape(-1)[np.ravel(whole)].reshape(np.shape(whole)))


@pytest.mark.parametrize("index", [np.s_[1:3], np.s_[:, 1::2], np.s_[2, 3], np.s_[..., 4]])
@pytest.mark.parametrize("dtype", ["F32", "BF16", "I8"])
def test_saves_logical_values_of_views(framework, dtype, index):
    if framework == "raw":
        return
    array = sample(dtype, (4, 6))
    view = tensorhaul.load(tensorhaul.dumps({"a": array}), framework)["a"][index]
    assert tensorhaul.dumps({"a": view}) == tensorhaul.dumps({"a": array[index]})


def test_casts_with_the_frameworks_own_dtype(framework):
    arrays = {"a": floats(4, 4)}
    half = tensorhaul.load(tensorhaul.dumps(arrays), framework, dtype="bfloat16")
    assert_same(half, {"a": arrays["a"].astype("bfloat16")})
    assert_same(tensorhaul.load(tensorhaul.dumps(arrays), framework, dtype=half["a"].dtype), half)
    assert_same(
        tensorhaul.load(tensorhaul.dumps(half, dtype="F32")),
        {"a": arrays["a"].astype("bfloat16").astype("f4")},
    )


def test_devices(framework):
    data = tensorhaul.dumps(arrays := {"a": floats(2)})
    assert_same(tensorhaul.load(data, framework, "cpu"), arrays)
    assert_same(tensorhaul.load(data, framework, {"a": "cpu"}), arrays)
    for device in ("cuda:99", 99):
        with pytest.raises(UnsupportedError, match="99"):
            tensorhaul.load(data, framework, device)
    with pytest.raises(ValueError, match="device"):
        tensorhaul.load(data, framework, "cuda:one")
    with pytest.raises(TypeError, match="device"):
        tensorhaul.load(data, framework, 1.5)


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.bits < 8])
def test_packed_floats_load_or_are_refused(framework, dtype):
    data = tensorhaul.dumps({"a": sample(dtype, (3, 8))})
    if framework in ("numpy", "raw") or (dtype == "F4" and dtype not in lacks(framework)):
        assert tensorhaul.dumps(tensorhaul.load(data, framework)) == data
    else:
        with pytest.raises(UnsupportedError, match=dtype):
            tensorhaul.load(data, framework)
