"""The order of training. It depends only on the seed and the position, so resuming needs one integer."""

import random
from collections.abc import Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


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
