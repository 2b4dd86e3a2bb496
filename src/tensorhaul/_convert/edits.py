"""The changes that a conversion makes to tensors: leaving out, transposing and renaming."""

from collections.abc import Collection

from tensorhaul._calls.name_rules import NameRules
from tensorhaul._common.text.patterns import Select, selected, settled
from tensorhaul._convert import runs
from tensorhaul._convert.weights import Weights


class Edits:
    """The keywords that change a conversion's tensors. Creation checks them."""

    def __init__(self, rules: NameRules, transpose: Select, expected: Collection[str] = ()) -> None:
        """`expected` are the names that the result is to have, unless the rules leave them out."""
        self.unwanted: set[str] = set()  # those, once it has been applied
        self._expected = expected
        self._rules = rules
        self._transpose = settled(transpose, "transpose")

    def applied(self, parts: list[Weights]) -> list[Weights]:
        """It takes all of a model's checkpoints at once, since a pattern may match in any."""
        source = parts[0].name
        names = self._rules.new_names([p.tensors for p in parts], source, others=self._expected)
        if self._expected:
            every = [name for part in parts for name in part.tensors]
            self.unwanted = self._rules.unwanted_of(self._expected, every, source)
        matrices = self._to_transpose(parts, names)
        results = []
        for part, its_matrices, its_names in zip(parts, matrices, names, strict=True):
            # Transposing comes first, since a weight's scales are known by their stored names.
            result = part.transposed(its_matrices).renamed(its_names)
            runs.warn_of_stale_moments(result, [its_names[name] for name in its_matrices])
            results.append(runs.as_a_model_if_taken_out(part, result))
        return results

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
