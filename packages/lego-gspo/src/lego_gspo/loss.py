"""The GSPO loss. With the step's denominator, the gradients of any split into whole rollouts add up to the same one."""

from dataclasses import dataclass

import torch
from torch import Tensor

_MAX_LOG_RATIO = 10.0


@dataclass(frozen=True)
class LossResult:
    loss: Tensor
    metrics: dict[str, float]


def gspo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    mask: Tensor,
    advantages: Tensor,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
    rollout_ids: Tensor | None = None,
    denominator: float | None = None,
    weights: Tensor | None = None,
) -> LossResult:
    """The clipped sequence-level objective, negated. Inputs are [B, T]; `advantages` and `rollout_ids` are [B].

    A rollout's ratio is exp of its mean log-ratio over the masked tokens of all its rows. The sum over rollouts is
    divided by `denominator`, by default their number. `weights` scale each token's share, outside the clip.
    """
    if not logprobs.shape == old_logprobs.shape == mask.shape or advantages.shape != logprobs.shape[:1]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (logprobs, old_logprobs, mask, advantages))
        raise ValueError(f"expected logprobs, old_logprobs and mask as [B, T] and advantages as [B], not {shapes}")
    mask = mask.bool()
    dtype = torch.promote_types(logprobs.dtype, torch.float32)  # bfloat16 cannot tell 1 from 1 + clip.
    ids = torch.arange(len(mask)) if rollout_ids is None else torch.as_tensor(rollout_ids)
    distinct, rollout = ids.to(mask.device).unique(return_inverse=True)

    def per_rollout(values_B: Tensor) -> Tensor:
        return values_B.new_zeros(len(distinct)).index_add(0, rollout, values_B)

    # `where` and not a product: padding may hold anything, NaN included.
    log_ratio_BT = torch.where(mask, logprobs.to(dtype) - old_logprobs.detach().to(dtype), 0)
    tokens_R = per_rollout(mask.sum(-1))
    log_ratio_R = per_rollout(log_ratio_BT.detach().sum(-1)) / tokens_R.clamp(min=1)
    # Every token takes its rollout's ratio as its value and keeps its own gradient, so that tokens can be weighted.
    ratio_BT = (log_ratio_R[rollout, None] + (log_ratio_BT - log_ratio_BT.detach())).clamp(max=_MAX_LOG_RATIO).exp()
    advantage_B1 = advantages.to(dtype)[:, None]
    plain, bounded = ratio_BT * advantage_B1, ratio_BT.clamp(1 - clip_low, 1 + clip_high) * advantage_B1
    clipped_BT = bounded < plain
    objective_BT = torch.where(clipped_BT, bounded, plain)
    if weights is not None:
        objective_BT = objective_BT * torch.where(mask, weights.detach(), 0)
    total = (torch.where(mask, objective_BT, 0).sum(-1) / tokens_R.clamp(min=1)[rollout]).sum()
    rollouts = max(int((tokens_R > 0).sum()), 1)
    metrics = {
        "clip_fraction": int((per_rollout((clipped_BT & mask).sum(-1)) > 0).sum()) / rollouts,
        "mean_log_ratio": float(log_ratio_R.sum()) / rollouts,
    }
    return LossResult(-total / (rollouts if denominator is None else denominator), metrics)


def correction_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float = 2.0) -> Tensor:
    """Per-token importance weights from the policy that sampled to the one that the clip is measured against."""
    return (old_logprobs.detach() - sampler_logprobs).exp().clamp(max=cap)
