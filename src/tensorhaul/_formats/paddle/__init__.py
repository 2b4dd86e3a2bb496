"""Paddle's two formats: a pickle of arrays, and a stream of nameless tensors."""

import re
from collections.abc import Callable, Sequence

from tensorhaul._formats.base import Context, DistributedFormat, Format, FormatWriter, Table
from tensorhaul._formats.stored_tensor import ByteSource

COMBINED = {"__params__": "__model__", "params": "model"}  # older exports, and their programs
_NOT_VARIABLES = (".json", ".pdmodel", ".info", ".yml", ".yaml")
RECORD = re.compile(rb"\0{16}[^\0]\0{3}\x08")
_RANKS_FILE = re.compile(r"(?:\d+_(\d+)\.(?:distcp|safetensors)|(\d+)\.metadata)")


class Pdparams(Format):
    name, suffixes, extra_suffixes = "pdparams", (".pdparams", ".pdopt"), (".pdopt",)
    convention = "paddle"
    rare_suffixes = (".pdema",)

    def recognises(self, source: ByteSource) -> bool:
        return re.fullmatch(rb"\x80[\x02-\x05][\x95}c(\]]", source.read(0, 3)) is not None

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.paddle import pdparams

        return pdparams.parse(source, context)

    def writer(self) -> FormatWriter:
        from tensorhaul._formats.paddle import pdparams

        return pdparams.PdparamsWriter()


class Pdiparams(Format):
    name, suffixes = "pdiparams", (".pdiparams",)
    convention = "paddle"
    takes_names = True

    def recognises(self, source: ByteSource) -> bool:
        return RECORD.match(source.read(0, 21)) is not None

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.paddle import pdiparams

        return pdiparams.parse(source, context)

    def writer(self) -> FormatWriter:
        from tensorhaul._formats.paddle import pdiparams

        return pdiparams.PdiparamsWriter()

    def loose_files(self, names: Sequence[str], start_of: Callable[[str], bytes]) -> list[str]:
        """A variable that is damaged is among them too, as far as it can be told from a README."""
        names = [n for n in names if n != "__model__" and not n.endswith(_NOT_VARIABLES)]
        return [
            name
            for name in names
            if re.search(r"\.[wb]_\d+$", name)
            or re.match(rb"\0{4}[\0-\x3f]\0{7}|\0+\Z|version https://git-lfs", start_of(name))
        ]


class PaddleDistributed(DistributedFormat):
    name = Pdparams.name
    convention = "paddle"

    def own_files(self, names: Sequence[str]) -> list[str]:
        """Each save has a number, and Paddle loads the highest."""
        found = [match for name in names if (match := _RANKS_FILE.fullmatch(name))]
        if all(match[0].endswith(".safetensors") for match in found):
            return []
        latest = max(int(match[1] or match[2]) for match in found)
        return list(dict.fromkeys([f"{latest}.metadata", *(match[0] for match in found)]))

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.paddle import distributed

        assert context.folder is not None
        return distributed.parse(source, context.folder)
