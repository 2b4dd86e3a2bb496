"""JAX arrays on several devices, on explicit meshes and in host memory."""

import jax
import pytest

from support import PRELUDE, run_python

# The number of devices is fixed when JAX starts, so each test has its own process.
FOUR_DEVICES = """
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
import contextlib, itertools, warnings
import jax
from jax.sharding import NamedSharding, PartitionSpec as P, SingleDeviceSharding
from tensorhaul.safetensors import flax

warnings.simplefilter("error", UserWarning)
last = jax.devices()[-1]
kinds = [memory.kind for memory in last.addressable_memories()]
dtypes = [name for name in ("float32", "float4_e2m1fn") if hasattr(jax.numpy, name)]
meshes, contexts = [jax.sharding.Mesh(np.reshape(jax.devices()[::-1], (2, 2)), ("x", "y"))], []
if hasattr(jax, "set_mesh"):
    meshes.append(jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2))
    contexts.append(lambda: jax.set_mesh(meshes[-1]))
contexts.append(contextlib.nullcontext)

def shardings(*specs):
    for kind in kinds:
        yield SingleDeviceSharding(last, memory_kind=kind)
        for mesh, spec in itertools.product(meshes, specs):
            yield NamedSharding(mesh, spec, memory_kind=kind)

def values(shape, dtype):
    return np.random.default_rng(0).integers(-4, 5, shape, "i1").astype("f4").astype(dtype)
"""


def run_on_four_devices(code, *arguments):
    return run_python(code, *arguments, prelude=PRELUDE + FOUR_DEVICES)


def test_every_placement_is_saved(path):
    code = """
        large = {"float32": (2, 1100, 1000), "float4_e2m1fn": (2, 2100, 2002)}
        cuts = [P("x", None, "y"), P(None, ("y", "x"))]
        cases = [(large[dtype], dtype, cuts) for dtype in dtypes]
        cases += [((0, 4), dtype, [P(None, "x")]) for dtype in dtypes]
        cases += [((), "float32", [P()]), ((4, 2), "bool", [P(), P("x")])]
        cases += [((8,), "bfloat16", [P("y")])]
        for shape, dtype, specs in cases:
            array = values(shape, dtype)
            expected = tensorhaul.dumps({"w": array})
            for sharding, context in itertools.product(shardings(*specs), contexts):
                tensors = {"w": jax.device_put(array, sharding)}
                with context():
                    assert tensorhaul.dumps(tensors) == expected, (shape, dtype, sharding)
            with contexts[0]():
                for save in (tensorhaul.save, flax.save_file):
                    save(tensors, sys.argv[1])
                    assert tensorhaul.dumps(tensorhaul.load(sys.argv[1])) == expected
    """
    run_on_four_devices(code, path)


def test_every_placement_is_loaded():
    code = """
        for dtype, context in itertools.product(dtypes, contexts):
            array = values((8, 6), dtype)
            data = tensorhaul.dumps({"w": array})
            with context():
                for sharding in shardings(P(), P("x"), P("y", "x")):
                    whole = tensorhaul.load(data, "jax", sharding)["w"]
                    with tensorhaul.open(data, "jax", sharding) as checkpoint:
                        part = checkpoint.slice("w")[4:]
                    assert whole.sharding == part.sharding == sharding
                    memories = {s.data.sharding.memory_kind for s in whole.addressable_shards}
                    assert memories == {sharding.memory_kind}
                    assert np.array_equal(whole, array) and np.array_equal(part, array[4:])
                assert tensorhaul.load(data, "jax", last)["w"].devices() == {last}
                for plain in (tensorhaul.load(data, "jax")["w"], flax.load(data)["w"]):
                    assert np.array_equal(plain.astype("f4") * 2, array.astype("f4") * 2)
    """
    run_on_four_devices(code)


def test_a_save_takes_little_memory_and_compiles_once_for_each_device(path):
    code = """
        compiled = []
        def count(event, *_, **__):
            compiled.extend([event] * event.endswith("backend_compile_duration"))
        jax.monitoring.register_event_duration_secs_listener(count)
        kind = "pinned_host" if "pinned_host" in kinds else None
        for dtype in dtypes:
            sharding = NamedSharding(meshes[-1], P("x", "y"), memory_kind=kind)
            jax.block_until_ready(small := jax.device_put(np.zeros((2, 2), dtype), sharding))
            tensorhaul.save({"w": small}, sys.argv[1])
            array = np.zeros((10000, 20000 // np.dtype(dtype).itemsize), dtype)
            tensors = jax.block_until_ready({"w": jax.device_put(array, sharding)})
            compiled.clear()
            grown = growth(lambda: tensorhaul.save(tensors, sys.argv[1]))
            assert grown < 100 and len(compiled) <= 4, (dtype, kind, grown, len(compiled))
    """
    run_on_four_devices(code, path)


@pytest.mark.skipif(not hasattr(jax, "reshard"), reason="this JAX has no unreduced arrays")
def test_partial_sums_are_refused():
    code = """
        import pytest
        mesh, unreduced = meshes[-1], P(unreduced={"x"})
        with jax.set_mesh(mesh):
            a = jax.device_put(values((4, 4), "f4"), P(None, "x"))
            sums = jax.numpy.matmul(a, a.T, out_sharding=unreduced)
            with pytest.raises(tensorhaul.UnsupportedError, match="'w'.*partial sums"):
                tensorhaul.dumps({"w": sums})
            data = tensorhaul.dumps({"w": jax.reshard(sums, P())})
            with pytest.raises(tensorhaul.UnsupportedError, match="'w'.*partial sums"):
                tensorhaul.load(data, "jax", NamedSharding(mesh, unreduced))
    """
    run_on_four_devices(code)
