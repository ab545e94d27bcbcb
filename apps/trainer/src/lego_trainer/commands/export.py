"""Export a run: a Hugging Face model, its rollouts as ATIF, or a static copy of its dashboard."""

import argparse
import signal
from itertools import permutations
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import SetupError
from . import Report, count, printable
from .words import refuse_unknown

if TYPE_CHECKING:
    from ..review.run import StoredRun

_DONE = {
    "atif": "ATIF: {rollouts} rollouts in {out}; {without_replies} had no reply to export",
    "dashboard": "Dashboard: {out}, with {rollouts} rollouts in full; open it through any web server",
    "model": "Model: {out}, in {dtype}, from {source}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--model", type=Path, metavar="OUT", help="the model, with any LoRA adapter merged in")
    parser.add_argument("--atif", type=Path, metavar="OUT", help="one trajectory file per rollout")
    parser.add_argument("--dashboard", type=Path, metavar="OUT", help="the dashboard as static files")
    parser.add_argument("--step", type=int, metavar="N", help="the model's checkpoint; by default the latest")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="of the model (float32)")
    parser.add_argument("--latest", type=count, metavar="N", help="only the last N rollouts' transcripts")


async def run(args: argparse.Namespace, rest: list[str]) -> Report:
    from ..export.target import new_folder, require_free
    from ..review.run import StoredRun

    refuse_unknown(rest)
    stored = StoredRun(args.folder)
    targets: dict[str, Path] = {kind: path for kind in _DONE if (path := getattr(args, kind))}
    if not targets:
        raise SetupError("say what to export: --model OUT, --atif OUT or --dashboard OUT")
    if any(one.resolve().is_relative_to(other.resolve()) for one, other in permutations(targets.values(), 2)):
        raise SetupError("two exports would share a folder; give each its own")
    for target in targets.values():
        require_free(target)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # asyncio's own waits for an `await`, and none comes.
    result = {}
    for kind, target in targets.items():
        with new_folder(target, durable=kind == "model") as folder:
            result[kind] = {"out": str(target), **_export(kind, stored, folder, args)}
    return result, printable("\n".join(_DONE[kind].format(**done) for kind, done in result.items()))


def _export(kind: str, stored: "StoredRun", folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    if kind == "model":
        from ..export.source import find_weights

        source = find_weights(stored, args.step)
        from ..export.model import export_model  # Only this one loads torch.

        return export_model(stored, source, folder, args.dtype)
    from ..export.atif import export_rollouts
    from ..export.site import export_site

    return (export_rollouts if kind == "atif" else export_site)(stored, folder, args.latest)
