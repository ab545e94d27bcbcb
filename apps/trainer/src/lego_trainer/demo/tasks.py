"""Writes `bugs.toml` out as Harbor folders. No validation function appears among the training tasks."""

import io
import re
import textwrap
import tomllib
from ast import literal_eval
from contextlib import redirect_stdout
from importlib.resources import files
from pathlib import Path
from typing import Any

from lego_data import write_task

_BUG = re.compile("«(.*)\\|(.*)»")
_TEST_HEADER = """\
import signal
import unittest

signal.setitimer(signal.ITIMER_PROF, 0.5)  # Ends an endless loop by its CPU time, however busy the machine is.

from solution import {name}


class Test(unittest.TestCase):"""


def write_tasks(folder: Path) -> None:
    """Fill `folder/train` and `folder/validation`."""
    kinds = tomllib.loads(files(__package__).joinpath("bugs.toml").read_text(encoding="utf-8"))
    numbers: dict[str, int] = {}
    for kind, functions in kinds.items():
        for name, (parameters, returns, body, arguments) in functions.items():
            # Two functions that differ only in their names count as one, so they land in the same split.
            anonymous = _BUG.sub(r"\1", body)
            for position, parameter in enumerate(parameters.split(", ")):
                anonymous = re.sub(rf"\b{parameter}\b", f"#{position}", anonymous)
            split = "train" if numbers.setdefault(anonymous, len(numbers) + 1) % 4 else "validation"
            _write(folder / split / f"{kind}-{name}", name, parameters, returns, body, arguments)


def _write(path: Path, name: str, parameters: str, returns: str, body: str, arguments: str) -> None:
    right, wrong = (
        f"def {name}({parameters}):\n{textwrap.indent(_BUG.sub(side, body), '    ')}\n" for side in (r"\1", r"\2")
    )
    cases = {f"test_{number}": case for number, case in enumerate(arguments.split("; "), 1)}
    expected = {test: _call(right, name, case) for test, case in cases.items()}
    failing = [test for test, case in cases.items() if _call(wrong, name, case) != expected[test]]

    def test_file(tests: list[str]) -> str:
        checks = [
            f"\n    def {t}(self):\n        self.assertEqual({name}({cases[t]}), {expected[t]!r})\n" for t in tests
        ]
        return _TEST_HEADER.format(name=name) + "".join(checks)

    write_task(
        path,
        instruction=f"The function `{name}` has a bug. It should return {returns}.",
        repository={"solution.py": wrong, "test_public.py": test_file(failing[:1])},
        fix={"solution.py": right},
        hidden_tests={"test_hidden.py": test_file(list(cases))},
        fail_to_pass=[f"test_hidden.py::Test::{test}" for test in failing],
        pass_to_pass=[f"test_hidden.py::Test::{test}" for test in cases if test not in failing],
        runner="unittest",
        timeout=120,
    )


def _call(source: str, name: str, arguments: str) -> object:
    """Run a function from `bugs.toml`. Nothing that a policy wrote comes here."""
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    try:
        with redirect_stdout(io.StringIO()):
            return namespace[name](*literal_eval(f"[{arguments}]"))
    except TypeError as error:
        return error
