"""The trainer: it composes the lego packages into the `lego-rl` command."""
