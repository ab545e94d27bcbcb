"""Keeps the engine's replicas alive. A replica gets requests only while it is known to have the current weights."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Protocol, Self

from lego_proxy import Engine

from ..workers.hosting import WorkerLostError, all_or_none, cancel, restart
from .routing import Routing

_CHECK_SECONDS = 1
_log = logging.getLogger(__name__)


class Replica(Protocol):
    @property
    def address(self) -> str | Engine: ...

    async def check(self) -> None:
        """Raises `WorkerLostError` unless it is alive, with the weights that it was last given."""

    async def close(self) -> None: ...


class Sync(Protocol):
    async def send(self, replicas: Sequence[Replica], version: int) -> dict[str, float]:
        """Give them the learner's weights and prove it, or raise `RunError`. It passes over a replica that dies."""

    def adapter(self, version: int) -> str | None: ...


class NoSync:
    """The replicas serve the model as it is."""

    async def send(self, replicas: Sequence[Replica], version: int) -> dict[str, float]:
        return {}

    def adapter(self, version: int) -> None:
        return None


class Fleet:
    """Use it with `async with`, and `publish` first. Hold `lock` from an update's start until it is published."""

    def __init__(
        self,
        start: Callable[[int], Awaitable[Replica]],
        count: int,
        sync: Sync,
        announce: Callable[[Routing], Awaitable[None]],
    ) -> None:
        self._start, self._count, self._sync, self._announce = start, count, sync, announce
        self._replicas: dict[int, Replica] = {}
        self._serving: set[Replica] = set()
        self._version = 0
        self.lock = asyncio.Lock()
        self.supervision: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        async def fill(number: int) -> None:
            self._replicas[number] = await self._start(number)

        try:
            await all_or_none([fill(number) for number in range(self._count)])
        except BaseException:
            await self.__aexit__()
            raise
        self._serving = set(self._replicas.values())
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(self.supervision)
        await asyncio.gather(*(replica.close() for replica in self._replicas.values()))

    async def publish(self, version: int) -> dict[str, float]:
        self._version = version
        metrics = await self._give([r for r in self._replicas.values() if r in self._serving])
        self.supervision = self.supervision or [asyncio.create_task(self._supervise(n)) for n in range(self._count)]
        return metrics

    def describe(self) -> str:
        return f"{len(self._serving)} of {self._count} engine replicas are up"

    async def _give(self, replicas: list[Replica]) -> dict[str, float]:
        metrics = await self._sync.send(replicas, self._version) if replicas else {}
        for replica, alive in zip(replicas, await asyncio.gather(*map(_is_well, replicas)), strict=True):
            (self._serving.add if alive else self._serving.discard)(replica)
        await self._tell()
        return metrics

    async def _tell(self) -> None:
        addresses = tuple(r.address for _, r in sorted(self._replicas.items()) if r in self._serving)
        await self._announce(Routing(addresses, self._version, self._sync.adapter(self._version)))

    async def _supervise(self, number: int) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if self._replicas[number] in self._serving and await _is_well(self._replicas[number]):
                continue
            async with self.lock:  # A check can fail while a sync is under way, and the sync settles that.
                if (replica := self._replicas[number]) in self._serving and await _is_well(replica):
                    continue
                self._serving.discard(replica)
                await self._tell()
            _log.warning("Engine replica %d is lost, and is being replaced.", number)
            await self._replicas.pop(number).close()
            self._replicas[number] = await restart(f"Engine replica {number}", partial(self._start, number))
            async with self.lock:
                await self._give([self._replicas[number]])


async def _is_well(replica: Replica) -> bool:
    try:
        await replica.check()
    except WorkerLostError:
        return False
    return True
