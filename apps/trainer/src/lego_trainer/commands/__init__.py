"""One module per command. Its docstring is the command's summary, and it has `add_arguments` and `run`.

`run(args, rest)` gives the result for `--json`, and the same as text. `rest` holds the words that the parser did not
know, which set config keys. A module imports what does the work only inside `run`, so that `--help` is quick.
A result with `problems` ends the command with exit code 1.
"""

import argparse
from typing import Any

Report = tuple[dict[str, Any], str]


def printable(text: str) -> str:
    """Text from a sandbox must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return int(text)
