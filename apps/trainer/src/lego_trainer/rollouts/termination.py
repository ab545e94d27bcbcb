"""Why a rollout ended. Whatever the agent can cause is graded at weight 1, so it cannot buy its way out of a 0."""

from enum import StrEnum

from lego_proxy import Record
from lego_sandbox import ExecResult

_SIGNALLED = 128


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
    WORKER_LOST = "worker_lost"
    UNFINISHED = "unfinished"


def agent_termination(result: ExecResult, record: Record | None = None) -> Termination:
    """Harnesses exit 0 at a limit and 1 after finishing, so the sandbox's and the proxy's evidence comes first."""
    if result.limit:
        return Termination.TIME_LIMIT if result.limit == "time" else Termination.SANDBOX_LIMIT
    if record and record.limit:
        return Termination.TURN_LIMIT if record.limit == "turns" else Termination.CONTEXT_LIMIT
    answered = record is not None and _ended_with_an_answer(record) and result.exit_code < _SIGNALLED
    return Termination.COMPLETED if answered or not result.exit_code else Termination.HARNESS_EXITED


def _ended_with_an_answer(record: Record) -> bool:
    """The last reply was the main agent's, and left no tool call open."""
    delivered = [call for call in record.calls if call.number not in record.undelivered]
    if not delivered:
        return False
    last = max(delivered, key=lambda call: call.number)
    return last.label == "main" and not last.reply.calls
