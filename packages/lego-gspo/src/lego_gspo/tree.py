"""Packs rows into a prefix tree: each distinct prefix once, and every token under exactly its row's earlier tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = Tensor | NDArray[Any]


@dataclass(frozen=True)
class PackedTree:
    """N input tokens in depth-first order, and the M trained tokens in the order of the rows."""

    tokens: Tensor
    """[N]"""
    positions: Tensor
    """[N], each token's depth, which is its position id."""
    parents: Tensor
    """[N], the index of the token before it, or -1."""
    ends: Tensor
    """[N]. Token j is context for token i exactly when j <= i < ends[j]."""
    routes: Tensor | None
    """[N, layers, k]"""
    sources: Tensor
    """[M], the input token whose output predicts each trained token."""
    targets: Tensor
    """[M]"""


def pack_tree(tokens: Sequence[Array], masks: Sequence[Array], routes: Sequence[Array] | None = None) -> PackedTree:
    """Pack rows of token ids, whose masks mark the tokens to train. Nothing after a row's last one is computed.

    `routes` has one [layers, k] entry per input position of each row. Rows share a token only if its routes agree too.
    """
    rows = [_numpy(row).astype(np.int64) for row in tokens]
    trained = [np.flatnonzero(_numpy(mask)) for mask in masks]
    if [len(row) for row in rows] != [len(mask) for mask in masks] or not any(map(len, trained)):
        raise ValueError("each row needs a mask of its own length, and at least one token must be masked in")
    if any(len(where) and where[0] == 0 for where in trained):
        raise ValueError("a row's first token has no context and cannot be trained; mask it out")
    inputs = [row[: where[-1] if len(where) else 0] for row, where in zip(rows, trained, strict=True)]
    row_routes = None if routes is None else [_numpy(r)[: len(row)] for r, row in zip(routes, inputs, strict=True)]
    if row_routes and [len(r) for r in row_routes] != [len(row) for row in inputs]:
        raise ValueError("routes must cover every position before a row's last trained token")

    def key(row: int) -> NDArray[np.uint8]:
        """[length, bytes]: what must be equal for two rows to share a token."""
        parts = [inputs[row][:, None], *([row_routes[row].reshape(len(inputs[row]), -1)] if row_routes else [])]
        return np.hstack([np.ascontiguousarray(part).view(np.uint8) for part in parts])

    keys = {row: key(row) for row in range(len(rows)) if len(inputs[row])}
    paths, starts, parents, ends = _merge(keys)
    return PackedTree(
        tokens=_join([inputs[row][start:] for row, start in starts.items()]),
        positions=_join([np.arange(start, len(inputs[row])) for row, start in starts.items()]),
        parents=torch.from_numpy(parents),
        ends=torch.from_numpy(ends),
        routes=_join([row_routes[row][start:] for row, start in starts.items()]) if row_routes else None,
        sources=_join([paths[row][trained[row] - 1] for row in keys]),
        targets=_join([rows[row][trained[row]] for row in keys]),
    )


def _merge(
    keys: dict[int, NDArray[np.uint8]],
) -> tuple[dict[int, NDArray[np.int64]], dict[int, int], NDArray[np.int64], NDArray[np.int64]]:
    """Each row's packed indices and first unshared position (in packing order), then all parents and ends.

    In sorted order a row shares no more with any earlier row than with the one just before, and the result is
    depth-first.
    """
    capacity = sum(map(len, keys.values()))
    parents, ends = np.arange(capacity) - 1, np.empty(capacity, np.int64)
    paths, starts, size = {}, {}, 0
    path, previous = np.empty(0, np.int64), next(iter(keys.values()))[:0]
    for row in sorted(keys, key=lambda row: keys[row].tobytes()):
        differs = np.flatnonzero((keys[row][: len(previous)] != previous[: len(keys[row])]).any(-1))
        shared = int(differs[0]) if len(differs) else len(previous)
        added = len(keys[row]) - shared
        if added:
            parents[size] = path[shared - 1] if shared else -1
        path, previous = np.concatenate([path[:shared], np.arange(size, size + added)]), keys[row]
        size += added
        ends[path] = size
        paths[row], starts[row] = path, shared
    return paths, starts, parents[:size], ends[:size]


def _numpy(values: Array) -> NDArray[Any]:
    return np.asarray(values.cpu() if isinstance(values, Tensor) else values)


def _join(parts: list[NDArray[Any]]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts))
