"""A problem, whichever data set it came from."""

from collections.abc import Sequence
from dataclasses import dataclass

Case = dict[str, str]
"""For a program, `input` and `output`. For a function, `code`: a statement that raises if the solution is wrong."""


@dataclass(frozen=True)
class Problem:
    id: str
    instruction: str
    start: str
    """What `solution.py` holds at first."""
    reference: str | None
    public: Sequence[Case]
    private: Sequence[Case]
    imports: str | None = None
    """For a function, the lines that come before the public cases. None for a program."""
    private_imports: str = ""
    """The same for all cases, when they are graded."""
    seconds: float = 10
    """Of CPU time, for one run of a program or for all cases of a function."""
    memory_mb: int = 1024
