"""Orbax's checkpoints, as Orbax wrote them."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import tensorhaul

from support import assert_same, floats

pytestmark = [
    pytest.mark.xdist_group("orbax"),
    pytest.mark.filterwarnings("ignore::Warning:orbax", "ignore::Warning:asyncio"),
]
ARRAYS = {
    "a.w": floats(1500, 1000),
    "a.b": floats(3).astype("bfloat16"),
    "list.1": np.arange(4, dtype="i4"),
}
TREE = {
    "a": {"w": jnp.asarray(ARRAYS["a.w"]), "b": jnp.asarray(ARRAYS["a.b"])},
    "list": [None, ARRAYS["list.1"]],
    "step": 7,
    "name": "run",
    "nothing": {},
}


def saved(folder, tree=TREE, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(folder, tree)
    return folder


@pytest.mark.parametrize("use_ocdbt", [True, False])
@pytest.mark.parametrize("use_zarr3", [True, False])
def test_names_slices_and_nesting(tmp_path, use_ocdbt, use_zarr3):
    folder = saved(tmp_path / "tree", use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    with tensorhaul.open(folder) as checkpoint:
        assert_same({name: checkpoint[name] for name in ARRAYS}, ARRAYS)
        assert len(checkpoint) == len(ARRAYS)
        assert np.array_equal(
            checkpoint.slice("a.w")[1400:3:-7, [5, 1]], ARRAYS["a.w"][1400:3:-7, [5, 1]]
        )
    for source in (folder, tmp_path / "out"):
        state = tensorhaul.load_state(source)
        assert isinstance(state["a"]["w"], jax.Array)
        np.testing.assert_equal(jax.tree.map(np.asarray, state), jax.tree.map(np.asarray, TREE))
        tensorhaul.convert(folder, f"{tmp_path}/out/")
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["model.safetensors"]
    assert tensorhaul.verify(folder)


OPTIMIZER = optax.chain(optax.clip(1.0), optax.adamw(optax.linear_schedule(0.1, 0.01, 9)))


def begun():
    params = {"w": jnp.ones((3, 2)), "b": jnp.zeros(2)}
    return {"params": params, "opt_state": OPTIMIZER.init(params), "key": jax.random.key(0)}


def stepped(state):
    key, own = jax.random.split(state["key"])
    inputs = jax.random.normal(own, (4, 3))
    loss, gradients = jax.value_and_grad(lambda p: ((inputs @ p["w"] + p["b"]) ** 2).mean())(
        state["params"]
    )
    updates, opt_state = OPTIMIZER.update(gradients, state["opt_state"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return loss, {"params": params, "opt_state": opt_state, "key": key}


def test_a_managers_run_resumes_with_the_same_loss(tmp_path):
    state = begun()
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (8, 9, 10):
            _, state = stepped(state)
            manager.save(step, args=ocp.args.StandardSave(state))
    (tmp_path / "11.orbax-checkpoint-tmp-1").mkdir()
    resumed = tensorhaul.load_state(tmp_path, into=begun())
    assert jax.tree.structure(resumed) == jax.tree.structure(state)
    assert stepped(stepped(resumed)[1])[0] == stepped(stepped(state)[1])[0]
    assert tensorhaul.load_state(tmp_path / "9")["opt_state"][1][0]["count"] == 2


def test_several_items_and_an_nnx_module(tmp_path):
    layer = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    items = {"model": ocp.args.StandardSave(nnx.state(layer)), "data": ocp.args.JsonSave({"at": 5})}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(**items))
    other = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(1)))
    assert tensorhaul.load_state(tmp_path, into={"model": other})["data"] == {"at": 5}
    assert np.array_equal(other.layers[0].kernel[...], layer.layers[0].kernel[...])
    (tmp_path / "1/data/metadata").unlink()
    assert "'data' lacks" in tensorhaul.verify(tmp_path / "1").problems[0]


@pytest.mark.parametrize("use_ocdbt", [True, False])
@pytest.mark.parametrize("fault", ["missing", "cut"])
def test_lost_data_is_an_error_and_not_zeros(tmp_path, use_ocdbt, fault):
    folder = saved(tmp_path / "tree", use_ocdbt=use_ocdbt)
    file = max(filter(Path.is_file, folder.rglob("*")), key=lambda file: file.stat().st_size)
    if fault == "missing":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:-9000])
    with pytest.raises(tensorhaul.FormatError, match=r"'a\.w' cannot be read"):
        tensorhaul.load(folder, select="a.w")
    assert "a.w" in tensorhaul.verify(folder).damaged


def test_from_a_bucket(tmp_path, bucket):
    folder = saved(tmp_path / "tree")
    for file in filter(Path.is_file, folder.rglob("*")):
        bucket.put(f"run/3/{file.relative_to(folder)}", file.read_bytes())
    shutil.rmtree(folder)
    assert_same(tensorhaul.load(bucket.root + "run/", select="a.w"), {"a.w": ARRAYS["a.w"]})


def test_one_dict_at_two_places_of_into_gets_the_values_of_each(tmp_path):
    saved = {"params": {"w": jax.numpy.ones(1)}, "ema": {"w": jax.numpy.full(1, 7.0)}}
    tensorhaul.save_state(saved, tmp_path / "run")
    start = {"w": jax.numpy.zeros(1)}
    tensorhaul.load_state(tmp_path / "run", into=(state := {"params": start, "ema": start}))
    assert (state["params"]["w"], state["ema"]["w"]) == (1, 7)


def test_an_abstract_nnx_run_with_a_list_of_layers_and_a_generator(tmp_path):
    def build(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}

    run = build(1)
    run["optimizer"].update(run["model"], nnx.state(run["model"], nnx.Param))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", {key: nnx.state(part) for key, part in run.items()})
    tensorhaul.load_state(tmp_path / "run", into=(resumed := nnx.eval_shape(lambda: build(2))))
    tensorhaul.save_state(run, tmp_path / "old")
    tensorhaul.save_state(resumed, tmp_path / "new")
    assert tensorhaul.diff(tmp_path / "old", tmp_path / "new").equal

    model = build(2)["model"]
    tensorhaul.load_into(model, tmp_path / "run", select="model.*", rename={r"^model\.": ""})
    assert tensorhaul.dumps(model) == tensorhaul.dumps(run["model"])
