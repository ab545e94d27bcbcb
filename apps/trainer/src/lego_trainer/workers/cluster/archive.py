"""Brings rollouts from any node into the run folder. Their arrays go through the object store, never the driver.

A rollout's worker hands over its journal. The archive, beside the run folder, stores it and reads the traces back, so
the learner trains on what is stored, and a finished rollout outlives the node that ran it.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import ray

from lego_proxy import Trace, read_journal

from ...rollouts.rollout import Job, Rollout
from ...serving.routing import Routing
from ...storage.store import RunFolder
from ..hosting import Factory
from .actors import RayWorker

Parcel = tuple[Rollout, dict[str, bytes]]
"""A rollout without its traces, and its journal's files."""


class Courier:
    """A rollout worker whose journals are in a scratch folder on its own node."""

    def __init__(self, worker: Any, journals: Path) -> None:
        self._worker, self._journals = worker, journals

    async def run(self, job: Job) -> Parcel:
        paths = [self._journals / f"{job.id}.{kind}" for kind in ("journal", "routes")]
        try:
            rollout = replace(await self._worker.run(job), traces=())
            return rollout, await asyncio.to_thread(lambda: {p.name: p.read_bytes() for p in paths if p.exists()})
        finally:
            for path in paths:
                path.unlink(missing_ok=True)

    async def route(self, routing: Routing) -> None:
        await self._worker.route(routing)


@asynccontextmanager
async def run_courier(open_station: Factory, *args: object) -> AsyncIterator[Courier]:
    with tempfile.TemporaryDirectory(prefix="lego-journals-") as journals:
        async with open_station(*args, Path(journals)) as worker:
            yield Courier(worker, Path(journals))


class Archive:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    async def store(self, parcel: Parcel) -> Rollout:
        rollout, files = parcel
        traces = await asyncio.to_thread(self._write_journal, rollout, files)
        self._folder.add_rollout(rollout)
        return replace(rollout.outline(), traces=SharedTraces(ray.put(traces)) if traces else ())

    def _write_journal(self, rollout: Rollout, files: dict[str, bytes]) -> list[Trace]:
        for name, content in files.items():
            (self._folder.journals / name).write_bytes(content)
        trained = rollout.reward is not None and not rollout.job.validation
        return read_journal(self._folder.journals, rollout.job.id).traces if trained else []


@asynccontextmanager
async def run_archive(folder: RunFolder) -> AsyncIterator[Archive]:
    yield Archive(folder)


class SharedTraces(Sequence[Trace]):
    """Fetched by whoever first reads them, which is a learner's rank."""

    def __init__(self, reference: Any) -> None:
        self._reference = reference

    @cached_property
    def _traces(self) -> list[Trace]:
        return list(self._reference.future().result())  # `ray.get` warns in an async actor, even on another thread.

    def __len__(self) -> int:
        return len(self._traces)

    def __getitem__(self, index: Any) -> Any:
        return self._traces[index]


@dataclass(frozen=True)
class RayRolloutHost:
    worker: RayWorker
    archive: RayWorker

    async def roll_out(self, job: Job) -> Rollout:
        parcel = self.worker.actor.call.remote("run", job)
        try:
            stored: Rollout = await self.archive.call("store", parcel)
        except asyncio.CancelledError:
            ray.cancel(parcel, recursive=False)
            raise
        return stored

    async def call(self, method: str, *args: object) -> Any:
        return await self.worker.call(method, *args)

    async def close(self) -> None:
        await self.worker.close()
