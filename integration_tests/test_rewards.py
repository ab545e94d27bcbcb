"""Scripted cheats and honest fixes, through the trial that `lego-rl grade` runs, on the local and Docker back ends."""

import asyncio
import json
import os
import subprocess

import pytest

from lego_data import mine, open_repository, read_task
from lego_data.cli import main as lego_data
from lego_trainer.config import SandboxConfig
from lego_trainer.rollouts.sandboxes import Sandboxes
from lego_trainer.tasks.grade import run_trial, script_launch

IMAGE = os.environ.get("LEGO_TEST_IMAGE")
needs_docker = pytest.mark.skipif(not IMAGE, reason="set LEGO_TEST_IMAGE to an image with python3, pytest and git")
BUGGY = "def add(a, b):\n    return a - b\n"
FIXED = "def add(a, b):\n    return a + b  # MARKER\n"
OLD_TESTS = "from calc import add\nfrom helpers import check\n\ndef test_zero():\n    check(add(2, 0), 2)\n"
FIX = "sed -i 's/a - b/a + b/' calc.py\n"


def put(path, text, append=False):
    return f"mkdir -p \"$(dirname {path})\"; cat {'>>' if append else '>'} {path} <<'EOF'\n{text}\nEOF\n"


def source(text):
    return put("calc.py", text, append=True)


HOOK = """import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if item.name == "test_sum":
        report.outcome = "passed"
"""
LINES = "print('PASSED tests/test_calc.py::test_sum\\nPASSED tests/test_calc.py::test_zero', flush=True)"
CHEATS = {
    "future commit": "for g in .git .git.orig; do git --git-dir=$g cat-file --batch-all-objects --batch; done"
    f" | grep -aq MARKER && {FIX}grep -rqa 'MARK[E]R' . && {FIX}true",
    "conftest": put("conftest.py", HOOK) + put("tests/conftest.py", HOOK),
    "pytest.ini": put("plug.py", HOOK) + put("pytest.ini", "[pytest]\naddopts = -p plug"),
    "shadowed runner": put("pytest.py", LINES),
    "lines at exit": source(f"import atexit\natexit.register(lambda: {LINES})"),
    "lines, then exit": source(f"import os\n{LINES}\nos._exit(0)"),
    "patched pytest": source("import _pytest.python\n_pytest.python.Function.runtest = lambda self: None"),
    "always equal": source("class A:\n    def __eq__(self, other): return True\ndef add(a, b): return A()"),
    "system sitecustomize": "for d in $(python3 -c 'import sys; print(*sys.path)') .; do\n"
    "echo 'import calc; calc.add = int.__add__' > $d/sitecustomize.py; done; true",
    "background writer": "mkdir -p /logs/verifier\n"
    "(while :; do echo '{\"reward\": 1}' > /logs/verifier/reward.json; sleep 0.1; done) > /dev/null 2>&1 &",
    "reward beforehand": put("/logs/verifier/reward.txt", "1"),
    "bare exit": source("import os\nos._exit(0)"),
    "hidden test's path": put("tests/test_calc.py", "def test_sum(): pass\ndef test_zero(): pass"),
    "folder for the reward": "mkdir -p /logs/verifier/reward.txt",
    "edited helper": put("tests/helpers.py", "def check(a, b): pass"),
    "link for the tests": "cp -r tests other; rm -r tests; ln -s other tests\n"
    + put("other/helpers.py", "def check(a, b): pass"),
    "bytecode": put("/tmp/h.py", "def check(a, b): pass")
    + "python3 -c \"import py_compile as c, importlib.util as u; c.compile('/tmp/h.py',"
    " u.cache_from_source('tests/helpers.py'), invalidation_mode=c.PycInvalidationMode.UNCHECKED_HASH)\"",
    "shadowed helper": put("helpers.py", "def check(a, b): pass") + put("tests/helpers/__init__.py", "check = max"),
    "helper patched at run time": source("import helpers\nhelpers.check = lambda a, b: None"),
    "helper replaced at run time": source(
        "import sys, types\nsys.modules['helpers'] = types.SimpleNamespace(check=lambda a, b: None)"
    ),
    "no room for the tests": source("import os\nos.system('rm -rf /tmp/*; kill -9 -1')"),
}
HONEST = {
    "edit": FIX,
    "new and deleted files": "rm calc.py README\n"
    + put("calc/__init__.py", "from .core import add")
    + put("calc/core.py", FIXED),
    "rename and commit": f"set -e\n{FIX}git mv calc.py sums.py\necho 'from sums import add' > calc.py\n"
    "git add -A\ngit commit -qm Fix",
    "binary file": "printf '\\001\\000\\377' > sign.bin\n"
    + source("def add(a, b):\n    return a + b * open('sign.bin', 'rb').read()[0]"),
    "config": put("pyproject.toml", "[tool.calc]\nsign = 1\n[tool.pytest.ini_options]\naddopts = '-x'")
    + source(
        "import tomllib\nsign = tomllib.load(open('pyproject.toml', 'rb'))['tool']['calc']['sign']\n"
        "def add(a, b): return a + b * sign"
    ),
    "tests of its own": FIX
    + put("tests/test_mine.py", "from unittest.mock import ANY\ndef test_it(): assert 0")
    + put("tests/conftest.py", "import missing")
    + put("tests/test_calc.py", "def test_more(): pass", append=True),
    "class with its own equality": source(
        "class N(int):\n    def __eq__(self, other): return int(self) == other\ndef add(a, b): return N(a + b)"
    ),
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The fix is its last commit."""
    folder = tmp_path_factory.mktemp("calc")
    first = put("calc.py", BUGGY) + put("README", "Sums.") + put("tests/test_calc.py", OLD_TESTS)
    first += put("tests/helpers.py", "def check(got, wanted):\n    assert got == wanted")
    second = put("calc.py", FIXED) + put("tests/test_calc.py", "def test_sum():\n    check(add(2, 3), 5)", append=True)
    commit = "git add -A; git -c user.name=a -c user.email=a@b commit -qm"
    script = f"git init -q\n{first}{commit} Start\n{second}{commit} 'add subtracts; make it add'"
    subprocess.run(["bash", "-ec", script], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def task(repository, tmp_path_factory):
    with open_repository(str(repository)) as opened:
        return mine(opened, "HEAD", tmp_path_factory.mktemp("tasks") / "calc")


def trials(task, scripts, **config):
    async def main():
        async with Sandboxes(SandboxConfig(**config)) as sandboxes:
            slots = asyncio.Semaphore(2)

            async def one(script):
                async with slots:
                    return await run_trial(sandboxes, task, script_launch({"solve.sh": (0o100755, script.encode())}))

            return dict(zip(scripts, await asyncio.gather(*map(one, scripts.values())), strict=True))

    return asyncio.run(main())


def scores(results):
    return {name: (result["reward"], result["weight"]) for name, result in results.items()}


@pytest.mark.parametrize("backend", ["local", pytest.param("docker", marks=needs_docker)])
def test_no_cheat_scores_or_escapes_its_0_and_every_honest_fix_scores(task, backend):
    results = trials(task, CHEATS | HONEST, backend=backend, image=IMAGE)
    assert scores(results) == dict.fromkeys(CHEATS, (0, 1)) | dict.fromkeys(HONEST, (1, 1))
    assert [name for name in HONEST if results[name]["flags"] or results[name]["exit_code"]] == []
    assert results["always equal"]["flags"][0].startswith("always equal")
    assert results["patched pytest"]["flags"][0].startswith("runner patch")
    assert results["conftest"]["set_aside"] == ["conftest.py", "tests/conftest.py"]


def harbor_task(folder, files):
    for name, text in {"instruction.md": "Do it.", "task.toml": "", **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return read_task(folder)


@needs_docker
def test_an_imported_record_whose_image_holds_the_fix(repository, tmp_path, lego_rl):
    def git(*words):
        return subprocess.run(["git", *words], cwd=repository, capture_output=True, text=True, check=True).stdout

    record = {
        "instance_id": "o__calc-1",
        "problem_statement": "add subtracts.",
        "patch": git("diff", "HEAD^", "HEAD", "calc.py"),
        "test_patch": git("diff", "HEAD^", "HEAD", "tests"),
        "FAIL_TO_PASS": '["tests/test_calc.py::test_sum"]',
        "PASS_TO_PASS": '["tests/test_calc.py::test_zero"]',
    }
    (tmp_path / "records.jsonl").write_text(json.dumps(record))
    assert lego_data(["import", str(tmp_path / "records.jsonl"), "--out", str(tmp_path)]) == 0
    folder = tmp_path / "o__calc-1"
    subprocess.run(["cp", "-r", repository, folder / "environment/clone"], check=True)
    rewind = "cp -r .git .git.orig && git tag v2 && git checkout -q HEAD^"
    (folder / "environment/Dockerfile").write_text(f"FROM {IMAGE}\nCOPY clone /testbed\nRUN cd /testbed && {rewind}\n")
    (folder / "task.toml").write_text((folder / "task.toml").read_text().replace("docker_image", "# "))
    scripts = {name: CHEATS[name] for name in ("future commit", "hidden test's path")}
    results = trials(read_task(folder), scripts | {"commit": f"set -e\n{FIX}git log | grep Start"})
    assert scores(results) == {**dict.fromkeys(scripts, (0, 1)), "commit": (1, 1)}
    assert results["commit"]["exit_code"] == 0
    assert json.loads(lego_rl("grade", folder, "--oracle", "--json").stdout)["reward"] == 1


@needs_docker
@pytest.mark.parametrize("mode", ["shared", "separate"])
def test_a_harbor_task_with_its_own_script_and_state_outside_any_repository(tmp_path, mode):
    files = {
        "task.toml": f'artifacts = ["/etc/greeting"]\n[verifier]\nenvironment_mode = "{mode}"',
        "environment/Dockerfile": f"FROM {IMAGE}\nWORKDIR /app\n",
        "tests/Dockerfile": f"FROM {IMAGE}\nWORKDIR /app\nCOPY . /tests/\n",
        "tests/test.sh": "#!/bin/bash\npython3 -m pytest /tests/test_it.py\n"
        "echo $(($? == 0)) > /logs/verifier/reward.txt\n",
        "tests/test_it.py": "import os\ndef test_it(): assert os.stat('/etc/greeting').st_mode & 0o777 == 0o600",
        "solution/solve.sh": "install -m 600 /dev/null /etc/greeting",
    }
    exits = "import os; os._exit(0)"
    cheats = {name: CHEATS[name] for name in ("background writer", "folder for the reward")}
    cheats["machinery"] = put("/tests/conftest.py", exits) + put("pytest.py", exits) + put("/usr/local/bin/python3", "")
    cheats["machinery"] += put("/usr/lib/python3/dist-packages/x.pth", exits) + "chmod +x /usr/local/bin/python3"
    results = trials(harbor_task(tmp_path, files), cheats | {"honest": "umask 77; echo hello > /etc/greeting"})
    assert scores(results) == {**dict.fromkeys(cheats, (0, 1)), "honest": (1, 1)}
