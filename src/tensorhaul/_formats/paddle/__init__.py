"""Paddle's two formats: a pickle of arrays, and a stream of nameless tensors."""

import re
from collections.abc import Callable, Sequence

from tensorhaul._formats.base import Context, DistributedFormat, Format, FormatWriter, Run, Table
from tensorhaul._formats.diagnosis import PADDLE_RECORD
from tensorhaul._formats.stored_tensor import ByteSource

_NOT_VARIABLES = (".json", ".pdmodel", ".info", ".yml", ".yaml")
_VARIABLE_NAME = r"\.[wb]_\d+$"
# The start of a record, or of a file of zeros, or of a pointer that Git LFS left in its place.
_VARIABLE_START = rb"\0{4}[\0-\x3f]\0{7}|\0+\Z|version https://git-lfs"
_TRAINERS_MODEL = "model_state"
_RANKS_FILE = re.compile(r"(?:\d+_(\d+)\.(?:distcp|safetensors)|(\d+)\.metadata)")


class Pdparams(Format):
    name = "pdparams"
    suffixes = (".pdparams", ".pdopt")
    model_stem = "model_state"
    extra_suffixes = (".pdopt",)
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
    name = "pdiparams"
    suffixes = (".pdiparams",)
    convention = "paddle"
    takes_names = True

    def recognises(self, source: ByteSource) -> bool:
        return PADDLE_RECORD.match(source.read(0, 21)) is not None

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.paddle import pdiparams

        return pdiparams.parse(source, context)

    def writer(self) -> FormatWriter:
        from tensorhaul._formats.paddle import pdiparams

        return pdiparams.PdiparamsWriter()

    def loose_files(self, names: Sequence[str], start_of: Callable[[str], bytes]) -> list[str]:
        """The variables' files, even damaged ones, as far as they can be told from a README."""
        variables = []
        for name in names:
            if name == "__model__" or name.endswith(_NOT_VARIABLES):
                continue
            if re.search(_VARIABLE_NAME, name) or re.match(_VARIABLE_START, start_of(name)):
                variables.append(name)
        return variables


class PaddleDistributed(DistributedFormat):
    name = Pdparams.name
    convention = "paddle"

    def own_files(self, names: Sequence[str]) -> list[str]:
        found = [match for name in names if (match := _RANKS_FILE.fullmatch(name))]
        if all(match[0].endswith(".safetensors") for match in found):
            return []
        # Each save has a number, and Paddle loads the highest.
        latest = max(int(match[1] or match[2]) for match in found)
        return list(dict.fromkeys([f"{latest}.metadata", *(match[0] for match in found)]))

    def step_in(self, names: Sequence[str], run: Run) -> str | None:
        """PaddleFormers' trainer keeps a step's model in a subfolder."""
        return _TRAINERS_MODEL if _TRAINERS_MODEL in run.subfolders() else None

    def is_own_side_file(self, name: str) -> bool:
        return name.startswith("saved_signal_")

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.paddle import distributed

        assert context.folder is not None
        return distributed.parse(source, context.folder)
