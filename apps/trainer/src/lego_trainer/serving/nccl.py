"""Runs on the learner's ranks: rank 0 broadcasts the weights straight to every vLLM worker.

It follows vLLM 0.36's `NCCLWeightTransferEngine`: a rendezvous by unique id, one all-reduce of one element to warm up,
then one broadcast per tensor, in the order that an `/update_weights` request in flight lists them.
"""

import asyncio
import base64
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import accumulate
from threading import Thread
from typing import Any, Protocol
from urllib.parse import urlsplit

from torch import Tensor

from ..learner import Learner
from ..workers.hosting import all_or_none
from ..workers.rank_work import is_first_rank
from .control import Control
from .nccl_channel import NcclChannel

_BUCKET_BYTES = 1 << 30


class Channel(Protocol):
    unique_id: bytes

    def join(self, world_size: int) -> None: ...

    def broadcast(self, tensors: Sequence[Tensor]) -> None: ...

    def close(self) -> None: ...


def broadcast_weights(learner: Learner, servers: Sequence[Control]) -> None:
    """The servers must be paused. Each sync has a group of its own, so replicas can come and go between two."""
    if not is_first_rank():
        for _ in learner.weights():  # Every rank joins each gather.
            pass
    else:
        if all(urlsplit(server.url).hostname == "127.0.0.1" for server in servers):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        send(learner.weights(), servers, NcclChannel())


def send(weights: Iterable[tuple[str, Tensor]], servers: Sequence[Control], channel: Channel) -> None:
    sizes = _together([server.get("/get_world_size") for server in servers])
    *offsets, world_size = accumulate((size["world_size"] for size in sizes), initial=1)
    group = {"nccl_unique_id_b64": base64.b64encode(channel.unique_id).decode(), "world_size": world_size}

    def post(path: str, **body: object) -> list[Awaitable[Any]]:
        return [server.post(path, **body) for server in servers]

    try:
        joins = [
            server.post("/init_weight_transfer_engine", init_info={**group, "rank_offset": offset, "packed": False})
            for server, offset in zip(servers, offsets, strict=True)
        ]
        _together(joins, partial(channel.join, world_size))
        _together(post("/start_weight_update"))
        for bucket in _buckets(weights):
            info = {
                "names": list(bucket),
                "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
                "shapes": [list(tensor.shape) for tensor in bucket.values()],
            }
            _together(post("/update_weights", update_info=info), partial(channel.broadcast, list(bucket.values())))
        _together(post("/finish_weight_update", weight_version=None))
    except BaseException:
        _in_background(channel.close)  # Or a broadcast that lacks a receiver would hold the GPU for good.
        raise
    _together(post("/shutdown_weight_transfer_engine"), channel.close)


def _together(requests: Sequence[Awaitable[Any]], collective: Callable[[], None] = lambda: None) -> list[Any]:
    """A server answers only when the collective is over, but one that refuses never joins it: the first error wins."""

    async def run() -> list[Any]:
        return await all_or_none([*requests, asyncio.wrap_future(_in_background(collective))])

    return asyncio.run(run())[:-1]


def _in_background(work: Callable[[], None]) -> Future[None]:
    """On a daemon thread, as an executor's would keep the process alive while NCCL waits."""
    result: Future[None] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except Exception as error:  # noqa: BLE001 - it is raised to whoever waits.
            result.set_exception(error)
        else:
            result.set_result(None)

    Thread(target=run, daemon=True).start()
    return result


def _buckets(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    bucket, size = {}, 0
    for name, tensor in weights:
        bucket[name] = tensor
        if (size := size + tensor.nbytes) >= _BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
    if bucket:
        yield bucket
