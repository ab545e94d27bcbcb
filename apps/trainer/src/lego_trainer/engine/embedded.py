"""The proxy's `Engine`, in this process. Requests join and leave, and weights change, only between two steps."""

import asyncio
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Self

from torch import Tensor

from lego_proxy import EngineError, GenerateRequest, Generation

from ..compute import ComputeThread
from ..config import EngineConfig
from ..policy import Policy
from .batch import Batch
from .row import Row


class EmbeddedEngine:
    """Use it with `async with`. It owns `policy`, and overwrites its weights on `load`."""

    def __init__(self, policy: Policy, config: EngineConfig, thread: ComputeThread, version: int = 0) -> None:
        self._max_batch, self._half_cache = config.max_batch, config.cache_mb << 19
        self._new_batch = partial(Batch, policy, self._half_cache, version)
        self._waiting: deque[tuple[Row, asyncio.Future[Generation]]] = deque()
        self._running: dict[Row, asyncio.Future[Generation]] = {}
        self._work, self._between_steps = asyncio.Event(), asyncio.Lock()
        self._thread = thread

    async def __aenter__(self) -> Self:
        self._batch = await self._thread.run(self._new_batch)
        self._stepping = asyncio.create_task(self._run())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stepping.cancel()
        await asyncio.wait([self._stepping])

    @property
    def computed_tokens(self) -> int:
        """Positions that went through the model so far; cache hits did not."""
        return self._batch.computed_tokens

    async def generate(self, request: GenerateRequest) -> Generation:
        reply: asyncio.Future[Generation] = asyncio.get_running_loop().create_future()
        self._waiting.append((Row(request), reply))
        self._work.set()
        return await reply

    async def load(self, weights: Sequence[Tensor], version: int) -> None:
        """Take new weights, in the order of `Policy.parameters`. Running requests go on, from an empty cache."""
        async with self._between_steps:
            await self._thread.run(self._batch.load, weights, version)

    async def _run(self) -> None:
        while await self._work.wait():
            async with self._between_steps:
                self._admit()
                if not self._running:
                    self._work.clear()  # One more step moves the last rows into the prefix cache.
                await self._step()

    def _admit(self) -> None:
        self._running = {row: reply for row, reply in self._running.items() if not reply.done()}
        while self._waiting and self._has_room_for(self._waiting[0][0]):
            row, reply = self._waiting.popleft()
            if not reply.cancelled():
                self._running[row] = reply

    def _has_room_for(self, row: Row) -> bool:
        """A request too large for the cache runs alone."""
        rows = [*self._running, row]
        longest = max(len(r.request.prompt) + r.request.max_tokens for r in rows)
        fits = len(rows) * longest * self._batch.bytes_per_token <= self._half_cache
        return len(rows) == 1 or (len(rows) <= self._max_batch and fits)

    async def _step(self) -> None:
        failure = None
        try:
            await self._thread.run(self._batch.step, list(self._running))
        except Exception as error:  # noqa: BLE001 - whatever the model raised, its callers must hear of it.
            failure = f"{type(error).__name__}: {error}"
            self._batch.forget()
        for row, reply in self._running.items():
            if failure and not reply.cancelled():
                reply.set_exception(EngineError(failure))
            elif row.done and not reply.cancelled():
                reply.set_result(row.generation())
