"""Choose the tasks that are worth training on, and write their index."""

import argparse
import re
from pathlib import Path

from . import Report, count
from .keys import list_keys, read_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="RUN.toml|TASKS", help="TASKS is a folder or an index")
    parser.add_argument(
        "--index", "--out", type=Path, default="screened.jsonl", metavar="FILE", help="the result (%(default)s)"
    )
    parser.add_argument("--repeats", type=count, default=2, metavar="N", help="trials of the fix and of no change (2)")
    parser.add_argument("--rollouts", type=count, default=4, metavar="N", help="per task, to find its difficulty (4)")
    parser.add_argument("--band", type=_band, metavar="A-B", help="keep what is solved this often (1 to all but one)")
    parser.add_argument("--no-difficulty", action="store_true", help="stop before the model, as when there is none")
    parser.add_argument("--jobs", type=count, default=4, metavar="N", help="tasks whose trials run at once (4)")
    rule = "a static rule, such as max_per_repo=20; may be repeated"
    parser.add_argument("--rule", action="append", default=[], metavar="NAME=N", help=rule)
    list_keys(parser)


async def run(args: argparse.Namespace, rest: list[str]) -> Report:
    from lego_data import describe_funnel

    from ..tasks.screen import Screen, load_screen_config, read_rules, screen

    index = args.index if args.index.suffix else args.index / "index.jsonl"
    config, has_model = load_screen_config(args.source, read_keys(rest), index)
    band = args.band or (1, args.rollouts - 1)
    rollouts = args.rollouts if has_model and not args.no_difficulty else 0
    settings = Screen(index, read_rules(args.rule), args.repeats, rollouts, band, args.jobs)
    summary = await screen(config, settings)
    return summary, describe_funnel(summary) + "\nDifficulty was not measured." * (not rollouts)


def _band(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d+)(?:\D{1,4}(\d+))?", text.strip())):
        raise argparse.ArgumentTypeError("give the fewest and the most solved rollouts, such as 1-3")
    return int(found[1]), int(found[2] or found[1])
