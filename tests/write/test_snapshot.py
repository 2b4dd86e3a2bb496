"""The memory that background saves copy their tensors to."""

import os

import numpy as np
import pytest

import tensorhaul
from tensorhaul._write import background, snapshot

from support import assert_same


def held_for_snapshots():
    return sum(map(len, background._idle_buffers[os.getpid()]._plain._blocks))


@pytest.mark.parametrize("parts", [1, 7])
def test_the_snapshots_memory_follows_the_states_size(path, parts, monkeypatch):
    monkeypatch.setattr(background, "_idle_buffers", {})
    for mib in (20, 21, 22, 39, 3, 0, 25):
        state = {str(n): np.arange((mib << 17) // parts + n) for n in range(parts)}
        tensorhaul.save(state, path, background=True, durable=False).result()
        assert_same(tensorhaul.load(path), state)
        assert mib - 1 < held_for_snapshots() / 2**20 <= max(mib * 9 / 8, mib + 2)


def test_an_iterators_tensors_share_memory_and_use_it_again(path, monkeypatch):
    def save(count):
        pairs = ((str(n), np.full(10_000, n)) for n in range(count))
        tensorhaul.save(pairs, path, background=True).result()
        assert [array[-1] for array in tensorhaul.load(path).values()] == list(range(count))

    monkeypatch.setattr(background, "_idle_buffers", {})
    save(100)
    assert held_for_snapshots() == 8 << 20
    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "_allocate", None)
        save(100)
    save(3)
    save(3)
    assert held_for_snapshots() == 2 << 20
