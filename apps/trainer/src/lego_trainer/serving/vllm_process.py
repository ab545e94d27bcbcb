"""Starts one vLLM server with the options that exact training needs. It ends with the process that started it."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ..config import RunConfig
from ..errors import SetupError
from ..workers.hosting import WorkerLostError
from .control import Control

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


@dataclass(frozen=True)
class ServerPlan:
    """What the learner and the placement decide about a server."""

    sync: str
    dtype: str
    routes: bool
    gpu_share: float | None
    """None without a GPU."""
    host: str = "127.0.0.1"
    gpus: str | None = None
    """CUDA_VISIBLE_DEVICES, where Ray has not set it."""


def server_command(config: RunConfig, plan: ServerPlan, port: int) -> tuple[list[str], dict[str, str]]:
    settings = config.vllm
    options: dict[str, object] = {
        "model": config.model.name,
        "host": plan.host,
        "port": port,
        "dtype": plan.dtype,
        "max-model-len": config.rollout.max_context_tokens,
        "tensor-parallel-size": settings.tensor_parallel,
        "generation-config": "vllm",  # Or the model's own top-k and length cap would apply.
        "logprobs-mode": "processed_logprobs",  # After temperature.
    }
    flags = ["enable-scale-out", "enable-prefix-caching", "disable-uvicorn-access-log"]
    # The learner has no vision tower, and vLLM refuses new weights that lack any which it has loaded.
    flags += ["language-model-only", *["enable-return-routed-experts"] * plan.routes]
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": plan.host}
    if plan.host == "127.0.0.1":
        env["GLOO_SOCKET_IFNAME"] = env["NCCL_SOCKET_IFNAME"] = "lo"
    if plan.gpu_share:
        options["gpu-memory-utilization"] = plan.gpu_share
    else:  # On a CPU, vLLM 0.32 dies when it splits the prompt of a request that has a seed.
        flags.append("no-enable-chunked-prefill")
        options["max-num-batched-tokens"] = max(config.rollout.max_context_tokens, 2048)
    if plan.gpus:
        env["CUDA_VISIBLE_DEVICES"] = plan.gpus
    if plan.sync == "nccl":
        options["weight-transfer-config"] = json.dumps({"backend": "nccl"})
    if plan.sync == "lora":
        flags.append("enable-lora")
        options["max-lora-rank"] = next((r for r in _LORA_RANKS if r >= config.model.lora_rank), _LORA_RANKS[-1])
        options["max-loras"] = 2  # Running requests finish on the adapter that they began with.
        env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    program = settings.command or (sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry")
    words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return [*program, *words, *(f"--{flag}" for flag in flags), *settings.args], env


@dataclass(frozen=True)
class VllmProcess:
    url: str

    async def address(self) -> str:
        return self.url


@asynccontextmanager
async def run_vllm(config: RunConfig, plan: ServerPlan, number: int) -> AsyncIterator[VllmProcess]:
    """Its log goes to the run folder if this node has that, and otherwise to the temporary folder."""
    if not config.vllm.command and not find_spec("vllm"):
        raise SetupError("vLLM is not installed; add the vllm extra, or set vllm.command or vllm.urls")
    with socket.create_server((plan.host, 0)) as free:
        port = free.getsockname()[1]
    argv, env = server_command(config, plan, port)
    log = config.out / f"vllm-{number}.log" if config.out.is_dir() else Path(tempfile.mkdtemp(), "vllm.log")
    with open(log, "ab") as output:
        process = await asyncio.create_subprocess_exec(
            *("setpriv", "--pdeathsig", "TERM", *argv),
            env=os.environ | env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        await _until_ready(control := Control(f"http://{plan.host}:{port}", 10), process, log, config.vllm.timeout)
        yield VllmProcess(control.url)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its workers too: they hold the GPUs.
        await process.wait()


async def _until_ready(control: Control, process: asyncio.subprocess.Process, log: Path, timeout: float) -> None:
    deadline = asyncio.get_running_loop().time() + timeout
    while process.returncode is None and asyncio.get_running_loop().time() < deadline:
        with suppress(WorkerLostError):
            await control.get("/health", 10)
            return
        await asyncio.sleep(0.2)
    ending = "has exited" if process.returncode is not None else f"is not ready after vllm.timeout, {timeout:g} s"
    raise SetupError(f"vLLM {ending}; {log} ends with: {log.read_text(errors='replace').strip()[-600:]}")
