"""Failures that end a command with one line."""


class SetupError(Exception):
    """The run cannot start as configured. The message names the cause and the fix."""


class RunError(Exception):
    """A run that had started cannot go on."""
