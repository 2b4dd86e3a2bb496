"""What `torch.save`, torch's ranks and DeepSpeed write. They are read, not written."""

import re
from collections.abc import Mapping, Sequence

from tensorhaul._formats.base import Context, DistributedFormat, Format, Run, Table
from tensorhaul._formats.diagnosis import TORCH_MAGIC, TORCH_MAGIC_BYTES
from tensorhaul._formats.stored_tensor import ByteSource
from tensorhaul._formats.torch.names import DEEPSPEED_FILE, RANK_FILE

_DATA_FILE = r"__\d+_\d+\.distcp"
_RANK_METADATA = r"__\d+\.metadata"  # without collectives, each rank writes metadata of its own


class Torch(Format):
    name = "torch"
    suffixes = (".bin", ".pt", ".pth", ".ckpt")
    convention = "torch"
    rare_suffixes = (".pth.tar", ".pt.tar", ".ckpt.tar", ".th", ".jit", ".torchscript")
    implied_metadata = {"format": "pt"}  # noqa: RUF012 (transformers asks for it)

    def recognises(self, source: ByteSource) -> bool:
        start = source.read(0, 4096)
        if start.startswith(b"L%dL" % TORCH_MAGIC) or TORCH_MAGIC_BYTES in start[:32]:
            return True
        if start.startswith(b"PK\3\4"):  # a zip archive, whose first member's name is at 30
            return re.search(rb"/|\.npy|\.json", start[30:300]) is not None
        return start.startswith(b"\x80") and b"torch._utils" in start  # from `pickle.dump`

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.torch import archive

        return archive.parse(source)

    def joined(self, tables: Mapping[str, Table]) -> Table:
        from tensorhaul._formats.torch import rank_files

        return rank_files.joined(tables)


class TorchDistributed(DistributedFormat):
    name = Torch.name
    implied_metadata = Torch.implied_metadata
    convention = "torch"

    def own_files(self, names: Sequence[str]) -> list[str]:
        data = [name for name in names if re.fullmatch(_DATA_FILE, name)]
        if ".metadata" in names and (data or len(names) == 1):
            return [".metadata", *data]
        rank_metadata = [name for name in names if re.fullmatch(_RANK_METADATA, name)]
        if rank_metadata:
            return [*rank_metadata, *data]
        return [".metadata", *data] if data else []

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.torch import distributed

        assert context.folder is not None
        others = []
        if context.file != ".metadata":
            for name in sorted(context.folder.names()):
                if name != context.file and re.fullmatch(_RANK_METADATA, name):
                    others.append(name)
        return distributed.parse(source, others, context.folder)


class RankFiles(DistributedFormat):
    """A sharded state dict in one `torch.save` file for each rank, as verl and SkyRL write."""

    name = Torch.name
    implied_metadata = Torch.implied_metadata
    convention = "torch"
    has_description = False
    side_folder = "huggingface"

    def own_files(self, names: Sequence[str]) -> list[str]:
        files = [name for name in names if RANK_FILE.fullmatch(name)]
        models = [name for name in files if name.startswith("model")]
        if not models:
            return []
        first = re.sub(r"\d+\.pt", "0.pt", min(models))
        return [first, *(name for name in files if name != first)]

    def is_own_side_file(self, name: str) -> bool:
        return name == "fsdp_config.json"

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.torch import rank_files

        return rank_files.parse(source, context)


class DeepSpeed(DistributedFormat):
    name = Torch.name
    implied_metadata = Torch.implied_metadata
    convention = "torch"
    has_description = False

    def own_files(self, names: Sequence[str]) -> list[str]:
        files = [name for name in names if DEEPSPEED_FILE.fullmatch(name)]
        if not files:
            return []
        is_stage_3 = any(re.fullmatch(r"zero_pp.*model_states\.pt", name) for name in files)
        first = "zero_pp_rank_0_" * is_stage_3 + "mp_rank_00_model_states.pt"
        return [first, *(name for name in files if name != first)]

    def step_in(self, names: Sequence[str], run: Run) -> str | None:
        return run.text_of("latest") if "latest" in names else None

    def is_own_side_file(self, name: str) -> bool:
        return name in ("latest", "zero_to_fp32.py", "zero_to_torch.py")

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.torch import deepspeed

        return deepspeed.parse(source, context)
