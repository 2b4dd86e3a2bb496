"""Paddle's own hazards. This runs on Paddle 3.3 and 3.0."""

import contextlib

import numpy as np
import paddle
import pytest

import tensorhaul
from tensorhaul import DType, UnsupportedError
from tensorhaul._frameworks.base import Device
from tensorhaul._frameworks.paddle import adapter as adapter

import support
from support import assert_same, floats, run_python, sample


def test_saves_views_without_changing_them():
    array = floats(4, 6)
    tensor = paddle.to_tensor(array)
    views = {"t": tensor.T, "back": tensor[::-1, ::-2], "offset": tensor.flatten()[4:6]}
    expected = {"t": array.T, "back": array[::-1, ::-2], "offset": array.ravel()[4:6]}
    for dtype in (None, "float16"):
        assert tensorhaul.dumps(views, dtype=dtype) == tensorhaul.dumps(expected, dtype=dtype)
    assert not views["t"].is_contiguous()


def test_a_layer_round_trips(path):
    source, target = paddle.nn.Linear(4, 3), paddle.nn.Linear(4, 3)
    tensorhaul.save(source.state_dict(), path)
    target.set_state_dict(tensorhaul.load(path, "paddle", paddle.CPUPlace()))
    x = paddle.ones([2, 4])
    assert np.array_equal(source(x).numpy(), target(x).numpy())


def test_the_public_route_gives_the_same(monkeypatch, path):
    arrays = {f"{d}{s}": sample(d, s) for d in adapter.NATIVE for s in [(2, 3), (), (0, 2)]}
    tensorhaul.save(arrays, path)
    shared = tensorhaul.load(path, "paddle")

    def missing(array):
        raise TypeError("zero_copy")

    monkeypatch.setattr(adapter, "_share", missing)
    adapter._constructor.cache_clear()
    try:
        copied = tensorhaul.load(path, "paddle")
    finally:
        adapter._constructor.cache_clear()
    assert_same(copied, shared)
    assert not support.is_mapped(copied["F32(2, 3)"], path)


def test_blocks_of_device_tensors_are_fetched_in_order():
    for dtype in ("F32", "BF16", "F8_E4M3"):
        array = sample(dtype, (5, 4))
        tensor = tensorhaul.load(tensorhaul.dumps({"a": array}), "paddle")["a"]
        assert adapter.Adapter().fetch(tensor, (slice(1, 3),)).tobytes() == array[1:3].tobytes()


def test_nothing_aborts(path):
    tensorhaul.save({"empty": np.empty(0, "u1"), "a": floats(600, 600), "z": floats(0, 2)}, path)
    code = """
        import gc, paddle
        for io in ("map", "read"):
            with tensorhaul.open(sys.argv[1], "paddle", io=io) as c:
                kept = [c["a"], c["a"], c.slice("a")[:300], c.slice("a")[:400], dict(c)]
            kept[0].add_(kept[1])
            del kept
            gc.collect()
        paddle.enable_static()
        tensors = tensorhaul.load(sys.argv[1], "paddle")
        print(tensorhaul.dumps(tensors) == open(sys.argv[1], "rb").read(), paddle.in_dynamic_mode())
    """
    assert run_python(code, path) == "True False"


def test_refusals():
    with pytest.raises(UnsupportedError, match="9 dimensions"):
        tensorhaul.load(tensorhaul.dumps({"a": floats(*[1] * 10)}), "paddle")
    with paddle.LazyGuard():
        lazy = paddle.nn.Linear(2, 2)
    with pytest.raises(UnsupportedError, match="no values"):
        tensorhaul.dumps(lazy.state_dict())
    with pytest.raises(UnsupportedError, match="npu"):
        tensorhaul.load(tensorhaul.dumps({}), "paddle", "npu:0")
    for name in ("pp", "paddlepaddle"):
        with pytest.raises(ValueError, match="paddle"):
            tensorhaul.load(b"", name)


@pytest.mark.parametrize("lazy", [False, True])
def test_load_into_a_layer(lazy):
    def make():
        layer = paddle.nn.Sequential(paddle.nn.Linear(3, 3), paddle.nn.Linear(3, 3))
        layer[1].weight = layer[0].weight
        return layer

    source = make()
    with paddle.LazyGuard() if lazy else contextlib.nullcontext():
        target = make()
    state = {name: tensor for name, tensor in source.state_dict().items() if name != "1.weight"}
    assert not tensorhaul.load_into(target, tensorhaul.dumps(state, dtype="f64")).missing
    x = paddle.ones([2, 3])
    assert np.array_equal(target(x).numpy(), source(x).numpy())
    target(x).sum().backward()
    assert target[0].weight.grad is not None


def test_the_calls_that_serve_devices_work_on_the_cpu():
    ours, cpu = adapter.Adapter(), Device("cpu", None, paddle.CPUPlace())
    for dtype in set(adapter.NATIVE) - {"U16"}:
        tensor = ours.empty(dtype, (2, 3), cpu)
        assert ours.describe(tensor) == (dtype, (2, 3)) and ours.gpu_memory(tensor) is None
    array = floats(2, 3)
    moved = ours.move(array.ravel().view("u1"), 0, DType.F32, (2, 3), cpu)
    ours.assign(target := paddle.zeros([2, 3]), moved)
    assert_same({"a": target}, {"a": array})


def test_u16_is_cast_as_bfloat16():
    data = tensorhaul.dumps({"w": np.array([0x3F80, 0x4000], "u2")})
    expected = {"w": np.array([1, 2], "f4")}
    assert_same(tensorhaul.load(data, "paddle", dtype="float32"), expected)
    assert_same(dict(tensorhaul.stream(data, "paddle", dtype={"w": "f32"})), expected)
    with tensorhaul.open(data, "paddle", dtype="float32") as checkpoint:
        assert_same({"w": checkpoint.slice("w")[:]}, expected)
        assert tensorhaul.dumps(checkpoint) == tensorhaul.dumps(expected)
    with tensorhaul.open(data, "paddle") as checkpoint:
        assert tensorhaul.dumps(checkpoint) == data
        assert tensorhaul.dumps(checkpoint, dtype="f32") == tensorhaul.dumps(expected)
    assert tensorhaul.load(data, dtype="float32")["w"].dtype == "u2"


def test_a_save_keeps_memory_that_its_tensor_lets_go(path):
    tensors = {name: paddle.ones([3000, 3000]) for name in "ab"}

    def clear(done, total):
        for tensor in tensors.values():
            tensor._clear_data()
        paddle.zeros([3000, 3000])

    tensorhaul.save(tensors, path, progress=clear)
    assert all((array == 1).all() for array in tensorhaul.load(path).values())
