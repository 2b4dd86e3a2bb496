"""Each shape of expression costs about its necessary work. Work is counted, and never timed."""

import functools
import json
import types

import numpy as np
import pytest

import tensorhaul
from tensorhaul import concatenate, stack
from tensorhaul._common.expression import TILE, size_of
from tensorhaul._compute import evaluation, tiling
from tensorhaul._compute.arithmetic import Product

from support import bytes_read, floats

RANK = 8


@pytest.fixture(
    scope="module",
    params=[(16_500, 512), pytest.param((32_000, 4096), marks=pytest.mark.slow)],
    ids=["tall", "full size"],
)
def tall(request, tmp_path_factory):
    """An embedding, with a DoRA adapter for it."""
    rows, columns = request.param
    folder = tmp_path_factory.mktemp("tall")
    array = floats(rows, columns)
    tensorhaul.save({"embed.weight": array}, folder / "base.safetensors")
    parts = {
        "embed.lora_embedding_A": floats(RANK, rows, seed=1) / 8,
        "embed.lora_embedding_B": floats(columns, RANK, seed=2) / 8,
        "embed.lora_magnitude_vector": floats(columns, seed=3) * 100,
    }
    tensorhaul.save(parts, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"use_dora": True}))
    with tensorhaul.open(folder / "base.safetensors", io="read") as checkpoint:
        lazy = checkpoint.lazy()["embed.weight"]
        yield types.SimpleNamespace(lazy=lazy, array=array, folder=folder, parts=parts)


@pytest.fixture
def work(monkeypatch):
    """Lists of the sizes of the steps that ran, of their multiplications, and of those planned."""
    counts = types.SimpleNamespace(steps=[], multiplications=[], planned=[])
    with_joint_reads = evaluation.with_joint_reads
    unfold = tiling.unfold

    def running(*arguments):
        nodes = with_joint_reads(*arguments)
        for node in nodes.values():
            counts.steps.append(size_of(node.grid))
            if isinstance(node.expression, Product) and len(node.inputs) == 2:
                counts.multiplications.append(size_of(node.grid) * len(node.expression.inner))
        return nodes

    def planning(*arguments):
        nodes = unfold(*arguments)
        counts.planned.append(len(nodes))
        return nodes

    monkeypatch.setattr(evaluation, "with_joint_reads", running)
    monkeypatch.setattr(tiling, "unfold", planning)
    return counts


def ones(*shape):
    return np.ones(shape, "f4")


def join(parts, axis):
    return (np.concatenate if isinstance(parts[0], np.ndarray) else concatenate)(parts, axis)


def centred(x):
    return x - ones(1, x.shape[0]) @ x / x.shape[0]


def heads(x):
    width = x.shape[1] // 32
    return [x[:, head * width : (head + 1) * width] for head in range(32)]


def projected(x):
    basis = floats(x.shape[0], 4, seed=1) / 128
    return x - basis @ (basis.T @ x)


# Each with the passes over the file that it takes. Saving a transpose adds one over a copy.
EXPRESSIONS = {
    "column sums": (lambda x: ones(x.shape[0]) @ x, 1),
    "row sums": (lambda x: x @ ones(x.shape[1]), 1),
    "row sums of a transpose": (lambda x: x.T @ ones(x.shape[0]), 1),
    "one long dot product": (lambda x: x.reshape(-1) @ x.reshape(-1), 2),
    "centred columns": (centred, 2),
    "centred columns, transposed": (lambda x: centred(x).T, 3),
    "divided by a total": (lambda x: x / (ones(x.shape[0]) @ (x * x) @ ones(x.shape[1])), 2),
    "nested products": (projected, 2),
    "a product after a plain part": (lambda x: join([x[:4096], centred(x)], 0), 2.3),
    "reordered heads": (lambda x: join(heads(x)[::-1], 1), 1),
    "a sum of heads": (lambda x: sum(heads(x)), 1),
    # Its reads go through the gaps between the halves of rows, for each block of the result.
    "a Gram matrix": (lambda x: x.T @ x, 8),
}


def assert_close(result, expected):
    assert result.shape == expected.shape
    assert np.abs(result - expected).max() <= 2e-3 * np.abs(expected).max()


@pytest.mark.heavy
@pytest.mark.parametrize("route", ["read", "save"])
@pytest.mark.parametrize("case", EXPRESSIONS)
def test_a_long_axis_takes_a_few_passes(tall, work, path, case, route):
    build, passes = EXPRESSIONS[case]
    lazy = build(tall.lazy)
    before = bytes_read()
    result = lazy.read() if route == "read" else tensorhaul.save({"x": lazy}, path)
    assert bytes_read() - before < (passes + 0.2) * tall.array.nbytes
    assert max(work.steps) <= TILE
    assert sum(work.steps) < 16 * tall.array.size
    assert sum(work.multiplications) < 16 * tall.array.size
    assert sum(work.planned) < 20 * len(work.steps)
    result = result if route == "read" else tensorhaul.load(path)["x"]
    assert_close(result, build(tall.array.astype("f8")))


@pytest.mark.heavy
@pytest.mark.parametrize("adapters", [1, 12])
def test_dora_on_an_embedding_costs_the_same_for_each_adapter(tall, work, path, adapters):
    down, up, magnitude = tall.parts.values()
    merged = {"embed.weight": tall.lazy}
    expected = tall.array
    for _ in range(adapters):
        merged = tensorhaul.merge_lora(merged, tall.folder)
        expected = expected + down.T @ up.T
        expected *= magnitude / np.linalg.norm(expected, axis=0)
    tensorhaul.save(merged, path)
    assert max(work.steps) <= TILE
    assert sum(work.multiplications) <= 4 * adapters * RANK * tall.array.size
    assert_close(tensorhaul.load(path)["embed.weight"], expected)


def test_a_slice_of_a_product_makes_only_its_part(tall):
    product = tall.lazy @ floats(tall.array.shape[1], 2048)
    before = bytes_read()
    assert product[100:2148].read().shape == (2048, 2048)
    assert bytes_read() - before < 2.2 * tall.array[:2048].nbytes


@pytest.mark.heavy
def test_terms_that_are_used_twice_are_not_all_held_in_full_tiles(work):
    terms = [tensorhaul.open({"x": floats(512, 1024)}).lazy()["x"] * n for n in range(100)]
    mean = sum(terms) / 100
    variance = sum((term - mean) * (term - mean) for term in terms)
    assert_close(variance.read(), floats(512, 1024) ** 2 * np.arange(100).var() * 100)
    assert 100 * max(work.steps) <= 16 * TILE


MANY = {
    "a chain of sums": (sum, sum),
    "a chain of joins": (
        lambda parts: functools.reduce(lambda *pair: concatenate(pair), parts),
        np.concatenate,
    ),
    "a join": (concatenate, np.concatenate),
    "a stack along the last axis": (lambda p: stack(p, -1), lambda p: np.stack(p, -1)),
}


@pytest.mark.heavy
@pytest.mark.parametrize("case", MANY)
def test_many_parts_take_a_few_steps_each(work, case):
    ours, numpys = MANY[case]
    arrays = {str(n): floats(16, 512, seed=n) for n in range(1500)}
    parts = list(tensorhaul.open(tensorhaul.dumps(arrays)).lazy().values())
    assert_close(ours(parts).read(), numpys(list(arrays.values())))
    assert len(work.steps) < 3 * len(parts)
    assert sum(work.steps) < 3 * len(parts) * 16 * 512
    assert sum(work.planned) < 10 * len(parts)


def test_a_chain_of_transposes(path):
    lazy = tensorhaul.open(tensorhaul.dumps({"x": floats(2, 3)})).lazy()["x"]
    for _ in range(3001):
        lazy = lazy.T
    tensorhaul.save({"x": lazy}, path, dtype="float64")
    assert np.array_equal(tensorhaul.load(path)["x"], floats(2, 3).T)
