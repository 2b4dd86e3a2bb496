"""GGUF, versions 2 and 3: typed metadata, a table of tensors, and their aligned data."""

from tensorhaul._formats.base import Context, Format, Table
from tensorhaul._formats.stored_tensor import ByteSource


class Gguf(Format):
    name = "gguf"
    suffixes = ()  # ".gguf" promises nothing: version 0.1 wrote safetensors under any name
    rare_suffixes = (".gguf",)
    is_mappable = True
    convention = "torch"

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.gguf import header

        return header.parse(source)

    def recognises(self, source: ByteSource) -> bool:
        return source.read(0, 4) == b"GGUF"
