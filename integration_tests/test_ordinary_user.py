"""Root and ordinary users enter the local sandbox by different paths. Started by root, this runs the other one too."""

import os
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

PACKAGES = ["lego_sandbox", "pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py"]
SYSTEM_PYTHON, USER = "/usr/bin/python3", 4242


@pytest.mark.skipif(os.geteuid() != 0, reason="the sandbox's own tests have run as an ordinary user already")
def test_the_sandboxs_tests_pass_for_an_ordinary_user_on_the_systems_python():
    probe = "import sys; sys.exit(sys.version_info < (3, 11))"
    if not os.environ.get("CI") and (not shutil.which(SYSTEM_PYTHON) or subprocess.call([SYSTEM_PYTHON, "-c", probe])):
        pytest.skip(f"needs Python 3.11 or later at {SYSTEM_PYTHON}")
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        subprocess.run([SYSTEM_PYTHON, "-m", "venv", "--without-pip", home / "venv"], check=True)
        (site,) = home.glob("venv/lib/*/site-packages")
        for spec in map(find_spec, PACKAGES):
            if spec.submodule_search_locations:
                shutil.copytree(Path(spec.origin).parent, site / spec.name)
            else:
                shutil.copy(spec.origin, site)
        shutil.copytree(Path(__file__).parents[1] / "packages/lego-sandbox/tests", home / "tests")
        for path in (home, *home.rglob("*")):
            os.lchown(path, USER, USER)
        identity = {"user": USER, "group": USER, "extra_groups": [], "env": {"HOME": name, "PATH": "/usr/bin:/bin"}}
        command = [home / "venv/bin/python", "-m", "pytest", "-q", "--basetemp", home / "tmp", "tests"]
        done = subprocess.run(command, cwd=home, capture_output=True, text=True, **identity)
    assert done.returncode == 0, done.stdout + done.stderr
