"""The same run on Ray: one that the command starts, and a cluster on this machine that shrinks to two nodes."""

import asyncio
import os
import random
import secrets
import signal
import time
from contextlib import AsyncExitStack

import psutil
import pytest
from test_faults import kill_all, sandbox_processes

from lego_trainer.config import load_config
from lego_trainer.workers.cluster.connection import connect


def titled(title, parent):
    found = []
    for process in psutil.Process(parent).children(recursive=True):
        try:
            found += [process] if "".join(process.cmdline()).startswith(f"ray::{title}") else []
        except psutil.Error:
            continue
    return found


def test_a_local_ray_is_private_and_ends_with_the_trainer(coin):
    coin.start("--steps", 1000, "--ray.address", "local", "--loop.checkpoint_every", 1000, start_new_session=True)
    coin.until_steps(2)
    family = psutil.Process(coin.process.pid).children(recursive=True)
    addresses, modes = set(), set()
    for process in (psutil.Process(coin.process.pid), *family):
        try:
            if os.readlink(f"/proc/{process.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
                listening = [c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
                addresses |= {(process.name(), ip.removeprefix("::ffff:")) for ip in listening}
            modes |= {process.environ().get("RAY_AUTH_MODE")} if process.name() in ("gcs_server", "raylet") else set()
        except (psutil.Error, OSError):
            continue
    assert {ip for _, ip in addresses} == {"127.0.0.1"}, addresses
    assert modes == {"token"}
    os.killpg(coin.process.pid, signal.SIGINT)  # As a terminal sends it.
    assert list(coin.finish(130).out.glob("checkpoints/step-*/learner*")), coin.log
    _, alive = psutil.wait_procs(family, 30)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.fixture
def cluster(monkeypatch):
    settings = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_USAGE_STATS_ENABLED": "0"}
    # Ray is imported here, before the trainer can stop it from building a second environment under `uv run`.
    settings["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    for name, value in (settings | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}).items():
        monkeypatch.setenv(name, value)
    from ray.cluster_utils import Cluster

    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}
    nodes = Cluster()
    nodes.add_node(num_cpus=2, include_dashboard=False, object_store_memory=1 << 28, _system_config=quick)
    yield nodes
    nodes.shutdown()


def test_a_worker_on_a_joined_cluster_has_the_trainers_key_for_vllm(coin, cluster, monkeypatch):
    from lego_trainer.workers.cluster.actors import RayWorker  # It imports Ray, which must see the fixture's variables.

    class Reader(AsyncExitStack):
        async def key(self):
            return os.environ.get("VLLM_API_KEY")

    async def ask():
        return await (await RayWorker.start("reader", {}, Reader)).call("key")

    monkeypatch.setenv("VLLM_API_KEY", "set after the node began")
    with connect(load_config(coin.config, {"ray.address": cluster.address})):
        assert asyncio.run(ask()) == "set after the node began"


def test_a_cluster_with_two_ranks_survives_the_loss_of_each_part(coin, cluster):
    rng, me = random.Random(3), os.getpid()
    options = ["--ray.address", cluster.address, "--learner.ranks", 2, "--loop.max_failure_share", 0.9]
    second = cluster.add_node(num_cpus=1, object_store_memory=1 << 28)
    sandboxes_only = cluster.add_node(num_cpus=0, object_store_memory=1 << 28)
    coin.start("--steps", 1000, *options).until_steps(2)
    raylet = second.all_processes["raylet"][0].process.pid
    assert len(titled("LearnerRank", me)) == 2 and len(titled("RolloutWorker", raylet)) == 1
    for find in (sandbox_processes, lambda p: titled("RolloutWorker", p)[:1], lambda p: titled("EngineReplica", p)):
        time.sleep(rng.random() / 4)
        kill_all(find(me))
        coin.until_steps(3)
    assert "Rollout worker" in coin.log and "Engine replica 0 is lost" in coin.log
    coin.until(lambda: len(titled("RolloutWorker", me)) == 3)

    cluster.remove_node(sandboxes_only, allow_graceful=False)
    coin.until_steps(3)
    coin.until(lambda: len(titled("RolloutWorker", me)) == 3)

    vital = titled("LearnerRank", raylet)
    time.sleep(rng.random() / 4)
    cluster.remove_node(second, allow_graceful=False)
    cluster.add_node(num_cpus=1, object_store_memory=1 << 28)
    if not vital:  # The run goes on without that node, so the learner is lost by itself.
        coin.until_steps(3)
        kill_all(titled("LearnerRank1", me))
    stored = coin.finish(1).rollouts
    assert "learner rank" in coin.log.splitlines()[-1]
    steps = len(coin.metrics) + 3
    coin.start("--steps", steps, *options).finish().check(steps, stored)
    assert "worker_lost" in {rollout["termination"] for rollout in stored}
    assert all(m["pearson"] > 0.9999 for m in coin.metrics[1:] if m["lag"] == 0)
