"""Paddle's own files, made by the real Paddle (3.3 and 3.0) and read back by it."""

import io
import itertools
import os
import pickle
import shutil

import numpy as np
import paddle
import pytest
from paddle.base import core

import tensorhaul
from tensorhaul import FormatError, UnsupportedError

from support import assert_same, floats, run_python, sample

CODES = ["F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8", "U8", "BOOL", "C64"]
ARRAYS = {f"{code}.{len(shape)}": sample(code, shape) for code in CODES for shape in [(), (3, 5)]}
CPU = paddle.CPUPlace()


def in_paddle(arrays):
    return tensorhaul.load(tensorhaul.dumps(arrays), "paddle")


def save_combined(tensors, path):
    dense = [tensor.get_tensor() for tensor in tensors.values()]
    core.save_combine_func(dense, list(tensors), str(path), True, False, False)


def test_a_combined_file_has_the_bytes_that_paddle_writes(tmp_path):
    arrays = dict(sorted((ARRAYS | {"f8": sample("F8_E4M3", (4,))}).items()))
    save_combined(in_paddle(arrays), theirs := tmp_path / "theirs.pdiparams")
    with pytest.warns(RuntimeWarning, match="names=sorted"):
        tensorhaul.save(dict(reversed(arrays.items())), ours := tmp_path / "ours.pdiparams")
    assert ours.read_bytes() == theirs.read_bytes()
    assert_same(tensorhaul.load(theirs, "paddle", names=list(arrays)), arrays)
    positional = tensorhaul.load(theirs)
    assert_same(positional, {str(i): array for i, array in enumerate(arrays.values())})
    tensorhaul.save(iter(positional.items()), memory := io.BytesIO(), format="pdiparams")
    assert memory.getvalue() == theirs.read_bytes()
    with pytest.raises(FormatError, match="left over"):
        tensorhaul.load(theirs, names=["only"])


def test_single_variables_and_folders_of_them(tmp_path):
    arrays = {"fc.b_0": sample("I64", (3,)), "fc.w_0": floats(4, 3)}
    for name, tensor in (tensors := in_paddle(arrays)).items():
        core.save_func(tensor.get_tensor(), name, str(tmp_path / "theirs" / name), True, False)
    assert_same(tensorhaul.load(tmp_path / "theirs", format="pdiparams"), arrays)
    with tensorhaul.open(tmp_path / "theirs" / "fc.w_0", format="pdiparams", dtype="f16") as one:
        assert np.array_equal(one.slice("fc.w_0")[1:3], arrays["fc.w_0"][1:3].astype("f2"))

    ours = f"{tmp_path}/ours/"
    tensorhaul.save(tensors | {"t": tensors["fc.w_0"].T}, ours, format="pdiparams", dtype="f16")
    for name, expected in (("t", arrays["fc.w_0"].T.astype("f2")), ("fc.b_0", arrays["fc.b_0"])):
        target = paddle.zeros([1])
        core.load_func(ours + name, -1, [], False, dense := target.get_tensor(), CPU)
        assert_same({name: np.array(dense)}, {name: expected})
    for tensors, options, error in (
        ({"new": floats(1), "t": floats(1)}, {"overwrite": False}, FileExistsError),
        ({"../out": floats(1)}, {}, ValueError),
        ({}, {}, ValueError),
    ):
        with pytest.raises(error):
            tensorhaul.save(tensors, ours, format="pdiparams", **options)
    assert sorted(os.listdir(ours)) == ["fc.b_0", "fc.w_0", "t"]


def test_what_a_tensor_stream_refuses(tmp_path):
    path = tmp_path / "m.pdiparams"
    tensorhaul.save({"a": floats(2, 3)}, path)
    good = path.read_bytes()
    for size in range(len(good)):
        with pytest.raises(FormatError, match=r"cut off|empty"):
            tensorhaul.load(good[:size], format="pdiparams")
    with pytest.raises(FormatError, match="left over"):
        tensorhaul.load(good + b"xx", format="pdiparams")
    with_levels = paddle.base.create_lod_tensor(floats(3, 1), [[1, 2]], CPU)
    wide = paddle.to_tensor(np.ones(2, complex))
    for dense, phrase in ((with_levels, "LoD"), (wide.get_tensor(), "complex128")):
        core.save_func(dense, "a", str(path), True, False)
        with pytest.raises(UnsupportedError, match=phrase):
            tensorhaul.load(path)
    with pytest.raises(ValueError, match="nothing to save"):
        tensorhaul.save({}, tmp_path / "none.pdiparams")
    with pytest.raises(ValueError, match="dedupe"):
        tensorhaul.save(ARRAYS, path, dedupe=True)


EXPORT = """
import sys, numpy as np, paddle, tensorhaul

class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = paddle.nn.Sequential(*[paddle.nn.Linear(4, 4) for _ in range(12)])
        self.norm = paddle.nn.BatchNorm1D(4)
        self.register_buffer("shift", paddle.arange(4), persistable=False)

    def forward(self, x):
        return self.norm(self.layers(x)) + self.shift.astype("float32")

model, x, prefix = Model(), paddle.rand([2, 4]), sys.argv[1]
model.eval()
paddle.jit.save(model, prefix, input_spec=[paddle.static.InputSpec([None, 4])])
stored = tensorhaul.load(prefix + ".pdiparams")
assert all(np.array_equal(stored[p.name], p.numpy()) for p in model.parameters())

weight = model.layers[10].weight
weight.set_value(stored[weight.name] * 2)
stored[weight.name] *= 2
tensorhaul.save(dict(reversed(stored.items())), prefix + ".pdiparams")
print(np.allclose(paddle.jit.load(prefix)(x).numpy(), model(x).numpy(), atol=1e-6))
"""


@pytest.mark.parametrize(("pir", "program"), [("1", "m.json"), ("0", "m.pdmodel")])
def test_an_exported_model_runs_with_rewritten_parameters(tmp_path, pir, program):
    (script := tmp_path / "export.py").write_text(EXPORT)
    folder, environment = tmp_path / "out", os.environ | {"FLAGS_enable_pir_api": pir}
    code = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    assert run_python(code, folder / "m", env=environment).endswith("True")
    stored = tensorhaul.load(folder)
    assert len(stored) == 29 and (folder / program).exists()

    for changed in (dict(list(stored.items())[1:]), tensorhaul.load(folder, dtype="f16")):
        with pytest.raises(ValueError, match=f"do not fit .*{program}"):
            tensorhaul.save(changed, folder / "m.pdiparams")
        tensorhaul.save(changed, tmp_path / "other.pdiparams")
        shutil.copy(folder / program, tmp_path / program.replace("m.", "other.", 1))
        with pytest.raises(FormatError, match="disagrees"):
            tensorhaul.load(tmp_path / "other.pdiparams")
        (tmp_path / program.replace("m.", "other.", 1)).unlink()


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_reads_what_paddle_save_writes(tmp_path, protocol, io):
    arrays = ARRAYS | {"empty": floats(0, 2), "large": floats(300, 200)}
    tensors = in_paddle(arrays)
    state = tensors | {"transposed": tensors["large"].T}
    paddle.save(state, path := str(tmp_path / "m.pdparams"), protocol=protocol)
    expected = arrays | {"transposed": arrays["large"].T}
    assert_same(tensorhaul.load(path, io=io), expected)
    with tensorhaul.open(path, "paddle", io=io) as checkpoint:
        assert_same(tensorhaul.load(tensorhaul.dumps(checkpoint)), expected)
        assert_same(
            {"": checkpoint.slice("transposed")[5:9, ::-3]}, {"": arrays["large"].T[5:9, ::-3]}
        )


def test_nested_state_and_plain_values(tmp_path):
    layer = paddle.nn.Linear(2, 2)
    optimizer = paddle.optimizer.Adam(
        paddle.optimizer.lr.StepDecay(0.5, 3), parameters=layer.parameters()
    )
    layer(paddle.ones([1, 2])).sum().backward()
    optimizer.step()
    paddle.save(state := optimizer.state_dict(), path := str(tmp_path / "m.pdopt"))
    with pytest.warns(UserWarning, match="'LR_Scheduler.last_epoch'.* not tensors"):
        assert_same(tensorhaul.load(path), {k: v for k, v in state.items() if k != "LR_Scheduler"})
    assert tensorhaul.open(path).metadata["LR_Scheduler.last_lr"] == "0.5"

    nested = {
        "a": {"w": layer.weight},
        "b": [layer.bias],
        "dense": layer.bias.get_tensor(),
        "n": np.int8(3),
    }
    paddle.save(nested, path)
    with tensorhaul.open(path) as checkpoint:
        assert_same(dict(checkpoint), {"a.w": layer.weight, "b.0": layer.bias, "dense": layer.bias})
        assert checkpoint.metadata == {"n": "3"}
    paddle.save(layer.weight, path)
    assert_same(tensorhaul.load(path), {"tensor": layer.weight})


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_large_parameter_in_pieces(tmp_path, protocol):
    whole = floats(40, 500)
    record = {"w": {"OriginShape": whole.shape, "slices": ["w@@.0", "w@@.1"]}}
    state = {
        "w@@.0": whole.ravel()[:9000],
        "w@@.1": whole.ravel()[9000:],
        "UnpackBigParamInfor@@": record,
    }
    (path := tmp_path / "m.pdparams").write_bytes(pickle.dumps(state, protocol))
    assert_same(tensorhaul.load(path), paddle.load(str(path)))


def test_a_model_goes_to_safetensors_and_back(tmp_path):
    source, target = (paddle.nn.TransformerEncoderLayer(8, 2, 16, 0.0) for _ in range(2))
    first, middle, last = (
        str(tmp_path / name) for name in ("a.pdparams", "b.safetensors", "c.pdparams")
    )
    paddle.save(source.state_dict(), first)
    code = """
        for name in ("paddle", "torch", "jax", "tensorflow", "mlx"):
            sys.modules[name] = None
        for source, target in zip(sys.argv[1:], sys.argv[2:]):
            tensorhaul.save(tensorhaul.open(source), target)
    """
    run_python(code, first, middle, last)
    assert target.set_state_dict(paddle.load(last)) == ([], [])
    x = paddle.rand([1, 3, 8])
    assert np.array_equal(source(x).numpy(), target(x).numpy())


def test_paddle_loads_ours(tmp_path):
    arrays = ARRAYS | {"empty": floats(0, 2), "名": floats(3, 2).T}
    tensorhaul.save(iter(arrays.items()), path := str(tmp_path / "m.pdparams"))
    assert_same(paddle.load(path), arrays)
    assert_same(tensorhaul.load(path), arrays)
    assert all(info.offset % 64 == 0 for info in tensorhaul.open(path).info.values())
    for code in ("F8_E4M3", "U16", "U32"):
        with pytest.raises(UnsupportedError, match=code):
            tensorhaul.save({"a": sample(code, (1,))}, path)
    with pytest.warns(RuntimeWarning, match="'step' is left out"):
        tensorhaul.save(arrays, path, metadata={"step": "1", "format": "pd"})


@pytest.mark.parametrize("step", range(3))
@pytest.mark.parametrize("fault", [OSError, KeyboardInterrupt])
def test_a_failed_rename_of_a_variable_is_undone(tmp_path, monkeypatch, step, fault):
    tensorhaul.save(old := {"a": floats(1), "c": floats(2)}, tmp_path, format="pdiparams")
    real, steps = os.replace, itertools.count()

    def replace(source, target):
        if os.path.dirname(target) == str(tmp_path) and next(steps) == step:
            raise fault
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(fault):
        tensorhaul.save(dict.fromkeys("abc", floats(3)), tmp_path, format="pdiparams")
    assert sorted(os.listdir(tmp_path)) == ["a", "c"]
    assert_same(tensorhaul.load(tmp_path, format="pdiparams"), old)


def test_a_killed_save_of_variables_is_cleaned_up_and_modes_are_kept(tmp_path):
    tensorhaul.save(old := {"a": floats(1)}, tmp_path, format="pdiparams")
    (tmp_path / "a").chmod(0o640)
    code = """
        with tensorhaul.Writer(sys.argv[1], format="pdiparams") as writer:
            writer.add("a", np.ones(5))
            os._exit(9)
    """
    run_python(code, tmp_path, returncode=9)
    assert_same(tensorhaul.load(tmp_path, format="pdiparams"), old)
    tensorhaul.save(old, tmp_path, format="pdiparams")
    assert os.listdir(tmp_path) == ["a"] and (tmp_path / "a").stat().st_mode & 0o777 == 0o640


INFERENCE = """
import sys, numpy as np, paddle
from paddle import static

paddle.enable_static()
y = static.nn.fc(x := static.data("x", [None, 3], "float32"), 2)
runner = static.Executor(paddle.CPUPlace())
runner.run(static.default_startup_program())
for name, options in (
    ("plain", {}), ("frozen", {"trainable": False}), ("apart", {"separate_parameters": True})
):
    static.save_inference_model(f"{sys.argv[1]}/{name}/m", [x], [y], runner, **options)
"""


@pytest.mark.parametrize(("pir", "program"), [("1", "m.json"), ("0", "m.pdmodel")])
def test_every_kind_of_inference_model(tmp_path, pir, program):
    run_python(INFERENCE, tmp_path, env=os.environ | {"FLAGS_enable_pir_api": pir})
    expected = tensorhaul.load(old := tmp_path / "plain")
    assert list(expected) == ["fc_0.b_0", "fc_0.w_0"]
    (old / program).rename(old / "__model__")
    (old / "m.pdiparams").rename(old / "__params__")
    for folder in ("plain", "apart"):
        (tmp_path / folder / "README").write_text("notes")
        (tmp_path / folder / "_SUCCESS").touch()
    for source in (old, old / "__params__", tmp_path / "frozen", tmp_path / "apart"):
        for format in (None, "pdiparams"):
            assert_same(tensorhaul.load(source, format=format), expected)
    (tmp_path / "apart/fc_0.w_0").write_bytes(b"")
    with pytest.raises(FormatError, match=r"fc_0\.w_0.*empty"):
        tensorhaul.load(tmp_path / "apart")


def test_an_export_fills_a_layer_by_the_names_in_its_info(tmp_path):
    (script := tmp_path / "export.py").write_text(
        "import sys, paddle\n"
        "layer = paddle.nn.Linear(3, 2)\n"
        "paddle.jit.save(layer, sys.argv[1], input_spec=[paddle.static.InputSpec([None, 3])])\n"
    )
    code = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    run_python(code, tmp_path / "m", env=os.environ | {"FLAGS_enable_pir_api": "0"})
    stored, layer = tensorhaul.load(tmp_path), paddle.nn.Linear(3, 2)
    assert list(stored) == ["linear_0.b_0", "linear_0.w_0"]
    tensorhaul.load_into(layer, tmp_path)
    assert np.array_equal(layer.weight.numpy(), stored["linear_0.w_0"])
