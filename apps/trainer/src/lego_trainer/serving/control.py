"""vLLM's development routes. Several answer 200 when they have done nothing, so their bodies are read."""

import json
import os
from typing import Any

import aiohttp

from ..errors import RunError
from ..workers.hosting import WorkerLostError


class Control:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout = url.rstrip("/").removesuffix("/v1"), timeout

    async def post(self, path: str, **body: object) -> Any:
        return await self._request("POST", path, body or None, self._timeout)

    async def get(self, path: str, timeout: float = 60) -> Any:
        return await self._request("GET", path, None, timeout)

    async def label(self) -> str:
        return str((await self.get("/weight_info"))["weight_version"])

    async def models(self) -> dict[str, dict[str, Any]]:
        return {model["id"]: model for model in (await self.get("/v1/models"))["data"]}

    async def checksums(self) -> dict[str, str]:
        return dict((await self.post("/weight_checker", action="checksum"))["checksums"])

    async def clear_prefix_cache(self) -> None:
        if not (await self.post("/reset_prefix_cache?reset_running_requests=true"))["success"]:
            raise RunError(f"{self.url} did not clear its prefix cache, and would go on using the old weights' work")

    async def _request(self, method: str, path: str, body: object, timeout: float) -> Any:
        key = os.environ.get("VLLM_API_KEY")
        headers, patience = {"Authorization": f"Bearer {key}"} if key else {}, aiohttp.ClientTimeout(timeout)
        try:
            async with aiohttp.request(method, self.url + path, json=body, headers=headers, timeout=patience) as answer:
                text = await answer.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise WorkerLostError(f"vLLM at {self.url} does not answer ({error or 'timed out'})") from error
        if answer.status in (403, 404):
            raise RunError(
                f"{self.url}{path} answered {answer.status}; start vLLM with VLLM_SERVER_DEV_MODE=1, and for adapters "
                "with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora"
            )
        if answer.status != 200:
            if path != "/health":
                await self.get("/health")  # A server whose engine has just died is lost, not wrong.
            kind = WorkerLostError if path == "/health" else RunError
            raise kind(f"{self.url}{path} answered {answer.status}: {text[:500]}")
        return json.loads(text) if answer.content_type == "application/json" and text else text
