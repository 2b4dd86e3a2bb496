"""`safetensors.torch`'s own surface, by difference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_dropin import assert_agree, both

import tensorhaul.safetensors.torch as ours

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
