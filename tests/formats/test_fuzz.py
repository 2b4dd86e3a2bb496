import os
import random

import pytest

import fuzzing

ROUNDS = int(os.environ.get("TENSORHAUL_TEST_MUTATIONS", 3000))
OF_FOLDERS = ("zero2", "zero3", "rank_files", "orbax")  # each attempt reads several files


@pytest.mark.parametrize("name", fuzzing.TARGETS)
def test_mutated_input_gives_a_result_or_our_error(name):
    if name == "orbax":
        pytest.importorskip("tensorstore")  # the lowest versions are tested without the extras
    rounds = ROUNDS // 15 if name in OF_FOLDERS else ROUNDS
    seeds, rng = fuzzing.seeds(name), random.Random(0)
    assert seeds and all(fuzzing.attempt(name, seed) for seed in seeds)

    def blindly(original):
        data = bytearray(original or b" ")
        for _ in range(rng.randint(1, 3)):
            at, start = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
            piece = rng.choice(
                [rng.randbytes(1), b"\0", b"\xff", data[start : start + rng.randint(0, 9)]]
            )
            data[at : at + rng.choice([len(piece), len(piece), 0, 1])] = piece
        return bytes(data)

    inputs = (fuzzing.mutate(name, rng.choice(seeds), rng, blindly) for _ in range(rounds))
    assert sum(not fuzzing.attempt(name, data) for data in inputs) > rounds // 50


@pytest.mark.parametrize("file", sorted(fuzzing.DATA.glob("findings/*")), ids=lambda f: f.name)
def test_what_the_fuzzer_found_is_refused(file):
    assert not fuzzing.attempt(file.name.partition("-")[0], file.read_bytes())
