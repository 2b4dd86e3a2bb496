"""Tensors that a framework spreads over devices: only this process's pieces are read."""

from collections.abc import Callable, Sequence

from tensorhaul._engine import indexing
from tensorhaul._engine.catalog import Catalog
from tensorhaul._engine.read import Want, about
from tensorhaul._frameworks.base import Framework
from tensorhaul._tensors import Tensor
from tensorhaul.errors import UnsupportedError


def expand(
    catalog: Catalog, wants: Sequence[Want], framework: Framework
) -> tuple[list[Want], Callable[[list[Tensor]], list[Tensor]]]:
    """A want for each piece, and the function that puts their tensors together again."""
    expanded: list[Want] = []
    counts: list[int | None] = []
    for want in wants:
        info = want.info
        if want.device is None or want.device.kind != "spread" or want.indexed:
            expanded.append(want)
            counts.append(None)
            continue
        try:
            pieces = framework.pieces(want.device, info.shape)
        except UnsupportedError as error:
            raise about(info, error) from None
        for index, device in pieces:
            selection = indexing.select(info, catalog.strides.get(info.name), index)
            expanded.append(Want(info, want.dtype, device, selection))
        counts.append(len(pieces))

    def assemble(tensors: list[Tensor]) -> list[Tensor]:
        rest, results = iter(tensors), []
        for want, count in zip(wants, counts, strict=True):
            if count is None or want.device is None:
                results.append(next(rest))
            else:
                own = [next(rest) for _ in range(count)]
                results.append(framework.assemble(own, want.device, want.dtype, want.shape))
        return results

    return expanded, assemble
