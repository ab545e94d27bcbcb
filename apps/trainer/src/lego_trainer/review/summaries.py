"""What the dashboard shows of many rollouts at once. Counts stay counts, so that a page can add harnesses up."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from .run import Json


def key_of(*names: object) -> str:
    """Stands for untrusted text in a URL, a file name and a query."""
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:16]


def settle(rows: Sequence[Json]) -> None:
    """Gives each of a step's rollouts, in the order of arrival, its `state`, and its group's `solved` and `signal`."""
    last = {(row["split"], row["batch"], row["member"]): row["id"] for row in rows}
    groups: defaultdict[int, list[Json]] = defaultdict(list)
    for row in rows:
        counted = last[row["split"], row["batch"], row["member"]] == row["id"]
        row["state"] = "counted" if counted else "retried" if row["reward"] is None else "superseded"
        row["solved"] = row["signal"] = None
        if counted and row["split"] == "train":
            groups[row["batch"]].append(row)
    for members in groups.values():
        rewards = [row["reward"] for row in members if row["reward"] is not None]
        for row in members:
            row["solved"], row["signal"] = sum(reward >= 1 for reward in rewards), len(set(rewards)) > 1


def summarize_step(rows: Sequence[Json]) -> list[Json]:
    """One part for each split and harness."""
    parts: defaultdict[tuple[str, str], list[Json]] = defaultdict(list)
    for row in rows:
        if row["state"] != "superseded":
            parts[row["split"], row["harness"]].append(row)
    return [{"split": split, "harness": harness, **_part(members)} for (split, harness), members in parts.items()]


def _part(rows: Sequence[Json]) -> Json:
    groups = {row["batch"]: row for row in rows if row["solved"] is not None}.values()
    scored = [row for row in rows if row["reward"] is not None]
    tools: Counter[str] = Counter()
    rates: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0])
    for row in scored:
        tools.update(row["tools"])
        for name, (count, total) in row["rates"].items():
            rates[name] = [rates[name][0] + count, rates[name][1] + total]
    return {
        "ended": Counter(row["termination"] for row in rows),
        "solved": Counter(row["solved"] for row in groups),
        "scored": len(scored),
        "tools": tools,
        "rates": {**rates, "signal": [sum(row["signal"] for row in groups), len(groups)]},
    }


def visits(rows: Sequence[Json]) -> list[list[Any]]:
    """Split, task, solved and scored: for each group of a step, and for each task of its validation."""
    found: dict[object, list[Json]] = {}
    for row in sorted((row for row in rows if row["state"] == "counted"), key=lambda row: row["batch"]):
        found.setdefault((row["split"], row["batch"], row["task"]), []).append(row)
    return [
        [
            members[0]["split"],
            members[0]["task"],
            sum((row["reward"] or 0) >= 1 for row in members),
            sum(row["reward"] is not None for row in members),
        ]
        for members in found.values()
    ]


def task_grid(steps: Iterable[tuple[int, list[list[Any]]]]) -> Json:
    """By split, each task with its visits as step, solved and scored. A training task's nth visit is its epoch n."""
    splits: dict[object, defaultdict[object, list[list[Any]]]] = {"train": defaultdict(list), "val": defaultdict(list)}
    for step, seen in steps:
        for split, task, solved, scored in seen:
            splits[split][task].append([step, solved, scored])
    return {
        str(split): [
            {"task": task, "key": key_of(task), "trend": trend(tasks[task]), "visits": tasks[task]}
            for task in sorted(tasks, key=str)
        ]
        for split, tasks in splits.items()
    }


def trend(seen: Sequence[Sequence[int]]) -> str:
    rates = [solved / scored for _, solved, scored in seen if scored]
    if not rates:
        return "unscored"
    if not any(rates) or min(rates) == 1:
        return "always" if rates[0] else "never"
    return "improved" if rates[-1] > rates[0] else "regressed" if rates[-1] < rates[0] else "mixed"
