"""The safetensors format: a u64 length, a JSON header, and data that the header fully covers."""

import re
from collections.abc import Sequence

from tensorhaul._formats.base import Context, DistributedFormat, Format, FormatWriter, Table
from tensorhaul._formats.safetensors import header
from tensorhaul._formats.safetensors.writer import SafetensorsWriter
from tensorhaul._formats.stored_tensor import ByteSource


class Safetensors(Format):
    name = "safetensors"
    suffixes = (".safetensors",)
    is_trusted = True
    is_mappable = True
    has_header = True

    def parse(self, source: ByteSource, context: Context) -> Table:
        return header.parse(source, context.drops_trailing)

    def recognises(self, source: ByteSource) -> bool:
        return re.fullmatch(rb"(?s).{4}\0{4}[{\s]", source.read(0, 9)) is not None

    def writer(self) -> FormatWriter:
        return SafetensorsWriter()


class RankShards(DistributedFormat):
    """What torch's `HuggingFaceStorageWriter` leaves before it consolidates."""

    name = Safetensors.name
    has_description = False

    def own_files(self, names: Sequence[str]) -> list[str]:
        if any(re.fullmatch(r"shard-\d+-model\.safetensors\.index\.json", name) for name in names):
            return []
        return [n for n in names if re.fullmatch(r"shard-\d+-model-\d+-of-\d+\.safetensors", n)]

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.safetensors import rank_shards

        assert context.folder is not None
        names = self.own_files(sorted(context.folder.names()))
        return rank_shards.parse(source, names, context.folder)
