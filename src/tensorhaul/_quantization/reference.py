"""Gives a model's weights the quantisation of a reference checkpoint."""

import collections
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.expression import Expression
from tensorhaul._common.text.errors import NoMatchError, UnsupportedError
from tensorhaul._common.text.messages import listing, near, printable, quote
from tensorhaul._common.values.dtypes import CASTABLE
from tensorhaul._compute.arithmetic import converted
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._quantization import config, fused_scales, schemes, view
from tensorhaul._quantization.encoder import Kept
from tensorhaul._quantization.parts import MisfitError
from tensorhaul._quantization.requantized import Requantized
from tensorhaul._read.leaves import expression_of

_OTHER_WAYS = "name another reference, or quantise with the tool that made this one"


class Result(NamedTuple):
    tensors: dict[str, Expression]
    weights: list[Requantized]
    parts: frozenset[str]  # the names of the tensors that are not plain weights
    carried: list[str]  # those of the scales of activations and of the cache


class Reference:
    """Creation checks that its scheme can be written."""

    def __init__(self, catalog: Catalog, io: str) -> None:
        self._catalog = catalog
        self._io = io
        self._where = printable(catalog.name)
        if any(file.table.blocks for file in catalog.files):
            raise UnsupportedError(f"{self._where}: GGUF is read, not written; use llama-quantize")
        catalog.spool_streams()
        model, *others = config.by_file(catalog).values() or [config.Model()]
        if any(other != model for other in others):
            raise UnsupportedError(
                f"{self._where}: its files have different configs; name one folder"
            )
        self.settings = model.settings
        self._check_settings()
        self._decoded: dict[str, view.DecodedWeight] = {}
        self._plain = view.of_scheme(catalog, model, io, self._decoded)
        for name, tensor in self._plain.tensors.items():
            if tensor.refusal is not None:
                raise self._refusal(name, f"{tensor.refusal.cause}; {_OTHER_WAYS}")
        if not self._decoded:
            raise ValueError(
                f"{self._where} has no quantised weight; name a quantised model's folder"
            )

    def _check_settings(self) -> None:
        try:
            if self.settings is not None:
                schemes.from_settings(self.settings)
        except MisfitError as error:
            raise UnsupportedError(f"{self._where}: {error}; {_OTHER_WAYS}") from None

    def _refusal(self, name: str, cause: object) -> UnsupportedError:
        return UnsupportedError(
            f"{self._where}: nothing is quantised like its {quote(name)}: {cause}"
        )

    @property
    def names(self) -> Mapping[str, StoredTensor]:
        """Those that it has as plain weights."""
        return self._plain.tensors

    def applied(
        self,
        tensors: Mapping[str, Expression],
        source: str,
        unwanted: Collection[str],
        is_cast: Callable[[str], object],
    ) -> Result:
        """The stored tensors for these weights. The `unwanted` were left out on purpose.

        A plain tensor that `is_cast` later keeps its dtype, so that it is not rounded twice.
        """
        self._check_fit(tensors, source, unwanted)
        kept = Kept()
        stored: dict[str, Expression] = {}
        weights: dict[str, Requantized] = {}
        carried = []
        for name, values in tensors.items():
            if name not in self._decoded:
                dtype = values.dtype if is_cast(name) else self._plain.tensors[name].dtype
                stored[name] = values if values.dtype is dtype else converted(values, dtype)
                continue
            weights[name] = self._requantized(name, values, kept)
            new_parts = self._encoded(weights[name])
            stored |= weights[name].stored(new_parts)
            parts = weights[name].parts
            for part in itertools.filterfalse(new_parts.__contains__, parts.names()):
                stored[parts.name_of(part)] = parts.take(part)
                if part in self._decoded[name].scheme.activation_scales:
                    carried.append(parts.name_of(part))
        self._introduce_siblings(weights)

        stored = fused_scales.put_together(self._catalog.tensors, stored, self._where)
        for name in self._runtime_scales(tensors):
            if name not in stored:
                stored[name] = expression_of(self._catalog, self._catalog.tensors[name], self._io)
                carried.append(name)
        plain = tensors.keys() - weights.keys()
        return Result(stored, list(weights.values()), frozenset(stored.keys() - plain), carried)

    def _check_fit(
        self, tensors: Mapping[str, Expression], source: str, unwanted: Collection[str]
    ) -> None:
        wanted = self._plain.tensors
        lacking = [name for name in wanted if name not in tensors and name not in unwanted]
        faults = []
        if extra := [name for name in tensors if name not in wanted]:
            faults.append(f"the reference lacks {listing(extra)}.{near(extra[0], lacking)}")
        if lacking:
            faults.append(f"it lacks {listing(lacking)}.")
        start = f"{printable(source)} does not fit the reference, {self._where}:"
        if faults:
            cure = (
                "Use a quantised copy of the same model, with the same head; or rename these, or "
                "exclude those that the result does not need."
            )
            raise NoMatchError(f"{start} {' Also, '.join(faults)} {cure}")
        for name, values in tensors.items():
            theirs = wanted[name]
            is_castable = {values.dtype, theirs.dtype} <= CASTABLE
            if values.shape != theirs.shape or not (is_castable or values.dtype is theirs.dtype):
                raise ValueError(
                    f"{start} {quote(name)} is {values.dtype} {values.shape}, and the reference's "
                    f"{theirs.dtype} {theirs.shape}. Use a quantised copy of the same model."
                )

    def _requantized(self, name: str, values: Expression, kept: Kept) -> Requantized:
        decoded = self._decoded[name]
        old_values = expression_of(self._plain, self._plain.tensors[name], self._io)
        weight = Requantized(name, values, old_values, decoded.parts, kept)
        weight.is_transposed = decoded.is_transposed
        return weight

    def _encoded(self, weight: Requantized) -> dict[str, Expression]:
        try:
            return self._decoded[weight.name].scheme.encode(weight)
        except MisfitError as error:
            raise self._refusal(weight.name, error) from None

    def _introduce_siblings(self, weights: Mapping[str, Requantized]) -> None:
        modules: dict[str, list[Requantized | None]] = collections.defaultdict(list)
        for name, decoded in self._decoded.items():
            # A stack of experts is a parameter of its module, and a layer's weight lies deeper.
            siblings = modules[decoded.parts.layer.rpartition(".")[0]]
            siblings.append(weights.get(name))
            if name in weights:
                weights[name].siblings = siblings

    def _runtime_scales(self, tensors: Mapping[str, Expression]) -> list[str]:
        """The reference's tensors that belong to no weight, in the modules that are written."""
        accounted = set(self._plain.tensors)
        for decoded in self._decoded.values():
            accounted.update(map(decoded.parts.name_of, decoded.parts.names()))
        names = [name for name in self._catalog.tensors if name not in accounted]
        if tensors.keys() == self._plain.tensors.keys():
            return names
        modules = {name[:cut] for name in tensors for cut, c in enumerate(name) if c == "."}
        return [name for name in names if name.rpartition(".")[0] in modules]
