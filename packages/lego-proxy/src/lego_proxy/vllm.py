"""A client for one vLLM server's `/inference/v1/generate`.

Every sampling parameter is sent, so no server default can truncate the distribution. A generation that a pause aborts
goes on from its last token, and comes back as one reply with each token's own logprob, version and routes.
"""

import asyncio
import re
import secrets
from dataclasses import replace
from typing import Any, Self

import aiohttp
import msgspec
import numpy as np
import orjson
from numpy.typing import NDArray

from lego_proxy.engine import GenerateRequest, Generation, Routes, check_generation
from lego_proxy.errors import ContextOverflowError, EngineError, EngineUnavailableError
from lego_proxy.npy import decode_array

PROBE_ID = "logprobs-mode-probe"
_OVERFLOW = re.compile(r"maximum (?:model length of|context length is) (\d+)")
_POLL_SECONDS = 0.1
_REFUSALS_WITHOUT_PAUSE = 50


class _Candidate(msgspec.Struct, gc=False):
    logprob: float


class _Position(msgspec.Struct, gc=False):
    logprob: float
    top_logprobs: msgspec.Raw = msgspec.Raw(b"[]")


class _Logprobs(msgspec.Struct):
    content: list[_Position] | None = None


class _Span(msgspec.Struct):
    version: str
    start: int
    end: int


class _Choice(msgspec.Struct):
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    routed_experts: msgspec.Raw = msgspec.Raw(b"null")
    weight_versions: list[_Span] | None = None

    @property
    def positions(self) -> list[_Position]:
        return (self.logprobs and self.logprobs.content) or []


class _Response(msgspec.Struct):
    choices: tuple[_Choice]


class VllmEngine:
    """One vLLM server. `model` selects a served name or LoRA adapter. Close it, or use `async with`.

    Weight versions are the server's labels, which must be integers; its first label, "default", is version 0.
    """

    def __init__(self, url: str, *, model: str | None = None, api_key: str | None = None) -> None:
        if not re.match(r"https?://[^/]", url):
            raise ValueError(f"{url!r} is not a server's URL; give one such as http://127.0.0.1:8000.")
        self.url, self.model = url.rstrip("/").removesuffix("/v1"), model
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._session: aiohttp.ClientSession | None = None
        self._probing, self._tempers_logprobs = asyncio.Lock(), False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def generate(self, request: GenerateRequest, *, model: str | None = None) -> Generation:
        """`model` is an adapter for this request alone."""
        if request.temperature not in (0, 1):
            if not 0.01 <= request.temperature <= 2:  # It raises a lower one without a word.
                raise EngineError(f"vLLM cannot sample at temperature {request.temperature:g}; give 0, or 0.01 to 2.")
            await self._require_tempered_logprobs(request)
        pieces: list[Generation] = []
        while True:
            try:
                choice = await self._sample(request, model=model)
            except ContextOverflowError:
                if not pieces:
                    raise
                return _join(pieces)  # the aborted part had filled the context
            aborted = choice.finish_reason == "abort"
            if aborted and not choice.token_ids:
                await asyncio.sleep(_POLL_SECONDS)
                continue
            pieces.append(piece := _generation(request, choice))
            if not aborted or piece.finish == "stop" or len(piece.token_ids) == request.max_tokens:
                return _join(pieces)
            request = _remainder(request, piece)

    async def _require_tempered_logprobs(self, request: GenerateRequest) -> None:
        """By default vLLM reports logprobs from before temperature, and no route tells its mode. Ask it twice."""
        async with self._probing:
            if self._tempers_logprobs:
                return
            probe = GenerateRequest(PROBE_ID, request.prompt[:1], 1, 1.0, (), seed=0)
            cold, hot = [await self._top_logprob(replace(probe, temperature=value)) for value in (0.5, 2.0)]
            if abs(cold - hot) < 0.25:
                raise EngineError(
                    f"{self.url} reports logprobs from before temperature, which are wrong at {request.temperature:g}; "
                    "start vLLM with --logprobs-mode processed_logprobs, or sample at temperature 1."
                )
            self._tempers_logprobs = True

    async def _top_logprob(self, request: GenerateRequest) -> float:
        while (choice := await self._sample(request, logprobs=1)).finish_reason == "abort":
            await asyncio.sleep(_POLL_SECONDS)
        if not choice.positions:
            raise EngineError(f"{self.url} returned no logprobs; is it a vLLM server?")
        others = msgspec.json.decode(choice.positions[0].top_logprobs, type=list[_Candidate])
        return max([choice.positions[0].logprob, *(other.logprob for other in others)])

    async def _sample(self, request: GenerateRequest, logprobs: int = 0, model: str | None = None) -> _Choice:
        """One request, repeated while the server refuses it for being paused."""
        body, refusals = self._body(request, logprobs, model or self.model), 0
        while (answer := await self._send("POST", "/inference/v1/generate", body))[0] == 503:
            refusals = 0 if await self._is_paused() else refusals + 1
            if refusals > _REFUSALS_WITHOUT_PAUSE:
                break
            await asyncio.sleep(_POLL_SECONDS)
            while await self._is_paused():
                await asyncio.sleep(_POLL_SECONDS)
        if answer[0] != 200:
            raise self._failure(*answer)
        try:
            return msgspec.json.decode(answer[1], type=_Response).choices[0]
        except msgspec.DecodeError as error:
            raise EngineError(f"{self.url} did not answer as vLLM does: {error}.") from error

    def _body(self, request: GenerateRequest, logprobs: int, model: str | None) -> bytes:
        sampling = {
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": 1.0,
            "top_k": 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "seed": request.seed,
            "stop_token_ids": request.stop_token_ids,
            "logprobs": logprobs,
            "detokenize": False,
            "routed_experts_prompt_start": request.routes_from,
        }
        body: dict[str, Any] = {
            "request_id": f"{request.rollout_id}-{secrets.token_hex(6)}",
            "token_ids": np.ascontiguousarray(request.prompt),
            "sampling_params": sampling,
        }
        return orjson.dumps(body | {"model": model} if model else body, option=orjson.OPT_SERIALIZE_NUMPY)

    async def _is_paused(self) -> bool:
        status, body = await self._send("GET", "/is_paused")
        return status == 200 and b"true" in body

    async def _send(self, method: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        """Cancelling this closes the connection, which makes vLLM drop the request."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # vLLM closes idle connections after 5 s
                timeout=aiohttp.ClientTimeout(sock_connect=10),
                headers=self._headers,
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        try:
            async with self._session.request(method, self.url + path, data=body, allow_redirects=False) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineUnavailableError(f"Cannot reach vLLM at {self.url} ({error}); is it running?") from error

    def _failure(self, status: int, body: bytes) -> EngineError:
        text = " ".join(body[:600].decode(errors="replace").split())
        if status == 400 and (overflow := _OVERFLOW.search(text)):
            return ContextOverflowError(int(overflow[1]))
        hint = " Start vLLM with --enable-scale-out, and check the served model's name." if status in (403, 404) else ""
        kind = EngineUnavailableError if status >= 500 or status == 429 else EngineError
        return kind(f"{self.url} answered {status}: {text}{hint}")


def _generation(request: GenerateRequest, choice: _Choice) -> Generation:
    if choice.finish_reason not in ("stop", "length", "abort"):
        raise EngineError(f"vLLM ended a generation with {choice.finish_reason!r}; see its log.")
    token_ids = choice.token_ids or []
    stopped = choice.finish_reason == "stop" or any(token in request.stop_token_ids for token in token_ids[-1:])
    generation = Generation(
        token_ids=np.array(token_ids, np.int32),
        logprobs=np.array([position.logprob for position in choice.positions], np.float32),
        versions=_versions(choice.weight_versions, len(token_ids)),
        finish="stop" if stopped else "length",
        routes=_routes(memoryview(choice.routed_experts)),
    )
    check_generation(request, generation)
    return generation


def _versions(spans: list[_Span] | None, count: int) -> NDArray[np.int32]:
    """A server that reports no spans has never been given a version."""
    versions = np.full(count, -1 if spans else 0, np.int32)
    for span in spans or ():
        if not re.fullmatch(r"default|[0-9]{1,9}", span.version):
            raise EngineError(f"vLLM's weight version is {span.version!r}; label weights with integers.")
        versions[span.start : span.end] = 0 if span.version == "default" else int(span.version)
    if (versions < 0).any():
        raise EngineError("vLLM's weight versions do not cover every sampled token.")
    return versions


def _routes(quoted: memoryview) -> Routes | None:
    """Most of a response is this one string, so it is decoded where it lies."""
    try:
        return None if bytes(quoted[:4]) == b"null" else decode_array(quoted[1:-1])
    except (ValueError, EOFError) as error:
        raise EngineError(f"vLLM's routed_experts is not a base64 .npy array: {error}") from error


def _remainder(request: GenerateRequest, piece: Generation) -> GenerateRequest:
    prompt = np.concatenate([request.prompt, piece.token_ids])
    # The same seed would replay the random numbers that the aborted piece has used.
    seed = None if request.seed is None else (request.seed + len(piece.token_ids)) % 2**63
    left = request.max_tokens - len(piece.token_ids)
    return replace(request, prompt=prompt, max_tokens=left, seed=seed, routes_from=len(prompt) - 1)


def _join(pieces: list[Generation]) -> Generation:
    if len(pieces) == 1:
        return pieces[0]
    routes = [piece.routes for piece in pieces if piece.routes is not None]
    return Generation(
        token_ids=np.concatenate([piece.token_ids for piece in pieces]),
        logprobs=np.concatenate([piece.logprobs for piece in pieces]),
        versions=np.concatenate([piece.versions for piece in pieces]),
        finish=pieces[-1].finish,
        routes=np.concatenate(routes) if routes else None,
    )
