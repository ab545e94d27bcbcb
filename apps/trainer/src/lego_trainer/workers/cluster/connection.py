"""Starts a Ray that only this machine's user can reach, or joins one."""

import logging
import os
import secrets
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...config import RunConfig
from ...errors import SetupError


@contextmanager
def connect(config: RunConfig) -> Iterator[None]:
    """Call it on the main thread: a local Ray's processes end with the thread that started them."""
    local = config.ray.address == "local"
    if "://" in str(config.ray.address):  # Ray Client: the driver would be on no node, and the run folder with it.
        raise SetupError(f"ray.address is {config.ray.address}; run this on a node of the cluster, with auto")
    # Ray reads these when it is imported. Under `uv run` it would upload the current folder to every node.
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    if local:
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too, this keeps it on loopback.
    import ray

    # On one machine the workers share its cores, however few.
    bundles = config.learner.ranks + max(config.ray.engines, config.vllm.replicas)
    own: dict[str, Any] = {"num_cpus": max(os.cpu_count() or 1, bundles), "include_dashboard": False} if local else {}
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(config.ray.address, logging_level=logging.ERROR, **own)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise SetupError(
            f"cannot join Ray at {config.ray.address} ({error}); run this on one of its nodes, with its RAY_AUTH_MODE "
            "and RAY_AUTH_TOKEN, or set ray.address to local"
        ) from error
    finally:
        signal.signal(signal.SIGTERM, handler)  # Ray's own would skip the last checkpoint.
    try:
        yield
    finally:
        ray.shutdown()
