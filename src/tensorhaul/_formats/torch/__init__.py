"""What `torch.save` and `torch.distributed.checkpoint` write. They are read, not written."""

import re
from collections.abc import Sequence

from tensorhaul._formats.base import Context, DistributedFormat, Format, Table
from tensorhaul._formats.stored_tensor import ByteSource

MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of a file from before torch 1.6


class Torch(Format):
    name, suffixes = "torch", (".bin", ".pt", ".pth", ".ckpt")
    convention = "torch"
    rare_suffixes = (".pth.tar", ".pt.tar", ".ckpt.tar", ".th", ".jit", ".torchscript")
    implied_metadata = {"format": "pt"}  # noqa: RUF012 (transformers asks for it)

    def recognises(self, source: ByteSource) -> bool:
        start = source.read(0, 4096)
        return (
            start.startswith(b"L%dL" % MAGIC)
            or (
                start.startswith(b"PK\3\4")
                and re.search(rb"/|\.npy|\.json", start[30:300]) is not None
            )
            or MAGIC.to_bytes(10, "little") in start[:32]
            or (start.startswith(b"\x80") and b"torch._utils" in start)  # from `pickle.dump`
        )

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.torch import archive

        return archive.parse(source)


class TorchDistributed(DistributedFormat):
    name, implied_metadata = Torch.name, Torch.implied_metadata
    convention = "torch"

    def own_files(self, names: Sequence[str]) -> list[str]:
        """Without collectives, each rank writes metadata of its own."""
        data = [name for name in names if re.fullmatch(r"__\d+_\d+\.distcp", name)]
        of_ranks = [name for name in names if re.fullmatch(r"__\d+\.metadata", name)]
        if ".metadata" in names and (data or len(names) == 1):
            return [".metadata", *data]
        return [*(of_ranks or [".metadata"]), *data] if data or of_ranks else []

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.torch import distributed

        assert context.folder is not None
        others = [] if context.file == ".metadata" else sorted(context.folder.names())
        others = [name for name in others if re.fullmatch(r"__\d+\.metadata", name)]
        return distributed.parse(source, [n for n in others if n != context.file], context.folder)
