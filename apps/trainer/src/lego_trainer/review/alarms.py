"""The failure playbook. Each rule looks at a bounded part of the run, so that its cost does not follow the length."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median

from .run import Json, Slot, StoredRun, setting

_STEPS = 3
"""The latest steps that a rule looks at."""
_FEWEST = 4
"""The fewest rollouts or groups that make a pattern."""
_JOURNALS = 32
_TOOL_HARNESSES = ("claude-code", "codex", "mini-swe-agent", "opencode", "openhands")


@dataclass(frozen=True)
class Alarm:
    name: str
    evidence: str
    advice: str
    step: int | None = None
    rollout: str | None = None
    """One that shows the symptom."""


class Playbook:
    def __init__(self, run: StoredRun, config: Json, metrics: list[Json]) -> None:
        self._run, self._config, self._metrics = run, config, metrics
        self._steps = [line for line in metrics if line["step"]][-_STEPS:]
        self._window = max(64, setting(config, "loop.groups_per_step", 0) * setting(config, "loop.group_size", 0))
        validation = max((line.get("val_rollouts", 0) for line in metrics), default=0)
        ahead = setting(config, "loop.max_lag", 0) + 1
        self._first = run.first_rollouts(self._window + validation)
        self._last = run.last_rollouts(self._window * (_STEPS + ahead) + validation)

    def alarms(self, running: bool) -> list[Alarm]:
        rules = (self._infrastructure, self._tool_calls, self._agreement, self._signal, self._coverage, self._gradient)
        return [*(self._stall() if running else ()), *(alarm for rule in rules for alarm in rule())]

    def _stall(self) -> Iterator[Alarm]:
        paths = [self._run.path / name for name in ("run.json", "metrics.jsonl", "rollouts.jsonl", "journals")]
        silence = time.time() - max(path.lstat().st_mtime for path in paths if path.exists())
        update = max((line["seconds"] - line.get("wait_seconds", 0) for line in self._steps), default=0)
        limit = max(setting(self._config, "loop.stall_timeout", 7200) / 4, 2 * update)
        if silence > limit:
            yield Alarm(
                "stall",
                f"The trainer is alive, but no rollout has begun or ended for {duration(silence)}.",
                "Look at the engine and the sandboxes. The run stops itself at loop.stall_timeout.",
            )

    def _infrastructure(self) -> Iterator[Alarm]:
        """Every attempt counts: retries hide a rising failure rate from the metrics."""
        recent = [rollout for rollout in self._last if rollout["termination"] != "unfinished"][-self._window :]
        failed = [rollout for rollout in recent if rollout["reward"] is None]
        if len(failed) < _FEWEST or len(failed) <= 0.1 * len(recent):
            return
        ids = {rollout["id"] for rollout in recent}
        early = [rollout["reward"] is None for rollout in self._first[: self._window] if rollout["id"] not in ids]
        before = f", against {fmean(early):.0%} of the first {len(early)}" if early else ""
        termination, count = Counter(rollout["termination"] for rollout in failed).most_common(1)[0]
        example = next(rollout for rollout in reversed(failed) if rollout["termination"] == termination)
        yield Alarm(
            "infrastructure",
            f"{len(failed)} of the last {len(recent)} attempts could not be scored{before}. {count} ended with "
            f"{termination}, such as one on {example['task']}: {' '.join(str(example.get('error')).split())[:200]}",
            "These rollouts are not trained on. Mend the cause, or flag the tasks if only a few fail.",
            rollout=example["id"],
        )

    def _tool_calls(self) -> Iterator[Alarm]:
        for harness in sorted({rollout["harness"] for rollout in self._last} - {"repair"}):
            first, last = (
                [r for r in rollouts if r["harness"] == harness and r["reward"] is not None]
                for rollouts in (self._first, self._last)
            )
            now = self._count_calls(last[-_JOURNALS:])
            before = self._count_calls([r for r in first[:_JOURNALS] if r["id"] not in now])
            if len(now) >= _FEWEST:
                yield from _judge_calls(harness, list(before.values()), now)

    def _count_calls(self, rollouts: list[Json]) -> dict[str, int]:
        from lego_proxy import JournalError  # It takes as long to import as all the rest of `status`.
        from lego_proxy.record import read_transcript

        counts = {}
        for name in (r["id"] for r in rollouts if self._run.file(f"journals/{r['id']}.journal")):
            try:
                counts[name] = sum(len(c.reply.calls) for c in read_transcript(self._run.path / "journals", name).calls)
            except JournalError:
                continue
        return counts

    def _agreement(self) -> Iterator[Alarm]:
        if values := self._recent("pearson"):
            first = next(line for line in self._metrics if line.get("pearson") is not None)
            if median(values) < 0.99 or values[-1] < 0.95:
                yield Alarm(
                    "agreement",
                    f"The trainer's and the sampler's probabilities correlate at {_series(values, '.4f')} in the "
                    f"latest steps, at a lag of {self._steps[-1].get('lag')}; step {first['step']} had "
                    f"{first['pearson']:.4f}. Healthy is about 0.999.",
                    "At lag 0, check the weight sync and route replay. Otherwise lower loop.max_lag or learner.lr.",
                    self._steps[-1]["step"],
                )
        replaying = setting(self._config, "learner.replay_routes", True)
        if replaying and (values := self._recent("route_coverage")) and values[-1] < 0.9:
            yield Alarm(
                "routes",
                f"Only {values[-1]:.0%} of the trained tokens had routes to replay.",
                "Have the engine return its routes, or turn learner.replay_routes off.",
                self._steps[-1]["step"],
            )

    def _signal(self) -> Iterator[Alarm]:
        """Groups that come to be all solved as the policy learns are success. From the first step on, they are not."""
        groups = self._group_rewards()
        flat = [rewards[0] for rewards in groups if len(set(rewards)) == 1]
        if self._config.get("algorithm") == "rlef" or len(groups) < _FEWEST or len(flat) <= 0.9 * len(groups):
            return
        solved = sum(reward >= 1 for reward in flat)
        learned = any(line.get("reward") is not None and line["reward"] < 0.95 for line in self._metrics)
        if solved <= len(flat) / 2 or not learned:
            yield Alarm(
                "no_signal",
                f"In {len(flat)} of the last {len(groups)} groups every rollout had the same reward, so they give no "
                f"gradient: {len(flat) - solved} were all unsolved and {solved} all solved.",
                "Check the grader with `lego-rl grade TASK --oracle` and `--noop`, and the tasks' difficulty with "
                "`lego-rl screen`.",
                self._steps[-1]["step"],
            )

    def _group_rewards(self) -> list[list[float]]:
        wanted = {number for line in self._steps for number in line.get("groups", ())}
        groups: defaultdict[int, list[float]] = defaultdict(list)
        for slot, reward in {Slot.of(rollout["id"]): rollout["reward"] for rollout in self._last}.items():
            if slot.split == "train" and slot.batch in wanted and reward is not None:
                groups[slot.batch].append(reward)
        return list(groups.values())

    def _coverage(self) -> Iterator[Alarm]:
        line = next((line for line in reversed(self._metrics) if line.get("val_rollouts")), None)
        if line and line["val_scored"] < 0.9 * line["val_rollouts"]:
            endings = ", ".join(f"{n} {name}" for name, n in line.get("val_terminations", {}).items())
            yield Alarm(
                "validation_coverage",
                f"The validation of step {line['step']} scored {line['val_scored']} of {line['val_rollouts']} rollouts,"
                f" on {line.get('val_scored_tasks')} of {line.get('val_tasks')} tasks ({endings}).",
                "Its solve rate cannot be compared with others. Raise validation.timeout, or mend the failing tasks.",
                line["step"],
            )

    def _gradient(self) -> Iterator[Alarm]:
        if skipped := [line["step"] for line in self._steps if line.get("skipped_updates")]:
            yield Alarm(
                "gradient",
                f"The gradient was not finite in step {_series(skipped, 'd')}, and the update was skipped.",
                "Lower learner.lr, or set model.dtype to float32.",
                skipped[-1],
            )

    def _recent(self, name: str) -> list[float]:
        return [line[name] for line in self._steps if line.get(name) is not None]


def _judge_calls(harness: str, before: list[int], now: dict[str, int]) -> Iterator[Alarm]:
    """A harness of the user's own may work without tools, so it is only compared with its past."""
    silent, mean = sum(not count for count in now.values()), fmean(now.values())
    if (harness in _TOOL_HARNESSES and silent >= len(now) / 2) or (len(before) >= _FEWEST and mean < fmean(before) / 4):
        earlier = f"; the first {len(before)} made {fmean(before):.1f}" if before else ""
        yield Alarm(
            "tool_calls",
            f"{silent} of the last {len(now)} {harness} rollouts called no tool, and they made {mean:.1f} calls on "
            f"average{earlier}.",
            "If it was so from the start, model.renderer does not fit the model. Otherwise the policy is collapsing: "
            "go back to a checkpoint.",
            rollout=min(reversed(now), key=now.__getitem__),
        )


def _series(values: list[float], style: str) -> str:
    return ", ".join(format(value, style) for value in values)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min"
