"""Places the workers on Ray: a placement group for the learner and one per replica, and rollout workers by node."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

import ray
import torch
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from lego_data import Task

from ...config import RunConfig
from ...errors import RunError, SetupError
from ...serving.embedded import run_engine
from ...serving.vllm_process import ServerPlan
from ...storage.store import RunFolder
from ..hosting import Factory, Ranks, Worker, WorkerLostError, all_or_none
from .actors import RayWorker
from .archive import RayRolloutHost, run_archive, run_courier
from .on_node import open_station_here, run_vllm_here
from .ranks import RayRanks, run_rank

_WATCH_SECONDS = 2


class RayPlace:
    shares_gpu = False
    open_station: Factory = staticmethod(open_station_here)

    def __init__(self, config: RunConfig, tasks: Sequence[Task], stack: AsyncExitStack) -> None:
        self._config, self._tasks, self._stack = config, tasks, stack
        self.has_gpus = config.model.device != "cpu" and "GPU" in ray.cluster_resources()
        self.engines, self.rollout_workers = config.ray.engines, config.ray.rollout_workers or len(self._nodes())
        self._vital: list[RayWorker] = []
        self._archive: RayWorker | None = None
        self._archiving = asyncio.Lock()

    async def prepare(self, learning: bool) -> None:
        config = self._config
        if not self._nodes():
            raise SetupError(f"no Ray node has the resource {config.ray.rollout_resource}; add it with --resources")
        self._engine_bundle = self._bundle(config.vllm.tensor_parallel if config.vllm.replicas else 1)
        engines = 0 if config.vllm.urls else config.vllm.replicas or self.engines
        # The engines' bundles are the large ones, so they choose their nodes first.
        self._engine_groups = [await self._reserve([self._engine_bundle], "an engine") for _ in range(engines)]
        if learning:
            self._learner_group = await self._reserve([self._bundle(1)] * config.learner.ranks, "the learner")

    async def start_learner(self) -> Ranks:
        async def start(rank: int) -> RayWorker:
            options, threads = _inside(self._learner_group, rank), torch.get_num_threads()
            worker = await RayWorker.start(f"learner rank {rank}", options, run_rank, self._config, rank, threads)
            self._stack.callback(ray.kill, worker.actor)
            return worker

        workers = await all_or_none([start(rank) for rank in range(self._config.learner.ranks)])
        address = await workers[0].call("meeting_point")
        await all_or_none([worker.call("start", *address) for worker in workers])
        await self._require_shared(workers, "the learner writes checkpoints there")
        self._vital += workers
        return RayRanks(workers)

    async def start_rollouts(self, folder: RunFolder, number: int) -> RayRolloutHost:
        async with self._archiving:
            if not self._archive:
                here = _on(ray.get_runtime_context().get_node_id())
                self._archive = await RayWorker.start("rollout archive", here, run_archive, folder)
                self._stack.push_async_callback(self._archive.close)
                self._vital.append(self._archive)
        if not (nodes := self._nodes()):
            raise WorkerLostError("no node that may run sandboxes is alive")
        slots = -(-self._config.rollout.concurrency // self.rollout_workers)
        arguments = self.open_station, self._config, self._tasks, slots
        worker = await RayWorker.start(
            f"rollout worker {number}", _on(nodes[number % len(nodes)]), run_courier, *arguments
        )
        return RayRolloutHost(worker, self._archive)

    async def start_engine(self, number: int) -> Worker:
        return await self._in_engine_group(number, run_engine, self._config, torch.get_num_threads())

    async def start_vllm(self, plan: ServerPlan, number: int) -> Worker:
        return await self._in_engine_group(number, run_vllm_here, self._config, plan, number)

    async def watch(self) -> None:
        try:
            while True:
                await asyncio.sleep(_WATCH_SECONDS)
                await all_or_none([worker.call("ping") for worker in self._vital])
        except WorkerLostError as error:
            raise RunError(f"{error} The same command goes on from the last checkpoint.") from error

    async def _in_engine_group(self, number: int, factory: Factory, *args: object) -> Worker:
        """If the group's node has died, this waits until Ray has found another with room."""
        return await RayWorker.start(
            f"engine replica {number}", _inside(self._engine_groups[number], 0), factory, *args
        )

    async def _reserve(self, bundles: list[dict[str, float]], purpose: str) -> PlacementGroup:
        group: PlacementGroup = placement_group(bundles, "PACK")
        self._stack.callback(remove_placement_group, group)
        try:
            await asyncio.wait_for(group.ready(), self._config.ray.wait)
        except TimeoutError:
            free = {kind: ray.available_resources().get(kind, 0) for kind in bundles[0]}
            raise SetupError(
                f"{purpose} needs {len(bundles)} x {bundles[0]}, and after ray.wait Ray has {free} free; add nodes, "
                "or lower learner.ranks or the number of replicas"
            ) from None
        return group

    async def _require_shared(self, workers: Sequence[RayWorker], reason: str) -> None:
        folder = next(path for path in (self._config.out, *self._config.out.parents) if path.is_dir())
        (mark := folder / f".lego-{secrets.token_hex(4)}").touch()
        try:
            for worker in workers:
                if not await worker.call("sees", mark):
                    raise SetupError(f"{worker.name} cannot see {folder}, and {reason}; put `out` on a shared disk")
        finally:
            mark.unlink()

    def _bundle(self, gpus: int) -> dict[str, float]:
        return {"CPU": 1, "GPU": gpus} if self.has_gpus else {"CPU": 1}

    def _nodes(self) -> list[str]:
        wanted = self._config.ray.rollout_resource
        nodes = [node for node in ray.nodes() if node["Alive"] and (not wanted or wanted in node["Resources"])]
        return sorted(node["NodeID"] for node in nodes)


def _on(node: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def _inside(group: PlacementGroup, index: int) -> dict[str, Any]:
    bundle, strategy = group.bundle_specs[index], PlacementGroupSchedulingStrategy(group, index)
    return {"num_cpus": bundle["CPU"], "num_gpus": bundle.get("GPU", 0), "scheduling_strategy": strategy}
