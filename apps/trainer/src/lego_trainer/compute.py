"""A thread for tensor work, so that the event loop keeps serving rollouts."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")


class ComputeThread(ThreadPoolExecutor):
    """Use as few as possible, and keep tensors off all other threads.

    Each thread that computes gets an OpenMP team. With more team members than cores, OpenMP puts them to sleep between
    any two operations, and decoding on a CPU takes half as long again.
    """

    def __init__(self) -> None:
        super().__init__(1, "compute")

    async def run(self, function: Callable[[*Args], T], *args: *Args) -> T:
        return await asyncio.get_running_loop().run_in_executor(self, function, *args)
