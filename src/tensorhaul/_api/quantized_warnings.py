"""Warns of conversions after which a quantised model would load with wrong values."""

import contextlib

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.errors import FormatError
from tensorhaul._common.messages import Advice, listing, printable, warn
from tensorhaul._quantization import config, stored_scales
from tensorhaul._read.lazy import Tensors
from tensorhaul._read.scales import possible_weights
from tensorhaul._write.target import SaveTarget


def of_lost_scales(source: Catalog, before: Tensors, after: Tensors) -> None:
    scales = [name for name in stored_scales(source) if name not in after]
    if not scales:
        return
    written = {tensor._expression.identity() for tensor in after.values()}

    def is_written(name: str) -> bool:
        return name in before and before[name]._expression.identity() in written

    if lost := [
        name
        for name in scales
        if not is_written(name) and any(map(is_written, possible_weights(name)))
    ]:
        warn(
            f"{printable(source.name)}: quantised weights are written without their scales, "
            f"{listing(lost)}; select those too, or pass "
            + Advice("dequantize=True", "--dequantize")
        )


def of_stale_config(target: SaveTarget) -> None:
    """For plain weights that are written with no side files."""
    with contextlib.suppress(FormatError, OSError):  # the config is none of this save's business
        if target.folder is not None and config.in_folder(target.as_listed())[0] is not None:
            warn(
                f"{printable(target.name)}: the config beside it says that the weights are "
                "quantised, and these are not; convert the model's folder to a folder, which "
                "corrects the config"
            )
