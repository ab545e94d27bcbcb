"""Files that a crash or a full disk leaves whole or absent."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """An empty folder that takes `target`'s place once it is filled and on disk."""
    stage = target.with_name(f"{target.name}.partial")
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir()
    try:
        yield stage
        settle(stage)
        shutil.rmtree(target, ignore_errors=True)
        stage.rename(target)
        _sync(target.parent)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def settle(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        _sync(path)


def replace_file(path: Path, content: str | bytes) -> None:
    stage = path.with_name(f"{path.name}.partial")
    try:
        stage.unlink(missing_ok=True)  # A link left there must not be written through.
        stage.write_bytes(content.encode() if isinstance(content, str) else content)
        stage.replace(path)
    finally:
        stage.unlink(missing_ok=True)


def append_line(path: Path, record: dict[str, Any], durable: bool = False) -> None:
    """Several processes may append. What a full disk cuts short is taken back, so that no later line joins it."""
    with open(path, "ab", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        line, size = json.dumps(record).encode() + b"\n", file.seek(0, os.SEEK_END)
        try:
            while line:
                line = line[file.write(line) :]
        except OSError:
            file.truncate(size)
            raise
        if durable:
            os.fsync(file.fileno())


def cut_torn_line(path: Path) -> None:
    with open(path, "ab+") as file:
        file.seek(0)
        file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))


def whole_lines(path: Path) -> list[str]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [line for line in lines if line.endswith("\n")]


def file_inside(folder: Path, name: str) -> Path | None:
    """The regular file of that name, unless `..` or a link leads out of `folder`, which must be resolved."""
    try:
        path = (folder / name).resolve(strict=True)
    except (OSError, ValueError, RuntimeError):  # Also a NUL in the name, or links in a circle.
        return None
    return path if path.is_relative_to(folder) and path.is_file() else None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
