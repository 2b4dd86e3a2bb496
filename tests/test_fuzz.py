import os
import random

import pytest

import fuzzing

ROUNDS = int(os.environ.get("TENSORHAUL_TEST_MUTATIONS", 3000))


@pytest.mark.parametrize("name", fuzzing.TARGETS)
def test_mutated_input_gives_a_result_or_our_error(name):
    seeds, rng = fuzzing.seeds(name), random.Random(0)
    assert seeds and all(fuzzing.attempt(name, seed) for seed in seeds)
    refused = 0
    for _ in range(ROUNDS):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at, start = rng.randrange(len(data)), rng.randrange(len(data))
            piece = rng.choice(
                [rng.randbytes(1), b"\0", b"\xff", data[start : start + rng.randint(0, 9)]]
            )
            data[at : at + rng.choice([len(piece), len(piece), 0, 1])] = piece
        refused += not fuzzing.attempt(name, bytes(data))
    assert refused > ROUNDS // 20
