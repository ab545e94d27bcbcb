# /// script
# requires-python = ">=3.11"
# dependencies = ["lego-trainer", "playwright>=1.55"]
# ///
"""Each view and `lego-rl status` on a run of the paper's size, beside a run a tenth of it. Needs Chromium on PATH.

A view's time is from opening its address in an empty tab until it is drawn. The target is at most 3 times as long on
the large run, and `ratio` is 3 over the largest slowdown.
"""

import json
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "integration_tests"))

from browsing import chromium, dashboard, settled
from dashboard_runs import GROUPS, SyntheticRun

from lego_proxy.record import read_transcript
from lego_trainer.review.index import FILE, Index
from lego_trainer.review.run import StoredRun
from lego_trainer.review.summaries import key_of

STEPS = {"tenth": 13, "full": 126}
REPEATS = 3
TARGET = 3


def views(steps: int) -> dict[str, str]:
    """The last step's first rollout is one of 200k tokens."""
    group = (steps - 1) * GROUPS
    named = {name: name for name in ("curves", "outcomes", "tasks", "agreement", "behaviour", "compare", "config")}
    return named | {
        "step": f"rollouts/step/{steps}",
        "task": f"rollouts/task/{key_of('project__issue-0')}",
        "ending": f"rollouts/ending/{key_of('train', 'openhands', 'setup_failed')}",
        "group": f"group/group/{group}",
        **{tab: f"rollout/train-{group:06}-00/{tab}" for tab in ("transcript", "tokens", "diff", "tests")},
    }


def timed(work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def prepare(folder: Path, steps: int) -> dict:
    """Both logs end in half a line. A second run, with the same metrics, is there to compare with."""
    SyntheticRun(run := folder / "run", steps)
    for log in ("metrics.jsonl", "rollouts.jsonl"):
        with open(run / log, "a") as file:
            file.write('{"step": 9999, "id": "train-')
    shutil.copytree(run, folder / "twin", ignore=lambda _, names: set(names) - {"run.json", "config.toml"})
    shutil.copy(run / "metrics.jsonl", folder / "twin")
    index = Index(StoredRun(run))
    result = {"first_indexing_s": round(timed(index.update), 1), "rollouts": len(index.ids())}
    index.close()
    sizes = [read_transcript(run / "journals", path.stem).calls[-1].end for path in run.glob("journals/t[0-9]*")]
    result |= {"median_tokens": statistics.median(sizes), "most_tokens": max(sizes)}
    return result | {"index_mb": round((run / FILE).stat().st_size / 1e6)}


def open_view(page, url: str) -> float:
    page.goto("about:blank")
    seconds = timed(lambda: (page.goto(url), settled(page)))
    assert page.locator("main .card").count() and not page.locator("main > .empty, .banner").count(), url
    return seconds


def status(run: Path, steps: int) -> float:
    began = time.perf_counter()
    printed = subprocess.check_output([Path(sys.executable).with_name("lego-rl"), "status", run, "--json"])
    assert json.loads(printed)["step"] == steps
    return time.perf_counter() - began


def compare(name: str, sides: dict) -> dict:
    """The sides take turns, so that a busy machine slows both."""
    times = [{size: side() for size, side in sides.items()} for _ in range(REPEATS)]
    result = {size: round(1000 * statistics.median(each[size] for each in times)) for size in sides}
    result["slowdown"] = round(result["full"] / result["tenth"], 2)
    print(name, result, flush=True)
    return result


def main(root: Path) -> dict:
    runs = {size: prepare(root / size, steps) for size, steps in STEPS.items()}
    peak = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
    print(runs, flush=True)
    times = {"status": compare("status", {size: partial(status, root / size / "run", n) for size, n in STEPS.items()})}
    with ExitStack() as stack:
        urls = {size: stack.enter_context(dashboard(root / size)) for size in STEPS}
        page = stack.enter_context(chromium()).new_page(viewport={"width": 1400, "height": 900})
        for name in views(1):
            sides = {size: f"{urls[size]}#/run/{views(steps)[name]}" for size, steps in STEPS.items()}
            times[name] = compare(name, {size: partial(open_view, page, url) for size, url in sides.items()})
    worst = max(each["slowdown"] for each in times.values())
    return {"ratio": round(TARGET / worst, 2), "largest_slowdown": worst, "runs": runs, "peak_mb": peak, "ms": times}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(main(Path(temporary))))
