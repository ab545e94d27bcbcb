"""RLEF's two additions to PPO. They use only the tensors' own methods, so importing them does not load torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def value_loss(
    values: "Tensor", old_values: "Tensor", returns: "Tensor", clip: float = 0.2, denominator: float | None = None
) -> "Tensor":
    """Half the larger of two squared errors: of each turn's value, and of that value kept within `clip` of the old.

    The sum is divided by `denominator`, by default the number of turns. With the whole step's number, the gradients of
    any split add up to the same one.
    """
    _require_one_shape(values=values, old_values=old_values, returns=returns)
    if not clip >= 0 or not (denominator is None or denominator > 0):
        raise ValueError(f"clip must be 0 or more and the denominator positive, not {clip} and {denominator}")
    values = _precise(values)
    old, returns = old_values.detach().to(values), returns.detach().to(values)
    plain, bounded = (values - returns).square(), (values.clamp(old - clip, old + clip) - returns).square()
    return plain.where(plain >= bounded, bounded).sum() / (2 * (denominator or max(values.numel(), 1)))


def cap_behaviour(logprobs: "Tensor", old_logprobs: "Tensor", behaviour_logprobs: "Tensor") -> "Tensor":
    """The old logprobs to give to any token-level PPO loss, so that it clips RLEF's product.

    The loss's ratio becomes (policy / old) x min(policy / behaviour, 1), with no gradient through the second factor.
    `behaviour_logprobs` are those that the tokens were sampled with.
    """
    _require_one_shape(logprobs=logprobs, old_logprobs=old_logprobs, behaviour_logprobs=behaviour_logprobs)
    log_weight = (_precise(logprobs) - behaviour_logprobs).clamp(max=0)
    return (old_logprobs - log_weight).detach()


def _precise(tensor: "Tensor") -> "Tensor":
    return tensor.float() if tensor.element_size() < 4 else tensor


def _require_one_shape(**tensors: "Tensor") -> None:
    """Broadcasting [N] against [N, 1] would give a wrong loss without a word."""
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"these must have one shape: {shapes}")
