"""What the proxy needs from an inference engine: tokens in, tokens out.

A generation is recorded only if it has one real logprob and one weight version for each token.
"""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from lego_proxy.errors import EngineError

Tokens = NDArray[np.int32]
Routes = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class GenerateRequest:
    """One reply to sample from the whole softmax at `temperature`: no top-k, top-p or penalty."""

    rollout_id: str
    prompt: Tokens
    max_tokens: int
    temperature: float
    stop_token_ids: tuple[int, ...]
    seed: int | None = None
    routes_from: int = 0
    """The first input position whose expert routes the caller lacks."""


@dataclass(frozen=True)
class Generation:
    """A sampled reply. Logprobs are those of the distribution sampled from, so after temperature."""

    token_ids: Tokens
    """Includes the stop token."""
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int32]
    """The weight version that sampled each token."""
    finish: Literal["stop", "length"]
    routes: Routes | None = None
    """[rows, MoE layers, k], for input positions `routes_from` to `len(prompt) + len(token_ids) - 2`."""


class Engine(Protocol):
    """Samples replies. A call is cancelled when its harness disconnects, and fails with `EngineError`."""

    async def generate(self, request: GenerateRequest) -> Generation: ...


def check_generation(request: GenerateRequest, generation: Generation) -> None:
    """Raise `EngineError` unless the generation can be trained on as it is."""
    count = len(generation.token_ids)
    if not 0 < count <= request.max_tokens:
        raise EngineError(f"The engine returned {count} tokens; 1 to {request.max_tokens} were asked for.")
    if len(generation.logprobs) != count or len(generation.versions) != count:
        raise EngineError(
            f"The engine returned {count} tokens with {len(generation.logprobs)} logprobs and "
            f"{len(generation.versions)} versions; each token needs one of each."
        )
    # vLLM writes -9999 for a logprob that is missing or not finite. NaN fails both comparisons.
    if not (generation.logprobs.min() > -9999 and generation.logprobs.max() <= 1e-3):
        raise EngineError("The engine returned a logprob that is missing, positive or not finite; check its weights.")
    if generation.token_ids.min() < 0:
        raise EngineError("The engine returned a negative token id.")
    if generation.routes is not None:
        _check_routes(generation.routes, len(request.prompt) + count - 1 - request.routes_from)


def _check_routes(routes: Routes, rows: int) -> None:
    if routes.ndim != 3 or len(routes) != rows or routes.size == 0 or routes.dtype.kind not in "iu":
        raise EngineError(f"The engine returned routes of {routes.dtype}{routes.shape}, not {rows} rows of integers.")
    if routes.dtype.kind == "i" and routes.min() < 0:
        raise EngineError("The engine returned a negative expert id.")
    # Top-k experts are distinct, so with k > 1 only a failed capture leaves a whole position at zero.
    if routes.shape[2] > 1 and not routes[(routes[:, -1, 0] | routes[:, -1, 1]) == 0].any(axis=(1, 2)).all():
        raise EngineError("The engine returned all-zero routes for a position; its route capture is not working.")
