"""RLEF: from episodes to one advantage per reply. The value model takes its step on the way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, pvariance

import numpy as np

from lego_proxy import Trace
from lego_rlef import mean_log_ratio, turn_advantages, turn_returns, turn_reward, whiten

from ..config.rlef import RlefConfig
from ..errors import RunError
from .learner import Learner
from .samples import Episode, Floats, Sample

Turn = dict[str, float]
"""A reply's `call`, `valid`, `kl`, `reward`, `return`, `value` and `advantage`."""


@dataclass(frozen=True)
class Credit:
    samples: list[Sample]
    turns: list[list[Turn]]
    """For each episode, in the order of its calls."""
    metrics: dict[str, float | None]


def assign_credit(learner: Learner, episodes: Sequence[Episode], config: RlefConfig) -> Credit:
    """Each episode has a reward. The log-ratio is that of the weights that sampled, whose logprobs are on record."""
    assert learner.critic
    traces = [episode.traces for episode in episodes]
    references = learner.score(traces, reference=True) if config.beta else [_sampled(each) for each in traces]
    turns = [_reward(episode, reference, config.beta) for episode, reference in zip(episodes, references, strict=True)]

    rows = [
        (e, trace, [own[call] for call in trace.calls])
        for e, own in zip(episodes, turns, strict=True)
        for trace in e.traces
    ]
    returns = [np.array([turn["return"] for turn in held], np.float32) for _, _, held in rows]
    values, metrics = learner.critic.update([_first_tokens(trace, episode) for episode, trace, _ in rows], returns)
    if not all(np.isfinite(row).all() for row in values):
        raise RunError("the value model's output is not finite; lower rlef.value_lr")
    for (_, _, held), row in zip(rows, values, strict=True):
        _note(held, "value", row.tolist())

    in_order = [list(own.values()) for own in turns]
    batch = [turn for own in in_order for turn in own]
    raw = [a for own in in_order for a in turn_advantages([t["reward"] for t in own], [t["value"] for t in own])]
    lengths = [episode.replies[call].tokens for episode, own in zip(episodes, turns, strict=True) for call in own]
    _note(batch, "advantage", whiten(raw, lengths))
    samples = [_sample(episode, own) for episode, own in zip(episodes, turns, strict=True)]
    figures = metrics | _figures(in_order, batch, raw) if batch else {}
    return Credit(samples, in_order, {name: value if math.isfinite(value) else None for name, value in figures.items()})


def _reward(episode: Episode, reference: Floats, beta: float) -> dict[int, Turn]:
    """By call, in the order in which they were made."""
    calls, solved = _calls(episode), (episode.reward or 0) >= 1
    cuts = np.cumsum([episode.replies[call].tokens for call in calls])[:-1]
    parts = zip(np.split(_sampled(episode.traces), cuts), np.split(reference, cuts), strict=True)
    logprobs, turns = dict(zip(calls, parts, strict=False)), dict[int, Turn]()
    for call in (ordered := sorted(calls)):
        valid = episode.replies[call].valid
        reward = turn_reward(valid, call == ordered[-1], solved, *logprobs[call], beta)
        turns[call] = {"call": call, "valid": valid, "kl": mean_log_ratio(*logprobs[call]), "reward": reward}
    _note(list(turns.values()), "return", turn_returns(turn["reward"] for turn in turns.values()))
    return turns


def _first_tokens(trace: Trace, episode: Episode) -> Trace:
    """What precedes a reply's first token is the last token of its prompt."""
    lengths, mask = [episode.replies[call].tokens for call in trace.calls], np.zeros_like(trace.mask)
    mask[np.flatnonzero(trace.mask)[np.cumsum([0, *lengths[:-1]])]] = True
    return replace(trace, mask=mask, routes=None)


def _sample(episode: Episode, turns: dict[int, Turn]) -> Sample:
    calls = _calls(episode)
    advantages = np.array([turns[call]["advantage"] for call in calls], np.float32)
    return Sample(episode.traces, np.repeat(advantages, [episode.replies[call].tokens for call in calls]))


def _figures(episodes: list[list[Turn]], batch: list[Turn], errors: list[float]) -> dict[str, float]:
    spread = pvariance(turn["return"] for turn in batch)
    return {
        "return": fmean(turns[0]["return"] for turns in episodes if turns),
        "invalid_replies": fmean(not turn["valid"] for turn in batch),
        "reference_kl": fmean(turn["kl"] for turn in batch),
        "value_mean": fmean(turn["value"] for turn in batch),
        "value_explained": 1 - pvariance(errors) / spread if spread else math.nan,
    }


def _calls(episode: Episode) -> list[int]:
    """In the order of the sampled tokens."""
    return [call for trace in episode.traces for call in trace.calls]


def _sampled(traces: Sequence[Trace]) -> Floats:
    return np.concatenate([np.empty(0, np.float32), *(trace.logprobs[trace.mask] for trace in traces)])


def _note(turns: Sequence[Turn], name: str, numbers: Sequence[float]) -> None:
    for turn, number in zip(turns, numbers, strict=True):
        turn[name] = number
