"""Convert the images of a run's tasks to Nydus, and push them to sandbox.nydus_registry."""

import argparse
from pathlib import Path

from ..config import load_config
from . import Report
from .keys import list_keys, read_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="RUN.toml")
    list_keys(parser, "sandbox.")


async def run(args: argparse.Namespace, rest: list[str]) -> Report:
    from ..tasks.publish import publish_images

    images = await publish_images(load_config(args.config, read_keys(rest)))
    return {"images": images}, f"{len(images)} images are in the registry."
