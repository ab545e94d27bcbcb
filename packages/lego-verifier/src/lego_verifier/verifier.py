"""Grading. Whatever the agent's changes cause is a verdict; only a failure without them is a `GraderError`.

Whatever looks wrong in a run is held against the baseline: the same tests on the reference fix, or on no change if
there is none. The baseline runs only when it is needed, and once.
"""

import asyncio
import re
import secrets
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Generic, TypeVar

from .runs import Run, run_command, run_python, run_script
from .shell import Files, Shell
from .suspects import suspect_text
from .tamper import Sieve
from .tests import HiddenTests, ScriptTests
from .verdict import Verdict, excusable, shortfalls

_T = TypeVar("_T")
_ORIGINAL_FILES, _ORIGINAL_BYTES = 200, 2 << 20
_APPLY = 'git -c safe.directory="*" apply --whitespace=nowarn "$1" || patch --batch --forward -p1 -i "$1"'
_MISSING_TOOL = re.compile(r"command not found|No module named '?pytest|Could not resolve|failure in name resolution")


class GraderError(RuntimeError):
    """The tests cannot run even without the agent's changes. This is no reward, which is not the same as 0."""


class _Once(Generic[_T]):
    """A result that is computed on first use. A failure is not remembered."""

    def __init__(self, compute: Callable[[], Awaitable[_T]]) -> None:
        self._compute, self._lock = compute, asyncio.Lock()
        self._known: list[_T] = []

    async def __call__(self) -> _T:
        async with self._lock:
            if not self._known:
                self._known.append(await self._compute())
            return self._known[0]

    def forget(self) -> None:
        self._known.clear()


class Verifier:
    """Grades changes to one task. Each call of `start` must give a fresh sandbox in the task's starting state.

    `reference` is the reference fix, or a function that gets it. It is never graded: it shows what is normal here.
    With `originals`, a verdict has what is needed to show the changes as a diff, though the code be only in an image.
    """

    def __init__(
        self,
        tests: HiddenTests | ScriptTests,
        start: Callable[[], AbstractAsyncContextManager[Shell]],
        reference: Files | Callable[[], Awaitable[Files | None]] | None = None,
        originals: bool = False,
    ) -> None:
        self._tests, self._start, self._given, self._wants_originals = tests, start, reference, originals
        self._reference, self._baseline = _Once(self._get_reference), _Once(self._run_baseline)
        self._prove_tests, self._sieve = _Once(self._prove), Sieve(tests, self._reference)

    async def grade(self, changes: Files | None) -> Verdict:
        """`changes` is None if the agent left more than its sandbox could hand back."""
        if changes is None:
            return Verdict(0.0, "the changes are too large")
        async with self._start() as shell:
            originals = await _read_originals(shell, changes) if self._wants_originals else {}
            run, set_aside = await self._run_in(shell, changes)
        if run.failure:
            await self._prove_tests()
            return Verdict(0.0, run.failure, {}, run.output, set_aside, (), originals)
        flags = sorted(set(run.findings) - set((await self._usual()).findings)) if run.findings else []
        reward, reason = (0.0, f"flagged: {flags[0]}") if flags else await self._judge(run)
        return Verdict(reward, reason, run.results, run.output, set_aside, flags, originals)

    async def _judge(self, run: Run) -> tuple[float, str]:
        if isinstance(self._tests, ScriptTests):
            # A script may carry on without its tools and write 0, whatever the agent did.
            suspect = run.reward <= 0 and self._given is not None and _MISSING_TOOL.search(run.output)
            if suspect and (usual := await self._usual()).reward <= 0 and _MISSING_TOOL.search(usual.output):
                raise GraderError(f"test.sh lacks a tool or the network, also for the reference fix: {_tail(usual)}")
            return run.reward, f"test.sh gave {run.reward:g}"
        missed = shortfalls(self._tests, run.results)
        unexcused = [each for each in missed if not excusable(each, self._given is not None)]
        if missed and not unexcused:
            usual_misses = set(shortfalls(self._tests, (await self._usual()).results))
            unexcused = [each for each in missed if each not in usual_misses]
        return (0.0, "{} test {}: {}".format(*unexcused[0])) if unexcused else (1.0, "all listed tests pass")

    async def _run(self, changes: Files, empty: bool = False) -> Run:
        async with self._start() as shell:
            return (await self._run_in(shell, changes, empty))[0]

    async def _run_in(self, shell: Shell, changes: Files, empty: bool = False) -> tuple[Run, list[str]]:
        tests = self._tests
        kept, set_aside = await self._sieve.sift(shell, changes)
        watched = isinstance(tests, HiddenTests) and not tests.command
        in_text = [] if watched else await suspect_text(shell, kept)
        if isinstance(tests, HiddenTests) and tests.patch:
            await _apply_tests(shell, tests)
        if kept and not await shell.write(kept):
            run = Run(failure="the changes leave no room for the tests")
        elif isinstance(tests, ScriptTests):
            run = await run_script(shell, tests)
        elif watched:
            run = await run_python(shell, tests, self._given is None, empty)
        else:
            run = await run_command(shell, tests)
        return replace(run, findings=[*run.findings, *in_text]), set_aside

    async def _get_reference(self) -> Files:
        return (await self._given() if callable(self._given) else self._given) or {}

    async def _run_baseline(self) -> Run:
        return await self._run(await self._reference())

    async def _usual(self) -> Run:
        if (run := await self._baseline()).failure:
            self._baseline.forget()  # It may have met a busy machine.
        return run

    async def _prove(self) -> None:
        """Get a report where the agent has no say. A bug that hangs the tests must not excuse an agent that left it."""
        if isinstance(self._tests, HiddenTests) and not self._tests.command:
            run = await self._run({}, empty=True)
        else:
            run = await self._usual()
            if run.failure and await self._reference():
                run = await self._run({})
            # With no fix to try, tests that do not compile or end without one may be just as they should be.
            if self._given is None and not _MISSING_TOOL.search(run.output):
                return
        if run.failure:
            raise GraderError(f"the tests cannot run in this task's sandbox: {run.failure}: {_tail(run)}")


async def _read_originals(shell: Shell, changes: Files) -> dict[str, bytes | None]:
    originals, room = dict[str, bytes | None](), _ORIGINAL_BYTES
    for path in sorted(changes)[:_ORIGINAL_FILES]:
        if len((content := await shell.read(path)) or b"") <= room:
            originals[path], room = content, room - len(content or b"")
    return originals


async def _apply_tests(shell: Shell, tests: HiddenTests) -> None:
    """Before the agent's changes are written, so that they cannot make it fail."""
    path = f"/tmp/{secrets.token_hex(8)}.patch"
    if not await shell.write({path: (0o100644, tests.patch)}):
        raise GraderError("the test patch does not fit into the sandbox; raise its disk limit")
    done = await shell.exec(["bash", "-c", _APPLY, "bash", path], timeout=max(tests.timeout, 60))
    if done.exit_code or done.limit:
        raise GraderError(f"the test patch does not apply to the starting state: {done.output.strip()[-500:]}")


def _tail(run: Run) -> str:
    return run.output.strip()[-500:]
