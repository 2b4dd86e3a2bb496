import numpy as np
import pytest
import torch
import transformers

import tensorhaul
from tensorhaul import UnsupportedError

from support import address, assert_same, floats, sample

ARRAYS = {"w": floats(600, 500), "n": sample("I32", (3,)), "s": floats(), "e": floats(0)}


def test_a_mapping_is_filled_in_place(framework, io, path):
    tensorhaul.save(ARRAYS, path)
    zeros = tensorhaul.dumps({name: np.zeros_like(array) for name, array in ARRAYS.items()})
    target = tensorhaul.load(zeros, framework, dtype={"w": "bf16"}, io="read")
    if framework in ("jax", "tensorflow", "mlx"):
        with pytest.raises(UnsupportedError, match="use `load`"):
            tensorhaul.load_into(target, path)
        return
    before = address(target["w"])
    assert tensorhaul.load_into(target, path, io=io) == tensorhaul.LoadReport([], [])
    assert_same(target, ARRAYS | {"w": ARRAYS["w"].astype("bfloat16")})
    assert address(target["w"]) == before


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
