"""The rarer forms of torch's distributed checkpoints, and the folders of Accelerate."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import tensorhaul

from trainer_worker import TOKENS, Net, optimizer_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
WRITERS = {
    "plain": {},
    "zstd": {"_extensions": [ZStandard()]},
    "safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
}


def untied():
    model = Net()
    model.head.weight = torch.nn.Parameter(torch.rand(11, 7))
    model.zone, model.area = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)  # not in sorted order
    return model


def step(model, optimizer):
    optimizer.zero_grad()
    (loss := model(TOKENS)).backward()
    optimizer.step()
    return float(loss.detach())


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("form", WRITERS)
def test_a_run_resumes(tmp_path, form, is_flat):
    optimizer = optimizer_of(model := untied())
    step(model, optimizer)
    options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
    weights, moments = get_state_dict(model, optimizer, options=options)
    writer = dcp.FileSystemWriter(tmp_path, **WRITERS[form])
    dcp.save({"model": weights, "optim": moments}, storage_writer=writer)
    tensorhaul.load_state(tmp_path, into={"optim": copy.deepcopy(moments)})
    new = {"model": (other := untied()), "optim": optimizer_of(other)}
    tensorhaul.load_state(tmp_path, into=new)
    assert [step(*new.values()) for _ in "12"] == [step(model, optimizer) for _ in "12"]
    assert tensorhaul.verify(tmp_path)


@pytest.mark.parametrize("form", ["zstd", "safetensors"])
def test_damage_is_found(tmp_path, form):
    writer = dcp.FileSystemWriter(tmp_path, **WRITERS[form])
    dcp.save({"a": torch.rand(9, 9)}, storage_writer=writer)
    (file,) = tmp_path.glob("*.distcp")
    file.write_bytes(bytes(9) + file.read_bytes()[9:])
    with pytest.raises(tensorhaul.FormatError, match=file.name):
        tensorhaul.load(tmp_path)
    assert not tensorhaul.verify(tmp_path)


def test_a_compressed_tensor_with_strides(tmp_path):
    tensor = torch.rand(2, 3, 4, 5).bfloat16().contiguous(memory_format=torch.channels_last)
    dcp.save({"a": tensor}, storage_writer=dcp.FileSystemWriter(tmp_path, **WRITERS["zstd"]))
    assert torch.equal(tensorhaul.open(tmp_path, "torch").slice("a")[1, 1:], tensor[1, 1:])


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_accelerates_folder_is_one_state(tmp_path, safe_serialization):
    import accelerate

    def begun():
        optimizer = optimizer_of(model := untied())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, scheduler = accelerator.prepare(*begun().values())
    step(model, optimizer)
    scheduler.step()
    accelerator.save_state(tmp_path, safe_serialization=safe_serialization)
    state = tensorhaul.load_state(tmp_path, into=(new := begun()))
    assert "torch_manual_seed" in state["random_states_0"]
    assert new["scheduler"].last_epoch == 1
    resumed = [step(new["model"], new["optimizer"]) for _ in "12"]
    assert resumed == [step(model, optimizer) for _ in "12"]
    assert tensorhaul.load(tmp_path).keys() == model.state_dict().keys()


def test_a_model_beside_a_runs_steps_may_be_stale(tmp_path):
    tensorhaul.save({"w": torch.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / "latest").write_text("global_step6")
    assert list(tensorhaul.load(tmp_path)) == ["w"]
    (tmp_path / "global_step6").mkdir()
    with pytest.warns(UserWarning, match="older than the run's latest step, 'global_step6'"):
        tensorhaul.load(tmp_path)
