"""A synthetic run in the paper's shape: 64 groups of 8 a step, three epochs, and 500 validation tasks every 10 steps.

Journals and result files are hard links to a few dozen distinct ones, so they are read from memory and not from disk.
"""

import json
import os
import random
from pathlib import Path

from stored_runs import ANSWER, RunWriter, tool

from lego_proxy import Message

GROUPS, MEMBERS, EPOCHS, VALIDATION_TASKS = 64, 8, 3, 500
TEMPLATES = 32
LONG_EVERY = 256
"""One rollout in so many has 200k tokens."""
SOURCE = Path(json.__file__).with_name("decoder.py").read_text() * 2


def transcript(draw: random.Random, turns: int, characters: int) -> list:
    def text(length: int) -> str:
        return SOURCE[(start := draw.randrange(len(SOURCE) // 2)) : start + length]

    actions = [
        lambda: tool("file_editor", text(characters), command="view", path="/app/decoder.py"),
        lambda: tool("terminal", text(characters), command="cd /app && grep -rn scanstring json | head -40"),
        lambda: tool("file_editor", text(characters), command="str_replace", path="/app/decoder.py", new_str=text(90)),
        lambda: tool("terminal", f"{text(characters)}\n[Done with exit code 1]", command="python -m pytest -q tests"),
    ]
    chosen = [draw.choice(actions)() for _ in range(turns - 1)]
    thoughtful = [(Message("assistant", "", text(characters // 6), call.calls), result) for call, result in chosen]
    return [*thoughtful, (ANSWER, "")]


class SyntheticRun:
    def __init__(self, path: Path, steps: int) -> None:
        self._draw, self._count, self._tasks = random.Random(0), 0, steps * GROUPS // EPOCHS
        self._writer = writer = RunWriter(path, MEMBERS, GROUPS, steps=steps, validation={"every": 10})
        scripts = [transcript(self._draw, self._draw.randint(8, 32), 1500) for _ in range(TEMPLATES)]
        scripts.append(transcript(self._draw, 150, 4500))
        self._templates = [(f"t{n}", script, writer.journal(f"t{n}", script)) for n, script in enumerate(scripts)]
        change = {"decoder.py": {"mode": "100644", "content": SOURCE.replace("strict", "exact")}}
        verdict = {"reason": "synthetic", "results": {f"test_{n}": "passed" for n in range(200)}, "output": SOURCE}
        details = {"changes": change, "originals": {"decoder.py": SOURCE}, "verdict": verdict}
        for name, _, _ in self._templates:
            (path / f"rollouts/{name}.json").write_text(json.dumps(details))
        writer.save_tokenizer()
        for step in range(steps + 1):
            self._step(step, step % 10 == 0 or step == steps, 0.3 + 0.3 * step / steps)

    def _step(self, step: int, validated: bool, skill: float) -> None:
        groups = range((step - 1) * GROUPS, step * GROUPS) if step else []
        for group in groups:
            chance = skill + random.Random(task := f"project__issue-{group % self._tasks}").uniform(-0.6, 0.6)
            for member in range(MEMBERS):
                self._rollout(f"train-{group:06}-{member:02}", task, chance)
        names = "entropy", "sampled_tokens", "turns", "grad_norm", "clip_fraction", "loss", "probability_gap", "kl"
        metrics = {name: self._draw.random() for name in names}
        if validated:
            for number in range(VALIDATION_TASKS):
                self._rollout(f"val-{step:06}-{number:04}", f"held__out-{number}", skill)
            metrics |= {"val_reward": skill, "val_rollouts": VALIDATION_TASKS, "val_scored": VALIDATION_TASKS}
        self._writer.step(step, groups, **metrics)

    def _rollout(self, name: str, task: str, chance: float) -> None:
        self._count += 1
        long = name.startswith("train") and name.endswith("-00") and int(name[6:12]) % (LONG_EVERY // MEMBERS) == 0
        source, script, logprobs = self._templates[-1 if long else self._count % TEMPLATES]
        for file in ("journals/{}.journal", "rollouts/{}.json"):
            os.link(self._writer.path / file.format(source), self._writer.path / file.format(name))
        reward = None if self._draw.random() < 0.03 else int(self._draw.random() < chance)
        self._writer.rollout(name, reward, script, logprobs=logprobs, task=task)
