"""Files in and out, while no command runs. A write never follows a link that a command left."""

import errno
import os
import stat

from .users import User

File = tuple[int, bytes]


def write(workdir: str, files: dict[str, File | None], owner: User | None) -> None:
    made: set[str] = set()
    # Deletions go first, deepest first: a file may be giving way to a folder of the same name.
    for path in sorted(files, key=lambda path: len(path) if files[path] else -len(path)):
        *parents, name = parts = os.path.join(workdir, path).split("/")
        if ".." in parts or name in ("", "."):
            raise ValueError(f"{path!r} is not a plain file path")
        folder = "/"
        for parent in filter(None, parents):
            if (folder := f"{folder}{parent}/") not in made:
                make_folder(folder[:-1], owner)
                made.add(folder)
        if is_folder(folder + name):
            made.clear()  # A link may be about to take its place.
        _place(folder + name, files[path], owner)


def try_write(workdir: str, files: dict[str, File | None], owner: User | None) -> bool:
    try:
        write(workdir, files, owner)
    except (OSError, ValueError, RecursionError):
        return False
    return True


def make_folder(path: str, owner: User | None) -> None:
    if not is_folder(path):
        _remove(path)
        os.mkdir(path)
        _give(path, owner)


def read(path: str, limit: int) -> bytes | None:
    try:
        # The supervisor's own /proc entries are not the commands' to hand out.
        status = os.lstat(path)
        if status.st_dev != os.lstat("/proc").st_dev and stat.S_ISREG(status.st_mode):
            return content(path, status, limit)
    except (OSError, ValueError):
        pass
    return None


def content(path: str, status: os.stat_result, limit: int) -> bytes:
    """Of a regular file, a link or a folder."""
    if stat.S_ISLNK(status.st_mode):
        return os.readlink(os.fsencode(path))
    if stat.S_ISDIR(status.st_mode):
        return b""
    if status.st_size > limit:
        raise OSError(errno.EFBIG, "too large")
    with open(path, "rb") as stream:
        return stream.read()


def is_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except OSError:
        return False


def _place(path: str, file: File | None, owner: User | None) -> None:
    if file and stat.S_ISDIR(file[0]):
        make_folder(path, owner)
        os.chmod(path, file[0] & 0o1777)
        return
    _remove(path)
    if file is None:
        return
    if stat.S_ISLNK(file[0]):
        os.symlink(file[1], os.fsencode(path))
    else:
        with open(path, "xb") as stream:
            stream.write(file[1])
            os.fchmod(stream.fileno(), file[0] & 0o777)
    _give(path, owner)


def _give(path: str, owner: User | None) -> None:
    if owner and (owner.uid or owner.gid):
        os.lchown(path, owner.uid, owner.gid)


def _remove(path: str) -> None:
    if is_folder(path):
        for name in os.listdir(path):
            _remove(os.path.join(path, name))
        os.rmdir(path)
    elif os.path.lexists(path):
        os.unlink(path)
