"""Logprobs from hidden states, a chunk of tokens at a time. No tokens x vocabulary tensor outlives its chunk."""

from typing import Any

import torch
from torch import Tensor


def token_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float = 1.0, chunk: int = 256
) -> tuple[Tensor, Tensor]:
    """Each target's logprob under softmax(hidden @ weight.T / temperature), and that distribution's entropy.

    `hidden` is [N, D], `weight` [V, D], the rest [N]. The entropy carries no gradient.
    """
    result: tuple[Tensor, Tensor] = _Logprobs.apply(hidden, weight, targets, temperature, chunk)
    return result


def _scaled_logits(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Measured from the target's own logit, which changes no probability.

    bfloat16 rounds a logit near 32 to a quarter. The shift comes before that rounding, so those that matter stay exact.
    """
    shift = (hidden * weight[targets]).sum(-1, keepdim=True)
    logits = torch.addmm(-shift, hidden, weight.T).to(torch.promote_types(hidden.dtype, torch.float32))
    return logits if temperature == 1 else logits.div_(temperature)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, chunk: int
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropies = [], []
        for hidden_CD, targets_C in zip(hidden.split(chunk), targets.split(chunk), strict=True):
            all_CV = _scaled_logits(hidden_CD, weight, targets_C, temperature).log_softmax(-1)
            logprobs.append(all_CV.gather(-1, targets_C[:, None])[:, 0])
            entropies.append(-all_CV.exp().mul_(all_CV).sum(-1))
        entropy = torch.cat(entropies)
        ctx.save_for_backward(hidden, weight, targets)
        ctx.temperature, ctx.chunk = temperature, chunk
        ctx.mark_non_differentiable(entropy)
        return torch.cat(logprobs), entropy

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        hidden, weight, targets = ctx.saved_tensors
        grad_hidden = []
        grad_weight = torch.zeros_like(weight, dtype=upstream.dtype) if ctx.needs_input_grad[1] else None
        chunks = (tensor.split(ctx.chunk) for tensor in (hidden, targets, upstream / ctx.temperature))
        for hidden_CD, targets_C, upstream_C in zip(*chunks, strict=True):
            grad_CV = _scaled_logits(hidden_CD, weight, targets_C, ctx.temperature).softmax(-1)
            grad_CV[torch.arange(len(targets_C), device=targets.device), targets_C] -= 1
            grad_CV = grad_CV.mul_(-upstream_C[:, None]).to(hidden.dtype)
            grad_hidden.append(grad_CV @ weight)
            if grad_weight is not None:
                grad_weight += grad_CV.T @ hidden_CD
        return torch.cat(grad_hidden), None if grad_weight is None else grad_weight.to(weight.dtype), None, None, None
