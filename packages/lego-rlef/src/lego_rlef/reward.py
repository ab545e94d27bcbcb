"""What does one reply earn? It depends on that reply alone, and on the outcome if it is the last."""

import math

from .series import Series, paired

SOLVED, UNSOLVED, INVALID = 1.0, -1.0, -0.2


def turn_reward(
    valid: bool, terminal: bool, all_pass: bool, policy_logps: Series, ref_logps: Series, beta: float = 0.05
) -> float:
    """+1 or -1 for the last reply, -0.2 for another without valid code, else 0; less `beta` times `mean_log_ratio`.

    `all_pass` covers the public and the private tests, and counts only for a last reply with valid code.
    """
    if not 0 <= beta < math.inf:
        raise ValueError(f"beta is {beta}; it must be finite, and 0 or more")
    outcome = SOLVED if valid and all_pass else UNSOLVED
    earned = outcome if terminal else 0.0 if valid else INVALID
    return earned - beta * mean_log_ratio(policy_logps, ref_logps)


def mean_log_ratio(policy_logps: Series, ref_logps: Series) -> float:
    """Over a reply's sampled tokens. A sum would favour short replies. It can be negative, and is never clamped."""
    policy, reference = paired(policy_logps=policy_logps, ref_logps=ref_logps)
    if not policy:
        raise ValueError("the logprobs are empty; a reply has at least one sampled token")
    return (math.fsum(policy) - math.fsum(reference)) / len(policy)
