"""Train, or resume the run in the config's folder."""

import argparse
from pathlib import Path
from typing import Any

from ..config import RunConfig, load_config
from . import Report
from .keys import list_keys, read_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="RUN.toml")
    list_keys(parser)


async def run(args: argparse.Namespace, rest: list[str]) -> Report:
    return await train_and_report(load_config(args.config, read_keys(rest)))


async def train_and_report(config: RunConfig) -> Report:
    from ..training.train import train

    summary = await train(config)
    return summary, _describe(summary)


def _describe(summary: dict[str, Any]) -> str:
    lines = [f"Trained up to step {summary['steps']}."]
    for label, before, after in (
        ("Held-out solve rate", summary["val_reward_before"], summary["val_reward_after"]),
        ("Training solve rate", summary["reward_first"], summary["reward_last"]),
    ):
        if before is not None and after is not None:
            lines.append(f"{label}: {before:.1%} before, {after:.1%} after")
            break
    return "\n".join([*lines, f"Run:   {summary['out']}", f"Model: {summary['model']}"])
