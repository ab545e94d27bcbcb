"""`lego-proxy serve`. Secrets come from the environment, where other users cannot list them."""

import asyncio
import fcntl
import os
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec
import tyro
import uvloop

from lego_proxy.admin import Admin
from lego_proxy.formats.load import load_format
from lego_proxy.listener import url_of
from lego_proxy.pool import EnginePool
from lego_proxy.proxy import Proxy
from lego_proxy.settings import HistoryMode, RolloutSettings
from lego_proxy.vllm import VllmEngine


@dataclass(frozen=True)
class Serve:
    """Serve model APIs in front of vLLM and record every sampled token.

    LEGO_PROXY_ADMIN_TOKEN is the admin listener's bearer token. LEGO_PROXY_ENGINE_KEY is vLLM's API key, if it has one.
    """

    engine: tuple[str, ...]
    """URLs of vLLM replicas."""
    model: str
    """Hub name or folder of the model's tokenizer."""
    store: Path = Path("rollouts")
    """Folder for journals."""
    port: int = 8100
    """Port for harnesses; 0 picks a free one."""
    admin_port: int = 8101
    """Port for the trainer; 0 picks a free one."""
    host: str = "127.0.0.1"
    """Address for harnesses."""
    admin_host: str = "127.0.0.1"
    """Address for the trainer."""
    public_url: str | None = None
    """How harnesses reach the proxy, if not at its host and port."""
    renderer: str = "auto"
    """auto, template, or a model family such as qwen3.5."""
    template_options: str = "{}"
    """The chat template's switches, as a JSON object."""
    served_model: str | None = None
    """Model name or LoRA adapter to ask vLLM for."""
    history: HistoryMode = "restore"
    """Whether a turn that the harness rewrote gets its sampled tokens back."""
    max_requests: int = 256
    """Requests running at once on each replica."""
    defaults: Annotated[RolloutSettings, tyro.conf.arg(name="")] = field(default_factory=RolloutSettings)
    """Settings for a rollout that is opened without its own."""


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would announce that torch is absent
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # one text at a time: its thread pool would only spin
    try:
        options = tyro.extras.subcommand_cli_from_dict({"serve": Serve}, prog="lego-proxy")
        token = os.environ.get("LEGO_PROXY_ADMIN_TOKEN", "")
        if not token.strip():
            raise ValueError("LEGO_PROXY_ADMIN_TOKEN is not set; set it to a secret that only the trainer knows.")
        _allow_more_connections()
        # To load a tokenizer, transformers would import any torch that it finds: most of the start's time and memory.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        with _exclusive(options.store):
            uvloop.run(_serve(options, token))
    except (ValueError, OverflowError, OSError) as error:
        sys.exit(f"lego-proxy: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


async def _serve(options: Serve, token: str) -> None:
    try:
        switches = msgspec.json.decode(options.template_options, type=dict)
    except msgspec.DecodeError as error:
        raise ValueError(f"--template-options must be a JSON object: {error}") from None
    async with AsyncExitStack() as stack:
        key = os.environ.get("LEGO_PROXY_ENGINE_KEY")
        replicas = [VllmEngine(url, model=options.served_model, api_key=key) for url in options.engine]
        for replica in replicas:
            await stack.enter_async_context(replica)
        pool = EnginePool(replicas, max_requests=options.max_requests)
        proxy = Proxy(pool, load_format(options.model, options.renderer, switches), options.store, options.history)
        address = await stack.enter_async_context(
            proxy.listen(options.host, options.port, public_url=options.public_url)
        )
        admin = Admin(proxy, token, options.defaults)
        admin_address = await stack.enter_async_context(admin.listen(options.admin_host, options.admin_port))
        stopped = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        print(f"lego-proxy: harnesses at {url_of(address)}, admin at {url_of(admin_address)}", flush=True)
        await stopped.wait()


@contextmanager
def _exclusive(store: Path) -> Iterator[None]:
    """Two proxies that resumed the same rollout would write over each other's entries."""
    store.mkdir(parents=True, exist_ok=True)
    with (store / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"Another lego-proxy is using {store}; stop it or choose another --store.") from None
        yield


def _allow_more_connections() -> None:
    """Each running call holds two sockets, and the usual soft limit is 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
