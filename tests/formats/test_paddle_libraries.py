"""The steps of Paddle's trainers, and the files that its libraries look for.

`make test-integrations` has the same against PaddleFormers itself.
"""

import json

import numpy as np
import paddle
import pytest
import safetensors.numpy
import torch

import tensorhaul

from support import floats

pytestmark = pytest.mark.filterwarnings("ignore::Warning:paddle")


@pytest.fixture(autouse=True)
def fresh_names():
    """Paddle's `sharded_state_dict` takes only the first accumulators of a name."""
    with paddle.utils.unique_name.guard():
        yield


def new_run(dtype="float32"):
    model = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 4))
    for layer in model:
        start = paddle.nn.initializer.Assign(paddle.rand([4, 4]).astype(dtype))
        layer.weight = layer.create_parameter([4, 4], dtype=dtype, default_initializer=start)
    scheduler = paddle.optimizer.lr.StepDecay(0.1, 1, 0.5)
    optimizer = paddle.optimizer.AdamW(
        scheduler, parameters=model.parameters(), multi_precision=True
    )
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def step(run):
    loss = run["model"](paddle.to_tensor(floats(3, 4))).square().mean()
    loss.backward()
    run["optimizer"].step()
    run["optimizer"].clear_grad()
    run["scheduler"].step()
    return loss.item()


def save_step(run, folder, layout, label="np"):
    model = run["model"].sharded_state_dict()
    state = run["optimizer"].sharded_state_dict(model)
    masters = {name: state.pop(name) for name in list(state) if name.endswith(".w_0")}
    paddle.save(run["scheduler"].state_dict(), f"{folder}/scheduler.pdparams")
    paddle.save({"global_step": 1}, f"{folder}/trainer_state.bin")
    (folder / "saved_signal_0").write_text("1")
    if layout == "flex":
        parts = {"model_state": model, "optimizer_state": state, "master_weight": masters}
        for name, tensors in parts.items():
            paddle.distributed.save_state_dict(tensors, f"{folder}/{name}")
        return
    parts = {
        "model": model,
        "optimizer": {"/".join(name.rsplit(".", 1)): item for name, item in state.items()},
        "master_weights": {name[:-4]: item for name, item in masters.items()},
    }
    for stem, tensors in parts.items():
        file = f"{stem}-00001-of-00001.safetensors"
        tensors = {name: item.local_tensor for name, item in tensors.items()}
        tensorhaul.save(tensors, folder / file, metadata={"format": label})
        index = {"weight_map": dict.fromkeys(tensors, file), "master_weights": bool(masters)}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("layout", ["flex", "unified"])
def test_a_step_resumes_and_converts(tmp_path, layout):
    step(run := new_run())
    save_step(run, folder := tmp_path / "checkpoint-1", layout)
    if layout == "flex":  # the trainer writes no config there
        tensorhaul.convert(folder, f"{tmp_path}/pickled/", format="pdparams")
        assert (tmp_path / "pickled/model_state.pdparams").exists()
    (folder / "config.json").write_text("{}")
    tensorhaul.convert(folder, tmp_path / "model")
    assert {file.name for file in (tmp_path / "model").iterdir()} == {
        "config.json",
        "model.safetensors",
    }
    assert tensorhaul.diff(run["model"].state_dict(), tmp_path / "model").equal
    assert tensorhaul.load_state(folder).keys() == {"model", "optimizer", "scheduler"}
    assert tensorhaul.verify(folder).ok

    tensorhaul.load_state(folder, into={"model": (alone := new_run()["model"])})
    assert tensorhaul.diff(run["model"].state_dict(), alone.state_dict()).equal
    tensorhaul.load_state(folder, into=(resumed := new_run()))
    assert [step(resumed) for _ in range(3)] == [step(run) for _ in range(3)]


def test_a_model_that_stays_in_torchs_layout_gets_a_warning(tmp_path):
    step(run := new_run())
    save_step(run, tmp_path, "unified", label="pt")
    with pytest.warns(UserWarning, match="stored 'model' in torch's layout"):
        tensorhaul.load_state(tmp_path)


@pytest.mark.parametrize("layout", ["flex", "unified"])
def test_a_steps_master_weights(tmp_path, layout):
    run = new_run("float16")
    block = paddle.static.default_main_program().global_block()
    run["optimizer"]._create_accumulators(block, run["model"].parameters())
    for master in run["optimizer"]._master_weights.values():
        master.set_value(paddle.rand(master.shape))
    save_step(run, tmp_path, layout)
    tensorhaul.load_state(tmp_path, into=(resumed := new_run("float16")))
    saved, restored = (
        [each["optimizer"]._master_weights[layer.weight.name].tolist() for layer in each["model"]]
        for each in (run, resumed)
    )
    assert restored == saved


def model_folder(folder, tensors, **options):
    tensorhaul.save(tensors, f"{folder}/", **options)
    (folder / "config.json").write_text("{}")
    return folder


def test_pickles_get_the_names_that_paddles_libraries_look_for(tmp_path):
    layer = new_run()["model"]
    source = model_folder(tmp_path / "source", layer)
    out = tmp_path / "out"
    tensorhaul.convert(source, out, format="pdparams", max_shard_size=80)
    index = json.loads((out / "model_state.pdparams.index.json").read_text())
    assert index["weight_map"]["1.bias"] == "model_state-00002-of-00002.pdparams"
    for name, file in index["weight_map"].items():
        assert paddle.load(str(out / file))[name].tolist() == layer.state_dict()[name].tolist()
    assert tensorhaul.diff(source, out).equal
    tensorhaul.convert(source, out, format="pdparams")
    assert {file.name for file in out.iterdir()} == {"config.json", "model_state.pdparams"}


def test_a_layers_data_is_in_the_headers_order(tmp_path):
    layer = paddle.nn.Sequential(paddle.nn.Linear(3, 5), paddle.nn.Linear(16, 16))
    tensorhaul.save(layer, file := tmp_path / "m.safetensors")
    info = tensorhaul.open(file).info
    assert list(info) == list(layer.state_dict()) == sorted(info, key=lambda n: info[n].offset)


def test_the_label_follows_a_transpose(tmp_path):
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(4, 4), "fc": torch.nn.Linear(4, 4)})
    layer = paddle.nn.LayerDict({"embed": paddle.nn.Embedding(4, 4), "fc": paddle.nn.Linear(4, 4)})
    tensorhaul.save(model, tmp_path / "torch.safetensors")
    ported = tmp_path / "paddle.safetensors"
    tensorhaul.convert(tmp_path / "torch.safetensors", ported, transpose="fc.weight")
    assert safetensors.safe_open(ported, "np").metadata()["format"] == "np"
    tensorhaul.load_into(layer, ported)
    np.testing.assert_array_equal(layer["fc"].weight.numpy(), model["fc"].weight.detach().T)
    with pytest.warns(UserWarning, match="It is paddle's"):
        tensorhaul.load_into(model, ported)
    tensorhaul.convert(ported, tmp_path / "back.safetensors", transpose="fc.weight")
    assert (tmp_path / "back.safetensors").read_bytes() == (
        tmp_path / "torch.safetensors"
    ).read_bytes()


def test_a_few_transposed_matrices_are_no_port(tmp_path):
    tensors = {name: floats(2, 2) for name in "abc"}
    tensorhaul.save(tensors, tmp_path / "in", metadata={"format": "pt"})
    tensorhaul.convert(tmp_path / "in", tmp_path / "out", transpose="a")
    assert tensorhaul.open(tmp_path / "out").metadata == {"format": "pt"}
