"""n@k: the chance that one of n solutions, chosen from k samples by the public tests, passes all tests."""

from math import comb


def n_at_k(n: int, k: int, *, rollouts: int, correct: int, passed_public: int | None = None, turns: int = 1) -> float:
    """For one problem, the exact mean over every way to draw from its `rollouts`, of which `correct` passed all tests.

    Each turn is a sample, so k samples buy k // `turns` rollouts: 1@3 is one rollout of three turns, and 10@100 is 33.
    The n are taken at random from those whose last solution passed the public tests; without `passed_public`, from all.
    With one turn, k@k is pass@k.
    """
    eligible = rollouts if passed_public is None else passed_public
    if not (1 <= n <= k and 1 <= turns <= k):
        raise ValueError(f"{n}@{k} with {turns} turns: n and the turns must lie between 1 and k")
    if (drawn := k // turns) > rollouts:
        raise ValueError(f"{n}@{k} with {turns} turns needs {drawn} rollouts of each problem, not {rollouts}")
    if not 0 <= correct <= eligible <= rollouts:
        raise ValueError(f"expected 0 <= correct <= passed_public <= rollouts, not {correct}, {eligible}, {rollouts}")
    chance = 0.0
    for passing in range(max(drawn - (rollouts - eligible), 1), min(drawn, eligible) + 1):
        share = comb(eligible, passing) * comb(rollouts - eligible, drawn - passing) / comb(rollouts, drawn)
        chosen = min(n, passing)
        chance += share * (1 - comb(eligible - correct, chosen) / comb(eligible, chosen))
    return min(chance, 1.0)
