"""Every JSON resource of one run, by its path. None takes a query: pages filter what they are given."""

import json
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from ..errors import SetupError
from ..review.flags import read_flags, set_flag
from ..review.index import SELECTIONS, Index
from ..review.run import Json, StoredRun
from ..review.status import status
from ..review.summaries import key_of
from ..storage.store import is_running
from .probabilities import agreement, tokens
from .rollout import describe_rollout

_STATUS_SECONDS = 10
_SECRET = r"(?:api.?key|token|secret|password|credential)s?(?![a-z])"


class Resources:
    def __init__(self, run: StoredRun) -> None:
        self.run, self.index = run, Index(run)
        self._status: tuple[object, Json] = (None, {})

    def get(self, path: str) -> Json | None:
        match path.split("/"):
            case ["pulse"]:
                return self._pulse()
            case ["run"]:
                return self._overview()
            case ["tasks"]:
                return self.index.tasks()
            case ["list", name, value] if name in SELECTIONS:
                rows, whole = self.index.select(name, value)
                return {"rollouts": rows, "whole": whole}
            case ["agreement", step] if re.fullmatch(r"[0-9]{1,12}", step):
                return agreement(self.index, int(step))
            case ["rollout" | "tokens" as kind, name] if row := self.index.rollout(name):
                return (describe_rollout if kind == "rollout" else tokens)(self.index, row)
        return None

    def paths(self, rollouts: Sequence[str]) -> Iterator[str]:
        """All that `get` has, with only these rollouts in full."""
        yield from ("pulse", "run", "tasks")
        steps = [("step", str(step)) for step in (-1, *self.index.steps())]
        yield from (f"list/{name}/{value}" for name, value in {*steps, *self.index.selections()})
        yield from (f"agreement/{step}" for step in self.index.steps())
        yield from (f"{kind}/{name}" for name in rollouts for kind in ("rollout", "tokens"))

    def flag(self, key: str, flagged: bool, note: str) -> None:
        """Only a task of this run can be named, so a request cannot put other text on the list."""
        rows, _ = self.index.select("task", key)
        if not rows:
            raise SetupError("this run has no such task")
        task = rows[0]["task"]
        left = {each["task"].lower() for each in self.index.tasks()["train"]} - read_flags(self.run).keys()
        if flagged and left == {task.lower()} and is_running(self.run.path):
            raise SetupError("every other task that the run has trained on is excluded, and it stops if none is left")
        set_flag(self.run, task, flagged, note)

    def _pulse(self) -> Json:
        """Pages ask for it every few seconds."""
        moment = (self.run.size("metrics.jsonl"), is_running(self.run.path), time.monotonic() // _STATUS_SECONDS)
        if self._status[0] != moment:
            self._status = moment, status(self.run)
        flags = read_flags(self.run)
        # The list may lie outside the run, so only its lines about this run's tasks are shown.
        known = self.index.task_names() if flags else []
        shown = {key_of(task): {"task": task, **flags[task.lower()]} for task in known if task.lower() in flags}
        return {"status": self._status[1], "index": self.index.progress(), "flags": shown}

    def _overview(self) -> Json:
        steps, endings = self.index.steps(), Counter[tuple[str, str, str]]()
        for part in (part for parts in steps.values() for part in parts):
            endings.update({(part["split"], part["harness"], name): n for name, n in part["ended"].items()})
        return {
            "config": dict(_settings(self.run.config())),
            "metrics": [{k: v for k, v in line.items() if k != "groups"} for line in self.run.metrics()],
            "steps": steps,
            "endings": [[*ending, count, key_of(*ending)] for ending, count in endings.items()],
        }


def _settings(table: Json, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Dotted keys, and values as text without what looks like a secret: a static copy is made to be passed on."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{name}.")
        elif isinstance(value, str) and re.search(rf"{_SECRET}|key$", name, re.IGNORECASE) and "{" not in value:
            yield prefix + name, '"***"'
        else:
            text = re.sub(r"(?<=://)[^/@\"]+@", "***@", json.dumps(value, default=str, ensure_ascii=False))
            yield prefix + name, re.sub(r'(?i)((?:api.?key|token|secret|password)(?:=|", "))[^"]+', r"\1***", text)
