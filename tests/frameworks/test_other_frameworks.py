"""The hazards of JAX, TensorFlow and MLX."""

import jax
import mlx.core as mx
import numpy as np
import pytest
import tensorflow as tf

import tensorhaul
from tensorhaul import UnsupportedError

from support import assert_same, floats, handmade, run_python, sample, wide_jax

WIDE = [np.array([2**40 + 5]), np.array([2**32], "u8"), np.array([0.1]), np.array([1e300])]


@pytest.mark.parametrize("array", WIDE)
def test_64_bit_values_are_kept_or_refused(array):
    data = tensorhaul.dumps({"wide": array})
    with pytest.raises(UnsupportedError, match=r"'wide'.*jax_enable_x64"):
        tensorhaul.load(data, "jax")
    with pytest.raises(UnsupportedError, match=r"'wide'.*jax_enable_x64"):
        tensorhaul.open(data, "jax", "cpu")["wide"]
    with wide_jax():
        for framework in ("flax", "tf", "mlx"):
            assert_same(tensorhaul.load(data, framework), {"wide": array})


def test_jax_narrows_what_fits_with_a_warning():
    data = tensorhaul.dumps({"a": np.array([-5, 2**31 - 1]), "b": np.array([0.5, np.nan])})
    with pytest.warns(UserWarning, match="x64"):
        loaded = tensorhaul.load(data, "jax")
    assert_same(loaded, {"a": np.int32([-5, 2**31 - 1]), "b": np.float32([0.5, np.nan])})


def test_jax_devices_and_sharded_arrays():
    code = """
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
        import jax
        a = np.arange(3000 * 1000, dtype="f4").reshape(3000, 1000)
        data = tensorhaul.dumps({"a": a})
        for device in ("cpu:1", jax.devices()[1]):
            assert tensorhaul.load(data, "jax", device)["a"].devices() == {jax.devices()[1]}
        mesh = jax.sharding.Mesh(jax.devices(), "x")
        for spec in (jax.sharding.PartitionSpec(None, "x"), jax.sharding.PartitionSpec()):
            sharded = jax.device_put(a, jax.NamedSharding(mesh, spec))
            print(tensorhaul.dumps({"a": sharded}) == data)
    """
    assert run_python(code).split() == ["True", "True"]


def test_what_has_no_values_is_refused():
    donated = jax.numpy.ones(2)
    donated.delete()
    for tensor in (donated, jax.random.key(0), tf.constant("text")):
        with pytest.raises(UnsupportedError, match="'a'"):
            tensorhaul.dumps({"a": tensor})


def test_tensorflow_computes_on_data_of_any_alignment(tmp_path):
    """In a process of its own, since TensorFlow aborts on data that is not aligned."""
    arrays = {"a": floats(8), "b": floats(300, 300), "c": floats(9)}
    paths = []
    for start in (0, 8, 32):
        paths.append(tmp_path / f"start-{start}.safetensors")
        paths[-1].write_bytes(handmade(arrays, start))
    code = """
        import tensorflow as tf
        from tensorhaul.safetensors import safe_open
        for path in sys.argv[1:]:
            print("computing on", path, file=sys.stderr, flush=True)
            theirs = safe_open(path, "tf")
            with tensorhaul.open(path, "tf", "/device:CPU:0") as c:
                tensors = [*c.values(), c.slice("b")[1:], *map(theirs.get_tensor, c)]
            tensors += tensorhaul.load(path, "tf").values()
            assert all(np.array_equal(t + t, 2 * t.numpy()) for t in tensors), path
        print("finished")
    """
    assert run_python(code, *paths) == "finished"


def test_variables_and_lazy_arrays_are_saved():
    a = floats(3, 4)
    got = {
        "v": tf.Variable(a),
        "lazy": (mx.array(a) * 2).T,
        "wide": mx.broadcast_to(mx.array(a[0]), (2, 4)),
    }
    expected = {"v": a, "lazy": (a * 2).T, "wide": np.broadcast_to(a[0], (2, 4))}
    assert tensorhaul.dumps(got) == tensorhaul.dumps(expected)


@pytest.mark.parametrize("dtype", ["F64", "F32", "BF16", "C64", "BOOL"])
def test_large_mlx_arrays_compute(dtype):
    array = sample(dtype, (1100, 1000))
    tensor = tensorhaul.load(tensorhaul.dumps({"a": array}), "mlx")["a"]
    assert_same({"a": tensor, "t": mx.contiguous(tensor.T)}, {"a": array, "t": array.T})
