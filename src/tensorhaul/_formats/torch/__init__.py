"""What `torch.save` writes. It is read, not written."""

from tensorhaul._formats.base import Context, Format, Table
from tensorhaul._formats.stored_tensor import ByteSource


class Torch(Format):
    name, suffixes = "torch", (".bin", ".pt", ".pth", ".ckpt")
    implied_metadata = {"format": "pt"}  # noqa: RUF012 (transformers asks for it)

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.torch import archive

        return archive.parse(source)
