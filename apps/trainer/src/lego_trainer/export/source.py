"""Which of a run's saved weights are exported. It needs no torch, so a mistake comes back at once."""

from pathlib import Path

from ..errors import SetupError
from ..review.run import StoredRun


def find_weights(run: StoredRun, step: int | None) -> Path:
    """The latest checkpoint is never older than `model/`, which serves when the checkpoints were not kept."""
    found = {int(path.name[5:]): path for path in run.path.glob("checkpoints/step-*") if path.name[5:].isdecimal()}
    if step is not None and step not in found:
        kept = ", ".join(map(str, sorted(found))) or "none"
        raise SetupError(f"{run.path} has no checkpoint of step {step}; it has {kept}, and see loop.keep_checkpoints")
    if found:
        return found[max(found) if step is None else step]
    if not any(run.path.glob("model/*.safetensors")):
        raise SetupError(f"{run.path} has no checkpoint yet; one is saved every loop.checkpoint_every steps")
    return run.path / "model"
