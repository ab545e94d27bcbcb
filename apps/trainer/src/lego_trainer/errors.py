"""Failures that end a command with one line each."""

import sys


class SetupError(Exception):
    """The run cannot start as configured. Each argument is one problem, and names its cause and its fix."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class RunError(Exception):
    """A run that had started cannot go on."""


def user_errors() -> tuple[type[Exception], ...]:
    """Errors whose message names the cause and the fix. One from a package that is not loaded cannot have occurred."""
    names = {
        "builtins": ["OSError"],
        "lego_data": ["TaskError"],
        "lego_proxy": ["FormatError", "JournalError"],
        "lego_sandbox": ["SandboxError"],
        __name__: ["SetupError", "RunError"],
    }
    return tuple(getattr(sys.modules[module], name) for module in names.keys() & sys.modules for name in names[module])


def problems(error: Exception) -> list[str]:
    return [" ".join(str(part).split()) for part in (error.args if isinstance(error, SetupError) else [error])]
