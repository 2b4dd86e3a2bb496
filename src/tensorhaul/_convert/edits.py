"""The changes that a conversion makes to tensors: leaving out, transposing and renaming."""

from collections.abc import Mapping

import msgspec

from tensorhaul._calls.name_rules import NameRules
from tensorhaul._common.text.patterns import Select, selected, settled
from tensorhaul._lazy.tensor import LazyTensors
from tensorhaul._quantization.transposing import transposed
from tensorhaul._write.facts import Facts


class Weights(msgspec.Struct, frozen=True, kw_only=True):
    """One checkpoint of a model, as lazy tensors. Its methods keep the facts true of them."""

    path: str  # within the model
    name: str  # for messages
    tensors: LazyTensors
    facts: Facts

    def renamed(self, new_names: Mapping[str, str]) -> "Weights":
        """Only the tensors that `new_names` has, under those names."""
        tensors = {new: self.tensors[old] for old, new in new_names.items()}
        facts = self.facts.following(new_names, self.name)
        return msgspec.structs.replace(self, tensors=tensors, facts=facts)

    def with_tensors(self, tensors: LazyTensors) -> "Weights":
        """With other values. A name that is here already keeps its meaning."""
        kept = {name: name for name in self.tensors if name in tensors}
        added = [name for name in tensors if name not in kept]
        facts = self.facts.following(kept, self.name, added)
        return msgspec.structs.replace(self, tensors=tensors, facts=facts)

    def transposed(self, names: list[str]) -> "Weights":
        if not names:
            return self
        result = self.with_tensors(transposed(self.tensors, names, self.name))
        facts = msgspec.structs.replace(result.facts, is_transposed=True)
        return msgspec.structs.replace(result, facts=facts)

    def counters(self) -> set[str]:
        return {name for name, t in self.tensors.items() if self.facts.counts_steps(name, t.shape)}


class Edits:
    """The keywords that change a conversion's tensors. Creation checks them."""

    def __init__(self, rules: NameRules, transpose: Select) -> None:
        self._rules = rules
        self._transpose = settled(transpose, "transpose")

    def applied(self, parts: list[Weights]) -> list[Weights]:
        """It takes all of a model's checkpoints at once, since a pattern may match in any."""
        names = self._rules.new_names([part.tensors for part in parts], parts[0].name)
        matrices = self._to_transpose(parts, names)
        # Transposing comes first, since a weight's scales are known by their stored names.
        return [
            part.transposed(its_matrices).renamed(its_names)
            for part, its_matrices, its_names in zip(parts, matrices, names, strict=True)
        ]

    def _to_transpose(self, parts: list[Weights], names: list[dict[str, str]]) -> list[list[str]]:
        """For each part, the stored names of the matrices whose new names match."""
        if self._transpose is None:
            return [[] for _ in parts]
        matrices = [
            {old: new for old, new in its_names.items() if len(part.tensors[old].shape) == 2}
            for part, its_names in zip(parts, names, strict=True)
        ]
        every = dict.fromkeys(new for own in matrices for new in own.values())
        matching = set(selected(self._transpose, every, parts[0].name, "transpose", "matrix"))
        return [[old for old, new in own.items() if new in matching] for own in matrices]
