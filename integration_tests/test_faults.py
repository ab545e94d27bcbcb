"""The trainer in one process, killed, stopped, starved and stalled."""

import asyncio
import os
import random
import re
import signal
import subprocess
import time

import psutil
import pytest

from lego_trainer.config import load_config
from lego_trainer.rollouts.rollout import Rollout, RolloutWorker
from lego_trainer.rollouts.termination import Termination
from lego_trainer.training.train import train


def sandbox_processes(parent):
    found = []
    for process in psutil.Process(parent).children(recursive=True):
        try:
            found += [process] if "jail.zygote" in process.cmdline() else []
        except psutil.Error:
            continue
    return found


def kill_all(processes):
    for process in processes:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            continue


def test_kills_at_random_moments_and_in_mid_checkpoint_lose_nothing(coin):
    rng, stored, options = random.Random(7), [], ("--loop.keep_checkpoints", 2, "--loop.max_failure_share", 0.9)
    coin.start(*options, "--steps", 1000).until_steps(1)
    for _ in range(3):  # Sandboxes, and the process that forks them.
        time.sleep(rng.random() / 10)
        kill_all(rng.sample(found := sandbox_processes(coin.process.pid), len(found) // 2))
    kill_all(sandbox_processes(coin.process.pid))
    coin.until_steps(2)
    time.sleep(rng.random() / 4)
    coin.process.kill()
    stored += coin.finish(-signal.SIGKILL).rollouts

    coin.start(*options, "--steps", 1000).until_steps(1)
    coin.until(lambda: list(coin.out.glob("checkpoints/*.partial/progress.json")))
    coin.process.kill()
    stored += coin.finish(-signal.SIGKILL).rollouts

    last = len(coin.metrics) + 3
    coin.start(*options, "--steps", last).finish().check(last, stored)
    assert {"setup_failed", "grader_failed"} & {rollout["termination"] for rollout in stored}
    assert sorted(int(path.name[5:]) for path in coin.out.glob("checkpoints/*")) == [(last - 1) // 2 * 2, last]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_keeps_every_finished_step(coin, stop):
    coin.start("--steps", 1000, "--loop.checkpoint_every", 1000).until_steps(2)
    assert "another trainer" in subprocess.run(coin.process.args, capture_output=True, text=True).stderr
    time.sleep(random.Random(stop).random() / 4)
    coin.process.send_signal(stop)
    reached = coin.finish(130).metrics[-1]["step"]
    (checkpoint,) = coin.out.glob("checkpoints/*")
    assert int(checkpoint.name[5:]) in (reached, reached + 1) and "Traceback" not in coin.log


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_full_disk_stops_the_run_and_freeing_it_lets_the_run_go_on(coin, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], check=True)
    try:
        coin.out = tmp_path / "link"
        (disk / "run").mkdir()
        coin.out.symlink_to(disk / "run")
        coin.start("--steps", 1000).until_steps(3)
        time.sleep(random.Random(1).random() / 4)
        with open(disk / "ballast", "wb", buffering=0) as ballast:
            while coin.process.poll() is None:  # What the trainer frees is taken too.
                try:
                    ballast.write(bytes(1 << 20))
                except OSError:
                    time.sleep(0.01)
        stored = coin.finish(1).rollouts
        assert "No space left" in coin.log and "Traceback" not in coin.log
        (disk / "ballast").unlink()
        steps = len(coin.metrics) + 3
        coin.start("--steps", steps).finish().check(steps, stored)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize(
    ("options", "diagnosis"),
    [
        (["--harnesses.coin.env.PAUSE", 1000, "--loop.stall_timeout", 1], "stalled: .* 8 rollouts run .* train-0"),
        (["--harnesses.coin.env.KEY", "wrong"], "8 of the last 8 rollouts could not be scored.* nothing_sampled"),
    ],
    ids=["stall", "failures"],
)
def test_a_run_that_gets_nowhere_ends_with_a_diagnosis(coin, tmp_path, options, diagnosis):
    toml = coin.config.read_text().replace(', validation = "validation"', "")
    coin.config = coin.config.with_name(f"{tmp_path.name}.toml")
    coin.config.write_text(toml)
    assert re.search(diagnosis, coin.start(*options).finish(1).log.splitlines()[-1])


def test_a_step_with_no_reward_at_all_does_not_end_a_healthy_run(coin, monkeypatch):
    run = RolloutWorker.run

    async def fail_the_third_step(self, job):
        broken = job.id.startswith(("train-000004", "train-000005"))
        return Rollout(job, Termination.SETUP_FAILED, error="no image") if broken else await run(self, job)

    monkeypatch.setattr(RolloutWorker, "run", fail_the_third_step)
    asyncio.run(train(load_config(coin.config, {"out": coin.out, "steps": 4, "loop.max_lag": 0})))
    coin.check(4)
    assert [m["scored"] for m in coin.metrics[1:]] == [8, 8, 0, 8] and coin.metrics[3]["reward"] is None
