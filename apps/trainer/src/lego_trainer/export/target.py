"""An export appears whole or not at all, and never in the place of a user's files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import SetupError
from ..storage.files import settle


def require_free(target: Path) -> None:
    if target.is_symlink() or (target.exists() and (not target.is_dir() or any(target.iterdir()))):
        raise SetupError(f"{target} exists and is not an empty folder; export to a new one")


@contextmanager
def new_folder(target: Path, durable: bool = False) -> Iterator[Path]:
    """The rename fails, and harms nothing, if files have appeared in `target` meanwhile."""
    require_free(target)
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
        (stage := Path(scratch, "export")).mkdir()
        yield stage
        if durable:
            settle(stage)
        stage.rename(target)
