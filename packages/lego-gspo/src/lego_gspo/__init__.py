"""GSPO on prefix trees. Tensors in, tensors out."""

from .advantages import group_advantages
from .attention import TreeAttention, masked_attention
from .diagnostics import agreement
from .logprobs import token_logprobs
from .loss import LossResult, correction_weights, gspo_loss
from .tree import PackedTree, pack_tree

__all__ = [
    "LossResult",
    "PackedTree",
    "TreeAttention",
    "agreement",
    "correction_weights",
    "group_advantages",
    "gspo_loss",
    "masked_attention",
    "pack_tree",
    "token_logprobs",
]
