"""RLEF's update, against the paper's equations written out turn by turn on unmodified models."""

import copy
import random

import numpy as np
import pytest
import torch
from learner_cases import assert_same, configure, gradient, load, logprobs, watch_gradients

from lego_proxy import Trace
from lego_trainer.config import RunConfig
from lego_trainer.errors import SetupError
from lego_trainer.learner import Episode, Learner, LearnerRanks
from lego_trainer.learner.critic import _HEAD_GAIN
from lego_trainer.rollouts.replies import Reply
from lego_trainer.storage.updates import StoredUpdate
from lego_trainer.workers.rank_work import train_groups

BETA = 0.5


def rlef(folder, model=(), rlef=(), **learner):
    given = configure(folder, {"device": "cpu", **dict(model)}, {"lr": 1e-3, "max_grad_norm": 1e9, **learner})
    own = {"beta": BETA, "value_warmup": 0, "value_max_grad_norm": 1e9, **dict(rlef)}
    return RunConfig(**given.model_dump(exclude={"loss"}) | {"algorithm": "rlef", "rlef": own})


def episodes(model, seed=0):
    """By id. The last one forks: its calls 0 and 2 share a row, and call 1 has another."""
    rng, made = random.Random(seed), {}
    prompt = rng.choices(range(32), k=6)
    for name, (reward, rows) in enumerate(
        [(1, [[0]]), (0, [[0, 1, 2]]), (None, [[0]]), (1, [[0, 1]]), (0, [[0, 2], [1]])]
    ):
        traces, replies = [], {}
        for calls in rows:
            mask = [False] * len(prompt)
            for call in calls:
                replies[call] = Reply(rng.randint(1, 5), rng.random() < 0.5 or call == max(map(max, rows)))
                mask += [False] * rng.randint(0, 3) + [True] * replies[call].tokens
            tokens = np.array(prompt + rng.choices(range(32), k=len(mask) - len(prompt)), np.int32)
            trace = Trace(tokens, np.array(mask), np.zeros(len(mask), np.float32), 0 * tokens, calls=tuple(calls))
            with torch.no_grad():
                trace.logprobs[trace.mask] = [value + rng.gauss(0, 0.3) for value in logprobs(model, trace).tolist()]
            traces.append(trace)
        made[f"e{name}"] = Episode(traces, reward, replies)
    return made


def written_out(policy, critic, batch):
    """The two losses, and each turn's reward, value and advantage."""
    turns = []
    for episode in (episode for episode in batch.values() if episode.reward is not None):
        own = {}
        for trace in episode.traces:
            ours, places, done = logprobs(policy, trace), np.flatnonzero(trace.mask), 0
            hidden = critic.model(torch.tensor(trace.token_ids)[None].long()).last_hidden_state[0]
            for call in trace.calls:
                span = slice(done, done := done + episode.replies[call].tokens)
                value = critic.value_head(hidden[places[span][0] - 1])[0] * _HEAD_GAIN
                own[call] = {"now": ours[span], "sampled": torch.tensor(trace.logprobs[places[span]]), "value": value}
        ordered = [own[call] for call in sorted(own)]
        for call, turn in sorted(own.items()):
            earned = 2 * episode.reward - 1 if turn is ordered[-1] else 0 if episode.replies[call].valid else -0.2
            turn["reward"] = earned - BETA * (turn["sampled"] - turn["now"]).mean().item()
        turns += [turn | {"return": sum(t["reward"] for t in ordered[at:])} for at, turn in enumerate(ordered)]
    raw = torch.cat([torch.full_like(turn["sampled"], turn["return"] - turn["value"].item()) for turn in turns])
    advantage = (raw - raw.mean()) / raw.std(correction=0)
    now, sampled = (torch.cat([turn[key] for turn in turns]) for key in ("now", "sampled"))
    ratio = (now - now.detach()).exp() * (now - sampled).exp().clamp(max=1).detach()
    policy_loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    return policy_loss, sum((turn["value"] - turn["return"]) ** 2 for turn in turns) / len(turns) / 2, turns


@pytest.mark.parametrize(("seed", "budget"), [(0, None), (1, 1), (2, 30)])
def test_both_gradients_are_those_of_the_equations(tiny, tmp_path, seed, budget):
    policy = load(folder := tiny("llama", seed, tie_word_embeddings=True))
    critic, batch = copy.deepcopy(policy), episodes(policy, seed)
    critic.value_head = torch.nn.Linear(32, 1, bias=False)
    learner = Learner(config := rlef(folder, micro_batch_tokens=budget))
    learner.critic.model.model.value_head.weight.data.copy_(critic.value_head.weight.data.mul_(0.1))
    seen = watch_gradients(learner), watch_gradients(learner.critic)
    metrics = train_groups(learner, [batch], config, 0, tmp_path / "update")
    policy_loss, value_loss, turns = written_out(policy, critic, batch)
    assert_same(seen[0][0], gradient(policy, policy_loss))
    torch.testing.assert_close(seen[1][0], gradient(critic, value_loss), atol=1e-3, rtol=1e-3)
    assert (metrics["loss"], metrics["value_loss"]) == pytest.approx((policy_loss.item(), value_loss.item()), abs=1e-4)
    stored = [turn for own in StoredUpdate(tmp_path / "update").table("turns").values() for turn in own]
    for key in ("reward", "return", "value"):
        assert [turn[key] for turn in stored] == pytest.approx(
            [torch.as_tensor(t[key]).item() for t in turns], abs=1e-4
        )


@pytest.mark.parametrize("model", [{}, {"lora_rank": 2}])
def test_in_the_warm_up_only_the_value_model_learns_and_it_resumes_with_the_policy(tiny, tmp_path, model):
    batch = episodes(load(folder := tiny("llama")))
    config = rlef(folder, model, {"value_warmup": 6}, minibatches=2, warmup=4)
    learner, update = Learner(config), tmp_path / "update"
    before = {name: weight.clone() for name, weight in learner.trained_weights()}
    losses = [train_groups(learner, [batch], config, version, update)["value_loss"] for version in range(6)]
    assert losses[-1] < 0.5 * losses[0]
    assert all(torch.equal(before[name], weight) for name, weight in learner.trained_weights())
    train_groups(learner, [batch], config, 6, update)
    assert learner._weights.optimizer.param_groups[0]["lr"] == pytest.approx(1e-3 * 2 / 4)
    learner.save(tmp_path / "saved")
    (resumed := Learner(config)).restore(tmp_path / "saved")
    ours, theirs = (train_groups(each, [batch], config, 7, update) for each in (learner, resumed))
    assert (ours["value_loss"], ours["loss"]) == pytest.approx((theirs["value_loss"], theirs["loss"]), abs=1e-6)
    assert_same(resumed.trained_weights(), learner.trained_weights())
    assert not any("value" in name for name, _ in learner.weights())


def test_two_ranks_train_as_one_does(tiny, tmp_path):
    batch, figures = episodes(load(folder := tiny("qwen3_moe"))), []
    one = Learner(config := rlef(folder, micro_batch_tokens=30))
    with LearnerRanks(shared := rlef(folder, micro_batch_tokens=30, ranks=2)) as two:
        two.start()
        for version in range(2):
            figures.append(train_groups(one, [batch], config, version, tmp_path / "update"))
            figures.append(two.apply(train_groups, [batch], shared, version, tmp_path / "update"))
            two.apply(Learner.save, tmp_path / f"{version}")
            two.apply(Learner.restore, tmp_path / f"{version}")
    for name in ("value_loss", "value_grad_norm", "value_mean", "grad_norm"):
        assert [f[name] for f in figures[1::2]] == pytest.approx([f[name] for f in figures[::2]], rel=1e-2), name


def test_a_checkpoint_without_a_value_model_is_refused(tiny, tmp_path):
    Learner(configure(folder := tiny("llama"), {"device": "cpu"})).save(tmp_path / "saved")
    with pytest.raises(SetupError, match="has no value model"):
        Learner(rlef(folder)).restore(tmp_path / "saved")


def test_a_step_in_which_nothing_was_scored_changes_nothing(tiny, tmp_path):
    learner = Learner(config := rlef(tiny("llama")))
    assert train_groups(learner, [{"lost": Episode([], None)}], config, 0, tmp_path / "update")["trained_rollouts"] == 0
