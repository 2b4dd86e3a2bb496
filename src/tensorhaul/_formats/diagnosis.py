"""What files begin with, and what a file is when it is not what was expected."""

import re

from tensorhaul._common.text.messages import option

TORCH_MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of a file from before torch 1.6
TORCH_MAGIC_BYTES = TORCH_MAGIC.to_bytes(10, "little")  # as protocol 2 and later write it
PADDLE_RECORD = re.compile(rb"\0{16}[^\0]\0{3}\x08")  # the start of a tensor in a stream

_AGAIN = "The download probably failed; check the address and your access, and fetch it again."
UNKNOWN = (
    "the file is none of the formats that are read: safetensors, GGUF, torch's or Paddle's. "
    "Check what wrote it, and get the model's safetensors release."
)
_AS_SAFETENSORS = "or get the safetensors release."
_KINDS = (
    (
        rb"version https://git-lfs",
        "a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
    ),
    (
        rb"PK\x03\x04",
        "a zip archive, such as torch.save writes. "
        "If it is a torch checkpoint, name it .pt or pass " + option("format", "torch") + ".",
    ),
    (
        rb"\x80[\x02-\x05][\x95\x8a}c(\]]",
        "a pickle, such as torch.save or paddle.save writes. "
        "Name it .pt or .pdparams, or pass "
        + (option("format", "torch") + " or " + option("format", "pdparams") + "."),
    ),
    (
        rb"\([dl]p[01]\n|c[\w.]+\n\w+\np[01]\n",
        "a pickle of protocol 0, which is not read. Save it again with the default protocol.",
    ),
    (
        rb"(?s)(?=.{257}ustar).*sys_info",
        "in the tar format of torch 0.1, which is not read. If you trust it, load it with "
        "torch.load(weights_only=False), and save it again.",
    ),
    (rb"(?s).{257}ustar", "a tar archive. Unpack it, and open the checkpoint inside."),
    (
        rb"\0{16}[^\0]\0{3}\x08",
        "a Paddle tensor stream. Name it .pdiparams, or pass "
        + option("format", "pdiparams")
        + ".",
    ),
    (rb"\x08[\x01-\x0f][\x12\x3a]", f"an ONNX model. Read it with onnx, {_AS_SAFETENSORS}"),
    (rb"(?s).{4}TFL3", f"a TensorFlow Lite model. Read it with TensorFlow, {_AS_SAFETENSORS}"),
    (
        rb"[\x81-\x8f][\xa1-\xbf]\w+[\x81-\x8f\xde]",
        f"MessagePack, such as Flax writes. Read it with flax.serialization, {_AS_SAFETENSORS}",
    ),
    (rb"lmgg|fmgg|tjgg", f"a GGML file. Read it with the program that wrote it, {_AS_SAFETENSORS}"),
    (rb"GGUF", "a GGUF file. Name it .gguf, and read it with `tensorhaul.load`."),
    (rb"\x89HDF", f"an HDF5 file. Read it with h5py, {_AS_SAFETENSORS}"),
    (rb"\x93NUMPY", "a NumPy .npy file. Read it with numpy.load."),
    (rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY", "compressed. Unpack it first."),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body)", f"an HTML page. {_AGAIN}"),
    (rb"(\xef\xbb\xbf)?\s*<(\?xml|Error)", f"an XML error page. {_AGAIN}"),
    (
        rb'(?s)(\xef\xbb\xbf)?\s*\{\s*".*(weight_map|total_size)"',
        "a shard index. Give it a name that ends in .index.json, beside its shards.",
    ),
    (rb'(\xef\xbb\xbf)?\s*\{\s*"[^\0]*\Z', f"JSON text, perhaps an error page. {_AGAIN}"),
    (rb"[ -~\t\r\n]+\Z", f"plain text, perhaps an error page. {_AGAIN}"),
    (rb"\0{64}", "blank at its start, as an unfinished save or download leaves it. Make it again."),
)


def diagnose(start: bytes) -> str | None:
    """The cause and the cure, if a file's first bytes give it away."""
    if not start:
        return "the file is empty. Download or save it again."
    for pattern, kind in _KINDS:
        if re.match(pattern, start[:4096]):
            return "the file is " + kind
    return None
