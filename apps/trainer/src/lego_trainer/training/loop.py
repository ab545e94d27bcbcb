"""The training loop. Rollouts go on while the learner works, up to `max_lag` versions ahead of it."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from ..config import RunConfig
from ..display import Display
from ..errors import RunError
from ..rollouts.rollout import Rollout
from ..storage.store import RunFolder
from .buffer import Buffer, Progress
from .collector import Collector, Group
from .curriculum import Curriculum
from .health import Health
from .metrics import largest_lag, summarize

T = TypeVar("T")


class Learning(Protocol):
    """What the loop needs of the learner, wherever it runs."""

    async def update(self, groups: Sequence[Sequence[Rollout]], version: int) -> dict[str, float | None]:
        """Train the weights from `version` to the next, and have the engine serve them."""

    async def checkpoint(self, progress: Progress) -> None: ...


class Loop:
    def __init__(
        self,
        config: RunConfig,
        tasks: Curriculum,
        collector: Collector,
        learner: Learning,
        health: Health,
        folder: RunFolder,
        display: Display,
    ) -> None:
        self._config, self._tasks, self._collector, self._learner = config, tasks, collector, learner
        self._health, self._folder, self._display = health, folder, display
        self._unsaved: Progress | None = None
        """Set while the learner holds a whole step that no checkpoint has."""

    async def run(self, start: Progress) -> None:
        steps, loop = self._config.steps, self._config.loop
        self._tasks.restore(start)
        if not any(metrics["step"] == start.step for metrics in self._folder.metrics()):
            await self._conclude(start.metrics or {"step": start.step, "reward": None, "pearson": None, "seconds": 0.0})
        try:
            async with aclosing(Buffer(self._group, loop.groups_per_step, loop.max_lag, steps, start)) as buffer:
                for step in range(start.step + 1, steps + 1):
                    began = time.monotonic()
                    self._tasks.follow_exclusions()
                    async with self._health.watch(f"waiting for the rollouts of step {step}"):
                        groups = await buffer.take(step - 1)
                    metrics = await _to_the_end(self._train(buffer, groups, step, began))
                    if step % loop.checkpoint_every == 0 or step == steps:
                        await _to_the_end(self._save())  # Before validation, which is long and could fail.
                    await self._conclude(metrics)
        except (asyncio.CancelledError, RunError):
            await self._save()
            raise

    def _group(self, number: int) -> Awaitable[Group]:
        """The task is drawn at admission, so the draw does not depend on when the group gets to run."""
        return self._collector.group(number, self._tasks.task(number))

    async def _train(self, buffer: Buffer[Group], groups: list[Group], step: int, began: float) -> dict[str, Any]:
        members, waited = [group.rollouts for group in groups], time.monotonic() - began
        rollouts = [rollout for group in members for rollout in group]
        self._health.judge(rollouts)
        if (lag := largest_lag(rollouts, step - 1)) > self._config.loop.max_lag:
            raise RunError(f"a token is {lag} versions old, over loop.max_lag; is another run using the engine?")
        self._tasks.observe(members)
        metrics = {"step": step, **summarize(rollouts), "lag": lag, "groups": [group.number for group in groups]}
        self._unsaved = None
        async with self._health.watch(f"updating the weights in step {step}", rollouts_count=False):
            metrics |= await self._learner.update(members, step - 1)
        metrics |= {"seconds": time.monotonic() - began, "wait_seconds": waited}
        progress = buffer.progress(step)
        self._unsaved = replace(progress, sampler=self._tasks.state(progress), metrics=metrics)
        return metrics

    async def _save(self) -> None:
        if progress := self._unsaved:
            self._unsaved = None
            async with self._health.watch(f"saving step {progress.step}", rollouts_count=False):
                await self._learner.checkpoint(progress)

    async def _conclude(self, metrics: dict[str, Any]) -> None:
        """The learner waits during validation, so every token of it comes from one version."""
        step = metrics["step"]
        if step % self._config.validation.every == 0 or step == self._config.steps:
            metrics = metrics | await self._collector.validate(step)
        self._folder.add_metrics(metrics | {"time": time.time()})
        self._display.step_done(metrics)


async def _to_the_end(work: Awaitable[T]) -> T:
    """The first Ctrl-C takes effect when `work` is done: half an update cannot be saved."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise
