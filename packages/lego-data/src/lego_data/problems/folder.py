"""A problem as the files of a Harbor folder. Private tests go under `tests/` alone, which the agent never gets."""

import ast
import json
from collections.abc import Sequence
from importlib.resources import files

from ..harbor_script import TestPlan, test_script
from ..writer import Content, executable, task_toml
from .problem import Case, Problem

_JUDGE = files(__package__).joinpath("judge_program.py").read_text(encoding="utf-8")
_HIDDEN = "test_solution.py"
_SPARE_MB, _SPARE_SECONDS = 512, 600
_TEST_PROGRAM = """
import unittest


class Test(unittest.TestCase):
    def test_public(self):
        self.check("public")

    def test_private(self):
        self.check("private")

    def check(self, part):
        with open("test_solution.json", encoding="utf-8") as file:
            tests = json.load(file)
        for case in tests[part]:
            if found := failure(case, tests["seconds"], tests["memory_mb"]):
                self.fail(found)
"""


def problem_files(problem: Problem) -> dict[str, Content]:
    limits = {"seconds": problem.seconds, "memory_mb": problem.memory_mb}
    # With no public test, the solution must still load.
    public = {**limits, "imports": problem.imports, "cases": problem.public or [{"code": ""}]}
    if problem.imports is None:
        cases = {**limits, "public": problem.public, "private": problem.private}
        # In one file, since the solution could put a package in the place of any module beside it.
        hidden = {
            _HIDDEN: _JUDGE.partition("if __name__ ==")[0] + _TEST_PROGRAM,
            "test_solution.json": json.dumps(cases),
        }
    else:
        hidden = {_HIDDEN: _function_tests(problem)}
    plan = TestPlan("unittest", tuple(f"{_HIDDEN}::Test::test_{part}" for part in ("public", "private")), ())
    seconds = float(_SPARE_SECONDS + problem.seconds * (len(problem.public) + len(problem.private)))
    settings: dict[str, dict[str, object]] = {
        "metadata.lego": {"python_only": True, "runner": "unittest"},
        "environment": {"workdir": "/app", "memory_mb": problem.memory_mb + _SPARE_MB, "storage_mb": 256},
        "agent": {"timeout_sec": float(_SPARE_SECONDS)},
        "verifier": {"timeout_sec": seconds},
    }
    folder: dict[str, Content] = {
        "instruction.md": problem.instruction + "\n",
        "task.toml": task_toml(settings),
        "environment/Dockerfile": "FROM python:3.12-slim\nWORKDIR /app\nCOPY repo/ /app/\n",
        "environment/repo/solution.py": problem.start,
        "environment/repo/public_tests.py": _JUDGE,
        "environment/repo/public_tests.json": json.dumps(public, indent=1),
        **{f"tests/{name}": content for name, content in hidden.items()},
        "tests/config.json": plan.lists(),
        "tests/test.sh": executable(test_script(plan, "cp --remove-destination /tests/test_solution.* /app\ncd /app")),
    }
    if problem.reference:
        folder["solution/solution.py"] = problem.reference
        folder["solution/solve.sh"] = executable('#!/bin/bash\ncp "$(dirname "$0")/solution.py" solution.py\n')
    return folder


def _function_tests(problem: Problem) -> str:
    """These share a process with the solution, where the verifier notices a value that equals anything."""
    start = f"import signal\nimport unittest\n\nsignal.setitimer(signal.ITIMER_PROF, {problem.seconds})\n"
    methods = [_method("test_public", problem.public), _method("test_private", problem.private)]
    case = ast.parse("class Test(unittest.TestCase): ...")
    case.body[0].body = methods  # type: ignore[attr-defined]
    return f"{start}\n{problem.private_imports}\n\n{ast.unparse(case)}\n"


def _method(name: str, cases: Sequence[Case]) -> ast.stmt:
    """Built as a tree, as indenting the text would change strings of several lines."""
    method = ast.parse(f"def {name}(self): pass").body[0]
    method.body = [line for case in cases for line in ast.parse(case["code"]).body] or [ast.Pass()]  # type: ignore[attr-defined]
    return method
