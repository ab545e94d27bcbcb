"""The rule: 1 only if every FAIL_TO_PASS test passes and no PASS_TO_PASS test regresses. No news is a failure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from .shell import Files


@dataclass(frozen=True)
class HiddenTests:
    files: Files
    """Written over the agent's work, relative to the working directory."""
    fail_to_pass: Sequence[str]
    """Ids as pytest writes them: `path.py::Class::test`."""
    pass_to_pass: Sequence[str] = ()
    runner: Literal["pytest", "unittest"] = "pytest"
    timeout: float = 600

    def __post_init__(self) -> None:
        if not self.fail_to_pass:
            raise ValueError("FAIL_TO_PASS is empty, so doing nothing would score 1; list a test that the fix repairs")


@dataclass(frozen=True)
class Verdict:
    reward: float
    reason: str
    results: Mapping[str, str] = field(default_factory=dict)
    """By test id: passed, failed or skipped."""
    output: str = ""
    set_aside: Sequence[str] = ()
    """Changed paths that were not applied because they steer the test runner."""


def judge(
    tests: HiddenTests, results: Mapping[str, str], exit_code: int, untouched: Mapping[str, str]
) -> tuple[float, str]:
    """The reward and the reason for it. `untouched` holds results without the agent's changes.

    Code under test can make a test skip, so a skip is no regression only if the test skips without the changes too.
    """
    for test in tests.fail_to_pass:
        if results.get(test) != "passed":
            return 0.0, f"FAIL_TO_PASS test {test}: {results.get(test, 'did not run')}"
    for test in tests.pass_to_pass:
        if results.get(test) != "passed" and not results.get(test) == untouched.get(test) == "skipped":
            return 0.0, f"PASS_TO_PASS test {test}: {results.get(test, 'did not run')}"
    if exit_code != int("failed" in results.values()):
        return 0.0, f"exit code {exit_code} contradicts the test report"
    return 1.0, "all listed tests pass"
