"""Settings that count only with `algorithm = "rlef"`."""

from typing import Annotated

from pydantic import Field

from .section import NonNegative, Positive, Section


class RlefConfig(Section):
    beta: NonNegative = 0.05
    """Each reply's reward loses this times its mean log-ratio to the initial model."""
    value_lr: Positive | None = None
    """The value model's learning rate; by default `learner.lr`."""
    value_clip: NonNegative = 0.2
    """A value gains nothing by moving further than this within one batch."""
    value_max_grad_norm: Positive = 10.0
    """The value model's gradient is scaled down to this norm."""
    value_warmup: Annotated[int, Field(ge=0)] = 5
    """Steps at the start of a run in which only the value model learns."""
