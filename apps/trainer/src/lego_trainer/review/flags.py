"""A reviewer's flags are lines of the run's exclusion list. Every other byte of that file is the user's, and stays."""

import codecs
import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import SetupError
from ..storage.files import replace_file
from .run import Json, StoredRun, setting

_MARK = "flagged"
_NOTE_CHARACTERS = 200


def exclusion_list(run: StoredRun) -> Path:
    """The file that the trainer reads. A copied run may be a stranger's, so its config may not name one elsewhere."""
    config = run.config()
    if (named := setting(config, "tasks.exclude")) and Path(str(config.get("out"))).resolve() == run.path:
        return Path(str(named)).resolve()
    return run.path / "excluded.txt"


def read_flags(run: StoredRun) -> dict[str, Json]:
    """By task in lower case, as the trainer compares them."""
    path = exclusion_list(run)
    lines = path.read_bytes().splitlines() if path.is_file() and not path.is_symlink() else []
    flags: dict[str, Json] = {}
    for task, comment in map(_split, lines):
        if task and flags.get(task, {"ours": True})["ours"]:
            flags[task] = {"ours": _is_ours(comment), "note": comment.removeprefix(_MARK).lstrip(": ")}
    return flags


def set_flag(run: StoredRun, task: str, flagged: bool, note: str = "") -> None:
    if not _reads_back(task):
        raise SetupError("an exclusion list cannot hold this task's name; rename or remove the task's folder")
    path = exclusion_list(run)
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise SetupError(f"{path.name} is a link or no plain file; name the list with tasks.exclude")
    with _alone_in(path.parent):
        content, mode = (path.read_bytes(), path.stat().st_mode) if path.exists() else (b"", None)
        mark = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
        lines = content.removeprefix(mark).splitlines(keepends=True)
        kept = b"".join(line for line in lines if not (_split(line)[0] == task.lower() and _is_ours(_split(line)[1])))
        if flagged:
            note = " ".join("".join(c if c.isprintable() else " " for c in note).split())[:_NOTE_CHARACTERS]
            kept += b"\n" if kept and not kept.endswith(b"\n") else b""
            kept += f"{task}  # {_MARK}{f': {note}' if note else ''}\n".encode()
        replace_file(path, mark + kept)
        if mode is not None:
            path.chmod(mode & 0o777)


def _reads_back(task: str) -> bool:
    """By the trainer's own reader: a line that it refuses would stop a live run."""
    from lego_data import TaskError, read_exclusions  # Slow to import, and few visits set a flag.

    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_text(task, encoding="utf-8", errors="replace")
        try:
            return read_exclusions(Path(file.name)) == [task]
        except TaskError:
            return False


def _split(line: bytes) -> tuple[str, str]:
    task, _, comment = line.decode("utf-8-sig", errors="replace").partition("#")
    return task.strip().rstrip("/").rpartition("/")[2].lower(), comment.strip()


def _is_ours(comment: str) -> bool:
    return comment.partition(":")[0] == _MARK


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Two reviewers must not lose each other's flags. The file is replaced, so the lock is on its folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
