"""`updates/step-N.safetensors`: what a step trained, as the learner saw it. Everything in it is by rollout id."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from .files import replace_file

if TYPE_CHECKING:
    from lego_proxy import Trace


def fingerprint(trace: "Trace") -> dict[str, Any]:
    """Enough to tell whether a row is the one that was trained and, by the two sums, which single token is not."""
    tokens, digest = trace.token_ids.astype("<i8"), hashlib.sha256()
    for array in (tokens, trace.mask.astype("u1"), trace.logprobs.astype("<f4"), trace.versions.astype("<i4")):
        digest.update(array.data)
    sums = [int(tokens.sum()), int(tokens @ np.arange(len(tokens)))]
    return {"tokens": len(tokens), "sums": sums, "sha256": digest.hexdigest()}


def write_update(path: Path, logprobs: dict[str, NDArray[np.float32]], **tables: Mapping[str, Any]) -> None:
    replace_file(path, safetensors.numpy.save(logprobs, {name: json.dumps(table) for name, table in tables.items()}))


class StoredUpdate:
    """Only the file's header is read until logprobs are asked for."""

    def __init__(self, path: Path) -> None:
        file: Any = safetensors.safe_open(path, "numpy")
        self._file = file
        self.scored: frozenset[str] = frozenset(file.keys())
        """The rollouts that the learner made a pass over."""

    def table(self, name: str) -> dict[str, Any]:
        """`advantages` has every rollout of the step that had a reward, `rows` their fingerprints, `turns` RLEF's."""
        table: dict[str, Any] = json.loads(self._file.metadata().get(name, "{}"))
        return table

    def logprobs(self, rollout_id: str) -> NDArray[np.float32] | None:
        """Of the sampled tokens in the order of the traces, under weights that had not yet trained on them."""
        return self._file.get_tensor(rollout_id) if rollout_id in self.scored else None
