"""Keeps the pickles of earlier releases loading. They name the modules that things were in."""

import sys

from tensorhaul._common.text import errors, messages
from tensorhaul._common.values import dtypes, tensors

# All that a pickle can ask of one of these is exported by the package itself.
_NOW_THE_PACKAGE = (
    *("_comparing", "_dtypes", "_engine", "_engine.ranks", "_engine.team", "_filling", "_install"),
    *("_loading", "_saving", "_tensors", "_text", "_verifying", "_read.lazy"),
)
# These also have what errors and `TensorInfo`s hold.
_MOVED = {
    "_common.dtypes": dtypes,
    "_common.errors": errors,
    "_common.messages": messages,
    "_common.tensors": tensors,
}


def register() -> None:
    package = sys.modules["tensorhaul"]
    for name, module in {**dict.fromkeys(_NOW_THE_PACKAGE, package), **_MOVED}.items():
        sys.modules[f"tensorhaul.{name}"] = module
