"""Guesses which tensors a caller that asks for them one by one will ask for next."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from tensorhaul._formats.stored_tensor import StoredTensor

Key = tuple[str, str]  # a tensor's file and name
_EVIDENCE = 3  # requests, before any guess
_NEARBY = 32  # positions that a few threads, or a few skipped names, may lie apart
_GROWTH = 8  # bytes guessed for each byte that was asked for


def key_of(tensor: StoredTensor) -> Key:
    return tensor.file, tensor.name


def _natural(tensor: StoredTensor) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), tensor.name)


_ORDERS: tuple[Callable[[StoredTensor], Any], ...] = (
    _natural,  # transformers'
    key_of,  # `keys()`, file by file
    lambda tensor: (tensor.file, tensor.offset),
    lambda tensor: tensor.name,
)


class Predictor:
    """It is pure, so ranks that ask alike guess alike.

    It looks further ahead the more was asked for, and less far the more of its guesses were wasted.
    A caller that wants a few tensors therefore pays for a few times that, and never for the file.
    """

    def __init__(self, tensors: Callable[[], Sequence[StoredTensor]], most: int) -> None:
        self._tensors, self._most = tensors, most
        self._asked: set[Key] = set()
        self._recent = collections.deque[Key](maxlen=_EVIDENCE + 1)
        self._credit, self._was_wrong = 0, False

    @property
    def window(self) -> int:
        """How many bytes may be read ahead."""
        return min(self._most, self._credit) if len(self._recent) >= _EVIDENCE else 0

    def asked(self, tensor: StoredTensor) -> None:
        if (key := key_of(tensor)) not in self._asked:
            self._asked.add(key)
            self._recent.append(key)
            self._credit += _GROWTH * tensor.nbytes

    def wasted(self, nbytes: int) -> None:
        """The first mistake is free: it is how orders that begin alike are told apart."""
        if nbytes and self._was_wrong:
            self._credit -= 2 * _GROWTH * nbytes
        self._was_wrong |= nbytes > 0

    def expected(self) -> tuple[list[StoredTensor], set[Key]]:
        """What is likely to come next, within the window; and all that is still worth keeping."""
        if (room := self.window) <= 0:
            return [], set()
        # The sort is stable, so the order that fitted last stays ahead of those that fit as well.
        self._orders.sort(key=lambda order: self._spread(order[1]))
        order, places = self._orders[0]
        spread, latest = self._spread(places), places[self._recent[-1]]
        upcoming: list[StoredTensor] = []
        for position in range(latest + 1, len(order)) if spread <= _NEARBY else ():
            tensor = order[position]
            if key_of(tensor) not in self._asked and tensor.nbytes <= self._most:
                if (room := room - tensor.nbytes) < 0 or len(upcoming) == 4096:
                    break
                upcoming.append(tensor)
        near = order[max(0, latest - _NEARBY) : latest + _NEARBY]
        return upcoming, set(map(key_of, itertools.chain(near, upcoming)))

    def _spread(self, places: dict[Key, int]) -> int:
        recent = [places[key] for key in self._recent]
        return max(recent) - min(recent)

    @functools.cached_property
    def _orders(self) -> list[tuple[list[StoredTensor], dict[Key, int]]]:
        tensors = self._tensors()
        orders = [sorted(tensors, key=order) for order in _ORDERS]
        return [(order, {key_of(t): place for place, t in enumerate(order)}) for order in orders]
