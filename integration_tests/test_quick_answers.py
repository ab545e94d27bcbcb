"""What a user types most must not wait for the libraries that take seconds to import."""

import os

import pytest

SLOW = {"torch", "transformers", "ray", "peft", "pyarrow"}


@pytest.mark.parametrize(
    ("arguments", "code", "expected"),
    [
        (["--help"], 0, "dashboard"),
        (["train", "--help"], 0, "--learner.lr"),
        (["train", "run.toml", "--learner.lrr", "1"], 1, "did you mean 'learner.lr'"),
        (["train", "run.toml"], 1, "is not a folder or a file"),
        (["demo", "--steps", "many"], 1, "steps is 'many'"),
        (["eval", "run.toml"], 1, "no tasks to evaluate on"),
        (["audit", "."], 1, "is not a run"),
        (["regrade", "."], 1, "is not a run"),
        (["status", "."], 1, "is not a run"),
    ],
)
def test_help_and_mistakes_come_back_without_torch(lego_rl, tmp_path, arguments, code, expected):
    (tmp_path / "run.toml").write_text('model.name = "a/b"\ntasks.train = "absent"')
    done = lego_rl(*arguments, cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imports = [line for line in done.stderr.splitlines() if line.startswith("import time:")]
    said = done.stdout + "\n".join(line for line in done.stderr.splitlines() if line not in imports)
    assert done.returncode == code and expected in said and "Traceback" not in said, said
    assert len(imports) > 50 and not SLOW & {line.rpartition("|")[2].strip() for line in imports}
