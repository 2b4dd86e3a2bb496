"""How Flax's layers differ from torch's and Paddle's in what they store.

A layer's class decides. One of a framework's own that is not listed here is refused.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorhaul._common.values.tensors import Shape
from tensorhaul._frameworks.conventions import Counterpart, Kernel, Side, kinds_of

FLAX = "flax"
# These hold whatever their user puts in them, which keeps its name and its layout.
_CONTAINERS = {
    *("Module", "Layer", "Sequential", "ModuleList", "ModuleDict", "LayerList", "LayerDict"),
    *("ParameterList", "ParameterDict", "List", "Dict"),
}
_FLAXS_BASES = {"Pytree", "Object", "Representable", "SequenceReprMixin", "MappingReprMixin"}
_BATCH_NORMS = {"BatchNorm", "_BatchNorm", "_BatchNormBase"}
_INSTANCE_NORMS = {"InstanceNorm", "_InstanceNorm", "_InstanceNormBase"}
_ATTENTIONS = {"MultiHeadAttention", "MultiheadAttention"}
_CONVOLUTIONS = {"Conv", *(f"Conv{rank}{letter}" for rank in "123" for letter in "dD")}
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj"}
_STACKED = "it is a stack of layers; take them apart with lazy tensors"
_IN_SEQUENCE = "layers."  # where Flax's Sequential keeps what the others number directly


class _Pair(NamedTuple):
    """The names that Flax and the other framework have for the same values, within one layer."""

    flax: tuple[str, ...]
    other: tuple[str, ...]
    kernel: Kernel | None = None  # if they lie differently


class _Layer(NamedTuple):
    module: Any
    kinds: set[str]
    prefix: str
    twins_prefix: str


def counterparts(
    own: str,
    theirs: str,
    layers: Iterable[tuple[str, Any]],
    shapes: Mapping[str, Shape],
    stored: Collection[str],
) -> list[Counterpart]:
    """Every tensor of a model, where one of the two conventions is Flax's.

    Where a twin may be built in two ways, the `stored` names say which.
    """
    is_flax = own == FLAX
    stored_prefixes = {prefix for name in stored for prefix in _prefixes(name)}
    by_prefix = _named_layers(own, layers, stored_prefixes)
    held: dict[str, dict[str, Shape]] = {prefix: {} for prefix in by_prefix}
    for name, shape in shapes.items():
        owner = _owner(name, by_prefix, is_flax)
        held[owner][name.removeprefix(owner)] = shape

    found = []
    for prefix, layer in by_prefix.items():
        is_unfused = f"{layer.twins_prefix}q_proj." in stored_prefixes
        table = _Table(layer, held[prefix], own, theirs)
        unclaimed = dict(held[prefix])
        for pair in table.pairs(is_unfused):
            ours, others = (pair.flax, pair.other) if is_flax else (pair.other, pair.flax)
            if all(name in unclaimed for name in ours):
                found.append(_counterpart(layer, ours, others, pair.kernel))
                unclaimed = {name: shape for name, shape in unclaimed.items() if name not in ours}
        names = sorted(unclaimed, key=lambda name: "bias" in name)  # an error names the first
        refusal = _STACKED if table.is_stacked() else _refusal(layer, is_flax)
        found += [_counterpart(layer, (n,), (n,))._replace(refusal=refusal) for n in names]
    return found


def _prefixes(name: str) -> Iterator[str]:
    """For `a.b.c`: the empty one, `a.` and `a.b.`."""
    yield ""
    yield from (name[: cut + 1] for cut, letter in enumerate(name) if letter == ".")


def _named_layers(
    own: str, layers: Iterable[tuple[str, Any]], stored_prefixes: set[str]
) -> dict[str, _Layer]:
    """Each layer by its prefix, with the prefix that its twin has."""
    found: dict[str, _Layer] = {}
    for path, module in layers:
        prefix = f"{path}." if path else ""
        twins_prefix = prefix
        outer = [found[outer] for outer in _prefixes(path) if outer in found and outer != prefix]
        if outer:
            parent = outer[-1]
            # Flax's list of a Sequential's layers is a layer of its own in between.
            if own == FLAX and len(outer) > 1 and "Sequential" in outer[-2].kinds:
                parent = outer[-2] if prefix.startswith(outer[-2].prefix + _IN_SEQUENCE) else parent
            twins_prefix = _twins_prefix(parent, prefix, own, stored_prefixes)
        found[prefix] = _Layer(module, kinds_of(own, module), prefix, twins_prefix)
    return found


def _twins_prefix(parent: _Layer, prefix: str, own: str, stored_prefixes: set[str]) -> str:
    inner = prefix.removeprefix(parent.prefix)
    if "Sequential" in parent.kinds:
        twin_has_a_list = parent.twins_prefix + _IN_SEQUENCE in stored_prefixes
        if own == FLAX and not twin_has_a_list:
            inner = inner.removeprefix(_IN_SEQUENCE)
        elif own != FLAX and inner[:-1].isdecimal() and (twin_has_a_list or not stored_prefixes):
            inner = _IN_SEQUENCE + inner
    return parent.twins_prefix + inner


def _owner(name: str, layers: Mapping[str, _Layer], is_flax: bool) -> str:
    """The prefix of the layer that decides about a tensor."""
    prefixes = [prefix for prefix in _prefixes(name) if prefix in layers]
    for prefix in prefixes:
        kinds = layers[prefix].kinds
        inner = name.removeprefix(prefix).partition(".")[0]
        if kinds & _ATTENTIONS:
            if inner not in ("query_ln", "key_ln"):
                return prefix
        elif is_flax and _is_a_librarys(layers[prefix]):
            return prefix  # a recurrent cell is made of Linear layers, and its twin is not
    return prefixes[-1]


def _is_a_librarys(layer: _Layer) -> bool:
    return not layer.kinds <= _CONTAINERS | _FLAXS_BASES


def _refusal(layer: _Layer, is_flax: bool) -> str:
    """Why a tensor of this layer that has no pair cannot be ported; or nothing."""
    if not _is_a_librarys(layer):
        return ""
    kind = type(layer.module).__name__
    if not is_flax and any("Transpose" in name for name in layer.kinds):
        return (
            f"Flax lays out the kernel of a {kind} in two ways, and only its own layer says which; "
            "give the call the Flax model, with the other framework as the convention"
        )
    return f"it is not known how the other framework lays it out in a {kind}; use lazy tensors"


def _counterpart(
    layer: _Layer, ours: tuple[str, ...], theirs: tuple[str, ...], kernel: Kernel | None = None
) -> Counterpart:
    return Counterpart(
        own=Side(tuple(layer.prefix + name for name in ours), shape=None),
        other=Side(tuple(layer.twins_prefix + name for name in theirs), shape=None),
        transposed=False,
        kernel=kernel,
    )


class _Table:
    """The pairs of one layer, which holds the tensors of `held`."""

    def __init__(self, layer: _Layer, held: Mapping[str, Shape], own: str, theirs: str) -> None:
        self._module = layer.module
        self._kinds = layer.kinds
        self._held = held
        self._is_flax = own == FLAX
        self._with_torch = "torch" in (own, theirs)
        self._dense = Kernel(axes=(1, 0)) if self._with_torch else None

    def pairs(self, is_unfused: bool) -> Iterator[_Pair]:
        """`is_unfused` if the twin's attention is known to have a Linear for each projection."""
        kinds = self._kinds
        bias = _Pair(("bias",), ("bias",))
        if self.is_stacked():
            return
        if kinds & _ATTENTIONS:
            yield from self._attention(is_unfused)
        elif "Linear" in kinds:
            yield from (_Pair(("kernel",), ("weight",), self._dense), bias)
        elif kinds & _CONVOLUTIONS or (self._is_flax and "ConvTranspose" in kinds):
            yield from (_Pair(("kernel",), ("weight",), self._convolution()), bias)
        elif kinds & {"Embed", "Embedding"}:
            yield _Pair(("embedding",), ("weight",))
        elif kinds & _BATCH_NORMS:
            yield from (_Pair(("scale",), ("weight",)), bias, *self._statistics())
        elif kinds & _INSTANCE_NORMS:
            yield from (_Pair(("scale",), ("weight" if self._with_torch else "scale",)), bias)
        elif kinds & {"LayerNorm", "RMSNorm", "GroupNorm"}:
            yield _Pair(("scale",), ("weight",), self._flattened("weight"))
            yield _Pair(("bias",), ("bias",), self._flattened("bias"))
        elif "PReLU" in kinds and set(self._held.values()) <= {(), (1,)}:
            name = "weight" if self._with_torch else "_weight"
            yield _Pair(("negative_slope",), (name,), Kernel(shapes=((1,), ())))

    def is_stacked(self) -> bool:
        """`nnx.vmap` and `nnx.scan` give a layer's kernels one more axis."""
        if not self._is_flax:
            return False
        if self._kinds & _ATTENTIONS:
            return len(self._held.get("query.kernel", ())) > 3
        if not self._kinds & {"Linear", "Conv", "ConvTranspose"}:
            return False
        window = self._module.kernel_size if "Linear" not in self._kinds else ()
        return len(self._held.get("kernel", ())) > 2 + np.size(window)

    def _statistics(self) -> Iterator[_Pair]:
        yield _Pair(("mean",), ("running_mean" if self._with_torch else "_mean",))
        yield _Pair(("var",), ("running_var" if self._with_torch else "_variance",))
        if self._with_torch:
            yield _Pair((), ("num_batches_tracked",))

    def _flattened(self, name: str) -> Kernel | None:
        """Only torch gives the weights of a norm over several axes those axes."""
        shape = self._held.get(name, ())
        if self._is_flax or len(shape) < 2:
            return None
        return Kernel(shapes=(shape, (math.prod(shape),)))

    def _convolution(self) -> Kernel:
        """Flax has (window..., in, out), and the others (out, in, window...)."""
        rank = len(self._held.get("kernel" if self._is_flax else "weight", ()))
        window = tuple(range(2, rank))
        if "ConvTranspose" in self._kinds and not self._module.transpose_kernel:
            return Kernel(axes=(*window, 0, 1), flipped=len(window))
        return Kernel(axes=(*window, 1, 0))

    def _attention(self, is_unfused: bool) -> Iterator[_Pair]:
        """Flax gives the heads an axis of their own."""
        shapes = self._projection_shapes()
        axes = (1, 0) if self._with_torch else None
        kernels = {}
        biases = {}
        for name in _PROJECTIONS:
            width, heads, size = shapes[name]
            kernels[name] = Kernel(axes=axes, shapes=((width, heads * size), shapes[name]))
            biases[name] = Kernel(shapes=((heads * size,), (heads, size)))
        heads, size, width = shapes["out"]
        out = Kernel(axes=axes, shapes=((heads * size, width), shapes["out"]))
        yield _Pair(("out.kernel",), ("out_proj.weight",), out)
        yield _Pair(("out.bias",), ("out_proj.bias",))

        fits_torchs_layer = shapes["query"][0] == heads * size == width and all(
            shapes[name][1:] == (heads, size) for name in _PROJECTIONS
        )
        if not self._with_torch or not fits_torchs_layer or (is_unfused and self._is_flax):
            for name, twin in _PROJECTIONS.items():
                yield _Pair((f"{name}.kernel",), (f"{twin}.weight",), kernels[name])
                yield _Pair((f"{name}.bias",), (f"{twin}.bias",), biases[name])
            return
        yield _Pair(tuple(f"{name}.bias" for name in biases), ("in_proj_bias",), biases["query"])
        if all(shapes[name] == shapes["query"] for name in _PROJECTIONS):
            names = tuple(f"{name}.kernel" for name in kernels)
            yield _Pair(names, ("in_proj_weight",), kernels["query"])
            return
        for name, twin in _PROJECTIONS.items():
            yield _Pair((f"{name}.kernel",), (f"{twin}_weight",), kernels[name])

    def _projection_shapes(self) -> dict[str, Shape]:
        """The shapes of Flax's four kernels."""
        if self._is_flax:
            return {name: self._held[f"{name}.kernel"] for name in (*_PROJECTIONS, "out")}
        module = self._module
        heads = (module.num_heads, module.head_dim)
        return {
            "query": (module.embed_dim, *heads),
            "key": (module.kdim, *heads),
            "value": (module.vdim, *heads),
            "out": (*heads, module.embed_dim),
        }
