"""One proxy of the benchmark, in a process of its own so that its CPU clock and memory are its alone.

It takes commands on standard input and answers each with a line of JSON.
"""

import asyncio
import ctypes
import gc
import json
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop


class Lego:
    """The parts that `lego-proxy serve` puts together, journal included."""

    async def start(self, stack: AsyncExitStack, engine_url: str, model: str, store: str) -> None:
        from lego_proxy import EnginePool, Proxy, VllmEngine, load_format

        engine = await stack.enter_async_context(VllmEngine(engine_url))
        self.proxy = Proxy(EnginePool([engine]), load_format(model, "qwen3.5"), Path(store))
        await stack.enter_async_context(self.proxy.listen())

    def open(self, name: str) -> dict:
        from lego_proxy import RolloutSettings

        endpoint = self.proxy.open(name, RolloutSettings(max_turns=1000, max_context_tokens=262144))
        return {"url": endpoint.base_url, "key": endpoint.api_key}

    async def finish(self, name: str) -> list[tuple]:
        return [(t.token_ids, t.mask, t.logprobs, t.routes) for t in (await self.proxy.finish(name)).traces]


class Verifiers:
    """verifiers' interception server with its training client, as prime-rl runs it. It keeps nothing on disk."""

    async def start(self, stack: AsyncExitStack, engine_url: str, model: str, store: str) -> None:
        from renderers.configs import Qwen35RendererConfig
        from verifiers.v1.configs.client import TrainClientConfig
        from verifiers.v1.interception.server import InterceptionServer

        self.client = TrainClientConfig(
            base_url=f"{engine_url}/v1",
            api_key_var="BENCHMARK_ENGINE_KEY",
            renderer=Qwen35RendererConfig(thinking_retention="all"),
            renderer_model_name=model,
        )
        self.server, self.open_sessions = await stack.enter_async_context(InterceptionServer()), {}

    def open(self, name: str) -> dict:
        from verifiers.v1.clients.client import ModelContext
        from verifiers.v1.configs.agent import AgentConfig
        from verifiers.v1.session import RolloutSession
        from verifiers.v1.task import TaskData
        from verifiers.v1.trace import AgentInfo, Trace, TraceTask

        trace = Trace(task=TraceTask(type="Task", data=TaskData()), agent=AgentInfo(config=AgentConfig()))
        secrets = self.server.register(RolloutSession(ctx=ModelContext("policy", self.client), trace=trace))
        self.open_sessions[name] = (trace, secrets)
        return {"url": self.server.base_url, "key": secrets[0]}

    async def finish(self, name: str) -> list[tuple]:
        trace, secrets = self.open_sessions.pop(name)
        self.server.unregister(*secrets)
        return [(b.token_ids, b.sampled_mask, b.logprobs, b.routed_experts) for b in trace.branches]


def resident_bytes() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) * 1024


async def obey(side: Lego | Verifiers, command: str, name: str) -> dict:
    if command == "open":
        return {"cpu": time.process_time()} | side.open(name)
    if command == "memory":
        return {"bytes": resident_bytes()}
    if command == "freeze":  # start-up objects would otherwise be walked by every full collection
        gc.collect()
        gc.freeze()
        return {}
    served = time.process_time()
    rows = await side.finish(name)
    finished = time.process_time()
    summaries = [
        {"tokens": list(map(int, ids)), "trained": int(sum(mask)), "routes": 0 if routes is None else len(routes)}
        for ids, mask, _, routes in rows
    ]
    return {"served": served, "finished": finished, "rows": summaries}


async def main(kind: str, *arguments: str) -> None:
    side = {"lego": Lego, "verifiers": Verifiers}[kind]()
    async with AsyncExitStack() as stack:
        await side.start(stack, *arguments)
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(await obey(side, *json.loads(line))), flush=True)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))  # the loop that `lego-proxy serve` uses; the peer gets it too
