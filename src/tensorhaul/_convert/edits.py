"""The changes that a conversion makes to tensors: leaving out, transposing and renaming."""

from tensorhaul._calls.name_rules import NameRules
from tensorhaul._common.text.patterns import Select, selected, settled
from tensorhaul._convert import runs
from tensorhaul._convert.weights import Weights


class Edits:
    """The keywords that change a conversion's tensors. Creation checks them."""

    def __init__(self, rules: NameRules, transpose: Select) -> None:
        self._rules = rules
        self._transpose = settled(transpose, "transpose")

    def applied(self, parts: list[Weights]) -> list[Weights]:
        """It takes all of a model's checkpoints at once, since a pattern may match in any."""
        names = self._rules.new_names([part.tensors for part in parts], parts[0].name)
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
