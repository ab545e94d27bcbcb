"""Several replicas as one engine.

A rollout stays on its replica, where its prefix is cached, until that replica fails. No replica runs more than
`max_requests` at once; the rest wait in the order that they came.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from lego_proxy.engine import Engine, GenerateRequest, Generation
from lego_proxy.errors import EngineUnavailableError

_REMEMBERED_ROLLOUTS = 65536
_PAUSE_BETWEEN_ROUNDS = 0.25


@dataclass(eq=False)
class _Replica:
    engine: Engine
    slots: asyncio.Semaphore
    load: int = 0
    """Requests running or waiting."""
    assigned_at: float = 0.0
    down_until: float = 0.0


class EnginePool:
    """A replica that fails gets no requests for `cooldown` seconds, unless every other has failed too."""

    def __init__(self, engines: Sequence[Engine], *, max_requests: int = 256, cooldown: float = 10.0) -> None:
        if not engines or max_requests < 1:
            raise ValueError("A pool needs at least one engine, and max_requests of 1 or more.")
        self._replicas = [_Replica(engine, asyncio.Semaphore(max_requests)) for engine in engines]
        self._homes: OrderedDict[str, _Replica] = OrderedDict()
        self._cooldown = cooldown

    async def generate(self, request: GenerateRequest) -> Generation:
        """Try each replica, and each once more after a pause: a single dropped connection is not a failure."""
        try:
            return await self._round(request)
        except EngineUnavailableError:
            await asyncio.sleep(_PAUSE_BETWEEN_ROUNDS)
            return await self._round(request)

    async def _round(self, request: GenerateRequest) -> Generation:
        untried = list(self._replicas)
        while True:
            replica = self._choose(request.rollout_id, untried)
            untried.remove(replica)
            replica.load += 1
            try:
                async with replica.slots:
                    generation = await replica.engine.generate(request)
            except EngineUnavailableError:
                replica.down_until = time.monotonic() + self._cooldown
                if not untried:
                    raise
            else:
                replica.down_until = 0.0
                return generation
            finally:
                replica.load -= 1

    def _choose(self, rollout_id: str, replicas: list[_Replica]) -> _Replica:
        now = time.monotonic()
        healthy = [replica for replica in replicas if replica.down_until <= now] or replicas
        home = self._homes.pop(rollout_id, None)
        if home is None or home not in healthy:
            home = min(healthy, key=lambda replica: (replica.load, replica.assigned_at))
            home.assigned_at = now
        self._homes[rollout_id] = home
        if len(self._homes) > _REMEMBERED_ROLLOUTS:
            self._homes.popitem(last=False)
        return home
