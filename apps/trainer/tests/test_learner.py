"""The learner's gradient against one written out row by row on the unmodified model."""

import random
from contextlib import nullcontext
from statistics import fmean, pstdev
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import lego_r3
from lego_trainer.config import RunConfig
from lego_trainer.learner import Learner
from lego_trainer.policy import Policy

REWARDS = [[1, 0, 0, None], [1, 1, 1], [0, 1]]


def make(folder, dtype="float32", **sections):
    config = RunConfig(out="unused", model={"name": folder, "dtype": dtype}, tasks={"train": "unused"}, **sections)
    return Learner(Policy.load(config.model), config)


def groups(moe, rewards=REWARDS):
    """Each rollout has two branches under its group's prompt. The routes are none that the model would choose."""
    rng = random.Random(0)

    def trace(prompt):
        tokens = np.array(prompt + rng.choices(range(32), k=rng.randint(4, 9)), np.int32)
        mask = np.arange(len(tokens)) >= len(prompt)
        mask[-3] = False
        routes = np.stack([tokens[:-1] % 4, (tokens[:-1] + 1) % 4], -1)[:, None].repeat(2, 1) if moe else None
        logprobs = -np.array([rng.uniform(2, 6) for _ in tokens], np.float32)
        return SimpleNamespace(token_ids=tokens, mask=mask, logprobs=logprobs, routes=routes)

    prompts = [rng.choices(range(32), k=12) for _ in rewards]
    return [
        [SimpleNamespace(reward=reward, traces=[trace(prompt), trace(prompt[:5])]) for reward in group]
        for prompt, group in zip(prompts, rewards, strict=True)
    ]


def plain_gradient(folder, batch, temperature):
    model, terms = AutoModelForCausalLM.from_pretrained(folder), []
    for group in batch:
        scored = [rollout for rollout in group if rollout.reward is not None]
        rewards = [rollout.reward for rollout in scored]
        for rollout in scored:
            weighted = []
            for trace in rollout.traces:
                ids = torch.tensor(trace.token_ids).long()
                with nullcontext() if trace.routes is None else lego_r3.replay(model, torch.tensor(trace.routes)[None]):
                    logits = model(ids[None, :-1]).logits[0] / temperature
                logprobs = logits.log_softmax(-1).gather(1, ids[1:, None])[trace.mask[1:], 0]
                weighted.append(
                    (logprobs.detach() - torch.tensor(trace.logprobs[trace.mask])).exp().clamp(max=2) * logprobs
                )
            terms.append((rollout.reward - fmean(rewards)) / (pstdev(rewards) + 1e-6) * torch.cat(weighted).mean())
    return torch.autograd.grad(-torch.stack(terms).mean(), list(model.parameters()))


@pytest.mark.parametrize("family", ["llama", "mistral", "granitemoe"])
@pytest.mark.parametrize("micro_batch_tokens", [1, 50, 4096])
def test_the_gradient_is_the_mean_over_all_scored_rollouts_however_it_is_split(tiny, family, micro_batch_tokens):
    folder, batch, seen = tiny(family), groups(moe="moe" in family), []
    settings = {"micro_batch_tokens": micro_batch_tokens, "max_grad_norm": 1e9}
    learner = make(folder, learner=settings, rollout={"temperature": 0.7})
    learner._optimizer.register_step_pre_hook(lambda *_: seen.extend(p.grad for p in learner.policy.parameters()))
    metrics = learner.update(batch, 0)
    torch.testing.assert_close(seen, list(plain_gradient(folder, batch, 0.7)), atol=2e-5, rtol=1e-3)
    assert metrics["trained_rollouts"] == 5


def test_steps_too_small_for_bfloat16_add_up_in_the_master_weights(tiny):
    folder = tiny("llama")
    learners = [
        make(folder, dtype, learner={"lr": 1e-6, "micro_batch_tokens": 50}) for dtype in ("bfloat16", "float32")
    ]
    start = learners[0]._master.head.clone()
    norms = [learner.update(groups(False), 0)["grad_norm"] for learner in learners]
    assert norms[0] == pytest.approx(norms[1], rel=0.05)
    assert (learners[0]._master.head - start).abs().median().item() == pytest.approx(1e-6, rel=0.1)


def test_a_step_without_signal_or_with_a_broken_gradient_moves_nothing(tiny):
    learner = make(tiny("llama"))
    start = [parameter.clone() for parameter in learner.policy.parameters()]
    flat = learner.update(groups(False, [[1, 1], [0, None]]), 0)
    assert (flat["trained_rollouts"], flat["grad_norm"]) == (0, 0)
    assert flat["pearson"] is not None
    broken = groups(False)
    broken[0][0].traces[0].logprobs[-1] = np.nan
    assert learner.update(broken, 0)["grad_norm"] is None
    assert all(map(torch.equal, start, learner.policy.parameters()))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_restored_learner_takes_the_same_next_step(tiny, tmp_path, dtype):
    folder = tiny("llama")
    first, second = (make(folder, dtype, learner={"lr": 1e-2}) for _ in range(2))
    first.update(groups(False), 0)
    first.save(tmp_path / "learner.pt")
    second.restore(tmp_path / "learner.pt")
    for learner in (first, second):
        learner.update(groups(False, [[0, 1, 1]]), 1)
    torch.testing.assert_close(first._master.parameters(), second._master.parameters())


def test_the_control_keeps_each_groups_rewards_but_not_their_owners(tiny):
    learner = make(tiny("llama"), loss={"shuffle_rewards": True})
    batch = groups(False, [[1, 0, 0, 0], [1, 1]])
    advantages = np.array([[sample.advantage for sample in learner._samples(batch, step)] for step in range(400)])
    assert ((advantages[:, :4] > 0).sum(1) == 1).all()
    assert np.abs(advantages.mean(0)).max() < 0.2
