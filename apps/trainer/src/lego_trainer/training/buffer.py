"""Admits groups and hands them to the learner, so that no token is ever trained more than `max_lag` versions late.

A group admitted under version v is due by the update that starts from version v + max_lag. Nothing is dropped: the
learner waits for a slow group rather than let it go stale.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Group = TypeVar("Group")


@dataclass(frozen=True)
class Progress:
    """All that is needed to go on from a checkpoint."""

    step: int = 0
    next_group: int = 0
    untrained: Sequence[int] = ()
    """Groups that had been admitted; they run again."""
    sampler: Mapping[str, Any] | None = None
    """`Sampler.state`. A checkpoint without it gave group n the n-th task of the epochs."""
    metrics: dict[str, Any] | None = None
    """The step's, without validation. The checkpoint comes first, so a crash may have kept them from the log."""


class Buffer(Generic[Group]):
    """Groups are numbered from 0, and `produce` makes one."""

    def __init__(
        self, produce: Callable[[int], Awaitable[Group]], size: int, max_lag: int, steps: int, start: Progress
    ) -> None:
        self._produce, self._size, self._max_lag, self._steps = produce, size, max_lag, steps
        self._next, self._again = start.next_group, deque(start.untrained)
        self._open: dict[int, tuple[int, asyncio.Future[Group]]] = {}
        """By number, in order of admission: the version by which the group is due, and its work."""
        self._finished = asyncio.Event()

    async def take(self, version: int) -> list[Group]:
        """The groups for the update that starts from `version`, which the engine must be serving."""
        last = min(version + self._max_lag, self._steps - 1)
        while len(self._open) < (last - version + 1) * self._size:
            if not self._again:
                self._again.append(self._next)
                self._next += 1
            number = self._again.popleft()
            self._open[number] = last, asyncio.ensure_future(self._produce(number))
            self._open[number][1].add_done_callback(lambda _: self._finished.set())
        while (chosen := self._choose(version)) is None:
            self._finished.clear()
            await self._finished.wait()
        return [self._open.pop(number)[1].result() for number in chosen]

    def progress(self, step: int) -> Progress:
        return Progress(step, self._next, [*self._open, *self._again])

    async def aclose(self) -> None:
        for _, work in self._open.values():
            work.cancel()
        await asyncio.gather(*(work for _, work in self._open.values()), return_exceptions=True)

    def _choose(self, version: int) -> list[int] | None:
        """The oldest finished groups, provided that later steps have room for all the others before they are due."""
        done = {number: work.result() for number, (_, work) in self._open.items() if work.done()}  # Or its failure.
        if len(chosen := list(done)[: self._size]) < self._size:
            return None
        left = [self._open[number][0] for number in self._open.keys() - set(chosen)]
        on_time = all(version + 1 + rank // self._size <= due for rank, due in enumerate(sorted(left)))
        return chosen if on_time else None
