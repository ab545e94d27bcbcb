"""One GSPO update per step: the mean over all the step's scored rollouts, however they are split into passes."""

import random
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import lego_r3
from lego_gspo import (
    PackedTree,
    TreeAttention,
    agreement,
    correction_weights,
    group_advantages,
    gspo_loss,
    pack_tree,
    token_logprobs,
)
from lego_proxy import Trace

from .config import RunConfig
from .policy import Policy, compute_dtype
from .rollout import Rollout


@dataclass(frozen=True)
class _Sample:
    traces: Sequence[Trace]
    advantage: float


class Learner:
    """Computes on `policy`; the optimizer works on float32 master weights, where small steps are not rounded away."""

    def __init__(self, master: Policy, config: RunConfig) -> None:
        self._master, self._config = master, config
        dtype = compute_dtype(config.model)
        self.policy = master if dtype == torch.float32 else master.copy(dtype)
        if self.policy is not master:
            for working, kept in zip(self.policy.parameters(), master.parameters(), strict=True):
                working.register_post_accumulate_grad_hook(partial(_move_gradient, kept))
        self._optimizer = torch.optim.AdamW(
            master.parameters(), lr=config.learner.lr, weight_decay=config.learner.weight_decay, fused=True
        )

    def update(self, groups: Sequence[Sequence[Rollout]], version: int) -> dict[str, float | None]:
        samples = self._samples(groups, version)
        # Rollouts with no advantage count in the mean but add no gradient, so they need no pass.
        moving = [sample for sample in samples if sample.advantage]
        passes = []
        with torch.set_grad_enabled(bool(moving)):
            # With nothing to learn from, one group is still scored: agreement is the run's health check.
            for batch, tree in self._micro_batches(moving or samples[: self._config.loop.group_size]):
                passes.append((len(tree.tokens), *self._pass(batch, tree, len(samples))))
        sizes, logprobs, sampled, entropy = zip(*passes, strict=True)
        return {
            **agreement(torch.cat(logprobs), torch.cat(sampled)),
            "entropy": float(torch.cat(entropy).mean()),
            "trained_rollouts": len(moving),
            "packed_tokens": sum(sizes),
            "grad_norm": self._step() if moving else 0.0,
        }

    def save(self, path: Path) -> None:
        torch.save({"model": self._master.model.state_dict(), "optimizer": self._optimizer.state_dict()["state"]}, path)

    def restore(self, path: Path) -> None:
        """The config's learning rate wins over the one in force when the checkpoint was saved."""
        saved = torch.load(path, map_location="cpu", weights_only=True)
        self._master.model.load_state_dict(saved["model"])
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": saved["optimizer"]})
        self._refresh()

    def export(self, folder: Path) -> None:
        self._master.model.save_pretrained(folder)

    def _samples(self, groups: Sequence[Sequence[Rollout]], version: int) -> list[_Sample]:
        samples: list[_Sample] = []
        shuffler = random.Random(f"{self._config.seed}/{version}")
        for group in groups:
            traces = [rollout.traces for rollout in group if rollout.reward is not None]
            rewards = [rollout.reward for rollout in group if rollout.reward is not None]
            if self._config.loss.shuffle_rewards:
                shuffler.shuffle(rewards)
            samples += map(_Sample, traces, group_advantages(rewards, [0] * len(rewards)).tolist())
        return samples

    def _micro_batches(self, samples: list[_Sample]) -> Iterator[tuple[list[_Sample], PackedTree]]:
        """Halve until the tree fits. A group's rollouts are neighbours, so most of their sharing survives."""
        traces = [trace for sample in samples for trace in sample.traces]
        routes = [trace.routes for trace in traces if trace.routes is not None] or None
        tree = pack_tree([trace.token_ids for trace in traces], [trace.mask for trace in traces], routes)
        if len(tree.tokens) <= self._config.learner.micro_batch_tokens or len(samples) == 1:
            yield samples, tree
        else:
            del tree
            yield from self._micro_batches(samples[: len(samples) // 2])
            yield from self._micro_batches(samples[len(samples) // 2 :])

    def _pass(self, samples: list[_Sample], tree: PackedTree, denominator: int) -> tuple[Tensor, Tensor, Tensor]:
        """Add these rollouts' gradient. Returns our logprobs, the sampler's, and the entropy, per sampled token."""
        policy, device = self.policy, self.policy.head.device
        per_rollout = [np.concatenate([trace.logprobs[trace.mask] for trace in sample.traces]) for sample in samples]
        sampled = torch.from_numpy(np.concatenate(per_rollout)).to(device)
        with nullcontext() if tree.routes is None else lego_r3.replay(policy.model, tree.routes[None].to(device)):
            hidden = policy.hidden(tree.tokens, tree.positions, TreeAttention(tree, device))
        temperature = self._config.rollout.temperature * policy.logit_divisor
        # Rollouts that sampled the same token under the same context share its logprob.
        vocabulary = len(policy.head)
        pairs, pair = (tree.sources * vocabulary + tree.targets).to(device).unique(return_inverse=True)
        logprobs, entropy = token_logprobs(hidden[pairs // vocabulary], policy.head, pairs % vocabulary, temperature)
        logprobs, entropy = logprobs[pair], entropy[pair]
        if logprobs.requires_grad:
            lengths = [len(tokens) for tokens in per_rollout]
            weights = correction_weights(logprobs, sampled, self._config.loss.correction_cap)
            logprobs_RT, mask_RT, weights_RT = (
                pad_sequence(list(values.split(lengths)), batch_first=True)
                for values in (logprobs, torch.ones_like(sampled, dtype=torch.bool), weights)
            )
            advantages = torch.tensor([sample.advantage for sample in samples], device=device)
            # With one update per batch the recomputed policy is the current one, so it needs no pass of its own.
            result = gspo_loss(
                logprobs_RT, logprobs_RT, mask_RT, advantages, denominator=denominator, weights=weights_RT
            )
            torch.autograd.backward(result.loss)
        return logprobs.detach(), sampled, entropy

    def _step(self) -> float | None:
        """The gradient's norm, or None if it was not finite and the update was skipped."""
        parameters, largest = self._master.parameters(), self._config.learner.max_grad_norm
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        if norm.isfinite():
            if norm > largest:
                nn.utils.clip_grads_with_norm_(parameters, largest, norm)
            self._optimizer.step()
            self._refresh()
        self._optimizer.zero_grad()
        return float(norm) if norm.isfinite() else None

    @torch.no_grad()
    def _refresh(self) -> None:
        for working, kept in zip(self.policy.parameters(), self._master.parameters(), strict=True):
            working.copy_(kept)


def _move_gradient(kept: Tensor, working: Tensor) -> None:
    """Gradients of several passes add up in float32."""
    assert working.grad is not None
    kept.grad = working.grad.float() if kept.grad is None else kept.grad.add_(working.grad)
    working.grad = None
