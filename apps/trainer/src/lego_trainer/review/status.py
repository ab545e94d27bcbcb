"""Where a run stands. It needs no index, and writes nothing."""

from dataclasses import asdict
from statistics import fmean

from ..storage.store import is_running
from .alarms import Playbook
from .run import Json, StoredRun, setting

_PACE_STEPS = 10


def status(run: StoredRun) -> Json:
    config, metrics, running = run.config(), run.metrics(), is_running(run.path)
    last, steps = metrics[-1] if metrics else {}, config.get("steps", 0)
    validations = [line for line in metrics if line.get("val_reward") is not None]
    done = bool(last) and last["step"] >= steps
    return {
        "state": "running" if running else "finished" if done else "stopped",
        "step": last.get("step"),
        "steps": steps,
        "seconds_left": _seconds_left(config, metrics),
        "model": setting(config, "model.name"),
        "reward": last.get("reward"),
        "pearson": last.get("pearson"),
        "val_reward_first": validations[0]["val_reward"] if validations else None,
        "val_reward": validations[-1]["val_reward"] if validations else None,
        "val_step": validations[-1]["step"] if validations else None,
        "alarms": [asdict(alarm) for alarm in Playbook(run, config, metrics).alarms(running)],
    }


def _seconds_left(config: Json, metrics: list[Json]) -> float | None:
    """At the pace of the latest steps, with the validations still to come."""
    pace = [line["seconds"] for line in metrics if line["step"]][-_PACE_STEPS:]
    if not pace:
        return None
    done, steps, every = metrics[-1]["step"], config.get("steps", 0), setting(config, "validation.every", 1)
    validation = next((line["val_seconds"] for line in reversed(metrics) if "val_seconds" in line), 0.0)
    validations = (steps - 1) // every - done // every + 1
    return float((steps - done) * fmean(pace) + validations * validation) if done < steps else 0.0
