"""Wires the workers together and places them: here, all in this process."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from transformers import AutoTokenizer

from lego_proxy import ChatFormat, Proxy
from lego_sandbox import Backend

from .buffer import Progress
from .config import RunConfig
from .engine import EmbeddedEngine
from .learner import Learner
from .policy import Policy
from .rollout import Job, Rollout, RolloutWorker
from .store import RunFolder, staged
from .trial import Trials


@dataclass(frozen=True)
class LocalWorkers:
    rollouts: RolloutWorker
    engine: EmbeddedEngine
    learner: Learner
    folder: RunFolder

    async def roll_out(self, job: Job) -> Rollout:
        return await self.rollouts.run(job)

    async def update(self, groups: Sequence[Sequence[Rollout]], version: int) -> dict[str, float | None]:
        metrics = await asyncio.to_thread(self.learner.update, groups, version)
        await self.engine.load(self.learner.policy.parameters(), version + 1)
        return metrics

    async def checkpoint(self, progress: Progress) -> None:
        def save() -> None:
            with self.folder.new_checkpoint(progress) as path:
                self.learner.save(path)

        await asyncio.to_thread(save)

    async def export(self, tokenizer: str) -> None:
        with staged(self.folder.model) as folder:
            self.learner.export(folder)
            AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


@asynccontextmanager
async def local_workers(
    config: RunConfig, policy: Policy, chat_format: ChatFormat, backend: Backend, folder: RunFolder
) -> AsyncIterator[LocalWorkers]:
    learner = Learner(policy, config)
    progress, saved = folder.latest_checkpoint()
    if saved:
        learner.restore(saved)
    served = learner.policy.copy(learner.policy.head.dtype)
    async with EmbeddedEngine(served, config.engine, progress.step) as engine:
        proxy = Proxy(engine, chat_format, store=folder.journals, history=config.rollout.history)
        async with proxy.listen() as address:
            yield LocalWorkers(RolloutWorker(config.rollout, proxy, address, Trials(backend)), engine, learner, folder)
