"""Serves the dashboard to whoever has its address, and to nobody else.

The address holds a secret, which keeps out other users of the machine and any other site's page. It is in the path
because a cookie would also go to every other server on localhost.
"""

import asyncio
import hmac
import ipaddress
import json
import logging
import os
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager

from aiohttp import web

from ..errors import SetupError
from ..review.run import Json, parse
from . import STATIC
from .resources import Resources

TOKEN_VARIABLE = "LEGO_DASHBOARD_TOKEN"
DEFAULT_PORT = 8642

_log = logging.getLogger(__name__)
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_POLL_SECONDS = 0.5


@asynccontextmanager
async def serve(runs: Mapping[str, Resources], host: str = "127.0.0.1", port: int | None = None) -> AsyncIterator[str]:
    """Gives the address to open. Without a `port` it takes the default one, or else any that is free."""
    token = os.environ.get(TOKEN_VARIABLE) or secrets.token_urlsafe(16)
    if not re.fullmatch(r"[A-Za-z0-9_-]{16,}", token):
        raise SetupError(f"{TOKEN_VARIABLE} needs 16 or more of A-Z a-z 0-9 _ -; change it, or unset it")
    runner = web.AppRunner(_Site(runs, token, _is_loopback(host)).application(), access_log=None, shutdown_timeout=1)
    await runner.setup()
    following = [asyncio.ensure_future(_follow(resources)) for resources in runs.values()]
    try:
        await _listen(runner, host, port)
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}/{token}/"
    finally:
        for task in following:
            task.cancel()
        await asyncio.gather(*following, return_exceptions=True)
        await runner.cleanup()


async def _listen(runner: web.AppRunner, host: str, port: int | None) -> None:
    for choice in [DEFAULT_PORT, 0] if port is None else [port]:
        try:
            return await web.TCPSite(runner, host, choice).start()
        except (OSError, OverflowError) as error:
            cause = error
    raise SetupError(f"cannot listen on {host} port {choice} ({cause}); pass another --host or --port")


async def _follow(resources: Resources) -> None:
    """A failure is told once and tried again: a full disk passes, and the demo's training must not end with it."""
    told = None
    while True:
        (outcome,) = await asyncio.gather(asyncio.to_thread(resources.index.advance), return_exceptions=True)
        if isinstance(outcome, Exception) and told != (told := repr(outcome)):
            _log.warning("The index of %s cannot be brought up to date: %s", resources.run.path, told)
        await asyncio.sleep(0 if outcome is False else _POLL_SECONDS)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _Site:
    def __init__(self, runs: Mapping[str, Resources], token: str, local: bool) -> None:
        self._names, self._runs = list(runs), {str(number): each for number, each in enumerate(runs.values())}
        self._token, self._local = token, local
        # A request picks from this table, and never names a file.
        self._files = {path.relative_to(STATIC).as_posix(): path for path in STATIC.rglob("*") if path.suffix in _TYPES}

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._guard], client_max_size=4096)
        application.on_response_prepare.append(self._add_headers)
        application.router.add_get("/{token}/api/runs.json", self._list_runs)
        application.router.add_get("/{token}/api/{run}/{path:.+}.json", self._resource)
        application.router.add_post("/{token}/api/{run}/flag", self._flag)
        application.router.add_get("/{token}/{file:.*}", self._file)
        return application

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Should the address leak to another site, the checks after the first still stop that site's page."""
        if not hmac.compare_digest(request.match_info.get("token", "").encode(errors="replace"), self._token.encode()):
            raise web.HTTPForbidden(text="Open the whole address that lego-rl printed.")
        if self._local and not _is_loopback(re.sub(r":\d+$", "", request.host).strip("[]")):
            raise web.HTTPForbidden(text="This dashboard answers only as localhost; see --host.")
        origin = request.headers.get("Origin")
        foreign = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
        if (foreign and "file" not in request.match_info) or (origin and origin.partition("://")[2] != request.host):
            raise web.HTTPForbidden(text="Another site's page may not use this dashboard.")
        return await handler(request)

    async def _add_headers(self, _: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    async def _file(self, request: web.Request) -> web.Response:
        if not (path := self._files.get(request.match_info["file"] or "index.html")):
            raise web.HTTPNotFound
        return web.Response(body=path.read_bytes(), content_type=_TYPES[path.suffix], charset="utf-8")

    async def _list_runs(self, _: web.Request) -> web.Response:
        return web.json_response({"runs": self._names, "live": True})

    async def _resource(self, request: web.Request) -> web.Response:
        resources, path = self._run_of(request), request.match_info["path"]
        if (text := await asyncio.to_thread(lambda: json.dumps(resources.get(path)))) == "null":
            raise web.HTTPNotFound
        return web.json_response(text=text)

    async def _flag(self, request: web.Request) -> web.Response:
        """A form cannot send JSON, and a script on another site is not allowed to."""
        body: Json = parse(await request.read()) if request.content_type == "application/json" else {}
        key, flagged, note = body.get("task"), body.get("flagged"), body.get("note", "")
        if not (isinstance(key, str) and key.isascii() and isinstance(flagged, bool) and isinstance(note, str)):
            raise web.HTTPBadRequest(text='Send JSON: {"task": KEY, "flagged": true or false, "note": TEXT}.')
        try:
            await asyncio.to_thread(self._run_of(request).flag, key, flagged, note)
        except (SetupError, OSError) as error:
            raise web.HTTPConflict(text=f"The flag was not saved: {error}") from None
        return web.json_response({})

    def _run_of(self, request: web.Request) -> Resources:
        if not (resources := self._runs.get(request.match_info["run"])):
            raise web.HTTPNotFound
        return resources
