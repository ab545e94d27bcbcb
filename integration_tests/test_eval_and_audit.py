"""`eval`, `audit` and the metric sinks, on one short run."""

import json
import os
import shutil
import struct

import msgspec
import numpy as np
import pytest
import safetensors.numpy
from coin_run import CoinRun, lines
from tensorboardX.proto.event_pb2 import Event

from lego_proxy import read_journal
from lego_proxy.journal import Journal, Sampled
from lego_trainer.errors import SetupError
from lego_trainer.evaluation.evaluate import find_subject, measures
from lego_trainer.review.audit import audit
from lego_trainer.storage.updates import StoredUpdate


@pytest.fixture(scope="module")
def finished(coin_project, tmp_path_factory):
    run = CoinRun(coin_project, (home := tmp_path_factory.mktemp("finished")) / "run")
    options = "--steps", 3, "--loop.keep_checkpoints", 2, "--validation.temperature", 0, "--learner.lr", 0.03
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    offline |= {f"WANDB_{name}_DIR": str(home) for name in ("CACHE", "CONFIG", "DATA")}
    sinks = "--sinks.tensorboard", "true", "--sinks.wandb", "team/coins"
    return run.start(*options, *sinks, env=os.environ | offline).finish()


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.out, tmp_path / "copy", ignore=shutil.ignore_patterns("wandb"))


def rewrite(run, name, change):
    """Alters a journal's last call, and leaves its checksums sound."""
    opened, entries = (old := Journal(run / "journals", name)).read()
    old.path.unlink()
    (new := Journal(run / "journals", name)).create(opened)
    last = [entry for entry in entries if isinstance(entry, Sampled)][-1]
    for entry in entries:
        new.append(msgspec.structs.replace(entry, **change(entry)) if entry is last else entry)


def shifted(data, dtype, place, by):
    (array := np.frombuffer(data, dtype).copy())[place] += by
    return array.tobytes()


def test_audit_catches_one_altered_token(lego_rl, copy):
    result = json.loads(lego_rl("audit", copy, "--json").stdout)
    trained = [rollout for rollout in lines(copy / "rollouts.jsonl") if rollout["id"].startswith("train")]
    assert (result["problems"], result["tokens"]) == (0, sum(rollout["sampled_tokens"] for rollout in trained))
    name = next(iter(StoredUpdate(copy / "updates/step-000002.safetensors").table("advantages")))
    tokens = read_journal(copy / "journals", name).traces[-1].token_ids
    rewrite(copy, name, lambda call: {"tokens": shifted(call.tokens, "<i4", -1, 1)})
    done = lego_rl("audit", copy)
    assert done.returncode == 1
    expected = f"step 2, {name}: row 1: the sampled token at position {len(tokens) - 1} was trained as {tokens[-1]};"
    assert done.stdout.startswith(expected) and len(done.stdout.splitlines()) == 2


def test_audit_names_every_other_kind_of_damage(copy):
    names = list(StoredUpdate(copy / "updates/step-000001.safetensors").table("advantages"))
    rewrite(copy, names[0], lambda call: {"tokens": shifted(call.tokens, "<i4", 0, 5)})
    rewrite(copy, names[1], lambda call: {"logprobs": shifted(call.logprobs, "<f4", 0, -0.01)})
    rewrite(copy, names[2], lambda call: {"versions": shifted(call.versions, "<i4", 0, 7)})
    (copy / f"journals/{names[3]}.journal").unlink()
    update = StoredUpdate(second := copy / "updates/step-000002.safetensors")
    tables = {"advantages": json.dumps(update.table("advantages"))}  # As a run without fingerprints has it.
    second.write_bytes(safetensors.numpy.save({name: update.logprobs(name) - 1 for name in update.scored}, tables))
    (copy / "updates/step-000003.safetensors").write_bytes(b"half")
    result = audit(copy)
    expected = [
        "context token",
        "not those that were trained",
        "not those",
        "lag",
        "Cannot read",
        "gap",
        "cannot be read",
    ]
    assert len(result.findings) == len(expected), result.findings
    assert all(words in finding["message"] for words, finding in zip(expected, result.findings, strict=True))
    assert result.without_fingerprint == 8


def test_eval_serves_the_checkpoint_and_leaves_the_run_alone(lego_rl, copy):
    before = (copy / "metrics.jsonl").read_text(), (copy / "config.toml").read_text()
    done = lego_rl("eval", copy, "--samples", 3, "--rollout.max_turns", 2, "--n-at-k", "1@4", "--json")
    assert done.returncode == 0, done.stderr
    result, out = json.loads(done.stdout), copy / "evals/eval-1"
    assert (result["model"], result["out"]) == (str(copy / "checkpoints/step-000003"), str(out))
    ours, last, first = (
        read_journal(folder / "journals", f"val-{step:06}-0000").calls[0].sampled.tolist()
        for folder, step in ((out, 0), (copy, 3), (copy, 0))
    )
    assert ours == last != first
    coin, solved = result["harnesses"]["coin"], lines(copy / "metrics.jsonl")[-1]["val_reward"]
    assert (coin["scored"], coin["rollouts"], result["scored_tasks"]) == (3, 3, 1)
    assert {name: each["value"] for name, each in coin["scores"].items()} == dict.fromkeys(
        ["pass@1", "pass@2", "pass@3", "1@4"], solved
    )
    assert before == ((copy / "metrics.jsonl").read_text(), (copy / "config.toml").read_text())
    assert "holds a run" in lego_rl("eval", copy, "--out", copy).stderr


def test_what_eval_takes(copy, coin_project):
    assert find_subject(copy / "checkpoints/step-000002", {}).checkpoint.name == "step-000002"
    tasks = find_subject(coin_project.parent / "train", {"model.name": "a/b"})
    assert (tasks.checkpoint, tasks.config.tasks.validation.name) == (None, "train")
    assert find_subject(coin_project, {}).checkpoint is None
    with pytest.raises(SetupError, match="pass --samples 33"):
        measures(tasks.config, [(10, 100)])


def test_the_sinks_get_the_numbers_and_no_harness_setting(finished):
    (events,) = finished.out.glob("tensorboard/*")
    data, seen = events.read_bytes(), {}
    while data:
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        seen |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    assert [seen["reward", m["step"]] for m in finished.metrics[1:]] == [m["reward"] for m in finished.metrics[1:]]
    assert seen["terminations/completed", 3] == 8
    (log,) = finished.out.glob("wandb/offline-*/*.wandb")
    assert repr(finished.metrics[1]["pearson"]).encode() in log.read_bytes()
    assert b"api_key" not in log.read_bytes()
