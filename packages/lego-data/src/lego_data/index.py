"""A set of tasks, from a folder or from an index: one JSON object per line, with paths relative to the index."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, overload

from .harbor import read_task, task_folders
from .rows import Row, read_rows
from .rules import Drop
from .task import Task, TaskError


@dataclass(frozen=True, slots=True)
class Entry:
    id: str
    path: str
    python_only: bool | None = None
    solved: int | None = None
    rollouts: int | None = None
    """`solved` of `rollouts` succeeded when the task was screened."""


class TaskSet(Sequence[Task]):
    """Opening it reads no task. Each is read when it is asked for."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise TaskError(
                f"{path} is not a folder or a file; give a Harbor task folder, a folder of them, or an index"
            )
        if path.is_dir():
            self.entries = [Entry(_task_id(folder), folder) for folder in task_folders(path)]
        else:
            beside = os.path.dirname(os.path.abspath(path))
            self.entries = list({entry.path: entry for entry in (_entry(r, beside) for r in read_rows(path))}.values())
        if not self.entries:
            raise TaskError(f"{path} lists no task; the .dropped.jsonl file beside it says why")
        self._paths: dict[str, str] = {}
        for entry in self.entries:
            if self._paths.setdefault(entry.id, entry.path) != entry.path:
                raise TaskError(f"{entry.path} and {self._paths[entry.id]} have the same id; rename one")

    @property
    def ids(self) -> list[str]:
        return list(self._paths)

    def get(self, task_id: str) -> Task | None:
        return read_task(self._paths[task_id]) if task_id in self._paths else None

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, position: int) -> Task: ...
    @overload
    def __getitem__(self, position: slice) -> list[Task]: ...
    def __getitem__(self, position: int | slice) -> Task | list[Task]:
        if isinstance(position, slice):
            return [read_task(entry.path) for entry in self.entries[position]]
        return read_task(self.entries[position].path)


def find_tasks(path: Path) -> list[Task]:
    """The task at `path`, those in its subfolders by name, or those that an index lists."""
    return TaskSet(path)[:]


def _task_id(folder: str) -> str:
    name = os.path.basename(folder)
    return os.path.basename(os.path.realpath(folder)) if name in ("", ".", "..") or os.path.islink(folder) else name


def _entry(row: Row, beside: str) -> Entry:
    fields = {key.lower(): value for key, value in row.value.items()} if isinstance(row.value, dict) else {}
    official = fields.get("extra_info")
    listed = official.get("harbor_task_path") if isinstance(official, dict) else fields.get("path")
    if row.error or not isinstance(listed, str):
        cause = row.error or 'it has no "path"; if these are records, run `lego-data import` on them first'
        raise TaskError(f"{row.place}: not an index entry: {cause}")
    *_, parent, name = ["", *listed.rstrip("/").split("/")]
    # The official index holds absolute paths, which rarely survive a copy to another machine.
    moved = (name, f"{parent}/{name}", f"../{parent}/{name}", f"tasks/{name}") if os.path.isabs(listed) else ()
    for place in (listed, *moved):
        if os.path.isfile(f"{(path := os.path.join(beside, place).rstrip('/'))}/task.toml"):
            solved, rollouts = (_count(row, key, fields.get(key)) for key in ("solved", "rollouts"))
            python_only = fields.get("python_only")  # Where it is text or NaN, the task itself is asked.
            return Entry(_task_id(path), path, python_only if isinstance(python_only, bool) else None, solved, rollouts)
    raise TaskError(f"{row.place}: there is no task at {listed}; move the tasks together with their index")


def _count(row: Row, key: str, value: object) -> int | None:
    """pandas writes whole numbers with a point, and a missing one as NaN."""
    if value is None or str(value) in ("", "nan"):
        return None
    if not (found := re.fullmatch(r"(\d{1,4})(\.0*)?", str(value).strip())):
        raise TaskError(f"{row.place}: {key} is {str(value)[:40]!r}; give a whole number under 10,000, or leave it out")
    return int(found[1])


class IndexWriter:
    """Lists what is kept in the index, and what is dropped, with the reason, in the file beside it."""

    def __init__(self, path: Path, kept: IO[str], dropped: IO[str]) -> None:
        self._folder, self._kept, self._dropped = os.path.realpath(path.parent), kept, dropped
        self._path, self._count = path, 0
        self._reasons: dict[str, dict[str, int]] = {}

    def keep(self, entry: Entry) -> None:
        fields = {key: getattr(entry, key) for key in entry.__slots__ if getattr(entry, key) is not None}
        print(json.dumps(fields | {"path": os.path.relpath(entry.path, self._folder)}), file=self._kept)
        self._count += 1

    def drop(self, drop: Drop) -> None:
        print(json.dumps(asdict(drop)), file=self._dropped)
        reasons = self._reasons.setdefault(drop.stage, {})
        reasons[drop.reason] = reasons.get(drop.reason, 0) + 1

    def summary(self) -> dict[str, Any]:
        total = self._count + sum(sum(reasons.values()) for reasons in self._reasons.values())
        return {"candidates": total, "dropped": self._reasons, "kept": self._count, "index": str(self._path)}


def describe_funnel(summary: dict[str, Any]) -> str:
    lines = [f"{summary['candidates']:>8,} candidates"]
    for stage, reasons in summary["dropped"].items():
        lines += [f"{-count:>8,} {stage}: {reason}" for reason, count in sorted(reasons.items(), key=lambda r: -r[1])]
    return "\n".join([*lines, f"{summary['kept']:>8,} kept, in {summary['index']}"])


def beside_index(path: Path, kind: str) -> Path:
    return path.with_name(f"{path.stem}.{kind}")


def check_index_path(path: Path, source: Path | None = None) -> None:
    """Only an index may be replaced, and not the one that the candidates come from."""
    if path.suffix != ".jsonl" or path.is_dir():
        raise TaskError(f"{path} cannot be the index; give a file name that ends in .jsonl")
    if path.exists():
        first = next(read_rows(path), None)
        if first and not (isinstance(first.value, dict) and "path" in first.value):
            raise TaskError(f"{path} is not an index, and would be overwritten; give another name")
        if source and path.samefile(source):
            raise TaskError(f"{path} lists the candidates, and would lose those that are dropped; give another name")


@contextmanager
def write_index(path: Path) -> Iterator[IndexWriter]:
    """Both files appear only once they are whole."""
    check_index_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    stages = {
        target: target.with_name(f".{target.name}.partial") for target in (path, beside_index(path, "dropped.jsonl"))
    }
    first, second = stages.values()
    try:
        with open(first, "w") as kept, open(second, "w") as dropped:
            yield IndexWriter(path, kept, dropped)
        for target, stage in stages.items():
            stage.replace(target)
    finally:
        for stage in stages.values():
            stage.unlink(missing_ok=True)
