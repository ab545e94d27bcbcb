"""Each failure of the playbook is staged, and `status` names it and nothing else."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from stored_runs import ANSWER, RunWriter, tool

from lego_trainer.review.run import StoredRun
from lego_trainer.review.status import status


def alarms(path):
    return {alarm["name"]: alarm["evidence"] for alarm in status(StoredRun(path))["alarms"]}


def test_a_sick_run_of_the_real_trainer(coin, lego_rl, tmp_path):
    """The harness crashes on task a, and never fixes the others. Weight decay makes each lagging token stale."""
    project = shutil.copytree(coin.config.parent, tmp_path / "project")
    shutil.copytree(project / "train/a", project / "validation/e")
    config = (
        coin.config.read_text()
        .replace("UP = True", "UP = 0")
        .replace('PAUSE = "0.02"', 'PAUSE = "0", TASK = "{instruction}"')
    )
    coin.config = project / "run.toml"
    coin.config.write_text(config.replace("for text in", "assert 'train/a' not in os.environ['TASK']\\nfor text in"))
    options = {"learner.lr": 0.5, "learner.weight_decay": 1, "loss.kl_coefficient": 0.1, "loop.max_failure_share": 0.9}
    coin.start("--rollout.attempts=1", *(f"--{key}={value}" for key, value in options.items())).until_steps(4)
    coin.process.send_signal(signal.SIGSTOP)
    found = alarms(coin.out)
    assert found.keys() == {"infrastructure", "agreement", "no_signal", "validation_coverage"}, found
    assert "nothing_sampled, such as one on" in found["infrastructure"]
    assert "scored 2 of 4 rollouts, on 1 of 2 tasks" in found["validation_coverage"]
    for path in coin.out.iterdir():  # As if it had hung an hour ago.
        os.utime(path, (path.stat().st_mtime - 3600,) * 2)
    printed = lego_rl("status", coin.out).stdout
    assert (
        printed.startswith("Running at step") and "ALARM stall: The trainer is alive" in printed and "1 h 00" in printed
    )
    coin.process.kill()
    coin.process.wait()
    assert status(StoredRun(coin.out))["state"] == "stopped" and "stall" not in alarms(coin.out)


SILENT = [(ANSWER, "")]
STAGED = {
    "healthy": ({}, set()),
    "the policy has learned its tasks": ({"rewards": (1, 1)}, set()),
    "the policy stops calling tools": ({"turns": SILENT}, {"tool_calls"}),
    "the policy makes one call and gives up": ({"turns": [tool("terminal", command="ls"), *SILENT]}, {"tool_calls"}),
    "sandboxes begin to fail": ({"rewards": (1, 0, None)}, {"infrastructure"}),
    "the grader fails everything": ({"rewards": (0, 0)}, {"no_signal"}),
    "routes are shifted": ({"pearson": 0.75}, {"agreement"}),
    "routes are lost": ({"route_coverage": 0.24}, {"routes"}),
    "the gradient overflows": ({"skipped_updates": 1, "grad_norm": None}, {"gradient"}),
    "validation runs out of time": ({"val_rollouts": 500, "val_scored": 170}, {"validation_coverage"}),
}


@pytest.mark.parametrize("case", STAGED)
def test_a_healthy_run_that_turns(case, tmp_path):
    change, expected = STAGED[case]
    RunWriter(tmp_path).steps(range(1, 9)).steps(range(9, 17), **change)
    assert alarms(tmp_path).keys() == expected


@pytest.mark.parametrize(
    ("config", "steps", "expected"),
    [
        ({}, {"turns": SILENT}, {"tool_calls"}),
        ({}, {"rewards": (1, 1)}, {"no_signal"}),
        ({"algorithm": "rlef"}, {"rewards": (0,), "grad_norm": 0}, set()),
    ],
)
def test_a_run_that_is_so_from_its_first_step(config, steps, expected, tmp_path):
    RunWriter(tmp_path, **config).steps(range(1, 4), **steps)
    assert alarms(tmp_path).keys() == expected


def test_the_time_left_counts_the_validations_to_come(tmp_path):
    RunWriter(tmp_path, steps=25, validation={"every": 10}).steps(range(1, 11), val_seconds=1000)
    assert status(StoredRun(tmp_path))["seconds_left"] == 15 * 60 + 2 * 1000


def test_half_a_line_breaks_nothing_and_a_sandbox_cannot_steer_the_terminal(lego_rl, tmp_path):
    writer = RunWriter(tmp_path).steps([1])
    for member in range(4):
        writer.rollout(f"train-000002-{member:02}", None, task="a\nALARM forged", error="\x1b[2Jgone")
    for name in ("metrics.jsonl", "rollouts.jsonl"):
        with open(tmp_path / name, "a") as file:
            file.write('{"step": 2, "reward": 1}')
    printed = lego_rl("status", tmp_path).stdout
    assert "step 1 of 10" in printed and "\\x1b[2Jgone" in printed and printed.count("\nALARM") == 1


def test_reading_a_run_loads_no_model_library(tmp_path):
    RunWriter(tmp_path / "run").steps([1]).save_tokenizer()
    code = """
import json, sys, lego_trainer.dashboard.server
from lego_trainer.cli import main
main(["status", "run"]), main(["export", "run", "--atif", "a", "--dashboard", "b"])
print(json.dumps(list(sys.modules)))"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "No alarms." in printed and not {"torch", "transformers", "ray"} & {*json.loads(printed.splitlines()[-1])}


@pytest.mark.parametrize(
    ("content", "message"), [(None, "is not a run"), ("{", "damaged run.json"), ('{"format": 99}', "upgrade")]
)
def test_a_folder_that_cannot_be_read_is_one_line(lego_rl, tmp_path, content, message):
    if content:
        (tmp_path / "run.json").write_text(content)
    done = lego_rl("status", tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1) and message in done.stderr
