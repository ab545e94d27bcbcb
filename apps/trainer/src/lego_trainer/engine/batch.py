"""The running requests. A step computes what each lacks, a shared prefix once, then samples one token for all."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import lego_r3

from ..config import EngineConfig
from ..policy import Attend, Policy
from .kv import KVRows
from .prefixes import Prefix, PrefixCache, shared_length
from .row import Row

_PREFILL_TOKENS = 2048
_WORTH_SHARING = 32
"""Fewer shared tokens are cheaper to compute twice than to wait a forward pass for."""


class Batch:
    @torch.inference_mode()
    def __init__(self, policy: Policy, config: EngineConfig, version: int) -> None:
        self._policy, self._max_rows, self._version = policy, config.max_batch, version
        self._budget = config.cache_mb << 19
        self._kv, self._prefixes = KVRows(policy), PrefixCache(self._budget)
        self.rows: list[Row] = []
        self.computed_tokens = 0

    def has_room_for(self, row: Row) -> bool:
        longest = max(len(r.request.prompt) + r.request.max_tokens for r in [*self.rows, row])
        size = (len(self.rows) + 1) * longest * self._kv.bytes_per_token
        return not self.rows or (len(self.rows) < self._max_rows and size <= self._budget)

    @torch.inference_mode()
    def step(self, leaving: Sequence[Row]) -> None:
        """Drop the rows that are `leaving`, and add a token to each of the others."""
        for row in leaving:
            self._remove(row)
        if not self.rows:
            return
        self._kv.reserve(len(self.rows), max(len(row.tokens) for row in self.rows), self._budget)
        while spans := self._plan_prefill():
            self._forward(spans, self._kv.prefill(spans))
            for index, _, stop in spans:
                if stop == len(self.rows[index].tokens) - 1:
                    self._remember(index)
        spans = [(index, row.cached, row.cached + 1) for index, row in enumerate(self.rows)]
        self._sample(self._forward(spans, self._kv.decode(torch.tensor([row.cached for row in self.rows]))))

    @torch.inference_mode()
    def load(self, weights: Sequence[Tensor], version: int) -> None:
        for parameter, weight in zip(self._policy.parameters(), weights, strict=True):
            parameter.copy_(weight)
        self._version = version
        self._prefixes.clear()
        for row in self.rows:
            row.forget_cache()

    def _plan_prefill(self) -> list[tuple[int, int, int]]:
        """The next (row, start, stop) spans. A row's last token is left to the decode pass."""
        spans: list[tuple[int, int, int]] = []
        room = _PREFILL_TOKENS
        for index, row in enumerate(self.rows):
            context = row.tokens[:-1]
            if row.cached == len(context) or not room:
                continue
            shared, prefix = self._prefixes.longest(context)
            if any(shared_length(context, self.rows[i].tokens) >= shared + _WORTH_SHARING for i, _, _ in spans):
                continue  # An earlier row is about to compute it.
            if prefix and shared > row.cached:
                self._kv.data[:, index, :, :shared] = prefix.kv[:, :, :shared]
                row.cached, row.routes = shared, [] if prefix.routes is None else list(prefix.routes[:shared])
            if size := min(len(context) - row.cached, room):
                spans.append((index, row.cached, row.cached + size))
                room -= size
        return spans

    def _forward(self, spans: list[tuple[int, int, int]], attend: Attend) -> Tensor:
        tokens = torch.from_numpy(np.concatenate([self.rows[i].tokens[start:stop] for i, start, stop in spans])).long()
        positions = torch.from_numpy(np.concatenate([np.arange(start, stop) for _, start, stop in spans]))
        if self._policy.is_moe:
            with lego_r3.record(self._policy.model) as recording:
                hidden = self._policy.hidden(tokens, positions, attend)
            routes = recording.routes[0].to("cpu", torch.int16).split([stop - start for _, start, stop in spans])
            for (index, _, _), part in zip(spans, routes, strict=True):
                self.rows[index].routes.extend(part.numpy())
        else:
            hidden = self._policy.hidden(tokens, positions, attend)
        for index, _, stop in spans:
            self.rows[index].cached = stop
        self.computed_tokens += len(tokens)
        return hidden

    def _sample(self, hidden: Tensor) -> None:
        """Each request draws from its own random stream, so its tokens do not depend on its neighbours."""
        temperatures = torch.tensor([[row.request.temperature] for row in self.rows], device=hidden.device)
        logits = (hidden @ self._policy.head.T).float()
        logits /= self._policy.logit_divisor * temperatures.where(temperatures > 0, 1)
        probabilities = logits.softmax(-1)
        cumulative = probabilities.cumsum(-1)
        # In (0, 1], so the first token to reach the draw has a probability above zero.
        draws = torch.tensor([[1 - row.random.random()] for row in self.rows], device=hidden.device)
        tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).clamp(max=logits.shape[-1] - 1)
        if not temperatures.all():
            tokens = tokens.where(temperatures > 0, logits.argmax(-1, keepdim=True))
        logprobs = probabilities.gather(-1, tokens).log()
        if not logprobs.isfinite().all():
            raise FloatingPointError("the model's logits are not finite")
        for row, (token,), (logprob,) in zip(self.rows, tokens.tolist(), logprobs.tolist(), strict=True):
            row.append(token, logprob, self._version)

    def _remember(self, index: int) -> None:
        row = self.rows[index]
        kv = self._kv.data[:, index, :, : row.cached].clone()
        self._prefixes.add(Prefix(row.tokens[: row.cached], kv, np.stack(row.routes) if row.routes else None))

    def _remove(self, row: Row) -> None:
        """The last row moves into the gap, so that decoding works on one dense block."""
        index, last = self.rows.index(row), self.rows[-1]
        if row.cached:
            self._remember(index)
        if last is not row and last.cached:
            self._kv.data[:, index, :, : last.cached] = self._kv.data[:, len(self.rows) - 1, :, : last.cached]
        self.rows[index] = last
        self.rows.pop()
