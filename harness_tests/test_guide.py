"""docs/guide.md, from its own text. The model is tiny, so it runs without vLLM and is not expected to solve anything.

With LEGO_TEST_RAY=local the same walk runs on Ray.
"""

import json
import os
import re
import signal
import subprocess
import tomllib
import urllib.request
from pathlib import Path

import tomli_w
from transformers import AutoModelForCausalLM

GUIDE = (Path(__file__).parents[1] / "docs/guide.md").read_text()


def make_repository(folder):
    """Two bugs, each fixed by a commit that adds its test."""
    folder.mkdir()

    def git(*arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
        return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()

    git("init", "-q")
    git("remote", "add", "origin", "https://example.invalid/team/calc.git")
    for name in ("double", "triple"):
        (folder / f"{name}.py").write_text("def times(n):\n    return n\n")
    git("add", "-A")
    git("commit", "-qm", "Start")
    for name, factor in (("double", 2), ("triple", 3)):
        (folder / f"{name}.py").write_text(f"def times(n):\n    return {factor} * n\n")
        (folder / f"test_{name}.py").write_text(f"import {name}\ndef test():\n    assert {name}.times(1) == {factor}\n")
        git("add", "-A")
        git("commit", "-qm", f"{name}.times returns its argument unchanged")
    return {"PROJECT": str(folder), "FIRST": git("rev-parse", "HEAD~2"), "SPLIT": git("rev-parse", "HEAD~1")}


def scaled_down(config, model):
    del config["vllm"], config["ray"]
    if address := os.environ.get("LEGO_TEST_RAY"):
        config["ray"] = {"address": address}
    config["model"] |= {"name": str(model), "device": "cpu", "dtype": "float32"}
    config["rollout"] |= {"max_turns": 1, "max_reply_tokens": 8}
    return config | {"steps": 1, "loop": {"groups_per_step": 1, "group_size": 2}}


def look_at_dashboard(command, **options):
    with subprocess.Popen(f"exec {command} --port 0 --json", stdout=subprocess.PIPE, **options) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
            assert b"<script" in opener.open(url).read()
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


def test_from_fix_commits_to_an_exported_model(image, tiny_model, tmp_path):
    env = os.environ | make_repository(tmp_path / "calc") | {"IMAGE": image}
    config = tomllib.loads(re.search(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[1])
    (tmp_path / "run.toml").write_text(tomli_w.dumps(scaled_down(config, tiny_model)))
    options, results = {"shell": True, "cwd": tmp_path, "env": env, "text": True}, {}
    for command in "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)).splitlines():
        if "dashboard" in command:
            look_at_dashboard(command, **options)
            continue
        keep_unsolved = " --rollouts 1 --band 0-1" * ("screen run.toml" in command)
        done = subprocess.run(f"{command}{keep_unsolved} --json", capture_output=True, **options)
        assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
        results[command.split()[1]] = json.loads(done.stdout)
    assert [json.loads(line)["rollouts"] for line in (tmp_path / "train.jsonl").read_text().splitlines()] == [1]
    assert [f["check"] for f in results["check"]["findings"] if f["level"] != "ok"] == ["rules"]
    assert (results["train"]["steps"], results["status"]["state"], results["audit"]["rollouts"]) == (1, "finished", 2)
    assert results["eval"]["harnesses"]["claude-code"]["scored"] == 2
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "my-model")
    assert exported.state_dict().keys() == AutoModelForCausalLM.from_pretrained(tiny_model).state_dict().keys()
