"""Warns of conversions after which a quantised model would load with wrong values."""

import contextlib
from collections.abc import Collection

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.model_folder import read_config
from tensorhaul._common.text.errors import FormatError
from tensorhaul._common.text.messages import Advice, listing, printable, warn
from tensorhaul._lazy.tensor import LazyTensors
from tensorhaul._quantization import config, stored_scales
from tensorhaul._read.scales import possible_weights
from tensorhaul._storage.folder import locate
from tensorhaul._write.target import SaveTarget


def of_lost_scales(source: Catalog, before: LazyTensors, after: LazyTensors) -> None:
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
        if target.folder is not None and config.in_folder(target.as_listed()).settings is not None:
            warn(
                f"{printable(target.name)}: the config beside it says that the weights are "
                "quantised, and these are not; convert the model's folder to a folder, which "
                "corrects the config"
            )


def of_another_scheme(source: Catalog, target: SaveTarget) -> None:
    """For weights that are written as they are stored, with no side files."""
    with contextlib.suppress(FormatError, OSError):
        theirs = None if target.folder is None else config.in_folder(target.as_listed()).settings
        if theirs is None:
            return
        if any(model.settings not in (None, theirs) for model in config.by_file(source).values()):
            warn(
                f"{printable(target.name)}: the config beside it has another quantisation than "
                "that of these weights; convert the model's folder to a folder, which brings theirs"
            )


def of_config_left_as_it_is(target: SaveTarget, path: str) -> None:
    """For plain weights that go to `path` in a folder whose config.json is not written."""
    shown, folder, _ = locate(target.inside(path + config.CONFIG))
    with contextlib.suppress(FormatError, OSError):
        found = read_config(folder, config.CONFIG)
        if config.without_settings(found) != found:
            warn(
                f"{printable(shown)} stays, and says that the weights are quantised, which these "
                "are not; convert the model's folder to a new folder"
            )


def of_stale_files(target: SaveTarget, path: str, brought: Collection[str]) -> None:
    """For quantisers' own files that lie at `path` in the target, and describe other weights."""
    for name in config.FILES:
        shown, folder, _ = locate(target.inside(path + name))
        with contextlib.suppress(OSError):  # the save itself reports a target that it cannot use
            if name not in brought and folder.has(name):
                warn(f"{printable(shown)} does not describe the new weights; remove it")
