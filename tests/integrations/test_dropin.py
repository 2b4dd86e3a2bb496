"""The same programs run on the installed `safetensors` and on the drop-in."""

import importlib
import inspect
import pickle
import re

import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from test_header import REFUSED, WRONG_FILES

import tensorhaul
import tensorhaul.safetensors as ours

import support
from support import assert_same, file_bytes, floats, handmade, sample, summaries, summary

MODULES = ["flax" if name == "jax" else name for name in support.FRAMEWORKS if name != "raw"]
COMMON = ["F32", "F16", "I32", "I16", "I8", "U8", "BOOL"]
# The dtypes that the original handles in every way.
DTYPES = {
    "numpy": [*COMMON, "F64", "I64", "U64", "U32", "U16", "C64"],
    "torch": [*COMMON, "F64", "I64", "BF16", "C64", "F8_E4M3", "F8_E5M2", "U16", "U32", "U64"],
    "paddle": [*COMMON, "F64", "I64", "BF16"],
    "flax": [*COMMON, "U32", "C64"],
    "tensorflow": [*COMMON, "F64", "I64", "C64"],
    "mlx": [*COMMON, "I64", "U32", "C64"],
}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:safetensors")


@pytest.fixture(params=MODULES)
def name(request):
    return request.param


def goes_through_numpy(name):
    """Whether the original does, as on Paddle 3.0: without bfloat16, and with stricter slices."""
    return name == "paddle" and not hasattr(importlib.import_module(name), "MmapStorage")


def both(name):
    return [importlib.import_module(f"{root}.{name}") for root in ("safetensors", ours.__name__)]


def outcome(program, package):
    try:
        return program(package)
    except Exception as error:
        return Raised(type(error).__name__, str(error))


class Raised:
    def __init__(self, kind, text):
        self.kind, self.text = kind, text

    def __eq__(self, mine):
        """The same type, and the original's text first."""
        # What follows these phrases is the wording of the original's JSON library.
        text = re.sub(r"(invalid (JSON|UTF-8) in header).*", r"\1", self.text, flags=re.S)
        return isinstance(mine, Raised) and self.kind == mine.kind and mine.text.startswith(text)

    def __repr__(self):
        return f"{self.kind}({self.text!r})"


def assert_agree(program, packages=(safetensors, ours)):
    theirs, mine = (outcome(program, package) for package in packages)
    assert theirs == mine
    return mine


def tensors_of(name, arrays):
    return tensorhaul.load(tensorhaul.dumps(arrays), name)


def test_signatures(name):
    theirs, mine = both(name)
    for key, function in vars(theirs).items():
        if inspect.isfunction(function) and (key[0] != "_" or hasattr(mine, key)):
            expected, got = (
                [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
                for f in (function, getattr(mine, key))
            )
            assert got == expected, key
    assert mine.safe_open is ours.safe_open
    assert ours.__version__ == safetensors.__version__


@given(data=st.data())
def test_random_checkpoints(name, path, data):
    text = st.text(max_size=5)
    # The original fails on TensorFlow's scalars and Paddle's empty tensors.
    least = {"min_dims": int(name == "tensorflow"), "min_side": int(name == "paddle")}
    shapes = hnp.array_shapes(**least, max_dims=3, max_side=4)
    dtypes = [code for code in DTYPES[name] if code != "BF16" or not goes_through_numpy(name)]
    arrays = st.builds(sample, st.sampled_from(dtypes), shapes, st.integers(0, 9))
    tensors = tensors_of(name, data.draw(st.dictionaries(text, arrays, min_size=1, max_size=5)))
    metadata = data.draw(st.none() | st.dictionaries(text, text, max_size=1))
    content = assert_agree(lambda m: m.save(dict(tensors), metadata), both(name))
    both(name)[1].save_file(tensors, path, metadata)
    assert path.read_bytes() == content
    # Among empty tensors at one offset, the original's order is random.
    order = sorted if any(0 in tuple(t.shape) for t in tensors.values()) else list
    # Its pread fails in Paddle, and on empty float8 tensors in older torches.
    fragile = name == "paddle" or (name == "torch" and order is sorted and support.is_old_torch())
    backend = "mmap" if fragile else data.draw(st.sampled_from(["mmap", "pread"]))

    def loads(module):
        loaded = module.load_file(path, backend=backend)
        return order(summaries(loaded)), {type(tensor) for tensor in loaded.values()}

    def handle(package):
        with package.safe_open(path, name, backend=backend) as file:
            keys = file.keys()
            each = [summary(file.get_tensor(key)) for key in keys]
            parts = [(s.get_shape(), s.get_dtype()) for s in map(file.get_slice, keys)]
            return keys, order(file.offset_keys()), file.metadata(), each, parts

    assert not isinstance(assert_agree(loads, both(name)), Raised)
    assert not isinstance(assert_agree(handle), Raised)
    assert sorted(summaries(both(name)[1].load(content))) == sorted(summaries(tensors))
    assert_agree(lambda package: sorted(package.deserialize(content)))


@given(data=st.data())
def test_random_slices(name, path, data):
    array = floats(4, 3, 5)
    path.write_bytes(handmade({"a": array}, start=8))
    backend = "mmap" if name == "paddle" else data.draw(st.sampled_from(["mmap", "pread"]))
    bound = st.none() | st.integers(-2, 6)
    item = st.integers(-5, 5) | st.builds(slice, bound, bound, st.sampled_from([None, 1, 2, -1]))
    item |= st.sampled_from([..., None, [0, 1]])
    index = data.draw(item | st.lists(item, max_size=4).map(tuple))

    def program(package):
        return summary(package.safe_open(path, name, backend=backend).get_slice("a")[index])

    theirs, mine = outcome(program, safetensors), outcome(program, ours)
    if goes_through_numpy(name):  # we index as on a later Paddle: by Paddle's own rules
        theirs = outcome(lambda tensor: summary(tensor[index]), tensors_of(name, {"a": array})["a"])
    if isinstance(theirs, Raised) and not isinstance(mine, Raised):
        # It fails by accident on some indices that NumPy takes; we give NumPy's answer.
        assert not (backend == "mmap" and name in ("torch", "paddle"))
        assert "lists" not in theirs.text
        assert mine == summary(array[index])
        return
    items = index if isinstance(index, tuple) else (index,)
    plain = not any(
        item is None
        or (
            isinstance(item, slice)
            and (item.step == -1 or min(item.start or 0, item.stop or 0) < 0)
        )
        for item in items
    )
    if isinstance(theirs, Raised) and not (plain and len(items) == 1):
        assert isinstance(mine, Raised)  # with several faults, either may be named first
    else:
        assert theirs == mine


@pytest.mark.parametrize("case", [*REFUSED, *WRONG_FILES])
def test_bad_files(case, path):
    data = WRONG_FILES[case] if case in WRONG_FILES else file_bytes(REFUSED[case][0], b"12")
    path.write_bytes(data)
    if case == "same range":  # which of the two it names is random
        return
    assert_agree(lambda package: package.deserialize(data))
    error = assert_agree(lambda package: package.safe_open(path, "np"))
    assert str(path) in error.text and (case in REFUSED or case in error.text)


A = floats(3, 4)
SPEC = {"shape": [3, 4], "data_ptr": A.ctypes.data, "data_len": 48}


def closed(file):
    file.__exit__(None, None, None)
    return file


PROGRAMS = [
    lambda s, p: s.safe_open(p.parent / "no", "np"),
    lambda s, p: s.safe_open(3, "np"),
    *(lambda s, p, f=f: s.safe_open(p, f) for f in ("x", "raw", "pp", 3)),
    *(lambda s, p, d=d: s.safe_open(p, "np", d) for d in ("cuda", 0, "mps", "foo", 1.5, -1)),
    *(lambda s, p, b=b: s.safe_open(p, "np", backend=b) for b in ("x", None)),
    lambda s, p: s.safe_open(p, "np", "cuda:x"),
    lambda s, p: s.safe_open(p, "np").get_tensor("b"),
    lambda s, p: s.safe_open(p, "np").get_tensor(1),
    lambda s, p: s.safe_open(p, "np").get_slice("b"),
    lambda s, p: closed(s.safe_open(p, "np")).keys(),
    lambda s, p: closed(s.safe_open(p, "np")).get_tensor("a"),
    lambda s, p: len({s.safe_open(p, "np", None)}),
    *(
        lambda s, p, i=i: summary(s.safe_open(p, "np").get_slice("a")[i])
        for i in np.s_[[], True, (), 1.5, "a", ::0, 1.5:, :9, 5:9, np.int64(1), (0, 0, 0)]
    ),
    lambda s, p: s.safe_open(p, "np").get_slice("a")[-1, 1:9:2],
    lambda s, p: s.safe_open(p, "np").get_slice("a")[..., ...],
    lambda s, p: repr(s.TensorSpec(dtype="float4_e2m1fn_x2", **SPEC)),
    lambda s, p: s.TensorSpec(dtype="F32", **SPEC),
    lambda s, p: s.serialize({"a": s.TensorSpec(dtype="float32", **SPEC)}, {"k": "v"}),
    lambda s, p: s.serialize({"a": s.TensorSpec(dtype="float16", **SPEC)}),
    lambda s, p: s.serialize({"a": SPEC}),
    lambda s, p: s.serialize([]),
    lambda s, p: s.serialize({}),
    *(lambda s, p, m=m: s.serialize({}, m) for m in ({"a": 1}, {1: "a"}, [1])),
    lambda s, p: s.serialize_file({}, p.parent),
    lambda s, p: s.serialize_file({}, 3),
    lambda s, p: s.deserialize("text"),
    *(
        lambda s, p, t=t: importlib.import_module(f"{s.__name__}.numpy").save(t)
        for t in ({1: A}, {"a": [1]}, [A], {"a": A.astype(complex)}, {"a": np.array(["x"])})
    ),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_arguments(program, path):
    tensorhaul.save({"a": A}, path)
    assert_agree(lambda package: program(package, path))


def test_a_missing_folder_is_not_made(tmp_path):
    with pytest.raises(safetensors.SafetensorError, match=r"I/O error: No such file .*os error 2"):
        ours.serialize_file({}, tmp_path / "no" / "file")


def test_errors_are_caught_as_either_class_and_can_be_pickled():
    with pytest.raises(safetensors.SafetensorError) as caught:
        ours.deserialize(b"")
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), ours.SafetensorError)


@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_what_is_mapped_and_what_outlives_the_handle(name, path, backend):
    arrays = {"a": floats(300, 300), "b": floats(3)}
    path.write_bytes(handmade(arrays, start=3))
    descriptors = support.open_files()
    with ours.safe_open(path, name, backend=backend) as file:
        singles, part = {key: file.get_tensor(key) for key in arrays}, file.get_slice("a")
        bulk = file.get_tensors()
        mapped = backend == "mmap" and name in ("torch", "paddle")
        for tensor in (*singles.values(), *bulk.values()):
            assert support.is_mapped(tensor, path) == mapped
            if name in ("numpy", "torch", "paddle"):
                support.scribble(tensor)
        assert_same({key: file.get_tensor(key) for key in arrays}, arrays)
        assert file.get_tensor_meta("b") == ("F32", [3], (360_000, 360_012))
    kept = [part[:200], part[:200], part[:, 7]]
    assert [summary(t) for t in kept] == [
        summary(arrays["a"][i]) for i in np.s_[:200, :200, (..., 7)]
    ]
    del part
    assert support.open_files() <= descriptors


def test_a_handle_from_a_file(path):
    tensorhaul.save({"a": A}, path)
    with open(path, "rb") as file:
        assert_agree(lambda s: summary(s._safe_open_handle(file, "np").get_tensor("a")))


def test_it_is_right_where_the_original_is_not(name, path):
    module = both(name)[1]
    arrays = {"bf16": sample("BF16", (2, 2)), "empty": floats(0, 2), "c": sample("C64", ())}
    if name != "mlx":
        arrays["f8"] = sample("F8_E4M3", (4,))
    tensors, metadata = tensors_of(name, arrays), dict.fromkeys("cab", "x")
    before = dict(tensors)
    module.save_file(tensors, path, metadata)
    assert all(tensors[key] is before[key] for key in before)
    assert list(support.header_of(path.read_bytes())[0]["__metadata__"]) == ["a", "b", "c"]
    for loaded in (
        module.load(memoryview(path.read_bytes())),
        module.load_file(path, backend="pread"),
    ):
        assert sorted(summaries(loaded)) == sorted(summaries(arrays))
    assert module.load(module.save({}, {})) == {}
    with pytest.raises(ours.SafetensorError, match="reserved"):
        module.save_file({"__metadata__": tensors["c"]}, path.parent / "bad")
    assert [file.name for file in path.parent.iterdir()] == [path.name]
    with pytest.raises(IsADirectoryError):
        module.load_file(path.parent)


def test_numpy_views_are_saved_as_their_values():
    views = {"a": A.T, "b": A[::-1], "c": np.broadcast_to(A[0], (2, 4))}
    module = both("numpy")[1]
    assert_same(module.load(module.save(views)), views)


def test_paddle_refusals_and_devices(path):
    import paddle

    tensor = paddle.to_tensor(A)
    for tensors in ({"a": tensor.T}, {"a": A}, [tensor], {"a": tensor, "b": tensor}):
        assert_agree(lambda module: module.save(tensors), both("paddle"))  # noqa: B023
    module = both("paddle")[1]
    module.save_file({"a": tensor[1:]}, path)
    assert_same(module.load_file(path, paddle.CPUPlace()), {"a": A[1:]})
    for device in ("cuda:99", "gpu:99", 99):
        with pytest.raises(ours.SafetensorError, match=r"Paddle sees \d+ GPUs"):
            module.load_file(path, device)


@pytest.mark.parametrize("name", [name for name in ("torch", "paddle") if name in MODULES])
def test_a_loop_over_rows_takes_no_mappings(name, path):
    tensorhaul.save({"a": (array := floats(500, 500))}, path)
    part = ours.safe_open(path, name).get_slice("a")
    support.scribble(part[:])
    rows = [part[i] for i in range(500)] + [part[:, 3]]
    assert b"".join(map(support.content, rows)) == array.tobytes() + array[:, 3].tobytes()
    assert sum(support.is_mapped(row, path) for row in rows[::50]) == 0
