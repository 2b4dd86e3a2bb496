"""Large files, long runs and tight limits, each in a process of its own."""

import pytest

import tensorhaul

from support import entry, file_bytes, floats, run_python


@pytest.fixture
def saved(path):
    tensorhaul.save({"a": floats(1100, 1000), "b": floats(3)}, path)
    return path


def test_a_file_larger_than_memory_opens_and_slices(path):
    with open(path, "wb") as file:
        file.write(file_bytes({"a": entry("U8", [1 << 20, 1 << 20], 0, 1 << 40)}))
        file.seek((1 << 40) - 1, 1)
        file.write(b"\7")
    assert tensorhaul.load(path)["a"][-1, -1] == 7
    with tensorhaul.open(path, io="read") as checkpoint:
        assert checkpoint.slice("a")[:: (1 << 20) - 1, -1].tolist() == [0, 7]
    path.unlink()


def test_a_tensor_over_2_gib_and_a_file_over_4(path):
    code = """
        row = np.arange(1 << 18, dtype="i4")
        huge = np.broadcast_to(row, (4100 + 1, len(row)))
        tensorhaul.save({"huge": huge, "after": row}, sys.argv[1])
        loaded = tensorhaul.load(sys.argv[1], io="read")
        os.unlink(sys.argv[1])
        print((loaded["huge"][::100] == row).all(), (loaded["after"] == row).all())
    """
    assert run_python(code, path) == "True True"


def test_kept_loads_hold_no_descriptors_and_rounds_leave_nothing(saved):
    code = """
        import resource, threading
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        kept = [tensorhaul.load(sys.argv[1]) for _ in range(1000)]
        del kept

        def rounds(count):
            for number in range(count):
                io = ("auto", "map", "read", "direct")[number % 4]
                with tensorhaul.open(sys.argv[1], io=io) as checkpoint:
                    checkpoint["a" if number % 50 < 2 else "b"]
                tensorhaul.load(sys.argv[1], select="b", io=io)
            return len(open("/proc/self/maps").readlines()), threading.active_count()

        before = rounds(500)
        print(growth(lambda: print(rounds(10_000) <= (before[0] + 4, 1))) < 16)
    """
    assert run_python(code, saved).split() == ["True", "True"]


def test_closing_during_reads_and_forking_after_use(saved):
    code = """
        import concurrent.futures
        expected = tensorhaul.load(sys.argv[1], io="read")["a"]

        def read(checkpoint):
            try:
                while True:
                    assert np.array_equal(checkpoint["a"], expected)
            except ValueError as error:
                return "closed" in str(error)

        for io in ("map", "read", "direct"):
            with concurrent.futures.ThreadPoolExecutor(4) as pool:
                with tensorhaul.open(sys.argv[1], io=io) as checkpoint:
                    results = pool.map(read, [checkpoint] * 4)
                    checkpoint["a"]
                others = [open(os.devnull) for _ in range(8)]  # these reuse the numbers
                assert all(results)

        checkpoint = tensorhaul.open(sys.argv[1], io="read")
        checkpoint["a"]
        if (child := os.fork()) == 0:
            os._exit(int(not np.array_equal(checkpoint["a"], expected)))
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code, saved) == "0"
