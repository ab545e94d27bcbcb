# /// script
# requires-python = ">=3.11"
# dependencies = ["lego-trainer", "trl==1.21.0"]
# ///
"""A whole training step, ours against TRL's `GRPOTrainer` with the sequence-level ratio.

Both train the demo's model on the same tasks in the same order: one turn, the same prompts, group size, token cap and
learning rate, rewards from our verifier with its cache of identical changes. Our side is the `lego-rl demo` command, so
it also pays for a sandbox, the harness and the proxy in every rollout; TRL applies replies in its own process.
The first step of each is warm-up and is not counted.
"""

import argparse
import asyncio
import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import fmean

from lego_data import EpochSampler, find_tasks
from lego_sandbox.harnesses import repair_program
from lego_trainer.config import load_config
from lego_trainer.process import keep_freed_memory
from lego_trainer.rollouts.sandboxes import Sandboxes
from lego_trainer.rollouts.trial import Trials

# TRL's fastest settings on two cores, of those that docs/benchmarks.md lists.
TRL_SETTINGS = {"weights": "bfloat16", "autocast": False, "micro_batch": 8}


def ours(out, steps, seed):
    command = [Path(sys.executable).with_name("lego-rl"), "demo", "--out", out, "--steps", steps, "--seed", seed]
    one_task = out / "tasks" / "validation" / "operator-divide"  # Validation is outside the timed steps.
    command += ["--rollout.max_turns", 1, "--loop.max_lag", 0, "--tasks.validation", one_task]
    subprocess.run(map(str, command), check=True, stdout=sys.stderr)
    metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()][1:]
    return {"seconds": [m["seconds"] for m in metrics], "rewards": [m["reward"] for m in metrics]}


def trl(config, settings):
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    keep_freed_memory()
    sampler = EpochSampler(find_tasks(config.tasks.train), config.seed)
    tasks = [sampler[n] for n in range(config.steps * config.loop.groups_per_step)]
    sources = [{"solution.py": task.repository()["solution.py"][1].decode()} for task in tasks]
    prompts = [
        [{"role": "user", "content": repair_program.first_message(task.instruction, source)}]
        for task, source in zip(tasks, sources, strict=True)
    ]
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def wait(work):
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    backend = wait(Sandboxes().__aenter__())
    trials, rewards, ends = Trials(backend), [], []

    async def grade(number, reply):
        edited = repair_program.apply(reply, sources[number])
        changes = {path: (0o100644, text.encode()) for path, text in edited.items() if text != sources[number][path]}
        return (await trials.grade(tasks[number], changes)).reward

    def hidden_tests(completions, number, **_):
        async def grade_all():
            return await asyncio.gather(*map(grade, number, (reply[0]["content"] for reply in completions)))

        rewards.append(wait(grade_all()))
        return rewards[-1]

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            ends.append(time.monotonic())

        on_step_end = on_train_begin

    arguments = GRPOConfig(
        output_dir=str(config.out / "trl"),
        use_cpu=not torch.cuda.is_available(),
        model_init_kwargs={"dtype": settings["weights"]},
        bf16=settings["autocast"],
        gradient_checkpointing=False,
        per_device_train_batch_size=settings["micro_batch"],
        gradient_accumulation_steps=config.loop.groups_per_step * config.loop.group_size // settings["micro_batch"],
        num_generations=config.loop.group_size,
        max_completion_length=config.rollout.max_reply_tokens,
        importance_sampling_level="sequence",
        loss_type="grpo",
        epsilon=3e-4,
        epsilon_high=4e-4,
        beta=0.0,
        learning_rate=config.learner.lr,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        max_steps=config.steps,
        seed=config.seed,
        shuffle_dataset=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings.get("extra", {}),
    )
    dataset = Dataset.from_dict({"prompt": prompts, "number": list(range(len(tasks)))})
    GRPOTrainer(config.model.name, hidden_tests, arguments, dataset, callbacks=[Clock()]).train()
    wait(backend.__aexit__())
    return {"seconds": [b - a for a, b in itertools.pairwise(ends)], "rewards": [fmean(step) for step in rewards]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trl", type=json.loads, default={}, help=f"JSON that overrides {TRL_SETTINGS}")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        results = {"lego": ours(out, args.steps, args.seed)}
        results["trl"] = trl(load_config(out / "config.toml", {}), TRL_SETTINGS | args.trl)
    for name, result in results.items():
        print(name, {key: [round(value, 2) for value in values] for key, values in result.items()})
    lego, peer = (fmean(result["seconds"][1:]) for result in results.values())
    print(json.dumps({"lego_seconds": round(lego, 2), "trl_seconds": round(peer, 2), "ratio": round(peer / lego, 2)}))


if __name__ == "__main__":
    main()
