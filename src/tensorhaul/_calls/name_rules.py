"""`select`, `exclude` and `rename`, which mean the same in every call."""

from collections.abc import Collection, Sequence

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.text.errors import NoMatchError, NoMatchWarning
from tensorhaul._common.text.messages import option, printable, quote, warn
from tensorhaul._common.text.patterns import Select, excluded, selected, settled
from tensorhaul._common.text.regexes import Substitutions
from tensorhaul._common.text.renaming import Rename, renamed, renamer


class NameRules:
    """Which stored tensors a call takes, and what it calls them. Creation checks the arguments."""

    def __init__(
        self, select: Select = None, exclude: Select = None, rename: Rename = None
    ) -> None:
        self.select = settled(select)
        self.exclude = settled(exclude, "exclude")
        self.rename = renamer(rename)
        self.are_set = not (select is None and exclude is None and rename is None)

    def shards_to_open(self) -> Select:
        """Which names' shards are needed. A pattern of `exclude` has to be found in any."""
        return self.select if self.exclude is None or callable(self.exclude) else None

    def kept(self, names: Collection[str], source: str) -> list[str]:
        """The names that `select` takes and `exclude` leaves, in their order."""
        chosen = selected(self.select, names, source)
        if self.exclude is None:
            return chosen
        unwanted = excluded(self.exclude, names, source)
        left = [name for name in chosen if name not in unwanted]
        if not left:
            raise NoMatchError(option("exclude") + f" leaves no tensor of {printable(source)}")
        return left

    def new_names(
        self,
        parts: Sequence[Collection[str]],
        source: str,
        are_all_known: bool = True,
        others: Collection[str] = (),
    ) -> list[dict[str, str]]:
        """For each checkpoint of a model, the new name of each tensor that is kept.

        A pattern or a rule has to match in one of them, and not in each; a pattern may match
        in `others` instead.
        """
        every = dict.fromkeys(name for part in parts for name in part)
        kept = set(self.kept(every | dict.fromkeys(others), source))
        results = []
        for part in parts:
            own = (name for name in part if name in kept)
            results.append({old: new for new, old in renamed(own, self.rename, source).items()})
        if are_all_known:
            self._warn_of_idle_rules(every.keys() - kept, source)
        return results

    def unwanted_of(self, others: Collection[str], names: Collection[str], source: str) -> set[str]:
        """Those of a result's names, `others`, that the rules leave out of a source's `names`."""
        kept = set(self.kept(dict.fromkeys([*names, *others]), source))
        unwanted = {name for name in others if name not in kept}
        if isinstance(self.rename, Substitutions):
            left_out = (name for name in names if name not in kept)
            unwanted.update(filter(None, map(self.rename, left_out)))
        return unwanted

    def applied(self, catalog: Catalog) -> Catalog:
        """A view of the tensors that are kept, under their new names."""
        if not self.are_set:
            return catalog
        (names,) = self.new_names([catalog.tensors], catalog.name, not catalog.is_partial)
        return catalog.renamed(names)

    def applied_to_pair(self, before: Catalog, after: Catalog) -> tuple[Catalog, Catalog]:
        """Views of two catalogs to compare. Only the first is renamed, to match the second."""
        if not self.are_set:
            return before, after
        every = dict.fromkeys([*before.tensors, *after.tensors])
        kept = set(self.kept(every, f"{before.name} or {after.name}"))
        own = (name for name in before.tensors if name in kept)
        stored_names = renamed(own, self.rename, before.name)
        self._warn_of_idle_rules(before.tensors.keys() - kept, before.name)
        counterparts = [name for name in after.tensors if name in kept or name in stored_names]
        if isinstance(self.rename, Substitutions):
            # The patterns are for the old names, so they can speak only of what those become.
            unwanted = {self.rename(name) for name in before.tensors if name not in kept}
            if self.exclude is not None:
                unwanted |= excluded(self.exclude, every, after.name)
            counterparts = [n for n in after.tensors if n in stored_names or n not in unwanted]
        return (
            before.renamed({old: new for new, old in stored_names.items()}),
            after.renamed({name: name for name in counterparts}),
        )

    def _warn_of_idle_rules(self, left_out: Collection[str], source: str) -> None:
        if not isinstance(self.rename, Substitutions) or not self.rename.unused():
            return
        for name in left_out:  # one set of rules may serve several selections
            self.rename(name)
        if unused := self.rename.unused():
            message = option("rename") + f" {quote(unused[0])} changes no name"
            warn(f"{printable(source)}: " + message, NoMatchWarning)
