"""Training against vLLM's HTTP API. With LEGO_TEST_VLLM, a command that starts a real server, that is used too."""

import asyncio
import os
import shlex
import sys
from pathlib import Path

import psutil
import pytest
from vllm_stand_in import StandIn

from lego_trainer.config import load_config
from lego_trainer.errors import RunError, SetupError
from lego_trainer.evaluation.evaluate import evaluate, find_subject
from lego_trainer.training.train import train

STAND_IN = shlex.join([sys.executable, str(Path(__file__).with_name("vllm_stand_in.py"))])
LORA = {"model.lora_rank": 4}


def train_on_stand_in(coin, fault=None, **keys):
    async def main():
        async with server.listen() as url:
            await train(load_config(coin.config, {"out": coin.out, "steps": 3, "vllm.urls": url, **keys}))

    server = StandIn(coin.config.parent / "model", fault, keys.get("model.dtype", "float32"))
    asyncio.run(main())
    return server


def test_a_replica_that_the_trainer_started_is_replaced_when_it_dies(coin):
    coin.start("--steps", 8, "--vllm.replicas", 1, "--vllm.command", STAND_IN).until_steps(2)
    (server,) = [p for p in psutil.Process(coin.process.pid).children() if "--logprobs-mode" in p.cmdline()]
    assert server.environ()["VLLM_NO_USAGE_STATS"] == "1" and "127.0.0.1" in server.cmdline()
    server.kill()
    coin.finish().check(8)
    assert "Engine replica 0 is lost" in coin.log
    assert all(m["scored"] == 8 and m.get("sync_pearson", 1) > 0.9999 for m in coin.metrics[1:])
    assert not (coin.out / "sync").exists()


def test_an_evaluation_is_never_of_other_weights_than_it_names(coin):
    async def main():
        async with server.listen() as url:

            def evaluation(name):
                return evaluate(find_subject(coin.config, {"out": coin.out / name, "vllm.urls": url}))

            with pytest.raises(SetupError, match="serves base, not"):
                await evaluation("other")
            server.name, server._version = "team/model", "3"
            with pytest.raises(SetupError, match="holds step 3 of some run"):
                await evaluation("trained")
            server._version = "default"
            assert (await evaluation("fresh"))["scored"] == 2

    server = StandIn(coin.config.parent / "model")
    asyncio.run(main())


def test_adapters_are_served_by_version_and_old_ones_are_unloaded(coin):
    server = train_on_stand_in(coin, steps=6, **LORA, **{"rollout.temperature": 0.6})
    coin.check(6)
    assert sorted(name[-1] for name in server.adapters) == ["3", "4", "5", "6"]
    assert all(m["sync_pearson"] > 0.9999 for m in coin.metrics[1:])


@pytest.mark.parametrize(
    ("fault", "keys", "message"),
    [
        ("nothing", {"learner.lr": 1e-6, "model.dtype": "bfloat16"}, "accepted version 1 by disk, but"),
        ("nothing", {"learner.lr": 1e-6, **LORA}, "does not serve it"),
        ("corrupt", {}, "with version 1, the logprobs .* corrupt"),
        ("cache", {}, "did not clear its prefix cache"),
    ],
)
def test_a_sync_that_answers_200_and_is_wrong_stops_the_run(coin, fault, keys, message):
    with pytest.raises(RunError, match=message):
        train_on_stand_in(coin, fault, **keys)
    assert not any(metrics["step"] for metrics in coin.metrics)


@pytest.mark.skipif(not os.environ.get("LEGO_TEST_VLLM"), reason="needs LEGO_TEST_VLLM, a command that starts vLLM")
@pytest.mark.parametrize("options", [[], ["--model.lora_rank", 8, "--learner.lr", 3e-4]], ids=["disk", "lora"])
def test_the_demo_trains_on_a_real_vllm(lego_rl, coin, options):
    one_task = coin.out / "tasks/validation/operator-divide"
    engine = [
        "--vllm.replicas",
        1,
        "--vllm.command",
        os.environ["LEGO_TEST_VLLM"],
        "--rollout.max_context_tokens",
        2048,
    ]
    small = ["--steps", 3, "--loop.groups_per_step", 3, "--rollout.max_turns", 2, "--tasks.validation", one_task]
    done = lego_rl("demo", "--out", coin.out, *small, *engine, *options)
    assert done.returncode == 0, done.stderr
    print([(m["pearson"], m["sync_pearson"], m["sync_gap"], m["sync_seconds"]) for m in coin.metrics[1:]])
    assert all(min(m["pearson"], m["sync_pearson"]) >= 0.99 for m in coin.metrics[1:])
    assert sum(m["grad_norm"] > 0 for m in coin.metrics[1:]) >= 2 and "is lost" not in done.stderr
