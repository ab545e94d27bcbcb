"""What the trainer has each of the learner's ranks do, besides the `Learner`'s own methods."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch.distributed as dist

from .config.model import LossConfig
from .learner import Episode, Learner, group_samples
from .updates import write_update


def is_first_rank() -> bool:
    return not (dist.is_initialized() and dist.get_rank())


def is_moe(learner: Learner) -> bool:
    return learner.policy.is_moe


def train_groups(
    learner: Learner, groups: Sequence[Mapping[str, Episode]], loss: LossConfig, seed: str, record: Path
) -> dict[str, float | None]:
    """Each group holds its rollouts by id. Rank 0 writes down what was trained."""
    samples = group_samples([list(group.values()) for group in groups], loss, seed)
    update = learner.update(samples)
    if is_first_rank():
        names = [name for group in groups for name, episode in group.items() if episode.reward is not None]
        advantages = {name: float(np.mean(sample.advantage)) for name, sample in zip(names, samples, strict=True)}
        logprobs = {name: each for name, each in zip(names, update.logprobs, strict=True) if each is not None}
        write_update(record, logprobs, advantages=advantages)
    return update.metrics
