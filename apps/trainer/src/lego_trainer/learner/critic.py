"""RLEF's value model: a network of its own, which goes through the same passes, sharding and checkpoints."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lego_gspo import Activations, PackedTree
from lego_proxy import Trace
from lego_rlef import value_loss

from ..config import ModelConfig, RunConfig
from ..errors import SetupError
from ..policy import Policy
from . import checkpoints
from .memory import MemoryEstimate
from .passes import Loss, Passes
from .samples import Floats, minibatches
from .weights import Weights
from .world import World

_HEAD_GAIN = 10.0
"""The head starts from nothing, and the rest is pretrained. Under Adam, a gain is a learning rate as much higher."""
_MOMENTUM = 0.5
"""The targets rise as the policy learns. With AdamW's usual 0.9, the values overshoot and then trail by many steps."""


class ValueModel(Policy):
    """The language model with a scalar head, which starts at 0."""

    def __init__(self, model: Any, config: ModelConfig, seed: int = 0) -> None:
        super().__init__(model, config, seed)
        if self.head.weight is not model.get_input_embeddings().weight:
            self.head.requires_grad_(False)
        model.value_head = nn.Linear(self.head.in_features, 1, bias=False)
        nn.init.zeros_(model.value_head.weight)

    def forward(
        self, tree: PackedTree, temperature: float = 1.0, activations: Activations = "keep"
    ) -> tuple[Tensor, Tensor]:
        """In the place of each masked token's logprob, the value at the token before it."""
        hidden = self.tree_hidden(tree, activations)
        weight = self.model.value_head.weight[0].float()
        values = hidden.index_select(0, tree.sources.to(hidden.device)).float() @ weight * _HEAD_GAIN
        return values, torch.zeros_like(values)


class Critic:
    def __init__(self, config: RunConfig, world: World, memory: MemoryEstimate) -> None:
        self._config, self._world, settings = config, world, config.rlef
        self.model = ValueModel.read(config.model, config.seed)
        own = {"lr": settings.value_lr or config.learner.lr, "max_grad_norm": settings.value_max_grad_norm}
        self._weights = Weights(self.model, config.learner.model_copy(update=own), world, _MOMENTUM)
        self._passes = Passes(self.model, config, world, memory, replay=False)

    def update(self, rows: Sequence[Trace], returns: Sequence[Floats]) -> tuple[list[Floats], dict[str, float]]:
        """Train on rows whose masks mark each reply's first token. Gives their values from before, and the figures."""
        first, *later = minibatches(len(rows), self._config.learner.minibatches)
        old = self._run(rows, [row for share in later for row in share])
        figures = [self._step(rows, share, returns, old) for share in (first, *later) if share]
        loss, norm = np.mean(figures, axis=0).tolist() if figures else (math.nan, math.nan)
        return [old[row] for row in range(len(rows))], {"value_loss": loss, "value_grad_norm": norm}

    def save(self, folder: Path) -> None:
        checkpoints.save(self._weights, self._world, folder / "value")

    def restore(self, folder: Path) -> None:
        if not (folder / "value").is_dir():
            raise SetupError(f"{folder} has no value model, as it was not trained by RLEF; pass another --out")
        checkpoints.restore(self._weights, folder / "value")

    def _step(
        self, rows: Sequence[Trace], share: range, returns: Sequence[Floats], old: dict[int, Floats]
    ) -> tuple[float, float]:
        """The first step's old values are its own, which need no pass; it adds them to `old`."""
        turns = sum(len(returns[row]) for row in share)

        def loss(places: Iterable[int], values: Sequence[Tensor]) -> Tensor:
            chosen, now = [share[place] for place in places], torch.cat(list(values))
            before = _joined(old[row] for row in chosen) if chosen[0] in old else now
            return value_loss(now, before, _joined(returns[row] for row in chosen), self._config.rlef.value_clip, turns)

        try:
            values = self._run(rows, share, loss)
            if math.isfinite(norm := self._weights.gradient_norm()):
                self._weights.step(norm)
        finally:
            self._weights.zero_grad()
        total = float(loss(range(len(share)), [torch.as_tensor(values[row]) for row in share]))
        old |= values | old
        return total, norm

    def _run(self, rows: Sequence[Trace], chosen: Sequence[int], loss: Loss | None = None) -> dict[int, Floats]:
        traces = [rows[row] for row in chosen]
        passes = self._passes.run(traces, self._passes.plan(traces), loss)
        return {chosen[place]: values for done in passes for place, values in done.logprobs.items()}


def _joined(arrays: Iterable[Floats]) -> Tensor:
    return torch.from_numpy(np.concatenate(list(arrays)))
