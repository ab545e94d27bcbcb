"""`lego-proxy serve` as a process: the admin API, many rollouts at once, and being killed."""

import asyncio
import itertools
import os
import re
import resource
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import numpy as np
import pytest
from proxy_harness import DIALECTS, Thread, Turn, ask
from proxy_kit import assert_exact, qwen_reply, until

from lego_proxy import Endpoint, ScriptedEngine, ScriptedServer, Trace, read_journal
from lego_proxy.npy import decode_array

pytestmark = pytest.mark.anyio
ADMIN = {"Authorization": "Bearer secret"}
COMMAND = [sys.executable, "-c", "from lego_proxy.cli import main; main()", "serve"]


async def launch(*arguments, token="secret"):
    environment = os.environ | {"LEGO_PROXY_ADMIN_TOKEN": token}
    return await asyncio.create_subprocess_exec(*COMMAND, *map(str, arguments), env=environment, stdout=-1, stderr=-1)


@asynccontextmanager
async def serving(engines, model, store, port=0):
    options = ["--model", model, "--renderer", "qwen3.5", "--store", store, "--port", port, "--admin-port", 0]
    process = await launch("--engine", *engines, *options, "--max-turns", 99)
    try:
        line = (await process.stdout.readline()).decode()
        assert line, await process.stderr.read()
        rollouts, admin = re.findall(r"http://127\.0\.0\.1:\d+", line)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:

            async def call(path, body=None, status=200, headers=ADMIN):
                async with http.post(admin + path, json=body, headers=headers) as response:
                    assert response.status == status, await response.text()
                    return await response.json()

            yield SimpleNamespace(process=process, http=http, call=call, admin=admin, port=rollouts.split(":")[2])
    finally:
        if process.returncode is None:
            process.terminate()
        assert await process.wait() in (0, -9) and await process.stderr.read() == b""


def traces(answer: dict) -> list[Trace]:
    types = {"token_ids": np.int32, "mask": bool, "logprobs": np.float32, "versions": np.int32}
    return [
        Trace(
            **{name: np.array(row[name], kind) for name, kind in types.items()},
            routes=(decode_array if isinstance(row["routes"], str) else np.array)(row["routes"]),
        )
        for row in answer["traces"]
    ]


def log_of(engine: ScriptedEngine, rollout_id: str) -> list:
    return [entry for entry in engine.log if entry[0].rollout_id == rollout_id]


def follow(thread: Thread, reply: Turn) -> None:
    thread.turns += [reply, Turn("tool", f"Output for {thread.system}", call_id=reply.calls[0][0])]


async def test_512_rollouts_at_once_each_get_their_own_tokens(qwen, qwen_folder, tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    everyone, numbers = asyncio.Barrier(512), itertools.count()

    async def script(request):
        if next(numbers) < 512:
            await everyone.wait()  # no first turn is answered until all 512 are running
        return qwen_reply(f"For {request.rollout_id}", "ls")

    async def rollout(number: int) -> None:
        endpoint = Endpoint(**await server.call("/rollouts"))
        thread = Thread(endpoint.id, [Turn("user", "Go.")])
        for _ in range(3):
            reply = await ask(server.http, endpoint, list(DIALECTS)[number % 3], thread, stream=number % 2 == 0)
            assert reply.text == f"For {endpoint.id}"
            follow(thread, reply)
        answer = await server.call(f"/rollouts/{endpoint.id}/finish?routes=npy")
        assert (answer["turns"], answer["engine_error"], len(answer["traces"])) == (3, None, 1)
        assert_exact(traces(answer), engine, log_of(engine, endpoint.id))

    engine = ScriptedEngine(script, qwen, route_shape=(2, 2))
    async with (
        ScriptedServer(engine).listen() as first,
        ScriptedServer(engine).listen() as second,
        serving([first, second], qwen_folder, tmp_path) as server,
        asyncio.timeout(120),
    ):
        await asyncio.gather(*map(rollout, range(512)))
        async with server.http.get(server.admin + "/metrics", headers=ADMIN) as response:
            metrics = await response.text()
    sampled = sum(len(reply.token_ids) for _, reply in engine.log)
    assert f"lego_proxy_sampled_tokens_total {sampled}.0" in metrics and "lego_proxy_open_rollouts 0.0" in metrics
    assert set(re.findall(r'outcome="(\w+)"', metrics)) == {"ok"}


async def test_after_kill_9_every_delivered_turn_is_there_and_rollouts_go_on(qwen, qwen_folder, tmp_path):
    numbers = itertools.count()
    engine = ScriptedEngine(lambda request: qwen_reply(f"Reply {next(numbers)}.", "ls"), qwen, route_shape=(2, 2))

    async def run(server, endpoint, thread, dialect, turns):
        for _ in range(turns):
            follow(thread, await ask(server.http, endpoint, dialect, thread, stream=True))

    def delivered(endpoint, thread):
        texts = {turn.text for turn in thread.turns}
        log = log_of(engine, endpoint.id)
        return [entry for entry in log if re.search(r"Reply \d+\.", qwen.decode(entry[1].token_ids))[0] in texts]

    async with ScriptedServer(engine).listen() as url:
        async with serving([url], qwen_folder, tmp_path) as server:
            endpoints = [Endpoint(**await server.call("/rollouts")) for _ in range(12)]
            rollouts = [
                (e, Thread(e.id, [Turn("user", "Go.")]), d) for e, d in zip(endpoints, itertools.cycle(DIALECTS))
            ]
            running = asyncio.gather(*(run(server, *rollout, 90) for rollout in rollouts), return_exceptions=True)
            await until(lambda: len(engine.log) >= 100)
            server.process.kill()
            assert all(isinstance(outcome, aiohttp.ClientError) for outcome in await running)
            await server.process.wait()
        for endpoint, thread, _ in rollouts:
            replies = [call.reply.text for call in read_journal(tmp_path, endpoint.id).calls]
            assert {turn.text for turn in thread.turns[1::2]} <= set(replies)
        async with serving([url], qwen_folder, tmp_path, server.port) as server:
            await asyncio.gather(*(run(server, *rollout, 2) for rollout in rollouts))
            for endpoint, thread, _ in rollouts:
                answer = await server.call(f"/rollouts/{endpoint.id}/finish")
                assert len(answer["traces"]) == 1
                assert_exact(traces(answer), engine, delivered(endpoint, thread))


async def test_the_admin_api_and_the_command_refuse_what_is_wrong(qwen, qwen_folder, tmp_path):
    engine = ScriptedEngine(lambda request: qwen_reply("Hello."), qwen)
    async with ScriptedServer(engine).listen() as url, serving([url], qwen_folder, tmp_path) as server:
        endpoint = Endpoint(**await server.call("/rollouts", {"id": "mine", "temperature": 0.5}))
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": f"Bearer {endpoint.api_key}"}):
            await server.call("/rollouts", status=401, headers=headers)
            await server.call("/rollouts/mine/finish", status=401, headers=headers)
        for body in ({"id": "../x"}, {"id": 5}, {"max_turns": 0}, {"max_turns": "9"}, {"turns": 1}, [1]):
            await server.call("/rollouts", body, status=400)
        await server.call("/rollouts", {"id": "mine"}, status=409)
        await server.call("/rollouts/other/finish", status=404)
        await server.call("/rollouts/mine/finish?routes=pickle", status=400)
        await ask(server.http, endpoint, "chat", Thread("System", [Turn("user", "Go.")]))
        answer = await server.call("/rollouts/mine/finish")
        assert answer == await server.call("/rollouts/mine/finish") and answer["traces"][0]["routes"] is None
        assert engine.log[0][0].temperature == 0.5

        options = ["--engine", url, "--model", qwen_folder, "--port", 0, "--admin-port", 0, "--store"]
        for process, message in [
            (await launch(*options, tmp_path), "Another lego-proxy is using"),
            (await launch(*options, tmp_path / "a", token=""), "LEGO_PROXY_ADMIN_TOKEN is not set"),
            (await launch(*options, tmp_path / "b"), "has no chat template"),
        ]:
            _, error = await process.communicate()
            assert process.returncode == 1 and message in error.decode() and error.count(b"\n") == 1
