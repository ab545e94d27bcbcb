"""Writes a Python task as a Harbor folder that Harbor and `read_task` grade by the same tests."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Literal

from .harbor import read_task
from .task import Task, TaskError


def write_task(
    path: Path,
    *,
    instruction: str,
    repository: Mapping[str, str],
    fix: Mapping[str, str],
    hidden_tests: Mapping[str, str],
    fail_to_pass: Sequence[str],
    pass_to_pass: Sequence[str] = (),
    runner: Literal["pytest", "unittest"] = "pytest",
    timeout: float = 600,
) -> Task:
    """`repository`, `fix` (the files that the reference fix replaces) and `hidden_tests` map paths to text."""
    for name in (*repository, *fix, *hidden_tests):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise TaskError(f"{name!r} leads out of the task folder; use a path relative to the repository")
    lists = {"FAIL_TO_PASS": list(fail_to_pass), "PASS_TO_PASS": list(pass_to_pass)}
    files = {
        "instruction.md": instruction.rstrip() + "\n",
        "task.toml": _settings(runner, timeout),
        "environment/Dockerfile": _dockerfile(runner),
        **{f"environment/repo/{name}": text for name, text in repository.items()},
        "solution/solve.sh": '#!/bin/bash\ncp -R "$(dirname "$0")/files/." .\n',
        **{f"solution/files/{name}": text for name, text in fix.items()},
        **{f"tests/{name}": text for name, text in hidden_tests.items()},
        "tests/config.json": json.dumps(lists, indent=2) + "\n",
        "tests/test.sh": _test_script(runner, list(hidden_tests), [*fail_to_pass, *pass_to_pass]),
    }
    for name, text in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(text, encoding="utf-8")
        if name.endswith(".sh"):
            (path / name).chmod(0o755)
    return read_task(path)


def _settings(runner: str, timeout: float) -> str:
    return (
        'schema_version = "1.4"\n\n'
        f'[metadata.lego]\npython_only = true\nrunner = "{runner}"\n\n'
        '[environment]\nworkdir = "/app"\nmemory_mb = 1024\nstorage_mb = 256\n\n'
        f"[agent]\ntimeout_sec = {float(timeout)}\n\n"
        f"[verifier]\ntimeout_sec = {float(timeout)}\n"
    )


def _dockerfile(runner: str) -> str:
    install = "RUN pip install --no-cache-dir pytest\n" if runner == "pytest" else ""
    return f"FROM python:3.12-slim\n{install}WORKDIR /app\nCOPY repo/ /app/\n"


def _test_script(runner: str, test_files: list[str], ids: list[str]) -> str:
    if runner == "unittest":
        ids = [test.replace(".py::", ".").replace("::", ".").replace("/", ".") for test in ids]
    return (
        "#!/bin/bash\n"
        f"(cd /tests && cp --parents --remove-destination -- {shlex.join(test_files)} /app) &&\n"
        f"  cd /app && PYTHONPATH=src python3 -B -m {runner} {shlex.join(ids)}\n"
        "echo $(($? == 0)) > /logs/verifier/reward.txt\n"
    )
