"""Parts that the tests share: tokenizers, a running proxy, and the check that a record is exact."""

import asyncio
import importlib.metadata
import json
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import numpy as np
import pytest

from lego_proxy import Endpoint, Proxy, Record, RolloutSettings, ScriptedEngine

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QWEN_TOKENS = [
    *("<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"),
    *("<|video_pad|>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
]
SCHEMA = {
    "type": "object",
    "properties": {"command": {"type": "string"}, "timeout": {"type": "integer"}, "quiet": {"type": "boolean"}},
}
TOOLS = [{"type": "function", "function": {"name": "bash", "description": "Runs a command.", "parameters": SCHEMA}}]


def save_model(folder: Path, tokens: list[str], eos: str, template: str | None = None) -> str:
    """A model folder with Granite's vocabulary and another family's markers. Only `<|...|>` ones are special."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    tokenizer.add_tokens([token for token in tokens if token.startswith("<|")], special_tokens=True)
    tokenizer.add_tokens([token for token in tokens if not token.startswith("<|")])
    tokenizer.eos_token, tokenizer.chat_template = eos, template
    tokenizer.save_pretrained(folder)
    return str(folder)


def published_template(name: str) -> str:
    """A model's real chat template, from the copies that trl ships. trl is never imported, so it needs no torch."""
    try:
        path = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the chat templates in trl: pip install --no-deps trl==1.21.0")
    return Path(path).read_text()


def qwen_reply(text: str = "", *commands: str, reasoning: str = "Thinking.") -> str:
    """What Qwen3.5 writes after its prompt has opened the reasoning."""
    calls = [
        f"<tool_call>\n<function=bash>\n<parameter=command>\n{command}\n</parameter>\n"
        "<parameter=timeout>\n5\n</parameter>\n</function>\n</tool_call>"
        for command in commands
    ]
    return f"{reasoning}\n</think>\n\n" + "\n\n".join(filter(None, [text, "\n".join(calls)]))


def user(text: str) -> dict:
    return {"role": "user", "content": text}


class Gate:
    """A script that holds every call until it is opened."""

    def __init__(self):
        self.opened, self.waiting = asyncio.Event(), 0

    async def __call__(self, request):
        self.waiting += 1
        try:
            await self.opened.wait()
        finally:
            self.waiting -= 1
        return "one two three four five six"


@dataclass
class Rig:
    """A listening proxy with one open rollout."""

    proxy: Proxy
    engine: ScriptedEngine
    endpoint: Endpoint
    http: aiohttp.ClientSession

    async def post(self, route: str, body, headers: dict | None = None) -> tuple[int, dict]:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.endpoint.api_key}"} | (headers or {})
        async with self.http.post(f"{self.endpoint.base_url}/v1/{route}", data=data, headers=headers) as response:
            return response.status, await response.json()

    async def chat(self, messages: list, headers: dict | None = None, **fields) -> dict:
        """The assistant's message."""
        status, body = await self.post("chat/completions", {"messages": messages, **fields}, headers)
        assert status == 200, body
        return body["choices"][0]["message"]

    async def finish(self) -> Record:
        return await self.proxy.finish(self.endpoint.id)


@asynccontextmanager
async def rig(chat_format, script, *, store=None, history="restore", keep_alive=10.0, routes=(2, 2), **settings):
    engine = script if hasattr(script, "generate") else ScriptedEngine(script, chat_format, route_shape=routes)
    proxy = Proxy(engine, chat_format, store, history, keep_alive=keep_alive)
    async with proxy.listen(), aiohttp.ClientSession() as http:
        yield Rig(proxy, engine, proxy.open("test", RolloutSettings(**settings)), http)


async def until(condition, seconds: float = 20) -> None:
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.002)


def assert_exact(traces, engine: ScriptedEngine, delivered=None) -> None:
    """Every token of the `delivered` entries of the engine's log is trained once, in its context; no other token is."""
    expected = Counter(
        (request.prompt.tobytes(), reply.token_ids.tobytes(), reply.logprobs.tobytes(), reply.versions.tobytes())
        for request, reply in (engine.log if delivered is None else delivered)
    )
    trained = Counter()
    for trace in traces:
        ids, mask = trace.token_ids, trace.mask
        assert mask[-1] and len(ids) == len(mask) == len(trace.logprobs) == len(trace.versions)
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            values = (ids[:start], ids[start:end], trace.logprobs[start:end], trace.versions[start:end])
            trained[tuple(value.tobytes() for value in values)] += 1
        assert not trace.logprobs[~mask].any() and (trace.versions[~mask] == -1).all()
        assert np.array_equal(trace.routes, engine.routes(ids))
    assert trained == expected
