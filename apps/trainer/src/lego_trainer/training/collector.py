"""Rollouts by the group, or for a validation. One that fails through no fault of the agent's is run again."""

import asyncio
import time
import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from lego_data import Task

from ..config import RunConfig
from ..display import Display
from ..errors import RunError
from ..rollouts.rollout import Job, Rollout
from ..rollouts.termination import Termination
from ..storage.store import RunFolder
from ..workers.hosting import all_or_none, cancel
from .health import Health, commonest_failure
from .metrics import summarize


@dataclass(frozen=True)
class Group:
    number: int
    rollouts: list[Rollout]


@dataclass(frozen=True)
class Collector:
    config: RunConfig
    validation_tasks: Sequence[Task]
    roll_out: Callable[[Job], Awaitable[Rollout]]
    """It stores the rollout too."""
    health: Health
    folder: RunFolder
    display: Display

    async def group(self, number: int, task: Task) -> Group:
        settings = self.config.rollout
        harness = settings.harness[number % len(settings.harness)]
        names = [f"train-{number:06}-{member:02}" for member in range(self.config.loop.group_size)]
        jobs = [Job(name, task, self._seed(name), settings.temperature, harness) for name in names]
        return Group(number, await all_or_none([self._persist(job) for job in jobs]))

    async def validate(self, step: int) -> dict[str, Any]:
        """Its rollouts go first in the queue, and it ends at its deadline with those that are done."""
        if not self.validation_tasks:
            return {}
        began, settings, jobs = time.monotonic(), self.config.validation, list[Job]()
        for task, harness, _ in product(self.validation_tasks, self.config.rollout.harness, range(settings.samples)):
            name, patient = f"val-{step:06}-{len(jobs):04}", task.agent_timeout * settings.time_factor
            task = replace(task, agent_timeout=patient)
            jobs.append(Job(name, task, self._seed(name), settings.temperature, harness, validation=True))
        self.display.validating(len(jobs))
        running = [asyncio.ensure_future(self._persist(job)) for job in jobs]
        try:
            async with self.health.watch(f"validating step {step}"):
                done, _ = await asyncio.wait(running, timeout=settings.timeout, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            await cancel(running)
        rollouts = [work.result() for work in running if work in done]
        for job in (job for job, work in zip(jobs, running, strict=True) if work not in done):
            late = replace(job, id=self.folder.rollout_id(f"{job.id}-late"))
            rollouts.append(Rollout(late, Termination.UNFINISHED, error="validation.timeout came first"))
            self.folder.add_rollout(rollouts[-1])
        scored = {rollout.job.task.id for rollout in rollouts if rollout.reward is not None}
        if not scored and not step:
            raise RunError(f"none of {len(jobs)} validation rollouts could be scored; {commonest_failure(rollouts)}")
        coverage = {"val_tasks": len(self.validation_tasks), "val_scored_tasks": len(scored)}
        return summarize(rollouts, "val_") | coverage | {"val_seconds": time.monotonic() - began}

    async def _persist(self, job: Job) -> Rollout:
        for attempt in range(1, self.config.rollout.attempts + 1):
            name = job.id if attempt == 1 else f"{job.id}-try{attempt}"
            rollout = await self.roll_out(replace(job, id=self.folder.rollout_id(name)))
            self.health.beat()
            if rollout.reward is not None:
                break
        self.display.rollout_done(job.validation)
        return rollout

    def _seed(self, name: str) -> int:
        return zlib.crc32(f"{self.config.seed}/{name}".encode())
