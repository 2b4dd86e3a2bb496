"""Pickles with text that is not Unicode, or with placeholders for their weights."""

import numpy as np
import paddle
import pytest
import torch
import torch.distributed.checkpoint as dcp

import tensorhaul

from support.shell import run

pytestmark = pytest.mark.filterwarnings("ignore")

ODD = "a\udcffb"
SPELLED = r"a\udcffb"


def state_of(tensor):
    values = {"path": ODD, ODD + "key": 1, "list": [ODD, {ODD: 2}], "long": ODD * 9000}
    return {"w": tensor([1.0]), ODD: tensor([2.0]), "inner": {ODD: tensor([3.0])}, **values}


def with_torch(**options):
    def write(folder):
        torch.save(state_of(torch.tensor), folder / "c.pt", **options)
        return folder / "c.pt"

    return write


def with_paddle(**options):
    def write(folder):
        paddle.save(state_of(paddle.to_tensor), str(folder / "c.pdparams"), **options)
        return folder / "c.pdparams"

    return write


def distributed_torch(folder):
    dcp.save(state_of(torch.tensor), checkpoint_id=folder / "c", no_dist=True)
    return folder / "c"


def distributed_paddle(folder):
    state = state_of(paddle.to_tensor)
    tensors = {key: state[key] for key in ("w", ODD, "inner")}
    paddle.distributed.save_state_dict(tensors, str(folder / "c"))
    return folder / "c"


WRITERS = {
    "torch": with_torch(),
    "torch, protocol 4": with_torch(pickle_protocol=4),
    "torch, before 1.6": with_torch(_use_new_zipfile_serialization=False),
    "torch, distributed": distributed_torch,
    "paddle": with_paddle(),
    "paddle, protocol 2": with_paddle(protocol=2),
    "paddle, distributed": distributed_paddle,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_lone_surrogate_stops_nothing(tmp_path, path, writer):
    source = WRITERS[writer](tmp_path)
    assert tensorhaul.verify(source)
    assert SPELLED in run("inspect", source)
    assert repr(SPELLED) in repr(run("inspect", "--json", source))
    run("convert", source, path)
    for file in (source, path):
        loaded = {name: array.tolist() for name, array in tensorhaul.load(file).items()}
        assert loaded == {"w": [1], SPELLED: [2], f"inner.{SPELLED}": [3]}
        state = tensorhaul.load_state(file)
        assert state["inner"][ODD].tolist() == [3]
        if writer != "paddle, distributed":  # which holds tensors alone
            assert (state["path"], state[ODD + "key"], state["list"]) == (ODD, 1, [ODD, {ODD: 2}])
            with tensorhaul.open(file) as checkpoint:
                assert checkpoint.metadata["path"] == SPELLED
                assert checkpoint.metadata["long"] == SPELLED * 9000


def deepspeed_file(folder, placeholder, stage=3, **options):
    """As DeepSpeed writes it, for a layer with a frozen bias and a tied weight."""
    shapes = {"weight": (5, 4), "bias": (5,), "tied": (5, 4)}
    module = {name: placeholder(shape) for name, shape in shapes.items()}
    state = {
        "module": module | {"mean": torch.ones(5), "unused": torch.empty(0)},
        "buffer_names": ["mean", "unused"],
        "param_shapes": [{"weight": torch.Size([5, 4])}],
        "frozen_param_shapes": {"bias": torch.Size([5])},
        "shared_params": {"tied": "weight"},
        "ds_config": {"zero_optimization": {"stage": stage}},
    }
    torch.save(state | options, file := folder / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    return file


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (0, {}),
        (1, {}),
        (0, {"ds_config": "ds_config.json"}),
        (0, {"param_shapes": None, "frozen_param_shapes": None, "shared_params": None}),
    ],
)
def test_zero_stage_3_placeholders_are_refused_where_asked_for(tmp_path, path, size, options):
    source = deepspeed_file(tmp_path, lambda shape: torch.ones(size), **options)
    checkpoint = tensorhaul.open(source)
    for name in ("module.weight", "module.bias", "module.tied"):
        assert "placeholder" in checkpoint.info[name].unreadable
        with pytest.raises(tensorhaul.UnsupportedError, match=rf"'{name}'.*Open the folder"):
            tensorhaul.load(source, select=name)
    model = torch.nn.ModuleDict({"module": torch.nn.Linear(4, 5)})
    for ask in (
        lambda: tensorhaul.load(source),
        lambda: list(tensorhaul.stream(source)),
        lambda: tensorhaul.load_state(source),
        lambda: tensorhaul.load_into(model, source, strict=False),
        lambda: tensorhaul.convert(source, path),
        lambda: tensorhaul.save(checkpoint, path),
        lambda: tensorhaul.save(checkpoint.lazy(), path),
        lambda: checkpoint.lazy()["module.weight"].read(),
        lambda: (checkpoint.lazy()["module.weight"] * 2).read(),
        lambda: checkpoint.slice("module.weight")[:],
    ):
        with pytest.raises(tensorhaul.UnsupportedError, match="placeholder"):
            ask()
    assert "Open the folder" in run("convert", source, path, "--select", "module.*", status=2)
    assert not path.exists()
    buffers = tensorhaul.load(source, select=["module.mean", "module.unused"])
    assert [array.shape for array in buffers.values()] == [(5,), (0,)]


def test_the_earlier_stages_have_whole_weights(tmp_path):
    loaded = tensorhaul.load(deepspeed_file(tmp_path, torch.ones, stage=2), select="module.*")
    assert np.array_equal(loaded["module.tied"], np.ones((5, 4)))
