"""The folders of DeepSpeed, and of trainers that save a file for each rank, as those wrote them."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import tensorhaul
from tensorhaul import FormatError, UnsupportedError

import trainer_worker
from support import launching
from support.manual import run_examples
from support.shell import run
from trainer_worker import DEEPSPEED_RUNS, TOKENS, Net, llama, optimizer_of, whole

pytestmark = pytest.mark.xdist_group("trainers")
STEP = "global_step2"
ZERO = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def written_by(scenario, size, tmp_path_factory):
    folder = tmp_path_factory.mktemp(scenario)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        launching.run_ranks(size, trainer_worker.__file__, scenario, folder, warm="torch")
    return folder


@pytest.fixture(scope="module")
def deepspeed(tmp_path_factory):
    return written_by("with_deepspeed", 3, tmp_path_factory)


@pytest.fixture(scope="module")
def verl(tmp_path_factory):
    return written_by("with_fsdp", 2, tmp_path_factory)


@pytest.fixture(scope="module")
def meshes(tmp_path_factory):
    return written_by("with_meshes", 4, tmp_path_factory)


def assert_equal(found, expected):
    torch.testing.assert_close(
        {name: found[name] for name in expected}, dict(expected), atol=0, rtol=0
    )


@pytest.mark.parametrize("name", DEEPSPEED_RUNS)
def test_deepspeeds_model_has_the_master_weights(deepspeed, name):
    expected = torch.load(deepspeed / f"{name}.pt")
    untrained = Net().state_dict()
    for source in (deepspeed / name, deepspeed / name / STEP):
        found = tensorhaul.load(source, "torch")
        assert list(found) == list(untrained)
        assert found["head.weight"] is found["embed.weight"]
        assert_equal(found, expected["weights"] | {"offsets": untrained["offsets"]})
        assert_equal(found, expected.get("script", {}))
        if "stage0" not in name:
            assert_equal(found, {"frozen.weight": untrained["frozen.weight"].bfloat16()})
    part = tensorhaul.open(source, "torch").slice("conv.weight")[2:6, ::2]
    assert torch.equal(part, found["conv.weight"][2:6, ::2])
    assert tensorhaul.verify(deepspeed / name)


@pytest.mark.parametrize("name", DEEPSPEED_RUNS)
def test_a_deepspeed_run_moves_to_plain_torch(deepspeed, name):
    expected = torch.load(deepspeed / f"{name}.pt")
    is_zero = "stage0" not in name
    model = Net(freezes=is_zero)
    optimizer = optimizer_of(model, is_grouped=is_zero)
    state = tensorhaul.load_state(deepspeed / name, {"model": model, "optimizer": optimizer})
    assert (state["global_steps"], state["seen"]) == (2, 10)
    assert_equal(model.state_dict(), expected["weights"])
    trained = {key: optimizer.state[p] for key, p in model.named_parameters() if p.requires_grad}
    assert_equal({key: own["exp_avg"] for key, own in trained.items()}, expected["moments"])
    (steps,) = {float(own["step"]) for own in trained.values()}
    model(TOKENS).backward()
    optimizer.step()
    assert {float(own["step"]) for own in trained.values()} == {steps + 1}


@pytest.mark.parametrize("trainer", ["deepspeed", "verl"])
def test_a_llama_converts_to_a_folder_that_transformers_loads(request, tmp_path, trainer):
    folder = request.getfixturevalue(trainer)
    run("convert", folder / "llama", f"{tmp_path}/model/", "--dtype", "bfloat16")
    assert set(os.listdir(tmp_path / "model")) == {"config.json", "model.safetensors"}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert model.dtype is torch.bfloat16
    expected = torch.load(folder / "llama.pt")
    torch.testing.assert_close(model(TOKENS).logits.float(), expected, atol=0.02, rtol=0)
    tensorhaul.load_into(exact := llama(), folder / "llama")
    torch.testing.assert_close(exact(TOKENS).logits, expected)


def test_the_manuals_commands(deepspeed, verl, tmp_path):
    shutil.copytree(deepspeed / "llama", tmp_path / "deepspeed-run")
    shutil.copytree(verl / "llama", tmp_path / "global_step_100/actor")
    run_examples("docs/trainers.md", tmp_path)
    for result in ("from-deepspeed", "from-verl"):
        assert set(os.listdir(tmp_path / result)) == {"config.json", "model.safetensors"}


@pytest.mark.parametrize("trainer", ["deepspeed", "verl"])
def test_from_a_bucket(request, bucket, trainer):
    folder = request.getfixturevalue(trainer) / "llama"
    for file in filter(Path.is_file, folder.rglob("*")):
        bucket.put(f"run/{file.relative_to(folder)}", file.read_bytes())
    assert tensorhaul.diff(bucket.root + "run/", folder)
    assert (
        "config.json" in tensorhaul.convert(bucket.root + "run/", "out/", dry_run=True).side_files
    )


def test_a_model_beside_a_step_wins_unless_the_optimizer_is_wanted(deepspeed, tmp_path):
    folder = shutil.copytree(deepspeed / "stage3", tmp_path / "checkpoint-2")
    tensorhaul.save({"other": torch.ones(1)}, folder / "model.safetensors")
    with pytest.warns(UserWarning, match="may be older than the run's latest step"):
        assert list(tensorhaul.load(folder)) == ["other"]
    (folder / "trainer_state.json").write_text("{}")  # the Trainer saves both at once
    assert list(tensorhaul.load(folder)) == list(tensorhaul.load_state(folder)) == ["other"]
    into = {"model": (model := Net()), "optimizer": optimizer_of(model)}
    torch.save({"last_epoch": 2}, folder / "scheduler.pt")
    state = tensorhaul.load_state(folder, into)
    assert state["global_steps"] == state["scheduler"]["last_epoch"] == 2


def test_another_programs_file_of_deepspeeds_name_is_read_as_it_is(tmp_path):
    torch.save({"module": {"w": torch.ones(2)}}, tmp_path / "mp_rank_00_model_states.pt")
    assert list(tensorhaul.load(tmp_path)) == ["module.w"]


@pytest.mark.parametrize("name", ["stage2", "stage3"])
@pytest.mark.parametrize("fault", ["missing", "cut", "extra", "no step", "other sizes"])
def test_deepspeeds_faults_are_named(deepspeed, tmp_path, name, fault):
    folder = shutil.copytree(deepspeed / name, tmp_path / "run")
    file = folder / STEP / ZERO.format(1)
    named = file.name
    if fault == "missing":
        file.unlink()
    elif fault == "cut":
        file.write_bytes(file.read_bytes()[:-200])
    elif fault == "extra":
        shutil.copy(file, file.with_name(named := ZERO.format(3)))
    elif fault == "no step":
        (folder / "latest").write_text(named := "global_step9")
    else:
        shutil.copy(deepspeed / "llama" / STEP / file.name.removeprefix("bf16_"), file)
        named = "from one save"
    with pytest.raises((FormatError, FileNotFoundError), match=named):
        tensorhaul.load(folder)
    assert named in " ".join(tensorhaul.verify(folder).problems)


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("mp_rank_01_model_states.pt", "tensor"),
        ("layer_00-model_00-model_states.pt", "pipeline"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert"),
    ],
)
def test_other_parallelism_is_refused(deepspeed, tmp_path, file, kind):
    folder = shutil.copytree(deepspeed / "stage1", tmp_path / "run")
    (folder / STEP / file).touch()
    with pytest.raises(UnsupportedError, match=f"{kind}.* parallelism"):
        tensorhaul.load(folder)


def test_one_ranks_file_is_no_model(deepspeed, verl):
    stage3 = deepspeed / "stage3" / STEP / "zero_pp_rank_0_mp_rank_00_model_states.pt"
    for file in (stage3, verl / "llama/model_world_size_2_rank_1.pt"):
        with pytest.raises(UnsupportedError, match="pen the folder"):
            tensorhaul.load(file, select=["module.*", "model.*"][file != stage3])


def test_verls_state_moves_to_plain_torch(verl):
    optimizer = optimizer_of(model := llama())
    state = tensorhaul.load_state(verl / "llama", {"model": model, "optimizer": optimizer})
    moments = {name: optimizer.state[p]["exp_avg"] for name, p in model.named_parameters()}
    assert_equal(moments, torch.load(verl / "moments.pt"))
    assert [int(own["rng"]["cpu"]) for own in state["extra_state"]] == [0, 1]
    assert tensorhaul.verify(verl / "llama")


@pytest.mark.parametrize("fault", ["missing", "two sizes", "twice", "two steps"])
def test_verls_faults_are_named(verl, tmp_path, fault):
    folder = shutil.copytree(verl / "llama", tmp_path / "run")
    file = folder / "model_world_size_2_rank_1.pt"
    if fault == "missing":
        file.unlink()
    elif fault == "two sizes":
        shutil.copy(file, folder / "model_world_size_3_rank_2.pt")
    elif fault == "twice":
        shutil.copy(folder / "model_world_size_2_rank_0.pt", file)
    else:
        for rank in (0, 1):
            state = {"state": {0: {"step": torch.tensor(float(rank))}}}
            torch.save(state, folder / f"optim_world_size_2_rank_{rank}.pt")
    words = {"missing": file.name, "two sizes": r"\[2, 3\]", "twice": "hole"}.get(
        fault, "another step"
    )
    with pytest.raises((FormatError, FileNotFoundError), match=words):
        tensorhaul.load_state(folder)
    assert not tensorhaul.verify(folder)


def test_every_placement(meshes, tmp_path):
    files = sorted((meshes / "meshes").iterdir())
    listed = [shutil.copy(file, tmp_path / f"{-n}.pt") for n, file in enumerate(reversed(files))]
    for source in (meshes / "meshes", listed):
        found = tensorhaul.load(source, "torch")
        assert len(found) == 27
        assert_equal(found, {name: whole(len(tensor)) for name, tensor in found.items()})
    for name in ("Partial", "shard_order"):
        with pytest.raises(UnsupportedError, match=f"DTensor with .*{name}"):
            tensorhaul.load(meshes / "odd", select=name)


def test_the_pickles_of_the_oldest_torch():
    found = tensorhaul.load(Path(__file__).parents[1] / "data/ranks-of-torch-2.4", "torch")
    assert len(found) == 8
    assert_equal(found, {name: whole(len(tensor)) for name, tensor in found.items()})
