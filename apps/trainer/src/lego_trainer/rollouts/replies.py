"""What a turn's reward needs to know of its reply. It comes from the proxy's record, which no sandbox can reach."""

import warnings
from dataclasses import dataclass

from lego_proxy import Call, Record
from lego_sandbox.harnesses.repair_program import has_code


@dataclass(frozen=True)
class Reply:
    tokens: int
    valid: bool


def read_replies(record: Record) -> dict[int, Reply]:
    """By the number of the call."""
    with warnings.catch_warnings(action="ignore"):  # Python's parser warns about some of what models write.
        return {call.number: Reply(len(call.logprobs), _is_valid(call)) for call in record.calls}


def _is_valid(call: Call) -> bool:
    """A summary, or a sub-agent's answer, is meant to be prose."""
    return not call.malformed_calls and (call.label != "main" or bool(call.reply.calls) or has_code(call.reply.text))
