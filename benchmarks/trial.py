# /// script
# requires-python = ">=3.11"
# dependencies = ["lego-trainer"]
# ///
"""Whole oracle trials, ours against Harbor's, on one Docker daemon with one task, image and concurrency.

A trial starts a sandbox, applies the reference fix, runs two pytest tests and tears down. Ours grades in a second,
fresh sandbox, with no verdict cache; Harbor grades in the agent's container, which is its default and its faster mode.
Harbor's time is that of its job, without the start of its command. Ours includes opening and closing the back end.
It needs Docker with Compose, and LEGO_TEST_IMAGE: an image with bash, Python and pytest.
"""

import argparse
import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from lego_data import read_task, write_task
from lego_trainer.config import SandboxConfig
from lego_trainer.rollouts.sandboxes import Sandboxes
from lego_trainer.rollouts.trial import Trials
from lego_trainer.tasks.grade import script_launch

HARBOR = ["uv", "tool", "run", "--python", ">=3.12", "--from", "harbor==0.26.0", "harbor"]
TESTS = "from calc import add\ndef test_add(): assert add(1, 2) == 3\ndef test_zero(): assert add(0, 0) == 0\n"


def make_task(folder, base):
    bug, fix = ({"calc.py": f"def add(a, b):\n    return a {operator} b\n"} for operator in "-+")
    lists = {"fail_to_pass": ["test_calc.py::test_add"], "pass_to_pass": ["test_calc.py::test_zero"]}
    write_task(folder, instruction="Fix it.", repository=bug, fix=fix, hidden_tests={"test_calc.py": TESTS}, **lists)
    # Without this signal, each of Harbor's containers sits out a ten-second grace period.
    (folder / "environment/Dockerfile").write_text(f"FROM {base}\nSTOPSIGNAL SIGKILL\nWORKDIR /app\nCOPY repo/ .\n")
    subprocess.run(
        ["docker", "build", "-qt", "lego-bench-trial", folder / "environment"], check=True, stdout=sys.stderr
    )
    local = shutil.copytree(folder, folder.with_name("local"))
    shutil.rmtree(folder / "environment")
    (folder / "environment").mkdir()
    (folder / "task.toml").write_text('[environment]\ndocker_image = "lego-bench-trial"\nworkdir = "/app"\n')
    # Like ours, Harbor's containers get no network, which saves it a bridge per trial.
    offline = shutil.copytree(folder, folder.with_name("offline"))
    (offline / "environment/docker-compose.yaml").write_text("services:\n  main:\n    network_mode: none\n")
    return folder, local, offline


async def ours(folder, count, concurrency):
    task, slots = read_task(folder), asyncio.Semaphore(concurrency)

    async def trial():
        trials = Trials(sandboxes)  # A new one remembers no verdict.
        async with slots, sandboxes.expect_tests(task):
            attempt = await trials.attempt(task, script_launch(task.solution()))
            return (await trials.grade(task, attempt.changes)).reward

    began = time.perf_counter()
    async with Sandboxes(SandboxConfig()) as sandboxes:
        rewards = await asyncio.gather(*(trial() for _ in range(count)))
    assert rewards == [1] * count, rewards
    return time.perf_counter() - began


def harbor(folder, count, concurrency):
    jobs = Path(tempfile.mkdtemp(dir=folder.parent))
    options = ["-p", folder, "-a", "oracle", "-k", count, "-n", concurrency, "-o", jobs, "-q", "-y", "--no-delete"]
    env = {**os.environ, "HARBOR_TELEMETRY": "0"}
    subprocess.run([*HARBOR, "run", *map(str, options)], check=True, env=env, stdout=sys.stderr)
    assert [path.read_text().strip() for path in jobs.glob("*/*/verifier/reward.txt")] == ["1"] * count
    job = json.loads(next(jobs.glob("*/result.json")).read_text())
    return (datetime.fromisoformat(job["finished_at"]) - datetime.fromisoformat(job["started_at"])).total_seconds()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--concurrency", type=int, default=4)
    args = parser.parse_args()
    base = os.environ.get("LEGO_TEST_IMAGE") or sys.exit("set LEGO_TEST_IMAGE to an image with bash, Python and pytest")
    with tempfile.TemporaryDirectory() as scratch:
        docker, local, offline = make_task(Path(scratch, "docker"), base)
        sides = {
            "docker": lambda count: asyncio.run(ours(docker, count, args.concurrency)),
            "local": lambda count: asyncio.run(ours(local, count, args.concurrency)),
            "harbor": lambda count: harbor(offline, count, args.concurrency),
        }
        for side in sides.values():
            side(1)
        seconds = {name: round(side(args.trials), 2) for name, side in sides.items()}
    ratios = {"ratio": seconds["harbor"] / seconds["docker"], "local_ratio": seconds["harbor"] / seconds["local"]}
    print(json.dumps({**vars(args), "seconds": seconds, **{name: round(r, 2) for name, r in ratios.items()}}))


if __name__ == "__main__":
    main()
