"""A published model as its libraries see it: weights, side files, and parts in subfolders."""

import contextlib
import json
import posixpath
import re
from typing import Any, NamedTuple

from tensorhaul._catalog.discovery import is_plain as is_plain
from tensorhaul._common.text.messages import printable
from tensorhaul._formats import registry as formats
from tensorhaul._formats import shard_index
from tensorhaul._formats.base import Format, bad_file
from tensorhaul._storage import opening, pending
from tensorhaul._storage.folder import Folder, locate
from tensorhaul._storage.unique_names import single_of
from tensorhaul._storage.urls import is_url

_PIPELINE = "model_index.json"  # diffusers lists a pipeline's parts in it
_MODULES = "modules.json"  # and sentence-transformers a model's
_OTHER_WEIGHTS = re.compile(
    r"(?is).*\.(onnx(_data|\.data)?|h5|msgpack|ot|tflite|gguf|ggml|pb|mlmodel|keras|distcp|nemo"
    r"|pdmodel|pdopt|pdiparams\.info|metadata|pth\.tar|index(\..+)?\.json)|openvino_model.*"
)
_PADDLES_ADAPTER = {"safetensors": "peft_model", "pdparams": "lora_model_state"}  # by format
_DEEPEST = 4
_LARGEST_CONFIG = 64 << 20


class Part(NamedTuple):
    """One of a model's folders."""

    path: str  # within the model: empty, or with a closing slash
    folder: Folder
    weights: list[str]  # in any format
    side_files: list[str]
    is_converted: bool  # whether its weights are the model's own
    side_folder: Folder  # where its side files are


def folder_of(source: object) -> Folder | None:
    """The folder that a source names, or None if it is no folder."""
    path = opening.as_path(source)
    if path is None:
        return None
    pending.wait_to_read(path)  # a save under way may make it one
    _, parent, name = locate(path)
    if not (is_url(path) and name):
        return parent.subfolder(name)
    is_file = formats.by_suffix(name) or shard_index.is_index(name) or parent.has(name)
    return None if is_file else parent.subfolder(name)


def is_main(name: str) -> bool:
    """Whether it holds weights under a name that a model's library looks for."""
    stem = re.split(r"[.-]", name)[0]
    single = shard_index.indexed_name(name) or name
    return stem in shard_index.STANDARD_STEMS and stem != "adapter_model" and is_weights(single)


def is_weights(name: str) -> bool:
    return formats.by_suffix(name) is not None or _OTHER_WEIGHTS.fullmatch(name) is not None


def parts_of(folder: Folder, path: str = "", is_listed: bool = True) -> list[Part]:
    """A model's folder and its subfolders. `is_listed` says that the model names this one.

    Subfolders that hold other weights, such as `onnx/` or `checkpoint-500/`, are left out.
    """
    all_files, all_subfolders = folder.contents()
    files = sorted(filter(is_plain, all_files))
    weights = [name for name in files if is_weights(name)]
    is_of_ranks = any(kind.own_files(files) for kind in formats.DISTRIBUTED)
    if (weights or is_of_ranks) and not is_listed:
        return []
    if is_of_ranks and not weights:  # its subfolders hold its data
        all_subfolders = []
    listed = _listed_subfolders(folder, files)
    # A top folder that lists no parts is the model itself, even if no name looks like weights.
    is_whole_model = not path and not listed
    is_converted = is_listed and _PIPELINE not in files and (bool(weights) or is_whole_model)
    side_folder = _side_folder(folder, files, all_subfolders)
    if side_folder is not None:
        files = sorted(filter(is_plain, side_folder.contents()[0]))
        all_subfolders = []
    side_files = [name for name in files if not (is_weights(name) or _is_a_trainers(name))]
    parts = [Part(path, folder, weights, side_files, is_converted, side_folder or folder)]
    if path.count("/") >= _DEEPEST:
        return parts
    for name in sorted(filter(is_plain, all_subfolders)):
        subfolder = folder.subfolder(name)
        if subfolder is not None:
            parts += parts_of(subfolder, f"{path}{name}/", is_listed=name in listed)
    return parts


def _side_folder(folder: Folder, files: list[str], subfolders: list[str]) -> Folder | None:
    """A trainer may keep the model's config and tokenizer in a subfolder."""
    for kind in formats.DISTRIBUTED:
        if kind.side_folder in subfolders and kind.own_files(files) and "config.json" not in files:
            return folder.subfolder(kind.side_folder)
    return None


def _is_a_trainers(name: str) -> bool:
    return any(kind.is_own_side_file(name) for kind in formats.DISTRIBUTED)


def _listed_subfolders(folder: Folder, files: list[str]) -> set[str]:
    """The names that a folder's own list of parts gives, if it has one."""
    if _PIPELINE in files:
        return set(read_config(folder, _PIPELINE))
    if _MODULES in files:
        modules = read_json(folder, _MODULES)
        if isinstance(modules, list):
            return {str(module.get("path")) for module in modules if isinstance(module, dict)}
    return set()


def stem_for(file: str, format: Format, has_config: bool) -> str:
    """The stem under which the library of a checkpoint with this file looks for a format."""
    stem = re.split(r"[.-]", posixpath.basename(file))[0]
    if stem in _PADDLES_ADAPTER.values():
        return _PADDLES_ADAPTER.get(format.name, "model")
    if stem in ("diffusion_pytorch_model", "adapter_model"):
        return stem
    # A PaddleFormers step has its model in a folder of this name, and no config.
    is_so_named = format.model_stem in (stem, posixpath.basename(posixpath.dirname(file)))
    return format.model_stem if has_config or is_so_named else "model"


def single_name(file: str) -> str:
    """What the checkpoint that this file belongs to would be called as one file."""
    name = posixpath.basename(file)
    if shard := shard_index.shard_of(name):
        single, _count = shard
        return single
    return single_of(name) or name


def read_json(folder: Folder, name: str) -> Any:
    with contextlib.closing(folder.open(name)) as store:
        try:
            return json.loads(store.read(0, _LARGEST_CONFIG))
        except (ValueError, RecursionError) as error:
            cause = f"it is not valid JSON: {printable(str(error)[:200])}. Correct it."
            raise bad_file(store.name, cause) from None


def read_config(folder: Folder, name: str) -> dict[str, Any]:
    config = read_json(folder, name)
    if not isinstance(config, dict):
        raise bad_file(posixpath.join(folder.name, name), "it is not a JSON object. Correct it.")
    return config
