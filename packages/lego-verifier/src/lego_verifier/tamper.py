"""Which of the agent's changes are kept out of grading: files that Python or pytest loads without being asked."""

import re
import tomllib
from pathlib import PurePosixPath

_NAMES = frozenset({"conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"})
_MODULES = frozenset({"sitecustomize", "usercustomize", "pytest", "_pytest", "pluggy", "unittest"})
_SUFFIXES = (".pth", ".pyc", ".dist-info", ".egg-info")


def steers_runner(path: str) -> bool:
    parts = PurePosixPath(path).parts
    return (
        parts[-1] in _NAMES or parts[0].partition(".")[0] in _MODULES or any(part.endswith(_SUFFIXES) for part in parts)
    )


def is_shared_config(path: str) -> bool:
    """Files that hold pytest's settings among others, which an honest fix may need to change."""
    return PurePosixPath(path).name in ("pyproject.toml", "setup.cfg", "tox.ini")


def pytest_settings(path: str, content: bytes) -> object:
    """What pytest takes from such a file. Unreadable TOML is returned whole, so that any edit to it counts."""
    if path.endswith(".toml"):
        try:
            return tomllib.loads(content.decode()).get("tool", {}).get("pytest")
        except (ValueError, AttributeError, RecursionError):
            return content
    settings, inside = [], False
    for line in filter(str.strip, content.decode("utf-8-sig", "replace").splitlines()):
        inside = (line.startswith("[") and "pytest" in line) or (inside and not re.fullmatch(r"\[[^#;]*\]", line))
        if inside:
            settings.append(line)
    return settings or None
