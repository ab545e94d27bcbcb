import asyncio
from types import SimpleNamespace

import pytest

from lego_data import write_task
from lego_trainer.config import RunConfig
from lego_trainer.errors import RunError
from lego_trainer.rollouts.rollout import Rollout
from lego_trainer.rollouts.termination import Termination
from lego_trainer.storage.store import open_run
from lego_trainer.training.collector import Collector
from lego_trainer.training.health import Health
from lego_verifier import Verdict

FILES = {"repository": {"a.py": ""}, "fix": {}, "hidden_tests": {"test_a.py": ""}, "fail_to_pass": ["test_a.py::t"]}


@pytest.fixture
def collect(tmp_path):
    tasks = [write_task(tmp_path / name, instruction="-", timeout=10, **FILES) for name in "ab"]
    settings = {"model": {"name": "m"}, "tasks": {"train": tmp_path}, "loop": {"group_size": 2}}
    config = RunConfig.model_validate(settings | {"out": tmp_path / "run", "validation": {"timeout": 0.2}})
    with open_run(config) as folder:
        quiet = SimpleNamespace(rollout_done=bool, validating=bool)
        yield lambda roll_out: Collector(config, tasks, roll_out, Health(config, str), folder, quiet)


def solved(job):
    return Rollout(job, Termination.COMPLETED, verdict=Verdict(1.0, ""))


def test_one_rollout_hangs_and_validation_still_ends_with_its_coverage(collect):
    async def roll_out(job):
        assert (job.validation, job.temperature, job.task.agent_timeout) == (True, 0.7, 20)
        await asyncio.sleep(1000 * (job.task.id == "b"))
        return solved(job)

    metrics = asyncio.run(collect(roll_out).validate(5))
    assert (metrics["val_reward"], metrics["val_scored_tasks"], metrics["val_tasks"]) == (1, 1, 2)
    assert metrics["val_terminations"] == {"completed": 1, "unfinished": 1}


def test_a_failure_of_ours_is_tried_again_and_a_0_is_not(collect):
    tried = []

    async def roll_out(job):
        tried.append(job.id)
        if job.id.endswith("-00"):
            return Rollout(job, Termination.TIME_LIMIT, verdict=Verdict(0.0, ""))
        return Rollout(job, Termination.WORKER_LOST)

    collector = collect(roll_out)
    group = asyncio.run(collector.group(4, collector.validation_tasks[0]))
    assert [rollout.reward for rollout in group.rollouts] == [0, None]
    assert tried == ["train-000004-00", "train-000004-01", "train-000004-01-try2", "train-000004-01-try3"]


def test_only_the_first_validation_stops_a_run_by_scoring_nothing(collect):
    async def roll_out(job):
        return Rollout(job, Termination.SETUP_FAILED, error="no image")

    assert asyncio.run(collect(roll_out).validate(10))["val_reward"] is None
    with pytest.raises(RunError, match=r"none of 2 .* no image"):
        asyncio.run(collect(roll_out).validate(0))
