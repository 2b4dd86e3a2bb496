"""Keeps count of which tensors have been compared with their checksums."""

import bisect
import threading
from collections.abc import Iterator, Mapping

import xxhash

from tensorhaul._common.text.errors import FormatError
from tensorhaul._common.text.messages import Advice, printable, quote
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._formats import annotations
from tensorhaul._formats.base import Table
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._storage.base import Store

_MOST_HELD = 192 << 20  # of pieces that came before their turn, in one ledger


def mismatch(file: str, what: str) -> FormatError:
    return FormatError(
        f"{printable(file)}: {what} does not match its checksum, so it has changed since it was "
        "saved. Get the file again; or, to take it as it is, pass "
        + Advice("verify=False", "--no-verify")
        + ", and save it without checksums."
    )


class Account:
    """One tensor's bytes, hashed from the front as far as they have been seen."""

    def __init__(self, tensor: StoredTensor, recorded: annotations.Checksum, store: Store) -> None:
        self.tensor = tensor
        self.store = store
        self.hashed = 0
        self.early: dict[int, Bytes] = {}  # pieces that wait for their turn, by position
        self._recorded = recorded
        self._state: xxhash.xxh3_64 | None = None
        self._lock = threading.Lock()

    def add(self, position: int, data: Bytes, may_wait: bool = False) -> None:
        """Take bytes of the tensor, in any order. A piece that `may_wait` is copied if need be."""
        with self._lock:
            if position > self.hashed:
                if may_wait:
                    self.early[position] = data.copy()
                return
            self._state = self._state or xxhash.xxh3_64()
            while True:
                new = data[self.hashed - position :]
                self._state.update(new.data)
                self.hashed += len(new)
                position = min(self.early, default=self.tensor.nbytes + 1)
                if position > self.hashed:
                    return
                data = self.early.pop(position)

    def drop_early_pieces(self) -> None:
        with self._lock:
            self.early = {}

    def check(self) -> None:
        """Raise unless it is as it was saved. All of it has been added."""
        tensor = self.tensor
        digest = (self._state or xxhash.xxh3_64()).hexdigest()
        if annotations.Checksum(tensor.dtype, tensor.shape, digest) != self._recorded:
            raise mismatch(tensor.file, f"tensor {quote(tensor.name)}")


class Ledger:
    """The accounts of one checkpoint's tensors that have checksums, for one call."""

    def __init__(self, files: Mapping[Store, Table]) -> None:
        """Raises if what the headers record of the state, or of ties, has changed."""
        self._accounts: dict[str, list[Account]] = {}  # by file, in its order
        self._with_early_pieces: dict[Account, None] = {}  # the oldest first
        self._lock = threading.Lock()
        for store, table in files.items():
            recorded = annotations.checksums(table.metadata, store.name) or {}
            if changed := annotations.changed_records(table.metadata, store.name):
                raise mismatch(store.name, f"its {printable(changed[0])}")
            if not recorded:
                continue
            accounts = [
                Account(tensor, recorded[name], store)
                for name, tensor in table.tensors.items()
                if name in recorded and tensor.nbytes and tensor.is_plain
            ]
            if accounts:
                self._accounts[store.name] = sorted(accounts, key=_start_of)

    def has_file(self, file: str) -> bool:
        return file in self._accounts

    def accounts_in(self, file: str, start: int, end: int) -> Iterator[Account]:
        """Those of the tensors that have bytes in this range."""
        accounts = self._accounts.get(file, ())
        first = bisect.bisect_right(accounts, start, key=_end_of)
        last = bisect.bisect_left(accounts, end, lo=first, key=_start_of)
        return iter(accounts[first:last])

    def observe(self, file: str, offset: int, data: Bytes, is_costly: bool) -> None:
        """Hash what was read anyway. What `is_costly` to read again is kept until its turn."""
        for account in self.accounts_in(file, offset, offset + len(data)):
            start = max(offset, _start_of(account))
            part = data[start - offset : _end_of(account) - offset]
            account.add(start - _start_of(account), part, may_wait=is_costly)
            if account.early:
                self._bound_early_pieces(account)

    def _bound_early_pieces(self, latest: Account) -> None:
        """Whatever is dropped here is read again in the end."""
        with self._lock:
            waiting = [
                account for account in {**self._with_early_pieces, latest: 0} if account.early
            ]
            held = sum(len(piece) for account in waiting for piece in [*account.early.values()])
            if held > _MOST_HELD:
                waiting.pop(0).drop_early_pieces()
            self._with_early_pieces = dict.fromkeys(waiting)


def _start_of(account: Account) -> int:
    return account.tensor.offset


def _end_of(account: Account) -> int:
    return account.tensor.offset + account.tensor.nbytes
