import pytest
import safetensors.torch
import torch

import tensorhaul
from tensorhaul import UnsupportedError
from tensorhaul._frameworks.torch.dtypes import NATIVE

from support import assert_same, floats


@pytest.mark.parametrize("dtype", NATIVE.values())
def test_agrees_with_the_original_both_ways(dtype, path):
    tensors = {"a": torch.randint(0, 2, (3, 16), dtype=torch.uint8).view(dtype)}
    safetensors.torch.save_file(tensors, path)
    assert_same(tensorhaul.load(path, "pt"), tensors)
    tensorhaul.save(tensors, path)
    assert_same(safetensors.torch.load_file(path), tensors)


def test_lazy_flags_and_strides_are_resolved():
    z = torch.complex(torch.randn(900, 700), torch.randn(900, 700))
    views = {
        "conj": z.conj(),
        "neg": z.conj().imag,
        "scalar": z.conj()[0, 0],
        "expanded": z.real[0].expand(4, 700),
        "transposed": z.real.bfloat16().T,
        "parameter": torch.nn.Parameter(torch.randn(3)),
    }
    assert views["neg"].is_neg()
    loaded = tensorhaul.load(tensorhaul.dumps(views), "torch")
    assert all(torch.equal(loaded[name], view) for name, view in views.items())
    assert views["conj"].is_conj()


def test_a_save_leaves_storage_resizable():
    tensorhaul.dumps({"a": (tensor := torch.ones(3))})
    assert tensor.untyped_storage().resizable()


def _freed():
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.nn.UninitializedParameter(), "lazy"),
        (lambda: torch.ones(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, dtype=torch.complex128), "complex128"),
        (_freed, "freed"),
    ],
)
def test_refuses_what_has_no_plain_values(make, phrase, path):
    with pytest.raises(UnsupportedError, match=f"'bad'.*{phrase}"):
        tensorhaul.save({"good": floats(2), "bad": make()}, path)
    assert not path.exists()


def test_devices():
    data = tensorhaul.dumps({"a": floats(2, 3), "b": floats(1)})
    loaded = tensorhaul.load(data, "torch", {"a": "meta", "*": torch.device("cpu")}, dtype="half")
    assert (loaded["a"].is_meta, loaded["a"].shape, loaded["a"].dtype) == (True, (2, 3), torch.half)
    assert loaded["b"].is_cpu
    with torch.device("meta"):
        assert tensorhaul.load(data, "torch")["a"].is_cpu


def test_each_tensor_has_its_own_storage(path, io):
    tensorhaul.save({"a": floats(2), "b": floats(1000)}, path)
    assert tensorhaul.load(path, "torch", io=io)["a"].untyped_storage().nbytes() == 8


def test_f4_slices_count_values_not_pairs():
    packed = torch.arange(12, dtype=torch.uint8).reshape(3, 4)
    with tensorhaul.open(tensorhaul.dumps({"a": packed.view(torch.float4_e2m1fn_x2)}), "pt") as c:
        assert c.info["a"].shape == (3, 8)
        assert torch.equal(c.slice("a")[1:, 2:6].view(torch.uint8), packed[1:, 1:3])
        with pytest.raises(UnsupportedError, match="even"):
            c.slice("a")[:, :3]


def test_tensors_as_indices():
    with tensorhaul.open(tensorhaul.dumps({"a": (a := floats(5, 2))})) as checkpoint:
        assert (checkpoint.slice("a")[torch.tensor([3])] == a[[3]]).all()
        assert (checkpoint.slice("a")[torch.tensor(3)] == a[3]).all()


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"checksums": True}])
def test_a_save_keeps_storage_that_its_tensor_lets_go(path, options):
    tensors = {name: torch.nn.Parameter(torch.ones(3000, 3000)) for name in "ab"}

    def swap(done, total):
        for tensor in tensors.values():
            tensor.data = torch.zeros(1)

    tensorhaul.save(tensors, path, progress=swap, **options)
    assert all((array == 1).all() for array in tensorhaul.load(path).values())


@pytest.mark.parametrize("name", "ab")
def test_a_storage_that_is_freed_during_the_save_is_an_error(path, name):
    tensors = {name: torch.ones(3000, 3000) for name in "ab"}
    with pytest.raises(UnsupportedError, match=f"'{name}'.*storage"):
        tensorhaul.save(
            tensors, path, progress=lambda *_: tensors[name].untyped_storage().resize_(0)
        )
    assert not path.exists()
