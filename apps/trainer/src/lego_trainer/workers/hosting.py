"""How the trainer holds its workers. One `Place` keeps them in this process, and another puts them on Ray."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ..errors import RunError, SetupError

if TYPE_CHECKING:
    from ..rollouts.rollout import Job, Rollout

T = TypeVar("T")
Factory = Callable[..., AbstractAsyncContextManager[Any]]
_LONGEST_BACKOFF = 60
_log = logging.getLogger(__name__)


class WorkerLostError(RunError):
    """A worker's process or node has died, or its server does not answer."""


class Worker(Protocol):
    """An object with async methods, wherever it lives."""

    async def call(self, method: str, *args: object) -> Any: ...

    async def close(self) -> None: ...


class RolloutHost(Worker, Protocol):
    async def roll_out(self, job: "Job") -> "Rollout":
        """The rollout is in the run folder when this returns."""


class Ranks(Protocol):
    """The learner. A function runs on every rank with that rank's `Learner` first, and rank 0's result comes back."""

    async def run(self, function: Callable[..., T], *args: object) -> T: ...

    async def share(self, function: Callable[..., object], *args: object) -> object:
        """The same, but the result stays where it is, and can only be passed on to a worker."""


class LocalWorker:
    def __init__(self, hosted: Any, stack: AsyncExitStack) -> None:
        self.hosted, self._stack = hosted, stack

    @classmethod
    async def start(cls, factory: Factory, *args: object) -> "LocalWorker":
        stack = AsyncExitStack()
        return cls(await stack.enter_async_context(factory(*args)), stack)

    async def call(self, method: str, *args: object) -> Any:
        return await call_hosted(self.hosted, method, args)

    async def close(self) -> None:
        await self._stack.aclose()


async def call_hosted(hosted: object, method: str, args: Sequence[object]) -> Any:
    """Every worker answers "ping"."""
    return None if method == "ping" else await getattr(hosted, method)(*args)


async def restart(name: str, start: Callable[[], Awaitable[T]]) -> T:
    """Try until it starts. The run goes on with the other workers meanwhile, and stalls if there are none."""
    delay = 1
    while True:
        try:
            return await start()
        except (WorkerLostError, SetupError, OSError) as error:
            _log.warning("%s did not start, and is tried again in %d s: %s", name, delay, error)
        await asyncio.sleep(delay)
        delay = min(2 * delay, _LONGEST_BACKOFF)


async def all_or_none(work: Sequence[Awaitable[T]]) -> list[T]:
    """Like `gather`, but the first failure ends the rest before it is raised."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def cancel(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
