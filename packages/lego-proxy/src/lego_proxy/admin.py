"""The listener that a trainer reaches: it opens and finishes rollouts and serves metrics.

It shares no port and no secret with the rollout listener, because an agent can read its own API key.
"""

import asyncio
import dataclasses
import hmac
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from lego_proxy.dialects.base import STATUS, decode
from lego_proxy.errors import JournalError, RequestError, RolloutError, UnknownRolloutError
from lego_proxy.journal import check_id
from lego_proxy.listener import bearer_token, read_body, serve
from lego_proxy.npy import encode_array
from lego_proxy.proxy import Proxy
from lego_proxy.record import Record
from lego_proxy.settings import RolloutSettings

_MAX_BODY_BYTES = 65536
_FINISH = re.compile(r"/rollouts/([^/]+)/finish")
_SUMMARY = ("id", "turns", "limit", "engine_error", "engine_seconds", "undelivered")
_COUNTS = ("tree_tokens", "malformed_calls", "attachments")


class Admin:
    """An HTTP front for `proxy.open` and `proxy.finish`. `defaults` fill what a request leaves out."""

    def __init__(self, proxy: Proxy, token: str, defaults: RolloutSettings | None = None) -> None:
        if not token.strip():
            raise ValueError("The admin token is empty; give a secret.")
        self._proxy, self._token, self._defaults = proxy, token.strip().encode(), defaults or RolloutSettings()

    @asynccontextmanager
    async def listen(self, host: str = "127.0.0.1", port: int = 0) -> AsyncIterator[tuple[str, int]]:
        async with serve(self._handle, host, port) as address:
            yield address

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._route(request)
        except RequestError as error:
            return _error(error, STATUS[error.kind])
        except UnknownRolloutError as error:
            return _error(error, 404)
        except RolloutError as error:
            return _error(error, 409)
        except JournalError as error:
            return _error(error, 500)

    async def _route(self, request: web.BaseRequest) -> web.Response:
        route = (request.method, request.path)
        if route == ("GET", "/health"):
            return web.json_response({"ok": True})
        if not hmac.compare_digest(bearer_token(request).encode(errors="replace"), self._token):
            raise RequestError("key", "Wrong admin token; send it as `Authorization: Bearer TOKEN`.")
        if route == ("GET", "/metrics"):
            body = generate_latest(self._proxy.metrics.registry)
            return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
        if route == ("POST", "/rollouts"):
            return self._open(decode(await read_body(request, _MAX_BODY_BYTES) or b"{}", dict[str, Any]))
        if request.method == "POST" and (finish := _FINISH.fullmatch(request.path)):
            return await self._finish(finish[1], request.query.get("routes", "list"))
        raise RequestError("not_found", "No such route; use POST /rollouts, POST /rollouts/ID/finish or GET /metrics.")

    def _open(self, fields: dict[str, Any]) -> web.Response:
        defaults = dataclasses.asdict(self._defaults)
        if unknown := sorted(fields.keys() - {"id", *defaults}):
            raise RequestError("invalid", f"Unknown field {unknown[0][:40]!r}; use id, {', '.join(defaults)}.")
        try:
            rollout_id = msgspec.convert(fields.pop("id", None), str | None)
            settings = msgspec.convert(defaults | fields, RolloutSettings)
            if rollout_id is not None:
                check_id(rollout_id)
        except (msgspec.ValidationError, RolloutError) as error:
            raise RequestError("invalid", str(error)) from None
        return web.json_response(dataclasses.asdict(self._proxy.open(rollout_id, settings)))

    async def _finish(self, rollout_id: str, routes: str) -> web.Response:
        if routes not in ("list", "npy"):
            raise RequestError("invalid", "routes must be list or npy.")
        record = await self._proxy.finish(rollout_id)
        return web.Response(body=await asyncio.to_thread(_dump, record, routes), content_type="application/json")


def _dump(record: Record, routes: str) -> bytes:
    traces = [dict(vars(trace)) for trace in record.traces]
    for trace in traces:
        if routes == "npy" and trace["routes"] is not None:
            trace["routes"] = encode_array(trace["routes"])
        trace["logprobs"] = trace["logprobs"].astype(float)  # so that a reader of doubles gets the same number
    summary = {name: getattr(record, name) for name in (*_SUMMARY, *_COUNTS)}
    return orjson.dumps(summary | {"traces": traces}, option=orjson.OPT_SERIALIZE_NUMPY)


def _error(error: Exception, status: int) -> web.Response:
    return web.json_response({"error": {"message": str(error)}}, status=status)
