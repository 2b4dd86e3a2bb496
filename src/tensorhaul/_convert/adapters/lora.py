"""Adds an adapter's low-rank updates and saved modules to a model's weights."""

import functools
import math
import os
import re

import numpy as np

from tensorhaul._common.text.errors import NoMatchError, UnsupportedError
from tensorhaul._common.text.messages import Advice, near, option, printable, quote, warn
from tensorhaul._common.values.dtypes import CASTABLE, DType
from tensorhaul._compute.arithmetic import converted, rounded, working_dtype
from tensorhaul._convert import embeddings
from tensorhaul._convert.adapters.peft import Adapter, Update, open_adapter
from tensorhaul._convert.adapters.tied_tensors import TiedTensors
from tensorhaul._lazy.joining import concatenate
from tensorhaul._lazy.tensor import LazyTensor, LazyTensors, as_lazy, square_root

_WEIGHT_NAMES = ("weight", "in_proj_weight")
_WRAPPERS = ("model", "vision_model", "text_model")
_OF_EACH_TOKEN = "final_logits_bias"


def merged(base: LazyTensors, adapter: str | os.PathLike[str], scale: float) -> LazyTensors:
    """The base's tensors with the adapter added, and then those that only the adapter has."""
    if not math.isfinite(scale):
        raise ValueError(option("scale") + f" is a finite number, not {scale}")
    return _Merge(base, open_adapter(adapter), float(scale)).run()


class _Merge:
    def __init__(self, base: LazyTensors, adapter: Adapter, scale: float) -> None:
        self._base = base
        self._adapter = adapter
        self._scale = scale
        self._result = TiedTensors(base)
        self._where = printable(adapter.name)
        self._embedding = embeddings.input_name(base)
        self._dropped, self._added = _prefixes(base, list(adapter.updates))

    def run(self) -> LazyTensors:
        for name, tensor in self._adapter.saved.items():
            self._replace(name, tensor)
        updated_groups = set()
        for module, update in self._adapter.updates.items():
            name = self._weight_of(module)
            group = self._result.group_of(name)
            # Tied layers that were trained as one list one update twice. PEFT's merge adds both.
            if not (group in updated_groups and self._adapter.keeps_ties):
                self._update(name, module, update)
            updated_groups.add(group)
        self._fit_vocabulary()
        return dict(self._result)

    def _fit_vocabulary(self) -> None:
        """BART has a buffer as long as its vocabulary, which an adapter does not save."""
        bias = self._result.get(_OF_EACH_TOKEN)
        name = embeddings.input_name(self._result)
        if bias is not None and name and bias.shape != (1, size := self._result[name].shape[0]):
            zeros = as_lazy(np.zeros((1, size), np.float32)).astype(bias.dtype)
            self._result.set_alone(_OF_EACH_TOKEN, concatenate([bias, zeros], 1)[:, :size])

    def _in_base(self, name: str) -> str:
        """transformers gives some tensors other names in memory than in its files."""
        for exact in (self._added + name.removeprefix(self._dropped), name):
            if exact in self._base:
                return exact
        alike = self._by_essence.get(_essence(name), [])
        return alike[0] if len(alike) == 1 else name

    @functools.cached_property
    def _by_essence(self) -> dict[tuple[str, ...], list[str]]:
        found: dict[tuple[str, ...], list[str]] = {}
        for name in self._base:
            found.setdefault(_essence(name), []).append(name)
        return found

    @functools.cached_property
    def _by_outline(self) -> dict[object, list[str]]:
        found: dict[object, list[str]] = {}
        for name, tensor in self._base.items():
            found.setdefault(_outline(name, tensor), []).append(name)
        return found

    def _renamed(self, name: str, tensor: LazyTensor) -> str:
        """A saved module in a numbered layer cannot be new, as a classifier can."""
        if name in self._base or not _numbers(name):
            return name
        alike = self._by_outline.get(_outline(name, tensor), [])
        if len(alike) != 1:
            raise self._lacking(name)
        return alike[0]

    def _lacking(self, name: str) -> Exception:
        stem = name.removesuffix("weight")
        if any(self._in_base(stem + part) in self._base for part in ("qweight", "weight_packed")):
            return self._quantised(name)
        return NoMatchError(
            f"{self._where} changes {quote(name)}, which the base lacks.{near(name, self._base)} "
            f"Merge it into the model that it was trained on{self._adapter.base_hint}; if this is "
            "that model, its library renames the tensor, so use PEFT's merge_and_unload."
        )

    def _holds_codes(self, name: str) -> bool:
        """Whether a weight is quantised. bitsandbytes may keep its codes in a float dtype."""
        return self._result[name].dtype not in CASTABLE or f"{name}.absmax" in self._base

    def _quantised(self, name: str) -> Exception:
        return UnsupportedError(
            f"{self._where}: the base's {quote(name)} is quantised; open the base with "
            + Advice("dequantize=True", "--dequantize")
        )

    def _stored_as(self, name: str) -> str:
        """transformers does not store an output head that is tied to the embedding."""
        name = self._in_base(name)
        if self._embedding and name not in self._result and embeddings.is_head(name):
            return self._embedding
        return name

    def _stands_for_the_head(self, name: str) -> bool:
        """Whether it is the embedding, of a model whose tied head is not stored."""
        if name != self._embedding or not self._adapter.has_head:
            return False
        return not any(map(embeddings.is_head, self._result))

    def _replace(self, given: str, tensor: LazyTensor) -> None:
        is_copy = self._adapter.is_own_copy(given)
        name = self._renamed(self._in_base(given) if is_copy else self._stored_as(given), tensor)
        if name in self._base and tensor.dtype in CASTABLE and self._holds_codes(name):
            raise self._quantised(name)  # its scales would stay, and be applied to the new values
        old = self._base.get(name, self._base.get(self._stored_as(given)))
        if old is not None and {old.dtype, tensor.dtype} <= CASTABLE:
            tensor = _rounded_unless_cast(tensor, old.dtype)
        if not is_copy:
            self._result.set_with_ties(name, tensor)
            return
        self._result.set_alone(name, tensor)
        if self._stands_for_the_head(name):
            self._result.set_alone(embeddings.HEAD, self._base[name])

    def _weight_of(self, module: str) -> str:
        names = [self._stored_as(f"{module}.{last}") for last in _WEIGHT_NAMES]
        if (name := next(filter(self._result.__contains__, names), None)) is None:
            raise self._lacking(names[0])
        return name

    def _update(self, name: str, module: str, update: Update) -> None:
        if self._holds_codes(name):
            raise self._quantised(name)
        factor = self._scale * update.scaling
        self._result.set_with_ties(name, self._merged(name, module, update, factor))
        if update.bias is not None:
            bias = name.removesuffix("weight") + "bias"
            if bias not in self._result:
                raise NoMatchError(f"{self._where} changes {quote(bias)}, which the base lacks")
            if factor != 0:
                self._result.set_alone(bias, self._result[bias] + update.bias * factor)
        is_shared = self._result.is_tied(name) or self._stands_for_the_head(name)
        if is_shared and not self._adapter.keeps_ties:
            warn(
                f"{self._where}: {quote(module)} shares its weight with another layer, which the "
                "merge changes too, as PEFT's does; train with ensure_weight_tying to have both",
                UserWarning,
            )

    def _merged(self, name: str, module: str, update: Update, factor: float) -> LazyTensor:
        weight = self._result[name]
        rank = update.down.shape[0]
        down = update.down.reshape(rank, -1)
        up = update.up.reshape(-1, rank) * factor
        shape = up.shape[0], down.shape[1]
        is_flipped = update.is_embedding or self._is_flipped(name, module, shape)
        flat = weight.shape[0] if weight.shape else 0, math.prod(weight.shape[1:])
        if flat != (shape[::-1] if is_flipped else shape):
            raise ValueError(
                f"{self._where}: its update of shape {shape} does not fit {quote(name)}, of shape "
                f"{weight.shape}. Merge it into the model that it was trained on"
                f"{self._adapter.base_hint}."
            )
        merged = weight.reshape(flat)
        if factor != 0:  # zero times an infinity would be NaN
            merged = merged + (down.T @ up.T if is_flipped else up @ down)
        if update.magnitude is not None:
            merged = _with_magnitude(merged, update.magnitude, is_flipped)
        return merged.reshape(weight.shape)

    def _is_flipped(self, name: str, module: str, update: tuple[int, int]) -> bool:
        """Whether it is stored as (in, out). The config has one flag, which the last layer set."""
        shape = self._result[name].shape
        if len(shape) != 2 or embeddings.is_head(f"{module}.weight"):
            return False
        if shape[0] != shape[1]:
            return shape != update
        return self._layouts.get(_parent(name), self._adapter.fan_in_fan_out)

    @functools.cached_property
    def _layouts(self) -> dict[str, bool]:
        """By module: whether a layer of it is (in, out), where its bias tells."""
        layouts = {}
        for name, weight in self._base.items():
            bias = self._base.get(name.removesuffix("weight") + "bias")
            if bias is not None and len(weight.shape) == len(set(weight.shape)) == 2:
                layouts[_parent(name)] = bias.shape == weight.shape[1:]
        return layouts


def _rounded_unless_cast(tensor: LazyTensor, dtype: DType) -> LazyTensor:
    """A saved module takes the base's dtype, but a cast of the result starts from its own."""
    if tensor.dtype is dtype:
        return tensor
    values = tensor._expression
    return LazyTensor(rounded(converted(values, working_dtype([values])), dtype))


def _numbers(name: str) -> list[str]:
    return [part for part in name.split(".") if part.isdecimal()]


def _outline(name: str, tensor: LazyTensor) -> object:
    """What a library keeps when it renames: the layers' numbers, the last two parts, the shape."""
    return tuple(_numbers(name)), tuple(name.split(".")[-2:]), tensor.shape


def _essence(name: str) -> tuple[str, ...]:
    """Without the wrappers that come and go between a library's releases."""
    if embeddings.is_head(name) and not _numbers(name):
        return (embeddings.HEAD,)
    return tuple(part for part in name.split(".") if part not in _WRAPPERS)


def _parent(name: str) -> str:
    return name.rpartition(".")[0].rpartition(".")[0]


def _with_magnitude(weight: LazyTensor, magnitude: LazyTensor, is_flipped: bool) -> LazyTensor:
    """DoRA gives each output's weights a learnt length."""
    rows = weight.T if is_flipped else weight
    lengths = square_root((rows * rows) @ np.ones((rows.shape[1], 1), np.float32))
    rows = rows * (magnitude.reshape(-1, 1) / lengths)
    return rows.T if is_flipped else rows


def _prefixes(base: LazyTensors, modules: list[str]) -> tuple[str, str]:
    """What to drop and to add. A model with a head has its body under a prefix; a file may not."""
    firsts = [
        dict.fromkeys(re.sub(r"(?s)\..*", ".", n) for n in names) for names in (modules, base)
    ]
    options = [("", ""), *((old, "") for old in firsts[0]), *(("", new) for new in firsts[1])]

    def found(pair: tuple[str, str]) -> int:
        return sum(f"{pair[1]}{m.removeprefix(pair[0])}.weight" in base for m in modules)

    return max(options[:100], key=found)
