"""For the commands that take no config keys."""

from ..errors import SetupError


def refuse_unknown(rest: list[str]) -> None:
    if rest:
        raise SetupError(f"unknown argument {rest[0]!r}; --help lists those of this command")
