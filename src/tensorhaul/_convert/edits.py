"""The changes that a conversion makes to tensors: leaving out, transposing and renaming."""

from collections.abc import Callable, Container, Mapping

import msgspec

from tensorhaul._common.text.renaming import Renamer, renamed
from tensorhaul._quantization.transposing import transposed
from tensorhaul._lazy.tensor import Tensors
from tensorhaul._write.facts import Facts


class Weights(msgspec.Struct, frozen=True, kw_only=True):
    """One checkpoint of a model, as lazy tensors. Its methods keep the facts true of them."""

    path: str  # within the model
    name: str  # for messages
    tensors: Tensors
    facts: Facts

    def renamed(self, new_names: Mapping[str, str]) -> "Weights":
        """Only the tensors that `new_names` has, under those names."""
        tensors = {new: self.tensors[old] for old, new in new_names.items()}
        facts = self.facts.following(new_names, self.name)
        return msgspec.structs.replace(self, tensors=tensors, facts=facts)

    def with_tensors(self, tensors: Tensors) -> "Weights":
        """With other values. A name that is here already keeps its meaning."""
        kept = {name: name for name in self.tensors if name in tensors}
        added = [name for name in tensors if name not in kept]
        facts = self.facts.following(kept, self.name, added)
        return msgspec.structs.replace(self, tensors=tensors, facts=facts)

    def counters(self) -> set[str]:
        return {name for name, t in self.tensors.items() if self.facts.counts_steps(name, t.shape)}


# Gives what to write. It takes all of a model's checkpoints at once.
Edit = Callable[[list[Weights]], list[Weights]]


def new_names(weights: Weights, kept: Container[str], rename: Renamer | None) -> dict[str, str]:
    """The new name of each tensor that is kept."""
    names = (name for name in weights.tensors if name in kept)
    return {old: new for new, old in renamed(names, rename, weights.name).items()}


def with_transposed(weights: Weights, names: list[str]) -> Weights:
    if not names:
        return weights
    result = weights.with_tensors(transposed(weights.tensors, names, weights.name))
    facts = msgspec.structs.replace(result.facts, is_transposed=True)
    return msgspec.structs.replace(result, facts=facts)
