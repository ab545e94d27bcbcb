"""How does the outcome credit earlier attempts? In full: there is no discount and no bootstrapping."""

import math
from itertools import accumulate

from .series import Series, finite, paired

_EPSILON = 1e-8


def turn_returns(rewards: Series) -> list[float]:
    """For each turn of one episode, the sum of its own and all later rewards. These are the value model's targets."""
    return list(accumulate(reversed(finite("rewards", rewards))))[::-1]


def turn_advantages(rewards: Series, values: Series) -> list[float]:
    """Each turn's return less its value, which is read at the last token of the turn's prompt.

    All tokens of a reply share its advantage.
    """
    rewards, values = paired(rewards=rewards, values=values)
    return [total - value for total, value in zip(turn_returns(rewards), values, strict=True)]


def whiten(advantages: Series, weights: Series | None = None) -> list[float]:
    """A whole batch's advantages with mean 0 and deviation 1, or zeros if they are all equal.

    With each reply's number of tokens as `weights`, that holds over the tokens, which is what a token-level loss sees.
    """
    advantages = finite("advantages", advantages)
    advantages, weights = paired(advantages=advantages, weights=[1] * len(advantages) if weights is None else weights)
    if min(weights, default=1) <= 0:
        raise ValueError(f"a weight is {min(weights)}; every one must be positive")
    if len(set(advantages)) < 2:
        return [0.0] * len(advantages)
    pairs, total = list(zip(advantages, weights, strict=True)), math.fsum(weights)
    mean = math.fsum(advantage * weight for advantage, weight in pairs) / total
    deviation = math.sqrt(math.fsum((advantage - mean) ** 2 * weight for advantage, weight in pairs) / total)
    return [(advantage - mean) / (deviation + _EPSILON) for advantage in advantages]
