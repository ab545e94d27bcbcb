"""A killed worker cannot remove its scratch folder, so the next one on that node does."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MARK = ".lego-worker"


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Holds a lock in `folder`, and removes each folder beside it whose lock no process holds any more."""
    for mark in folder.parent.glob(f"lego-*/{_MARK}"):
        with suppress(OSError), open(mark) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(mark.parent)
    with open(fresh := folder / f"{_MARK}.new", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        fresh.rename(folder / _MARK)  # Only now can another worker find it.
        yield
