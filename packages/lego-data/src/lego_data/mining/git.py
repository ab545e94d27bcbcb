"""Reads commits from a git repository without touching its work tree."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..repos import repo_name
from ..task import MAX_TREE_BYTES, Files, TaskError

_NOISE = re.compile(
    r"(?im)^(merge (pull request|branch|remote)|(signed-off|co-authored|reviewed|acked)-by:|change-id:).*"
)


class Repository:
    def __init__(self, path: Path, address: str) -> None:
        self._path = path
        self.is_remote = not (Path(address).expanduser().is_dir() or address.startswith("file://"))
        _git(path, "rev-parse", "--git-dir", problem=f"{address} is not a git repository")
        origin = _git(path, "config", "--default", "", "remote.origin.url").decode(errors="replace").strip()
        # A clone of a folder says nothing about where the code comes from.
        self.name = repo_name(origin) if ":" in origin else path.resolve().name.removesuffix(".git").lower()

    def commit(self, revision: str) -> str:
        problem = f"{revision!r} is no commit of this repository; is the clone shallow?"
        found = _git(self._path, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}", problem=problem)
        return found.decode().strip()

    def commits(self, span: str) -> list[str]:
        """Those of `A..B` on the main line, newest first. A merge stands for its whole branch."""
        first, _, last = span.partition("..")
        ends = [self.commit(last or "HEAD"), *([f"^{self.commit(first)}"] if first else [])]
        return _git(self._path, "rev-list", "--first-parent", *ends).decode().split()

    def parent(self, commit: str) -> str:
        problem = f"{commit[:8]} has no parent, so there is no state before it; is the clone shallow?"
        return _git(self._path, "rev-parse", "--verify", f"{commit}^", problem=problem).decode().strip()

    def message(self, commit: str) -> str:
        """With the messages of the commits that it merges, and without trailers."""
        log = _git(self._path, "log", "--format=%B", "--encoding=UTF-8", "-n20", f"{commit}^..{commit}", "--")
        paragraphs = _NOISE.sub("", log.decode(errors="replace").replace("\r\n", "\n")).split("\n\n")
        return "\n\n".join(dict.fromkeys(filter(None, map(str.strip, paragraphs))))

    def changed(self, commit: str) -> list[str]:
        names = _git(self._path, "diff-tree", "-r", "-z", "--name-only", "--no-renames", f"{commit}^", commit)
        return [os.fsdecode(name) for name in names.split(b"\0") if name]

    def diff(self, commit: str, paths: list[str]) -> bytes:
        return _git(
            self._path, "--literal-pathspecs", "diff-tree", "-p", "--binary", f"{commit}^", commit, "--", *paths
        )

    def files(self, commit: str) -> Files:
        """Submodules are left out."""
        listing = _git(self._path, "ls-tree", "-r", "-z", "-l", "--full-tree", commit).split(b"\0")[:-1]
        blobs = [(*head.split(), name) for head, name in (e.split(b"\t", 1) for e in listing) if b" blob " in head]
        if not all(size.isdigit() for _, _, _, size, _ in blobs):
            raise TaskError(f"the clone lacks files of {commit[:8]}; fetch the whole repository")
        if sum(int(size) for _, _, _, size, _ in blobs) > MAX_TREE_BYTES:
            raise TaskError(f"{commit[:8]} holds more than {MAX_TREE_BYTES >> 20} MiB, which is too much for a task")
        data = _git(self._path, "cat-file", "--batch", stdin=b"".join(blob[2] + b"\n" for blob in blobs))
        files, end = {}, 0
        for mode, _, _, size, name in blobs:
            start = data.index(b"\n", end) + 1
            end = start + int(size) + 1
            files[os.fsdecode(name)] = int(mode, 8), data[start : end - 1]
        return files


@contextmanager
def open_repository(address: str) -> Iterator[Repository]:
    """A folder, or an address to clone."""
    if (path := Path(address).expanduser()).is_dir():
        yield Repository(path, address)
        return
    if ":" not in address:
        raise TaskError(f"{address} is not a folder; give a clone, or an address such as https://HOST/OWNER/NAME")
    with tempfile.TemporaryDirectory() as folder:
        _git(Path(folder), "clone", "--quiet", "--bare", "--", address, ".", problem=f"{address} cannot be cloned")
        yield Repository(Path(folder), address)


def _git(path: Path, *arguments: str, stdin: bytes = b"", problem: str = "git failed") -> bytes:
    try:
        done = subprocess.run(["git", "-C", path, *arguments], input=stdin, capture_output=True)
    except FileNotFoundError:
        raise TaskError("git is not installed; mining needs it") from None
    if done.returncode:
        raise TaskError(f"{problem} ({' '.join(done.stderr.decode(errors='replace').split())[:200]})")
    return done.stdout
