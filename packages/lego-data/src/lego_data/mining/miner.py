"""One commit to one task: its changes to tests are hidden, the rest is the reference fix, and runs give the lists."""

import re
from dataclasses import replace
from pathlib import Path

from ..harbor import read_task
from ..patches import is_test_module
from ..task import Files, Task, TaskError
from ..writer import new_folder, require_inside, write_task
from .git import Repository
from .probe import IMAGE_MB, Probe, probe

_TEST_FOLDER = re.compile(r"(testing|(.*?/)??(tests?|unit_?tests?))/")
_RUNNER_FILE = re.compile(r"(^|/)(conftest\.py|pytest\.ini|tox\.ini)$")


def mine(
    repository: Repository,
    revision: str,
    out: Path,
    *,
    instruction: str | None = None,
    image: str | None = None,
    suite_seconds: float = 20,
    timeout: float = 300,
) -> Task:
    """The whole suite guards the fix if it runs within `suite_seconds`, and otherwise the changed test files."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise TaskError(f"{out} exists; delete it, or give another --out")
    if repository.is_remote and not image:
        raise TaskError(
            "without --image the repository's tests run as your user, outside any sandbox; give an image, or clone the "
            "repository if you trust it"
        )
    commit = repository.commit(revision)
    before, after = repository.files(repository.parent(commit)), repository.files(commit)
    for path in (*before, *after):
        require_inside(path)
    changed = [path for path in repository.changed(commit) if path in before or path in after]
    hidden, fix = _split(commit, changed, before, after)
    broken = _overlay(before, hidden)
    fail_to_pass, pass_to_pass = _find_lists(
        commit, broken, _overlay(broken, fix), hidden, image, suite_seconds, timeout
    )
    listed = {test.partition("::")[0] for test in fail_to_pass + pass_to_pass}
    with new_folder(str(out)) as stage:
        write_task(
            Path(stage),
            instruction=instruction or repository.message(commit) or f"Fix the bug in {', '.join(fix)}.",
            repository=before,
            fix=fix,
            hidden_tests=hidden | {path: after[path] for path in listed},
            fail_to_pass=fail_to_pass,
            pass_to_pass=pass_to_pass,
            timeout=max(timeout, 600),
            image=image,
            repo=repository.name,
            git=True,
            memory_mb=IMAGE_MB if image else 2048,
            storage_mb=4096 if image else 1024,
        )
        Path(stage, "solution/fix.patch").write_bytes(repository.diff(commit, list(fix)))
    return read_task(out)


def _split(
    commit: str, changed: list[str], before: Files, after: Files
) -> tuple[Files, dict[str, tuple[int, bytes] | None]]:
    folders = tuple({found[0] for p in (*before, *after) if is_test_module(p) and (found := _TEST_FOLDER.match(p))})
    tests = {path for path in changed if path.startswith(folders) or is_test_module(path) or _RUNNER_FILE.search(path)}
    hidden = {path: after[path] for path in sorted(tests) if path in after}
    fix = {path: after.get(path) for path in changed if path not in tests}
    if not hidden:
        raise TaskError(f"{commit[:8]} changes no test, so nothing would tell the fix from the bug")
    if not fix:
        raise TaskError(f"{commit[:8]} changes only tests, so there is nothing to fix")
    return hidden, fix


def _overlay(files: Files, changes: Files | dict[str, tuple[int, bytes] | None]) -> Files:
    """A new file also replaces a folder of its name, and a new folder a file."""
    inside, above = tuple(f"{path}/" for path in changes), {str(up) for path in changes for up in Path(path).parents}
    kept = {path: file for path, file in files.items() if path not in above and not path.startswith(inside)}
    return {path: file for path, file in {**kept, **changes}.items() if file}


def _find_lists(
    commit: str, broken: Files, fixed: Files, hidden: Files, image: str | None, suite_seconds: float, timeout: float
) -> tuple[list[str], list[str]]:
    """A test is listed only if it passes twice with the fix, the second time among just the files that will be run."""
    suite = sorted(path for path in fixed if is_test_module(path) and _near(path, hidden))
    own = [path for path in suite if path in hidden] or suite
    if not own:
        raise TaskError(f"{commit[:8]} has no test file that pytest would find, such as test_*.py")
    first = probe(fixed, suite, suite_seconds, image) if suite != own and suite_seconds else None
    if first is None or not first.finished or not set(_files(first)) & set(own):
        first = probe(fixed, own, timeout, image)
    first = replace(
        first, passed=frozenset(t for t in first.passed if t.partition("::")[0] in suite and t.isprintable())
    )
    if not first.passed or not first.finished:
        raise TaskError(f"{commit[:8]}: {_why_none_pass(first, timeout)}")
    without = probe(broken, _files(first), timeout, image).passed
    stable = first.passed & probe(fixed, _files(first), timeout, image).passed if first.passed - without else set()
    if not stable - without:
        raise TaskError(f"{commit[:8]}: no test fails without the fix and passes with it")
    return sorted(stable - without), sorted(stable & without)


def _near(path: str, hidden: Files) -> bool:
    """Tests under docs or examples belong to other projects, unless the commit changed them."""
    return path in hidden or not path.startswith(("doc/", "docs/", "example/", "examples/", "benchmarks/"))


def _files(run: Probe) -> list[str]:
    return sorted({test.partition("::")[0] for test in run.passed})


def _why_none_pass(run: Probe, timeout: float) -> str:
    if not run.finished:
        return f"the tests did not end within {timeout:g} s; raise --timeout"
    if missing := re.findall(r"No module named '([\w.]+)'", run.output):
        return f"the tests need the module {missing[-1]}; give an image that has it with --image"
    return f"no test passes with the fix; if the tests need more than pytest, use --image: {run.output.strip()[-300:]}"
