"""The `lego-data` command. Results go to standard output; progress, and errors as one line, to standard error."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, get_args

from .funnel import Funnel
from .importer import import_records
from .index import Entry, TaskSet, describe_funnel, write_index
from .mining import mine, open_repository
from .options import add_rule_options, read_rules
from .problems import ProblemFamily
from .progress import ProgressBar, printable
from .record import Family
from .rows import Row, read_rows
from .rules import Candidate, StaticFilter
from .sources import source_files
from .task import Task, TaskError
from .text import read_text

_Report = tuple[dict[str, Any], str]
_LISTED_ERRORS = 1000


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        result, text = args.run(args)
    except KeyboardInterrupt:
        print("lego-data: stopped; the same command goes on from what was written", file=sys.stderr)
        return 130
    except (TaskError, OSError, UnicodeDecodeError) as error:
        print("lego-data: error:", printable(str(error)), file=sys.stderr)
        return 1
    print(json.dumps(result) if args.json else text)
    return int(bool(result.get("failed")) and result["failed"] == result["records"])


def _import(args: argparse.Namespace) -> _Report:
    files, counts, errors = source_files(args.records, args.split), Counter[str](), list[str]()
    if args.validation and not args.index:
        raise TaskError("--validation is a rule of the filter; add --index FILE")
    with ExitStack() as stack:
        bar = stack.enter_context(ProgressBar("importing", sum(file.stat().st_size for file in files), "records"))
        index, keep, out = args.index and stack.enter_context(write_index(args.index)), None, args.out.resolve()
        if index:
            keep = stack.enter_context(closing(StaticFilter(read_rules(args), map(Candidate.of, _held_out(args)))))
        for result in import_records(_rows(files, bar), out, args.family, args.image_prefix, keep, args.public_tests):
            counts[result.status] += 1
            if result.drop and result.status == "failed":
                bar.say(result.drop.detail)
                errors += [result.drop.detail] * (len(errors) < _LISTED_ERRORS)
            if index:
                entry = Entry(result.id, f"{out}/{result.id}", result.python_only)
                index.drop(result.drop) if result.drop else index.keep(entry)
        if not counts:
            raise TaskError(f"{args.records} holds no record")
    summary = {"records": counts.total(), **{key: counts[key] for key in ("written", "unchanged", "failed")}}
    text = "{records:,} records: {written:,} tasks written, {unchanged:,} already there, {failed:,} bad".format(
        **summary
    )
    funnel = index.summary() if index else {}
    return {**summary, "errors": errors, **funnel}, f"{text}\n{describe_funnel(funnel)}" if index else text


def _rows(files: list[Path], bar: ProgressBar) -> Iterator[Row]:
    done = 0
    for file in files:
        size = file.stat().st_size
        yield from read_rows(file, lambda share, done=done, size=size: bar.advance(done + share * size))  # type: ignore[misc]
        done += size


def _filter(args: argparse.Namespace) -> _Report:
    funnel = Funnel(args.tasks, args.out)
    with ProgressBar("checking", len(funnel.survivors), "tasks") as bar:
        funnel.on_task = bar.advance
        funnel.check(read_rules(args), _held_out(args))
    summary = funnel.finish()
    return summary, describe_funnel(summary)


def _held_out(args: argparse.Namespace) -> Sequence[Task]:
    return TaskSet(args.validation) if args.validation else []


def _mine(args: argparse.Namespace) -> _Report:
    options = {"image": args.image, "suite_seconds": args.suite_seconds, "timeout": args.timeout}
    options["instruction"] = args.instruction and read_text(args.instruction)
    with open_repository(args.repo) as repository:
        if ".." not in args.commit:
            with ProgressBar("running the tests", None, ""):
                return _describe(mine(repository, args.commit, args.out, **options))
        commits, tasks, skipped = repository.commits(args.commit), list[_Report](), {}
        with ProgressBar("mining", len(commits), "commits") as bar:
            for commit in (commit for commit in commits if len(tasks) < args.limit):
                out = args.out / f"{(repository.name or 'task').replace('/', '__')}-{commit[:8]}"
                try:
                    tasks.append(
                        _describe(TaskSet(out)[0] if out.exists() else mine(repository, commit, out, **options))
                    )
                except TaskError as error:
                    skipped[commit] = str(error)
                    bar.say(f"skipped: {error}")
                bar.advance()
    lines = [text for _, text in tasks] + [f"{len(tasks)} tasks; {len(skipped)} commits skipped"]
    return {"tasks": [result for result, _ in tasks], "skipped": skipped}, "\n".join(lines)


def _describe(task: Task) -> _Report:
    result = {"task": str(task.path), "python_only": task.python_only}
    text = f"{task.path}: {len(task.fail_to_pass)} FAIL_TO_PASS, {len(task.pass_to_pass)} PASS_TO_PASS"
    return {**result, "fail_to_pass": task.fail_to_pass, "pass_to_pass": task.pass_to_pass}, text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lego-data", description="Make Harbor tasks, and choose among them.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str, out: str, out_help: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.add_argument("--out", type=Path, required=True, metavar=out, help=out_help)
        added.add_argument("--json", action="store_true", help="print the result as one JSON object")
        added.set_defaults(run=run)
        return added

    records = command(
        "import",
        _import,
        "Write a task folder for each SWE-style record or programming problem.",
        "DIR",
        "gets the folders",
    )
    records.add_argument(
        "records", metavar="RECORDS", help="JSONL, JSON, Parquet, a folder, or hf://datasets/OWNER/NAME"
    )
    records.add_argument("--split", help="of a folder or a data set that has several")
    families = get_args(Family) + get_args(ProblemFamily)
    records.add_argument("--family", choices=families, help="by default each record's fields tell")
    records.add_argument(
        "--public-tests", type=_whole, default=1, metavar="N", help="of each HumanEval or MBPP problem (1)"
    )
    records.add_argument("--image-prefix", type=_prefix, default="", metavar="REGISTRY/", help="goes before each image")
    records.add_argument(
        "--index", type=Path, metavar="FILE", help="write only tasks that pass the rules; list them here"
    )
    tasks = command("filter", _filter, "List the tasks that pass the static rules.", "INDEX", "a .jsonl file")
    tasks.add_argument("tasks", type=Path, metavar="TASKS", help="a folder of tasks, or an index")
    for each in (records, tasks):
        each.add_argument("--validation", type=Path, metavar="TASKS", help="share no task or repository with these")
        add_rule_options(each)
    fixes = command(
        "mine", _mine, "Make a task of a fix commit, by running its tests.", "TASK", "for A..B, their folder"
    )
    fixes.add_argument("repo", metavar="REPO", help="a clone; with --image, also an address")
    fixes.add_argument("commit", metavar="COMMIT", help="a commit, or a range A..B")
    fixes.add_argument("--instruction", type=Path, metavar="FILE", help="the issue; by default the commit's message")
    fixes.add_argument("--image", help="a Docker image with pytest and the repository's dependencies")
    fixes.add_argument("--suite-seconds", type=float, default=20, metavar="S", help="use all tests if this quick (20)")
    fixes.add_argument("--timeout", type=float, default=300, metavar="S", help="for one run of the tests (300)")
    fixes.add_argument("--limit", type=int, default=sys.maxsize, metavar="N", help="stop a range after this many tasks")
    return parser


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("give 0 or more")
    return int(text)


def _prefix(text: str) -> str:
    if text and (len(text.split()) != 1 or not text[0].isalnum()):
        raise argparse.ArgumentTypeError("give a registry, such as registry.example/team/")
    return text and text.rstrip("/") + "/"
