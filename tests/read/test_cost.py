"""Work that must stay in step with the job, counted in bytes read and not in time."""

import fnmatch
import io

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import tensorhaul
from tensorhaul._cli import app

from support import assert_same, bytes_read, floats, sample


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("shape", "order"), [((16001, 2048), (1, 0)), ((150, 501, 401), (2, 0, 1))]
)
def test_a_permuted_tensor_is_read_a_few_times(tmp_path, path, shape, order):
    tensor = torch.arange(np.prod(shape), dtype=torch.int32).reshape(shape).permute(order)
    torch.save({"w": tensor}, source := tmp_path / "m.pt")
    for work, passes in (
        (lambda: tensorhaul.save(tensorhaul.open(source), path), 2),
        (lambda: tensorhaul.diff(source, path).equal, 3),
        (lambda: CliRunner().invoke(app, ["inspect", "--stats", str(source)]).exit_code == 0, 4),
    ):
        before = bytes_read()
        assert work() is not False
        assert bytes_read() - before < (passes + 0.2) * tensor.nbytes
    assert torch.equal(tensorhaul.load(path, "torch")["w"], tensor)


@pytest.mark.parametrize("dtype", ["F32", "F4", "F6_E2M3"])
@pytest.mark.parametrize(
    "index",
    [
        np.s_[:, :, [0, -1]],
        np.s_[:, [7, 0]],
        np.s_[[3, 0], :, 5:9],
        np.s_[[0, 3], [0, 7], [0, -1]],
        np.s_[1:, [0, 7, 3], 70_000::-9999],
        np.ix_([0, 3], [1, 7], [2, 99_999]),
    ],
)
def test_index_arrays_read_what_they_name(path, dtype, index):
    tensorhaul.save({"w": (array := sample(dtype, (4, 8, 200_000)))}, path)
    with tensorhaul.open(path, io="read") as checkpoint:
        before = bytes_read()
        part = checkpoint.slice("w")[index]
        assert bytes_read() - before < path.stat().st_size / 3.9
    assert_same({"": part}, {"": array[index]})


def test_column_views_of_one_storage_share_their_reads(tmp_path):
    views = dict(zip("abcdefgh", torch.randn(2048, 2048).chunk(8, 1), strict=True))
    torch.save(views, source := tmp_path / "m.pt")
    before = bytes_read()
    loaded = tensorhaul.load(source)
    assert bytes_read() - before < 2.5 * source.stat().st_size
    assert_same(loaded, views)


def test_a_diagonal_of_a_transposed_tensor():
    array = floats(300, 9000)
    torch.save({"w": torch.from_numpy(array).T}, file := io.BytesIO())
    part = tensorhaul.open(file.getvalue(), format="torch").slice("w")
    for index in (
        (np.arange(300) * 30, np.arange(300)),
        np.s_[[8999, 0, 0], :],
        np.s_[:, [5, 299]],
    ):
        assert np.array_equal(part[index], array.T[index])


@given(
    st.lists(st.text("ab.", min_size=1, max_size=6), min_size=1, unique=True),
    st.lists(st.text("ab.*?[]!", min_size=1, max_size=6), min_size=12, max_size=30, unique=True),
)
@pytest.mark.filterwarnings("ignore:.*matches no tensor")
def test_many_globs_match_as_each_would_alone(names, patterns):
    data = tensorhaul.dumps(dict.fromkeys(names, np.ones(1)))
    rule = {pattern: ("f2", "f4")[number % 2] for number, pattern in enumerate(patterns)}
    loaded = tensorhaul.load(data, dtype={key: np.dtype(value) for key, value in rule.items()})
    for name in names:
        first = next((p for p in patterns if fnmatch.fnmatchcase(name, p)), None)
        assert loaded[name].dtype == rule.get(name, rule.get(first, "f8"))
    if useful := [p for p in patterns if p not in names and fnmatch.filter(names, p)]:
        expected = [name for name in names if any(fnmatch.fnmatchcase(name, p) for p in useful)]
        assert list(tensorhaul.load(data, select=useful * 9)) == expected
