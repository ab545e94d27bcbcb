"""Find what would go wrong in a run, before it starts."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from . import Report, count, printable
from .keys import list_keys, read_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="RUN.toml")
    parser.add_argument("--sample", type=count, default=2, metavar="N", help="tasks of each split that get trials (2)")
    list_keys(parser)


async def run(args: argparse.Namespace, rest: list[str]) -> Report:
    from ..config import load_config
    from ..errors import SetupError, problems

    try:
        config = load_config(args.config, read_keys(rest))
    except SetupError as error:
        return _report([{"check": "config", "level": "problem", "message": message} for message in problems(error)])

    from ..display import status_line
    from ..preflight import check

    with status_line("Checking") as show:
        findings = await check(config, args.sample, show)
    return _report([{"check": "config", "level": "ok", "message": str(args.config)}, *map(asdict, findings)])


def _report(findings: list[dict[str, Any]]) -> Report:
    counts = {f"{level}s": sum(finding["level"] == level for finding in findings) for level in ("problem", "warning")}
    lines = ["{level:<8} {check:<11} {message}".format(**finding) for finding in findings]
    tally = ", ".join(f"{number} {name.removesuffix('s' * (number == 1))}" for name, number in counts.items())
    verdict = f"{'Not ready' if counts['problems'] else 'Ready'} to train: {tally}."
    return {**counts, "findings": findings}, printable("\n".join([*lines, "", verdict]))
