"""The learner's ranks as Ray actors."""

import os
import socket
import traceback
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import ray
import torch
import torch.distributed as dist

from ...compute import ComputeThread
from ...config import RunConfig
from ...errors import RunError
from ...learner import Learner
from ...policy import compute_device
from ...process import keep_freed_memory
from ..hosting import all_or_none
from .actors import RayWorker

T = TypeVar("T")


class Rank:
    def __init__(self, config: RunConfig, rank: int, thread: ComputeThread) -> None:
        self._config, self._rank, self._thread = config, rank, thread

    async def meeting_point(self) -> tuple[str, int]:
        """torch's store would listen on every interface."""
        self._listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        return self._listener.getsockname()[:2]  # type: ignore[no-any-return]

    async def sees(self, path: Path) -> bool:
        return path.exists()

    async def start(self, host: str, port: int) -> None:
        self._learner = await self._thread.run(self._join, host, port)

    async def apply(self, function: Callable[..., object], *args: object) -> object:
        try:
            result = await self._thread.run(self._apply, function, args)
        except RuntimeError as error:  # torch's, as when another rank has died.
            traceback.print_exc()
            raise RunError(f"learner rank {self._rank} failed: {error}") from error
        return None if self._rank else result

    def _join(self, host: str, port: int) -> Learner:
        ranks, device = self._config.learner.ranks, compute_device(self._config.model)
        if ranks > 1:
            if host == "127.0.0.1":
                os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
            listener = None if self._rank else self._listener.detach()
            store = dist.TCPStore(host, port, ranks, self._rank == 0, master_listen_fd=listener)  # type: ignore[attr-defined]
            on_gpu = device.type == "cuda"
            options = {"store": store, "rank": self._rank, "world_size": ranks, "device_id": device if on_gpu else None}
            dist.init_process_group("nccl" if on_gpu else "gloo", **options)  # type: ignore[arg-type]
        return Learner(self._config)

    def _apply(self, function: Callable[..., object], args: tuple[object, ...]) -> object:
        result = function(self._learner, *args)
        if isinstance(result, Iterator):  # Of named tensors. Every rank must join each gather.
            return [(name, tensor.cpu()) for name, tensor in result if not self._rank]
        return result


@asynccontextmanager
async def run_rank(config: RunConfig, rank: int, threads: int) -> AsyncIterator[Rank]:
    keep_freed_memory()
    thread = ComputeThread()
    # Ray allows one thread per CPU that an actor reserves. Only a learner without a GPU needs more.
    await thread.run(torch.set_num_threads, max(threads // config.learner.ranks, 1))
    yield Rank(config, rank, thread)
    thread.shutdown(wait=False)  # It may be waiting for a rank that has died.


class RayRanks:
    def __init__(self, workers: Sequence[RayWorker]) -> None:
        self._workers = workers

    async def run(self, function: Callable[..., T], *args: object) -> T:
        result: T = (await all_or_none([worker.call("apply", function, *args) for worker in self._workers]))[0]
        return result

    async def share(self, function: Callable[..., object], *args: object) -> Any:
        first, *others = self._workers
        result = first.actor.call.remote("apply", function, *args)
        await all_or_none([worker.call("apply", function, *args) for worker in others])
        return result
