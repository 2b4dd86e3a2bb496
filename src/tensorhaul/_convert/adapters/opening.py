"""Tells adapters from checkpoints, and opens one with its library's reader."""

import os

from tensorhaul._catalog import model_folder
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.sources import Entries, open_catalog
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import listing, printable
from tensorhaul._convert.adapters import paddle, paddle_config, peft, peft_config
from tensorhaul._convert.adapters.adapter import Adapter
from tensorhaul._convert.models.model import Config
from tensorhaul._lazy.tensor import lazy_tensors
from tensorhaul._quantization import config as quantization
from tensorhaul._quantization import stored_scales
from tensorhaul._storage import opening
from tensorhaul._storage.folder import Folder, locate

CONFIGS = (peft_config.CONFIG, paddle_config.CONFIG)
_PEFTS_STEM = "adapter_model"
_PADDLES_STEMS = ("lora_model_state", "peft_model")


def is_adapter(source: object) -> bool:
    path = opening.as_path(source)
    if path is None:
        return False
    folder = model_folder.folder_of(source)
    if folder is None:
        return os.path.basename(path).startswith((_PEFTS_STEM, *_PADDLES_STEMS))
    has_config = any(map(folder.has, CONFIGS))
    return has_config and not any(map(model_folder.is_main, folder.contents()[0]))


def open_adapter(source: str | os.PathLike[str], base_folder: Folder | None) -> Adapter:
    """Its files stay open for as long as its tensors are in use."""
    own_folder = model_folder.folder_of(source)
    _, parent, file = locate(opening.as_path(source) or "")
    folder = own_folder or parent
    beside = config_in(folder) or {}
    if _is_paddles(folder, file if own_folder is None else ""):
        lora_config = paddle_config.read_lora_config(folder)
        if own_folder is not None:
            _check_not_in_pieces(folder)
        catalog = _opened(source, own_folder, paddle.FILES)
        tensors = lazy_tensors(catalog)
        return paddle.PaddleAdapter(catalog.name, folder, lora_config, tensors, beside)
    config = peft_config.read_adapter_config(folder)
    catalog = _dequantized(_opened(source, own_folder, peft.FILES), base_folder)
    return peft.PeftAdapter(catalog.name, folder, config, lazy_tensors(catalog), beside)


def config_in(folder: Folder) -> Config | None:
    return quantization.read_if_there(folder, quantization.CONFIG)


def _is_paddles(folder: Folder, file: str) -> bool:
    if file.startswith((_PEFTS_STEM, *_PADDLES_STEMS)):
        return file.startswith(_PADDLES_STEMS)
    return not folder.has(peft_config.CONFIG) and folder.has(paddle_config.CONFIG)


def _check_not_in_pieces(folder: Folder) -> None:
    if any(map(folder.has, paddle.FILES)):
        return
    if pieces := sorted(name for name in folder.names() if name.startswith("lora_model_state.")):
        raise UnsupportedError(
            f"{printable(folder.name)}: each of {listing(pieces)} is one rank's part; save the "
            "adapter with merge_tensor_parallel=True, or as a unified checkpoint"
        )


def _opened(source: object, folder: Folder | None, usual_files: tuple[str, ...]) -> Catalog:
    if folder is not None and (file := next(filter(folder.has, usual_files), None)):
        source = Entries(folder, [file])
    catalog = open_catalog(source, None)
    catalog.warn()
    return catalog


def _dequantized(catalog: Catalog, base_folder: Folder | None) -> Catalog:
    """A module that was saved from a quantised base is quantised as that base is."""
    if not stored_scales(catalog):
        return catalog
    from tensorhaul._quantization import view

    model = quantization.Model() if base_folder is None else quantization.in_folder(base_folder)
    return view.of_scheme(catalog, model, "auto")
