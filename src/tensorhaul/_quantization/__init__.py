"""Shows a quantised checkpoint's weights as their values. Its schemes are imported on first use."""

import re
from collections.abc import Iterable

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.patterns import Select, matches
from tensorhaul._read.scales import is_scale

# What schemes store in the place of a layer's weight, or beside it.
_OF_A_LAYER = re.compile(
    r"(?s)(.*\.|)(qweight|qzeros|scales|g_idx|(?:input|output|activation|pre_quant)_\w+"
    r"|weight_(?:packed|shape|g_idx|zero_point|global_scale|scale\w*)|weight\..+)"
)
_OF_A_PARAMETER = re.compile(r"(?s)(.+)_(scale_inv|scale|scales|blocks)")


def plain_name(name: str) -> str:
    """That of the weight which a stored tensor would be a part of."""
    if match := _OF_A_LAYER.fullmatch(name):
        return match[1] + "weight"
    return match[1] if (match := _OF_A_PARAMETER.fullmatch(name)) else name


def with_their_parts(select: Select) -> Select:
    """From a choice among plain names to one among stored names."""
    if select is None:
        return None

    def is_chosen(names: Iterable[str]) -> bool:
        return any(map(select, names)) if callable(select) else bool(matches(select, [*names])[0])

    return lambda name: is_chosen((name, plain_name(name)))


def stored_scales(catalog: Catalog) -> list[str]:
    return [name for name in catalog.tensors if is_scale(name, catalog.dtype_of)]


def dequantized(catalog: Catalog, wanted: bool | None, io: str = "read") -> Catalog:
    """By default, only GGUF's blocks are decoded."""
    has_blocks = any(file.table.blocks for file in catalog.files)
    if catalog.quantized or not (wanted or (wanted is None and has_blocks)):
        return catalog
    from tensorhaul._quantization import view

    catalog.spool_streams()
    return view.of_blocks(catalog, io) if has_blocks else view.of_scheme(catalog, io)
