"""A task, a stand-in for the model that follows a script, and one training step with both."""

import asyncio
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lego_data import write_task
from lego_proxy import Generation, read_journal
from lego_trainer.config import load_config
from lego_trainer.engine import EmbeddedEngine
from lego_trainer.training.train import train

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTRUCTION = '`add` in calc.py subtracts. Make it add. Mind "quotes", $(dollars), {{ braces }} and 😀.'
ERRAND = "Errand 4711: fix calc.py."
BUG, FIX = (f"def add(a, b):\n    return a {operator} b\n" for operator in "-+")
SED = "sed -i 's/a - b/a + b/' calc.py"


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@dataclass(frozen=True)
class Tools:
    """How a model works one harness."""

    shell: object
    edit: tuple
    delegate: str = ""
    finish: str = "Done."


TOOLS = {
    "claude-code": Tools(
        lambda command: call("Bash", command=command),
        (
            call("Read", file_path="/app/calc.py"),
            call("Edit", file_path="/app/calc.py", old_string="a - b", new_string="a + b"),
        ),
        call("Agent", description="Fix", prompt=ERRAND, subagent_type="general-purpose"),
    ),
    "opencode": Tools(
        lambda command: call("bash", command=command, description="Run"),
        (
            call("grep", pattern="a - b"),
            call("read", filePath="/app/calc.py"),
            call("edit", filePath="/app/calc.py", oldString="a - b", newString="a + b"),
        ),
        call("task", description="Fix", prompt=ERRAND, subagent_type="general"),
    ),
    "openhands": Tools(
        lambda command: call("terminal", command=command),
        (call("file_editor", command="str_replace", path="/app/calc.py", old_str="a - b", new_str="a + b"),),
        call("task", description="Fix", prompt=ERRAND, subagent_type="general-purpose"),
        call("finish", message="Done."),
    ),
    "codex": Tools(lambda command: call("exec_command", cmd=command), (call("exec_command", cmd=SED),)),
    "mini-swe-agent": Tools(
        lambda command: call("bash", command=command),
        (call("bash", command=SED),),
        finish=call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
    ),
}


def make_task(folder, image, extra_files=None, user="root"):
    """With its own Dockerfile and a git repository, as real tasks have."""
    write_task(
        folder,
        instruction=INSTRUCTION,
        repository={"calc.py": BUG, **(extra_files or {})},
        fix={"calc.py": FIX},
        hidden_tests={"test_calc.py": "from calc import add\n\ndef test_add():\n    assert add(1, 2) == 3\n"},
        fail_to_pass=["test_calc.py::test_add"],
    )
    commit = "git init -q && git add -A && git -c user.name=a -c user.email=a@example.com commit -qm start"
    own = f"useradd -m dev && chown -R {user} ."
    (folder / "environment/Dockerfile").write_text(f"FROM {image}\nWORKDIR /app\nCOPY repo/ .\nRUN {commit} && {own}\n")
    if image:  # Without one, it stays a task for the local sandbox.
        (folder / "task.toml").write_text(f'[agent]\ntimeout_sec = 300\nuser = "{user}"\n')
    return folder


def plain_logprobs(model, token_ids, positions):
    """Of the tokens at `positions`, from unmodified transformers."""
    ids, before = torch.tensor(np.array(token_ids), dtype=torch.long), torch.as_tensor(positions) - 1
    with torch.no_grad():
        logits = model(ids[None], logits_to_keep=before, use_cache=False).logits[0]
    return logits.float().log_softmax(-1).gather(1, ids[before + 1, None])[:, 0].numpy()


class ScriptedModel:
    """Each script is a generator for one member of a group: it is sent each prompt as text, and yields the reply."""

    def __init__(self, folder, scripts):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model, self._scripts = AutoModelForCausalLM.from_pretrained(folder), scripts
        self._running, self.log = {}, defaultdict(list)

    async def generate(self, request):
        name, prompt = request.rollout_id, self.tokenizer.decode(request.prompt)
        if name not in self._running:
            self._running[name] = self._scripts(*map(int, name.split("-")[1:]))
            next(self._running[name])
        reply = [*self.tokenizer.encode(self._running[name].send(prompt)), self.tokenizer.eos_token_id]
        path = [*request.prompt, *reply]
        logprobs = plain_logprobs(self.model, path, range(len(request.prompt), len(path)))
        self.log[name].append((path, logprobs))
        return Generation(np.array(reply, np.int32), logprobs, np.zeros(len(reply), np.int32), "stop")

    def prompts(self, name):
        return [self.tokenizer.decode(path[: -len(logprobs)]) for path, logprobs in self.log[name]]


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def rollouts(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("rollouts/*.json"))]

    @property
    def metrics(self):
        return json.loads((self.folder / "metrics.jsonl").read_text().splitlines()[-1])

    def record(self, rollout):
        return read_journal(self.folder / "journals", rollout["id"])


def train_one_step(folder, model, task, engine=None, toml="", **keys):
    """Through the real trainer. Only the choice of tokens is taken over, and only if there is an `engine`."""
    (folder / "run.toml").write_text(toml)
    settings = {"out": folder / "run", "steps": 1, "model.name": str(model), "model.device": "cpu", "tasks.train": task}
    settings |= {"model.dtype": "float32", "loop.groups_per_step": 1, "loop.group_size": 2, "loop.max_lag": 0}
    config = load_config(folder / "run.toml", settings | {"learner.lr": 1e-3, "learner.weight_decay": 0, **keys})
    with patch.object(EmbeddedEngine, "generate", engine.generate if engine else EmbeddedEngine.generate):
        asyncio.run(train(config))
    return Run(config.out)
