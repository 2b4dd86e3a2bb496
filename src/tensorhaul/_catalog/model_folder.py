"""A published model as its libraries see it: weights, side files, and parts in subfolders."""

import contextlib
import json
import posixpath
import re
from typing import Any, NamedTuple

from tensorhaul._common.text.messages import printable
from tensorhaul._formats import registry as formats
from tensorhaul._formats import shard_index
from tensorhaul._formats.base import bad_file
from tensorhaul._storage import opening, pending
from tensorhaul._storage.folder import Folder, locate
from tensorhaul._storage.unique_names import single_of
from tensorhaul._storage.urls import is_url

_PIPELINE, _MODULES = "model_index.json", "modules.json"  # diffusers', and sentence-transformers'
_OTHER_WEIGHTS = re.compile(
    r"(?is).*\.(onnx(_data|\.data)?|h5|msgpack|ot|tflite|gguf|ggml|pb|mlmodel|keras|distcp|nemo"
    r"|pdmodel|pdopt|pdiparams\.info|metadata|pth\.tar|index(\..+)?\.json)|openvino_model.*"
)
_DEEPEST = 4
_LARGEST_CONFIG = 64 << 20


class Part(NamedTuple):
    path: str  # within the model: empty, or with a closing slash
    folder: Folder
    weights: list[str]  # in any format
    side_files: list[str]
    is_converted: bool  # whether its weights are the model's own


def folder_of(source: object) -> Folder | None:
    """None if the source is no folder."""
    if (path := opening.as_path(source)) is None:
        return None
    pending.wait_to_read(path)  # a save under way may make it one
    _, parent, name = locate(path)
    if not (is_url(path) and name):
        return parent.subfolder(name)
    is_file = formats.by_suffix(name) or shard_index.is_index(name) or parent.has(name)
    return None if is_file else parent.subfolder(name)


def is_main(name: str) -> bool:
    """Whether it holds weights under a name that a model's library looks for."""
    stem, single = re.split(r"[.-]", name)[0], shard_index.indexed_name(name) or name
    return stem in shard_index.STANDARD_STEMS and stem != "adapter_model" and is_weights(single)


def is_weights(name: str) -> bool:
    return formats.by_suffix(name) is not None or _OTHER_WEIGHTS.fullmatch(name) is not None


def parts_of(folder: Folder, path: str = "", is_own: bool = True) -> list[Part]:
    """Subfolders that hold other weights, such as `onnx/` or `checkpoint-500/`, are left out."""
    files, subfolders = (sorted(n for n in names if _is_plain(n)) for names in folder.contents())
    weights = [name for name in files if is_weights(name)]
    if weights and not is_own:
        return []
    named = set[object]()
    if _PIPELINE in files:
        named = set(read_config(folder, _PIPELINE))
    elif _MODULES in files and isinstance(modules := read_json(folder, _MODULES), list):
        named = {str(module.get("path")) for module in modules if isinstance(module, dict)}
    is_converted = is_own and _PIPELINE not in files and bool(weights or not (path or named))
    side_files = [name for name in files if name not in weights]
    parts = [Part(path, folder, weights, side_files, is_converted)]
    for name in subfolders if path.count("/") < _DEEPEST else ():
        if (inner := folder.subfolder(name)) is not None:
            parts += parts_of(inner, f"{path}{name}/", name in named)
    return parts


def _is_plain(name: str) -> bool:
    """A server's listing could name anything."""
    return name[:1] not in ("", ".") and name != "__pycache__" and not re.search(r"[/\\\0]", name)


def stem_for(file: str) -> str:
    """The one under which the library of a checkpoint with this file looks for safetensors."""
    stem = re.split(r"[.-]", posixpath.basename(file))[0]
    return stem if stem in ("diffusion_pytorch_model", "adapter_model") else "model"


def single_name(file: str) -> str:
    """What the checkpoint that this file belongs to would be called as one file."""
    name = posixpath.basename(file)
    return shard[0] if (shard := shard_index.shard_of(name)) else single_of(name) or name


def read_json(folder: Folder, name: str) -> Any:
    with contextlib.closing(folder.open(name)) as store:
        try:
            return json.loads(store.read(0, _LARGEST_CONFIG))
        except (ValueError, RecursionError) as error:
            cause = f"it is not valid JSON: {printable(str(error)[:200])}. Correct it."
            raise bad_file(store.name, cause) from None


def read_config(folder: Folder, name: str) -> dict[str, Any]:
    if not isinstance(config := read_json(folder, name), dict):
        raise bad_file(posixpath.join(folder.name, name), "it is not a JSON object. Correct it.")
    return config
