"""Harbor's separate verifier gets only the paths that the task declares, whether the agent changed them or not."""

import io
import posixpath
import secrets
import tarfile
from collections.abc import Sequence

from lego_sandbox import Files, Sandbox

_PACK = 'archive=$1; shift; for path; do shift; [ ! -e "$path" ] || set -- "$@" "$path"; done; pwd > "$archive.at"\n'
_PACK += ': > "$archive"; [ $# = 0 ] || tar -cPf "$archive" --hard-dereference -- "$@" || tar -cPf "$archive" -- "$@"'


async def take_artifacts(sandbox: Sandbox, sources: Sequence[str], timeout: float) -> Files | None:
    """None if they are too large. The agent may have replaced `tar`, so only declared paths are believed."""
    archive = f"/tmp/{secrets.token_hex(8)}"
    await sandbox.exec(["sh", "-c", _PACK, "sh", archive, *sources], timeout=timeout)
    packed, workdir = (
        await sandbox.read(archive),
        (await sandbox.read(f"{archive}.at") or b"/").decode(errors="replace"),
    )
    if not packed:
        return None if packed is None else {}
    allowed = tuple(posixpath.normpath(posixpath.join(workdir.strip(), source)) + "/" for source in sources)
    files: dict[str, tuple[int, bytes]] = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as tar:
            for member in tar:
                path = posixpath.normpath(posixpath.join(workdir.strip(), member.name))
                if not f"{path}/".startswith(allowed):
                    continue
                if member.isdir():
                    files[path] = 0o040000 | member.mode & 0o777, b""
                elif member.issym():
                    files[path] = 0o120000, member.linkname.encode(errors="surrogateescape")
                elif member.isfile() and not member.issparse():
                    files[path] = (
                        0o100000 | member.mode & 0o777,
                        packed[member.offset_data : member.offset_data + member.size],
                    )
    except (tarfile.TarError, ValueError, RecursionError):
        return None
    return files
