"""What the proxy assumes of a vLLM server, checked against the scripted one and, given a URL, a real one.

    LEGO_PROXY_TEST_VLLM_URL=http://127.0.0.1:8000 pytest packages/lego-proxy/tests/test_conformance.py

The real server needs dev mode and `--logprobs-mode processed_logprobs`, and no other client: these tests pause it and
relabel its weights. LEGO_PROXY_TEST_VLLM_MODEL names its model if that is not SmolLM2-135M-Instruct.
"""

import asyncio
import os
import re
from dataclasses import dataclass, replace

import aiohttp
import numpy as np
import pytest
from proxy_kit import SMOLLM, rig, user

from lego_proxy import (
    ContextOverflowError,
    GenerateRequest,
    Message,
    ScriptedEngine,
    ScriptedServer,
    VllmEngine,
    load_format,
)

pytestmark = pytest.mark.anyio
URL = os.environ.get("LEGO_PROXY_TEST_VLLM_URL")
MODEL = os.environ.get("LEGO_PROXY_TEST_VLLM_MODEL", SMOLLM)


def toy_model(request):
    """Counts upwards for ever. When sampling, the seed picks where it starts."""
    first = 100 + int(request.prompt[-1]) % 900 + ((request.seed or 0) % 8 if request.temperature else 0)
    return [100 + (first + 901 * (step + 1) - 200) % 900 for step in range(request.max_tokens)]


@dataclass
class Server:
    url: str
    engine: VllmEngine
    http: aiohttp.ClientSession

    async def post(self, path: str, **body) -> None:
        async with self.http.post(self.url + path, json=body or None) as response:
            assert response.status == 200, await response.text()

    async def get(self, path: str) -> str:
        async with self.http.get(self.url + path) as response:
            return await response.text()

    async def until_running(self, count: int) -> None:
        async with asyncio.timeout(60):
            while (
                float(re.search(r"^vllm:num_requests_running\S* (\S+)", await self.get("/metrics"), re.M)[1]) != count
            ):
                await asyncio.sleep(0.01)


@pytest.fixture(scope="module")
def chat_format():
    return load_format(MODEL)


@pytest.fixture(params=["scripted", "scripted-503", *(["real"] if URL else [])])
async def server(request):
    scripted = ScriptedServer(
        ScriptedEngine(toy_model, route_shape=(3, 2)),
        max_model_len=2048,
        token_seconds=0.004,
        refuse_when_paused=request.param == "scripted-503",
    )
    async with scripted.listen() as url, aiohttp.ClientSession() as http:
        async with VllmEngine(URL if request.param == "real" else url) as engine:
            server = Server(engine.url, engine, http)
            await server.post("/update_weight_version", new_version="1")
            await server.until_running(0)
            yield server
        await server.post("/resume")


@pytest.fixture
def ask(chat_format):
    prompt = chat_format.render([Message("user", "Write a very long story about a dragon.")])
    return GenerateRequest("conformance", np.array(prompt, np.int32), 8, 0.0, chat_format.stop_token_ids, seed=1)


async def test_length_cap_gives_a_logprob_and_version_for_each_token(server, ask):
    reply = await server.engine.generate(ask)
    assert (len(reply.token_ids), reply.finish, reply.versions.tolist()) == (8, "length", [1] * 8)
    assert len(reply.logprobs) == 8 and (reply.logprobs <= 0).all() and reply.logprobs.sum() < 0


async def test_the_stop_token_is_returned_with_its_logprob(server, ask):
    free = (await server.engine.generate(ask)).token_ids.tolist()
    reply = await server.engine.generate(replace(ask, stop_token_ids=(free[3],)))
    assert reply.finish == "stop" and reply.token_ids.tolist() == free[: free.index(free[3]) + 1]


async def test_a_seed_repeats_and_seeds_differ(server, ask):
    replies = [
        await server.engine.generate(replace(ask, temperature=1.0, seed=seed)) for seed in (1, 1, 2, 3, 2**63 - 1)
    ]
    samples = [tuple(reply.token_ids) for reply in replies]
    assert samples[0] == samples[1] and len(set(samples)) > 1


async def test_logprobs_are_taken_after_temperature(server, ask, chat_format):
    """The gap between two tokens' logprobs is the gap between their logits over the temperature."""
    ask = replace(ask, prompt=np.append(ask.prompt, chat_format.encode("Once upon a time, in a")).astype(np.int32))
    seen = {0.6: {}, 1.0: {}}
    for temperature, logprobs in seen.items():
        for seed in range(24):
            reply = await server.engine.generate(replace(ask, temperature=temperature, seed=seed, max_tokens=1))
            logprobs[int(reply.token_ids[0])] = float(reply.logprobs[0])
    common = sorted(seen[0.6].keys() & seen[1.0].keys(), key=seen[1.0].get)
    cool, plain = (logprobs[common[-1]] - logprobs[common[0]] for logprobs in seen.values())
    assert plain > 0.2 and cool == pytest.approx(plain / 0.6, rel=0.05)


async def test_overflow_names_the_limit(server, ask):
    limit = int(re.search(r'"max_model_len": ?(\d+)', await server.get("/v1/models"))[1])
    for length in (limit, limit + 50):
        with pytest.raises(ContextOverflowError) as caught:
            await server.engine.generate(replace(ask, prompt=np.resize(ask.prompt, length)))
        assert caught.value.limit == limit


@pytest.mark.parametrize("mode", ["abort", "keep"])
async def test_a_generation_goes_on_across_a_pause_within_its_budget(server, ask, mode):
    running = asyncio.create_task(server.engine.generate(replace(ask, max_tokens=64)))
    await server.until_running(1)
    await asyncio.sleep(0.05)
    await server.post(f"/pause?mode={mode}")
    await server.post("/update_weight_version", new_version="2")
    await asyncio.sleep(0.3)
    assert not running.done()
    await server.post("/resume")
    reply = await running
    assert (len(reply.token_ids), reply.finish) == (64, "length")
    assert reply.versions[0] == 1 and reply.versions[-1] == 2 and (np.diff(reply.versions) >= 0).all()
    assert reply.routes is None or len(reply.routes) == len(ask.prompt) + 63
    # The first token after the pause follows the tokens before it.
    seam = int(np.argmax(reply.versions == 2))
    context = np.concatenate([ask.prompt, reply.token_ids[:seam]])
    again = await server.engine.generate(replace(ask, prompt=context, max_tokens=1))
    assert again.logprobs[0] == pytest.approx(reply.logprobs[seam], abs=0.15)


async def test_a_request_made_during_a_pause_waits(server, ask):
    await server.post("/pause?mode=abort")
    waiting = asyncio.create_task(server.engine.generate(ask))
    await asyncio.sleep(0.4)
    assert not waiting.done()
    await server.post("/resume")
    assert len((await waiting).token_ids) == 8


async def test_cancelling_frees_the_server(server, ask):
    running = asyncio.create_task(server.engine.generate(replace(ask, max_tokens=400)))
    await server.until_running(1)
    running.cancel()
    await server.until_running(0)
    assert running.cancelled()


async def test_routes_can_be_fetched_from_any_position(server, ask):
    whole = await server.engine.generate(ask)
    if whole.routes is None:
        pytest.skip("the server returns no routes")
    part = await server.engine.generate(replace(ask, routes_from=len(ask.prompt) - 1))
    assert len(whole.routes) == len(ask.prompt) + 7 and len(part.routes) == 8
    assert (np.sort(part.routes) == np.sort(whole.routes[-8:])).mean() > 0.9


async def converse(server, chat_format, temperature):
    async with rig(chat_format, server.engine, temperature=temperature, seed=5, max_reply_tokens=12) as test:
        messages = []
        for question in ("Name a colour.", "Write a function that adds.", "Thank you."):
            messages += [user(question), await test.chat([*messages, user(question)])]
        return await test.finish()


async def test_a_conversation_through_the_proxy_is_one_row(server, chat_format):
    record = await converse(server, chat_format, 0.6)
    (trace,) = record.traces
    assert (record.turns, record.engine_error, trace.calls) == (3, None, (0, 1, 2))
    assert (trace.versions[trace.mask] == 1).all()
    assert trace.routes is None or len(trace.routes) == len(trace.token_ids) - 1


@pytest.mark.skipif(not URL, reason="needs a real server")
@pytest.mark.parametrize("server", ["real"], indirect=True)
@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
async def test_recorded_logprobs_are_a_trainers(server, chat_format, temperature):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    (trace,) = (await converse(server, chat_format, temperature)).traces
    ids = torch.tensor(trace.token_ids).long()
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(ids[None]).logits[0, :-1]
    rescored = (logits / temperature).log_softmax(-1).gather(1, ids[1:, None])[:, 0].numpy()
    gap = np.abs(rescored - trace.logprobs[1:])[trace.mask[1:]]
    print(f"temperature {temperature}: {len(gap)} tokens, mean gap {gap.mean():.4f}, largest {gap.max():.4f}")
    assert gap.mean() < 0.06
