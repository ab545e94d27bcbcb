"""The vLLM client against servers that misbehave, and the pool."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest
from aiohttp import web
from proxy_kit import until

from lego_proxy import (
    EngineError,
    EnginePool,
    EngineUnavailableError,
    GenerateRequest,
    ScriptedEngine,
    ScriptedServer,
    VllmEngine,
)
from lego_proxy.listener import serve, url_of
from lego_proxy.npy import encode_array

pytestmark = pytest.mark.anyio
REQUEST = GenerateRequest("r", np.array([5, 6, 7], np.int32), 4, 1.0, (2,), seed=10)


def choice(tokens, finish="length", version="default", **fields) -> dict:
    return {
        "token_ids": tokens,
        "finish_reason": finish,
        "logprobs": {"content": [{"logprob": -token / 8} for token in tokens]},
        "weight_versions": [{"version": version, "start": 0, "end": len(tokens)}],
    } | fields


@asynccontextmanager
async def canned(*answers, **options):
    """A client of a server that gives these choices or (status, text) pairs in turn, and the bodies that it gets."""
    queue, bodies = iter(answers), []

    async def handle(request):
        if request.method == "GET":
            return web.Response(status=404)
        bodies.append(await request.json() | {"key": request.headers.get("Authorization")})
        answer = next(queue)
        if isinstance(answer, dict):
            return web.json_response({"choices": [answer]})
        return web.Response(status=answer[0], text=answer[1])

    async with serve(handle, "127.0.0.1", 0) as address, VllmEngine(url_of(address), **options) as engine:
        yield engine, bodies


async def test_every_sampling_parameter_is_sent():
    async with canned(choice([9]), model="adapter", api_key="k") as (engine, bodies):
        await engine.generate(replace(REQUEST, routes_from=2))
    expected = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "max_tokens": 4, "logprobs": 0, "seed": 10}
    assert bodies[0]["sampling_params"].items() >= (expected | {"routed_experts_prompt_start": 2}).items()
    assert (bodies[0]["token_ids"], bodies[0]["model"], bodies[0]["key"]) == ([5, 6, 7], "adapter", "Bearer k")


async def test_aborted_pieces_join_into_one_generation():
    rows = np.arange(1, 13, dtype=np.uint8).reshape(6, 1, 2)
    answers = [
        choice([], "abort"),
        choice([8, 9], "abort", routed_experts=encode_array(rows[:4])),
        (503, "paused"),
        choice([3, 2], "abort", "7", routed_experts=encode_array(rows[4:])),
    ]
    async with canned(*answers) as (engine, bodies):
        reply = await engine.generate(REQUEST)
    assert (reply.token_ids.tolist(), reply.versions.tolist(), reply.finish) == ([8, 9, 3, 2], [0, 0, 7, 7], "stop")
    assert np.array_equal(reply.logprobs, -reply.token_ids / 8) and np.array_equal(reply.routes, rows)
    last = bodies[-1]["sampling_params"]
    assert (bodies[-1]["token_ids"], last["max_tokens"], last["routed_experts_prompt_start"]) == ([5, 6, 7, 8, 9], 2, 4)
    assert last["seed"] != REQUEST.seed


async def test_an_abort_at_the_end_of_the_context_is_a_length_stop():
    async with canned(choice([8], "abort"), (400, "longer than the maximum model length of 4.")) as (engine, _):
        reply = await engine.generate(REQUEST)
    assert (reply.token_ids.tolist(), reply.finish) == ([8], "length")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((403, "Forbidden"), "--enable-scale-out"),
        ((500, "EngineDeadError"), "EngineDeadError"),
        ((200, "<html>"), "did not answer as vLLM"),
        (choice([8], logprobs=None), "0 logprobs"),
        (choice([8], logprobs={"content": [{"logprob": -9999.0}]}), "missing"),
        (choice([8] * 5), "1 to 4"),
        (choice([8], "error"), "'error'"),
        (choice([8], version="step-3"), "integers"),
        (choice([8, 9], weight_versions=[{"version": "1", "start": 0, "end": 1}]), "cover"),
        (choice([8], routed_experts="not base64"), "routed_experts"),
    ],
)
async def test_a_wrong_answer_is_an_error_that_names_its_cause(answer, message):
    async with canned(answer) as (engine, _):
        with pytest.raises(EngineError, match=message):
            await engine.generate(REQUEST)


async def test_a_server_with_raw_logprobs_is_refused_unless_temperature_leaves_them_right():
    scripted = ScriptedEngine(lambda request: [9, 2])
    async with ScriptedServer(scripted, raw_logprobs=True).listen() as url, VllmEngine(url) as engine:
        await engine.generate(REQUEST)
        with pytest.raises(EngineError, match="--logprobs-mode processed_logprobs"):
            await engine.generate(replace(REQUEST, temperature=0.6))
    assert len(scripted.log) == 1


@pytest.mark.parametrize("temperature", [0.005, 2.5])
async def test_a_temperature_that_vllm_would_change_or_refuse_is_not_sent(temperature):
    async with ScriptedServer(ScriptedEngine([])).listen() as url, VllmEngine(url) as engine:
        with pytest.raises(EngineError, match=r"give 0, or 0\.01 to 2"):
            await engine.generate(replace(REQUEST, temperature=temperature))


class Replica(ScriptedEngine):
    def __init__(self):
        super().__init__(self._answer)
        self.error, self.running, self.tries, self.opened = None, 0, 0, asyncio.Event()
        self.opened.set()

    async def _answer(self, request):
        self.tries += 1
        if self.error:
            raise self.error
        self.running += 1
        try:
            await self.opened.wait()
        finally:
            self.running -= 1
        return [2]

    def served(self) -> Counter:
        return Counter(request.rollout_id for request, _ in self.log)


async def send(pool, names):
    await asyncio.gather(*(pool.generate(replace(REQUEST, rollout_id=name)) for name in names))


async def test_rollouts_are_spread_and_then_stay_on_their_replica():
    pool = EnginePool(replicas := [Replica() for _ in range(3)])
    for name in "abcdef" + "fedcba" + "aabbccddeeff":
        await send(pool, name)
    assert [sorted(replica.served().values()) for replica in replicas] == [[4, 4]] * 3


async def test_a_failed_replica_is_left_alone_and_rejoins_after_its_cooldown():
    pool = EnginePool([first := Replica(), second := Replica()], cooldown=0.5)
    await send(pool, "ab")
    first.error = EngineUnavailableError("down")
    for name in "acd":
        await send(pool, name)
    assert first.tries == 2 and second.served().keys() == set("abcd")
    first.error = None
    await asyncio.sleep(0.5)
    await send(pool, "ea")
    assert first.served() == {"a": 1, "e": 1}


async def test_failover_leaves_a_server_that_has_gone():
    async with ScriptedServer(ScriptedEngine([])).listen() as gone:
        pass
    async with VllmEngine(gone) as dead:
        assert (await EnginePool([dead, Replica()]).generate(REQUEST)).token_ids.tolist() == [2]
        with pytest.raises(EngineUnavailableError, match="is it running"):
            await EnginePool([dead]).generate(REQUEST)


async def test_a_bad_request_is_not_tried_elsewhere():
    pool = EnginePool([first := Replica(), second := Replica()])
    first.error = EngineError("bad")
    with pytest.raises(EngineError, match="bad"):
        await pool.generate(REQUEST)
    assert (first.tries, second.tries) == (1, 0)


async def test_admission_caps_each_replica_and_cancelling_frees_a_place():
    pool = EnginePool([replica := Replica()], max_requests=3)
    replica.opened.clear()
    calls = [asyncio.create_task(send(pool, [str(number)])) for number in range(10)]
    await until(lambda: replica.running == 3)
    calls[0].cancel()
    await until(lambda: replica.tries == 4)
    assert replica.running == 3
    replica.opened.set()
    await asyncio.gather(*calls[1:])
    assert list(replica.served()) == list("123456789")
