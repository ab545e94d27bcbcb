"""The parts of the Ray placement that need no Ray."""

import subprocess
import sys

import pytest

from lego_trainer.config import load_config
from lego_trainer.errors import SetupError
from lego_trainer.workers.cluster.connection import connect
from lego_trainer.workers.cluster.scratch import owning

DIES = """
import os, pathlib, sys
from lego_trainer.workers.cluster.scratch import owning
with owning(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""


def test_a_new_worker_removes_only_a_dead_workers_journals(tmp_path):
    folders = dead, living, new, _ = [tmp_path / f"lego-{name}" for name in ("dead", "living", "new", "other")]
    for folder in folders:
        folder.mkdir()
        (folder / "a.journal").touch()
    with owning(living):
        subprocess.run([sys.executable, "-c", DIES, dead], check=True)
        assert dead.exists()
        with owning(new):
            assert sorted(path.parent for path in tmp_path.glob("*/a.journal")) == folders[1:]


def test_ray_client_is_refused_with_the_fix(tmp_path):
    (tmp_path / "run.toml").write_text('model.name = "m"\ntasks.train = "t"\nray.address = "ray://127.0.0.1:1"')
    with pytest.raises(SetupError, match="on a node of the cluster"), connect(load_config(tmp_path / "run.toml", {})):
        pass
