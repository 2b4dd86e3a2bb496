"""An option has one name and one meaning in every function that takes it."""

import inspect
import warnings

import numpy as np
import pytest

import tensorhaul
from tensorhaul import NoMatchError, Rank

from support import assert_same, floats
from support.shell import run

WEIGHTS = {"a.weight": floats(2, 3), "a.bias": floats(2), "b.weight": floats(3, 3)}


@pytest.fixture
def model(tmp_path):
    tensorhaul.save(WEIGHTS, f"{tmp_path}/model/", max_shard_size=1)
    return tmp_path / "model"


def filled(source, **options):
    target = {name: np.zeros_like(t) for name, t in tensorhaul.load(source, **options).items()}
    tensorhaul.load_into(target, source, **options)
    return target


def converted(source, **options):
    tensorhaul.convert(source, target := source.parent / "out.safetensors", **options)
    return tensorhaul.load(target)


def merged(source, **options):
    tensorhaul.merge([source, source], target := source.parent / "out.safetensors", **options)
    return tensorhaul.load(target)


READERS = {
    "load": tensorhaul.load,
    "stream": lambda source, **options: dict(tensorhaul.stream(source, **options)),
    "load_into": filled,
    "load_state": tensorhaul.load_state,
    "convert": converted,
    "merge": merged,
}
every_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


@every_reader
def test_select_exclude_and_rename(model, read):
    got = read(model, select="a.*", exclude="*.bias", rename={"^a": "c"})
    assert_same(got, {"c.weight": WEIGHTS["a.weight"]})


@every_reader
def test_exclude_may_name_what_select_leaves_out(model, read):
    assert list(read(model, select="a.*", exclude=["b.*", "a.bias"])) == ["a.weight"]


@every_reader
@pytest.mark.parametrize("options", [{"select": "x"}, {"exclude": "x"}, {"exclude": "*"}])
def test_picking_nothing_is_an_error(model, read, options):
    with pytest.raises(NoMatchError) as caught:
        read(model, **options)
    assert isinstance(caught.value, tensorhaul.Error)


@every_reader
def test_a_rule_that_changes_no_name_warns(model, read):
    with pytest.warns(UserWarning, match="rename 'x' changes no name"):
        assert_same(read(model, rename={"x": "y"}), WEIGHTS)


@every_reader
def test_variant(model, read):
    half = tensorhaul.load(model, dtype="float16")
    tensorhaul.save(half, model / "model.fp16.safetensors", max_shard_size=1)
    assert_same(read(model, variant="fp16"), half)
    assert_same(read(model, variant="ema"), WEIGHTS)


def test_variant_in_the_checks(model):
    tensorhaul.save({"w": floats(1)}, model / "model.fp16.safetensors")
    assert list(tensorhaul.open(model, variant="fp16")) == ["w"]
    assert tensorhaul.verify(model, variant="fp16").tensors == 1
    assert tensorhaul.diff(model, {"w": floats(1)}, variant="fp16").equal
    assert run("inspect", model, "--variant", "fp16", "--json")["total"]["tensors"] == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda model: tensorhaul.load(model, dtype={"x*": "f16"}),
        lambda model: tensorhaul.open(model, dtype={"x*": "f16"}),
        lambda model: tensorhaul.load(model, device={"x*": "cpu"}),
        lambda model: tensorhaul.load_state(model, framework="numpy", device={"x*": "cpu"}),
        lambda model: tensorhaul.load(model, split={"x*": 0}, group=Rank(0, 1)),
        lambda model: tensorhaul.load_into(dict(WEIGHTS), model, device={"x*": "cpu"}),
        lambda model: tensorhaul.dumps(WEIGHTS, dtype={"x*": "f16"}),
        lambda model: tensorhaul.dumps(iter(WEIGHTS.items()), dtype={"x*": "f16"}),
        lambda model: converted(model, dtype={"x*": "f16"}),
    ],
)
def test_a_pattern_that_matches_nothing_warns_once(model, call):
    with pytest.warns(UserWarning, match=r"'x\*' matches no tensor") as said:
        call(model)
    assert len(said) == 1


def test_one_set_of_rules_serves_several_selections(model, path):
    tensorhaul.save(WEIGHTS, path)
    for source in (model, path):
        with warnings.catch_warnings(action="error"):
            for read in (tensorhaul.load, converted, merged):
                read(source, select="b.*", rename={"^a": "c"}, dtype={"a.*": "f16"})


@pytest.mark.parametrize("flags", ["--rename x=y", "--dtype x=f16", "--transpose *.bias"])
def test_on_the_command_line_it_is_an_error(model, path, flags):
    assert flags.split()[0] in run("convert", model, path, *flags.split(), status=2)
    assert not path.exists()


def test_diff_takes_the_rules_of_a_conversion(model, path):
    rules = {"exclude": "*.bias", "rename": {"^": "net."}}
    tensorhaul.convert(model, path, **rules)
    assert tensorhaul.diff(model, path, **rules).equal
    assert tensorhaul.diff(model, path, select="a.w*", rename=rules["rename"]).compared == 1
    assert tensorhaul.diff(model, path, exclude=["*.bias", "b.*"], rename=rules["rename"]).equal
    more = tensorhaul.load(path) | {"net.a.extra": floats(1)}
    report = tensorhaul.diff(model, more, select="a.*", **rules)
    assert report.only_in_b == ["net.a.extra"]
    assert run("diff", model, path, "--rename", "^=net.", "--json", status=1)["only_in_a"] == [
        "net.a.bias"
    ]


@pytest.mark.parametrize("write", [converted, merged])
def test_transpose(model, write):
    got = write(model, transpose="c.*", rename={"^a": "c"})
    assert_same({"": got["c.weight"]}, {"": WEIGHTS["a.weight"].T})
    assert_same({"": got["b.weight"]}, {"": WEIGHTS["b.weight"]})


def test_a_dry_run_gives_the_plan(model, tmp_path):
    (model / "config.json").write_text("{}")
    seen, out = [], tmp_path / "out"
    plan = tensorhaul.convert(model, out, select="a.*", dtype="f16", dry_run=True)
    assert not out.exists()
    assert plan == tensorhaul.ConversionPlan(
        ["a.weight", "a.bias"], 16, {"F16": {"tensors": 2, "bytes": 16}}, ["config.json"]
    )
    assert tensorhaul.convert(model, out, select="a.*", dtype="f16", on_plan=seen.append) is None
    assert seen == [plan] and list(tensorhaul.load(out)) == plan.names


def test_convert_names_a_stream_and_its_format(tmp_path, path):
    tensorhaul.save(dict(sorted(WEIGHTS.items())), source := tmp_path / "s", format="pdiparams")
    options = {"source_format": "pdiparams", "names": iter("xyz"), "io": "direct"}
    tensorhaul.convert(source, path, **options)
    assert list(tensorhaul.load(path)) == list("xyz")
    assert tensorhaul.verify(source, names=["x", "y", "z"]).tensors == 3


def test_merge_averages_any_sources(model, path):
    doubled = {name: 2 * tensor for name, tensor in WEIGHTS.items()} | {"extra": floats(1)}
    tensorhaul.merge([model, doubled], path, weights=[0, 2], select="*.weight")
    assert_same(tensorhaul.load(path), {name: doubled[name] for name in ("a.weight", "b.weight")})
    tensorhaul.merge([model, doubled], path, exclude="extra")
    assert tensorhaul.load(path).keys() == WEIGHTS.keys()
    for options in ({"weights": [1, 2, 3]}, {"scale": 2}):
        with pytest.raises(ValueError, match="takes a number for each"):
            tensorhaul.merge([model, model], path, **options)


def test_a_keyword_has_one_default():
    """Two were released so. `verify` is on where damage would spread, and off in plain loads."""
    defaults = {}
    for name in tensorhaul.__all__:
        if inspect.isfunction(function := getattr(tensorhaul, name)):
            for keyword in inspect.signature(function).parameters.values():
                if keyword.kind is keyword.KEYWORD_ONLY:
                    defaults.setdefault(keyword.name, set()).add(repr(keyword.default))
    differing = {name for name, found in defaults.items() if len(found) > 1}
    assert differing == {"dedupe", "scale", "verify"}


def test_load_state_takes_a_part_of_a_run_under_other_names(tmp_path):
    import torch

    saved, model = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    tensorhaul.save_state({"a": saved, "b": torch.nn.Linear(2, 2), "step": 3}, tmp_path)
    state = tensorhaul.load_state(tmp_path, {"net": model}, exclude="b.*", rename={"^a": "net"})
    assert state == {"net": model, "step": 3} and torch.equal(model.weight, saved.weight)


def test_load_state_ports_each_model(tmp_path):
    import paddle
    import torch

    saved = paddle.nn.Sequential(paddle.nn.Linear(3, 3), paddle.nn.BatchNorm1D(3))
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    tensorhaul.save_state({"net": saved, "step": 3}, tmp_path)
    tensorhaul.load_state(tmp_path, into := {"net": model, "step": 0}, convention="paddle")
    assert into["step"] == 3 and np.array_equal(model[0].weight.detach().T, saved[0].weight)
    with pytest.raises(TypeError, match="put the model in `into`"):
        tensorhaul.load_state(tmp_path, convention="paddle")


def test_load_state_dequantises(tmp_path):
    import torch

    from support.quantized import fp8_codes, write_model

    tensors = {"l.weight": (codes := fp8_codes(4, 4)), "l.weight_scale": torch.tensor(0.5)}
    write_model(tmp_path, tensors, {"quant_method": "fp8"})
    layer = torch.nn.Linear(4, 4, bias=False)
    tensorhaul.load_state(tmp_path, {"l": layer}, dequantize=True)
    assert torch.equal(layer.weight, codes.float() / 2)
