"""The `lego-rl` command. Results go to standard output; progress, and errors as one line, to standard error."""

import argparse
import asyncio
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lego_data import TaskError
from lego_proxy import FormatError
from lego_sandbox import SandboxError

from .config import RunConfig, config_keys, load_config
from .demo.tasks import write_tasks
from .errors import RunError, SetupError
from .grade import grade
from .store import staged
from .train import train


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        if args.command == "grade":
            parser.parse_args(argv)
            result = asyncio.run(grade(args.task, args.oracle, args.script))
            text = _describe_trial(result)
        else:
            overrides = _overrides(rest)
            config = _demo_config(overrides) if args.command == "demo" else load_config(args.config, overrides)
            result = asyncio.run(train(config))
            text = _describe_run(result)
    except (SetupError, RunError, TaskError, FormatError, SandboxError, OSError) as error:
        print("lego-rl: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("lego-rl: stopped; the same command goes on from the last checkpoint", file=sys.stderr)
        return 130
    print(json.dumps(result) if args.json else text)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lego-rl", description="Train coding agents inside their own harnesses.")
    commands = parser.add_subparsers(dest="command", required=True)
    keys = "\n".join(f"  --{key:<28} {field.description}" for key, field in config_keys())

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        layout = argparse.RawDescriptionHelpFormatter
        added = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, formatter_class=layout, allow_abbrev=False
        )
        added.add_argument("--json", action="store_true", help="print the result as one JSON object")
        return added

    command("demo", "Train a small model on the bundled tasks, by default in runs/demo.", f"config keys:\n{keys}")
    training = command("train", "Train, or resume the run in the config's folder.", f"config keys:\n{keys}")
    training.add_argument("config", type=Path, metavar="RUN.toml")
    grading = command("grade", "Run one trial of a task, with a script in the agent's place.")
    grading.add_argument("task", type=Path, metavar="TASK")
    agent = grading.add_mutually_exclusive_group(required=True)
    agent.add_argument("--oracle", action="store_true", help="apply the reference fix")
    agent.add_argument("--noop", action="store_true", help="change nothing")
    agent.add_argument("--script", type=Path, metavar="FILE", help="run this script in the sandbox")
    return parser


def _overrides(words: list[str]) -> dict[str, object]:
    """`--a.b value` or `--a.b=value`."""
    overrides: dict[str, object] = {}
    remaining = iter(words)
    for word in remaining:
        key, equals, value = word.partition("=")
        if not key.startswith("--") or not (equals or (value := next(remaining, ""))):
            raise SetupError(f"cannot read {word!r}; after the config file, set keys as --section.key VALUE")
        overrides[key[2:].replace("-", "_")] = value
    return overrides


def _demo_config(overrides: dict[str, object]) -> RunConfig:
    out = Path(str(overrides.get("out", "runs/demo"))).expanduser()
    tasks = {"tasks.train": out / "tasks/train", "tasks.validation": out / "tasks/validation"}
    config = load_config(Path(__file__).parent / "demo" / "run.toml", {"out": out, **tasks, **overrides})
    if not (out / "tasks").exists():
        out.mkdir(parents=True, exist_ok=True)
        with staged(out / "tasks") as folder:
            write_tasks(folder)
    return config


def _describe_run(summary: dict[str, Any]) -> str:
    lines = [f"Trained for {summary['steps']} steps."]
    for label, before, after in (
        ("Held-out solve rate", summary["val_reward_before"], summary["val_reward_after"]),
        ("Training solve rate", summary["reward_first"], summary["reward_last"]),
    ):
        if before is not None and after is not None:
            lines.append(f"{label}: {before:.1%} before, {after:.1%} after")
            break
    return "\n".join([*lines, f"Run:   {summary['out']}", f"Model: {summary['model']}"])


def _describe_trial(trial: dict[str, Any]) -> str:
    lines = [f"reward {trial['reward']}, weight {trial['weight']}, {trial['termination']}: {trial['reason']}"]
    lines += [f"set aside: {path}" for path in trial.get("set_aside", ())]
    if trial["exit_code"]:
        lines.append(f"the script exited with {trial['exit_code']}: {trial['agent_output'].strip()[-500:]}")
    # Text from the sandbox must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)
