"""Grading. Whatever the agent's changes cause is a verdict; only a failure without them is a `GraderError`."""

import json
import secrets
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from importlib.resources import files

from . import tamper
from .shell import Files, Result, Shell
from .verdict import HiddenTests, Verdict, judge

KEPT_OUTPUT = 64 * 1024
"""Characters of test output in a verdict, from the end."""


class GraderError(RuntimeError):
    """The tests cannot run even without the agent's changes. This is no reward, which is not the same as 0."""


class Verifier:
    """Grades changes to one task. Each call of `start` must give a fresh sandbox in the task's starting state."""

    def __init__(self, tests: HiddenTests, start: Callable[[], AbstractAsyncContextManager[Shell]]) -> None:
        self._tests, self._start = tests, start

    async def grade(self, changes: Files | None) -> Verdict:
        """`changes` is None if the agent left more than its sandbox could hand back."""
        if changes is None:
            return Verdict(0.0, "the changes are too large")
        ids = [*self._tests.fail_to_pass, *self._tests.pass_to_pass]
        test_files = sorted({test.partition("::")[0] for test in ids})
        async with self._start() as shell:
            kept = {path: file for path, file in changes.items() if not await _steers_runner(shell, path, file)}
            result, report = await self._run(shell, test_files) if await shell.write(kept) else (None, None)
        set_aside = sorted(changes.keys() - kept.keys())
        output = result.output[-KEPT_OUTPUT:] if result else ""
        if result and report is not None and not result.limit:
            skips = any(report.get(test) == "skipped" for test in self._tests.pass_to_pass)
            untouched = (await self._run_untouched(test_files))[1] if skips else None
            return Verdict(*judge(self._tests, report, result.exit_code, untouched or {}), report, output, set_aside)
        await self._prove_runner()
        if result is None:
            return Verdict(0.0, "the changes leave no room for the tests", set_aside=set_aside)
        reason = f"the tests hit the {result.limit} limit" if result.limit else "the tests ended without a report"
        return Verdict(0.0, reason, {}, output, set_aside)

    async def _run(self, shell: Shell, test_files: list[str]) -> tuple[Result | None, dict[str, str] | None]:
        folder = f"/tmp/{secrets.token_hex(8)}"
        program = (0o100644, files(__package__).joinpath("runner_program.py").read_bytes())
        if not await shell.write({**self._tests.files, f"{folder}/run.py": program}):
            return None, None
        argv = ["python3", "-u", f"{folder}/run.py", self._tests.runner, f"{folder}/report.json", *test_files]
        result = await shell.exec(argv, timeout=self._tests.timeout)
        return result, _parse(await shell.read(f"{folder}/report.json"))

    async def _run_untouched(self, test_files: list[str]) -> tuple[Result | None, dict[str, str] | None]:
        async with self._start() as shell:
            return await self._run(shell, test_files)

    async def _prove_runner(self) -> None:
        """Start the runner on no tests, where the agent has no say in the result."""
        result, report = await self._run_untouched([])
        if report is None:
            cause = result.output.strip()[-500:] or f"{result.limit} limit" if result else "the test files do not fit"
            raise GraderError(f"{self._tests.runner} cannot start in this task's sandbox: {cause}")


async def _steers_runner(shell: Shell, path: str, file: tuple[int, bytes] | None) -> bool:
    if not tamper.is_shared_config(path):
        return tamper.steers_runner(path)
    is_link = file is not None and file[0] == 0o120000
    before, after = await shell.read(path) or b"", file[1] if file else b""
    return is_link or tamper.pytest_settings(path, before) != tamper.pytest_settings(path, after)


def _parse(report: bytes | None) -> dict[str, str] | None:
    try:
        results = json.loads(report or b"")
    except (ValueError, RecursionError):
        return None
    return results if isinstance(results, dict) and all(isinstance(r, str) for r in results.values()) else None
