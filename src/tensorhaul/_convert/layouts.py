"""What a conversion that transposes says of its result's layout."""

from collections.abc import Mapping

import msgspec

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._convert.weights import Weights
from tensorhaul._formats import annotations
from tensorhaul._write.facts import Facts

_TRANSPOSED = {"torch": "paddle", "paddle": "torch"}
_LABELS = {"torch": "pt", "paddle": "np"}  # the `format` that each one's libraries accept


def after_transposing(
    weights: Weights, source: Catalog, metadata: dict[str, str], given: Mapping[str, str] | None
) -> tuple[Facts, dict[str, str]]:
    """The facts, and the metadata to write unless the caller has `given` some.

    Transposing most of a model's matrices ports it between torch and Paddle. Fewer are a repair.
    """
    label = (given or {}).get("format")
    layout = "paddle" if label == "np" else annotations.labelled_convention(given)
    if layout is None and weights.is_ported:
        layout = _TRANSPOSED.get(source.layout() or "")
    if layout is None:
        return weights.facts, metadata
    facts = msgspec.structs.replace(weights.facts, convention=layout)
    return facts, metadata | {"format": _LABELS[layout]}
