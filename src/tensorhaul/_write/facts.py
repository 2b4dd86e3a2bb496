"""What is known of a set of tensors beyond their names, dtypes, shapes and values.

Every route to a save carries one `Facts` beside its tensors, so that none of them forgets a fact.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.text.errors import Error
from tensorhaul._common.text.messages import listing, printable, warn
from tensorhaul._common.values.tensors import Shape
from tensorhaul._formats import annotations, restructuring, structure
from tensorhaul._formats.structure import Converted, Noted, TensorRef
from tensorhaul._read.cast_rule import must_stay_exact

# Paddle counts steps as powers of the betas, and in bfloat16 0.999 is 1. NAdam and RAdam keep
# theirs in the parameter's shape.
_PADDLES_COUNTER = re.compile(
    r"(?s).*[_./](beta[12]_pow(_acc)?(_\d+)?|(momentum_decay_pow|mu_product|\d+_rho)_\d+)"
)
_COUNTS_STEPS = re.compile(r"(?is)(.*[._])?(steps?|count|counter|epoch|iter|iteration|updates)")
# What torch's, Paddle's and optax's optimizers call the sizes of gradients that they divide by.
_SECOND_MOMENT = re.compile(
    r"(?:^|\.)(?:(?:max_)?exp_avg_sq(?:_row|_col)?|square_avg|acc_delta|row_var|col_var|exp_inf)$"
    r"|(?:^|\.)state\..*\.(?:sum|variance)$"
    r"|[_/](?:moment|moment2|moment2_max|inf_norm|mean_square|avg_squared_\w+)_\d+$"
    r"|\.\d+\.(?:nu|v_row|v_col|sum_of_squares)(?:\.|$)"
)
_OF_OPTAX = ("opt_state", "mu", "nu", "trace", "sum_of_squares")  # its states are plain trees
_OF_A_LAYER = ("weight", "bias")
_LARGEST_FOREIGN_STATE = 32 << 20  # of JSON, so that the header stays well within its limit


class State(msgspec.Struct, frozen=True, kw_only=True):
    """The nesting and the plain values around the tensors."""

    root: Any
    is_foreign: bool = False  # whether it was first written by another library
    # Its tensors of one value that belong to a model. All others count steps, or may.
    scalar_weights: frozenset[str] = frozenset()


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    state: State | None = None
    convention: str | None = None  # the framework whose layout the tensors have
    is_transposed: bool = False  # whether some were transposed since, perhaps to port them
    scales: frozenset[str] = frozenset()  # of quantised weights, whatever they are called now
    buffers: frozenset[str] = frozenset()  # which may differ between ranks

    def is_counter(self, name: str, shape: Shape) -> bool:
        """Whether a cast could ruin a run: in bfloat16, 300 + 1 is 300."""
        is_single = math.prod(shape) == 1
        if self.state is not None and is_single:
            return name not in self.state.scalar_weights
        return _PADDLES_COUNTER.fullmatch(name) is not None

    def counts_steps(self, name: str, shape: Shape) -> bool:
        """Whether it is surely a counter. A single value may also be a loose, learnt parameter."""
        is_named_so = _COUNTS_STEPS.fullmatch(name) or _PADDLES_COUNTER.fullmatch(name)
        return bool(is_named_so) and self.is_counter(name, shape)

    def orders_parameters_unlike(self, other: "Facts") -> bool:
        """Whether the optimizers of two states are known to list their parameters differently."""
        if self.state is None or other.state is None:
            return False
        ours = list(_parameter_names(self.state.root))
        theirs = list(_parameter_names(other.state.root))
        return len(ours) == len(theirs) and not all(map(_is_same_order, ours, theirs))

    def optimizers_tensors(self) -> Collection[str]:
        """The names of the tensors that optimizers and their like keep, in order."""
        return {} if self.state is None else dict.fromkeys(_objects_tensors(self.state.root))

    def names_its_parameters(self) -> bool:
        """Whether an optimizer of its state records which parameter is which."""
        return self.state is not None and any(_parameter_names(self.state.root))

    def following(
        self, new_names: Mapping[str, str], source: str, added: Collection[str] = ()
    ) -> "Facts":
        """The facts of the tensors that `new_names` keeps, and of those that are `added`."""

        def renamed(names: frozenset[str]) -> frozenset[str]:
            return frozenset(new_names[name] for name in names if name in new_names)

        state = self.state
        if state is not None:
            state = State(
                root=_root_following(state.root, new_names, added, source),
                is_foreign=state.is_foreign,
                scalar_weights=renamed(state.scalar_weights),
            )
        return msgspec.structs.replace(
            self, state=state, scales=renamed(self.scales), buffers=renamed(self.buffers)
        )

    def as_metadata(self, given: Mapping[str, str]) -> dict[str, str]:
        """Our own keys, which record the facts in a file whose other metadata is `given`."""
        records: dict[str, str] = {}
        if self.convention != annotations.labelled_convention(given):
            records |= annotations.encode_convention(self.convention)
        if self.state is not None:
            records |= structure.encode(self.state.root, self.state.is_foreign)
            records |= annotations.encode_scalar_weights(self.state.scalar_weights)
        return records


def is_second_moment(name: str) -> bool:
    return _SECOND_MOMENT.search(name) is not None


def recorded_facts(catalog: Catalog) -> Facts:
    """What a checkpoint records or shows. Its state may name other tensors than the catalog."""
    scales = frozenset(name for name in catalog.tensors if must_stay_exact(name, catalog.dtype_of))
    return Facts(state=_state_of(catalog), convention=catalog.convention(), scales=scales)


def facts_of(catalog: Catalog) -> Facts:
    """The facts of exactly the tensors that the catalog has."""
    facts = recorded_facts(catalog)
    if facts.state is None:
        return facts
    # Dequantising, or another tool, may have added tensors or taken some away.
    nested = set(structure.tensor_names(facts.state.root))
    added = [name for name in catalog.tensors if nested.isdisjoint((name, catalog.ties.get(name)))]
    return facts.following({name: name for name in catalog.tensors}, catalog.name, added)


def _root_following(
    root: Any, new_names: Mapping[str, str], added: Collection[str], source: str
) -> Any:
    if not added and all(new_names.get(name) == name for name in structure.tensor_names(root)):
        return root
    result = restructuring.restructured(root, new_names, added)
    if result.incomplete:
        warn(
            f"{printable(source)}: some tensors of {listing(result.incomplete)} are left out, so "
            "it will not resume as it was; keep all of them, or none"
        )
    if result.contested:
        warn(
            f"{printable(source)}: the new names give several values the place of "
            f"{listing(result.contested)} in the state, so the others' keys end in #2; choose "
            "other names"
        )
    return result.root


def _state_of(catalog: Catalog) -> State | None:
    """None for a checkpoint that is only tensors by name."""
    if annotations.STATE in (catalog.metadata or ()):
        root = catalog.structure()
        recorded = annotations.scalar_weights(catalog.metadata, catalog.name)
        return State(
            root=root,
            is_foreign=structure.is_foreign(catalog.metadata, catalog.name),
            scalar_weights=recorded | _scalar_weights(root, catalog),
        )
    if not catalog.has_nesting():
        return None
    try:
        root = catalog.structure()
    except Error as error:  # only the tensors were asked for
        warn(f"{error} Its nesting is left out, so the result will not resume a run.")
        return None
    if _is_flat(root):
        return None
    if catalog.ties:
        root = restructuring.with_own_names(root, catalog.ties)
    if len(structure.dumps(root)) > _LARGEST_FOREIGN_STATE:
        warn(
            f"{printable(catalog.name)}: its plain values are too large for a header, so they and "
            "its nesting are left out; to keep them, store the large ones as tensors"
        )
        return None
    return State(root=root, is_foreign=True, scalar_weights=_scalar_weights(root, catalog))


def _scalar_weights(root: Any, catalog: Catalog) -> frozenset[str]:
    stored = catalog.tensors
    names = (name for name in _models_tensors(root) if name in stored)
    single = (name for name in names if math.prod(stored[name].shape) == 1)
    return frozenset(name for name in single if not _COUNTS_STEPS.fullmatch(name))


def _is_flat(root: Any) -> bool:
    if isinstance(root, TensorRef):
        return True
    if not isinstance(root, Mapping):
        return False
    return all(isinstance(key, str) and isinstance(item, TensorRef) for key, item in root.items())


def _models_tensors(node: Any) -> Iterator[str]:
    """A state dict is not marked as a model's, so it is known by its layers' names."""
    if isinstance(node, Noted | Converted):
        node = node.value
    items = structure.parts(node) or {}
    tensors = {str(key): item for key, item in items.items() if isinstance(item, TensorRef)}
    if any(key.rpartition(".")[2].lstrip("_") in _OF_A_LAYER for key in tensors):
        yield from (tensor.name for tensor in tensors.values())
    for item in items.values():
        yield from _models_tensors(item)


def _objects_tensors(node: Any) -> Iterator[str]:
    if restructuring.is_object(node):
        yield from structure.tensor_names(node)
        return
    for key, item in (structure.parts(structure.without_notes(node)[0]) or {}).items():
        if key in _OF_OPTAX:
            yield from structure.tensor_names(item)
        else:
            yield from _objects_tensors(item)


def _is_same_order(ours: list[list[str]], theirs: list[list[str]]) -> bool:
    """One name in common is enough, since only one of the runs may share a parameter."""
    if len(ours) != len(theirs):
        return False
    pairs = zip(ours, theirs, strict=True)
    return all(one == other or not set(one).isdisjoint(other) for one, other in pairs)


def _parameter_names(node: Any) -> Iterator[list[list[str]]]:
    """For each optimizer that records them, the names of each of its parameters."""
    node, notes = structure.without_notes(node)
    if structure.STORED_NAMES in notes:
        yield notes[structure.STORED_NAMES]
        return
    items = structure.parts(node) or {}
    if isinstance(items.get("param_names"), list):
        yield [[str(name)] for name in items["param_names"]]
    for item in items.values():
        yield from _parameter_names(item)
