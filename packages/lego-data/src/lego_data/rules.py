"""The static stage: what can be held against a task without running it. Its memory does not grow with the tasks."""

import hashlib
import re
import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .patches import changed_lines, touched_paths
from .task import Task


@dataclass(frozen=True)
class Rules:
    min_instruction: int = 20
    """Characters that the instruction has at least."""
    max_instruction: int = 100_000
    """Characters that it has at most."""
    max_fix_files: int = 20
    """Files that the reference fix changes at most."""
    max_fix_lines: int = 1000
    """Lines that it adds and removes at most."""
    max_tests: int = 10_000
    """Tests that are listed at most."""
    max_per_repo: int = 100
    """Tasks that are kept of one repository, in the order in which they come."""
    shared_repos: int = 0
    """With 1, a task may come from a repository that validation has too, as when there is only one."""


@dataclass(frozen=True)
class Drop:
    id: str
    stage: str
    reason: str
    """One of a few phrases, by which drops are counted."""
    detail: str = ""


@dataclass(frozen=True)
class Candidate:
    """What the rules look at, whether it comes from a folder or from a record."""

    id: str
    repo: str | None
    instruction: str
    fix: str | None
    """The reference fix as a diff; empty if it has another form, and None if there is none."""
    test_patch: str
    script: str
    """What else the grader runs."""
    tests: int

    @classmethod
    def of(cls, task: Task) -> "Candidate":
        def text(*paths: Path) -> str:
            return "\n".join(path.read_bytes().decode(errors="replace") for path in paths if path.is_file())

        solution, tests = task.path / "solution", task.path / "tests"
        fix = text(*sorted([*solution.glob("*.patch"), *solution.glob("*.diff")])) or text(solution / "solve.sh")
        fix = fix[max(fix.find("diff --git "), 0) :] if "\n+++ " in fix else ""
        scripts = "" if task.fail_to_pass else text(*tests.glob("*.sh"), *tests.glob("*.diff"))
        return cls(
            task.id,
            task.repo,
            task.instruction,
            fix if task.has_solution() else None,
            task.test_patch().decode(errors="replace"),
            "\n".join([scripts, task.setup, task.command]),
            len(task.fail_to_pass) + len(task.pass_to_pass),
        )


class StaticFilter:
    """Call it with each candidate in turn. It remembers those that it keeps, in a temporary file."""

    def __init__(self, rules: Rules, validation: Iterable[Candidate] = ()) -> None:
        self._rules, self._seen = rules, sqlite3.connect("")
        self._seen.execute("create table seen (key primary key, id, count) without rowid")
        self._held_out = {key: held.id for held in validation for key in _identities(held, with_repo=True)}

    def close(self) -> None:
        self._seen.close()

    def __call__(self, task: Candidate) -> Drop | None:
        found = self._invalid(task) or self._too_large(task) or _leak(task) or self._repeated(task)
        return found and Drop(task.id, "static", *found)

    def _invalid(self, task: Candidate) -> tuple[str, str] | None:
        if task.fix is None:
            return "no reference fix", ""
        if len(task.instruction) < self._rules.min_instruction:
            return "instruction too short", f"{len(task.instruction)} characters"
        return None

    def _too_large(self, task: Candidate) -> tuple[str, str] | None:
        rules, fix = self._rules, task.fix or ""
        for reason, size, most, unit in (
            ("instruction too long", len(task.instruction), rules.max_instruction, "characters"),
            ("fix too large", changed_lines(fix), rules.max_fix_lines, "lines"),
            ("fix too large", len(touched_paths(fix)), rules.max_fix_files, "files"),
            ("too many tests", task.tests, rules.max_tests, "tests"),
        ):
            if size > most:
                return reason, f"{size} {unit}"
        return None

    def _repeated(self, task: Candidate) -> tuple[str, str] | None:
        for identity in _identities(task, with_repo=True) if self._held_out else ():
            if identity in self._held_out and not (identity[0] == "repository" and self._rules.shared_repos):
                return "shared with validation", f"same {identity[0]} as {self._held_out[identity]}"
        keys = [hashlib.blake2b(repr(key).encode(), digest_size=12).digest() for key in _identities(task)]
        for key in keys:
            if earlier := self._seen.execute("select id from seen where key = ?", [key]).fetchone():
                return "duplicate", f"of {earlier[0]}"
        count = self._seen.execute("select count from seen where key = ?", [task.repo]).fetchone() or [0]
        if count[0] >= self._rules.max_per_repo and task.repo:
            return "repository has enough tasks", task.repo
        rows = [(key, task.id, 0) for key in keys] + [(task.repo, "", count[0] + 1)] * bool(task.repo)
        self._seen.executemany("replace into seen values (?, ?, ?)", rows)
        return None


def _identities(task: Candidate, with_repo: bool = False) -> list[tuple[str, object]]:
    keys: list[tuple[str, object]] = [("id", task.id.lower())]
    if task.fix:
        keys.append(("fix", hashlib.blake2b(f"{task.repo}{task.fix}".encode(), digest_size=12).digest()))
    if with_repo and task.repo:
        keys.append(("repository", task.repo))
    if with_repo and len(task.instruction) >= 200:  # A short one may be a template's.
        keys.append(("instruction", hashlib.blake2b("".join(task.instruction.split()).encode()).digest()))
    return keys


def _leak(task: Candidate) -> tuple[str, str] | None:
    if "/solution/" in task.script and re.search(r"(?m)^[^#\n]*(?<![\w./-])/solution/", task.script):
        return "grader applies the reference", "its script uses /solution"
    for part in (task.fix or "").split("\n+++ b/")[1:]:
        path, _, hunks = part.partition("\n")
        if f"\n+++ b/{path}\n" in task.test_patch:
            applied = _edits(hunks) <= _edits(task.test_patch)
            return "grader applies the reference" if applied else "fix and tests share a file", path
        if f"\n+++ b/{path}\n" in task.script and _edits(hunks) <= _edits(task.script):
            return "grader applies the reference", path
    return None


def _edits(diff: str) -> set[str]:
    return {line.rstrip() for line in diff.split("\n") if line.startswith(("+", "-")) and not line.startswith("--- ")}
