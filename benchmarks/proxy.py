# /// script
# requires-python = ">=3.11"
# dependencies = ["lego-proxy", "verifiers==0.4.0", "renderers==0.1.12"]
# ///
"""CPU, memory and disk for one long rollout: lego-proxy beside verifiers' training proxy. Linux only.

Both get the same requests and the same engine replies, in alternating order. A rollout counts only if its training row
is what the engine saw. `ratio` is the smallest gain in CPU: with or without routes, with or without building the rows.
"""

import asyncio
import json
import os
import statistics
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import orjson
from aiohttp import web
from proxy_workload import Anthropic, Chat, Corpus, Engine, Responses, Script, save_tokenizer

REPEATS = 9
HELD = 4  # rollouts left open to measure memory
MB = 1e6


class Side:
    """A proxy's process, and a harness that talks to it."""

    def __init__(self, kind: str, process, engine: Engine, http: aiohttp.ClientSession, store: Path):
        self.kind, self.process, self.engine, self.http = kind, process, engine, http
        self.store, self.opened = store, 0

    async def ask(self, command: str, name: str = "") -> dict:
        self.process.stdin.write(json.dumps([command, name]).encode() + b"\n")
        return json.loads(await self.process.stdout.readline())

    async def play(self, script: Script, routes: bool, harness=None, stream: bool = False) -> tuple[str, float]:
        """Run a rollout and leave it open. Returns its name and the proxy's CPU clock at the start."""
        harness, name = harness or Chat(), f"rollout-{self.opened}"
        self.opened += 1
        self.engine.replies, self.engine.routes = iter(script.replies), routes
        self.engine.for_peer = self.kind == "verifiers"
        endpoint = await self.ask("open", name)
        url = f"{endpoint['url']}/v1/{harness.path}"
        headers = {"Authorization": f"Bearer {endpoint['key']}", "Content-Type": "application/json"}
        body = harness.start(script) | {"model": "policy", "stream": stream}
        for result in script.results:
            async with self.http.post(url, data=orjson.dumps(body), headers=headers) as response:
                answer = await response.read()
                assert response.status == 200, answer
            body[harness.field] += harness.follow(answer, stream, result)
        return name, endpoint["cpu"]

    async def measure(self, script: Script, routes: bool, harness=None, stream: bool = False) -> dict:
        name, began = await self.play(script, routes, harness, stream)
        outcome = await self.ask("finish", name)
        (row,) = outcome["rows"]
        assert row["tokens"] == self.engine.last_path and row["trained"] == sum(map(len, script.replies))
        assert row["routes"] >= len(row["tokens"]) - 1 if routes else not row["routes"]
        serving, total = outcome["served"] - began, outcome["finished"] - began
        sizes = {}
        for file in list(self.store.glob(f"{name}.*")):
            sizes[file.suffix[1:]] = file.stat().st_size
            file.unlink()
        return {"serving": serving, "total": total, "tokens": len(row["tokens"]), "bytes": sizes}

    async def memory(self, scripts: list[Script]) -> float:
        await self.play(scripts[0], routes=True)
        before = (await self.ask("memory"))["bytes"]
        for script in scripts[1:]:
            await self.play(script, routes=True)
        return ((await self.ask("memory"))["bytes"] - before) / (len(scripts) - 1) / MB


@asynccontextmanager
async def start(kind: str, engine: Engine, engine_url: str, folder: Path, warm_up: Script):
    command = [Path(__file__).with_name("proxy_sides.py"), kind, engine_url, folder / "model", folder / "store"]
    environment = os.environ | {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_OFFLINE": "1"}
    process = await asyncio.create_subprocess_exec(
        sys.executable, *command, stdin=-1, stdout=-1, env=environment, limit=2**26
    )
    try:
        async with aiohttp.ClientSession() as http:
            side = Side(kind, process, engine, http, folder / "store")
            await side.measure(warm_up, routes=True)
            await side.ask("freeze")
            yield side
    finally:
        process.stdin.close()
        await process.wait()


def median(runs: list[dict], key: str) -> float:
    return round(statistics.median(run[key] for run in runs), 3)


async def compare(lego: Side, peer: Side, corpus: Corpus, routes: bool) -> dict:
    ours, theirs = [], []
    for index in range(REPEATS):
        script = corpus.script(1 + index + REPEATS * routes, 100)
        for side, runs in [(lego, ours), (peer, theirs)][:: 1 if index % 2 else -1]:
            runs.append(await side.measure(script, routes))
    result = {"tokens": median(ours, "tokens")}
    for key in ("serving", "total"):
        result[key] = {"lego": median(ours, key), "verifiers": median(theirs, key)}
        result[key]["gain"] = round(result[key]["verifiers"] / result[key]["lego"], 2)
    return result


async def variants(lego: Side, corpus: Corpus) -> dict:
    """lego-proxy alone: each dialect, streaming, and twice the length."""
    cases = {
        f"{type(harness).__name__.lower()}{'_stream' * stream}": (100, False, harness, stream)
        for harness in (Chat(), Anthropic(), Responses())
        for stream in (False, True)
    }
    cases |= {"chat_routes": (100, True), "chat_200k": (203, False), "chat_200k_routes": (203, True)}
    results = {}
    for name, (turns, *options) in cases.items():
        runs = [await lego.measure(corpus.script(20 + index, turns), *options) for index in range(3)]
        results[name] = {"cpu": median(runs, "total"), "tokens": runs[0]["tokens"], "bytes": runs[0]["bytes"]}
        print(name, results[name], flush=True)
    return results


async def main(folder: Path) -> dict:
    corpus, engine = Corpus(save_tokenizer(folder / "model")), Engine()
    runner = web.ServerRunner(web.Server(engine.handle, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url, warm_up, result = f"http://127.0.0.1:{runner.addresses[0][1]}", corpus.script(0, 30), {}
    async with (
        start("lego", engine, url, folder, warm_up) as lego,
        start("verifiers", engine, url, folder, warm_up) as peer,
    ):
        for name, routes in (("plain", False), ("routes", True)):
            result[name] = await compare(lego, peer, corpus, routes)
            print(name, result[name], flush=True)
        result["variants"] = await variants(lego, corpus)
        held = [corpus.script(30 + index, 100) for index in range(HELD + 1)]
        result["mb_per_open_rollout"] = {side.kind: round(await side.memory(held), 2) for side in (lego, peer)}
    await runner.cleanup()
    gains = [result[name][key]["gain"] for name in ("plain", "routes") for key in ("serving", "total")]
    return {"ratio": min(gains), **result}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(asyncio.run(main(Path(temporary)))))
