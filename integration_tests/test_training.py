"""The whole path on the demo's pretrained model."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lego_proxy import read_journal
from lego_trainer.config import load_config
from lego_trainer.engine import EmbeddedEngine
from lego_trainer.policy import Policy
from lego_trainer.training.train import train
from lego_trainer.workers.placement import Workers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def project(tmp_path, demo_tasks):
    """A user's folder: four tasks to train on, one to validate on, and a config."""
    for name in ("operator-add", "operator-multiply", "call-maximum", "constant-double"):
        shutil.copytree(next(demo_tasks.glob(f"*/{name}")), tmp_path / "tasks" / name)
    shutil.copytree(demo_tasks / "validation/operator-divide", tmp_path / "held-out/operator-divide")
    (tmp_path / "my.toml").write_text(
        f'steps = 2\nmodel.name = "{MODEL}"\ntasks.train = "tasks"\ntasks.validation = "held-out"\n'
        "rollout.max_reply_tokens = 32\nloop.groups_per_step = 2\nloop.group_size = 6\nlearner.lr = 1e-5\n"
    )
    return tmp_path


@pytest.mark.parametrize("max_lag", [0, 1])
def test_each_trained_token_had_the_context_that_the_engine_saw(project, monkeypatch, max_lag):
    sampled, given, trained, moving = {}, Counter(), Counter(), set()
    generate, forward, update = EmbeddedEngine.generate, Policy.forward, Workers.update

    async def watch_engine(self, request):
        reply = await generate(self, request)
        tokens = (*request.prompt.tolist(), *reply.token_ids.tolist())
        sampled.setdefault(request.rollout_id, []).extend(
            (tokens[: len(request.prompt) + n + 1], logprob) for n, logprob in enumerate(reply.logprobs.tolist())
        )
        return reply

    def watch_update(self, groups, version):
        moving.update(r.job.id for group in groups if len({r.reward for r in group}) > 1 for r in group)
        for trace in (trace for group in groups for r in group if r.job.id in moving for trace in r.traces):
            at = trace.mask.nonzero()[0]
            given.update((tuple(trace.token_ids[: n + 1].tolist()), float(trace.logprobs[n])) for n in at)
        return update(self, groups, version)

    def watch_learner(self, tree, *options):
        """Reads each token's context from the two things that the model is given: the mask's rule and the positions."""
        result = forward(self, tree, *options)
        for source, target in zip(tree.sources, tree.targets.tolist(), strict=True):
            visible = (torch.arange(len(tree.ends)) <= source) & (source < tree.ends)
            assert tree.positions[visible].tolist() == list(range(visible.sum()))
            trained[(*tree.tokens[visible].tolist(), target)] += torch.is_grad_enabled()
        return result

    monkeypatch.setattr(EmbeddedEngine, "generate", watch_engine)
    monkeypatch.setattr(Workers, "update", watch_update)
    monkeypatch.setattr(Policy, "forward", watch_learner)
    asyncio.run(train(load_config(project / "my.toml", {"loop.max_lag": max_lag, "rollout.temperature": 0.8})))
    assert moving
    assert given == Counter(token for name in moving for token in sampled[name])
    assert +trained == Counter(context for context, _ in given.elements())
    assert any(rollout["turns"] > 1 for rollout in lines(project / "runs/my/rollouts.jsonl") if rollout["id"] in moving)
    metrics = lines(project / "runs/my/metrics.jsonl")[1:]
    assert [m["lag"] for m in metrics] == [0, max_lag]
    assert all(m["pearson"] >= 0.999 for m in metrics if m["lag"] == 0)


@pytest.mark.parametrize(("stop", "hybrid_on_two_ranks"), [(signal.SIGKILL, False), (signal.SIGTERM, True)])
def test_a_stopped_run_of_a_local_moe_model_goes_on_with_the_same_command(lego_rl, project, stop, hybrid_on_two_ranks):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "initializer_range": 0.5}
    if hybrid_on_two_ranks:
        sizes |= {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 16}
        sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "head_dim": 32}
    family = "qwen3_5_moe_text" if hybrid_on_two_ranks else "qwen3_moe"
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), **sizes, **experts)
    for part in (AutoModelForCausalLM.from_config(config), tokenizer):
        part.save_pretrained(project / "moe")
    command = ["train", "my.toml", "--model.name", "moe", "--steps=6", "--loop.checkpoint_every", "2"]
    command += ["--rollout.max_turns", "2", "--rollout.max_reply_tokens", "8", "--model.dtype", "float32"]
    command += ["--model.device", "cpu", "--learner.ranks", "2", "--loop.group_size", "2"] * hybrid_on_two_ranks
    command += ["--loss.kl_coefficient", "0.1"]  # A random model earns no reward, but this term still needs its passes.
    out, program = project / "runs/my", Path(sys.executable).with_name("lego-rl")
    with subprocess.Popen([program, *command], cwd=project, stderr=subprocess.PIPE, text=True) as first:
        while not (out / "checkpoints/step-000002").exists() and first.poll() is None:
            time.sleep(0.01)
        first.send_signal(stop)
        assert "Traceback" not in first.communicate(timeout=60)[1]
    assert first.returncode == (130 if stop == signal.SIGTERM else -stop)
    stored = lines(out / "rollouts.jsonl")
    done = lego_rl(*command, cwd=project)
    assert done.returncode == 0, done.stderr
    assert "from step" in done.stderr and "step 1/6" not in done.stderr
    metrics = lines(out / "metrics.jsonl")
    assert [m["step"] for m in metrics] == list(range(7))
    assert all(m["lag"] <= 1 and m["pearson"] > 0.9999 for m in metrics[1:])
    assert all(m["trained_rollouts"] == m["scored"] and m["route_agreement"] > 0.99 for m in metrics[1:])
    assert AutoModelForCausalLM.from_pretrained(out / "model").config.model_type == family
    assert lines(out / "rollouts.jsonl")[: len(stored)] == stored
    assert read_journal(out / "journals", stored[0]["id"]).traces[0].routes.shape[1:] == (2, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--learner.lrr", "1"], "unknown config key 'learner.lrr'"),
        (["--steps"], "cannot read '--steps'"),
        (["--tasks.train", "broken"], "instruction.md is missing"),
        (["--tasks.train", "held-out"], "is in both"),
        (["--tasks.train", "image", "--sandbox.backend", "local"], "needs its image"),
        (["--rollout.harness", "other"], "unknown harness"),
        (["--model.name", "./no/such/model"], "'./no/such/model' was not found"),
        (["--model.name", "tasks"], "was not found or cannot be read"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(lego_rl, project, arguments, message):
    for name in ("broken", "image"):
        shutil.copytree(project / "tasks/operator-add", project / name)
    (project / "broken/instruction.md").unlink()
    (project / "image/task.toml").write_text("")
    done = lego_rl("train", "my.toml", *arguments, cwd=project)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1), done.stderr
    assert message in done.stderr
    assert not (project / "runs").exists()
