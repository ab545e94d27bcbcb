"""A `ScriptedEngine` behind the part of vLLM's HTTP API that training uses.

It is held to the same conformance suite as a real server, so what passes against it is a fair guess about vLLM.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np
import orjson
from aiohttp import web

from lego_proxy.engine import GenerateRequest, Generation
from lego_proxy.errors import EngineError
from lego_proxy.listener import serve, url_of
from lego_proxy.npy import encode_array
from lego_proxy.scripted import ScriptedEngine
from lego_proxy.vllm import PROBE_ID


class ScriptedServer:
    """Generates, pauses, resumes and labels weights. A reply takes `token_seconds` for each token.

    A request that arrives during an aborting pause waits, as in vLLM 0.32, or with `refuse_when_paused` gets a 503,
    as in 0.36. `raw_logprobs` is vLLM's default mode, which ignores temperature.
    """

    def __init__(
        self,
        engine: ScriptedEngine,
        *,
        max_model_len: int = 262144,
        token_seconds: float = 0.0,
        refuse_when_paused: bool = False,
        raw_logprobs: bool = False,
    ) -> None:
        self._engine, self._max_model_len, self._token_seconds = engine, max_model_len, token_seconds
        self._refuse_when_paused, self._raw_logprobs = refuse_when_paused, raw_logprobs
        self._version, self._pause_mode, self._aborts, self._running = "default", "", 0, 0

    @asynccontextmanager
    async def listen(self, host: str = "127.0.0.1", port: int = 0) -> AsyncIterator[str]:
        """Serve on the running loop. Yields the URL."""
        async with serve(self._handle, host, port) as address:
            yield url_of(address)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        body = orjson.loads(await request.content.read() or b"{}")
        match request.path:
            case "/inference/v1/generate":
                return await self._answer(body)
            case "/pause":
                self._pause_mode = request.query.get("mode", "abort")
                self._aborts += self._pause_mode == "abort"
            case "/resume":
                self._pause_mode = ""
            case "/update_weight_version":
                self._version = body["new_version"]
            case "/v1/models":
                return _json({"data": [{"id": "scripted", "max_model_len": self._max_model_len}]})
            case "/metrics":
                return web.Response(text=f"vllm:num_requests_running {self._running}\n")
            case path if path not in ("/is_paused", "/health"):
                return _error(404, "Not Found")
        return _json({"is_paused": bool(self._pause_mode)})

    async def _answer(self, body: dict[str, Any]) -> web.Response:
        if self._pause_mode == "abort" and self._refuse_when_paused:
            return _error(503, "Generation is paused.")
        length, sampling = len(body["token_ids"]), body["sampling_params"]
        if length >= self._max_model_len:
            return _error(400, f"The prompt is longer than the maximum model length of {self._max_model_len}.")
        request = GenerateRequest(
            rollout_id=body.get("request_id", "").rpartition("-")[0],
            prompt=np.array(body["token_ids"], np.int32),
            max_tokens=min(sampling.get("max_tokens") or self._max_model_len, self._max_model_len - length),
            temperature=1.0 if self._raw_logprobs else sampling.get("temperature", 1.0),
            stop_token_ids=tuple(sampling.get("stop_token_ids") or ()),
            seed=sampling.get("seed"),
            routes_from=sampling.get("routed_experts_prompt_start", 0),
        )
        self._running += 1
        try:
            generation = await self._generate(request)
            return _json({"choices": [_choice(generation, await self._emit(len(generation.token_ids)))]})
        except EngineError as error:
            return _error(500, str(error))
        finally:
            self._running -= 1

    async def _generate(self, request: GenerateRequest) -> Generation:
        await self._until_resumed()
        engine = ScriptedEngine([[0]]) if request.rollout_id == PROBE_ID else self._engine  # a probe uses up no line
        return await engine.generate(request)

    async def _emit(self, count: int) -> list[str]:
        """The weight version of each token that is produced before an abort."""
        if not self._token_seconds:
            return [self._version] * count
        aborts, versions = self._aborts, list[str]()
        while len(versions) < count:
            await asyncio.sleep(self._token_seconds)
            if self._aborts != aborts:
                break
            await self._until_resumed()
            versions.append(self._version)
        return versions

    async def _until_resumed(self) -> None:
        while self._pause_mode:
            await asyncio.sleep(0.005)


def _choice(generation: Generation, versions: list[str]) -> dict[str, Any]:
    count, unsent = len(versions), len(generation.token_ids) - len(versions)
    tokens = generation.token_ids[:count].tolist()
    candidates = [{"token_id": t, "logprob": p} for t, p in zip(tokens, generation.logprobs.tolist(), strict=False)]
    spans, start = [], 0
    for version, run in itertools.groupby(versions):
        spans.append({"version": version, "start": start, "end": (start := start + len(list(run)))})
    routes = generation.routes
    return {
        "index": 0,
        "token_ids": tokens,
        "finish_reason": "abort" if unsent else generation.finish,
        "logprobs": {"content": [candidate | {"top_logprobs": [candidate]} for candidate in candidates]},
        "routed_experts": None if routes is None or not count else encode_array(routes[: len(routes) - unsent]),
        "weight_versions": spans,
    }


def _json(body: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def _error(status: int, message: str) -> web.Response:
    return _json({"error": {"message": message, "code": status}}, status)
