"""Computed prefixes, kept for the next turn and for the rest of a group. All belong to the current weights."""

import bisect
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Tokens = NDArray[np.int32]


@dataclass(frozen=True)
class Prefix:
    tokens: Tokens
    kv: list[Tensor]
    routes: list[NDArray[np.int16]]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.kv)


class PrefixCache:
    """Drops the least recently used beyond `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._size = capacity, 0
        self._entries: dict[bytes, Prefix] = {}
        self._sorted: list[bytes] = []

    def longest(self, tokens: Tokens) -> tuple[int, Prefix | None]:
        """The entry that shares most with `tokens`, and how much. In sorted order it is one of their two neighbours."""
        index = bisect.bisect(self._sorted, tokens.tobytes())
        neighbours = self._sorted[max(index - 1, 0) : index + 1]
        shared, key = max(((shared_length(tokens, self._entries[k].tokens), k) for k in neighbours), default=(0, b""))
        if not shared:
            return 0, None
        self._entries[key] = self._entries.pop(key)
        return shared, self._entries[key]

    def add(self, prefix: Prefix) -> None:
        key = prefix.tokens.tobytes()
        index = bisect.bisect(self._sorted, key)
        if index and key.startswith(self._sorted[index - 1]):
            self._remove(self._sorted[index - 1])  # The new entry contains it.
        bisect.insort(self._sorted, key)
        self._entries[key] = prefix
        self._size += prefix.nbytes
        while self._size > self._capacity:
            self._remove(next(iter(self._entries)))

    def clear(self) -> None:
        self._entries, self._sorted, self._size = {}, [], 0

    def _remove(self, key: bytes) -> None:
        self._size -= self._entries.pop(key).nbytes
        del self._sorted[bisect.bisect_left(self._sorted, key)]


def shared_length(a: Tokens, b: Tokens) -> int:
    differs = np.flatnonzero(a[: len(b)] != b[: len(a)])
    return int(differs[0]) if len(differs) else min(len(a), len(b))
