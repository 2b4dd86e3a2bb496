"""`safetensors.torch`'s own surface, by difference."""

import weakref

import pytest
import safetensors.torch as theirs
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_dropin import assert_agree, both

import tensorhaul.safetensors.torch as ours

from support import run_python

X = torch.arange(12.0)


def module_of(**tensors):
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


@pytest.mark.parametrize(
    "tensors",
    [
        {"a": X, "b": X},
        {"a": X[:2], "b": X[2:]},
        {"a": X[::2]},
        {"a": X.to_sparse()},
        {"a": X.to("meta")},
        {"a": X.numpy()},
        [X],
    ],
)
def test_refusals(tensors):
    def program(module):
        try:
            return module.save(tensors)
        except RuntimeError as error:  # a set's order varies
            return type(error), str(error).replace("'b', 'a'", "'a', 'b'")

    assert_agree(program, both("torch"))


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(1, 12)), max_size=2))
def test_helpers_that_others_import(ranges):
    state = {"whole": X, "tied": X, "own": X + 1, "meta": X.to("meta"), "empty": torch.ones(0)}
    state |= {f"v{i}": X[start : start + size] for i, (start, size) in enumerate(ranges[:1])}

    def program(m):
        each = [
            (m.storage_ptr(t), m.storage_size(t), m._end_ptr(t), m._is_complete(t))
            for t in state.values()
        ]
        groups = sorted(map(sorted, m._find_shared_tensors(state)))
        options = [{}, {"preferred_names": ["whole"]}, {"discard_names": ["tied"]}]
        return (
            each,
            groups,
            [m._remove_duplicate_names(state, **o) for o in options],
            m._getdtype("BF16"),
        )

    assert isinstance(assert_agree(program, both("torch")), tuple)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("names", ["ab", "a", "abc", "c"])
def test_models(path, names, strict):
    def program(module):
        module.save_model(module_of(b=X, a=X, t=X.reshape(3, 4).T.clone()), path, {"k": "v"})
        with module.safe_open(path, "pt") as file:
            stored = file.keys(), file.metadata()
        target = module_of(**dict.fromkeys(names, torch.zeros(12)), t=torch.zeros(4, 3))
        result = module.load_model(target, path, strict)
        return stored, result, [tensor.tolist() for tensor in target.buffers()]

    assert_agree(program, both("torch"))


def test_save_model_keeps_disjoint_views_and_the_callers_metadata(path):
    grid, metadata = X.reshape(3, 4), {"k": "v"}
    for views in ({"a": X[:5], "b": X[5:]}, {"a": grid[:, :2], "b": grid[:, 2:]}):
        ours.save_model(module_of(**views, c=(tied := X + 1), d=tied), path, metadata)
        loaded = ours.load_file(path)
        assert list(loaded) == ["a", "b", "c"] and metadata == {"k": "v"}
        assert all(torch.equal(loaded[name], view) for name, view in views.items())
    with pytest.raises(RuntimeError, match="no suitable name"):
        ours.save_model(module_of(a=X[:8], b=X[4:]), path)


def test_lazy_flags_packed_floats_and_device_objects(path):
    packed = torch.arange(8, dtype=torch.uint8).reshape(2, 4)
    tensors = {"z": torch.tensor([1 + 2j]).conj(), "f4": packed.view(torch.float4_e2m1fn_x2)}
    ours.save_file(tensors, path)
    assert ours.load_file(path, torch.device("cpu"))["z"].item() == 1 - 2j
    assert ours.load_file(path, "meta")["f4"].is_meta
    assert torch.equal(ours.load(path.read_bytes())["f4"].view(torch.uint8), packed)
    assert torch.equal(ours.safe_open(path, "pt").get_slice("f4")[1:].view(torch.uint8), packed[1:])


@pytest.mark.parametrize("backing", ["cpu", "meta"])
def test_a_subclass_makes_its_values_in_to_one_at_a_time(backing):
    made, alive = [], []

    class Patched(torch.nn.Parameter):
        device = property(lambda self: torch.device("cuda", 0))

        def to(self, *arguments):
            alive.append(sum(reference() is not None for reference in made))
            made.append(weakref.ref((values := torch.full((3,), 7.0)).untyped_storage()))
            return values

    tensors = {name: Patched(torch.zeros(3, device=backing)) for name in "abc"}
    data = ours.save(tensors)
    assert alive == [0, 0, 0]
    assert data == theirs.save({name: torch.full((3,), 7.0) for name in "abc"})


@pytest.mark.parametrize("tensor", [torch.arange(6.0).bfloat16(), torch.tensor(3), torch.ones(0)])
def test_to_ndarray(tensor):
    (got, holder), (expected, _) = ours._to_ndarray(tensor), theirs._to_ndarray(tensor)
    assert got.tobytes() == expected.tobytes() and holder is tensor
    assert got.dtype == expected.dtype or not got.size


def test_an_integer_device_is_the_accelerator_that_torch_has(path):
    ours.save_file({"w": torch.ones(2)}, path)
    code = """
        import torch, tensorhaul.safetensors.torch as ours
        real = torch.device
        torch.device = lambda kind, *index: real("meta") if kind == 0 else real(kind, *index)
        print(ours.load_file(sys.argv[1], device=0)["w"].device.type)
    """
    assert run_python(code, path) == "meta"


def test_parallel_loader_gives_a_name_from_each_file_that_has_it(tmp_path):
    from tensorhaul.fastsafetensors import ParallelLoader

    files = [tmp_path / f"{number}.safetensors" for number in range(2)]
    for number, file in enumerate(files):
        ours.save_file({"w": torch.full((2,), number)}, file)
    weights = ParallelLoader(None, files, use_tqdm_on_load=False).iterate_weights()
    assert [(name, tensor.tolist()) for name, tensor in weights] == [("w", [0, 0]), ("w", [1, 1])]
