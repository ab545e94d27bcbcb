# /// script
# requires-python = ">=3.11"
# dependencies = ["lego-trainer"]
# ///
"""Does RLEF's small recipe learn? Three seeds each of RLEF, of GSPO on as many rollouts, and of a control.

The control is RLEF with the feedback of an unrelated task, in training and in validation. All nine runs take about an
hour. Finished runs under --out are reused.
"""

import argparse
import json
import shutil
import subprocess
import sys
from contextlib import chdir
from importlib.resources import files
from pathlib import Path
from statistics import fmean

from lego_sandbox.harnesses import repair_program
from lego_trainer.demo.tasks import write_tasks
from lego_trainer.evaluation.scores import Measure, Outcome, score

SEEDS, EDGE = (0, 1, 2), 4
ARMS = {"rlef": [], "gspo": ["--algorithm", "gspo"], "unrelated": ["--rollout.harness", "unrelated"]}
HARNESS = """
[harnesses.unrelated]
runtime = "unrelated"
command = ["python3", "-B", "-E", "-S", "{runtime}/control.py", "{max_turns}"]
env = { OPENAI_BASE_URL = "{base_url}/v1", OPENAI_API_KEY = "{api_key}" }
memory_mb = 0
"""
CONTROL = """
import json, os, zlib
import repair_program as repair

def unrelated(tests, run_tests=repair.run_tests):
    if run_tests(tests) is None:
        return None
    with open(os.path.join(os.path.dirname(__file__), "feedback.json")) as pool, open("solution.py", "rb") as code:
        others = [text for test, text in json.load(pool).items() if test != tests["test_public.py"]]
        return others[zlib.crc32(code.read()) % len(others)]

repair.run_tests = unrelated
repair.main()
os._exit(0)
"""


def prepare(out):
    """The control's feedback is what each training task's public test says about that task's own bug."""
    write_tasks(out / "tasks")
    feedback = {}
    for repository in sorted(out.glob("tasks/train/*/environment/repo")):
        with chdir(shutil.copytree(repository, out / "scratch")):
            tests = repair_program.survey("")[1]
            feedback[tests["test_public.py"]] = repair_program.run_tests(tests)
        shutil.rmtree(out / "scratch")
    (runtime := out / "unrelated").mkdir(exist_ok=True)
    shutil.copy(repair_program.__file__, runtime)
    (runtime / "control.py").write_text(CONTROL)
    (runtime / "feedback.json").write_text(json.dumps(feedback))
    tasks = '\n[tasks]\ntrain = "tasks/train"\nvalidation = "tasks/validation"\n'
    (out / "run.toml").write_text(files("lego_trainer.demo").joinpath("rlef.toml").read_text() + tasks + HARNESS)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run(out, arm, seed):
    folder = out / f"{arm}-{seed}"
    if not (folder / "done").exists():
        command = [
            Path(sys.executable).with_name("lego-rl"),
            "train",
            out / "run.toml",
            "--out",
            folder,
            "--seed",
            seed,
        ]
        subprocess.run([*map(str, command), *ARMS[arm]], check=True, stdout=sys.stderr)
        (folder / "done").touch()
        for large in ("checkpoints", "model"):
            shutil.rmtree(folder / large)
    return lines(folder / "metrics.jsonl"), lines(folder / "rollouts.jsonl")


def figures(metrics, rollouts):
    found = {}
    for moment, step in (("before", 0), ("after", metrics[-1]["step"])):
        held_out = [r for r in rollouts if r["id"].startswith(f"val-{step:06}") and r["weight"]]
        outcomes = [Outcome(r["task"], r["reward"] == 1) for r in held_out]
        found[moment] = score(outcomes, Measure("1@3", 1, 3, turns=3))["value"]
        found[f"first_turn_{moment}"] = fmean(r["reward"] * (r["turns"] == 1) for r in held_out)
        found[f"repaired_{moment}"] = fmean(r["reward"] for r in held_out if r["turns"] > 1)
    found["gain"] = found["after"] - found["before"]
    found["training_replies"] = sum(r["turns"] for r in rollouts if r["id"].startswith("train"))
    if "value_loss" in metrics[-1]:
        found["value_loss_first"] = fmean(m["value_loss"] for m in metrics[1 : 1 + EDGE])
        found["value_loss_last"] = fmean(m["value_loss"] for m in metrics[-EDGE:])
        found["value_explained_last"] = fmean(m["value_explained"] or 0 for m in metrics[-EDGE:])
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/rlef"))
    parser.add_argument("--arm", action="append", choices=ARMS, help="only this one; may be repeated")
    args = parser.parse_args()
    out, means = args.out.resolve(), {}
    if not (out / "run.toml").exists():
        prepare(out)
    for arm in args.arm or ARMS:
        seeds = [figures(*run(out, arm, seed)) for seed in SEEDS]
        means[arm] = {name: round(fmean(each[name] for each in seeds), 4) for name in seeds[0]}
        for name, mean in means[arm].items():
            print(f"{arm:<10}{name:<22}{mean:9.3f}  ({', '.join(f'{each[name]:.3f}' for each in seeds)})")
    ratio = means["rlef"]["after"] / means["gspo"]["after"] if means.keys() >= {"rlef", "gspo"} else None
    print(json.dumps({**means, "ratio": ratio and round(ratio, 3)}))


if __name__ == "__main__":
    main()
