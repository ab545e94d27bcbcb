"""What the learner did with a step's rollouts."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError

from ..storage.updates import StoredUpdate
from .run import StoredRun


class Training:
    """Empty for a step that has no update file: one that is pending, or only validated."""

    def __init__(self, run: StoredRun, step: int | None) -> None:
        self._run, self._step = run, step
        self._update: StoredUpdate | None = None
        if step and (path := run.file(f"updates/step-{step:06}.safetensors")):
            with suppress(SafetensorError, OSError):  # A resume may be deleting it.
                self._update = StoredUpdate(path)

    def entry(self, table: str, rollout_id: str) -> Any:
        return self._update.table(table).get(rollout_id) if self._update else None

    def logprobs(self, rollout_id: str) -> NDArray[np.float32] | None:
        return self._update.logprobs(rollout_id) if self._update else None

    def scored(self, rollout_id: str) -> bool:
        return self._update is not None and rollout_id in self._update.scored

    def trained(self, rollout_id: str) -> bool:
        """A step without a gradient still scores one group, as its health check."""
        return self.scored(rollout_id) and self._moved

    @cached_property
    def _moved(self) -> bool:
        return any(line["step"] == self._step and line.get("grad_norm") for line in self._run.metrics())
