"""What `inspect` says of quantised weights."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import click
import msgspec

import tensorhaul
from tensorhaul import TensorInfo
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._cli import output
from tensorhaul._common.text.messages import count, for_shell, plural, printable, quote
from tensorhaul._common.values.dtypes import OtherDType
from tensorhaul._quantization import dequantized, stored_scales
from tensorhaul._quantization.layers import possible_plain_names


def as_stored(infos: list[TensorInfo], catalog: Catalog) -> list[TensorInfo]:
    """With the scheme in the place of a dequantised tensor's dtype, and its size in the file."""
    return [
        info
        if (kind := catalog.quantized.get(info.name)) is None
        else msgspec.structs.replace(info, dtype=OtherDType(kind.scheme), nbytes=kind.nbytes)
        for info in infos
    ]


def report(catalog: Catalog, chosen: list[str]) -> dict[str, Any]:
    """Empty if nothing is quantised."""
    try:
        with warnings.catch_warnings(action="ignore"):  # they are of values, and none is read
            view = dequantized(catalog, bool(stored_scales(catalog)) or None)
    except tensorhaul.Error as error:
        return {"problem": for_shell(error.args[0]).partition("; ")[0]}
    if not view.quantized:
        return _first_problem(view, catalog)
    names = set(chosen)
    for name in names.difference(view.tensors):  # a part stands for its weight
        names |= possible_plain_names(name).intersection(view.quantized)
    infos = as_stored([t.info() for name, t in view.tensors.items() if name in names], view)
    schemes: dict[str, list[TensorInfo]] = {}
    for info in infos:
        if info.name in view.quantized:
            schemes.setdefault(info.dtype.value, []).append(info)
    return _sums(infos) | {"schemes": {name: _sums(group) for name, group in schemes.items()}}


def _first_problem(view: Catalog, stored: Catalog) -> dict[str, Any]:
    """Why the first weight that looks quantised is not decoded, if there is one."""
    for name, tensor in view.tensors.items():
        if tensor.refusal is not None and tensor != stored.tensors.get(name):
            return {"problem": f"{quote(name)}: {tensor.refusal.cause.partition('; ')[0]}"}
    return {}


def _sums(infos: list[TensorInfo]) -> dict[str, Any]:
    parameters = sum(math.prod(info.shape) for info in infos)
    bits = 8 * sum(info.nbytes for info in infos) / (parameters or 1)
    return {"tensors": len(infos), "parameters": parameters, "bits_per_weight": round(bits, 4)}


def lines(found: dict[str, Any]) -> Iterator[str]:
    if "problem" in found:
        yield click.style("Quantised, and not decoded", bold=True)
        yield from output.wrapped(f"  {printable(found['problem'])}")
    elif found:
        yield click.style(f"Quantised: {found['bits_per_weight']:.2f} bits per weight", bold=True)
    for name, sums in found.get("schemes", {}).items():
        sizes = f"{plural(sums['tensors'], 'tensor')}, {count(sums['parameters'])} parameters"
        yield f"  {name}: {sizes}, {sums['bits_per_weight']:.2f} bits per weight"
