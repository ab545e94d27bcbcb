"""Reinforcement learning from execution feedback (RLEF, arXiv 2410.02089).

Three questions are kept apart: may the agent try again, what does this reply earn, and how does the outcome credit
earlier attempts.
"""

from .control import Action, next_action
from .credit import turn_advantages, turn_returns, whiten
from .losses import cap_behaviour, value_loss
from .metric import n_at_k
from .reward import mean_log_ratio, turn_reward

__all__ = [
    "Action",
    "cap_behaviour",
    "mean_log_ratio",
    "n_at_k",
    "next_action",
    "turn_advantages",
    "turn_returns",
    "turn_reward",
    "value_loss",
    "whiten",
]
