"""A rollout's changes as unified diffs. A file whose original is not known is shown whole."""

import difflib
from pathlib import Path

from ..review.run import Json, StoredRun, setting
from ..storage.files import file_inside

_FILES, _ORIGINAL_BYTES = 200, 2 << 20
_LINES = 5000
"""difflib is quadratic at worst, and the agent wrote its input."""


def file_diffs(run: StoredRun, details: Json) -> Json:
    changes = details.get("changes") or {}
    names = sorted(changes)[:_FILES]
    originals = details["originals"] if "originals" in details else _from_task(run, details, names)
    return {"files": [_diff(name, changes[name], originals) for name in names], "total": len(changes)}


def _from_task(run: StoredRun, details: Json, names: list[str]) -> dict[str, str | None]:
    """For a rollout that has no originals. Tasks are read only if they are in the run folder, as the demo's are."""
    config = run.config()
    for split in ("train", "validation"):
        tasks = Path(str(setting(config, f"tasks.{split}", "")))
        if names and tasks.is_relative_to(out := str(config.get("out"))):
            repository = (run.path / tasks.relative_to(out) / details["task"] / "environment/repo").resolve()
            if repository.is_relative_to(run.path) and repository.is_dir() and repository.match("environment/repo"):
                files = {name: file_inside(repository, name) for name in names}
                return {
                    name: file.read_bytes().decode(errors="surrogateescape") if file else None
                    for name, file in files.items()
                    if not file or file.stat().st_size <= _ORIGINAL_BYTES
                }
    return {}


def _diff(name: str, file: Json | None, originals: dict[str, str | None]) -> Json:
    before, after = originals.get(name) or "", file["content"] if file else ""
    state = "deleted" if not file else "whole" if name not in originals else "changed"
    state = "added" if state == "changed" and originals[name] is None else state
    if "\0" in before + after:
        return {"path": name, "state": "binary", "lines": []}
    old, new = before.splitlines(), after.splitlines()
    lines = [f" {line}" for line in new] if state == "whole" else _unified(old, new)
    cut = [f"@@ {len(lines) - _LINES} more lines @@"] * (len(lines) > _LINES)
    return {"path": name, "state": state, "lines": lines[:_LINES] + cut}


def _unified(old: list[str], new: list[str]) -> list[str]:
    if len(old) * len(new) <= _LINES**2:
        return list(difflib.unified_diff(old, new, lineterm=""))[2:]
    same = next(
        (n for n, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), min(len(old), len(new))
    )
    ends = zip(reversed(old[same:]), reversed(new[same:]), strict=False)
    tail = next((n for n, pair in enumerate(ends) if pair[0] != pair[1]), min(len(old), len(new)) - same)
    old, new = old[same : len(old) - tail], new[same : len(new) - tail]
    heading = f"@@ -{same + 1},{len(old)} +{same + 1},{len(new)} @@"
    return [heading, *(f"-{line}" for line in old), *(f"+{line}" for line in new)]
