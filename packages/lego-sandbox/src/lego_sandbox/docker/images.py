"""Pulls, builds and sets up images, each once: the results are tagged by a hash of what went into them."""

import asyncio
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..containers.backend import CAPABILITIES
from ..containers.image import Image, set_up_id, source_id
from ..containers.once import Once
from ..sandbox import SandboxError, Spec
from .daemon import Daemon

REPOSITORY = "lego-task"
_PARALLEL_BUILDS = 4


class Images:
    def __init__(self, daemon: Daemon, labels: Mapping[str, str]) -> None:
        self._daemon, self._labels = daemon, labels
        self._builds = asyncio.Semaphore(_PARALLEL_BUILDS)
        self._bases: Once[dict[str, Any]] = Once(remember=False)

    async def prepare(self, spec: Spec) -> Image:
        source = spec.image or ""
        name = await asyncio.to_thread(source_id, source)
        base = await self._bases.get(name, lambda: self._obtain(source, name, spec.build_timeout))
        image = Image.from_config(base["Id"], base["Config"] or {})
        if not spec.setup:
            return image
        tag = set_up_id(image.id, spec)
        made = await self._bases.get(tag, lambda: self._set_up(image, spec, tag))
        return Image(made["Id"], image.defaults)

    async def aclose(self) -> None:
        await self._bases.aclose()

    async def _obtain(self, source: str | Path, name: str, timeout: float) -> dict[str, Any]:
        if isinstance(source, Path):
            name = f"{REPOSITORY}:{name}"
        if not await self._inspect(name):
            build = ("build", "--force-rm", "--tag", name, "--", source)
            arguments, verb = (build, "building") if isinstance(source, Path) else (("pull", "--", name), "pulling")
            async with self._builds:
                await self._daemon.command(*arguments, doing=f"{verb} {source}", timeout=timeout)
        return await self._require(name)

    async def _set_up(self, image: Image, spec: Spec, tag: str) -> dict[str, Any]:
        if found := await self._inspect(f"{REPOSITORY}:{tag}"):
            return found
        daemon, name = self._daemon, f"lego-setup-{secrets.token_hex(6)}"
        # A commit leaves volumes out. Read-only, they make a script fail whose work would otherwise be lost unnoticed.
        volumes = {f"{name}-{number}": path for number, path in enumerate(image.defaults.volumes)}
        mounts = [{"Type": "volume", "Source": v, "Target": path, "ReadOnly": True} for v, path in volumes.items()]
        container = {
            "Image": image.id,
            "Entrypoint": ["sh", "-c", spec.setup],
            "Cmd": ["sh"],
            "User": "0:0",
            "WorkingDir": spec.workdir or image.defaults.workdir,
            "Labels": self._labels,
            "HostConfig": confinement(network=False) | {"Mounts": mounts},
        }
        async with self._builds:
            try:
                await daemon.call("POST", "/containers/create", container, name=name)
                await daemon.call("POST", f"/containers/{name}/start")
                ended = await asyncio.wait_for(daemon.call("POST", f"/containers/{name}/wait"), spec.build_timeout)
                if ended["StatusCode"]:
                    output = (await daemon.logs(name)).strip()[-1000:]
                    hint = f"; if it must write there, remove VOLUME {' '.join(volumes.values())} from the image"
                    raise SandboxError(f"setting up {spec.image} failed: {output}{hint * bool(volumes)}")
                await daemon.call("POST", "/commit", {}, container=name, repo=REPOSITORY, tag=tag, pause="false")
            except TimeoutError:
                raise SandboxError(f"setting up {spec.image} took over {spec.build_timeout:g} s") from None
            finally:
                await daemon.call("DELETE", f"/containers/{name}", force="1", v="1")
                for volume in volumes:
                    await daemon.call("DELETE", f"/volumes/{volume}")
        return await self._require(f"{REPOSITORY}:{tag}")

    async def _inspect(self, name: str) -> dict[str, Any] | None:
        details: dict[str, Any] | None = await self._daemon.call("GET", f"/images/{name}/json")
        return details

    async def _require(self, name: str) -> dict[str, Any]:
        if details := await self._inspect(name):
            return details
        raise SandboxError(f"{name} was built but is not in Docker; run `docker buildx use default`")


def confinement(network: bool) -> dict[str, Any]:
    """The part of a container's HostConfig that keeps it in."""
    return {
        "NetworkMode": "bridge" if network else "none",
        "CapDrop": ["ALL"],
        "CapAdd": list(CAPABILITIES),
        "SecurityOpt": ["no-new-privileges"],
        "LogConfig": {"Type": "json-file"},
        "Init": False,
    }
