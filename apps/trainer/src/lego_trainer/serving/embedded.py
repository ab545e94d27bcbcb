"""Replicas of the embedded engine."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from lego_proxy import EngineUnavailableError, GenerateRequest, Generation

from ..compute import ComputeThread
from ..config import RunConfig
from ..engine import EmbeddedEngine
from ..learner import Learner
from ..policy import Policy
from ..process import keep_freed_memory
from ..workers.hosting import Ranks, Worker, WorkerLostError


@asynccontextmanager
async def run_engine(config: RunConfig, threads: int) -> AsyncIterator[EmbeddedEngine]:
    """In a process of its own."""
    keep_freed_memory()
    with ComputeThread() as thread:
        await thread.run(torch.set_num_threads, threads)
        async with EmbeddedEngine(await thread.run(Policy.load, config.model), config.engine, thread) as engine:
            yield engine


@dataclass(frozen=True)
class EngineClient:
    """It can be sent to a rollout worker wherever its `worker` can."""

    worker: Worker

    async def generate(self, request: GenerateRequest) -> Generation:
        try:
            generation: Generation = await self.worker.call("generate", request)
        except WorkerLostError as error:
            raise EngineUnavailableError(str(error)) from error
        return generation


class EmbeddedReplica:
    def __init__(self, worker: Worker) -> None:
        self.worker, self.address = worker, EngineClient(worker)

    async def check(self) -> None:
        await self.worker.call("ping")

    async def close(self) -> None:
        await self.worker.close()


class EmbeddedSync:
    """The engine itself refuses weights that are not whole."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    async def send(self, replicas: Sequence[Any], version: int) -> dict[str, float]:
        weights = await self._ranks.share(Learner.trained_weights)

        async def load(replica: EmbeddedReplica) -> None:
            with suppress(WorkerLostError):
                await replica.worker.call("load", weights, version)

        await asyncio.gather(*map(load, replicas))
        return {}

    def adapter(self, version: int) -> None:
        return None
