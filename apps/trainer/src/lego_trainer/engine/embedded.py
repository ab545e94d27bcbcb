"""The proxy's `Engine`, in this process. Requests join and leave, and weights change, only between two steps."""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from torch import Tensor

from lego_proxy import EngineError, GenerateRequest, Generation

from ..config import EngineConfig
from ..policy import Policy
from .batch import Batch
from .row import Row


class EmbeddedEngine:
    """Use it with `async with`. It owns `policy`, and overwrites its weights on `load`."""

    def __init__(self, policy: Policy, config: EngineConfig, version: int = 0) -> None:
        self._batch = Batch(policy, config, version)
        self._waiting: deque[Row] = deque()
        self._replies: dict[Row, asyncio.Future[Generation]] = {}
        self._work, self._between_steps = asyncio.Event(), asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "engine")

    async def __aenter__(self) -> Self:
        self._stepping = asyncio.create_task(self._run())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stepping.cancel()
        await asyncio.wait([self._stepping])
        self._thread.shutdown()

    @property
    def computed_tokens(self) -> int:
        """Positions that went through the model so far; cache hits did not."""
        return self._batch.computed_tokens

    async def generate(self, request: GenerateRequest) -> Generation:
        row = Row(request)
        reply = self._replies[row] = asyncio.get_running_loop().create_future()
        self._waiting.append(row)
        self._work.set()
        return await reply

    async def load(self, weights: Sequence[Tensor], version: int) -> None:
        """Take new weights, in the order of `Policy.parameters`. Running requests go on, from an empty cache."""
        async with self._between_steps:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._batch.load, weights, version)

    async def _run(self) -> None:
        while await self._work.wait():
            async with self._between_steps:
                await self._step()
            if not self._replies:
                self._work.clear()

    async def _step(self) -> None:
        rows = self._batch.rows
        while self._waiting and self._batch.has_room_for(self._waiting[0]):
            rows.append(self._waiting.popleft())
        leaving = [row for row in rows if self._replies[row].done()]  # Answered, or given up by the caller.
        try:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._batch.step, leaving)
        except Exception as error:  # noqa: BLE001 - whatever the model raised, its callers must hear of it.
            leaving += rows
            rows.clear()
            for row in leaving:
                if not self._replies[row].done():
                    self._replies[row].set_exception(EngineError(f"{type(error).__name__}: {error}"))
        for row in leaving:
            self._replies.pop(row, None)
        for row in rows:
            if row.done and not self._replies[row].done():
                self._replies[row].set_result(row.generation())
