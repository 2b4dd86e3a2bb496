"""How torch's and Paddle's layers differ in what they store. A layer's class decides."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

from tensorhaul._common.text.messages import quote
from tensorhaul._common.values.tensors import Shape

Convention = Literal["torch", "paddle", "flax"]
# Batch norm's statistics, by torch's names.
_STATISTICS = {"running_mean": "_mean", "running_var": "_variance"}
# Weight norm, spectral norm and pruning keep a weight under other names.
_MATRICES = ("weight", "weight_v", "weight_orig", "weight_mask")
_NORM = ("weight_g", "weight_v")
_PARAMETRIZED_NORM = ("parametrizations.weight.original0", "parametrizations.weight.original1")
_CROSS_ATTENTION = {"torch": "multihead_attn", "paddle": "cross_attn"}
_RECURRENT = re.compile(r"(?P<tensor>(?:weight|bias)_(?:ih|hh))_l(?P<layer>\d+)(?P<back>_reverse)?")
_FLAT = (-1,)


class _Pair(NamedTuple):
    """The names that each framework has for the same values, within one layer.

    Either side may be empty. Several tensors on one side are one on the other, joined.
    """

    torch: tuple[str, ...]
    paddle: tuple[str, ...]
    transposed: bool = False
    torch_shape: Shape | None = None
    paddle_shape: Shape | None = None
    is_saved: bool = True  # or only looked for, as another spelling
    doubt: str = ""


class Side(NamedTuple):
    """One framework's tensors in a `Counterpart`."""

    names: tuple[str, ...]
    shape: Shape | None  # if the other side's differs


class Kernel(NamedTuple):
    """The steps, in this order, that give a tensor of torch's or Paddle's the layout of Flax."""

    axes: tuple[int, ...] | None = None  # their new order
    flipped: int = 0  # how many of the first axes then run backwards
    shapes: tuple[Shape, Shape] | None = None  # before and after a reshape


class Counterpart(NamedTuple):
    """Some of a model's tensors, and those that the other framework has in their place."""

    own: Side
    other: Side
    transposed: bool
    is_saved: bool = True
    kernel: Kernel | None = None  # where one side is Flax
    refusal: str = ""  # why it cannot be ported, and a cure
    doubt: str = ""  # what the twin has to be like, where no shape shows it


def check_convention(convention: object) -> None:
    if convention not in (None, *get_args(Convention)):
        raise ValueError(f'unknown convention {quote(convention)}; use "torch", "paddle" or "flax"')


def counterparts(
    framework: str, layers: Iterable[tuple[str, Any]], shapes: Mapping[str, Shape]
) -> list[Counterpart]:
    """The tensors of a model that the other framework stores differently.

    `layers` has each layer's path, and a parent before its parts. `shapes` has every tensor.
    """
    shapes_under = _by_prefix(shapes)
    found: list[Counterpart] = []
    moves: dict[str, str] = {}  # the prefixes of the layers that the other framework names anew
    claimed: set[str] = set()
    for path, layer in layers:
        prefix = f"{path}." if path else ""
        kinds = kinds_of(framework, layer)
        if "TransformerDecoderLayer" in kinds:
            other = "paddle" if framework == "torch" else "torch"
            moves[f"{prefix}{_CROSS_ATTENTION[framework]}."] = f"{prefix}{_CROSS_ATTENTION[other]}."
        held = shapes_under.get(prefix, {})
        in_this_layer: set[str] = set()
        for pair in _pairs(kinds, layer, held, is_torch=framework == "torch"):
            own, theirs = _sides(pair, prefix, framework)
            if all(name in shapes for name in own.names):
                # Where attention is not fused, as in transformers, its projections are Linear.
                is_saved = pair.is_saved and claimed.isdisjoint(own.names)
                found.append(Counterpart(own, theirs, pair.transposed, is_saved, doubt=pair.doubt))
                in_this_layer.update(own.names)
        claimed |= in_this_layer
    if moves:
        return _with_moves(found, moves, [name for name in shapes if name not in claimed])
    return found


def _by_prefix(shapes: Mapping[str, Shape]) -> dict[str, dict[str, Shape]]:
    """For each layer's prefix, the tensors up to three levels below it, by their names there."""
    shapes_under: dict[str, dict[str, Shape]] = {}
    for name, shape in shapes.items():
        cuts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        for cut in cuts[-3:]:
            shapes_under.setdefault(name[:cut], {})[name[cut:]] = shape
    return shapes_under


def _sides(pair: _Pair, prefix: str, framework: str) -> tuple[Side, Side]:
    """The model's side of a pair and then the other one, with whole names."""
    torch = Side(tuple(prefix + name for name in pair.torch), pair.torch_shape)
    paddle = Side(tuple(prefix + name for name in pair.paddle), pair.paddle_shape)
    if framework == "torch":
        return torch, paddle
    return paddle, torch


def _with_moves(
    found: list[Counterpart], moves: Mapping[str, str], unclaimed: list[str]
) -> list[Counterpart]:
    """Rename the other side's layers. The `unclaimed` tensors in them differ only in that."""
    prefixes = tuple(moves)
    entries = list(found)
    for name in unclaimed:
        if name.startswith(prefixes):
            side = Side((name,), shape=None)
            entries.append(Counterpart(own=side, other=side, transposed=False))
    return [entry._replace(other=_moved(entry.other, moves)) for entry in entries]


def _moved(side: Side, moves: Mapping[str, str]) -> Side:
    for old, new in moves.items():
        if side.names and side.names[0].startswith(old):
            return Side(tuple(new + name.removeprefix(old) for name in side.names), side.shape)
    return side


def kinds_of(framework: str, layer: Any) -> set[str]:
    """The names of its classes that are the framework's own. Parallel layers may be anyone's."""
    classes = type(layer).__mro__
    kinds = {_name(kind) for kind in classes if kind.__module__.partition(".")[0] == framework}
    is_parallel = any(kind.__name__.endswith("ParallelLinear") for kind in classes)
    is_fused = "FusedLinear" in kinds and not layer.transpose_weight
    if is_parallel or is_fused:
        kinds.add("Linear")
    return kinds


def _name(kind: type) -> str:
    """The layers of `paddle.compat` have torch's layout, under the names of Paddle's own."""
    is_torchs = kind.__module__.startswith("paddle.compat.")
    return f"compat.{kind.__name__}" if is_torchs else kind.__name__


def refusals_of_graphs(
    layers: Iterable[tuple[str, Any]], shapes: Mapping[str, Shape], theirs: str
) -> list[Counterpart]:
    """The weights that may need porting, in torch's layers whose classes a compiler has dropped."""
    refusal = "a scripted, traced or exported module has lost its layers' classes; use the original"
    in_graphs: tuple[str, ...] = ()
    found = []
    for path, layer in layers:
        prefix = f"{path}." if path else ""
        kinds = kinds_of("torch", layer)
        if kinds & {"GraphModule", "UnflattenedModule"}:
            in_graphs += (prefix,)
        is_bare = type(layer).__name__ in ("Module", "InterpreterModule") or prefix in in_graphs
        if "ScriptModule" in kinds or (is_bare and prefix.startswith(in_graphs)):
            rank = len(shapes.get(f"{prefix}weight", ()))
            if rank == 2 or (rank > 2 and theirs == "flax"):
                side = Side((f"{prefix}weight",), shape=None)
                found.append(Counterpart(side, side, transposed=True, refusal=refusal))
    return found


def _pairs(
    kinds: set[str], layer: Any, held: Mapping[str, Shape], is_torch: bool
) -> Iterator[_Pair]:
    """What may differ in a layer of these kinds, which holds the tensors of `held`."""
    yield from _weight_norm(layer, held, is_linear="Linear" in kinds, is_torch=is_torch)
    if "Linear" in kinds:
        for name in _MATRICES:
            yield _Pair((name,), (name,), transposed=True)
        parametrized = ("parametrizations.weight.original",)
        yield _Pair(parametrized, ("weight_orig",), transposed=True, is_saved=is_torch)
    elif kinds & {"_BatchNorm", "_BatchNormBase", "BatchNorm"}:
        for torch_name, paddle_name in _STATISTICS.items():
            yield _Pair((torch_name,), (paddle_name,))
        yield _Pair(("num_batches_tracked",), ())
    elif kinds & {"_InstanceNorm", "_InstanceNormBase"}:
        yield _Pair(("weight",), ("scale",))
    elif "PReLU" in kinds:
        yield _Pair(("weight",), ("_weight",))
    elif "Bilinear" in kinds:
        yield _Pair(("bias",), ("bias",), torch_shape=_FLAT, paddle_shape=(1, -1))
    elif "LayerNorm" in kinds:
        shape = tuple(layer.normalized_shape if is_torch else layer._normalized_shape)
        if len(shape) > 1:
            for name in ("weight", "bias"):
                yield _Pair((name,), (name,), torch_shape=shape, paddle_shape=_FLAT)
    elif kinds & {"MultiheadAttention", "MultiHeadAttention"}:
        yield from _attention(is_fused=layer.kdim == layer.vdim == layer.embed_dim)
    elif "RNNBase" in kinds:
        yield from _recurrent(held)


def _weight_norm(
    layer: Any, held: Mapping[str, Shape], is_linear: bool, is_torch: bool
) -> Iterator[_Pair]:
    """A weight's magnitude and direction, which any layer may have.

    torch's magnitude shows by its shape which axis it follows. Paddle's is flat.
    """
    spellings = [names for names in (_PARAMETRIZED_NORM, _NORM) if held.keys() >= set(names)]
    if not spellings:
        return
    magnitude, direction = spellings[0]
    doubt = ""
    if is_torch:
        shape = held[magnitude]
        if is_linear and len(set(held[direction])) == 1 and math.prod(shape) > 1:
            dim = 1 if shape[0] > 1 else 0
            doubt = f"its Paddle twin needs weight_norm(dim={dim}), as its Linear is transposed"
    else:
        shape = _torchs_magnitude(layer, held[direction], is_linear)
    flat = _FLAT if shape else None  # one norm of the whole weight is a scalar in both
    pair = _Pair(("weight_g",), ("weight_g",), torch_shape=shape, paddle_shape=flat, doubt=doubt)
    original0, original1 = _PARAMETRIZED_NORM
    yield pair._replace(torch=(original0,), is_saved=is_torch)
    yield _Pair((original1,), ("weight_v",), transposed=is_linear, is_saved=is_torch)
    yield pair


def _torchs_magnitude(layer: Any, direction: Shape, is_linear: bool) -> Shape:
    """The shape that torch gives the magnitude of a Paddle layer's twin."""
    hooks = layer._forward_pre_hooks.values()
    dims = (hook.dim for hook in hooks if type(hook).__name__ == "WeightNorm")
    dim = next(dims, 0)
    if dim == -1:  # one norm of the whole weight
        return ()
    shape = tuple(size if axis == dim else 1 for axis, size in enumerate(direction))
    return shape[::-1] if is_linear else shape


def _attention(is_fused: bool) -> Iterator[_Pair]:
    """Attention's projections. torch joins their biases, and their weights too if they fit."""
    yield _Pair(("in_proj_bias",), ("q_proj.bias", "k_proj.bias", "v_proj.bias"))
    if is_fused:
        weights = ("q_proj.weight", "k_proj.weight", "v_proj.weight")
        yield _Pair(("in_proj_weight",), weights, transposed=True)
        return
    for projection in ("q_proj", "k_proj", "v_proj"):
        yield _Pair((f"{projection}_weight",), (f"{projection}.weight",), transposed=True)


def _recurrent(held: Mapping[str, Shape]) -> Iterator[_Pair]:
    """A recurrent layer's weights. Paddle lists each twice: under torch's name, and in its cell."""
    for name in held:
        match = _RECURRENT.fullmatch(name)
        if match is None:
            continue
        if match["back"]:
            cell = "cell_bw"
        elif f"{name}_reverse" in held:
            cell = "cell_fw"
        else:
            cell = "cell"
        yield _Pair((name,), (name,))
        yield _Pair((name,), (f"{match['layer']}.{cell}.{match['tensor']}",))
