"""Workers as they start on their node. This module stays clear of torch, which none of them needs."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import ray

from lego_data import Task

from ...config import RunConfig
from ...errors import SetupError
from ...process import allow_open_files
from ...rollouts.agents import open_agents
from ...rollouts.station import Station, open_station
from ...serving.vllm_process import ServerPlan, VllmProcess, run_vllm
from .scratch import owning


@asynccontextmanager
async def open_station_here(
    config: RunConfig, tasks: Sequence[Task], slots: int, journals: Path
) -> AsyncIterator[Station]:
    allow_open_files(slots)
    if tasks and not tasks[0].path.is_dir():
        raise SetupError(f"{ray.util.get_node_ip_address()} has no {tasks[0].path}; share or copy the tasks to it")
    with owning(journals):
        async with open_agents(config, tasks) as agents, open_station(config, agents, journals) as station:
            yield station


@asynccontextmanager
async def run_vllm_here(config: RunConfig, plan: ServerPlan, number: int) -> AsyncIterator[VllmProcess]:
    async with run_vllm(config, replace(plan, host=ray.util.get_node_ip_address()), number) as server:
        yield server
