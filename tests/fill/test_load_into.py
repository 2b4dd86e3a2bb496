import types

import numpy as np
import pytest
import torch

import tensorhaul
from tensorhaul import UnsupportedError

from support import address, assert_same, floats, sample

ARRAYS = {"w": floats(600, 500), "n": sample("I32", (3,)), "s": floats(), "e": floats(0)}


def test_a_mapping_is_filled_in_place(framework, io, path):
    tensorhaul.save(ARRAYS, path)
    zeros = tensorhaul.dumps({name: np.zeros_like(array) for name, array in ARRAYS.items()})
    target = tensorhaul.load(zeros, framework, dtype={"w": "bf16"}, io="read")
    if framework in ("tensorflow", "mlx"):
        with pytest.raises(UnsupportedError, match="use `load`"):
            tensorhaul.load_into(target, path)
        return
    before = address(target["w"])
    assert tensorhaul.load_into(target, path, io=io) == tensorhaul.LoadReport([], [])
    assert_same(target, ARRAYS | {"w": ARRAYS["w"].astype("bfloat16")})
    assert address(target["w"]) == before or framework == "jax"  # whose arrays are replaced


def test_strided_and_mixed_targets():
    a = floats(4, 6)
    target = {
        "t": torch.zeros(6, 4).T,
        "n": np.zeros((8, 6), ">f8")[::2],
        "f4": np.zeros(4, "float4_e2m1fn"),
    }
    tensorhaul.load_into(
        target, tensorhaul.dumps({"t": a, "n": a, "f4": (f4 := sample("F4", (4,)))})
    )
    assert np.array_equal(target["t"], a) and np.array_equal(target["n"], a)
    assert target["f4"].tobytes() == f4.tobytes()


@pytest.mark.parametrize(
    ("changes", "error", "phrase"),
    [
        ({"extra": floats(1)}, KeyError, "it lacks 'extra'"),
        ({"n": None}, ValueError, "the target lacks 'n'"),
        ({"n": np.zeros(4, "i4")}, ValueError, r"shape \(3,\), but the target's has \(4,\)"),
        ({"n": np.zeros(3, "i2")}, ValueError, "I32, but the target's is I16"),
        ({"n": np.frombuffer(bytes(12), "i4")}, UnsupportedError, "read-only"),
        ({"n": torch.zeros(1, dtype=torch.int32).expand(3)}, UnsupportedError, "broadcast"),
        ({"n": [0, 0, 0]}, TypeError, "list"),
    ],
)
def test_nothing_changes_unless_all_fits(changes, error, phrase):
    target = {name: np.zeros_like(array) for name, array in ARRAYS.items()} | changes
    target = {name: tensor for name, tensor in target.items() if tensor is not None}
    with pytest.raises(error, match=phrase):
        tensorhaul.load_into(target, tensorhaul.dumps(ARRAYS))
    assert not target["w"].any()


def test_not_strict():
    target = {"s": np.zeros((), "f4"), "mine": np.ones(1)}
    report = tensorhaul.load_into(target, tensorhaul.dumps(ARRAYS), strict=False)
    assert (report.missing, report.unexpected) == (["mine"], ["w", "n", "e"])
    assert (target["s"], target["mine"]) == (ARRAYS["s"], 1)


def tied():
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
    )
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    return model


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dropped", [None, "0.weight", "2.weight"])
def test_modules_keep_their_ties(device, dropped):
    state = tied().state_dict()
    with torch.device(device):
        model = tied().half()
    data = tensorhaul.dumps({name: tensor for name, tensor in state.items() if name != dropped})
    assert not tensorhaul.load_into(model, data).missing
    assert model[2].weight is model[0].weight and isinstance(model[0].weight, torch.nn.Parameter)
    assert (model[0].bias.requires_grad, model[2].bias.requires_grad) == (True, False)
    assert_same(model.state_dict(), tensorhaul.load(tensorhaul.dumps(state), dtype="f16"))


def test_different_values_for_a_tie_are_refused():
    with pytest.raises(ValueError, match="differ, but are tied"):
        tensorhaul.load_into(
            tied(), tensorhaul.dumps(tied().state_dict() | {"2.weight": floats(3, 3)})
        )


def test_autograd_notices_the_change():
    model = torch.nn.Linear(2, 2)
    loss = model(torch.ones(2, requires_grad=True)).sum()
    tensorhaul.load_into(model, tensorhaul.dumps(model.state_dict()))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_entries_that_a_module_computes_go_back_through_it():
    class Counted(torch.nn.Linear):
        count = 0

        def get_extra_state(self):
            return torch.tensor(self.count)

        def set_extra_state(self, state):
            self.count = int(state)

    source, target = Counted(2, 2), Counted(2, 2)
    source.count = 7
    tensorhaul.load_into(target, tensorhaul.dumps(source.state_dict()))
    assert target.count == 7 and torch.equal(target.weight, source.weight)


def test_meta_tensors_in_a_mapping_and_buffers_that_nothing_fills():
    target = {"a": torch.empty(2, device="meta")}
    tensorhaul.load_into(target, tensorhaul.dumps({"a": floats(2)}))
    assert_same(target, {"a": floats(2)})
    module = torch.nn.Module()
    module.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    with pytest.warns(UserWarning, match="'table' are in no checkpoint"):
        tensorhaul.load_into(module, tensorhaul.dumps({}))
    assert module.table.is_meta


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "source", ["tiny", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.hub)]
)
def test_with_transformers(source, tmp_path):
    import transformers

    auto = transformers.AutoModelForCausalLM
    if source == "tiny":
        sizes = {
            "vocab_size": 999,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
        }
        config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
        model = auto.from_config(config)
    else:
        model = auto.from_pretrained(source)
    tokens, size = torch.arange(9)[None], sum(p.nbytes for p in model.parameters()) // 3
    expected = model(tokens).logits

    model.save_pretrained(tmp_path, max_shard_size=size)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    with torch.device("meta"):
        empty = auto.from_config(model.config)
    tensorhaul.load_into(empty, tmp_path)
    assert torch.equal(empty(tokens).logits, expected)

    tensorhaul.save(
        model.state_dict(), tmp_path, max_shard_size=size // 2, dedupe=True, checksums=True
    )
    assert torch.equal(auto.from_pretrained(tmp_path)(tokens).logits, expected)


def test_a_stored_tie_does_not_tie_the_target(path):
    tensorhaul.save(dict.fromkeys("ab", floats(4, 4)), path, dedupe=True)
    target = {name: torch.empty(4, 4, device="meta") for name in "ab"}
    tensorhaul.load_into(target, path)
    target["a"].zero_()
    assert np.array_equal(target["b"], floats(4, 4))


def test_scalars_are_refused_and_empty_parts_stay_tied():
    with pytest.raises(UnsupportedError, match="read-only"):
        tensorhaul.load_into({"s": np.float32(0)}, tensorhaul.dumps({"s": floats()}))
    target, data = dict.fromkeys("ab", floats(0, 4)), tensorhaul.dumps({"a": floats(3, 4)})
    assert not tensorhaul.load_into(target, data, split=0, group=tensorhaul.Rank(3, 4)).missing


def test_a_tie_compares_values_and_not_bits():
    target = dict.fromkeys("ab", np.zeros(2, "f4"))
    ones = np.ones(2, "f2")
    tensorhaul.load_into(target, tensorhaul.dumps({"a": ones, "b": ones.astype("f4")}))
    assert target["b"].tolist() == [1, 1]
    with pytest.raises(ValueError, match="differ, but are tied"):
        tensorhaul.load_into(target, tensorhaul.dumps({"a": ones, "b": ones.view("bfloat16")}))


def test_one_warning_names_every_overflow():
    target = {"a": np.zeros((2, 2), "f2"), "b": np.zeros((2, 2), "f2").T}
    target["c"] = torch.zeros(2, 2, dtype=torch.float16)
    with pytest.warns(tensorhaul.CastOverflowWarning, match="'a', 'b', 'c'") as caught:
        tensorhaul.load_into(target, tensorhaul.dumps(dict.fromkeys("abc", np.full((2, 2), 1e9))))
    assert len(caught) == 1


def test_a_load_that_matches_no_name_says_so():
    target = {"w": np.zeros(2, "f4")}
    unrelated = tensorhaul.dumps({"model.w": floats(2)})
    with pytest.warns(UserWarning, match="'model.w'.*Nothing was loaded"):
        report = tensorhaul.load_into(target, unrelated, strict=False)
    assert report == tensorhaul.LoadReport(["w"], ["model.w"])
    with pytest.raises(KeyError, match="fit better with rename="):
        tensorhaul.load_into(target, unrelated)
    with pytest.raises(KeyError, match="no name matches") as caught:
        tensorhaul.load_into(target, tensorhaul.dumps({"other": floats(2)}))
    assert "strict" not in str(caught.value)
    with pytest.raises(KeyError, match="pass strict=False"):
        tensorhaul.load_into(target, tensorhaul.dumps({"w": floats(2), "more": floats(2)}))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_paddle_casts_u16_as_bfloat16(dtype):
    import paddle

    values = np.array([1.5, -2, 0.25], "bfloat16")
    target = dict.fromkeys("ab", paddle.zeros([3], dtype))
    tensorhaul.load_into(target, tensorhaul.dumps({"a": values.view("u2"), "b": values}))
    assert target["a"].astype("float32").tolist() == [1.5, -2, 0.25]
    with pytest.raises(ValueError, match="differ, but are tied"):
        tensorhaul.load_into(target, tensorhaul.dumps({"a": values.view("u2"), "b": -values}))


def convolutional(device=None, lazy=False):
    nn = torch.nn
    if lazy:
        layers = nn.LazyConv1d(4, 3, device=device), nn.LazyBatchNorm1d(device=device)
        return nn.Sequential(*layers, nn.LazyLinear(2, device=device))
    return nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.Linear(5, 2))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_lazy_modules_take_the_stored_shapes(device):
    real, x = convolutional(), torch.from_numpy(floats(6, 3, 7))
    real(x)  # moves the running statistics
    model = convolutional(device, lazy=True).double()
    weight = model[0].weight
    tensorhaul.load_into(model, tensorhaul.dumps(real.state_dict()))
    assert_same(model.state_dict(), real.double().state_dict())
    assert (model[0].weight is weight) == (device == "cpu")
    assert type(model[0].weight) is torch.nn.Parameter
    assert type(model[1].running_mean) is torch.Tensor
    assert torch.equal(model(x.double()), real(x.double()))
    model(x.double()).sum().backward()
    assert model[0].weight.grad.shape == (4, 3, 3)


def test_lazy_tensors_stay_lazy_unless_they_are_filled():
    model, state = convolutional(lazy=True), convolutional().state_dict()
    for changes in ({"extra": floats(1)}, {"2.bias": sample("I32", (2,))}):
        with pytest.raises(ValueError, match="Nothing was changed"):
            tensorhaul.load_into(model, tensorhaul.dumps(state | changes))
        assert all(layer.has_uninitialized_params() for layer in model)
    data = tensorhaul.dumps({name: t for name, t in state.items() if name[0] != "2"})
    assert tensorhaul.load_into(model, data, strict=False).missing == ["2.weight", "2.bias"]
    assert [layer.has_uninitialized_params() for layer in model] == [False, False, True]


def test_lazy_tensors_are_tied_and_split_like_others():
    weight = torch.nn.UninitializedParameter()
    target = types.MappingProxyType({"a": weight, "b": weight})
    with pytest.raises(ValueError, match="has shape"):
        tensorhaul.load_into(target, tensorhaul.dumps({"a": floats(4, 3), "b": floats(3, 4)}))
    data = tensorhaul.dumps({"b": floats(4, 3)})
    tensorhaul.load_into(target, data, split=0, group=tensorhaul.Rank(1, 2))
    assert_same({"a": weight}, {"a": floats(4, 3)[2:]})


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("nest", [lambda layer: layer, torch.nn.Sequential])
def test_the_old_names_of_weight_norm(device, name, nest):
    old, x = nest(torch.nn.utils.weight_norm(torch.nn.Linear(3, 2), name)), torch.ones(3)
    with torch.device(device):
        model = nest(torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(3, 2), name))
    state = old.state_dict()
    half = {key: tensor for key, tensor in state.items() if not key.endswith("_v")}
    with pytest.raises(KeyError, match=f"{name}_g"):
        tensorhaul.load_into(model, tensorhaul.dumps(half))
    assert tensorhaul.load_into(model, tensorhaul.dumps(state)) == tensorhaul.LoadReport([], [])
    assert torch.equal(model(x), old(x))
    tensorhaul.load_into(model, tensorhaul.dumps(model.state_dict()))


def test_spectral_norm_loads_where_load_state_dict_does():
    kinds = torch.nn.utils.spectral_norm, torch.nn.utils.parametrizations.spectral_norm
    for kind in kinds:
        source, model = (kind(torch.nn.Linear(3, 2)).eval() for _ in range(2))
        tensorhaul.load_into(model, tensorhaul.dumps(source.state_dict()))
        assert torch.equal(model(torch.ones(3)), source(torch.ones(3)))
    old, new = (kind(torch.nn.Linear(3, 2)) for kind in kinds)
    with pytest.raises(RuntimeError, match="weight_orig"):
        new.load_state_dict(old.state_dict())
    with pytest.raises(KeyError, match="weight_orig"):
        tensorhaul.load_into(new, tensorhaul.dumps(old.state_dict()))


class Tabled(torch.nn.Module):
    """A real weight, and a meta buffer that `fill` is to compute."""

    def __init__(self, fill, dtype=torch.float32):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((3,), 7.0))
        self.register_buffer("table", torch.empty(3, dtype=dtype, device="meta"), persistent=False)
        self.fill, self.listed, self.resets = fill, [self.weight], 0

    def reset_parameters(self):
        self.resets += 1
        self.weight.normal_()
        self.weight.data = torch.zeros_like(self.weight)
        self.fill(self)


def load_nothing_into(model):
    """As a checkpoint of other tensors would, so that a change to the weights shows."""
    model.register_buffer("stored", torch.zeros(1))
    weights, random_state = list(model.parameters()), torch.get_rng_state()
    tensorhaul.load_into(model, tensorhaul.dumps({"stored": floats(1)}), strict=False)
    for before, after in zip(weights, model.parameters(), strict=True):
        assert after is before and after.tolist() == [7, 7, 7]
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    "table",
    [
        torch.tensor([0.0, 1.0, float("nan")]),
        torch.tensor([True, False, True]),
        torch.tensor([0, 1, 255], dtype=torch.uint8),
        torch.zeros(3, dtype=torch.bfloat16),
        torch.ones(3).to(torch.float8_e4m3fn),
    ],
)
@pytest.mark.parametrize("assigns", [False, True])
def test_an_initialiser_fills_its_buffer_and_nothing_else(table, assigns):
    def fill(module):
        values = torch.tensor(table.tolist())
        module.table = values if assigns else module.table.copy_(values)

    model = Tabled(fill, table.dtype)
    with torch.device("meta"):
        tensorhaul.load_into(model, tensorhaul.dumps({"weight": np.full(3, 7.0)}))
    assert_same({"table": model.table}, {"table": table})
    load_nothing_into(model := Tabled(fill, table.dtype))
    assert_same({"table": model.table}, {"table": table})
    assert model.resets == 0 and "table" not in model.state_dict()


@pytest.mark.parametrize(
    "fill",
    [
        lambda module: None,
        lambda module: module.table[:2].zero_(),
        lambda module: module.table.normal_(),
        lambda module: module.table.mul_(2),
        lambda module: module.table.fill_(2).mul_(module.weight),
        lambda module: module.table.fill_(2).mul_(module.no_such_attribute),
        lambda module: module.listed[0].zero_(),
        lambda module: setattr(module, "table", torch.ones(4)),
        lambda module: setattr(module, "table", None),
    ],
)
def test_a_buffer_whose_value_is_in_doubt_stays_meta(fill):
    model = Tabled(fill)
    with pytest.warns(UserWarning, match="'table' are in no checkpoint"):
        load_nothing_into(model)
    assert model.table.is_meta


def test_modules_further_up_fill_buffers_too():
    def nested(fill):
        return torch.nn.Sequential(torch.nn.Sequential(Tabled(fill)))

    model = nested(lambda module: None)
    model[0]._init_weights = lambda module: 1 / 0
    model._init_weights = lambda module: module.table.fill_(3)
    load_nothing_into(model)
    assert model[0][0].table.tolist() == [3, 3, 3]

    model = nested(lambda module: module.table.fill_(1))
    model[0]._init_weights = lambda module: module is model[0] and module[0].table.fill_(2)
    model._init_weights = lambda module: module.table.fill_(3)
    load_nothing_into(model)
    assert model[0][0].table.tolist() == [2, 2, 2]

    model = nested(lambda module: module.table.fill_(1))
    model.reset_parameters = lambda: model[0][0].table.fill_(2)
    with pytest.warns(UserWarning, match="'0.0.table'"):
        load_nothing_into(model)


def test_a_shared_buffer_stays_shared():
    model = torch.nn.Sequential(Tabled(lambda m: None), Tabled(lambda m: m.table.fill_(2)))
    model[0].table = model[1].table
    load_nothing_into(model)
    assert model[0].table is model[1].table and model[0].table.tolist() == [2, 2, 2]


def small_architectures():
    layers = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    layers["num_attention_heads"] = 2
    text = layers | {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": 50}
    return {
        # The buffer's module has a weight too, and torch's `reset_parameters`.
        "gemma": text,
        # Only an inner model's `_init_weights` knows the buffer.
        "gemma3": {"text_config": text, "vision_config": layers | {"image_size": 28}},
        # The outer model's `_init_weights` raises.
        "dia": {"encoder_config": text, "decoder_config": layers | {"cross_hidden_size": 32}},
        # A boolean mask.
        "gpt_neo": {"hidden_size": 32, "num_layers": 1, "attention_types": [[["local"], 1]]},
        # The module above fills the buffer.
        "falcon_h1": text | {"mamba_d_ssm": 32, "mamba_n_heads": 2},
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("architecture", small_architectures())
def test_transformers_built_on_the_meta_device_get_their_buffers(architecture):
    import transformers

    config = transformers.AutoConfig.for_model(architecture, **small_architectures()[architecture])
    real = transformers.AutoModel.from_config(config)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    tensorhaul.load_into(model, tensorhaul.dumps(real.state_dict()))
    assert_same(dict(model.named_buffers()), dict(real.named_buffers()))
    assert_same(model.state_dict(), real.state_dict())
