"""Keys and values of the running requests, one row each, and the two ways to attend over them."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..errors import SetupError
from ..policy import Attend, Policy


class KVRows:
    def __init__(self, policy: Policy) -> None:
        shapes = []

        def measure(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
            shapes.append((key.shape[1], key.shape[3], value.shape[3]))
            return query.new_zeros(*query.shape[:3], value.shape[3])

        policy.hidden(torch.tensor([0]), torch.tensor([0]), measure)
        if len(set(shapes)) != 1:
            raise SetupError("the embedded engine needs a model whose attention layers all have one shape")
        heads, *self._sizes = shapes[0]
        self.data = policy.head.new_zeros(len(shapes), 0, heads, 0, sum(self._sizes))
        """[layers, rows, heads, positions, key size + value size]"""
        self.bytes_per_token = len(shapes) * heads * sum(self._sizes) * self.data.element_size()

    def reserve(self, rows: int, length: int, budget: int) -> None:
        """Make room, keeping the first `rows` rows up to `length`. Spare room stays within `budget` bytes."""
        old = self.data
        if rows <= old.shape[1] and length <= old.shape[3]:
            return
        roomy = max(old.shape[1], 1 << (rows - 1).bit_length()), max(old.shape[3], length + length // 2)
        rows, length = roomy if roomy[0] * roomy[1] * self.bytes_per_token <= budget else (rows, length + 64)
        # Zeros, because a masked NaN would still spoil the attention's sum.
        self.data = old.new_zeros(old.shape[0], rows, old.shape[2], length, old.shape[4])
        self.data[:, : old.shape[1], :, : old.shape[3]] = old[:, :rows, :, :length]

    def prefill(self, spans: Sequence[tuple[int, int, int]]) -> Attend:
        """For the tokens of several (row, start, stop) spans, laid end to end."""
        layers, sizes = iter(self.data), [stop - start for _, start, stop in spans]

        @cache
        def mask(start: int, stop: int, window: int | None) -> Tensor:
            return self._mask(torch.arange(start, stop), stop, window)

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
            layer, outputs = next(layers), []
            parts = zip(spans, query.split(sizes, 2), torch.cat([key, value], -1).split(sizes, 2), strict=True)
            for (row, start, stop), queries, new in parts:
                layer[row, :, start:stop] = new[0]
                keys, values = layer[row, None, :, :stop].split(self._sizes, -1)
                visible = mask(start, stop, window)
                outputs.append(
                    scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
                )
            return torch.cat(outputs, 2)

        return attend

    def decode(self, positions: Tensor) -> Attend:
        """For one new token in each of the first rows, at these positions."""
        count, length = len(positions), int(positions.max()) + 1
        layers, positions = iter(self.data), positions.to(self.data.device)
        rows = torch.arange(count, device=self.data.device)

        @cache
        def mask(window: int | None) -> Tensor:
            return self._mask(positions, length, window)[:, None, None]

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
            layer = next(layers)
            layer[rows, :, positions] = torch.cat([key, value], -1)[0].transpose(0, 1)
            keys, values = layer[:count, :, :length].split(self._sizes, -1)
            # The query heads that share a key head go in as its queries, so its keys are read once.
            queries = query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1))
            output = scaled_dot_product_attention(queries, keys, values, mask(window), scale=scale)
            return output.flatten(1, 2).transpose(0, 1)[None]

        return attend

    def _mask(self, positions: Tensor, length: int, window: int | None) -> Tensor:
        distance = positions.to(self.data.device)[:, None] - torch.arange(length, device=self.data.device)
        hidden = (distance < 0) | (distance >= (window or length))
        return self.data.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
