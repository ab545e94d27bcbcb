"""Runs inside the grading sandbox: `runner_program.py RUNNER REPORT FILE...` writes {test id: outcome} to REPORT.

The runner is imported before the working directory joins the path, so no file there can stand in for it.
"""

import importlib.machinery
import json
import os
import sys
import traceback
import types
from typing import Any


class PytestOutcomes:
    """A pytest plugin. A test has failed if its set-up, call or teardown has."""

    def __init__(self) -> None:
        self.results: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self.results[report.nodeid] = "failed"
        elif report.when == "call" or report.skipped:
            self.results.setdefault(report.nodeid, report.outcome)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.results[report.nodeid] = "failed"


def run_pytest(pytest: Any, files: list[str]) -> dict[str, str]:
    outcomes = PytestOutcomes()
    options = ["-q", "--tb=short", "--rootdir=.", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    if files:
        pytest.main([*options, *files], plugins=[outcomes])
    return outcomes.results


def load_file(file: str) -> Any:
    """By its path: an import by name would prefer a package of that name, which the agent could add."""
    name = os.path.splitext(os.path.normpath(file))[0].replace("/", ".")
    loader = importlib.machinery.SourceFileLoader(name, os.path.abspath(file))
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, module.__package__ = loader.path, name.rpartition(".")[0]
    loader.exec_module(module)
    return module


def run_unittest(unittest: Any, files: list[str]) -> dict[str, str]:
    results = {}
    for file in files:
        try:
            suites = unittest.defaultTestLoader.loadTestsFromModule(load_file(file))
        except Exception:  # noqa: BLE001 - importing the code under test can raise anything.
            traceback.print_exc()
            results[file] = "failed"
            continue
        for test in (test for suite in suites for test in suite):
            result = unittest.TestResult()
            unittest.TestSuite([test]).run(result)  # A suite also runs the class's and the module's fixtures.
            test_id = "::".join([file, *test.id().split(".")[-2:]])
            skipped = result.skipped or result.expectedFailures
            results[test_id] = "failed" if not result.wasSuccessful() else "skipped" if skipped else "passed"
            print(test_id, results[test_id], *(trace for _, trace in result.errors + result.failures), sep="\n")
    return results


def main() -> None:
    name, report, *files = sys.argv[1:]
    runner = importlib.import_module(name)
    sys.path[:1] = [os.getcwd(), *([os.path.abspath("src")] if os.path.isdir("src") else [])]
    results = (run_pytest if name == "pytest" else run_unittest)(runner, files)
    with open(report, "w") as file:
        json.dump(results, file)
    sys.stdout.flush()
    os._exit(int("failed" in results.values()))  # Skips exit hooks, which could rewrite the report.


if __name__ == "__main__":
    main()
