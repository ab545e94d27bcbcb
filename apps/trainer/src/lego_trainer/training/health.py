"""When a run must stop: it has stalled, or its infrastructure fails more often than it works."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from ..config import RunConfig
from ..errors import RunError
from ..rollouts.rollout import Rollout

_WINDOW = 64
"""The fewest rollouts that a verdict rests on, once there are as many. One broken task must not end a small run."""


class Health:
    def __init__(self, config: RunConfig, describe: Callable[[], str]) -> None:
        """`describe` says how the workers are doing."""
        self._config, self._describe = config.loop, describe
        self._recent: deque[Rollout | None] = deque(
            maxlen=max(_WINDOW, config.loop.groups_per_step * config.loop.group_size)
        )
        self._deadline: asyncio.Timeout | None = None

    @asynccontextmanager
    async def watch(self, doing: str, rollouts_count: bool = True) -> AsyncIterator[None]:
        """Raises `RunError` after `loop.stall_timeout` without progress."""
        try:
            async with asyncio.timeout(self._config.stall_timeout) as deadline:
                self._deadline = deadline if rollouts_count else None
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
            raise RunError(
                f"stalled: no progress for loop.stall_timeout, {self._config.stall_timeout:g} s, while {doing}; "
                f"{self._describe()}"
            ) from None
        finally:
            self._deadline = None

    def beat(self) -> None:
        """A rollout has ended."""
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + self._config.stall_timeout)

    def judge(self, rollouts: Sequence[Rollout]) -> None:
        """Raises `RunError` if, with these, too many of the latest rollouts have no reward."""
        self._recent.extend(rollout if rollout.reward is None else None for rollout in rollouts)
        failed = [rollout for rollout in self._recent if rollout]
        if len(failed) > self._config.max_failure_share * len(self._recent):
            raise RunError(
                f"{len(failed)} of the last {len(self._recent)} rollouts could not be scored, over "
                f"loop.max_failure_share; {commonest_failure(failed)}"
            )


def commonest_failure(failed: Sequence[Rollout]) -> str:
    termination, count = Counter(rollout.termination for rollout in failed).most_common(1)[0]
    example = next(rollout for rollout in failed if rollout.termination == termination)
    return f"{count} ended with {termination}, such as {example.job.id} on {example.job.task.id}: {example.error}"
