"""Runs a repository's tests in a temporary copy: with nothing but Python and pytest, or in an image with no network."""

import json
import os
import secrets
import signal
import subprocess
import sysconfig
import tarfile
import tempfile
import venv
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from ..task import Files, TaskError
from ..writer import write_files

IMAGE_MB = 4096

_HERE = Path(__file__).parent
_PYTEST = ["pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py"]
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID")
_IN_IMAGE = 'tar -xf - -C / && cd /app && exec python3 -B /probe.py "$@"'


@dataclass(frozen=True)
class Probe:
    passed: frozenset[str]
    finished: bool
    output: str
    """Its end."""


def probe(files: Files, tests: list[str], timeout: float, image: str | None) -> Probe:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as log:
        os.mkdir(f"{folder}/app")
        write_files(f"{folder}/app", files)
        paths = [f"./{test}" for test in tests]  # So that no name is read as an option.
        finished = _in_image(folder, paths, timeout, image, log) if image else _here(folder, paths, timeout, log)
        log.seek(0)
        passed, others, tail = set[str](), set[str](), ""
        for line in iter(lambda: log.readline(1 << 16), b""):
            if not line.startswith(b"@outcome "):
                tail = (tail + line.decode(errors="replace"))[-20_000:]
                continue
            with suppress(ValueError):
                test, outcome = json.loads(line[9:])
                (passed if outcome == "passed" else others).add(test)
    return Probe(frozenset(passed - others), finished, tail)


def _here(folder: str, tests: list[str], timeout: float, log: IO[bytes]) -> bool:
    venv.create(f"{folder}/venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": f"{folder}/venv"}))
    for spec in map(find_spec, _PYTEST):
        if spec and spec.origin:
            source = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
            (packages / source.name).symlink_to(source)
    for name in ("home", "tmp"):
        os.mkdir(f"{folder}/{name}")
    env = {"PATH": f"{folder}/venv/bin:/usr/bin:/bin", "HOME": f"{folder}/home", "TMPDIR": f"{folder}/tmp"}
    env |= {"LANG": "C.UTF-8", "PYTHONDONTWRITEBYTECODE": "1"}
    python = f"{folder}/venv/bin/python"
    argv = [python, "-I", str(_HERE / "offline_program.py"), python, str(_HERE / "probe_program.py"), *tests]
    streams = {"stdin": subprocess.DEVNULL, "stdout": log.fileno(), "stderr": log.fileno()}
    with subprocess.Popen(argv, cwd=f"{folder}/app", env=env, start_new_session=True, **streams) as process:  # type: ignore[call-overload]
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            return False
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return True


def _in_image(folder: str, tests: list[str], timeout: float, image: str, log: IO[bytes]) -> bool:
    name = f"lego-mine-{secrets.token_hex(6)}"
    options = ["--rm", "-i", "--name", name, "--network", "none", "--user", "0", "--entrypoint", "sh"]
    # As in the task's sandbox, so that no test is listed which needs more.
    options += ["--cap-drop=ALL", *(f"--cap-add={kept}" for kept in _CAPABILITIES), "--security-opt=no-new-privileges"]
    options += [f"--memory={IMAGE_MB}m", "--pids-limit=1024"]
    with tempfile.TemporaryFile() as archive:
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.add(f"{folder}/app", "app")
            tar.add(_HERE / "probe_program.py", "probe.py")
        archive.seek(0)
        argv = ["docker", "run", *options, "--", image, "-c", _IN_IMAGE, "sh", *tests]
        try:
            subprocess.run(argv, stdin=archive, stdout=log, stderr=log, timeout=timeout)
        except FileNotFoundError:
            raise TaskError("the docker command is not installed; --image needs it") from None
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            subprocess.run(["docker", "rm", "--force", name], capture_output=True)
            if isinstance(stop, KeyboardInterrupt):
                raise
            return False
    return True
