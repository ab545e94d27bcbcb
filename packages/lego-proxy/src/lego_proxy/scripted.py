"""An engine for tests: it says what it is told to, and logs what it saw.

Its logprobs and routes are made up, but each is a function of every token before it. A test can therefore tell
whether a recorded value sits under the context that it was produced in.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from lego_proxy.engine import GenerateRequest, Generation, Routes, Tokens
from lego_proxy.errors import EngineError
from lego_proxy.formats.base import ChatFormat

Line = str | Sequence[int]
Script = Iterable[Line] | Callable[[GenerateRequest], Line | Awaitable[Line]]


class ScriptedEngine:
    """Replies from a list, or from a function of the request, which may be async and may raise `EngineError`.

    Text is encoded with `chat_format` and given a stop token; token ids are sent as they are. Either is cut at the
    first stop token or at `max_tokens`. `route_shape` is (MoE layers, k).
    """

    def __init__(
        self,
        script: Script,
        chat_format: ChatFormat | None = None,
        *,
        route_shape: tuple[int, int] | None = None,
        delay: float = 0.0,
    ) -> None:
        self.log: list[tuple[GenerateRequest, Generation]] = []
        """Each finished generation, with its request."""
        self.version = 0
        """The weight version stamped on the next reply."""
        self.delay = delay
        self._script = script if callable(script) else iter(script)
        self._format, self._route_shape = chat_format, route_shape

    async def generate(self, request: GenerateRequest) -> Generation:
        tokens = self._tokens(await self._line(request), request)
        await asyncio.sleep(self.delay)
        path = np.concatenate([request.prompt, tokens])
        generation = Generation(
            token_ids=tokens,
            logprobs=self.logprobs(path, request.temperature)[len(request.prompt) :],
            versions=np.full(len(tokens), self.version, np.int32),
            finish="stop" if len(tokens) and tokens[-1] in request.stop_token_ids else "length",
            routes=self.routes(path, request.routes_from),
        )
        self.log.append((request, generation))
        return generation

    def logprobs(self, token_ids: Tokens, temperature: float = 1.0) -> NDArray[np.float32]:
        """[T]: what this engine reports for each token of a sequence, given those before it."""
        return (-(256 + _states(token_ids) % 4093) / 1024 / (temperature or 1.0)).astype(np.float32)

    def routes(self, token_ids: Tokens, start: int = 0) -> Routes | None:
        """[T - 1 - start, layers, k]: what this engine reports for each input position of a sequence."""
        if self._route_shape is None:
            return None
        layers, k = self._route_shape
        slots = np.arange(layers * k).astype(np.uint8).reshape(layers, k)
        return (_states(token_ids)[start:-1] % 251).astype(np.uint8)[:, None, None] + slots

    async def _line(self, request: GenerateRequest) -> Line:
        line = self._script(request) if callable(self._script) else next(self._script, None)
        if line is None:
            raise EngineError("The script has run out of replies; add more.")
        return await line if inspect.isawaitable(line) else line

    def _tokens(self, line: Line, request: GenerateRequest) -> Tokens:
        if isinstance(line, str):
            if self._format is None:
                raise EngineError("The script has text; give ScriptedEngine a chat_format to encode it with.")
            line = [*self._format.encode(line), *request.stop_token_ids[:1]]
        tokens = np.array(line, np.int32)[: request.max_tokens]
        stops = np.flatnonzero(np.isin(tokens, request.stop_token_ids))
        return tokens[: stops[0] + 1] if len(stops) else tokens


def _states(token_ids: Tokens) -> NDArray[np.int64]:
    """A running checksum that depends on order."""
    weights = np.arange(1, len(token_ids) + 1) * 2654435761 % 1000003
    return np.cumsum((token_ids.astype(np.int64) + 1) * weights % 1000003)
