import subprocess
import sys
from pathlib import Path

import pytest

from lego_trainer.demo.tasks import write_tasks


@pytest.fixture(scope="session")
def demo_tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    write_tasks(folder)
    return folder


@pytest.fixture(scope="session")
def lego_rl():
    """Runs the installed command."""

    def run(*arguments, **options):
        command = [Path(sys.executable).with_name("lego-rl"), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=900, **options)

    return run
