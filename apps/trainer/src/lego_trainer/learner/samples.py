"""What goes into an update and what comes out. All of it is plain data that pickles."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lego_gspo import group_advantages
from lego_proxy import Trace

from ..config.model import LossConfig
from ..rollouts.replies import Reply

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Episode:
    """All that the learner's side needs of a rollout."""

    traces: Sequence[Trace]
    reward: float | None
    replies: Mapping[int, Reply] = field(default_factory=dict)
    """By call, for RLEF."""


@dataclass(frozen=True)
class Sample:
    """One rollout, which counts once in the loss's mean."""

    traces: Sequence[Trace]
    advantage: float | Floats
    """One for the rollout, or one for each sampled token in the order of the traces."""


@dataclass(frozen=True)
class Update:
    metrics: dict[str, float | None]
    logprobs: list[Floats | None]
    """For each sample, its sampled tokens under weights that have not yet trained on it. None if it needed no pass."""


def group_samples(groups: Sequence[Sequence[Episode]], config: LossConfig, seed: str = "") -> list[Sample]:
    """A sample for each episode that has a reward, in order. A rollout counts once, however many traces it has."""
    samples: list[Sample] = []
    shuffler = random.Random(seed)
    for group in groups:
        traces = [episode.traces for episode in group if episode.reward is not None]
        rewards = [episode.reward for episode in group if episode.reward is not None]
        if config.shuffle_rewards:
            shuffler.shuffle(rewards)
        samples += map(Sample, traces, group_advantages(rewards, [0] * len(rewards), std=config.advantage_std).tolist())
    return samples


def minibatches(size: int, count: int) -> list[range]:
    """Consecutive shares, the larger ones first."""
    bounds = [share * (size // count) + min(share, size % count) for share in range(count + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]
