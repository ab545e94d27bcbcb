"""Records to task folders, one at a time. A bad record costs only itself, and no folder is ever overwritten."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast, get_args

from pydantic import ValidationError

from .convert import task_files
from .problems import ProblemFamily, problem_family, problem_files, read_problem
from .record import Family, Record
from .repos import repo_name
from .rows import Row
from .rules import Candidate, Drop
from .schema import describe
from .task import TaskError
from .writer import Content, as_file, new_folder, write_files


@dataclass(frozen=True)
class Imported:
    place: str
    id: str
    status: Literal["written", "unchanged", "dropped", "failed"]
    drop: Drop | None = None
    """Why there is no folder."""
    python_only: bool = False


def import_records(
    rows: Iterable[Row],
    out: Path,
    family: Family | ProblemFamily | None = None,
    image_prefix: str = "",
    keep: Callable[[Candidate], Drop | None] | None = None,
    public_tests: int = 1,
) -> Iterator[Imported]:
    """Without `family`, each record's fields tell it. Records that `keep` has a reason against are not written.

    `public_tests` is how many of a HumanEval or MBPP problem's tests give feedback.
    """
    for row in rows:
        name = ""
        try:
            if row.error or not isinstance(row.value, dict):
                raise TaskError(row.error or "a record must be a JSON object")
            kind = family or problem_family(row.value)
            if is_problem := kind in get_args(ProblemFamily):
                task, files = _problem(row.value, cast(ProblemFamily, kind), public_tests)
            else:
                record = Record.model_validate(row.value)
                name, kind = record.instance_id, cast(Family, kind or record.family())
                task, files = _candidate(record, kind), task_files(record, kind, image_prefix)
            name = task.id
            if drop := keep and keep(task):
                yield Imported(row.place, name, "dropped", drop)
            else:
                status: Literal["written", "unchanged"] = "written" if _write(f"{out}/{name}", files) else "unchanged"
                yield Imported(row.place, name, status, python_only=is_problem)
        except (ValueError, RecursionError) as error:  # A TaskError, or text that cannot be encoded or split.
            yield Imported(row.place, name, "failed", Drop(name, "import", "bad record", f"{row.place}: {_why(error)}"))


def _why(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return describe(error)
    return "a field is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _problem(record: dict[str, Any], family: ProblemFamily, public: int) -> tuple[Candidate, dict[str, Content]]:
    problem = read_problem(record, family, public)
    fix = "" if problem.reference else None
    return Candidate(problem.id, None, problem.instruction, fix, "", "", 2), problem_files(problem)


def _candidate(record: Record, family: Family) -> Candidate:
    script = record.eval_script if family == "openswe" else ""
    repo, tests = repo_name(record.repo, record.instance_id), len(record.fail_to_pass) + len(record.pass_to_pass)
    instruction = record.problem_statement.strip()
    return Candidate(record.instance_id, repo, instruction, record.patch or None, record.test_patch, script, tests)


def _write(folder: str, files: Mapping[str, Content]) -> bool:
    """False if the folder holds just this already."""
    if not os.path.lexists(folder):
        with new_folder(folder) as stage:
            os.mkdir(f"{stage}/environment")  # Harbor knows a task by it, also where it is empty.
            write_files(stage, files)
        return True
    for name, content in files.items():
        if not os.path.isfile(f"{folder}/{name}") or Path(folder, name).read_bytes() != as_file(content)[1]:
            raise TaskError(f"{folder} exists with another {name}; is the id used twice? To import anew, delete it")
    return False
