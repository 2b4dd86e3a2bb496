"""`convention=`: a torch model and its Paddle twin give the same outputs."""

import numpy as np
import paddle
import pytest
import torch

import tensorhaul

from support import assert_same, floats

T, P = torch.nn, paddle.nn
FIRST = {"batch_first": True}
ROWS, IMAGE = [floats(2, 3, 8)], [floats(2, 4, 5, 5)]


def both(name, *arguments, **options):
    paddles = name[:-1] + "D" if name[-2].isdigit() else name
    return lambda: getattr(T, name)(*arguments, **options), lambda: getattr(P, paddles)(
        *arguments, **options
    )


TWINS = {
    "square linear": (*both("Linear", 8, 8), ROWS),
    "linear": (*both("Linear", 8, 3), ROWS),
    "embedding": (*both("Embedding", 8, 8), [np.array([1, 5])]),
    "convolution": (*both("Conv2d", 4, 4, 3), IMAGE),
    "batch norm": (*both("BatchNorm2d", 4), IMAGE),
    "instance norm": (lambda: T.InstanceNorm2d(4, affine=True), lambda: P.InstanceNorm2D(4), IMAGE),
    "layer norm": (*both("LayerNorm", [3, 8]), ROWS),
    "prelu": (*both("PReLU", 4), IMAGE),
    "bilinear": (*both("Bilinear", 8, 8, 8), [floats(2, 8), floats(2, 8, seed=1)]),
    "attention": (
        lambda: T.MultiheadAttention(8, 2, **FIRST),
        lambda: P.MultiHeadAttention(8, 2),
        ROWS * 3,
    ),
    "cross attention": (
        lambda: T.MultiheadAttention(8, 2, kdim=4, vdim=6, **FIRST),
        lambda: P.MultiHeadAttention(8, 2, kdim=4, vdim=6),
        [*ROWS, floats(2, 3, 4), floats(2, 3, 6)],
    ),
    "transformer": (
        lambda: T.Transformer(8, 2, 1, 2, 8, **FIRST),
        lambda: P.Transformer(8, 2, 1, 2, 8),
        ROWS * 2,
    ),
    "lstm": (
        lambda: T.LSTM(8, 2, 2, bidirectional=True, **FIRST),
        lambda: P.LSTM(8, 2, 2, direction="bidirect"),
        ROWS,
    ),
    "gru": (lambda: T.GRU(8, 8, **FIRST), lambda: P.GRU(8, 8), ROWS),
    "cell": (*both("GRUCell", 8, 8), [floats(2, 8)]),
    "weight norm": (
        lambda: T.utils.parametrizations.weight_norm(T.Conv2d(4, 4, 3)),
        lambda: P.utils.weight_norm(P.Conv2D(4, 4, 3)),
        IMAGE,
    ),
    "weight norm of columns": (
        lambda: T.utils.parametrizations.weight_norm(T.Conv2d(4, 4, 3), dim=3),
        lambda: P.utils.weight_norm(P.Conv2D(4, 4, 3), dim=3),
        IMAGE,
    ),
    "one weight norm": (
        lambda: T.utils.parametrizations.weight_norm(T.Linear(8, 8), dim=None),
        lambda: P.utils.weight_norm(P.Linear(8, 8), dim=None),
        ROWS,
    ),
    "weight norm of a Linear": (
        lambda: T.utils.parametrizations.weight_norm(T.Linear(8, 3), dim=1),
        lambda: P.utils.weight_norm(P.Linear(8, 3), dim=0),
        ROWS,
    ),
}


def trained(model):
    for number, tensor in enumerate(model.state_dict().values()):
        if tensor.is_floating_point():
            tensor.copy_(torch.tensor(np.abs(floats(*tensor.shape, seed=number)) / 4))
    return model.eval()


def outputs(model, inputs):
    model.eval()
    result = model(*map(torch.tensor if isinstance(model, T.Module) else paddle.to_tensor, inputs))
    return (result[0] if isinstance(result, tuple) else result).detach().numpy()


@pytest.mark.parametrize("kind", TWINS)
def test_twins_agree_both_ways(kind, path):
    in_torch, in_paddle, inputs = TWINS[kind]
    original, twin, back = trained(in_torch()), in_paddle(), in_torch()
    expected = outputs(original, inputs)
    tensorhaul.save(original, path)
    tensorhaul.load_into(twin, path, convention="torch")
    np.testing.assert_allclose(outputs(twin, inputs), expected, atol=1e-5, rtol=1e-5)
    tensorhaul.save(twin, path)
    tensorhaul.load_into(back, path, convention="paddle")
    assert_same(back.state_dict(), original.state_dict())

    # What is saved for the other framework needs only that framework's own calls.
    tensorhaul.save(twin, path, convention="torch")
    (back := in_torch()).load_state_dict(tensorhaul.load(path, "torch"))
    assert_same(back.state_dict(), original.state_dict())
    tensorhaul.save(original, path, convention="paddle")
    twin = in_paddle()
    assert twin.set_state_dict(tensorhaul.load(path, "paddle")) == ([], [])
    np.testing.assert_allclose(outputs(twin, inputs), expected, atol=1e-5, rtol=1e-5)


def test_a_square_linear_under_weight_norm(path):
    module = trained(T.utils.parametrizations.weight_norm(T.Linear(8, 8)))
    tensorhaul.save(module, path)
    with pytest.raises(ValueError, match="dim=0 in torch is dim=1 in Paddle"):
        tensorhaul.load_into(P.utils.weight_norm(P.Linear(8, 8)), path, convention="torch")
    twin = P.utils.weight_norm(P.Linear(8, 8), dim=1)
    tensorhaul.load_into(twin, path, convention="torch")
    np.testing.assert_allclose(outputs(twin, ROWS), outputs(module, ROWS), atol=1e-5)
    with pytest.warns(UserWarning, match=r"weight_norm\(dim=1\)"):
        tensorhaul.save(module, path, convention="paddle")
    with pytest.warns(UserWarning, match=r"weight_norm\(dim=1\)"):
        tensorhaul.load_into(module, path, convention="paddle")


def test_paddles_layers_in_torchs_layout_are_left_as_they_are():
    module, twin = T.Linear(8, 8), paddle.compat.nn.Linear(8, 8)
    tensorhaul.load_into(twin, module.state_dict(), convention="torch")
    np.testing.assert_allclose(outputs(twin, ROWS), outputs(module, ROWS), atol=1e-5)


def test_a_spectral_norm_is_saved_under_one_name(path):
    tensorhaul.save(P.utils.spectral_norm(P.Linear(4, 3)), path, convention="torch")
    T.utils.spectral_norm(T.Linear(4, 3)).load_state_dict(tensorhaul.load(path, "torch"))


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "compiled",
    [
        torch.jit.script,
        lambda model: torch.jit.trace(model, torch.ones(4)),
        lambda model: torch.export.export(model, (torch.ones(4),)).module(),
    ],
)
def test_a_module_without_its_classes_is_refused(compiled, path):
    model = compiled(T.Sequential(T.Linear(4, 4)))
    tensorhaul.save(P.Sequential(P.Linear(4, 4)), path)
    with pytest.raises(tensorhaul.UnsupportedError, match="lost its layers' classes"):
        tensorhaul.load_into(model, path, convention="paddle")
    for convention in ("paddle", "flax"):
        with pytest.raises(tensorhaul.UnsupportedError, match="lost its layers' classes"):
            tensorhaul.save(model, path, convention=convention)


def test_separate_projections_fill_paddles_attention():
    layers = T.ModuleDict({f"{x}_proj": T.Linear(8, 8) for x in ("q", "k", "v", "out")})
    twin = P.MultiHeadAttention(8, 2)
    tensorhaul.load_into(twin, layers.state_dict(), convention="torch")
    assert tensorhaul.diff(twin.state_dict(), {k: v.t() for k, v in layers.state_dict().items()})


def test_a_parallel_layer_is_a_linear_one(path):
    class ColumnParallelLinear(P.Layer):
        def __init__(self):
            super().__init__()
            self.weight = self.create_parameter([4, 2])

    tensorhaul.save({"weight": (whole := floats(4, 4))}, path)
    part = {"split": {"weight": 1}, "group": tensorhaul.Rank(1, 2)}
    tensorhaul.load_into(layer := ColumnParallelLinear(), path, convention="torch", **part)
    assert np.array_equal(layer.weight.numpy(), whole.T[:, 2:])


def test_the_other_frameworks_file_warns(tmp_path, path):
    module, layer = T.Linear(4, 4), P.Linear(4, 4)
    torch.save(module.state_dict(), tmp_path / "m.pt")
    paddle.save(layer.state_dict(), str(tmp_path / "m.pdparams"))
    tensorhaul.save(module, tmp_path / "torch.safetensors")
    tensorhaul.save(layer, tmp_path / "paddle.safetensors")
    tensorhaul.convert(tmp_path / "m.pdparams", tmp_path / "converted.safetensors")
    for model, theirs, own, files in (
        (layer, "torch", "paddle", ["m.pt", "torch.safetensors"]),
        (module, "paddle", "torch", ["m.pdparams", "paddle.safetensors"]),
    ):
        for file in files:
            with pytest.warns(UserWarning, match=f'convention="{theirs}"'):
                tensorhaul.load_into(model, tmp_path / file)
            tensorhaul.load_into(model, tmp_path / file, convention=own)
    tensorhaul.save(T.Embedding(4, 4), path)
    tensorhaul.load_into(P.Embedding(4, 4), path)  # no layer differs


def test_a_convention_needs_a_model(path):
    with pytest.raises(TypeError, match="layers"):
        tensorhaul.save({"w": floats(2)}, path, convention="torch")
    with pytest.raises(ValueError, match="unknown convention"):
        tensorhaul.save(T.Linear(2, 2), path, convention="jax")
