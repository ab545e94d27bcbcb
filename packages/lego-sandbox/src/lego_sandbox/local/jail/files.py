"""Files in and out, while no command runs. Writes and comparisons never follow a link that a command left."""

import errno
import os
import shutil
import stat

File = tuple[int, bytes]

_LINK, _PLAIN, _EXECUTABLE = 0o120000, 0o100644, 0o100755
_IGNORED = frozenset({".git", "__pycache__", ".pytest_cache"})
_MAX_DEPTH = 64


def write(workdir: str, files: dict[str, File | None]) -> None:
    # Deletions go first: a file may be giving way to a folder of the same name.
    for path, file in sorted(files.items(), key=lambda item: item[1] is not None):
        *parents, name = parts = os.path.join(workdir, path).split("/")
        if ".." in parts or name in ("", "."):
            raise ValueError(f"{path!r} is not a plain file path")
        folder = "/"
        for parent in filter(None, parents):
            folder = os.path.join(folder, parent)
            if not _is_folder(folder):
                _remove(folder)
                os.mkdir(folder)
        target = os.path.join(folder, name)
        _remove(target)
        if file and file[0] == _LINK:
            os.symlink(file[1], os.fsencode(target))
        elif file:
            with open(os.open(target, os.O_WRONLY | os.O_CREAT, file[0] & 0o755), "wb") as stream:
                stream.write(file[1])


def try_write(workdir: str, files: dict[str, File | None]) -> bool:
    try:
        write(workdir, files)
    except (OSError, ValueError, RecursionError):
        return False
    return True


def read(path: str, limit: int) -> bytes | None:
    try:
        # The supervisor's own /proc entries are not the commands' to hand out.
        if os.lstat(path).st_dev != os.lstat("/proc").st_dev and (file := _load(path, limit)) and file[0] != _LINK:
            return file[1]
    except (OSError, ValueError):
        pass
    return None


def changes(workdir: str, baseline: dict[str, File | None], limit: int) -> dict[str, File | None] | None:
    before = {os.path.relpath(os.path.join(workdir, path), workdir): file for path, file in baseline.items() if file}
    before = {path: file for path, file in before.items() if not {"..", *_IGNORED} & set(path.split("/"))}
    changed: dict[str, File | None] = dict.fromkeys(before)
    try:
        for path in _walk(workdir, "") if os.path.realpath(workdir) == workdir and _is_folder(workdir) else ():
            old = before.get(path)
            new = _load(os.path.join(workdir, path), max(limit, len(old[1]) if old else 0))
            if new == old:
                changed.pop(path, None)
            elif new:
                changed[path] = new
                limit -= len(path) + len(new[1])
    except OSError:
        return None
    return changed if limit >= 0 else None


def _walk(root: str, prefix: str) -> list[str]:
    if prefix.count("/") > _MAX_DEPTH:
        raise OSError(errno.ELOOP, "too deep")
    paths = []
    for name in sorted(set(os.listdir(os.path.join(root, prefix))) - _IGNORED):
        path = prefix + name
        paths += _walk(root, path + "/") if _is_folder(os.path.join(root, path)) else [path]
    return paths


def _load(path: str, limit: int) -> File | None:
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return _LINK, os.readlink(os.fsencode(path))
    if not stat.S_ISREG(status.st_mode):
        return None
    if status.st_size > limit:
        raise OSError(errno.EFBIG, "too large")
    with open(path, "rb") as stream:
        return _EXECUTABLE if status.st_mode & stat.S_IXUSR else _PLAIN, stream.read()


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove(path: str) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
