"""A harness is a function from an instruction and a model connection to a command."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ..sandbox import Files


@dataclass(frozen=True)
class Connection:
    base_url: str
    """Without `/v1`."""
    api_key: str
    max_turns: int


@dataclass(frozen=True)
class Launch:
    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    stdin: bytes = b""
    files: Files = field(default_factory=dict)
    """Written before the command starts, outside the working directory."""


Harness = Callable[[str, Connection], Launch]
