"""The safetensors format: a u64 length, a JSON header, and data that the header fully covers."""

from tensorhaul._formats.base import Context, Format, FormatWriter, Table
from tensorhaul._formats.safetensors import header
from tensorhaul._formats.safetensors.writer import SafetensorsWriter
from tensorhaul._formats.stored_tensor import ByteSource


class Safetensors(Format):
    name, suffixes = "safetensors", (".safetensors",)
    is_trusted = is_mappable = has_header = True

    def parse(self, source: ByteSource, context: Context) -> Table:
        return header.parse(source)

    def writer(self) -> FormatWriter:
        return SafetensorsWriter()
