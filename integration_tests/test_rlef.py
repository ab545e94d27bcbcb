"""An imported problem through the real harness, sandbox, proxy, verifier and learner, with scripted replies."""

import asyncio
import json

import pytest

from lego_data import import_records, read_rows, read_task
from lego_proxy import Proxy, ScriptedEngine, load_format
from lego_rlef import Action, next_action
from lego_sandbox import HARNESSES
from lego_trainer.config import RolloutConfig, load_config
from lego_trainer.learner import Episode, Learner, assign_credit
from lego_trainer.rollouts.agents import Agents
from lego_trainer.rollouts.rollout import Job, RolloutWorker
from lego_trainer.rollouts.sandboxes import Sandboxes

PROBLEMS = [
    {
        "name": "program",
        "description": "Print twice the number.",
        "public_tests": [{"input": "2", "output": "4"}],
        "private_tests": [{"input": "4031", "output": "8062"}],
    },
    {
        "task_id": "function",
        "prompt": 'def twice(n):\n    """Twice the number."""\n',
        "entry_point": "twice",
        "test": "def check(f):\n    assert f(2) == 4\n    assert f(4031) == 8062\n",
    },
]
FORMS = {"program": "n = int(input())\nprint({})", "function": "def twice(n):\n    return {}"}
# What a reply computes, and whether that passes the public test.
REPLIES = {"right": ("2 * n", True), "overfit": ("4", True), "wrong": ("n", False), "prose": (None, False)}
EPISODES = {
    ("right",): [1],
    ("overfit",): [-1],
    ("wrong", "right"): [0, 1],
    ("prose", "wrong", "overfit"): [-0.2, 0, -1],
    ("prose", "prose", "right"): [-0.2, -0.2, 1],
    ("wrong", "wrong", "prose"): [0, 0, -1],
}


@pytest.mark.parametrize("problem", FORMS)
def test_the_public_tests_end_an_episode_and_the_private_ones_pay_for_it(coin_project, tmp_path, problem):
    (tmp_path / "problems.json").write_text(json.dumps(PROBLEMS))
    assert {done.status for done in import_records(read_rows(tmp_path / "problems.json"), tmp_path)} == {"written"}
    config = load_config(coin_project, {"algorithm": "rlef", "rlef.beta": 0})
    chat_format, task = load_format(config.model.name), read_task(tmp_path / problem)
    texts = {name: f"```python\n{FORMS[problem].format(value)}\n```" for name, (value, _) in REPLIES.items()}
    scripts = [[(texts | {"prose": "I cannot."})[name] for name in (*names, "right")] for names in EPISODES]
    engines = [ScriptedEngine(script, chat_format) for script in scripts]

    async def roll_out():
        async with Sandboxes() as sandboxes:
            agents = Agents(HARNESSES, sandboxes)
            workers = [RolloutWorker(RolloutConfig(), Proxy(engine, chat_format), agents) for engine in engines]
            return await asyncio.gather(*(worker.run(Job("r", task, 0, 1.0)) for worker in workers))

    rollouts = asyncio.run(roll_out())
    credit = assign_credit(Learner(config), [Episode(r.traces, r.reward, r.replies) for r in rollouts], config.rlef)
    for (names, rewards), engine, turns in zip(EPISODES.items(), engines, credit.turns, strict=True):
        results = [REPLIES[name][1] for name in names]
        assert len(engine.log) == len(names) and next_action(results, 3) is Action.EVALUATE
        assert [turn["reward"] for turn in turns] == pytest.approx(rewards)
        seen = chat_format.decode(engine.log[-1][0].prompt)
        assert "4031" not in seen and ("Wrong output. Expected" in seen) == ("wrong" in names[:-1])


def test_a_run_of_single_rollouts_stops_and_goes_on_with_its_value_model(coin):
    options = "--algorithm", "rlef", "--rlef.value_warmup", 2, "--loop.group_size", 1, "--rlef.value_lr", 1e-4
    coin.start("--steps", 3, *options).finish()
    coin.start("--steps", 4, *options).finish().check(4)
    steps = coin.metrics[1:]
    assert [step["grad_norm"] > 0 for step in steps] == [False, False, True, True]
    assert [step["value_mean"] != 0 for step in steps] == [False, True, True, True]
