import asyncio

import pytest

from lego_trainer.config import RunConfig
from lego_trainer.errors import SetupError
from lego_trainer.storage.store import open_run
from lego_trainer.training.buffer import Progress


def config(out, **changes):
    return RunConfig(out=out, **{"model": {"name": "m"}, "tasks": {"train": "t"}} | changes)


async def save(folder, progress, weights):
    async with folder.new_checkpoint(progress) as path:
        (path / "learner.pt").write_text(weights)


def test_a_resume_goes_back_to_the_last_whole_checkpoint(tmp_path):
    with open_run(config(tmp_path)) as folder:
        for step in range(4):
            folder.add_metrics({"step": step})
        for step in (1, 2):
            asyncio.run(save(folder, Progress(step, 9, [7]), f"weights {step}"))
        with pytest.raises(TypeError):
            asyncio.run(save(folder, Progress(3), None))
        for name in ("metrics.jsonl", "rollouts.jsonl"):
            with open(tmp_path / name, "a") as file:
                file.write('{"half a li')
    with open_run(config(tmp_path)) as folder:
        progress, path = folder.latest_checkpoint()
        assert (progress, (path / "learner.pt").read_text()) == (Progress(2, 9, [7]), "weights 2")
        assert folder.metrics() == [{"step": step} for step in range(3)]
        assert (tmp_path / "rollouts.jsonl").read_text() == ""
        assert folder.rollout_id("train-1") == "train-1.2"
    assert not (tmp_path / "checkpoints/step-000001").exists()


def test_a_folder_that_is_busy_or_holds_something_else_is_refused(tmp_path):
    def refused(message, out, **changes):
        with pytest.raises(SetupError, match=message), open_run(config(out, **changes)):
            pass

    with open_run(config(tmp_path / "run")):
        refused("another trainer", tmp_path / "run")
    refused("with seed 0, not 1", tmp_path / "run", seed=1)
    refused("with model 'm', not 'n'", tmp_path / "run", model={"name": "n"})
    (tmp_path / "run/run.json").write_text('{"format": 2}')
    refused("newer lego-rl", tmp_path / "run")
    (tmp_path / "model").mkdir()
    refused("holds model, which a run would overwrite", tmp_path)
