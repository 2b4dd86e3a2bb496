"""NNX modules, dicts of parameters, and ports between Flax, torch and Paddle."""

import inspect

import flax
import jax
import jax.numpy as jnp
import numpy as np
import paddle
import pytest
import torch
from flax import core, nnx

import tensorhaul

from support import floats

T, P = torch.nn, paddle.nn
ROWS, IMAGE = floats(2, 3, 8), floats(2, 4, 5, 6)


def rngs():
    return {"rngs": nnx.Rngs(0)}


def attention(**options):
    return nnx.MultiHeadAttention(2, 8, decode=False, **rngs(), **options)


def disturbed(model):
    """With values that no initialiser gives, and that suit a variance."""
    generator = np.random.default_rng(1)
    tensors = tensorhaul.load(tensorhaul.dumps(model))
    for name, tensor in tensors.items():
        if tensor.dtype == np.float32:
            tensors[name] = generator.uniform(0.1, 0.5, tensor.shape).astype("f4")
    tensorhaul.load_into(model, tensors)
    return model


def output(model, *inputs):
    """Images have their channels second, whatever the framework."""
    model.eval()
    if isinstance(model, nnx.Module):
        is_image = inputs[0].ndim == 4
        result = model(*(np.moveaxis(x, 1, -1) if is_image else x for x in inputs))
        return np.moveaxis(result, -1, 1) if result.ndim == 4 else np.asarray(result)
    result = model(*map(torch.tensor if isinstance(model, T.Module) else paddle.to_tensor, inputs))
    return (result[0] if isinstance(result, tuple) else result).detach().numpy()


def assert_agree(one, other, *inputs):
    np.testing.assert_allclose(output(one, *inputs), output(other, *inputs), rtol=2e-3, atol=2e-4)


TWINS = {
    "dense": (lambda: nnx.Linear(8, 8, **rngs()), T.Linear, P.Linear, (8, 8), [ROWS]),
    "embedding": (
        lambda: nnx.Embed(8, 8, **rngs()),
        T.Embedding,
        P.Embedding,
        (8, 8),
        [np.array([1, 5])],
    ),
    "convolution": (
        lambda: nnx.Conv(4, 4, (4, 4), padding="VALID", **rngs()),
        T.Conv2d,
        P.Conv2D,
        (4, 4, 4),
        [IMAGE],
    ),
    "grouped": (
        lambda: nnx.Conv(4, 6, (2, 3), padding="VALID", feature_group_count=2, **rngs()),
        T.Conv2d,
        P.Conv2D,
        (4, 6, (2, 3), 1, 0, 1, 2),
        [IMAGE],
    ),
    "batch norm": (lambda: nnx.BatchNorm(4, **rngs()), T.BatchNorm2d, P.BatchNorm2D, (4,), [IMAGE]),
    "layer norm": (lambda: nnx.LayerNorm(8, **rngs()), T.LayerNorm, P.LayerNorm, (8,), [ROWS]),
    "group norm": (
        lambda: nnx.GroupNorm(4, 2, **rngs()),
        T.GroupNorm,
        P.GroupNorm,
        (2, 4),
        [IMAGE],
    ),
    "instance norm": (
        lambda: nnx.InstanceNorm(4, **rngs()),
        lambda: T.InstanceNorm2d(4, affine=True),
        lambda: P.InstanceNorm2D(4),
        (),
        [IMAGE],
    ),
    "prelu": (nnx.PReLU, T.PReLU, P.PReLU, (), [ROWS - 0.5]),
    "attention": (
        attention,
        lambda: T.MultiheadAttention(8, 2, batch_first=True),
        lambda: P.MultiHeadAttention(8, 2),
        (),
        [ROWS] * 3,
    ),
    "cross attention": (
        lambda: attention(in_kv_features=4),
        lambda: T.MultiheadAttention(8, 2, kdim=4, vdim=4, batch_first=True),
        lambda: P.MultiHeadAttention(8, 2, kdim=4, vdim=4),
        (),
        [ROWS, floats(2, 3, 4), floats(2, 3, 4, seed=1)],
    ),
    "sequence": (
        lambda: nnx.Sequential(
            nnx.Sequential(nnx.Linear(8, 8, **rngs())),
            nnx.Dropout(0.5, **rngs()),
            nnx.Linear(8, 8, **rngs()),
        ),
        lambda: T.Sequential(T.Sequential(T.Linear(8, 8)), T.Dropout(), T.Linear(8, 8)),
        lambda: P.Sequential(P.Sequential(P.Linear(8, 8)), P.Dropout(), P.Linear(8, 8)),
        (),
        [ROWS],
    ),
}


@pytest.mark.parametrize("other", ["torch", "paddle"])
@pytest.mark.parametrize("kind", TWINS)
def test_twins_agree_whichever_side_ports(kind, other, tmp_path):
    new_flax, torchs, paddles, arguments, inputs = TWINS[kind]
    makers = {
        "flax": new_flax,
        other: lambda: (torchs if other == "torch" else paddles)(*arguments),
    }
    file = tmp_path / "m.safetensors"
    for source, target in (("flax", other), (other, "flax")):
        model = disturbed(makers[source]())
        tensorhaul.save(model, file)
        tensorhaul.load_into(twin := makers[target](), file, convention=source)
        assert_agree(model, twin, *inputs)

        tensorhaul.save(model, file, convention=target)
        tensorhaul.load_into(twin := makers[target](), file)
        assert_agree(model, twin, *inputs)

        tensorhaul.save_state({"model": model}, tmp_path / "run")
        twin = makers[target]()
        tensorhaul.load_state(tmp_path / "run", {"model": twin}, convention=source)
        assert_agree(model, twin, *inputs)


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_a_transposed_convolution_is_ported_by_flaxs_layer(transpose_kernel, tmp_path):
    model = disturbed(T.ConvTranspose2d(4, 4, (2, 3)))
    twin = nnx.ConvTranspose(
        4, 4, (2, 3), padding="VALID", transpose_kernel=transpose_kernel, **rngs()
    )
    tensorhaul.load_into(twin, model.state_dict(), convention="torch")
    assert_agree(model, twin, IMAGE)
    tensorhaul.save(twin, tmp_path / "back", convention="torch")
    assert tensorhaul.diff(model.state_dict(), tmp_path / "back").equal
    with pytest.raises(tensorhaul.UnsupportedError, match="give the call the Flax model"):
        tensorhaul.save(model, tmp_path / "flax", convention="flax")


class FlaxBlock(nnx.Module):
    def __init__(self):
        self.conv = nnx.Conv(4, 4, (3, 3), use_bias=False, **rngs())
        self.bn = nnx.BatchNorm(4, **rngs())

    def __call__(self, x):
        return x + nnx.relu(self.bn(self.conv(x)))


class TorchBlock(T.Module):
    def __init__(self):
        super().__init__()
        self.conv = T.Conv2d(4, 4, 3, padding=1, bias=False)
        self.bn = T.BatchNorm2d(4)

    def forward(self, x):
        return x + self.bn(self.conv(x)).relu()


class PaddleBlock(P.Layer):
    def __init__(self):
        super().__init__()
        self.conv = P.Conv2D(4, 4, 3, padding=1, bias_attr=False)
        self.bn = P.BatchNorm2D(4)

    def forward(self, x):
        return x + P.functional.relu(self.bn(self.conv(x)))


class FlaxEncoder(nnx.Module):
    def __init__(self):
        self.self_attn = attention()
        self.linear1 = nnx.Linear(8, 8, **rngs())
        self.linear2 = nnx.Linear(8, 8, **rngs())
        self.norm1 = nnx.LayerNorm(8, epsilon=1e-5, **rngs())
        self.norm2 = nnx.LayerNorm(8, epsilon=1e-5, **rngs())

    def __call__(self, x):
        x = self.norm1(x + self.self_attn(x))
        return self.norm2(x + self.linear2(nnx.relu(self.linear1(x))))


MODELS = {
    "resnet": (TorchBlock, FlaxBlock, PaddleBlock, IMAGE),
    "transformer": (
        lambda: T.TransformerEncoderLayer(8, 2, 8, batch_first=True),
        FlaxEncoder,
        lambda: P.TransformerEncoderLayer(8, 2, 8),
        ROWS,
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_from_torch_to_flax_to_paddle_and_back(kind, tmp_path):
    torchs, flaxs, paddles, inputs = MODELS[kind]
    first = model = disturbed(T.Sequential(torchs(), torchs()))
    stops = [
        ("torch", nnx.Sequential(flaxs(), flaxs())),
        ("flax", P.Sequential(paddles(), paddles())),
        ("paddle", T.Sequential(torchs(), torchs())),
    ]
    for convention, twin in stops:
        tensorhaul.save(model, tmp_path / convention, max_shard_size=500)
        tensorhaul.load_into(twin, tmp_path / convention, convention=convention)
        assert_agree(first, twin, inputs)
        model = twin
    assert tensorhaul.diff(first.state_dict(), model.state_dict()).equal


REFUSED = {
    "LSTMCell": (2, 2),
    "OptimizedLSTMCell": (2, 2),
    "GRUCell": (2, 2),
    "SimpleCell": (2, 2),
    "RNN": (nnx.GRUCell(2, 2, **rngs()),),
    "Bidirectional": (nnx.RNN(nnx.GRUCell(2, 2, **rngs())),) * 2,
    "LinearGeneral": (2, 2),
    "Einsum": ("ab,bc->ac", (2, 2)),
    "LoRA": (2, 1, 2),
    "SpectralNorm": (nnx.Linear(2, 2, **rngs()),),
    "WeightNorm": (nnx.Linear(2, 2, **rngs()),),
}


def test_each_of_flaxs_layers_is_ported_or_named(tmp_path):
    ported = {type(twins[0]()).__name__ for twins in TWINS.values()} | {"ConvTranspose", "RMSNorm"}
    without_weights = {"Module", "Dict", "List", "RNNCellBase", "Dropout"}
    layers = {n for n, c in vars(nnx).items() if inspect.isclass(c) and issubclass(c, nnx.Module)}
    assert layers == ported | without_weights | {*REFUSED, "LoRALinear"}
    models = [getattr(nnx, name)(*arguments, **rngs()) for name, arguments in REFUSED.items()]
    for model in (*models, nnx.LoRALinear(2, 2, lora_rank=1, **rngs())):
        with pytest.raises(tensorhaul.UnsupportedError, match=type(model).__name__):
            tensorhaul.save(model, tmp_path / "m", convention="torch")


@pytest.mark.parametrize(
    "model",
    [
        T.LSTM(2, 2),
        T.Bilinear(2, 2, 2),
        T.MultiheadAttention(2, 1, add_bias_kv=True),
        T.utils.parametrizations.weight_norm(T.Linear(2, 2)),
        P.GRU(2, 2),
    ],
)
def test_the_others_layers_that_flax_lacks_are_named(model, tmp_path):
    with pytest.raises(tensorhaul.UnsupportedError, match="cannot be ported"):
        tensorhaul.save(model, tmp_path / "m", convention="flax")
    with pytest.raises((tensorhaul.UnsupportedError, ValueError), match=r"cannot be ported|where"):
        tensorhaul.load_into(model, model.state_dict(), convention="flax")


@pytest.mark.parametrize(
    "build",
    [
        lambda rngs: nnx.Linear(2, 2, rngs=rngs),
        lambda rngs: nnx.Conv(2, 3, 5, rngs=rngs),
        lambda rngs: nnx.MultiHeadAttention(2, 4, rngs=rngs),
    ],
)
def test_stacked_layers_are_named(build, tmp_path):
    stack = nnx.vmap(lambda key: build(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 4))
    with pytest.raises(tensorhaul.UnsupportedError, match="kernel' cannot be ported"):
        tensorhaul.save(stack, tmp_path / "m", convention="torch")


def test_another_number_of_heads_is_refused():
    with pytest.raises(ValueError, match=r"out.kernel.*\(2, 4, 8\).*\(4, 2, 8\)"):
        tensorhaul.load_into(
            T.MultiheadAttention(8, 4), tensorhaul.dumps(attention()), convention="flax"
        )


def test_a_flax_file_without_convention_gets_the_cure():
    with pytest.raises(tensorhaul.NoMatchError, match='convention="flax"'):
        tensorhaul.load_into(T.Linear(2, 2), tensorhaul.dumps(nnx.Linear(2, 2, **rngs())))
    with pytest.raises(ValueError, match="where flax has 'kernel'"):
        tensorhaul.load_into(T.Linear(2, 2), T.Linear(2, 2).state_dict(), convention="flax")


class Shared(nnx.Module):
    def __init__(self, seed):
        self.first = nnx.Linear(2, 2, rngs=nnx.Rngs(seed))
        self.again = self.first
        self.bare = jnp.full(2, seed)
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(seed))


def test_a_module_keeps_its_sharing_and_its_generators(tmp_path):
    model = Shared(1)
    tensorhaul.save(model, tmp_path / "m.safetensors")
    tensorhaul.save_state(model, tmp_path / "state")
    names = {"first.kernel", "first.bias", "again.kernel", "again.bias", "bare"}
    assert set(tensorhaul.load(tmp_path / "m.safetensors")) == names
    for source in ("m.safetensors", "state"):
        other = Shared(2)
        key = other.dropout.rngs.key[...]
        tensorhaul.load_into(other, tmp_path / source)
        assert other.again is other.first
        assert other.dropout.rngs.key[...] == key
        assert tensorhaul.dumps(other) == tensorhaul.dumps(model)


def test_an_abstract_module_takes_its_dtypes_and_shardings():
    model = nnx.Linear(4, 4, **rngs())
    abstract = nnx.eval_shape(lambda: nnx.Linear(4, 4, param_dtype=jnp.bfloat16, **rngs()))
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    abstract.kernel.set_value(jax.ShapeDtypeStruct((4, 4), jnp.bfloat16, sharding=sharding))
    tensorhaul.load_into(abstract, tensorhaul.dumps(model))
    assert abstract.kernel[...].sharding == sharding
    np.testing.assert_array_equal(abstract.kernel[...], model.kernel[...].astype(jnp.bfloat16))


def test_nested_parameters():
    def parameters(value):
        return {"params": {"dense": {"kernel": jnp.full((2, 3), value)}, "rest": [jnp.ones(1)]}}

    data = tensorhaul.dumps(core.freeze(parameters(2.0)))
    assert data == tensorhaul.dumps(parameters(2.0))
    assert list(tensorhaul.load(data)) == ["params.dense.kernel", "params.rest.0"]
    tensorhaul.load_into(target := parameters(0.0), data)
    assert (target["params"]["dense"]["kernel"] == 2).all()
    on_host = {"params": {"dense": {"kernel": np.zeros((2, 3), "f4")}}}
    tensorhaul.load_into(on_host, data, strict=False)
    assert tensorhaul.load(tensorhaul.dumps(on_host))["params.dense.kernel"].sum() == 12
    with pytest.raises(tensorhaul.UnsupportedError, match="frozen"):
        tensorhaul.load_into(core.freeze(parameters(0.0)), data)


def test_the_state_of_a_module():
    model = nnx.Linear(2, 2, **rngs())
    state = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(1)))
    tensorhaul.load_into(state, tensorhaul.dumps(nnx.state(model)))
    np.testing.assert_array_equal(state["kernel"][...], model.kernel[...])


@flax.struct.dataclass
class Pair:
    layer: nnx.Linear


class Unusual(nnx.Module):
    def __init__(self, seed):
        self.temperature = nnx.Param(float(seed))
        self.pair = nnx.data(Pair(nnx.Linear(2, 2, rngs=nnx.Rngs(seed))))


def test_no_variable_is_left_out():
    data = tensorhaul.dumps(Unusual(1))
    assert set(tensorhaul.load(data)) == {"temperature", "pair.layer.kernel", "pair.layer.bias"}
    tensorhaul.load_into(other := Unusual(2), data)
    assert tensorhaul.dumps(other) == data
    for kind in ("ref", "hijax"):
        with pytest.raises(tensorhaul.UnsupportedError, match="with_vars"):
            tensorhaul.dumps(nnx.with_vars(nnx.Linear(2, 2, **rngs()), **{kind: True}))


def test_linens_boxes_stay():
    parameters = {"dense": {"kernel": flax.linen.Partitioned(jnp.zeros((2, 3)), ("x", None))}}
    tensorhaul.load_into(parameters, {"dense.kernel": np.ones((2, 3), "f4")})
    assert parameters["dense"]["kernel"].value.sum() == 6


def test_an_abstract_model_under_a_mesh():
    def build():
        start = nnx.with_partitioning(nnx.initializers.zeros_init(), ("x", None))
        return nnx.Sequential(
            nnx.Linear(4, 4, kernel_init=start, **rngs()), nnx.Dropout(0.1, **rngs())
        )

    data = tensorhaul.dumps(nnx.Sequential(nnx.Linear(4, 4, **rngs())))
    with jax.set_mesh(mesh := jax.sharding.Mesh(jax.devices()[:2], ("x",))):
        model = nnx.eval_shape(build)
        with pytest.warns(RuntimeWarning, match="still have no values"):
            tensorhaul.load_into(model, data)
    assert model.layers[0].kernel[...].sharding.mesh == mesh
    assert tensorhaul.diff(tensorhaul.dumps(model), data).equal


def test_layouts_that_seem_wrong_are_warned_of():
    data = tensorhaul.dumps(T.Linear(2, 2, bias=False))
    with pytest.warns(UserWarning, match="its metadata says that it is torch's"):
        tensorhaul.load_into(T.Linear(2, 2, bias=False), data, convention="paddle")
    with pytest.warns(UserWarning, match="'kernel' would be transposed"):
        tensorhaul.load_into({"kernel": jnp.zeros((2, 2))}, data, rename={"weight": "kernel"})


def test_a_meta_batch_norm_gets_its_count():
    data = tensorhaul.dumps(nnx.BatchNorm(2, **rngs()))
    tensorhaul.load_into(model := T.BatchNorm1d(2, device="meta"), data, convention="flax")
    assert model.num_batches_tracked.item() == 0
