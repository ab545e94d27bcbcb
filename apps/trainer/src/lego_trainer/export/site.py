"""The dashboard as files, for any web server."""

import json
import shutil
from pathlib import Path

from ..dashboard import STATIC
from ..dashboard.resources import Resources
from ..review.run import Json, StoredRun


def export_site(run: StoredRun, folder: Path, latest: int | None) -> Json:
    resources = Resources(run)
    try:
        resources.index.update()
        names = resources.index.ids()[-latest if latest else 0 :]
        shutil.copytree(STATIC, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        _write(folder / "api/runs.json", {"runs": [run.path.name], "live": False})
        for path in resources.paths(names):
            _write(folder / f"api/0/{path}.json", resources.get(path))
    finally:
        resources.index.close()
    return {"rollouts": len(names)}


def _write(path: Path, resource: Json | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(resource, separators=(",", ":")))
