import math

import pytest
import torch

import lego_gspo
from lego_gspo import agreement, correction_weights, group_advantages, gspo_loss, token_logprobs


def batch(seed, spread):
    generator = torch.Generator().manual_seed(seed)
    old, noise, draw = torch.rand(3, 8, 12, generator=generator, dtype=torch.float64)
    mask = (draw < 0.6).index_fill(1, torch.tensor([0, 11]), True)
    return (-old + spread * (noise - 0.5)).requires_grad_(), -old, mask, draw[:, 0] - 0.5


def gradient(loss, tensor):
    return torch.autograd.grad(loss, tensor)[0]


def test_public_names():
    assert sorted(lego_gspo.__all__) == [
        *("LossResult", "PackedTree", "TreeAttention", "agreement", "correction_weights", "group_advantages"),
        *("gspo_loss", "masked_attention", "pack_tree", "token_logprobs"),
    ]


def test_advantages():
    assert group_advantages([1, 0] * 4, [0] * 8).tolist() == pytest.approx([1, -1] * 4, abs=1e-5)
    rewards = torch.tensor([1, 0.1, math.nan, 0, 0.1, 0.1, 1, 0])
    advantages = group_advantages(rewards, [7, 3, 7, 7, 3, 3, 9, 9], valid=[1, 1, 0, 1, 1, 1, 1, 0])
    assert advantages[[0, 3]].tolist() == pytest.approx([1, -1], abs=1e-5)
    assert advantages[[1, 2, 4, 5, 6, 7]].tolist() == [0] * 6
    assert group_advantages([], []).tolist() == []


@pytest.mark.parametrize(("rewards", "groups"), [([1.0, math.nan], [0, 0]), ([1.0, 0.0], [0])])
def test_bad_rewards_are_refused(rewards, groups):
    with pytest.raises(ValueError, match="reward"):
        group_advantages(rewards, groups)


@pytest.mark.parametrize("seed", range(10))
def test_loss_and_gradient_follow_the_equation(seed):
    logprobs, old, mask, advantages = batch(seed, spread=0.004)
    ratio = (((logprobs - old) * mask).sum(1) / mask.sum(1)).exp()
    clipped = ratio.clamp(1 - 3e-4, 1 + 4e-4) * advantages
    expected = -torch.minimum(ratio * advantages, clipped).mean()
    result = gspo_loss(logprobs, old.masked_fill(~mask, math.nan), mask, advantages)
    torch.testing.assert_close(result.loss, expected)
    torch.testing.assert_close(gradient(result.loss, logprobs), gradient(expected, logprobs))
    assert result.metrics["clip_fraction"] == (clipped < ratio * advantages).double().mean()


@pytest.mark.parametrize("seed", range(10))
def test_splitting_a_step_or_a_rollout_changes_nothing(seed):
    tensors = logprobs, old, mask, advantages = batch(seed, spread=0.004)
    whole = gradient(gspo_loss(*tensors).loss, logprobs)
    parts = [gspo_loss(*(t[rows] for t in tensors), denominator=8) for rows in (slice(seed), slice(seed, None))]
    torch.testing.assert_close(gradient(sum(part.loss for part in parts), logprobs), whole)
    halves = [t.reshape(16, 6) for t in (logprobs, old, mask)]
    branched = gspo_loss(*halves, advantages.repeat_interleave(2), rollout_ids=torch.arange(16) // 2 * 5)
    torch.testing.assert_close(gradient(branched.loss, logprobs), whole)


def test_correction_weights_are_capped_and_scale_each_tokens_gradient():
    logprobs = torch.tensor([[0.5, 0.5, 0.5]]).log().requires_grad_()
    weights = correction_weights(logprobs, torch.tensor([[1.0, 0.5, 0.1]]).log())
    loss = gspo_loss(logprobs, logprobs, torch.ones(1, 3), torch.tensor([3.0]), weights=weights).loss
    assert gradient(loss, logprobs)[0].tolist() == pytest.approx([-0.5, -1, -2])


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_lean_logprobs_equal_a_plain_softmax(temperature):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 8, dtype=torch.float64, requires_grad=True) for rows in (23, 50))
    targets, upstream = torch.randint(50, (23,)), torch.randn(23, dtype=torch.float64)
    plain = torch.distributions.Categorical(logits=hidden @ weight.T / temperature)
    logprobs, entropy = token_logprobs(hidden, weight, targets, temperature, chunk=5)
    torch.testing.assert_close((logprobs, entropy), (plain.log_prob(targets), plain.entropy()))
    ours, theirs = (torch.autograd.grad(x @ upstream, (hidden, weight)) for x in (logprobs, plain.log_prob(targets)))
    torch.testing.assert_close(ours, theirs)


def test_large_bfloat16_logits_keep_their_differences():
    hidden, weight = torch.tensor([[1.0, 1.0]]).bfloat16(), torch.tensor([[64.0, 0.125], [64.0, 0.0]]).bfloat16()
    logprobs, _ = token_logprobs(hidden, weight, torch.tensor([0]))
    assert logprobs.exp().item() == pytest.approx(1 / (1 + math.exp(-0.125)))


def test_agreement():
    p, q = torch.tensor([0.1, 0.5, 0.9]), torch.tensor([0.2, 0.4, 0.8])
    figures = agreement(p.log(), q.log())
    assert figures["pearson"] == pytest.approx(torch.stack([p, q]).corrcoef()[0, 1].item())
    assert figures["probability_gap"] == pytest.approx(0.1)
    assert agreement(torch.zeros(3), torch.zeros(3)) == {"pearson": None, "probability_gap": 0, "kl": 0}
