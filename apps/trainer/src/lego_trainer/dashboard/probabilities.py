"""The sampler's and the trainer's probabilities, token by token: all of one rollout, or a sample of one step."""

import heapq
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from lego_proxy import Call

from ..review.conversation import read_conversation
from ..review.index import Index
from ..review.run import Json
from ..review.training import Training

Floats = NDArray[np.float32]

_ROLLOUTS = 48
_POINTS = 2000
_WIDEST = 20


def tokens(index: Index, row: Json) -> Json:
    training = Training(index.run, row["step"])
    calls, trained = list(_scored_calls(index, row["id"], training)), training.trained(row["id"])
    ids = np.unique(np.concatenate([np.empty(0, int), *(call.tokens for call, _ in calls)]))
    turns = [
        {
            "number": call.number,
            "start": call.start,
            "ids": call.tokens.tolist(),
            "sampler": _rounded(call.logprobs),
            "trainer": None if scores is None else _rounded(scores),
            "versions": call.versions.tolist(),
            "trained": trained and scores is not None,
        }
        for call, scores in calls
    ]
    return {"pieces": index.vocabulary.pieces(ids.tolist()), "turns": turns}


def agreement(index: Index, step: int) -> Json:
    """A point is a rollout, a call, a place among that call's tokens, the token, and its two probabilities."""
    training = Training(index.run, step)
    scored = sorted(row["id"] for row in index.select("step", str(step))[0] if training.scored(row["id"]))
    names = scored[:: -(-len(scored) // _ROLLOUTS) or 1]
    calls = [(n, call, s) for n in names for call, s in _scored_calls(index, n, training) if s is not None]
    total = sum(len(scores) for _, _, scores in calls)
    stride, seen = -(-total // _POINTS), 0
    points: list[tuple[str, int, int, int, float, float]] = []
    widest = points.copy()
    for name, call, scores in calls:
        points += [_point(name, call, scores, at) for at in range(-seen % stride, len(scores), stride)]
        gaps = np.abs(np.exp(scores) - np.exp(call.logprobs))
        candidates = [
            _point(name, call, scores, int(at)) for at in np.argsort(-gaps)[:_WIDEST] if gaps[at] > _gap(widest)
        ]
        widest, seen = heapq.nlargest(_WIDEST, widest + candidates, lambda p: abs(p[4] - p[5])), seen + len(scores)
    pieces = index.vocabulary.pieces(point[3] for point in points + widest)
    return {
        "points": points,
        "widest": widest,
        "pieces": pieces,
        "tokens": total,
        "read": len(names),
        "of": len(scored),
    }


def _scored_calls(index: Index, name: str, training: Training) -> Iterator[tuple[Call, Floats | None]]:
    conversation, logprobs = read_conversation(index.run, name, index.vocabulary), training.logprobs(name)
    spans = conversation.trained
    fits = logprobs is not None and len(logprobs) == max((span.stop for span in spans.values()), default=0)
    for call in (turn.call for turn in conversation.turns):
        yield call, logprobs[spans[call.number]] if logprobs is not None and fits and call.number in spans else None


def _point(name: str, call: Call, scores: Floats, at: int) -> tuple[str, int, int, int, float, float]:
    sampler, trainer = (round(float(np.nan_to_num(np.exp(each[at]))), 5) for each in (call.logprobs, scores))
    return name, call.number, call.prompt_length - call.start + at, int(call.sampled[at]), sampler, trainer


def _gap(widest: list[tuple[str, int, int, int, float, float]]) -> float:
    """What a token must pass to join them."""
    return abs(widest[-1][4] - widest[-1][5]) if len(widest) == _WIDEST else -1


def _rounded(logprobs: Floats) -> list[float]:
    rounded: list[float] = np.nan_to_num(logprobs, nan=-1e4, neginf=-1e4).astype(float).round(5).tolist()
    return rounded
