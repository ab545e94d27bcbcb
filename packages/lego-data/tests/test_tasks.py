import json
import shutil

import pytest

import lego_data
from lego_data import EpochSampler, TaskError, find_tasks, read_task, write_task


def make(path, **changes):
    fields = {
        "instruction": "Fix add.\nIt subtracts.",
        "repository": {"pkg/calc.py": "bug"},
        "fix": {"pkg/calc.py": "fix"},
        "hidden_tests": {"tests/test_calc.py": "test"},
        "fail_to_pass": ["tests/test_calc.py::test_a[1 2]"],
        "pass_to_pass": ["tests/test_calc.py::test_b"],
    }
    return write_task(path, **fields | changes)


def test_public_names():
    assert sorted(lego_data.__all__) == [
        *("EpochSampler", "Funnel", "Rules", "Sampler", "Score", "Task", "TaskError", "TaskSet", "describe_funnel"),
        *("find_tasks", "import_records", "mine", "open_repository", "read_exclusions", "read_rows", "read_task"),
        "write_task",
    ]


def test_the_agents_files_hold_no_test_fix_history_or_host_file(tmp_path):
    task = make(tmp_path / "t")
    (tmp_path / "secret").write_text("secret")
    repository = task.path / "environment/repo"
    (repository / ".git").mkdir()
    (repository / ".git/packed").write_text("fix")
    (repository / "link").symlink_to("../../../secret")
    assert task.repository() == {"pkg/calc.py": (0o100644, b"bug"), "link": (0o120000, b"../../../secret")}
    assert task.hidden_tests() == {"tests/test_calc.py": (0o100644, b"test")}
    assert task.solution()["files/pkg/calc.py"] == (0o100644, b"fix")
    assert task.solution()["solve.sh"][0] == 0o100755


@pytest.mark.parametrize("name", ["task.toml", "instruction.md", "tests/config.json"])
def test_files_as_windows_saves_them_read_the_same(tmp_path, name):
    task = make(tmp_path)
    text = (tmp_path / name).read_text()
    (tmp_path / name).write_bytes(("\ufeff\n" + text + "\n\n").replace("\n", "\r\n").encode())
    assert read_task(tmp_path) == task


def test_keys_in_another_case_read_the_same(tmp_path):
    task = make(tmp_path, timeout=7)
    for name in ("task.toml", "tests/config.json"):
        text = (tmp_path / name).read_text()
        (tmp_path / name).write_text(text.replace("[agent]", "[Agent]").replace("PASS_TO_PASS", "Pass_To_Pass"))
    assert read_task(tmp_path) == task


def test_forms_from_other_tools(tmp_path):
    task = make(tmp_path)
    lists = {"FAIL_TO_PASS": json.dumps(task.fail_to_pass), "PASS_TO_PASS": None, "repo": "x/y"}
    (tmp_path / "tests/config.json").write_text(json.dumps(lists))
    (tmp_path / "task.toml").write_text('version = "1.0"\n[environment]\nmemory = "2G"\nstorage = "512m"\ncpus = 1')
    (tmp_path / "instruction.md").write_text("<!-- harbor-canary GUID 1 -->\n\n# Fix the canary deployment\nNow.")
    read = read_task(tmp_path)
    assert (read.fail_to_pass, read.pass_to_pass) == (task.fail_to_pass, ())
    assert (read.memory_mb, read.storage_mb, read.python_only) == (2048, 512, False)
    assert read.instruction == "# Fix the canary deployment\nNow."


@pytest.mark.parametrize(
    "name", ["task.toml", "instruction.md", "tests/config.json", "tests/tests/test_calc.py", "environment/repo"]
)
def test_a_missing_file_is_named(tmp_path, name):
    make(tmp_path / "a")
    missing = make(tmp_path / "b").path / name
    shutil.rmtree(missing) if missing.is_dir() else missing.unlink()
    with pytest.raises(TaskError, match=f"{missing} is missing"):
        find_tasks(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("task.toml", b"[agent", "not valid TOML"),
        ("task.toml", b"[agent]\ntimeout_sec = 0", "agent.timeout_sec"),
        ("task.toml", b"[metadata.lego]\npython-only = true", "metadata.lego.python-only"),
        ("task.toml", b"[environment]\nworkdir = '/app/../usr'", "environment.workdir"),
        ("tests/config.json", b'{"FAIL_TO_PASS": []}', "fail_to_pass"),
        ("tests/config.json", b"[" * 100_000, "not valid JSON"),
        ("instruction.md", "Fix".encode("utf-16"), "not UTF-8"),
        ("instruction.md", "Fix".encode("utf-16-le"), "holds a NUL"),
        ("instruction.md", b" \n", "is empty"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, name, content, message):
    make(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TaskError, match=message) as caught:
        read_task(tmp_path)
    assert str(tmp_path / name) in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_folder_of_tasks_or_a_single_one(tmp_path):
    with pytest.raises(TaskError, match="holds no task"):
        find_tasks(tmp_path)
    tasks = [make(tmp_path / name) for name in "ab"]
    (tmp_path / "README.md").write_text("notes")
    assert find_tasks(tmp_path) == tasks
    assert find_tasks(tmp_path / "b") == tasks[1:]


def test_nothing_is_written_outside_the_task(tmp_path):
    with pytest.raises(TaskError, match="leads out"):
        make(tmp_path / "t", repository={"../../../x": ""})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("seed", range(5))
def test_each_epoch_has_each_task_once_whatever_the_order_of_access(seed):
    order = [EpochSampler(range(20), seed)[n] for n in range(60)]
    assert [sorted(order[start : start + 20]) for start in (0, 20, 40)] == [list(range(20))] * 3
    assert order[:20] != order[20:40] != [EpochSampler(range(20), seed + 1)[n] for n in range(20, 40)]
    sampler = EpochSampler(range(20), seed)
    assert [sampler[n] for n in reversed(range(60))] == order[::-1]


def test_a_task_with_its_own_script(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "instruction.md").write_text("Greet.")
    (tmp_path / "tests/test.sh").write_bytes(b"\xef\xbb\xbf#!/bin/bash\r\ntrue\r\n")
    (tmp_path / "tests/config.json").write_text('{"FAIL_TO_PASS": ["a.py::b"], "test_patch": "x", "repo": "O/N"}')
    (tmp_path / "task.toml").write_text('[verifier.env]\nA = "${A:-1}"')
    task = read_task(tmp_path)
    assert (task.fail_to_pass, task.test_patch(), task.repo, task.verifier_env) == ((), b"x", "o/n", {"A": "1"})
    assert task.hidden_tests()["test.sh"][1] == b"#!/bin/bash\ntrue\n"
    (tmp_path / "tests/Dockerfile").write_text("FROM a")
    (tmp_path / "task.toml").write_text('artifacts = ["/a", {source = "/b"}]\nverifier.environment_mode = "separate"')
    task = read_task(tmp_path)
    assert (task.artifacts, task.for_tests().image) == (("/logs/artifacts", "/a", "/b"), task.path / "tests")
    for text, message in (("[[steps]]", "not supported"), ('verifier.env.A = "${KEY}"', "variable of the host")):
        (tmp_path / "task.toml").write_text(text)
        with pytest.raises(TaskError, match=message):
            read_task(tmp_path)


def script_task(path, settings, instruction="Greet."):
    (path / "tests").mkdir(exist_ok=True)
    for name, text in {"tests/test.sh": "true", "instruction.md": instruction, "task.toml": settings}.items():
        (path / name).write_text(text)
    return read_task(path)


def test_as_in_harbor_a_named_image_gets_the_environment_folder_unless_that_defines_one(tmp_path):
    (tmp_path / "environment").mkdir()
    (tmp_path / "environment/data.csv").write_text("1")
    task = script_task(tmp_path, 'environment.docker_image = "a"')
    assert task.repository() == {"data.csv": (0o100644, b"1")}
    (tmp_path / "environment/Dockerfile").write_text("FROM a")
    assert task.repository() == {}


@pytest.mark.parametrize("image", ["", 'docker_image = "b"'])
def test_as_in_harbor_a_separate_verifier_has_its_own_settings(tmp_path, image):
    agents = 'environment = { docker_image = "a", memory_mb = 1, cpus = 2, env = { A = "1" } }'
    own = f'[verifier.environment]\n{image}\nworkdir = "/grade"\nmemory_mb = 9\nenv = {{ B = "2" }}'
    tests = (task := script_task(tmp_path, f"{agents}\n{own}")).for_tests()
    assert (task.workdir, task.memory_mb, task.env) == (None, 1, {"A": "1"})
    assert (tests.workdir, tests.memory_mb, tests.env, tests.cpus) == ("/grade", 9, {"B": "2"}, 2)


def test_other_forms_that_harbor_reads(tmp_path):
    settings = 'environment = { workdir = "/home/a@b/.my work", memory = "524288K" }'
    task = script_task(tmp_path, settings, "<!-- terminal-bench-canary 26b5 -->\nGreet.")
    assert (task.workdir, task.memory_mb, task.instruction) == ("/home/a@b/.my work", 512, "Greet.")


@pytest.mark.parametrize(("saved", "read"), [(False, False), (True, True), ("false", None), (float("nan"), None)])
def test_an_index_says_python_only_by_a_truth_value_alone(tmp_path, saved, read):
    make(tmp_path / "a")
    (tmp_path / "index.jsonl").write_text(json.dumps({"path": "a", "python_only": saved}))
    assert lego_data.TaskSet(tmp_path / "index.jsonl").entries[0].python_only is read
