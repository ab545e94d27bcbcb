"""The files of a run, as a reader sees them. No name and no link leads out of the folder."""

import json
import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import SetupError
from ..storage.files import file_inside
from ..storage.store import read_run

Json = dict[str, Any]

_ID = re.compile(r"(train|val)-(\d{1,12})-(\d{1,12})\b")
_SAFE_ID = re.compile(r"[\w-][\w.-]{0,127}", re.ASCII)
_SUMMARY: Json = {"id": str, "task": str, "harness": str, "termination": str, "reward": float | int | None}
_LINE_BYTES = 512
"""A guess at a line of `rollouts.jsonl`."""


@dataclass(frozen=True)
class Slot:
    """A place in a batch. Retries and resumes fill it again, and the last rollout to arrive is the one that counts."""

    split: str
    batch: int
    """The group's number, or the validation's step."""
    member: int

    @classmethod
    def of(cls, rollout_id: str) -> "Slot":
        found = _ID.match(rollout_id)
        return cls(found[1], int(found[2]), int(found[3])) if found else cls("other", 0, 0)


class StoredRun:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        try:
            read_run(self.path)
            self.config()
        except (ValueError, KeyError, TypeError) as error:
            raise SetupError(f"{path} has a damaged run.json or config.toml ({error}); put back a copy") from None

    def file(self, name: str) -> Path | None:
        return file_inside(self.path, name)

    def config(self) -> Json:
        """Read anew each time, since a resume may change it. It is not validated: any release may have written it."""
        file = self.file("config.toml")
        return tomllib.loads(file.read_text(encoding="utf-8-sig")) if file else {}

    def metrics(self) -> list[Json]:
        lines = (parse(line) for line in self.lines("metrics.jsonl"))
        return [metrics for metrics in lines if isinstance(metrics.get("step"), int)]

    def details(self, rollout_id: str) -> Json:
        file = self.file(f"rollouts/{rollout_id}.json")
        return parse(file.read_bytes()) if file else {}

    def lines(self, name: str, offset: int = 0) -> Iterator[bytes]:
        """Whole lines only: the last may be half written."""
        if path := self.file(name):
            with open(path, "rb") as file:
                file.seek(offset)
                for line in file:
                    if not line.endswith(b"\n"):
                        return
                    yield line

    def size(self, name: str) -> int:
        return file.stat().st_size if (file := self.file(name)) else 0

    def first_rollouts(self, count: int) -> list[Json]:
        return list(islice(filter(None, map(parse_rollout, self.lines("rollouts.jsonl"))), count))

    def last_rollouts(self, count: int) -> list[Json]:
        """The time follows `count`, and not the run's length."""
        size, reach = self.size("rollouts.jsonl"), count * _LINE_BYTES
        while True:
            lines = list(self.lines("rollouts.jsonl", max(size - reach, 0)))
            if reach >= size or len(lines) > count:
                return list(filter(None, map(parse_rollout, lines[-count:])))
            reach *= 2


def find_runs(folders: Iterable[Path]) -> dict[str, StoredRun]:
    """Each folder is a run, or holds some. A run's name is as much of the end of its path as tells it apart."""
    runs: dict[Path, StoredRun] = {}
    for folder in folders:
        inside = [] if (folder / "run.json").exists() else sorted(path.parent for path in folder.glob("*/run.json"))
        runs |= {run.path: run for run in map(StoredRun, inside or [folder])}
    depth = 1
    while len({path.parts[-depth:] for path in runs}) < len(runs):
        depth += 1
    return {"/".join(path.parts[-depth:]): run for path, run in runs.items()}


def parse(text: bytes) -> Json:
    """Empty for anything but a JSON object. Browsers refuse NaN, so it becomes None."""
    try:
        value = json.loads(text, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def parse_rollout(line: bytes) -> Json:
    """Empty for a damaged line. The id becomes a file name, so it must be a plain one."""
    summary = parse(line)
    sound = all(isinstance(summary.get(key, ...), kind) for key, kind in _SUMMARY.items())
    return summary if sound and _SAFE_ID.fullmatch(summary["id"]) else {}


def setting(config: Json, key: str, default: Any = None) -> Any:
    value: Any = config
    for part in key.split("."):
        if not isinstance(value, dict) or part not in value:
            return default
        value = value[part]
    return value
