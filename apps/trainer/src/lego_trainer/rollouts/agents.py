"""The run's harnesses, with the sandboxes that they work in."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from lego_data import Task
from lego_sandbox import HARNESSES, Harness, SandboxError, command_harness

from ..config import RunConfig
from ..errors import SetupError
from .sandboxes import Sandboxes
from .trial import Trials


class Agents:
    def __init__(self, harnesses: Mapping[str, Harness], sandboxes: Sandboxes) -> None:
        self.harnesses, self.sandboxes, self.trials = harnesses, sandboxes, Trials(sandboxes)
        self._fit: set[object] = set()
        self._probing: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def probe(self, task: Task, harness: str) -> None:
        """Raises `SandboxError` if the task's image lacks what the harness needs. A fit image is probed once."""
        image = self.sandboxes.spec(task).image
        async with self._probing[key := (image, task.agent_user, harness)]:
            if key in self._fit:
                return
            async with self.sandboxes.for_agent(task) as sandbox:
                try:
                    await self.harnesses[harness].probe(sandbox)
                except SandboxError as error:
                    raise SandboxError(f"{image or 'the local sandbox'}: {error}") from None
            self._fit.add(key)


@asynccontextmanager
async def open_agents(config: RunConfig, tasks: Sequence[Task]) -> AsyncIterator[Agents]:
    """Only the first task's image is probed here; the others are built and probed when their turn comes."""
    harnesses = {name: find_harness(config, name) for name in config.rollout.harness}
    async with Sandboxes(config.sandbox, list(harnesses.values()), is_exposed(config)) as sandboxes:
        await sandboxes.check(tasks)
        agents = Agents(harnesses, sandboxes)
        for name in harnesses if tasks else ():
            await agents.probe(tasks[0], name)
        yield agents


def find_harness(config: RunConfig, name: str) -> Harness:
    if own := config.harnesses.get(name):
        try:
            return command_harness(
                name, own.command, own.env, runtime=own.runtime, needs=own.needs, memory_mb=own.memory_mb
            )
        except ValueError as error:
            raise SetupError(f"harnesses.{name}: {error}") from None
    if name not in HARNESSES:
        known = ", ".join([*HARNESSES, *config.harnesses])
        raise SetupError(f"unknown harness {name!r}; set rollout.harness to one of {known}, or add [harnesses.{name}]")
    return HARNESSES[name]


def is_exposed(config: RunConfig) -> bool:
    remote = [url for url in config.vllm.urls if urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1")]
    return bool(remote) or config.ray.address not in (None, "local")
