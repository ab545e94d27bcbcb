"""A SQLite index of a run's rollouts. It holds nothing of its own: delete it, and it is built again.

It follows `rollouts.jsonl` by offset, and `metrics.jsonl` by a mark of each line, because a resume rewrites that file.
"""

import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import islice
from typing import Any

from .behaviour import observe
from .conversation import read_conversation
from .run import Json, Slot, StoredRun, parse_rollout
from .summaries import key_of, settle, summarize_step, task_grid, visits
from .vocabulary import Vocabulary

FILE = ".index.sqlite"
PENDING = -1
"""The step of a rollout that no line of the metrics covers yet."""
SELECTIONS = ("step", "group", "task", "ending", "solved")

_VERSION = 1
"""Raise it with any change to the tables or to the rules that fill them."""
_BATCH = 256
_LISTED = 500
_UNPLACED = {"step": None, "state": "pending", "solved": None, "signal": None}
_SCHEMA = f"""
    DROP TABLE IF EXISTS rollouts; DROP TABLE IF EXISTS steps; DROP TABLE IF EXISTS notes;
    DROP TABLE IF EXISTS tasks;
    CREATE TABLE rollouts (arrival INTEGER PRIMARY KEY, id UNIQUE, split, batch, row,
        by_step TEXT, by_group TEXT, by_task TEXT, by_ending TEXT, by_solved TEXT);
    CREATE INDEX batches ON rollouts (split, batch);
    {"".join(f"CREATE INDEX by_{name} ON rollouts (by_{name});" for name in SELECTIONS)}
    CREATE TABLE steps (step INTEGER PRIMARY KEY, mark, summary, visits);
    CREATE TABLE tasks (name PRIMARY KEY);
    CREATE TABLE notes (name PRIMARY KEY, value);
    PRAGMA user_version = {_VERSION};
"""


class Index:
    """Any thread may call it, and several processes may share its file."""

    def __init__(self, run: StoredRun) -> None:
        self.run, self.vocabulary = run, Vocabulary(run)
        self._lock = threading.RLock()
        self._db = _connect(run)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def update(self) -> None:
        while not self.advance():
            pass

    def advance(self) -> bool:
        """Does a bounded piece of work, and says whether the index is up to date."""
        metrics = self.run.metrics()  # First: a step's rollouts are all stored before its line is.
        if self._add_rollouts():
            return False
        marks = {
            line["step"]: key_of(line.get("time"), line.get("groups"), line.get("val_rollouts")) for line in metrics
        }
        if dict(self._query("SELECT step, mark FROM steps")) == marks:
            return True
        with self._writing():
            known = dict(self._query("SELECT step, mark FROM steps"))
            for step in (step for step, mark in known.items() if marks.get(step) != mark):
                self._forget(step)
            fresh = [line for line in metrics if known.get(line["step"]) != marks[line["step"]]]
            for line in fresh:
                self._conclude(line, marks[line["step"]])
            grid = task_grid((step, json.loads(seen)) for step, seen in self._query("SELECT step, visits FROM steps"))
            self._set_note("tasks", grid)
            self._set_note("steps", key_of(marks))
        return True

    def progress(self) -> Json:
        """`rollouts` and `steps` change when a page has something new to show."""
        offset, size = self._note("offset", 0), self.run.size("rollouts.jsonl")
        pending = self._query("SELECT count(*) FROM rollouts WHERE by_step = ?", PENDING)[0][0]
        share = min(offset / size, 1) if size else 1
        return {"indexed": share, "rollouts": offset, "steps": self._note("steps", ""), "pending": pending}

    def steps(self) -> dict[int, list[Json]]:
        return {step: json.loads(summary) for step, summary in self._query("SELECT step, summary FROM steps")}

    def tasks(self) -> Json:
        grid: Json = self._note("tasks", {"train": [], "val": []})
        return grid

    def task_names(self) -> list[str]:
        return [name for (name,) in self._query("SELECT name FROM tasks")]

    def rollout(self, rollout_id: str) -> Json | None:
        return next(iter(self._rows("id = ?", rollout_id)), None)

    def ids(self) -> list[str]:
        return [name for (name,) in self._query("SELECT id FROM rollouts ORDER BY arrival")]

    def selections(self) -> Iterator[tuple[str, str]]:
        for name in SELECTIONS:
            values = self._query(f"SELECT DISTINCT by_{name} FROM rollouts WHERE by_{name} NOT NULL")
            yield from ((name, value) for (value,) in values)

    def select(self, name: str, value: str) -> tuple[list[Json], bool]:
        """The rollouts, and whether that is all of them: a list that grows with the run is cut to its latest."""
        column = f"by_{SELECTIONS[SELECTIONS.index(name)]}"
        if name in ("step", "group") and value != str(PENDING):
            return self._rows(f"{column} = ? ORDER BY arrival", value), True
        rows = self._rows(f"{column} = ? ORDER BY arrival DESC LIMIT {_LISTED + 1}", value)
        return rows[:_LISTED][::-1], len(rows) <= _LISTED

    def _add_rollouts(self) -> bool:
        """Journals are read outside the lock, so that pages are served meanwhile."""
        with self._lock:
            offset, (length, mark) = self._note("offset", 0), self._note("last_line", (0, ""))
        if offset and key_of(next(self.run.lines("rollouts.jsonl", offset - length), None)) != mark:
            with self._writing():  # Another run has taken this folder.
                for table in ("rollouts", "steps", "tasks", "notes"):
                    self._db.execute(f"DELETE FROM {table}")
            return True
        if not (lines := list(islice(self.run.lines("rollouts.jsonl", offset), _BATCH))):
            return False
        rows = [self._describe(summary) for summary in map(parse_rollout, lines) if summary]
        with self._writing():
            if self._note("offset", 0) == offset:
                for row in rows:
                    self._insert(row)
                self._set_note("offset", offset + sum(map(len, lines)))
                self._set_note("last_line", (len(lines[-1]), key_of(lines[-1])))
        return True

    def _describe(self, summary: Json) -> Json:
        conversation = read_conversation(self.run, summary["id"], self.vocabulary)
        place = {**asdict(Slot.of(summary["id"])), "key": key_of(summary["task"]), **_UNPLACED}
        return summary | place | observe(conversation, summary["reward"])

    def _insert(self, row: Json) -> None:
        group = row["batch"] if row["split"] == "train" else None
        self._db.execute(
            "REPLACE INTO rollouts (id, split, batch, row, by_step, by_group, by_task) VALUES (?,?,?,?,?,?,?)",
            (row["id"], row["split"], row["batch"], json.dumps(row), PENDING, group, row["key"]),
        )
        self._db.execute("REPLACE INTO tasks VALUES (?)", (row["task"].encode(errors="replace").decode(),))

    def _conclude(self, metrics: Json, mark: str) -> None:
        batches = [("train", number) for number in metrics.get("groups", ())]
        batches += [("val", metrics["step"])] * ("val_rollouts" in metrics)
        rows = [row for batch in batches for row in self._rows("split = ? AND batch = ? ORDER BY arrival", *batch)]
        settle(rows)
        self._place([row | {"step": metrics["step"]} for row in rows])
        values = (metrics["step"], mark, json.dumps(summarize_step(rows)), json.dumps(visits(rows)))
        self._db.execute("REPLACE INTO steps VALUES (?,?,?,?)", values)

    def _forget(self, step: int) -> None:
        self._place([row | _UNPLACED for row in self._rows("by_step = ?", step)])
        self._db.execute("DELETE FROM steps WHERE step = ?", (step,))

    def _place(self, rows: Iterable[Json]) -> None:
        for row in rows:
            shown = row["state"] in ("counted", "retried")
            ending = key_of(row["split"], row["harness"], row["termination"]) if shown else None
            self._db.execute(
                "UPDATE rollouts SET row = ?, by_step = ?, by_ending = ?, by_solved = ? WHERE id = ?",
                (json.dumps(row), PENDING if row["step"] is None else row["step"], ending, row["solved"], row["id"]),
            )

    def _rows(self, condition: str, *values: object) -> list[Json]:
        return [json.loads(row) for (row,) in self._query(f"SELECT row FROM rollouts WHERE {condition}", *values)]

    def _note(self, name: str, default: Any) -> Any:
        found = self._query("SELECT value FROM notes WHERE name = ?", name)
        return json.loads(found[0][0]) if found else default

    def _set_note(self, name: str, value: object) -> None:
        self._db.execute("REPLACE INTO notes VALUES (?, ?)", (name, json.dumps(value)))

    def _query(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(statement, values).fetchall()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock, self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield


def _connect(run: StoredRun) -> sqlite3.Connection:
    """In the run folder if that can be written. Otherwise in a temporary file, which goes with the process."""
    path = run.path / FILE
    for _ in range(2 * (not path.is_symlink())):
        try:
            return _open(str(path))
        except sqlite3.OperationalError:
            break
        except sqlite3.DatabaseError:  # It is damaged.
            with suppress(OSError):
                path.unlink()
    return _open("")


def _open(path: str) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=120, isolation_level=None, check_same_thread=False)
    try:
        if db.execute("PRAGMA user_version").fetchone() != (_VERSION,):
            db.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} COMMIT;")
        db.execute(f"PRAGMA user_version = {_VERSION}")  # Only a write shows that it can be written.
    except sqlite3.Error:
        db.close()
        raise
    return db
