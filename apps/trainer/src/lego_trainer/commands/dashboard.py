"""Serve the dashboard of one or several runs, live or finished."""

import argparse
import asyncio
import json
from contextlib import suppress
from pathlib import Path

from . import Report
from .words import refuse_unknown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", type=Path, nargs="+", metavar="DIR", help="a run, or a folder of runs")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    parser.add_argument("--port", type=int, help="by default 8642, or any free one if that is taken")


async def run(args: argparse.Namespace, rest: list[str]) -> Report:
    """It reports as soon as it listens, and Ctrl-C is its ordinary end."""
    from ..dashboard.resources import Resources
    from ..dashboard.server import serve
    from ..review.run import find_runs

    refuse_unknown(rest)
    runs = {name: Resources(found) for name, found in find_runs(args.folders).items()}
    async with serve(runs, args.host or "127.0.0.1", args.port) as url:
        report = json.dumps({"url": url, "runs": list(runs)}) if args.json else f"Dashboard: {url}\nCtrl-C stops it."
        print(report, flush=True)
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
    raise SystemExit(0)
