"""`rename=`, `select=` on `load_into`, and the advice for names that do not fit."""

import re

import pytest
import torch

import tensorhaul

from support import assert_same, floats

ARRAYS = {"enc.a": floats(2, 4), "enc.b": floats(3), "head": floats(2)}
DATA = tensorhaul.dumps(ARRAYS)


def test_rules_apply_in_order_and_see_the_right_names():
    options = {"select": "enc.*", "rename": {r"^enc\.": "x.", r"x\.(a)": r"\1\1"}}
    expected = {"aa": ARRAYS["enc.a"].astype("f2"), "x.b": ARRAYS["enc.b"]}
    assert_same(tensorhaul.load(DATA, dtype={"aa": "f16"}, **options), expected)
    assert_same(dict(tensorhaul.stream(DATA, dtype={"aa": "f16"}, **options)), expected)


def test_a_function_may_leave_a_name_out():
    loaded = tensorhaul.load(DATA, rename={"head": "h"}.get)
    assert_same(loaded, {"h": ARRAYS["head"]})


def test_ties_survive(path):
    tensorhaul.save(dict.fromkeys("abc", floats(2)), path, dedupe=True)
    loaded = tensorhaul.load(path, rename={"b": "x", "c": "y"}.get)
    assert list(loaded) == ["x", "y"] and loaded["x"] is loaded["y"]


@pytest.mark.parametrize(
    ("rename", "error", "words"),
    [
        ({r"\..": ""}, ValueError, "'enc.a' and 'enc.b' would both be named 'enc'"),
        ({"(": ""}, ValueError, "not a valid rule"),
        ({"a": r"\3"}, ValueError, "not a valid rule"),
        (len, TypeError, "must be a string"),
        ("a=b", TypeError, "regular expressions"),
    ],
)
def test_bad_rules(rename, error, words):
    with pytest.raises(error, match=words):
        tensorhaul.load(DATA, rename=rename)


def network():
    layers = {"body": torch.nn.Linear(3, 5), "norm": torch.nn.LayerNorm(5)}
    return torch.nn.ModuleDict({"h": torch.nn.ModuleList([torch.nn.ModuleDict(layers)])})


@pytest.mark.parametrize(
    ("stored", "wanted", "beside"),
    [
        ("module.", "", {}),
        ("_orig_mod.module.", "", {}),
        ("", "transformer.", {}),
        ("bert.", "model.", {}),
        ("model_state_dict.", "", {"optimizer.state.0.exp_avg": floats(5, 3)}),
    ],
)
def test_the_advice_can_be_pasted(stored, wanted, beside):
    state = network().state_dict()
    data = tensorhaul.dumps({stored + name: tensor for name, tensor in state.items()} | beside)
    model = torch.nn.ModuleDict({wanted[:-1]: network()}) if wanted else network()
    with pytest.raises(tensorhaul.NoMatchError) as caught:
        tensorhaul.load_into(model, data)
    advice = re.search(r"(select=.*)?rename=\{.*\}", str(caught.value))[0]
    tensorhaul.load_into(model, data, **eval(f"dict({advice})"))
    assert_same(model.state_dict(), {wanted + name: tensor for name, tensor in state.items()})


def test_a_shape_that_fits_transposed_is_named():
    with pytest.raises(ValueError, match="would fit transposed"):
        tensorhaul.load_into({"enc.a": floats(4, 2)}, DATA, select="enc.a")
