"""Solve rates with their uncertainty. The task is the unit: rollouts of one task are not independent."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, variance
from typing import Any

from lego_rlef import n_at_k

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Outcome:
    """Of a rollout that was scored."""

    task: str
    solved: bool
    passed_public: bool = True


@dataclass(frozen=True)
class Measure:
    name: str
    n: int
    k: int
    turns: int = 1
    """Above 1, each turn is a sample, and the public tests choose the n."""


def score(outcomes: Sequence[Outcome], measure: Measure) -> dict[str, Any]:
    """Over the tasks that have enough scored rollouts for it."""
    by_task = defaultdict(list)
    for outcome in outcomes:
        by_task[outcome.task].append(outcome)
    enough = [own for own in by_task.values() if len(own) >= measure.k // measure.turns]
    chances = [
        n_at_k(
            measure.n,
            measure.k,
            rollouts=len(own),
            correct=sum(outcome.solved for outcome in own),
            passed_public=sum(outcome.solved or outcome.passed_public for outcome in own),
            turns=measure.turns,
        )
        for own in enough
    ]
    low, high = interval(chances, sum(map(len, enough))) if chances else (None, None)
    return {"value": fmean(chances) if chances else None, "low": low, "high": high, "tasks": len(chances)}


def interval(chances: Sequence[float], rollouts: int) -> tuple[float, float]:
    """Wilson's 95% interval, for as many independent draws as would give the spread that is seen between tasks."""
    tasks, mean = len(chances), fmean(chances)
    spread = variance(chances) if tasks > 1 else 0
    draws = min(max(tasks * mean * (1 - mean) / spread, tasks), rollouts) if spread else tasks
    middle, shrink = mean + _Z**2 / (2 * draws), 1 + _Z**2 / draws
    half = _Z * math.sqrt(mean * (1 - mean) / draws + _Z**2 / (4 * draws**2))
    return max((middle - half) / shrink, 0.0), min((middle + half) / shrink, 1.0)
