"""Peak resident memory, each in a process of its own."""

import numpy as np
import pytest

import tensorhaul

from support import run_python

MIB = 1 << 20


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """384 MiB, most of it in one tensor."""
    path = tmp_path_factory.mktemp("large") / "model.safetensors"
    row = np.arange(MIB // 4, dtype=np.float32) % 1000
    tensors = {"huge": np.broadcast_to(row, (320, len(row)))} | {str(i): row for i in range(64)}
    tensorhaul.save(tensors, path)
    yield path
    path.unlink()


@pytest.mark.parametrize(
    ("options", "result"),
    [
        ("io='read'", 384),
        ("io='direct'", 384),
        ("dtype='f16'", 192),
        ("dtype='f16', io='map'", 192),
    ],
)
def test_a_load_takes_its_result_and_little_more(large, options, result):
    code = f"print(growth(lambda: tensorhaul.load(sys.argv[1], {options})))"
    assert int(run_python(code, large)) < result + 128


@pytest.mark.parametrize("options", ["{'a': a}", "{'a': a.T}", "{'a': a}, dtype='f64'"])
def test_a_save_takes_little(path, options):
    tensors, _, rest = options.partition(", ")
    code = f"""
        a = np.ones((8192, 8192), "f4")
        print(growth(lambda: tensorhaul.save({tensors}, sys.argv[1], {rest})))
    """
    assert int(run_python(code, path)) < 48
    path.unlink()


@pytest.mark.parametrize(
    "work",
    [
        "tensorhaul.save(tensorhaul.open(a), b, dtype='bf16', max_shard_size=5e7, checksums=True)",
        "tensorhaul.save(tensorhaul.stream(a, select='[0-9]*', max_memory='16MiB'), b)",
        "tensorhaul.verify(a, finite=True)",
    ],
)
def test_copies_and_checks_are_bounded(large, tmp_path, work):
    code = f"a, b = sys.argv[1:]\nprint(growth(lambda: {work}))"
    assert int(run_python(code, large, tmp_path)) < 64


def test_keeping_one_tensor_does_not_keep_the_rest(large):
    code = """
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20
        before = resident()
        kept = tensorhaul.load(sys.argv[1], io="read")["7"]
        print(resident() - before, kept[999], kept[-1])
    """
    held, *values = run_python(code, large).split()
    assert int(held) < 16 and values == ["999.0", "143.0"]


def test_a_load_takes_the_pages_that_malloc_has_kept(large):
    code = """
        import ctypes
        ctypes.CDLL(None).mallopt(-1, -1), ctypes.CDLL(None).mallopt(-4, 0)  # keep what is freed
        np.ones(500 << 20, "u1")
        loaded = {}
        print(growth(lambda: loaded.update(tensorhaul.load(sys.argv[1], io="read"))))
        mapped = tensorhaul.load(sys.argv[1])
        print(all(np.array_equal(mapped[name], array) for name, array in loaded.items()))
    """
    grown, is_right = run_python(code, large).split()
    assert int(grown) < 32 and is_right == "True"
