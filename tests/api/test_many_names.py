"""Ten times the usual names and patterns take ten times the work, counted in calls."""

import json
import re
import sys
import warnings

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import tensorhaul
from tensorhaul._common.text.regexes import Substitutions
from tensorhaul._convert.adapters.alpha_patterns import AlphaPatterns
from tensorhaul._convert.averaging import average

SIZES = [(70, 700), pytest.param((3_000, 30_000), marks=pytest.mark.slow)]


def work_of(call):
    """Calls of Python and C functions. Compiling a pattern again, or trying it, is some of them."""
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    re.purge()
    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return count


def modules(count):
    return [f"model.layers.{n // 50}.experts.{n % 50}.up" for n in range(count)]


def weights(count):
    return {f"{module}.weight": np.ones((2, 2), "f4") for module in modules(count)}


def load_with(options):
    def prepare(count, folder):
        data = tensorhaul.dumps(weights(count))
        globs = [f"*.[l]{module[7:]}.[w]*" for module in modules(count)]
        return lambda: tensorhaul.load(data, **options(globs))

    return prepare


def substitute(count, folder):
    rules = [(re.compile(rf"^{re.escape(module)}\.(\w+)"), r"\1") for module in modules(count)]
    return lambda: list(map(Substitutions(rules), weights(count)))


def average_two(count, folder):
    models = [(name, tensorhaul.open(weights(count)).lazy()) for name in "ab"]
    return lambda: average(models, [1, 1])


def merge_with(settings, *, is_tied=False, saved=None):
    def prepare(count, folder):
        base = weights(count)
        if is_tied:
            base = dict.fromkeys(base, np.ones((2, 2), "f4"))
        own = {f"{m}.lora_{x}.weight": np.ones((2, 2), "f4") for m in modules(count) for x in "AB"}
        own |= {saved(name): np.ones((2, 2), "f4") for name in base if saved}
        tensorhaul.save(own, folder / "adapter_model.safetensors")
        config = {"task_type": "CAUSAL_LM", **settings(modules(count))}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        return lambda: tensorhaul.merge_lora(base, folder)

    return prepare


def alphas(key):
    return merge_with(lambda names: {"alpha_pattern": dict.fromkeys(map(key, names), 4)})


CASES = {
    "select": load_with(lambda globs: {"select": globs}),
    "dtype": load_with(lambda globs: {"dtype": dict.fromkeys(globs, "float16")}),
    "device": load_with(lambda globs: {"device": dict.fromkeys(globs, "cpu")}),
    "split": load_with(lambda g: {"split": dict.fromkeys(g, 0), "group": tensorhaul.Rank(0, 2)}),
    "substitutions": substitute,
    "average": average_two,
    "alphas by name": alphas(str),
    "anchored alphas": alphas(lambda name: f"^{name}"),
    "escaped alphas": alphas(re.escape),
    "modules to save": merge_with(lambda names: {"modules_to_save": names}, saved=str),
    "renamed modules": merge_with(lambda names: {}, saved=lambda n: n.replace("layers", "blocks")),
    "ties": merge_with(lambda names: {}, is_tied=True),
}


@pytest.mark.heavy
@pytest.mark.parametrize("sizes", SIZES, ids=["hundreds", "tens of thousands"])
@pytest.mark.parametrize("case", CASES)
def test_work_grows_with_the_names_alone(tmp_path, case, sizes):
    with warnings.catch_warnings(action="ignore"):
        CASES[case](10, tmp_path)()  # imports are calls too
        few, many = (work_of(CASES[case](count, tmp_path)) for count in sizes)
    assert many < 13 * few


NAMES = st.lists(st.text("ab.1", min_size=1, max_size=6), min_size=5, max_size=10)
PIECES = [*"aabb1..^$|*?+", r"\.", r"\d", r"\x61", "{0,1}", "[a.]", "[]|]", "(a|b)", "(?!b)", "ab"]
REGEXES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)


def valid(patterns):
    for pattern in patterns:
        try:
            yield re.compile(pattern)
        except re.error:
            continue


@given(NAMES, st.lists(REGEXES, min_size=20, max_size=30))
def test_many_alphas_match_as_pefts_do(names, patterns):
    from peft.utils.other import get_pattern_key

    keys = {regex.pattern: number for number, regex in enumerate(valid(patterns))}
    ours = AlphaPatterns(keys, -1)
    assert list(map(ours.of, names)) == [keys.get(get_pattern_key(keys, n), -1) for n in names]


@given(NAMES, st.lists(REGEXES, min_size=20, max_size=30))
def test_many_substitutions_act_as_each_would_in_turn(names, patterns):
    regexes = [*valid(patterns), re.compile("B", re.IGNORECASE), re.compile("(?i)A")]
    assume(len(regexes) > 8)
    rules = [(regex, ["a", "", "1", "b."][number % 4]) for number, regex in enumerate(regexes)]
    ours = Substitutions(rules)
    used = set()
    for name in names:
        expected = name
        for number, (regex, replacement) in enumerate(rules):
            before = expected
            expected = regex.sub(replacement, expected)
            if expected != before:
                used.add(number)
        assert ours(name) == expected
    unused = [regex.pattern for number, regex in enumerate(regexes) if number not in used]
    assert ours.unused() == unused
