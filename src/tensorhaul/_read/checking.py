"""`verify=`: compares what a call reads with the checksums that were stored.

A catalog's ledger hashes the bytes as they pass. `confirm` reads whatever it has not seen, so the
result is the same however a tensor was read: mapped, in part, out of order or by another rank.
"""

from collections.abc import Iterable, Iterator

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.ledger import Account, Ledger
from tensorhaul._common.expression import Expression
from tensorhaul._common.runtime import cancellation, recycling
from tensorhaul._common.runtime.threads import cores, for_each
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._read.executor import Ranks
from tensorhaul._read.leaves import Stored
from tensorhaul._read.pieces import range_tasks
from tensorhaul._read.session import ALONE

_READS_AT_ONCE = 8
_WORTH_A_THREAD = 2 << 20


class Checking:
    """One call's checks. With `io="read"`, what they read stays in the page cache."""

    def __init__(self, io: str = "read") -> None:
        self._io = io
        self._ledgers: dict[int, tuple[object, Ledger]] = {}  # of catalogs that came with none

    def confirm_tensors(
        self, catalog: Catalog, tensors: Iterable[StoredTensor], ranks: Ranks = ALONE
    ) -> None:
        """Raise if one has changed. A group's ranks give the same tensors, and share the work."""
        accounts: dict[Account, None] = {}
        for tensor in tensors:
            if tensor.expression is None:
                accounts |= dict.fromkeys(self._accounts_of(catalog, tensor))
            else:
                accounts |= dict.fromkeys(self._accounts_under(tensor.expression))
        every = list(accounts)
        self._confirm([every[n] for n in ranks.own_share([a.tensor.nbytes for a in every])])

    def confirm_expressions(self, expressions: Iterable[Expression]) -> None:
        """Raise if a stored tensor that they are made from has changed."""
        accounts = (found for root in expressions for found in self._accounts_under(root))
        self._confirm(list(dict.fromkeys(accounts)))

    def _accounts_under(self, root: Expression) -> Iterator[Account]:
        waiting = [root]
        seen = {root}
        while waiting:
            expression = waiting.pop()
            if isinstance(expression, Stored):
                yield from self._accounts_of(expression.catalog, expression.tensor)
            waiting += [source for source in expression.inputs if source not in seen]
            seen.update(expression.inputs)

    def _accounts_of(self, catalog: Catalog, tensor: StoredTensor) -> Iterator[Account]:
        """By its place, since a view may have renamed or reshaped it."""
        ledger = catalog.ledger
        if ledger is None:
            if id(catalog.files) not in self._ledgers:
                self._ledgers[id(catalog.files)] = catalog.files, catalog.new_ledger()
            _, ledger = self._ledgers[id(catalog.files)]
        return ledger.accounts_in(tensor.file, tensor.offset, tensor.offset + tensor.nbytes)

    def _confirm(self, accounts: list[Account]) -> None:
        unseen = [account for account in accounts if account.hashed < account.tensor.nbytes]
        if unseen:
            with recycling.kept():
                for_each(unseen, lambda: self._read_the_rest, _threads_for(unseen))
        for account in accounts:
            account.check()

    def _read_the_rest(self, account: Account) -> None:
        tensor = account.tensor
        position = account.hashed
        rest = range_tasks(
            account.store, tensor.offset + position, tensor.nbytes - position, self._io
        )
        for task in rest:
            for piece in task.run():
                account.add(position, piece)
                position += len(piece)
            cancellation.check()


def _threads_for(accounts: list[Account]) -> int:
    stores = {account.store for account in accounts}
    if not all(store.any_thread and store.tuning().threads > 1 for store in stores):
        return 1
    largest = max(accounts, key=lambda account: account.tensor.nbytes)
    start = largest.tensor.offset
    must_wait = largest.store.makes_wait(start, start + largest.tensor.nbytes)
    wanted = _READS_AT_ONCE if must_wait else min(cores(), 16)
    return min(wanted, sum(account.tensor.nbytes for account in accounts) // _WORTH_A_THREAD)
