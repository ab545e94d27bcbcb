import json
import os
import subprocess

import pytest

from lego_data import read_task
from lego_data.cli import main
from lego_data.mining.probe import probe

HISTORY = r"""
git init -q; git config user.name a; git config user.email a@b
commit() { git add -A; git commit -qm "$2"; git tag $1; }
mkdir -p src/calc tests
echo 'def add(a, b): return a - b' > src/calc/__init__.py
echo old > 'old name'; ln -s README link
printf 'import calc\ndef test_zero(): assert calc.add(1, 0) == 1\n' > tests/test_old.py
commit start Start
printf 'def add(a, b): return a + b\n' > src/calc/__init__.py
rm 'old name'; printf '\0\377' > src/calc/table.bin; printf '\0' > tests/data.bin
cat > tests/test_new.py <<'EOF2'
import calc, os, pytest
def test_sum(): assert calc.add(2, 3) == 5
def test_never(): assert 0
@pytest.mark.parametrize("n", [os.getpid()])
def test_unstable_id(n): pass
def test_only_on_this_machine(): import pydantic
EOF2
commit fix "Make add add

Signed-off-by: a <a@b>"
echo text > README; commit docs Docs
echo '# note' >> src/calc/__init__.py; echo '# note' >> tests/test_old.py; commit note Note
echo 'import pydantic' >> src/calc/__init__.py; echo '# more' >> tests/test_old.py; commit needs Needs
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calc")
    subprocess.run(["bash", "-ec", HISTORY], cwd=folder, check=True)
    return str(folder)


def test_a_fix_commit_becomes_a_task_and_a_range_passes_over_the_others(repository, tmp_path, capsys):
    assert main(["mine", repository, "start..docs", "--out", str(tmp_path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (len(result["tasks"]), len(result["skipped"])) == (1, 1)
    task = read_task(result["tasks"][0]["task"])
    assert (task.fail_to_pass, task.pass_to_pass) == (
        ("tests/test_new.py::test_sum",),
        ("tests/test_old.py::test_zero",),
    )
    assert (task.instruction, task.python_only) == ("Make add add", True)
    assert sorted(task.repository()) == ["link", "old name", "src/calc/__init__.py", "tests/test_old.py"]
    assert sorted(task.hidden_tests()) == ["tests/data.bin", "tests/test_new.py", "tests/test_old.py"]
    subprocess.run([task.path / "solution/solve.sh"], cwd=task.path / "environment/repo", check=True)
    assert task.repository()["src/calc/table.bin"][1] == b"\0\xff"
    assert "old name" not in task.repository()


@pytest.mark.parametrize(
    ("commit", "message"),
    [
        ("start", "has no parent"),
        ("no-such", "is no commit"),
        ("docs", "changes no test"),
        ("note", "no test fails without the fix"),
        ("needs", "need the module pydantic; give an image"),
    ],
)
def test_a_commit_that_makes_no_task_gets_one_line_and_leaves_nothing(repository, tmp_path, capsys, commit, message):
    assert main(["mine", repository, commit, "--out", str(tmp_path / "task"), "--suite-seconds", "0"]) == 1
    error = capsys.readouterr().err
    assert (error.count("\n"), message in error, list(tmp_path.iterdir())) == (1, True, [])


def test_code_from_an_address_never_runs_outside_an_image(repository, tmp_path, capsys, monkeypatch):
    redirect = {"COUNT": "1", "KEY_0": f"url.{repository}.insteadOf", "VALUE_0": "https://example.invalid/a/calc"}
    for name, value in redirect.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    assert main(["mine", redirect["VALUE_0"], "fix", "--out", str(tmp_path / "task")]) == 1
    assert "outside any sandbox; give an image" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(not os.environ.get("LEGO_TEST_IMAGE"), reason="needs Docker, and LEGO_TEST_IMAGE")
def test_in_an_image_a_test_has_no_more_rights_than_it_will_have_in_the_sandbox():
    tests = b"import os\ndef test_plain(): pass\ndef test_chroot(): os.chroot('/')\n"
    run = probe({"test_a.py": (0o100644, tests)}, ["test_a.py"], 120, os.environ["LEGO_TEST_IMAGE"])
    assert run.passed == {"test_a.py::test_plain"}
