"""The loss of one optimizer step: the mean over all its rollouts, however their traces are split into passes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lego_gspo import LossResult, correction_weights, gspo_loss, kl_loss, ppo_loss
from lego_proxy import Trace
from lego_rlef import cap_behaviour

from ..config.model import LossConfig
from .passes import Plan
from .samples import Floats


@dataclass
class Term:
    """One trace's part in the loss. The arrays cover its sampled tokens."""

    rollout: int
    trace: Trace
    advantages: Floats
    sampled: Floats
    old: Floats | None = None
    """What the ratio is taken against. None stands for the current policy, which needs no pass of its own."""
    reference: Floats | None = None
    current: Floats | None = None
    """Under the weights of its optimizer step, once some pass has computed them."""


class Objective:
    def __init__(self, config: LossConfig, terms: list[Term], rollouts: int, tokens: int) -> None:
        """The step's `rollouts` and their sampled `tokens` include those without an advantage, which have no term."""
        self._config, self.terms, self._denominator, self._tokens = config, terms, rollouts, tokens
        self._rollouts: dict[int, list[int]] = defaultdict(list)
        for row, term in enumerate(terms):
            self._rollouts[term.rollout].append(row)

    def needed_early(self, plan: Plan) -> list[Term]:
        """GSPO clips a rollout as a whole. These traces' logprobs are needed by a pass no later than theirs."""
        if self._config.objective != "gspo":
            return []
        places = {row: (at, rank) for at, passes in enumerate(plan) for rank, rows in enumerate(passes) for row in rows}
        return [
            term
            for row, term in enumerate(self.terms)
            if term.old is not None
            and any(places[r] != places[row] and places[r][0] <= places[row][0] for r in self._rollouts[term.rollout])
        ]

    def __call__(self, rows: list[int], logprobs: Sequence[Tensor]) -> Tensor:
        return self._evaluate(rows, logprobs).loss

    def metrics(self) -> list[dict[str, float]]:
        """For each rollout, once every trace's `current` is known. The losses add up to the step's."""
        figures = []
        for rows in self._rollouts.values():
            result = self._evaluate(rows, [torch.as_tensor(self.terms[row].current) for row in rows])
            figures.append({"loss": float(result.loss), **result.metrics})
        return figures

    def _evaluate(self, rows: list[int], logprobs: Sequence[Tensor]) -> LossResult:
        config, terms = self._config, [self.terms[row] for row in rows]
        logprobs_BT = pad_sequence(list(logprobs), batch_first=True)

        def padded(arrays: Iterable[Floats | None]) -> Tensor:
            return pad_sequence([torch.as_tensor(array) for array in arrays], batch_first=True).to(logprobs_BT.device)

        mask_BT = padded(np.ones_like(term.sampled) for term in terms)
        old_BT = logprobs_BT if terms[0].old is None else padded(term.old for term in terms)
        other_tokens, other_log_ratio = self._elsewhere(rows)
        split: dict[str, Any] = {"denominator": self._denominator, "other_tokens": other_tokens}
        split["rollout_ids"] = torch.tensor([term.rollout for term in terms])
        options = split | config.model_dump(include={"clip_low", "clip_high"}, exclude_none=True)
        if config.old_policy == "decoupled":
            options["weights"] = correction_weights(old_BT, padded(t.sampled for t in terms), config.correction_cap)
        elif config.old_policy == "capped":
            old_BT = cap_behaviour(logprobs_BT, old_BT, padded(term.sampled for term in terms))
        if config.objective == "ppo":
            options |= {"average": "token", "denominator": self._tokens}
        inputs = logprobs_BT, old_BT, mask_BT, padded(term.advantages for term in terms)
        if config.objective == "gspo":
            result = gspo_loss(*inputs, **options, other_log_ratio=other_log_ratio)
        else:
            result = ppo_loss(*inputs, **options)
        if not config.kl_coefficient:
            return result
        kl = kl_loss(logprobs_BT, padded(term.reference for term in terms), mask_BT, **split)
        metrics = result.metrics | {"reference_kl": float(kl.detach()) * self._denominator}
        return LossResult(result.loss + config.kl_coefficient * kl, metrics)

    def _elsewhere(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        """For each row, its rollout's tokens in other passes: their number, and the sum of their log-ratios."""
        here, counts, sums = set(rows), {}, {}
        for rollout in {self.terms[row].rollout for row in rows}:
            others = [self.terms[row] for row in self._rollouts[rollout] if row not in here]
            counts[rollout] = sum(len(term.sampled) for term in others)
            known = [term.current - term.old for term in others if term.old is not None and term.current is not None]
            sums[rollout] = sum(float(log_ratios.sum(dtype=np.float64)) for log_ratios in known)
        rollouts = [self.terms[row].rollout for row in rows]
        return torch.tensor([counts[rollout] for rollout in rollouts]), torch.tensor([sums[r] for r in rollouts])
