"""The checks on what the run takes from its machines: ports, an engine, memory and disk."""

import os
import shutil
import socket
from importlib.util import find_spec
from urllib.parse import urlsplit

import numpy as np

from lego_proxy import EngineError, GenerateRequest, VllmEngine

from ..process import allow_open_files
from .subject import SkipError, Subject, needs

_CHECKPOINT_BYTES, _EXPORT_BYTES = 12, 4
"""For each trained parameter: a float32 weight with AdamW's two moments, and the weight alone."""


async def ports(run: Subject) -> str:
    """Each of the run's own listeners takes a free port, so only a fixed one can clash."""
    config = run.config
    socket.create_server(("127.0.0.1", 0)).close()
    if not config.ray.address:
        allow_open_files(config.rollout.concurrency)
    if fixed := [word for word in config.vllm.args if word.partition("=")[0] in ("--port", "--host")]:
        run.note("problem", f"vllm.args has {fixed[0]}, but the trainer chooses where a server listens; remove it")
    if run.on_cluster and config.ray.address != "auto":
        try:
            address = urlsplit("//" + str(config.ray.address).rpartition("//")[2])
            socket.create_connection((address.hostname, address.port or 6379), timeout=10).close()
        except (OSError, ValueError) as error:
            run.note("problem", f"cannot join Ray at {config.ray.address} ({error}); start it, or correct ray.address")
    return "free ports on loopback" + ", and Ray answers" * (run.on_cluster and config.ray.address != "auto")


async def engine(run: Subject) -> str:
    settings = run.config.vllm
    for url in settings.urls:
        with run.noting():
            await _ask_server(run, url)
    if not run.on_cluster:
        with run.noting():
            _count_gpus(run)
        if settings.replicas and not (shutil.which(settings.command[0]) if settings.command else find_spec("vllm")):
            missing = (
                f"vllm.command, {settings.command[0]}, is no program" if settings.command else "vLLM is not installed"
            )
            run.note("problem", f"{missing}; add the vllm extra, or set vllm.command or vllm.urls")
    if settings.replicas and run.shapes and run.shapes.config.num_attention_heads % settings.tensor_parallel:
        heads = run.shapes.config.num_attention_heads
        run.note("problem", f"the model has {heads} attention heads; set vllm.tensor_parallel to a divisor of that")
    if settings.urls:
        return f"{len(settings.urls)} vLLM servers answer"
    return f"{settings.replicas} vLLM servers, which the run starts" if settings.replicas else "embedded"


async def memory(run: Subject) -> str:
    from ..learner.memory import MORE_ROOM, estimate_memory

    needs(run.shapes, "the model")
    if run.on_cluster:
        raise SkipError(f"the learner is on the cluster. With 80 GB GPUs, {estimate_memory(run.config, 80 * 10**9)}")
    estimate, context = estimate_memory(run.config), run.config.rollout.max_context_tokens
    if estimate.fixed > estimate.capacity:
        run.note("problem", f"the model does not fit the learner: {estimate}; {MORE_ROOM}")
    elif context > estimate.tokens(estimate.fastest(context)):
        run.note("warning", f"a context of {context:,} tokens may not fit the learner: {estimate}; {MORE_ROOM}")
    return str(estimate)


async def disk(run: Subject) -> str:
    config = run.config
    trained = sum(parameter.numel() for parameter in needs(run.shapes, "the model").trained_parameters().values())
    one = trained * _CHECKPOINT_BYTES * (2 if config.algorithm == "rlef" else 1)
    # A new checkpoint is whole before an old one goes.
    at_once = min(-(-config.steps // config.loop.checkpoint_every), config.loop.keep_checkpoints + 1)
    held = sum(path.stat().st_size for path in config.out.glob("checkpoints/**/*.safetensors"))
    wanted = at_once * one + trained * _EXPORT_BYTES
    free = shutil.disk_usage(next(path for path in (config.out, *config.out.parents) if path.exists())).free
    figures = (
        f"checkpoints and the model take {wanted / 1e9:.1f} GB, besides rollouts, and {free / 1e9:.1f} GB are free"
    )
    if free + held < wanted:
        run.note("problem", f"{figures} under {config.out}; free some, lower loop.keep_checkpoints, or pass --out")
    return figures


def _count_gpus(run: Subject) -> None:
    import torch

    from ..policy import compute_device

    if compute_device(run.config.model).type == "cuda":
        vllm, gpus = run.config.vllm, torch.cuda.device_count()
        for key, wanted in (
            ("learner.ranks", run.config.learner.ranks),
            ("vllm.replicas", vllm.replicas * vllm.tensor_parallel),
        ):
            if wanted > gpus:
                run.note("problem", f"{key} needs {wanted} GPUs, and torch sees {gpus}; lower it")


async def _ask_server(run: Subject, url: str) -> None:
    from ..serving.vllm_sync import VllmReplica

    control = (await VllmReplica.connect(url, run.config)).control
    await control.label()  # Only a server that takes new weights has one.
    if not (run.sample and run.chat_format and run.shapes):
        return
    prompt = np.array(run.chat_format.encode("def add(a, b):"), np.int32)
    try:
        async with VllmEngine(control.url, api_key=os.environ.get("VLLM_API_KEY")) as client:
            reply = await client.generate(GenerateRequest("check", prompt, 4, 1.0, run.chat_format.stop_token_ids))
    except EngineError as error:
        run.note("problem", f"{url} does not sample: {error}")
        return
    if run.shapes.is_moe and run.config.learner.replay_routes and reply.routes is None:
        run.note("problem", f"{url} returns no expert routes; start it with --enable-return-routed-experts")
