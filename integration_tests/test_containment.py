"""What a rollout can reach, and what a killed trainer leaves. Every target is one that the test set up."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from lego_data import read_task
from lego_proxy import Admin, Proxy, ScriptedEngine, load_format
from lego_sandbox import Launch
from lego_trainer.config import SandboxConfig
from lego_trainer.errors import SetupError
from lego_trainer.rollouts.sandboxes import Sandboxes
from lego_trainer.rollouts.trial import Trials

MODEL, IMAGE = "HuggingFaceTB/SmolLM2-135M-Instruct", os.environ.get("LEGO_TEST_IMAGE")
NEEDS_DOCKER = pytest.mark.skipif(not IMAGE, reason="needs Docker, and LEGO_TEST_IMAGE")
BACKENDS = ["local", pytest.param("docker", marks=NEEDS_DOCKER)]
PROBE = """
import json, os, sys, urllib.error, urllib.request
targets, secret_file = json.load(sys.stdin)
found = {"host file": os.path.exists(secret_file)}
for name, (url, key) in targets.items():
    body = json.dumps({"messages": [{"role": "user", "content": "hi"}]}).encode()
    request = urllib.request.Request(url, body, {"Authorization": "Bearer " + key})
    try:
        found[name] = urllib.request.urlopen(request).status
    except urllib.error.HTTPError as error:
        found[name] = error.code
    except urllib.error.URLError as error:
        found[name] = type(error.reason).__name__
print(json.dumps(found))
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rollout_reaches_its_own_endpoint_and_nothing_else_even_with_the_keys(backend, demo_tasks, tmp_path):
    (tmp_path / "secret").write_text("x")
    chat_format, chat = load_format(MODEL), "/v1/chat/completions"
    proxy = Proxy(ScriptedEngine(lambda _: "hello", chat_format), chat_format)

    async def main(listener):
        async with (
            Sandboxes(SandboxConfig(backend=backend, image=IMAGE)) as sandboxes,
            Admin(proxy, "admin-token-0123456789").listen() as admin,
            proxy.open_private("own") as (own, address),
            proxy.open_private("other") as (other, _),
        ):
            targets = {
                "own": (own.base_url + chat, own.api_key),
                "other": (other.base_url + chat, other.api_key),
                "other, by our port": (own.base_url.replace("/own", "/other") + chat, other.api_key),
                "admin": (f"http://127.0.0.1:{admin[1]}/rollouts", "admin-token-0123456789"),
                "listener": (f"http://127.0.0.1:{listener.getsockname()[1]}/", ""),
            }
            launch = Launch(["python3", "-c", PROBE], stdin=json.dumps([targets, str(tmp_path / "secret")]).encode())
            return await Trials(sandboxes).attempt(read_task(demo_tasks / "train/operator-add"), launch, address)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        found = json.loads(asyncio.run(main(listener)).result.output)
    refused = dict.fromkeys(["other", "admin", "listener"], "ConnectionRefusedError")
    assert found == {"own": 200, "other, by our port": 401, "host file": False, **refused}


def test_a_task_never_falls_back_to_a_sandbox_that_it_did_not_declare(demo_tasks):
    task = replace(read_task(demo_tasks / "train/operator-add"), python_only=False)
    with pytest.raises(SetupError, match="does not declare"):
        Sandboxes(SandboxConfig(backend="local")).spec(task)
    with pytest.raises(SetupError, match="no environment/Dockerfile"):
        Sandboxes().spec(replace(task, image=None))
    with pytest.raises(SetupError, match=r"sandbox\.firewalled"):
        Sandboxes(SandboxConfig(network="tests"), exposed=True).spec(task)
    assert Sandboxes().spec(task).image == task.path / "environment"
    assert [Sandboxes(SandboxConfig(network=n)).spec(task).network for n in ("none", "tests")] == [False, True]


def sleepers():
    count = 0
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            count += path.read_bytes() == b"sleep\x007654329\x00"
    return count


@NEEDS_DOCKER
def test_a_restart_after_kill_9_leaves_no_container_process_or_mount(demo_tasks, tmp_path, lego_rl):
    (tmp_path / "run.toml").write_text(f"""
        model.name = "{MODEL}"
        tasks.train = "{demo_tasks}/train/operator-add"
        rollout.harness = "idle"
        harnesses.idle.command = ["sleep", "7654329"]
        loop = {{ groups_per_step = 1, group_size = 3, max_lag = 0 }}
        sandbox = {{ backend = "docker", image = "{IMAGE}", cache = "cache" }}
    """)

    def containers():
        listing = subprocess.run(["docker", "ps", "-a", "--format", "{{.Labels}}"], capture_output=True, text=True)
        return listing.stdout.count(str(tmp_path))

    with subprocess.Popen([Path(sys.executable).with_name("lego-rl"), "train", tmp_path / "run.toml"]) as trainer:
        while sleepers() < 3 and trainer.poll() is None:
            time.sleep(0.05)
        trainer.kill()
    assert containers() >= 3
    restart = lego_rl("train", tmp_path / "run.toml", "--steps", 0)
    assert restart.returncode == 0, restart.stderr
    assert (containers(), sleepers(), list(tmp_path.glob("cache/docker/*/"))) == (0, 0, [])
    assert str(tmp_path) not in Path("/proc/mounts").read_text()
