"""Checks what is handed to a save, and finds its ties."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.expression import Expression
from tensorhaul._common.runtime.host_memory import address_of
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import check_text, listing, printable, quote, warn
from tensorhaul._common.text.patterns import Rule
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Shape
from tensorhaul._formats import annotations
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._kernels.cast import cast_target, warn_overflow
from tensorhaul._lazy.tensor import LazyTensor
from tensorhaul._read.cast_rule import CastRule
from tensorhaul._read.leaves import Stored, expression_of, stored_io
from tensorhaul._read.scales import is_scale
from tensorhaul._read.slices import Slice
from tensorhaul._write import tensor_source
from tensorhaul._write.facts import Facts, is_second_moment, recorded_facts
from tensorhaul._write.plan import Alias
from tensorhaul._write.tensor_source import TensorSource


def pairs_of(tensors: object) -> Iterator[tuple[str, Any]]:
    """The names and tensors of a mapping, or of an iterable of pairs."""
    if isinstance(tensors, Mapping):
        return iter(tensors.items())
    if hasattr(tensors, "state_dict"):
        raise TypeError(
            f"pass the {type(tensors).__name__} to `save_state`, or pass its `state_dict()`"
        )
    if isinstance(tensors, str | bytes) or not isinstance(tensors, Iterable):
        raise TypeError(
            "tensors is a mapping, an iterable of (name, tensor) pairs or a Checkpoint, "
            f"not {type(tensors).__name__}"
        )
    return map(_pair, tensors)


def _pair(item: Any) -> tuple[str, Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(f"tensors must give (name, tensor) pairs, not a {type(item).__name__}")
    return item[0], item[1]


def checked_metadata(metadata: object) -> dict[str, str]:
    """A checked copy of metadata, without our own keys, which describe another file."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata maps strings to strings; it is a {type(metadata).__name__}")
    for key, value in metadata.items():
        check_text(key, "a metadata key")
        check_text(value, f"metadata {quote(key)}")
    return annotations.without_ours(metadata)


def stored_dtype(
    name: str,
    shape: Shape,
    dtypes: Mapping[str, DType],
    casts: CastRule,
    known: Sequence[tuple[Facts, str]],
) -> DType:
    """The dtype in which a tensor is saved. `known` has facts, with its name in each."""
    if casts.wanted(name) is None:
        return dtypes[name]
    is_counter = any(facts.is_counter(its_name, shape) for facts, its_name in known)
    if is_counter and name not in casts.wanted.exact:
        return dtypes[name]
    was_scale = any(its_name in facts.scales for facts, its_name in known)
    return casts.result(name, dtypes[name], dtypes.get, was_scale)


class _Described(msgspec.Struct, gc=False):
    """A tensor as it was handed over, before the save's own cast."""

    tensor: TensorSource
    # Gives a key for its memory, and the object that keeps that memory from being reused.
    identity: Callable[[], tuple[Hashable, object]]
    may_change: bool  # whether the caller can refill it
    origin: Stored | None = None  # if it is a checkpoint's tensor, unchanged


class _FirstUse(msgspec.Struct):
    """The first tensor that was seen in some memory. Later ones there are tied to it."""

    name: str
    owner: Callable[[], object]  # gives None once the memory may have been reused
    checksum: str | None  # if the caller can refill the memory


class SaveInputs:
    """Turns each tensor of one save into a `TensorSource`, or into an `Alias` of an earlier one."""

    def __init__(
        self,
        target: str,
        check: Callable[[TensorSource], None],
        *,
        dtype: object,
        dedupe: bool,
        lost: list[range],
        facts: Facts,
        has_group: bool = False,
        checks_patterns: bool = True,
    ) -> None:
        """`check` refuses what the target cannot hold. `lost` has addresses without values."""
        self._target = target
        self._check = check
        self._casts = CastRule(Rule("dtype", dtype, cast_target))
        self._dedupe = dedupe
        self._lost = lost
        self._facts = facts
        self._has_group = has_group
        self._checks_patterns = checks_patterns and not has_group  # a rank has only some names

        self._dtypes: dict[str, DType] = {}  # of all tensors so far, before any cast
        self._first_uses: dict[Hashable, _FirstUse] = {}
        self._source_facts: dict[Catalog, Facts] = {}
        self._overflowed: set[str] = set()
        self._narrowed_moments: list[str] = []
        self._cast_early: list[str] = []  # before all the other names were known

    def take_all(self, pairs: Iterable[tuple[str, Any]]) -> list[TensorSource | Alias]:
        """Take tensors that all stay alive and unchanged until the save ends."""
        described = [self._describe(name, tensor) for name, tensor in pairs]
        return [self._accept(item, is_held=True) for item in described]

    def take(self, name: str, tensor: Any) -> TensorSource | Alias:
        """Take one tensor, which the caller may change or drop once it has been written."""
        described = self._describe(name, tensor)
        try:
            item = self._accept(described, is_held=False)
        except BaseException:
            del self._dtypes[name]  # a `Writer` may be given it again
            raise
        is_cast = isinstance(item, TensorSource) and item.dtype is not described.tensor.dtype
        if is_cast and name not in self._casts.wanted.exact:
            self._cast_early.append(name)
        return item

    def report(self) -> None:
        """Warn of what the casts did, once all data has passed."""
        if self._checks_patterns:
            self._checks_patterns = False
            self._casts.wanted.warn_of_idle_patterns(self._dtypes, self._target)
        self._casts.report(self._target)
        rounded = [name for name in self._cast_early if is_scale(name, self._dtypes.get)]
        if rounded:
            warn(
                f"{printable(self._target)}: {listing(rounded)} came before their quantised "
                "weights, and were cast; give the weights first, or give these the dtype None"
            )
        if moments := self._narrowed_moments:
            self._narrowed_moments = []
            warn(
                f"{printable(self._target)}: an optimizer's {listing(moments, 3)} are often too "
                "small for float16, and as zeros would wreck a resumed run; give them bfloat16, "
                "or no cast"
            )
        warn_overflow(self._overflowed, self._target)
        self._overflowed.clear()

    def _describe(self, name: str, tensor: Any) -> _Described:
        check_text(name, "a tensor's name")
        if name in self._dtypes:
            raise ValueError(f"{printable(self._target)}: duplicate tensor name {quote(name)}")
        try:
            if isinstance(tensor, Slice):
                described = self._describe_stored(name, tensor)
            elif isinstance(tensor, LazyTensor):
                described = self._describe_lazy(name, tensor._expression)
            else:
                described = self._describe_in_memory(name, tensor)
        except UnsupportedError as error:
            raise self._about(name, error) from None
        self._dtypes[name] = described.tensor.dtype
        return described

    def _accept(self, described: _Described, is_held: bool) -> TensorSource | Alias:
        """Cast and check a tensor, and tie it to an earlier one in the same memory."""
        item = described.tensor
        dtype = self._dtype_for(described)
        result = tensor_source.converted(item, dtype, self._overflowed)
        try:
            self._check(result)
        except UnsupportedError as error:
            raise self._about(item.name, error) from None
        if not (self._dedupe and item.nbytes):
            return result

        memory, owner = described.identity()
        key = (memory, item.dtype, item.shape, dtype)
        checksum = None
        if described.may_change and not is_held:
            # A caller that hands over tensors one by one may refill a buffer between them.
            checksum = tensor_source.checksum(item)
        first = self._first_uses.get(key)
        if first is not None and first.owner() is not None and first.checksum == checksum:
            return Alias(item.name, first.name)
        self._first_uses[key] = _FirstUse(item.name, _reference(owner, is_held), checksum)
        return result

    def _dtype_for(self, described: _Described) -> DType:
        item = described.tensor
        if self._casts.wanted(item.name) is None:
            return item.dtype
        known = [(self._facts, item.name)]
        # A slice or a lazy tensor brings along what its checkpoint knows of it.
        origin = described.origin
        if origin is not None:
            if origin.catalog not in self._source_facts:
                self._source_facts[origin.catalog] = recorded_facts(origin.catalog)
            known.append((self._source_facts[origin.catalog], origin.tensor.name))
        dtype = stored_dtype(item.name, item.shape, self._dtypes, self._casts, known)
        if dtype is DType.F16 and item.dtype is not dtype and is_second_moment(item.name):
            self._narrowed_moments.append(item.name)
        return dtype

    def _about(self, name: str, error: UnsupportedError) -> UnsupportedError:
        return UnsupportedError(
            f"{printable(self._target)}: tensor {quote(name)}: " + error.args[0]
        )

    def _describe_stored(self, name: str, part: Slice[Any]) -> _Described:
        session = part._session
        catalog = session.catalog
        catalog.check_open()
        tensor = part._tensor
        dtype = part.dtype
        if dtype is not tensor.dtype or self._casts.wanted(name) is not None:
            request = session.request(tensor)  # for a cast, it is what the handle's framework sees
            tensor = request.tensor
            dtype = request.dtype
        session.casts.report(catalog.name)
        io = stored_io(session.options.io)
        expression = expression_of(catalog, tensor, io)
        stored = tensor_source.from_expression(name, expression, self._overflowed)
        return _Described(
            tensor_source.converted(stored, dtype, self._overflowed),
            identity=lambda: (expression.identity(), catalog),
            may_change=False,
            origin=expression if isinstance(expression, Stored) else None,
        )

    def _describe_lazy(self, name: str, expression: Expression) -> _Described:
        origin = expression if isinstance(expression, Stored) else None
        owner = expression if origin is None else origin.catalog
        return _Described(
            tensor_source.from_expression(name, expression, self._overflowed),
            identity=lambda: (expression.identity(), owner),
            may_change=False,
            origin=origin,
        )

    def _describe_in_memory(self, name: str, tensor: Any) -> _Described:
        framework = frameworks.of(tensor)
        if framework is None:
            raise TypeError(
                f"{printable(self._target)}: {quote(name)} is a {type(tensor).__name__}, not a "
                "tensor; convert it, put it in metadata, or see `register_framework`"
            )
        spread = framework.spread(tensor)
        if spread is not None:
            item = tensor_source.from_spread(name, spread, framework)
            if not self._has_group:
                item = _whole_part(item)
            return _Described(item, lambda: (spread.identity, tensor), may_change=False)
        item = tensor_source.from_tensor(name, tensor, framework, staged=not self._has_group)
        view = framework.view(tensor) if self._lost else None
        if view is not None and any(address_of(view) in span for span in self._lost):
            raise ValueError(
                f"{printable(self._target)}: {quote(name)} was mapped from this file, and opening "
                'the file emptied it. Save to its path instead, or load with io="read".'
            )
        return _Described(item, lambda: framework.identity(tensor), may_change=True)


def _whole_part(spread: TensorSource) -> TensorSource:
    """Of a tensor that is spread over ranks, the local part that is all of it."""
    for _, part in spread.parts or ():
        if part.shape == spread.shape:
            return part
    raise UnsupportedError("other ranks hold parts of it; call `save` on all of them, with group=")


def _reference(owner: object, is_held: bool) -> Callable[[], object]:
    """What gives `owner` for as long as it lives. It keeps only a held one alive."""
    if is_held:
        return lambda: owner
    try:
        return weakref.ref(owner)
    except TypeError:
        return lambda: None  # its life cannot be followed, so it ties with nothing
