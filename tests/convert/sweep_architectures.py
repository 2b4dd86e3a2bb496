"""Merges four kinds of adapter into every architecture of the installed transformers.

Run it with `make sweep-merges`, or with words such as `causal/llama` for only those architectures.
It fails if a result is wrong, or if fewer than 95% of the architectures are right in every case.
"""

import collections
import multiprocessing
import sys
import tempfile
import warnings
from pathlib import Path

import transformers

import tensorhaul

from support.architectures import ADAPTERS, FAMILIES, NotBuiltError, check_merge, model_types


def outcome_of(family, model_type, adapter, folder):
    try:
        has_run = check_merge(family, model_type, adapter, folder)
    except NotBuiltError as error:
        return "not built", str(error)
    except (tensorhaul.Error, ValueError) as error:
        return "refused", str(error)
    except Exception as error:
        return "wrong", repr(error)
    return "right", "" if has_run else "weights only"


def outcomes_of(architecture):
    with tempfile.TemporaryDirectory() as folder:
        return architecture, [outcome_of(*architecture, each, Path(folder)) for each in ADAPTERS]


def main(words):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    architectures = [(family, name) for family in FAMILIES for name in model_types(family)]
    chosen = [each for each in architectures if not words or {each[0], "/".join(each)} & set(words)]
    cases = collections.Counter()
    totals = collections.Counter()
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=40) as pool:
        for architecture, outcomes in pool.imap_unordered(outcomes_of, chosen):
            for adapter, (outcome, detail) in zip(ADAPTERS, outcomes, strict=True):
                cases[outcome] += 1
                cases["right, by its weights only"] += detail == "weights only"
                print(
                    f"{outcome}: {'/'.join(architecture)}, {adapter}: {detail[:400]!r}", flush=True
                )
            found = [outcome for outcome, _ in outcomes]
            totals[next(o for o in ("wrong", "refused", "right", "not built") if o in found)] += 1
    print(f"transformers {transformers.__version__}\narchitectures: {totals}\ncases: {cases}")
    return bool(totals["wrong"]) or totals["right"] < 0.95 * (totals["right"] + totals["refused"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
