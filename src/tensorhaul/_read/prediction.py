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
_MOST_TENSORS = 4096  # in one guess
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
    """Finds the order that a caller's latest requests follow, and expects it to go on.

    It is pure, so ranks that ask alike guess alike.
    It looks further ahead the more was asked for, and less far the more of its guesses were wasted.
    A caller that wants a few tensors therefore pays for a few times that, and never for the file.
    """

    def __init__(self, tensors: Callable[[], Sequence[StoredTensor]], most: int) -> None:
        self._tensors = tensors
        self._most = most
        self._asked: set[Key] = set()
        self._recent = collections.deque[Key](maxlen=_EVIDENCE + 1)
        self._credit = 0  # bytes
        self._was_wrong = False

    @property
    def window(self) -> int:
        """How many bytes may be read ahead."""
        return min(self._most, self._credit) if len(self._recent) >= _EVIDENCE else 0

    def asked(self, tensor: StoredTensor) -> None:
        key = key_of(tensor)
        if key not in self._asked:
            self._asked.add(key)
            self._recent.append(key)
            self._credit += _GROWTH * tensor.nbytes

    def wasted(self, nbytes: int) -> None:
        """Note that so many bytes were read in vain.

        The first mistake is free: it is how orders that begin alike are told apart.
        """
        if nbytes and self._was_wrong:
            self._credit -= 2 * _GROWTH * nbytes
        self._was_wrong |= nbytes > 0

    def expected(self) -> tuple[list[StoredTensor], set[Key]]:
        """What is likely to come next, within the window; and all that is still worth keeping."""
        if self.window <= 0:
            return [], set()
        # The sort is stable, so the order that fitted last stays ahead of those that fit as well.
        self._orders.sort(key=lambda order: self._spread(order[1]))
        order, places = self._orders[0]
        latest = places[self._recent[-1]]
        upcoming = []
        if self._spread(places) <= _NEARBY:
            upcoming = self._following(order, start=latest + 1)
        near = order[max(0, latest - _NEARBY) : latest + _NEARBY]
        return upcoming, set(map(key_of, itertools.chain(near, upcoming)))

    def _following(self, order: list[StoredTensor], start: int) -> list[StoredTensor]:
        """The next tensors that were not asked for yet, as many as fit the window."""
        following: list[StoredTensor] = []
        room = self.window
        for position in range(start, len(order)):
            tensor = order[position]
            if key_of(tensor) in self._asked or tensor.nbytes > self._most:
                continue
            room -= tensor.nbytes
            if room < 0 or len(following) == _MOST_TENSORS:
                break
            following.append(tensor)
        return following

    def _spread(self, places: dict[Key, int]) -> int:
        """How far apart the latest requests lie in an order."""
        recent = [places[key] for key in self._recent]
        return max(recent) - min(recent)

    @functools.cached_property
    def _orders(self) -> list[tuple[list[StoredTensor], dict[Key, int]]]:
        tensors = self._tensors()
        orders = [sorted(tensors, key=order) for order in _ORDERS]
        return [(order, {key_of(t): place for place, t in enumerate(order)}) for order in orders]
