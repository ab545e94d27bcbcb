"""The learner: from rollouts' tokens and advantages to new weights, on one rank or many."""

from .credit import assign_credit
from .learner import Learner
from .memory import MemoryEstimate, estimate_memory
from .ranks import LearnerRanks
from .samples import Episode, Sample, Update, group_samples

__all__ = [
    "Episode",
    "Learner",
    "LearnerRanks",
    "MemoryEstimate",
    "Sample",
    "Update",
    "assign_credit",
    "estimate_memory",
    "group_samples",
]
