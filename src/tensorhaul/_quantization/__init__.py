"""Shows a quantised checkpoint's weights as their values. Its schemes are imported on first use."""

import warnings

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.text.messages import printable, quote
from tensorhaul._common.text.patterns import Globs, Select
from tensorhaul._quantization.layers import possible_plain_names
from tensorhaul._read.scales import is_scale


def with_their_parts(select: Select) -> Select:
    """From a choice among plain names to one among stored names."""
    if select is None:
        return None
    if callable(select):
        return lambda name: any(map(select, possible_plain_names(name)))
    exact = set(select)
    globs = Globs(list(exact))
    return lambda name: any(
        plain in exact or globs.matching(plain) for plain in possible_plain_names(name)
    )


def stored_scales(catalog: Catalog) -> list[str]:
    return [name for name in catalog.tensors if is_scale(name, catalog.dtype_of)]


def lacking_parts(catalog: Catalog) -> dict[str, str]:
    """For each quantised weight that lacks a part which its config asks for: a sentence on that."""
    from tensorhaul._quantization import config, view

    models = config.by_file(catalog)
    if all(model.settings is None for model in models.values()):
        return {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are about values, which are not asked for
        shown = view.of_schemes(catalog, models, "auto")
    return {
        name: f"{printable(tensor.file)}: tensor {quote(name)}: {tensor.refusal.cause}"
        for name, tensor in shown.tensors.items()
        if tensor.refusal is not None and isinstance(tensor.refusal.error, view.IncompleteError)
    }


def dequantized(catalog: Catalog, wanted: bool | None, io: str = "auto") -> Catalog:
    """By default, only GGUF's blocks are decoded."""
    has_blocks = any(file.table.blocks for file in catalog.files)
    if catalog.is_dequantized or not (wanted or (wanted is None and has_blocks)):
        return catalog
    from tensorhaul._quantization import config, view

    catalog.spool_streams()
    if not has_blocks:
        return view.of_schemes(catalog, config.by_file(catalog), io)
    catalog = view.of_blocks(catalog, io)
    # No config describes such files, but codes that they also hold must not pass as values.
    return view.of_scheme(catalog, config.Model(), io) if wanted else catalog
