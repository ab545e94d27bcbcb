import itertools
import math
import random
import subprocess
import sys
from statistics import fmean

import pytest
import torch

import lego_rlef
from lego_rlef import (
    Action,
    cap_behaviour,
    n_at_k,
    next_action,
    turn_advantages,
    turn_returns,
    turn_reward,
    value_loss,
    whiten,
)

SAME = [-1.0], [-1.0]


def test_public_names():
    assert lego_rlef.__all__ == [
        *("Action", "cap_behaviour", "mean_log_ratio", "n_at_k", "next_action", "turn_advantages", "turn_returns"),
        *("turn_reward", "value_loss", "whiten"),
    ]
    subprocess.run([sys.executable, "-c", "import sys, lego_rlef; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("results", "limit", "expected"),
    [
        ([], 3, Action.RETRY),
        ([False], 3, Action.RETRY),
        ([False, True], 3, Action.EVALUATE),
        ([False, False], 2, Action.EVALUATE),
        ([True], 1, Action.EVALUATE),
    ],
)
def test_control(results, limit, expected):
    assert next_action(results, limit) is expected


@pytest.mark.parametrize(
    ("results", "limit", "message"),
    [
        ([True, False], 3, "attempt 2 came after the end"),
        ([True, True], 3, "attempt 2 came after the end"),
        ([False] * 3, 2, "attempt 3 came after the end"),
        ([], 0, "at least one attempt"),
        (["fail"], 3, "True or False"),
    ],
)
def test_an_attempt_after_the_end_is_an_error(results, limit, message):
    with pytest.raises(ValueError, match=message):
        next_action(results, limit)


@pytest.mark.parametrize(
    ("valid", "terminal", "all_pass", "logprobs", "expected"),
    [
        (False, True, False, SAME, -1),
        (False, True, True, SAME, -1),
        (False, False, False, SAME, -0.2),
        (True, False, True, SAME, 0),
        (True, True, False, SAME, -1),
        (True, True, True, SAME, 1),
        (True, False, False, ([-1, -3], [-2, -4]), -0.5),
        (True, False, False, ([-4], [-2]), 1),
        (True, True, True, (torch.tensor([-1.0, -3]), torch.tensor([-2.0, -4]).numpy()), 0.5),
    ],
)
def test_reward(valid, terminal, all_pass, logprobs, expected):
    assert turn_reward(valid, terminal, all_pass, *logprobs, beta=0.5) == pytest.approx(expected)


def test_the_penalty_does_not_grow_with_a_replys_length():
    assert (
        turn_reward(True, False, False, [-1] * 500, [-2] * 500) == turn_reward(True, False, False, [-1], [-2]) == -0.05
    )


@pytest.mark.parametrize(
    ("policy", "reference", "beta", "message"),
    [
        ([-1, -2], [-1], 0, "equally long"),
        ([], [], 0, "empty"),
        ([-1, math.nan], [-1, -1], 0, r"policy_logps\[1\] is nan"),
        ([-1], [-math.inf], 0, r"ref_logps\[0\] is -inf"),
        ([-1], [-1], math.nan, "beta"),
        ([-1], [-1], -1, "beta"),
    ],
)
def test_bad_logprobs_are_an_error_even_with_no_penalty(policy, reference, beta, message):
    with pytest.raises(ValueError, match=message):
        turn_reward(True, True, True, policy, reference, beta)


def test_advantages():
    assert turn_advantages([-0.2, -0.1, 1], [0, 0, 0]) == pytest.approx([0.7, 0.9, 1])
    assert turn_advantages([1, 2], [10, 20]) == [-7, -18]
    assert turn_advantages([], []) == turn_returns([]) == whiten([]) == []
    for rewards, values in ([1], []), ([1], [math.nan]), ([math.inf], [0]):
        with pytest.raises(ValueError, match=r"equally long|finite"):
            turn_advantages(rewards, values)


@pytest.mark.parametrize("seed", range(20))
def test_whitening_by_length_is_whitening_over_the_tokens(seed):
    rng = random.Random(seed)
    advantages = [rng.gauss(-3, 5) for _ in range(rng.randint(2, 9))]
    lengths = [rng.randint(1, 30) for _ in advantages]
    tokens = torch.tensor(whiten(advantages, lengths)).repeat_interleave(torch.tensor(lengths))
    assert (tokens.mean(), tokens.std(correction=0)) == pytest.approx((0, 1), abs=1e-5)
    assert whiten([0.1] * 3, [1, 2, 7]) == [0, 0, 0]


def test_the_value_loss_takes_the_larger_error():
    # Past the clip towards the target, past it the other way, and inside it.
    values = torch.tensor([0.9, -0.5, 0.1], requires_grad=True)
    loss = value_loss(values, torch.zeros(3), torch.ones(3))
    assert loss.item() == pytest.approx((0.8**2 + 1.5**2 + 0.9**2) / 6)
    assert torch.autograd.grad(loss, values)[0].tolist() == pytest.approx([0, -1.5 / 3, -0.9 / 3])
    assert value_loss(values, values, torch.ones(3), denominator=1).item() == pytest.approx((0.01 + 2.25 + 0.81) / 2)
    with pytest.raises(ValueError, match="one shape"):
        value_loss(values[:, None], values, values)


@pytest.mark.parametrize("seed", range(10))
def test_the_clip_sees_the_product_and_the_weight_has_no_gradient(seed):
    torch.manual_seed(seed)
    logprobs, old, behaviour, advantages = (0.3 * torch.randn(50, dtype=torch.float64) for _ in range(4))
    logprobs.requires_grad_()

    def objective(ratio):
        total = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).sum()
        return total, *torch.autograd.grad(total, logprobs)

    printed = (logprobs - old).exp() * (logprobs - behaviour).exp().clamp(max=1).detach()
    torch.testing.assert_close(
        objective((logprobs - cap_behaviour(logprobs, old, behaviour)).exp()), objective(printed)
    )


@pytest.mark.parametrize("seed", range(40))
def test_n_at_k_is_the_mean_over_every_draw(seed):
    rng = random.Random(seed)
    rollouts = [rng.choice(["correct", "public only", "neither"]) for _ in range(rng.randint(1, 7))]
    turns, drawn = rng.randint(1, 3), rng.randint(1, len(rollouts))
    k = drawn * turns + rng.randrange(turns)
    n, chances = rng.randint(1, k), []
    for draw in itertools.combinations(rollouts, drawn):
        passing = [rollout for rollout in draw if rollout != "neither"]
        chances.append(fmean("correct" in chosen for chosen in itertools.combinations(passing, min(n, len(passing)))))
    counts = {"correct": rollouts.count("correct"), "passed_public": len(rollouts) - rollouts.count("neither")}
    assert n_at_k(n, k, rollouts=len(rollouts), turns=turns, **counts) == pytest.approx(fmean(chances))


def test_each_turn_is_a_sample():
    assert n_at_k(1, 3, rollouts=200, correct=50, passed_public=90, turns=3) == pytest.approx(0.25)
    assert n_at_k(10, 100, rollouts=33, correct=1, passed_public=20, turns=3) == pytest.approx(0.5)
    assert n_at_k(2, 2, rollouts=4, correct=2) == pytest.approx(5 / 6)
    with pytest.raises(ValueError, match="needs 33 rollouts"):
        n_at_k(10, 100, rollouts=32, correct=1, turns=3)
