"""What a conversion works on: lazy tensors, with their facts."""

from collections.abc import Mapping

import msgspec

from tensorhaul._convert import embeddings
from tensorhaul._convert.adapters.applying import Adapted
from tensorhaul._lazy.tensor import LazyTensors
from tensorhaul._quantization.transposing import transposed
from tensorhaul._write.facts import Facts


class Weights(msgspec.Struct, frozen=True, kw_only=True):
    """One checkpoint of a model, as lazy tensors. Its methods keep the facts true of them."""

    path: str  # within the model
    name: str  # for messages
    tensors: LazyTensors
    facts: Facts
    left_out: frozenset[str] = frozenset()  # by their stored names
    is_ported: bool = False  # whether most of its matrices were transposed
    adapted: Adapted | None = None  # what adapters made of it, before any edit

    def renamed(self, new_names: Mapping[str, str]) -> "Weights":
        """Only the tensors that `new_names` has, under those names."""
        tensors = {new: self.tensors[old] for old, new in new_names.items()}
        facts = self.facts.following(new_names, self.name)
        left_out = frozenset(self.tensors.keys() - new_names.keys())
        return msgspec.structs.replace(self, tensors=tensors, facts=facts, left_out=left_out)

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
        matrices = [name for name in self.tensors if self._is_a_layers_matrix(name)]
        is_ported = 2 * len(set(matrices).intersection(names)) >= len(matrices) > 0
        return msgspec.structs.replace(result, facts=facts, is_ported=is_ported)

    def _is_a_layers_matrix(self, name: str) -> bool:
        """Embeddings lie alike in all frameworks."""
        is_matrix = len(self.tensors[name].shape) == 2 and name not in self.facts.scales
        return is_matrix and not embeddings.is_like_one(name)

    def counters(self) -> set[str]:
        return {name for name, t in self.tensors.items() if self.facts.counts_steps(name, t.shape)}
