"""Train a small model on the bundled tasks, by default in runs/demo. `--algorithm rlef` takes RLEF's recipe."""

import argparse
import asyncio
import shlex
import sys
from pathlib import Path

from ..config import load_config
from ..errors import SetupError
from . import Report
from .keys import list_keys, read_keys
from .train import train_and_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-dashboard", action="store_true", help="do not serve the dashboard while training")
    list_keys(parser)


async def run(args: argparse.Namespace, rest: list[str]) -> Report:
    from ..demo.tasks import write_tasks
    from ..storage.files import staged

    overrides = read_keys(rest)
    recipe, folder = (
        ("rlef.toml", "runs/demo-rlef") if overrides.get("algorithm") == "rlef" else ("run.toml", "runs/demo")
    )
    out = Path(str(overrides.get("out", folder))).expanduser()
    tasks = {"tasks.train": out / "tasks/train", "tasks.validation": out / "tasks/validation"}
    config = load_config(Path(__file__).parents[1] / "demo" / recipe, {"out": out, **tasks, **overrides})
    if not (out / "tasks").exists():
        out.mkdir(parents=True, exist_ok=True)
        with staged(out / "tasks") as stage:
            write_tasks(stage)
    serving = None if args.no_dashboard else asyncio.ensure_future(_serve_dashboard(config.out))
    try:
        summary, text = await train_and_report(config)
    finally:
        if serving:
            serving.cancel()
            await asyncio.wait([serving])
    return summary, f"{text}\nReview it: lego-rl dashboard {shlex.quote(str(out))}"


async def _serve_dashboard(out: Path) -> None:
    """From when the trainer has taken the folder, so that a mistake in the config stays the only line."""
    from ..dashboard.resources import Resources
    from ..dashboard.server import serve
    from ..review.run import StoredRun
    from ..storage.store import is_running

    while not ((out / "metrics.jsonl").exists() and is_running(out)):
        await asyncio.sleep(0.5)
    try:
        async with serve({out.name: Resources(StoredRun(out))}) as url:
            print(f"Dashboard: {url}", file=sys.stderr)
            await asyncio.Event().wait()
    except (SetupError, OSError) as error:
        print(f"Training goes on without the dashboard: {error}", file=sys.stderr)
