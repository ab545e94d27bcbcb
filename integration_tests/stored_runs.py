"""Writes run folders with chosen content, for what a real run would take too long to do."""

import json
import time
from pathlib import Path

import numpy as np
import tomli_w
from tokenizers import Tokenizer, decoders, models

from lego_proxy import Message, RolloutSettings, ToolCall
from lego_proxy.branches import Thread
from lego_proxy.journal import Context, Finished, Journal, Opened, Sampled
from lego_trainer.storage.files import append_line
from lego_trainer.storage.updates import write_update

ANSWER = Message("assistant", "Done.")


def tool(name, result="ok", /, **arguments):
    """A turn that calls one tool."""
    return Message("assistant", calls=(ToolCall("", name, json.dumps(arguments)),)), result


class RunWriter:
    """A token is four characters."""

    def __init__(self, path, group_size=2, groups_per_step=2, **config):
        self.path, self._pieces, self._logprobs, self._rewards = Path(path), {"a": 0}, {}, {}
        self._random = np.random.default_rng(0)
        for name in ("journals", "rollouts", "updates"):
            (self.path / name).mkdir(parents=True)
        loop = {"group_size": group_size, "groups_per_step": groups_per_step}
        config = {"out": str(self.path), "steps": 10, "model": {"name": "/no/model"}, "loop": loop, **config}
        (self.path / "config.toml").write_text(tomli_w.dumps(config))
        (self.path / "run.json").write_text('{"format": 1, "launches": 1}')

    def journal(self, name, turns, prompt="Fix it.", keep_messages=True):
        """Each turn is a reply and what came back. Returns the sampler's logprobs."""
        journal, messages, start, logprobs = Journal(self.path / "journals", name), [Message("user", prompt)], 0, []
        journal.create(Opened(b"", RolloutSettings(), "restore", "test"))
        for number, (reply, result) in enumerate(turns):
            calls = tuple(ToolCall(f"call-{number}", call.name, call.arguments) for call in reply.calls)
            reply, parent = Message("assistant", reply.text, reply.reasoning, calls), number - 1 if number else None
            sampled = self._encode(reply.reasoning + reply.text + "".join(call.arguments for call in calls))
            tokens = np.array(self._encode(_chatml(messages)) + sampled, "<i4")
            logprobs.append(-self._random.exponential(0.4, len(sampled)).astype("<f4"))
            arrays = tokens.tobytes(), logprobs[-1].tobytes(), bytes(4 * len(sampled))
            rest = None, reply, b"%d" % number, Thread("", b"", True), "main", 0, 0, 0.0, None
            context = Context(parent, messages) if keep_messages else None
            journal.append(Sampled(number, parent, start, *arrays, *rest, context))
            messages = [Message("tool", result, call_id=calls[0].id) if calls else Message("user", result)]
            start += len(tokens)
        journal.append(Finished(0.0))
        return np.concatenate(logprobs)

    def rollout(self, name, reward, turns=((ANSWER, ""),), details=None, logprobs=None, **fields):
        """With `logprobs`, its journal is there already."""
        if logprobs is None:
            logprobs = self.journal(name, turns)
        summary = {"id": name, "task": f"task-{int(name.split('-')[1]) % 3}", "harness": "openhands", "reward": reward}
        summary |= {"termination": "setup_failed" if reward is None else "completed", "turns": len(turns)}
        summary |= {"sampled_tokens": len(logprobs), "seconds": 1.0, "versions": [0, 0], "error": None, "flags": []}
        summary |= fields
        if details is not None:
            (self.path / f"rollouts/{name}.json").write_text(json.dumps(summary | details))
        append_line(self.path / "rollouts.jsonl", summary)
        if name.startswith("train") and reward is not None:
            self._logprobs[name], self._rewards[name] = logprobs * np.float32(1.02), reward

    def step(self, step, groups, **metrics):
        """Trains the rollouts that were added since the last step."""
        rewards = list(self._rewards.values())
        write_update(self.path / f"updates/step-{step:06}.safetensors", self._logprobs, advantages=self._rewards)
        line = {"step": step, "groups": list(groups), "reward": float(np.mean(rewards)) if rewards else None}
        line |= {"rollouts": len(rewards), "scored": len(rewards), "pearson": 0.9995, "grad_norm": 0.3, "lag": 0}
        line |= {"seconds": 60.0, "wait_seconds": 40.0, "time": time.time()}
        append_line(self.path / "metrics.jsonl", line | metrics)
        self._logprobs, self._rewards = {}, {}

    def steps(self, numbers, rewards=(1, 0), turns=None, **metrics):
        """Whole steps of two groups."""
        turns = turns or [tool("terminal", command="ls")] * 5 + [(ANSWER, "")]
        for step in numbers:
            for group in (groups := range(2 * step - 2, 2 * step)):
                for member, reward in enumerate(rewards):
                    self.rollout(f"train-{group:06}-{member:02}", reward, turns)
            self.step(step, groups, **metrics)
        return self

    def save_tokenizer(self):
        tokenizer = Tokenizer(models.WordLevel(self._pieces, "a"))
        tokenizer.decoder = decoders.Fuse()
        tokenizer.save(str(self.path / "tokenizer.json"))

    def _encode(self, text):
        return [self._pieces.setdefault(text[at : at + 4], len(self._pieces)) for at in range(0, len(text), 4)]


def _chatml(messages):
    bodies = (f"<tool_response>\n{m.text}\n</tool_response>" if m.role == "tool" else m.text for m in messages)
    return "".join(f"<|im_start|>user\n{body}<|im_end|>\n" for body in bodies) + "<|im_start|>assistant\n"
