"""How torch's and Paddle's layers differ in what they store. A layer's class decides."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

from tensorhaul._common.text.messages import quote
from tensorhaul._common.values.tensors import Shape

Convention = Literal["torch", "paddle"]
_TORCH_STATISTICS, _PADDLE_STATISTICS = ("running_mean", "running_var"), ("_mean", "_variance")
# Weight norm, spectral norm and pruning keep a weight under other names.
_MATRICES = ("weight", "weight_v", "weight_orig", "weight_mask")
_NORM_PARTS = {"parametrizations.weight.original0": "weight_g"}
_NORM_PARTS["parametrizations.weight.original1"] = "weight_v"
_CROSS_ATTENTION = {"torch": "multihead_attn", "paddle": "cross_attn"}
_RECURRENT = re.compile(r"((?:weight|bias)_(?:ih|hh))_l(\d+)(_reverse)?")


class _Pair(NamedTuple):
    """Either side may be empty. Several tensors on one side are one on the other, joined."""

    torch: tuple[str, ...]
    paddle: tuple[str, ...]
    transposed: bool = False
    torch_shape: Shape | None = None
    paddle_shape: Shape | None = None
    is_saved: bool = True  # or only looked for, as another spelling


class Side(NamedTuple):
    names: tuple[str, ...]
    shape: Shape | None  # if the other side's differs


class Counterpart(NamedTuple):
    """Some of a model's tensors, and those that the other framework has in their place."""

    own: Side
    other: Side
    transposed: bool
    is_saved: bool = True


def check_convention(convention: object) -> None:
    if convention not in (None, *get_args(Convention)):
        raise ValueError(f'unknown convention {quote(convention)}; use "torch" or "paddle"')


def counterparts(
    framework: str, layers: Iterable[tuple[str, Any]], shapes: Mapping[str, Shape]
) -> list[Counterpart]:
    """Of the tensors that differ. `layers` has each layer's path, and a parent before its parts."""
    owned: dict[str, dict[str, Shape]] = {}
    for name, shape in shapes.items():
        for cut in [0, *(match.end() for match in re.finditer(r"\.", name))][-3:]:
            owned.setdefault(name[:cut], {})[name[cut:]] = shape
    found: list[Counterpart] = []
    moves: dict[str, str] = {}  # of paths
    claimed: set[str] = set()
    for path, layer in layers:
        prefix, kinds = f"{path}." if path else "", _kinds(framework, layer)
        if "TransformerDecoderLayer" in kinds:
            (other,) = (name for key, name in _CROSS_ATTENTION.items() if key != framework)
            moves[f"{prefix}{_CROSS_ATTENTION[framework]}."] = f"{prefix}{other}."
        own_names: set[str] = set()
        for pair in _pairs(kinds, layer, owned.get(prefix, {}), framework == "torch"):
            sides = [
                Side(tuple(prefix + name for name in names), shape)
                for names, shape in (
                    (pair.torch, pair.torch_shape),
                    (pair.paddle, pair.paddle_shape),
                )
            ]
            own, theirs = sides if framework == "torch" else reversed(sides)
            if all(name in shapes for name in own.names):
                # Where attention is not fused, as in transformers, its projections are Linear.
                is_saved = pair.is_saved and claimed.isdisjoint(own.names)
                found.append(Counterpart(own, theirs, pair.transposed, is_saved))
                own_names.update(own.names)
        claimed |= own_names
    for name in shapes if moves else ():
        if name not in claimed and name.startswith(tuple(moves)):
            found.append(Counterpart(Side((name,), None), Side((name,), None), False))
    return [entry._replace(other=_moved(entry.other, moves)) for entry in found]


def _moved(side: Side, moves: Mapping[str, str]) -> Side:
    for old, new in moves.items():
        if side.names and side.names[0].startswith(old):
            return Side(tuple(new + name.removeprefix(old) for name in side.names), side.shape)
    return side


def _kinds(framework: str, layer: Any) -> set[str]:
    """The names of its classes that are the framework's own. Parallel layers may be anyone's."""
    classes = type(layer).__mro__
    kinds = {kind.__name__ for kind in classes if kind.__module__.partition(".")[0] == framework}
    is_parallel = any(kind.__name__.endswith("ParallelLinear") for kind in classes)
    is_fused = "FusedLinear" in kinds and not layer.transpose_weight
    return kinds | {"Linear"} if is_parallel or is_fused else kinds


def _pairs(
    kinds: set[str], layer: Any, held: Mapping[str, Shape], is_torch: bool
) -> Iterator[_Pair]:
    is_linear = "Linear" in kinds
    for old, new in _NORM_PARTS.items():
        flat = (-1,) if new == "weight_g" else None
        yield _Pair((old,), (new,), is_linear, held.get(old), flat, is_saved=is_torch)
    if "weight_g" in held and "weight_v" in held:
        shape = held["weight_g"] if is_torch else (-1, *[1] * (len(held["weight_v"]) - 1))
        yield _Pair(("weight_g",), ("weight_g",), False, shape, (-1,))
    if is_linear:
        yield from (_Pair((name,), (name,), True) for name in _MATRICES)
        yield _Pair(("parametrizations.weight.original",), ("weight_orig",), True)
    elif kinds & {"_BatchNorm", "_BatchNormBase", "BatchNorm"}:
        yield from map(_Pair, zip(_TORCH_STATISTICS), zip(_PADDLE_STATISTICS))
        yield _Pair(("num_batches_tracked",), ())
    elif kinds & {"_InstanceNorm", "_InstanceNormBase"}:
        yield _Pair(("weight",), ("scale",))
    elif "PReLU" in kinds:
        yield _Pair(("weight",), ("_weight",))
    elif "Bilinear" in kinds:
        yield _Pair(("bias",), ("bias",), False, (-1,), (1, -1))
    elif "LayerNorm" in kinds:
        shape = tuple(layer.normalized_shape if is_torch else layer._normalized_shape)
        for name in ("weight", "bias") if len(shape) > 1 else ():
            yield _Pair((name,), (name,), False, shape, (-1,))
    elif kinds & {"MultiheadAttention", "MultiHeadAttention"}:
        yield from _attention(layer.kdim == layer.vdim == layer.embed_dim)
    elif "RNNBase" in kinds:
        yield from _recurrent(held)


def _attention(is_fused: bool) -> Iterator[_Pair]:
    yield _Pair(("in_proj_bias",), tuple(f"{x}_proj.bias" for x in "qkv"))
    if is_fused:
        yield _Pair(("in_proj_weight",), tuple(f"{x}_proj.weight" for x in "qkv"), True)
    else:
        yield from (_Pair((f"{x}_proj_weight",), (f"{x}_proj.weight",), True) for x in "qkv")


def _recurrent(held: Mapping[str, Shape]) -> Iterator[_Pair]:
    """Paddle lists each weight twice: under torch's name, and in its cell."""
    for match in filter(None, map(_RECURRENT.fullmatch, held)):
        cell = "cell_bw" if match[3] else "cell_fw" if f"{match[0]}_reverse" in held else "cell"
        yield _Pair((match[0],), (match[0],))
        yield _Pair((match[0],), (f"{match[2]}.{cell}.{match[1]}",))
