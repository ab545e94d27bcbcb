"""Why a rollout ended. Whatever the agent can cause is graded at weight 1, so it cannot buy its way out of a 0."""

from enum import StrEnum

from lego_proxy import Record
from lego_sandbox import ExecResult


class Termination(StrEnum):
    COMPLETED = "completed"
    TURN_LIMIT = "turn_limit"
    CONTEXT_LIMIT = "context_limit"
    TIME_LIMIT = "time_limit"
    SANDBOX_LIMIT = "sandbox_limit"
    HARNESS_EXITED = "harness_exited"
    # The rest have no reward, and weight 0.
    NOTHING_SAMPLED = "nothing_sampled"
    SETUP_FAILED = "setup_failed"
    ENGINE_FAILED = "engine_failed"
    GRADER_FAILED = "grader_failed"


def agent_termination(result: ExecResult, record: Record | None = None) -> Termination:
    """The sandbox's and the proxy's evidence comes before the exit code."""
    if result.limit:
        return Termination.TIME_LIMIT if result.limit == "time" else Termination.SANDBOX_LIMIT
    if record and record.limit:
        return Termination.TURN_LIMIT if record.limit == "turns" else Termination.CONTEXT_LIMIT
    return Termination.HARNESS_EXITED if result.exit_code else Termination.COMPLETED
