"""The order of training. It depends only on the seed and on the rewards seen, so a run resumes exactly."""

import random
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, TypeVar

from .task import TaskError
from .text import read_text

T = TypeVar("T")

_MEMORY = 0.5
"""The weight of a task's earlier solve rate beside that of its latest group."""
_LEAST_CHANCE = 0.1
"""Under this chance of a mixed group, a task comes up only in its turn."""


class EpochSampler(Generic[T]):
    """An endless sequence that holds every task once per epoch, shuffled anew each time."""

    def __init__(self, tasks: Sequence[T], seed: int) -> None:
        if not tasks:
            raise ValueError("there are no tasks to sample")
        self._tasks, self._seed = tasks, seed
        self._epoch, self._order = -1, list(tasks)

    def __getitem__(self, position: int) -> T:
        epoch, index = divmod(position, len(self._tasks))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, list(self._tasks)
            random.Random(f"{self._seed}/{epoch}").shuffle(self._order)
        return self._order[index]


class Sampler:
    """Gives each numbered group its task, by id.

    With `revisit` 1, groups go through the tasks in epochs. With less, only that share of them does, and the others
    take a task with a probability that follows its chance of a group with both successes and failures, judged by its
    recent solve rate. A task then rests for a while, so that the first few such tasks do not fill every step.
    """

    def __init__(self, ids: Sequence[str], seed: int, revisit: float = 1.0, group_size: int = 8) -> None:
        self._epochs, self._ids, self._seed = EpochSampler(ids, seed), frozenset(ids), seed
        self._revisit, self._group_size, self._rest = revisit, group_size, min(len(ids) // 8, 128)
        self._excluded: Collection[str] = ()
        self._position = 0
        self._open: dict[int, str] = {}
        self._rates: dict[str, float] = {}
        self._chances: dict[str, float] = {}
        self._last_group: dict[str, int] = {}

    def task(self, group: int) -> str:
        """The same task again for a group that is still open, as after a resume."""
        if not self._allowed(self._open.get(group)):
            self._open[group] = self._promising(group) or self._next_in_turn()
            if self._revisit < 1:
                self._last_group[self._open[group]] = group
        return self._open[group]

    def observe(self, task: str, rewards: Sequence[float]) -> None:
        """Take in the rewards of a group's scored rollouts."""
        if rewards and self._revisit < 1:
            rate = min(max(fmean(rewards), 0), 1)
            rate = round(rate) if len(set(rewards)) == 1 else rate  # Equal partial rewards teach nothing either.
            self._set_rate(task, _MEMORY * self._rates.get(task, rate) + (1 - _MEMORY) * rate)

    def exclude(self, ids: Iterable[str]) -> None:
        """From now on leave out just these, in any letter case. The order of the others stays as it was."""
        unwanted = {task.lower() for task in ids}
        excluded = {task for task in self._ids if task.lower() in unwanted} if unwanted else set()
        if len(excluded) == len(self._ids):
            raise TaskError("every task is on the exclusion list; take some off it")
        self._excluded = excluded

    def state(self, open_groups: Iterable[int]) -> dict[str, Any]:
        """Plain JSON. Groups other than `open_groups` are over."""
        self._open = {group: self._open[group] for group in open_groups if group in self._open}
        return {
            "position": self._position,
            "open": {str(group): task for group, task in self._open.items()},
            "rates": dict(self._rates),
            "last_group": dict(self._last_group),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Tasks may have been added or removed since."""
        self._position, self._last_group = state["position"], dict(state.get("last_group", {}))
        self._open = {int(group): task for group, task in state["open"].items()}
        self._rates, self._chances = {}, {}
        for task, rate in state.get("rates", {}).items():
            self._set_rate(task, rate)

    def _set_rate(self, task: str, rate: float) -> None:
        self._rates[task], chance = rate, 1 - rate**self._group_size - (1 - rate) ** self._group_size
        self._chances.pop(task, None)
        if chance >= _LEAST_CHANCE:
            self._chances[task] = chance

    def _allowed(self, task: str | None) -> bool:
        return task in self._ids and task not in self._excluded

    def _promising(self, group: int) -> str | None:
        if self._revisit >= 1 or (rng := random.Random(f"{self._seed}/group/{group}")).random() < self._revisit:
            return None
        rested = group - self._rest
        ready = sorted(t for t in self._chances if self._last_group.get(t, rested - 1) < rested and self._allowed(t))
        return rng.choices(ready, [self._chances[task] for task in ready])[0] if ready else None

    def _next_in_turn(self) -> str:
        while True:
            task, self._position = self._epochs[self._position], self._position + 1
            if task not in self._excluded:
                return task


def read_exclusions(path: Path) -> list[str]:
    """One task id per line, or the path of its folder. Whatever follows a `#` is a comment."""
    ids = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        entry = line.partition("#")[0].strip()
        if re.search(r"""[,;\t"`|]|^['\[{]|^[-*] """, entry):  # A table or a list would exclude nothing, unnoticed.
            raise TaskError(f"{path}:{number}: {entry[:60]!r} is no task id; write one id on each line, and no more")
        ids += [entry.rstrip("/").rpartition("/")[2]] * bool(entry)
    return ids
