"""May the agent try again? Only the public tests decide, and no decision says that a solution is correct."""

from collections.abc import Sequence
from enum import StrEnum


class Action(StrEnum):
    RETRY = "retry"
    """Ask for a reply, with feedback on the last one if there is one."""
    EVALUATE = "evaluate"
    """Grade the last solution on all tests, out of the model's sight."""


def next_action(public_results: Sequence[bool], limit: int) -> Action:
    """`public_results` says for each attempt so far whether it passed all public tests. `limit` counts attempts."""
    if limit < 1:
        raise ValueError(f"the limit is {limit}; an episode has at least one attempt")
    if strange := [result for result in public_results if result not in (True, False)]:
        raise ValueError(f"a public result is True or False, not {strange[0]!r}")
    if len(public_results) > limit:
        raise ValueError(f"attempt {limit + 1} came after the end: the limit is {limit}")
    passed = [number for number, result in enumerate(public_results, 1) if result]
    if passed and passed[0] < len(public_results):
        raise ValueError(f"attempt {passed[0] + 1} came after the end: attempt {passed[0]} passed the public tests")
    return Action.EVALUATE if passed or len(public_results) == limit else Action.RETRY
