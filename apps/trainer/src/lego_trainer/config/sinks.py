"""Where metrics go besides `metrics.jsonl`."""

from .section import Section


class SinksConfig(Section):
    tensorboard: bool = False
    """Write event files into `tensorboard/` in the run folder. It needs the `tensorboard` extra."""
    wandb: str | None = None
    """A Weights & Biases project, as PROJECT or ENTITY/PROJECT. It needs the `wandb` extra."""
