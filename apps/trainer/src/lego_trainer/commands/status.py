"""Show a run's progress, the time left, and alarms with their evidence."""

import argparse
from pathlib import Path
from typing import Any

from . import Report, printable
from .words import refuse_unknown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")


async def run(args: argparse.Namespace, rest: list[str]) -> Report:
    from ..review.run import StoredRun
    from ..review.status import status

    refuse_unknown(rest)
    result = status(StoredRun(args.folder))
    return result, "\n".join(printable(line.replace("\n", " ")) for line in _describe(result))


def _describe(result: dict[str, Any]) -> list[str]:
    from ..review.alarms import duration

    place = "before its first step" if result["step"] is None else f"at step {result['step']} of {result['steps']}"
    left = f", with about {duration(result['seconds_left'])} to go" if result["seconds_left"] else ""
    lines = [f"{result['state'].capitalize()} {place}{left}."]
    if result["reward"] is not None:
        lines.append(f"Training solve rate: {result['reward']:.1%}")
    if result["val_reward"] is not None:
        first = f", from {result['val_reward_first']:.1%}" if result["val_step"] else ""
        lines.append(f"Held-out solve rate: {result['val_reward']:.1%} at step {result['val_step']}{first}")
    for alarm in result["alarms"]:
        example = f" See rollout {alarm['rollout']}." if alarm["rollout"] else ""
        lines += ["", f"ALARM {alarm['name']}: {alarm['evidence']}", f"  {alarm['advice']}{example}"]
    return lines if result["alarms"] else [*lines, "No alarms."]
