"""Says what a file is when it is not what was expected."""

import re

from tensorhaul._common.messages import option

_AGAIN = "The download probably failed; check the address and your access, and fetch it again."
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
    (rb"GGUF", "a GGUF file. Read it with the gguf package, or get the safetensors release."),
    (rb"\x89HDF", "an HDF5 file. Read it with h5py, or get the safetensors release."),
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
