"""The weighted average of checkpoints."""

import numpy as np
import pytest

import tensorhaul
from tensorhaul._convert.averaging import average

from support import assert_same, floats
from support.shell import run

EXTREMES = np.array([-np.inf, np.inf, np.finfo("f4").min, 0.1, 1e-45, -0.0], "f4")


def merged(folder, arrays, weights):
    files = [folder / f"{number}.safetensors" for number in range(len(arrays))]
    for file, array in zip(files, arrays, strict=True):
        tensorhaul.save({"w": array}, file)
    run("merge", *files, folder / "out.safetensors", f"--weights={weights}")
    return tensorhaul.load(folder / "out.safetensors")


@pytest.mark.parametrize("weights", ["1,0,0", "1,1,1", "2,-1,0", "1,-1,1", "-1,3,-7", "0,5,2"])
def test_equal_values_stay_as_they_are(tmp_path, weights):
    assert_same(merged(tmp_path, [EXTREMES] * 3, weights), {"w": EXTREMES})


@pytest.mark.parametrize("weights", ["1,0", "0,1"])
def test_a_model_with_no_weight_contributes_nothing(tmp_path, weights):
    broken = np.array([np.nan, -np.inf, np.inf, np.nan, 1, 1], "f4")
    arrays = [EXTREMES if weight == "1" else broken for weight in weights.split(",")]
    assert_same(merged(tmp_path, arrays, weights), {"w": EXTREMES})


def test_the_first_model_gives_the_dtype_even_with_no_weight(tmp_path):
    arrays = [floats(5).astype("bfloat16"), floats(5, seed=1)]
    assert_same(merged(tmp_path, arrays, "0,1"), {"w": arrays[1].astype("bfloat16")})


@pytest.mark.parametrize("weights", [(1, 2, 3, 4), (1, -1, 2, 0), (-3, 1, -1, 1)])
def test_the_mean_is_numpys(tmp_path, weights):
    arrays = [floats(7, 3, seed=seed) for seed in range(4)]
    mean = merged(tmp_path, arrays, ",".join(map(str, weights)))["w"]
    np.testing.assert_allclose(mean, np.average(arrays, 0, weights), atol=1e-6)


def test_kept_names_are_the_first_models():
    def model(value):
        tensors = dict.fromkeys(["step", "w"], np.array(value, "f4"))
        return str(value), tensorhaul.open(tensors).lazy()

    mean = average([model(10), model(15)], [1, 1], keep={"step"})
    assert {name: tensor.read() for name, tensor in mean.items()} == {"step": 10, "w": 12.5}
