"""What the dashboard is built from: the index, the behaviour rules, diffs and flags."""

import json
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stored_runs import ANSWER, RunWriter, tool

from lego_data import read_exclusions
from lego_proxy import Message
from lego_trainer.dashboard.diffs import file_diffs
from lego_trainer.dashboard.resources import Resources
from lego_trainer.errors import SetupError
from lego_trainer.review.behaviour import classify, reports_failure
from lego_trainer.review.flags import read_flags, set_flag
from lego_trainer.review.index import FILE, Index
from lego_trainer.review.run import StoredRun
from lego_trainer.review.summaries import key_of, trend
from lego_trainer.storage.store import RunFolder
from lego_trainer.storage.updates import write_update


def opened(path):
    resources = Resources(StoredRun(path))
    resources.index.update()
    return resources


def everything(index):
    index.update()
    return index.steps(), index.tasks(), {key: index.select(*key) for key in index.selections()}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["step", "step", "fail", "tear", "resume"]), st.integers(0, 3)), max_size=7))
def test_an_index_that_follows_a_run_equals_one_built_at_its_end(tmp_path_factory, events):
    writer = RunWriter(path := tmp_path_factory.mktemp("run"))
    index, step, launch = Index(StoredRun(path)), 0, 1
    for serial, (event, number) in enumerate(events):
        if event == "step":
            for member in range(2):
                writer.rollout(f"train-{step:06}-{member:02}.{launch}", number >> member & 1)
            writer.step(step := step + 1, [step - 1])
        elif event == "fail":
            writer.rollout(f"train-{step:06}-00-try{serial}", None)
        else:
            for name in ("rollouts.jsonl", "metrics.jsonl") if event == "tear" else ():
                with open(path / name, "a") as file:
                    file.write('{"id": "train-0')
                index.update()
            RunFolder(path, launch := launch + 1).rewind(step := max(step - number, 0))
        if number != 1:  # The index need not see every state.
            index.update()
    followed = everything(index)
    index.close()
    (path / FILE).unlink()
    assert followed == everything(Index(StoredRun(path)))
    assert {
        at: sum(parts[0]["ended"].values()) - parts[0]["ended"].get("setup_failed", 0)
        for at, parts in followed[0].items()
    } == dict.fromkeys(range(1, step + 1), 2)


def test_the_index_outlives_damage_and_another_run_in_its_folder(tmp_path):
    RunWriter(tmp_path / "run").steps([1, 2])
    (tmp_path / "run" / FILE).write_text("damaged" * 100)
    assert len((index := opened(tmp_path / "run").index).ids()) == 8
    RunWriter(tmp_path / "other").steps([1, 2, 3], rewards=(0, 0, 0))
    shutil.copytree(tmp_path / "other", tmp_path / "run", dirs_exist_ok=True)
    assert everything(index) == everything(Index(StoredRun(tmp_path / "other")))


def test_a_run_opens_where_its_index_cannot_be_written(tmp_path):
    RunWriter(tmp_path).steps([1])
    if os.geteuid():
        tmp_path.chmod(0o555)
    else:  # Root writes anywhere, but not to a folder as if it were a file.
        (tmp_path / FILE).mkdir()
    assert len(opened(tmp_path).index.ids()) == 4 and not (tmp_path / FILE).is_file()
    tmp_path.chmod(0o755)


@pytest.mark.parametrize(
    ("name", "arguments", "kinds"),
    [
        ("Read", {"file_path": "/app/a.py"}, "read"),
        ("edit", {"filePath": "/app/a.py"}, "edit"),
        ("file_editor", {"command": "view"}, "read"),
        ("file_editor", {"command": "str_replace"}, "edit"),
        ("Agent", {}, "delegate"),
        ("finish", {}, "other"),
        ("Bash", {"command": "cd /app && PYTHONPATH=. timeout 60 python3 -m pytest -q 2>&1 | tail"}, "test"),
        ("terminal", {"command": "./tests/runtests.py admin"}, "test"),
        ("exec_command", {"cmd": "sed -i s/a/b/ a.py && cargo test"}, "edit test"),
        ("shell", {"command": ["bash", "-lc", "sed -n 1,9p a.py"]}, "read"),
        ("bash", {"command": "cat > a.py <<E\nx\nE"}, "edit read"),
        ("bash", {"command": "grep -rn pytest . | head"}, "search"),
        ("bash", {"command": "pip install pytest; echo done > /dev/null"}, "shell"),
    ],
)
def test_a_tool_call_of_any_harness_has_a_kind(name, arguments, kinds):
    assert classify(tool(name, **arguments)[0].calls[0]).kinds == tuple(kinds.split())


@pytest.mark.parametrize(
    "text",
    ["Exit code 1", "[The command completed with exit code 1.]", "Process exited with code 1", '"returncode": 1'],
)
def test_each_harness_reports_a_failed_command(text):
    assert reports_failure(text) and not reports_failure(text.replace("1", "0"))
    assert not reports_failure("a file\n" * 99 + text + "\nthat mentions it" * 99)


@pytest.mark.parametrize("keep_messages", [True, False], ids=["messages", "only tokens"])
def test_behaviour_and_transcript(tmp_path, keep_messages):
    writer, edit = RunWriter(tmp_path), tool("Edit", file_path="/app/a.py")
    scripts = [
        [tool("Bash", "Exit code 1", command="pytest"), edit, tool("Bash", command="cat a.py"), (ANSWER, "")],
        [
            tool("Read", file_path="/app/a.py"),
            edit,
            tool("Read", file_path="/app/b.py"),
            (Message("assistant", "", "Hm."), ""),
        ],
    ]
    for member, script in enumerate(scripts):
        name = f"train-000000-{member:02}"
        writer.rollout(name, 1 - member, script, logprobs=writer.journal(name, script, keep_messages=keep_messages))
    writer.step(1, [0])
    writer.save_tokenizer()
    resources = opened(tmp_path)
    (part,) = resources.index.steps()[1]
    assert part["tools"] == {"test": 1, "edit": 2, "read": 3}
    assert [part["rates"][name] for name in ("reread", "tested", "recovered")] == [[1, 2], [1, 2], [1, 1]]
    assert part["rates"]["reasoning"][0] == len("Hm.")
    first, second, *_ = resources.get("rollout/train-000000-00")["transcript"]
    assert (first["messages"], second["messages"]) == ([{"role": "user", "text": "Fix it."}], [])
    assert (first["calls"][0]["result"], first["calls"][0]["failed"]) == ("Exit code 1", True)


def test_a_scored_rollout_is_not_called_trained_in_a_step_without_gradient(tmp_path):
    resources = opened(RunWriter(tmp_path).steps([1]).steps([2], grad_norm=0).path)
    turns = [resources.get(f"tokens/train-{group:06}-00")["turns"][0] for group in (0, 2)]
    assert [turn["trained"] for turn in turns] == [True, False] and all(turn["trainer"] for turn in turns)
    credit = {"call": 1, "valid": True, "reward": -0.2, "kl": 0.1, "value": 0.3, "return": 0.8, "advantage": 0.5}
    write_update(tmp_path / "updates/step-000002.safetensors", {}, turns={"train-000002-00": [credit]})
    assert [turn["credit"] for turn in resources.get("rollout/train-000002-00")["transcript"][:2]] == [None, credit]


def test_trends():
    visits = {"never": [0, 0], "always": [4, 4], "improved": [0, 4, 1], "regressed": [4, 3], "mixed": [2, 0, 2]}
    assert {trend([[0, n, 4] for n in solved] + [[0, 0, 0]]): solved for solved in visits.values()} == visits


def test_diffs_of_changed_added_deleted_unknown_and_long_files(tmp_path):
    long = "".join(f"{n}\n" for n in range(9000))
    originals = {"changed": "a\nb\n", "deleted": "a\n", "long": long, "added": None}
    files = {
        "changed": "a\nc\n",
        "added": "n\n",
        "long": long.replace("\n77\n", "\nx\n"),
        "/etc/x": "w",
    }
    changes = {name: {"mode": "100644", "content": text} for name, text in files.items()} | {"deleted": None}
    details = {"changes": changes, "originals": originals}
    RunWriter(tmp_path / "run").rollout("train-000000-00", 1, details=details)
    diffs = opened(tmp_path / "run").get("rollout/train-000000-00")["diffs"]["files"]
    assert {diff["path"]: (diff["state"], [line for line in diff["lines"] if line[0] != "@"]) for diff in diffs} == {
        "changed": ("changed", [" a", "-b", "+c"]),
        "added": ("added", ["+n"]),
        "deleted": ("deleted", ["-a"]),
        "long": ("changed", ["-77", "+x"]),
        "/etc/x": ("whole", [" w"]),
    }


def test_without_originals_a_task_inside_the_run_gives_them_and_nothing_beside_its_repository(tmp_path):
    (repository := tmp_path / "tasks/a/environment/repo").mkdir(parents=True)
    for name in ("changed", "../secret"):
        (repository / name).write_text("before\n")
    (tmp_path / "run.json").write_text('{"format": 1}')
    (tmp_path / "config.toml").write_text('out = "/then"\ntasks.train = "/then/tasks"')
    details = {"task": "a", "changes": {name: {"content": "after\n"} for name in ("changed", "../secret")}}
    diffs = file_diffs(StoredRun(tmp_path), details)["files"]
    assert [diff["lines"][1:] for diff in diffs] == [["+after"], ["-before", "+after"]]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(note=st.text(), own=st.sampled_from([b"", b"b\n", b"\xef\xbb\xbfb # mine\r\n\r\n# c\r\n", b"A # by hand\n"]))
def test_a_flag_adds_one_task_whatever_its_note_and_leaves_the_users_lines(tmp_path_factory, note, own):
    run = StoredRun(RunWriter(tmp_path_factory.mktemp("run")).path)
    (path := run.path / "excluded.txt").write_bytes(own)
    before = read_exclusions(path)
    for _ in range(2):
        set_flag(run, "a", True, note)
    assert read_exclusions(path) == [*before, "a"] and read_flags(run)["a"]["ours"] == ("A" not in before)
    set_flag(run, "a", False)
    assert path.read_bytes() == own


def test_flags_follow_tasks_exclude_but_not_from_a_copied_run_nor_through_a_link(tmp_path):
    (named := tmp_path / "list.txt").write_text("private")
    RunWriter(tmp_path / "run", tasks={"exclude": str(named)}).steps([1])
    (resources := opened(tmp_path / "run")).flag(key_of("task-0"), True, "")
    assert read_exclusions(named) == ["private", "task-0"] and "private" not in json.dumps(resources.get("pulse"))
    copy = opened(shutil.copytree(tmp_path / "run", tmp_path / "copy"))
    (tmp_path / "copy/excluded.txt").symlink_to(named)
    with pytest.raises(SetupError, match="is a link"):
        copy.flag(key_of("task-1"), True, "")
    with pytest.raises(SetupError, match="no such task"):
        resources.flag(key_of("task-9"), True, "")
    assert read_exclusions(named) == ["private", "task-0"]


def test_the_config_is_shown_without_its_secrets(tmp_path):
    env = {"OPENAI_API_KEY": "{api_key}", "GH_TOKEN": "hush"}
    vllm = {"args": ["--api-key", "hush", "--hf-token=hush"], "urls": ["http://me:hush@gpu:8000"]}
    RunWriter(tmp_path, harnesses={"mine": {"env": env}}, vllm=vllm, rollout={"max_reply_tokens": 8})
    config = opened(tmp_path).get("run")["config"]
    assert "hush" not in str(config) and "{api_key}" in str(config) and config["rollout.max_reply_tokens"] == "8"
