"""Attention over a packed tree: every token sees its ancestors and itself, with no mask over the whole tree.

In depth-first order, a run of tokens has no ancestor outside the run that is not an ancestor of its first token. So a
run's keys are that one path and the run itself.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .tree import PackedTree

_SHORTEST_RUN, _LONGEST_RUN = 128, 2048
_SMALL_SCORES = 1 << 19


class TreeAttention:
    """Plans once per tree, then serves every layer."""

    def __init__(self, tree: PackedTree, device: torch.device | str = "cpu") -> None:
        self._run_sizes: list[int] = []
        keys, start = [], 0
        while start < len(tree.tokens):
            path = (tree.ends[:start] > start).nonzero()[:, 0]
            # A run about as long as its path keeps the copies of keys in proportion to the tokens.
            stop = min(start + min(max(len(path), _SHORTEST_RUN), _LONGEST_RUN), len(tree.tokens))
            keys.append(torch.cat([path, torch.arange(start, stop)]))
            self._run_sizes.append(stop - start)
            start = stop
        self._key_sizes = [len(run) for run in keys]
        self._keys = torch.cat(keys).to(device)
        self._ends, self._positions = tree.ends.to(device), tree.positions.to(device)
        self._masks: dict[int | None, list[Tensor]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, window: int | None = None
    ) -> Tensor:
        """All tensors are [1, heads, N, head size]. `window` is a sliding window's width in positions."""
        if window not in self._masks:
            runs = zip(self._keys.split(self._key_sizes), self._run_sizes, strict=True)
            self._masks[window] = [self._mask(keys, keys[-size:, None], window, query) for keys, size in runs]
        keys, values = (t.index_select(2, self._keys).split(self._key_sizes, 2) for t in (key, value))
        runs_qkvm = zip(query.split(self._run_sizes, 2), keys, values, self._masks[window], strict=True)
        return torch.cat([masked_attention(*run, scale) for run in runs_qkvm], 2)

    def _mask(self, keys_K: Tensor, queries_Q1: Tensor, window: int | None, like: Tensor) -> Tensor:
        visible = (keys_K <= queries_Q1) & (queries_Q1 < self._ends[keys_K])
        if window is not None:
            visible &= self._positions[queries_Q1] - self._positions[keys_K] < window
        return torch.where(visible, like.new_zeros(()), -torch.inf)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None = None) -> Tensor:
    """Grouped-query attention on [batch, heads, tokens, head size].

    `mask` is [..., queries, keys] and holds 0 or -inf. A boolean one would be converted, and kept, once per layer.
    """
    if not mask.is_floating_point():
        raise ValueError("the mask is added to the scores; give 0 where a key is visible and -inf elsewhere")
    if not query.is_cpu or query.shape[2] * key.shape[2] > _SMALL_SCORES:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    # On a CPU, at these sizes, two products take a third of the fused kernel's time, forward and backward together.
    batch, heads, queries, size = query.shape
    scores = (query * (scale or size**-0.5)).reshape(batch, key.shape[1], -1, size) @ key.mT
    weights = (scores.view(batch, heads, queries, -1) + mask).softmax(-1)
    return (weights.view(scores.shape) @ value).view(batch, heads, queries, -1)
