"""Opens a run's workers where the config says. What can fail quickly comes before torch is imported."""

import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from lego_data import Task

from ..config import RunConfig
from ..process import allow_open_files, collect_as_usual, keep_freed_memory, tune_cpu_libraries
from ..rollouts.agents import find_harness, open_agents

if TYPE_CHECKING:
    from .placement import Place, Workers


@asynccontextmanager
async def open_workers(
    config: RunConfig, tasks: Sequence[Task], learning: bool = True, checkpoint: Path | None = None
) -> AsyncIterator["Workers"]:
    """`tasks` are those to check the sandboxes with. The workers' `config` has no more context than the model.

    Without `learning` the model is served as it is. `checkpoint` is another run's, for a folder that has none.
    """
    tune_cpu_libraries()
    print(f"Loading {config.model.name}, and starting the sandboxes and the engine", file=sys.stderr)
    async with AsyncExitStack() as stack:
        place: Place
        if config.ray.address:
            from .cluster.connection import connect

            for name in config.rollout.harness:
                find_harness(config, name)
            stack.enter_context(connect(config))
            from .cluster.place import RayPlace

            place = RayPlace(config := within_context(config), tasks, stack)
        else:
            allow_open_files(config.rollout.concurrency)
            keep_freed_memory()
            agents = await stack.enter_async_context(open_agents(config, tasks))
            from .local import LocalPlace

            place = LocalPlace(config := within_context(config), agents, stack)
        from .placement import place_workers

        collect_as_usual()
        yield await stack.enter_async_context(place_workers(config, place, learning, checkpoint))


def within_context(config: RunConfig) -> RunConfig:
    from ..policy import context_limit

    limit = min(config.rollout.max_context_tokens, context_limit(config.model.name) or 1 << 30)
    return config.model_copy(update={"rollout": config.rollout.model_copy(update={"max_context_tokens": limit})})
