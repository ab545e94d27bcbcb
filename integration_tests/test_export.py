"""Harbor's own models accept the trajectories, and plain transformers gets the trainer's logprobs from the model."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys

import aiohttp
import numpy as np
import pytest
import torch
from browsing import require
from safetensors.torch import load_file, save_file
from stored_runs import RunWriter
from transformers import AutoModelForCausalLM, AutoTokenizer

from lego_proxy import Proxy, ScriptedEngine, load_format, read_journal
from lego_trainer.errors import SetupError
from lego_trainer.export.model import export_model
from lego_trainer.export.source import find_weights
from lego_trainer.review.run import StoredRun
from lego_trainer.storage.updates import StoredUpdate

HARBOR = "harbor==0.26.0"
VALIDATE = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
from harbor.models.trajectories import Trajectory
print(sum(bool(Trajectory.model_validate_json(path.read_bytes())) for path in pathlib.Path(sys.argv[2]).iterdir()))
"""


@pytest.fixture
def harbor(tmp_path):
    """Counts the files that Harbor accepts. It wants Python 3.12, but its trajectory models need only pydantic."""
    command = ["uv", "pip", "install", "--no-deps", "--python-version=3.12", "--target", tmp_path / "harbor", HARBOR]
    installed = shutil.which("uv") and subprocess.run(command, capture_output=True, cwd=tmp_path).returncode == 0
    require(installed, f"uv, and {HARBOR} from PyPI")
    return lambda folder: int(subprocess.check_output([sys.executable, "-c", VALIDATE, tmp_path / "harbor", folder]))


async def delegate_and_compact(store, model):
    """Through a real proxy: a tool call, a sub-agent meanwhile, then a new context that keeps the last turn."""
    call = '<tool_call>\n{"name": "task", "arguments": {"prompt": "Look."}}\n</tool_call>'
    chat_format = load_format(model)
    proxy = Proxy(ScriptedEngine([call, "Found.", call, "Done."], chat_format), chat_format, store)
    tools = [{"type": "function", "function": {"name": "task", "parameters": {"type": "object"}}}]
    async with proxy.listen(), aiohttp.ClientSession() as http:
        endpoint = proxy.open("train-000000-00")

        async def ask(*messages, **headers):
            headers |= {"Authorization": f"Bearer {endpoint.api_key}"}
            body = {"messages": messages, "tools": tools}
            async with http.post(f"{endpoint.base_url}/v1/chat/completions", json=body, headers=headers) as response:
                return (await response.json())["choices"][0]["message"]

        def answer(reply, text):
            return {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": text}

        opening = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Fix it."}
        first = await ask(*opening)
        await ask({"role": "user", "content": "Look."}, **{"x-openai-subagent": "1"})
        second = await ask(*opening, first, answer(first, "Found."))
        await ask(opening[0], {"role": "user", "content": "Summary."}, second, answer(second, "Again."))
        return await proxy.finish(endpoint.id)


def test_harbor_accepts_the_trajectories(harbor, coin_project, lego_rl, tmp_path):
    writer = RunWriter(tmp_path / "run").steps([2])
    record = asyncio.run(delegate_and_compact(writer.path / "journals", coin_project.parent / "model"))
    writer.rollout(record.id, 1, logprobs=np.empty(0))
    writer.rollout("train-000000-01", None, logprobs=np.empty(0))
    done = lego_rl("export", writer.path, "--atif", tmp_path / "atif", "--json")
    assert json.loads(done.stdout)["atif"] == {"out": str(tmp_path / "atif"), "rollouts": 5, "without_replies": 1}
    assert harbor(tmp_path / "atif") == 5
    root = json.loads((tmp_path / f"atif/{record.id}.json").read_text())
    steps, (helper,) = root["steps"], root["subagent_trajectories"]
    sources = [step["source"] + "*" * step.get("is_copied_context", 0) for step in steps]
    assert " ".join(sources) == "system user agent agent system* user* agent* agent"
    result, reference = steps[2]["observation"]["results"]
    assert (result["content"], steps[3]["observation"]["results"][0]["content"]) == ("Found.", "Again.")
    assert reference["subagent_trajectory_ref"] == [{"trajectory_id": helper["trajectory_id"]}]
    metrics = {step["extra"]["call"]: step["metrics"] for step in steps + helper["steps"] if "metrics" in step}
    exported = {number: (each["completion_token_ids"], each["logprobs"]) for number, each in metrics.items()}
    assert exported == {call.number: (call.sampled.tolist(), call.logprobs.tolist()) for call in record.calls}


def distance_from_the_trainer(model_folder, out, step):
    """The trainer scored this step's rollouts under the weights of the step before."""
    model, update = (
        AutoModelForCausalLM.from_pretrained(model_folder),
        StoredUpdate(out / f"updates/step-{step:06}.safetensors"),
    )
    distances = []
    for name in update.scored:
        ours = []
        for trace in read_journal(out / "journals", name).traces:
            ids = torch.tensor(trace.token_ids, dtype=torch.long)
            logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            ours += logprobs[trace.mask[1:]].tolist()
        distances.append(np.abs(ours - update.logprobs(name)).max())
    return max(distances)


EVERY_STEP = ("--loop.checkpoint_every=1", "--loop.keep_checkpoints=99", "--learner.lr=0.01")


def test_a_checkpoint_of_a_live_run_gives_the_trainers_logprobs(coin, lego_rl, tmp_path):
    coin.start(*EVERY_STEP).until_steps(3)
    coin.process.send_signal(signal.SIGSTOP)
    done = lego_rl("export", coin.out, "--model", tmp_path / "model", "--step", 2)
    assert done.returncode == 0, done.stderr
    assert distance_from_the_trainer(tmp_path / "model", coin.out, 3) < 1e-4
    assert distance_from_the_trainer(coin.config.parent / "model", coin.out, 3) > 1e-2
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template


def test_an_adapter_is_merged_from_any_ranks_files_or_from_the_finished_model(coin, tmp_path):
    coin.start(*EVERY_STEP, "--steps=3", "--model.lora_rank=4").finish()

    def export(name, step=None):
        (folder := tmp_path / name).mkdir()
        export_model(run := StoredRun(coin.out), find_weights(run, step), folder, "float32")
        return (folder / "model.safetensors").read_bytes()

    export("merged", 2)
    assert (
        not list(tmp_path.glob("merged/adapter*"))
        and distance_from_the_trainer(tmp_path / "merged", coin.out, 3) < 1e-4
    )
    assert distance_from_the_trainer(coin.config.parent / "model", coin.out, 3) > 1e-2
    latest, (file,) = export("latest"), coin.out.glob("checkpoints/step-000003/learner-*")
    weights = {key: tensor for key, tensor in load_file(file).items() if key.startswith("weight/")}
    halves = [file.with_name(f"learner-0000{rank}-of-00002.safetensors") for rank in range(2)]
    save_file({key: tensor.chunk(2)[0].clone() for key, tensor in weights.items()}, halves[0])
    file.unlink()
    with pytest.raises(SetupError, match="every rank's file"):
        export("half")
    save_file({key: tensor.chunk(2)[1].clone() for key, tensor in weights.items()}, halves[1])
    assert export("sharded") == latest
    shutil.rmtree(coin.out / "checkpoints")
    assert export("finished") == latest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "say what to export"),
        (["--atif", "new", "--dashboard", "mine"], "mine exists and is not an empty folder"),
        (["--atif", "mine/notes"], "exists and is not an empty folder"),
        (["--atif", "new", "--dashboard", "new/site"], "share a folder"),
        (["--atif", "new", "--lattest", "3"], "unknown argument '--lattest'"),
        (["--model", "new"], "no checkpoint yet"),
    ],
)
def test_a_mistake_is_one_line_and_changes_no_file(lego_rl, tmp_path, arguments, message):
    RunWriter(tmp_path / "run").steps([1])
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes").write_text("mine")
    before = set(tmp_path.rglob("*"))
    done = lego_rl("export", "run", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and message in done.stderr, done.stderr
    assert set(tmp_path.rglob("*")) == before and (tmp_path / "mine/notes").read_text() == "mine"
