"""Gives each rollout a slot on a live worker, validation first, and replaces workers that die or hang."""

import asyncio
import heapq
import itertools
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from ..rollouts.rollout import Job, Rollout
from ..serving.routing import Routing
from .hosting import RolloutHost, WorkerLostError, all_or_none, cancel, restart

_PING_SECONDS, _SILENCE_SECONDS = 5, 300
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Seat:
    """The place of one worker, which outlasts the worker."""

    free: int
    worker: RolloutHost | None = None
    tasks: Counter[str] = field(default_factory=Counter)
    lost: asyncio.Event = field(default_factory=asyncio.Event)


class Dispatcher:
    """Use it with `async with`. `start` makes the worker of a number."""

    def __init__(self, start: Callable[[int], Awaitable[RolloutHost]], workers: int, slots: int) -> None:
        self._start, self._routing = start, Routing()
        self._seats = [_Seat((slots + number) // workers) for number in range(workers)]
        self._queue: list[tuple[bool, int, str, asyncio.Future[tuple[_Seat, RolloutHost]]]] = []
        self._order, self._routes = itertools.count(), asyncio.Lock()
        self._running: dict[str, float] = {}
        self.supervision: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        try:
            await all_or_none([self._fill(number) for number in range(len(self._seats))])
        except BaseException:
            await self.__aexit__()
            raise
        self.supervision = [asyncio.create_task(self._supervise(number)) for number in range(len(self._seats))]
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(self.supervision)
        await asyncio.gather(*(seat.worker.close() for seat in self._seats if seat.worker))

    async def roll_out(self, job: Job, urgent: bool = False) -> Rollout:
        """Raises `WorkerLostError` if its worker dies."""
        turn: asyncio.Future[tuple[_Seat, RolloutHost]] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._queue, (not urgent, next(self._order), job.task.id, turn))
        self._assign()
        try:
            seat, worker = await turn
            self._running[job.id] = time.monotonic()
            return await worker.roll_out(job)
        except WorkerLostError:
            self._lose(seat, worker)
            raise
        finally:
            self._running.pop(job.id, None)
            if turn.done() and not turn.cancelled():
                seat = turn.result()[0]
                seat.free += 1
                seat.tasks -= Counter([job.task.id])
                self._assign()

    async def route(self, routing: Routing) -> None:
        """When this returns, every new model call follows `routing`."""
        async with self._routes:
            self._routing = routing
            await asyncio.gather(*(self._ask(seat, "route", routing) for seat in self._seats))

    def describe(self) -> str:
        alive = sum(seat.worker is not None for seat in self._seats)
        oldest = [f"{name} ({time.monotonic() - began:.0f} s)" for name, began in list(self._running.items())[:3]]
        return (
            f"{alive} of {len(self._seats)} rollout workers are up, {len(self._running)} rollouts run and "
            f"{len(self._queue)} wait for a slot" + (f"; the oldest: {', '.join(oldest)}" if oldest else "")
        )

    def _assign(self) -> None:
        """A task stays with a worker that has its image and its verdicts, where there is room."""
        while self._queue and (open_seats := [seat for seat in self._seats if seat.worker and seat.free]):
            *_, task, turn = heapq.heappop(self._queue)
            seat = max(open_seats, key=lambda seat: (task in seat.tasks, seat.free))
            if seat.worker and not turn.cancelled():
                seat.free -= 1
                seat.tasks[task] += 1
                turn.set_result((seat, seat.worker))

    async def _fill(self, number: int) -> None:
        seat, worker = self._seats[number], await self._start(number)
        try:
            async with self._routes:
                await worker.call("route", self._routing)
                seat.worker = worker
        except BaseException:
            await worker.close()
            raise
        seat.lost.clear()
        self._assign()

    async def _supervise(self, number: int) -> None:
        seat = self._seats[number]
        while worker := seat.worker:
            try:
                while not seat.lost.is_set():
                    with suppress(TimeoutError):
                        await asyncio.wait_for(seat.lost.wait(), _PING_SECONDS)
                    await self._ask(seat, "ping")
            finally:
                if seat.lost.is_set():
                    await worker.close()
            _log.warning("Rollout worker %d is lost, and is being replaced.", number)
            await restart(f"Rollout worker {number}", partial(self._fill, number))

    async def _ask(self, seat: _Seat, method: str, *args: object) -> None:
        if worker := seat.worker:
            try:
                await asyncio.wait_for(worker.call(method, *args), _SILENCE_SECONDS)
            except (WorkerLostError, TimeoutError):
                self._lose(seat, worker)

    def _lose(self, seat: _Seat, worker: RolloutHost) -> None:
        if seat.worker is worker:
            seat.worker = None
            seat.lost.set()
