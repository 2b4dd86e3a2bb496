"""Paddle's own hazards. This runs on Paddle 3.3 and 3.0."""

import numpy as np
import paddle
import pytest

import tensorhaul
from tensorhaul import UnsupportedError
from tensorhaul._frameworks import paddle as adapter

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
