"""Grade a run's stored changes again, and show which rewards differ."""

import argparse
from pathlib import Path

from . import Report, count, printable
from .keys import list_keys, read_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--id", action="append", default=[], help="only this rollout; may be repeated")
    parser.add_argument(
        "--tasks", action="append", default=[], type=Path, help="where the tasks are now; may be repeated"
    )
    parser.add_argument("--jobs", type=count, default=4, metavar="N", help="rollouts at once (4)")
    list_keys(parser, "sandbox.")


async def run(args: argparse.Namespace, rest: list[str]) -> Report:
    from ..tasks.regrade import regrade

    result = await regrade(args.folder, args.id, args.tasks, read_keys(rest), args.jobs)
    lines = ["{id} ({task}): {before} before, now {after}: {reason}".format(**row) for row in result["changes"]]
    lines.append(f"{result['regraded']} rollouts graded again; {result['changed']} rewards differ.")
    return result, printable("\n".join(lines))
