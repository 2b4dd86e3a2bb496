"""The loader behind `--load-format tensorhaul`: vLLM chooses the files, and we read them."""

import contextlib
import copy
import glob
import inspect
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from tensorhaul._calls.sources import SourceOptions, open_source
from tensorhaul._common.text.errors import FormatError, NoMatchError, UnsupportedError
from tensorhaul._common.text.messages import parse_size
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._integrations.vllm_format import incompatible_vllm
from tensorhaul._read.options import ReadOptions
from tensorhaul._read.session import LoadSession

_Pairs = Iterator[tuple[str, Any]]
_OUR_KEYS = ("weights", "weights_of", "max_memory")
_log = logging.getLogger("vllm.tensorhaul")  # vLLM shows only the loggers under its own


class Loader(DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        for name in ("_prepare_weights", "_get_weights_iterator", "get_all_weights"):
            if not hasattr(DefaultModelLoader, name):
                raise incompatible_vllm(f"its default loader has no {name}")
        self._options = load_config.model_loader_extra_config
        if not isinstance(self._options.get("weights", ""), str):
            raise TypeError('"weights" in --model-loader-extra-config must be one URL or path')
        self._locations: dict[str, str] = {}
        # The default loader refuses a format or a key that it does not know.
        theirs = copy.copy(load_config)
        theirs.load_format = "auto"
        theirs.model_loader_extra_config = {
            key: value for key, value in self._options.items() if key not in _OUR_KEYS
        }
        super().__init__(theirs)

    def download_model(self, model_config: Any) -> None:
        if not self._location(model_config):
            super().download_model(model_config)

    def get_all_weights(self, model_config: Any, *args: Any, **kwargs: Any) -> Any:
        self._locations = {model_config.model: self._location(model_config)}
        return super().get_all_weights(model_config, *args, **kwargs)

    def _location(self, model_config: Any) -> str:
        """Where the weights are, if not beside the model's configuration."""
        # A draft model and a reload from another path share these options with the first model,
        # and must not get its weights. They get loaders of their own, so the options remember.
        if (
            self._options.get("weights")
            and self._options.setdefault("weights_of", model_config.model) == model_config.model
        ):
            return str(self._options["weights"])
        return str(getattr(model_config, "model_weights", None) or "")

    def _get_weights_iterator(self, source: Any) -> _Pairs:
        # torchao's tensor subclasses are put together by vLLM's own reader.
        torchao = getattr(self.load_config, "safetensors_load_strategy", None) == "torchao"
        if location := self._locations.get(source.model_or_path):
            if torchao:
                raise UnsupportedError("a torchao checkpoint must be in the model's own folder")
            files = _files_at(location, source)
        else:
            files, are_safetensors = self._local_files(source)
            encoder_only = getattr(self, "_encoder_only_lm_prefixes", None) is not None
            if torchao or encoder_only or not are_safetensors:
                _log.info("tensorhaul leaves %s to the default loader", source.model_or_path)
                yield from super()._get_weights_iterator(source)
                return
        if not getattr(self, "counter_before_loading_weights", None):
            self.counter_before_loading_weights = time.perf_counter()
        for name, tensor in self._read(files, self._wanted(source)):
            yield source.prefix + name, tensor

    def _read(self, files: list[str], wanted: Callable[[str], bool]) -> _Pairs:
        budget = parse_size(self._options.get("max_memory", "1GiB"), "max_memory")
        try:
            catalog = open_source(files, SourceOptions(), select=wanted)
        except NoMatchError:
            return  # vLLM knows whether it needed anything from here
        except FormatError:
            if len(files) == 1:
                raise
            # vLLM lets a later file repeat a name. A damaged file raises again, by itself.
            for file in files:
                yield from self._read([file], wanted)
            return
        with contextlib.closing(catalog):
            catalog.warn()
            if getattr(self.load_config, "release_weight_page_cache", False):
                # vLLM drops their pages once every worker has its weights.
                weight_utils.record_checkpoint_files(list(filter(os.path.isfile, catalog.stores)))
            tensors = [tensor for name, tensor in catalog.tensors.items() if wanted(name)]
            session = LoadSession(catalog, ReadOptions.parse("torch", "cpu").preferring_reads())
            requests = session.requests(sorted(tensors, key=_vllms_order))
            yield from session.stream(requests, budget)

    def _local_files(self, source: Any) -> tuple[list[str], bool]:
        """Downloads them if need be. Arguments go by name, as they change between releases."""
        arguments = {}
        for name, parameter in inspect.signature(self._prepare_weights).parameters.items():
            field = "model_or_path" if name == "model_name_or_path" else name
            if hasattr(source, field):
                arguments[name] = getattr(source, field)
            elif parameter.default is parameter.empty:
                raise incompatible_vllm(f"_prepare_weights wants {name!r}")
        match self._prepare_weights(**arguments):
            case (_, list(files), bool(are_safetensors), *_):
                return sorted(files, key=_shard_order), are_safetensors
        raise incompatible_vllm("_prepare_weights gives no list of files")

    def _wanted(self, source: Any) -> Callable[[str], bool]:
        unused = getattr(source, "is_unused_weight", None) or (lambda _: False)
        experts = getattr(self, "local_expert_ids", None)
        if experts is None:
            return lambda name: not unused(name)
        if (foreign := getattr(weight_utils, "should_skip_weight", None)) is None:
            raise incompatible_vllm("it has no should_skip_weight")
        return lambda name: not (unused(name) or foreign(name, experts))


def _shard_order(path: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), os.path.basename(path))


def _vllms_order(tensor: StoredTensor) -> tuple[str, str, str]:
    """File by file, and by name in each. A model's `load_weights` may count on that order."""
    return _shard_order(tensor.file), tensor.file, tensor.name


def _files_at(location: str, source: Any) -> list[str]:
    if subfolder := getattr(source, "subfolder", None):
        location = f"{location.rstrip('/')}/{subfolder}"
    match getattr(source, "allow_patterns_overrides", None):
        case None:
            return [location]
        case [name] if not glob.has_magic(name):
            return [f"{location.rstrip('/')}/{name}"]
        case patterns:
            raise UnsupportedError(
                f"this model picks its files by {patterns}, so they must be in its own folder"
            )
