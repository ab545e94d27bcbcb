"""Each failure that can be seen before a run is staged here, and `lego-rl check` must name it."""

import asyncio
import json
import os
import shutil
import socket
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer, MixtralConfig

from lego_trainer.config import load_config
from lego_trainer.preflight import check

CALLS_IN_JSON = (
    "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
needs_docker = pytest.mark.skipif(not os.environ.get("LEGO_TEST_IMAGE"), reason="needs Docker, and LEGO_TEST_IMAGE")


@pytest.fixture
def project(coin_project, tmp_path):
    return shutil.copytree(coin_project.parent, tmp_path / "project")


def found(project, level="problem", **keys):
    config = load_config(project / "run.toml", {key.replace("__", "."): value for key, value in keys.items()})
    findings = asyncio.run(check(config, 2, lambda _: None))
    return "\n".join(f"{finding.check}: {finding.message}" for finding in findings if finding.level == level)


def test_a_sound_run_passes_every_check_and_its_folder_is_not_made(project):
    passed = found(project, "ok")
    assert [line.partition(":")[0] for line in passed.splitlines()] == [
        *("folder", "tasks", "overlap", "harness", "images", "sinks", "ports", "model", "tool calls", "context"),
        *("replay", "engine", "disk", "rules", "memory", "trial", "rehearsal"),
    ]
    assert "scores 1 and no change 0, in 3 of 4 tasks" in passed
    assert not (project / "runs").exists()


def test_all_problems_come_at_once_each_with_its_fix(lego_rl, project):
    (project / "train/b/instruction.md").unlink()
    shutil.copytree(project / "train/c", project / "validation/c")
    (project / "train/a/solution/solve.sh").write_text("true")
    (project / "validation/d/environment/repo/flag.py").write_text("UP = True")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        closed = taken.getsockname()[1]
    options = (
        "--rollout.harness",
        "coin,opencode",
        "--sandbox.cache",
        "empty",
        "--vllm.urls",
        f"http://127.0.0.1:{closed}",
    )
    done = lego_rl("check", "run.toml", "--json", *options, cwd=project)
    result = json.loads(done.stdout)
    problems = [finding["message"] for finding in result["findings"] if finding["level"] == "problem"]
    assert (done.returncode, result["problems"]) == (1, 6), problems
    for problem, expected in zip(
        problems,
        [
            "instruction.md is missing",
            "'c' is in both tasks.train and tasks.validation; remove",
            "run `lego-rl prepare opencode`",
            "does not answer",
            "a: the reference fix scores 0, not 1",
            "d: no change scores 1, not 0",
        ],
        strict=True,
    ):
        assert expected in problem
    done = lego_rl("train", "run.toml", *options, cwd=project)
    assert done.stderr.splitlines() == [f"lego-rl: error: {problem}" for problem in problems[:3]]
    assert not (project / "runs").exists()


def test_a_learning_rate_of_zero(lego_rl, project):
    done = lego_rl("check", "run.toml", "--learner.lr", 0, cwd=project)
    assert (
        done.returncode == 1 and "learner.lr is '0'" in done.stdout and "Not ready to train: 1 problem," in done.stdout
    )


def test_a_parser_for_another_kind_of_tool_call(project):
    tokenizer = AutoTokenizer.from_pretrained(project / "model")
    tokenizer.add_tokens([f"<{end}{tag}>" for tag in ("tool_call", "tool_response", "think") for end in ("", "/")])
    tokenizer.add_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"])
    tokenizer.chat_template, tokenizer.unk_token = CALLS_IN_JSON, "<repo_name>"
    tokenizer.save_pretrained(project / "model")
    assert "renderer qwen3.5 cannot read a tool call as the model's own" in found(
        project, "warning", model__renderer="qwen3.5"
    )
    assert "tool calls: a call survives" in found(project, "ok", model__renderer="qwen3")


@needs_docker
def test_a_grader_that_lacks_its_tool(project):
    (project / "train/a/tests/config.json").unlink()
    (project / "train/a/task.toml").write_text(f'[environment]\ndocker_image = "{os.environ["LEGO_TEST_IMAGE"]}"')
    (project / "train/a/tests/test.sh").write_text("fetch-the-tests\necho 0 > /logs/verifier/reward.txt\n")
    assert "a: the reference fix cannot be graded (test.sh lacks a tool" in found(project)


@needs_docker
def test_an_image_of_the_validation_split_that_cannot_be_had(project):
    # The daemon refuses this name itself, and asks no registry.
    (project / "validation/d/task.toml").write_text('[environment]\ndocker_image = "127.0.0.1:1/No/Such"')
    assert "trial: d: " in (problems := found(project)) and "127.0.0.1:1/No/Such" in problems


def test_a_first_prompt_that_does_not_fit_and_a_harness_that_fails(project):
    assert "its prompt is over rollout.max_context_tokens" in found(project, rollout__max_context_tokens=20)
    assert "which leaves little for the work" in found(project, "warning", rollout__max_context_tokens=50)
    assert "nothing_sampled" in found(project, harnesses__coin__command=["sh", "-c", "exit 3"])


def test_a_model_too_large_for_the_memory_and_the_disk_with_replay_off(project, monkeypatch):
    MixtralConfig(hidden_size=16384, intermediate_size=65536, num_hidden_layers=8).save_pretrained(project / "model")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**12))
    problems = found(project, vllm__replicas=1, vllm__tensor_parallel=3, vllm__args="--port 80", vllm__command="absent")
    for expected in (
        "disk: ",
        "memory: the model does not fit",
        "32 attention heads",
        "has --port",
        "absent, is no program",
    ):
        assert expected in problems
    assert "turn learner.replay_routes on" in found(project, "warning", learner__replay_routes=False)


def test_a_repository_in_both_splits(project):
    for task in ("train/a", "validation/d"):
        settings = project / task / "task.toml"
        settings.write_text(settings.read_text().replace("[metadata.lego]", '[metadata.lego]\nrepo = "me/mine"'))
    assert "shared with validation: 1 of the training tasks, such as a: same repository as d" in found(
        project, "warning"
    )
