"""Paddle's two formats: a pickle of arrays, and a stream of nameless tensors."""

from collections.abc import Sequence

from tensorhaul._formats.base import Context, Format, FormatWriter, Table
from tensorhaul._formats.stored_tensor import ByteSource

_NOT_VARIABLES = (".json", ".pdmodel", ".info", ".yml", ".yaml")


class Pdparams(Format):
    name, suffixes, extra_suffixes = "pdparams", (".pdparams", ".pdopt"), (".pdopt",)

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.paddle import pdparams

        return pdparams.parse(source)

    def writer(self) -> FormatWriter:
        from tensorhaul._formats.paddle import pdparams

        return pdparams.PdparamsWriter()


class Pdiparams(Format):
    name, suffixes = "pdiparams", (".pdiparams",)
    takes_names = True

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.paddle import pdiparams

        return pdiparams.parse(source, context)

    def writer(self) -> FormatWriter:
        from tensorhaul._formats.paddle import pdiparams

        return pdiparams.PdiparamsWriter()

    def loose_files(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name != "__model__" and not name.endswith(_NOT_VARIABLES)]
