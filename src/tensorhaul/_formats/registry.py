"""The formats, by name and by suffix. Their parsers are imported on first use."""

from typing import Literal

from tensorhaul._common.text.errors import FormatError
from tensorhaul._common.text.messages import printable, quote
from tensorhaul._formats import gguf, orbax, paddle, safetensors, torch
from tensorhaul._formats.base import DistributedFormat, Format
from tensorhaul._formats.stored_tensor import ByteSource

FormatName = Literal["safetensors", "pdiparams", "pdparams", "torch", "gguf"]
DEFAULT: Format = safetensors.Safetensors()
ALL = (DEFAULT, paddle.Pdiparams(), paddle.Pdparams(), torch.Torch(), gguf.Gguf())
DISTRIBUTED: tuple[DistributedFormat, ...] = (
    torch.TorchDistributed(),
    paddle.PaddleDistributed(),
    safetensors.RankShards(),
    torch.RankFiles(),
    torch.DeepSpeed(),
    orbax.Orbax(),
)

_BY_NAME = {format.name: format for format in ALL}
NAMES = tuple(_BY_NAME)
_BY_SUFFIX = {suffix: format for format in ALL for suffix in format.suffixes}
_FOREIGN_SUFFIXES = (
    *(".gguf", ".ggml", ".onnx", ".npz", ".npy", ".h5", ".hdf5", ".keras", ".pb", ".tflite"),
    *(".pkl", ".pickle", ".joblib", ".msgpack", ".mlmodel", ".pdmodel", ".distcp", ".nemo"),
    *(".th", ".pt2", ".pte", ".tar", ".tgz", ".zip", ".gz", ".bz2", ".xz", ".zst"),
)


def by_name(name: object) -> Format | None:
    """The format that a `format=` asks for."""
    if name is None:
        return None
    if not isinstance(name, str) or name not in _BY_NAME:
        raise ValueError(f"unknown format {quote(name)}; use one of {', '.join(_BY_NAME)}")
    return _BY_NAME[name]


def by_suffix(file: str) -> Format | None:
    return _BY_SUFFIX.get(file[file.rfind(".") :].lower())


def is_foreign(file: str) -> bool:
    """Whether its suffix promises a format that is not one of ours."""
    return file.lower().endswith(_FOREIGN_SUFFIXES)


def for_file(file: str, asked: Format | None) -> Format:
    """The one asked for, else the suffix's, else the default. Safetensors is never unpickled."""
    promised = by_suffix(file)
    if asked and promised and promised.is_trusted and asked is not promised:
        raise FormatError(
            f"{printable(file)}: a file named {promised.suffixes[0]} is never read as "
            f"{asked.name}; give it another name"
        )
    return asked or promised or DEFAULT


def by_content(source: ByteSource) -> Format | None:
    # Paddle's pickles come last, since any pickle looks like one.
    order = sorted(ALL, key=lambda format: isinstance(format, paddle.Pdparams))
    return next((format for format in order if format.recognises(source)), None)


def described_by(file: str) -> DistributedFormat | None:
    """The format of the checkpoint that a file of this name is the metadata of."""
    described = (format for format in DISTRIBUTED if format.has_description)
    return next((format for format in described if format.own_files([file])[:1] == [file]), None)
