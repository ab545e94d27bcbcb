"""Finds a model's routers. A model with experts whose router is not understood is an error, never a dense model."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


class RoutingError(ValueError):
    """Routes cannot be recorded from, or replayed on, this model."""


@dataclass(frozen=True)
class Router:
    module: nn.Module
    block: nn.Module
    """Its parent, whose input is [batch, tokens, hidden]."""


def find_routers(model: nn.Module) -> list[Router]:
    """One per MoE layer, in order. Empty for a dense model."""
    routers = [
        Router(child, block)
        for block in model.modules()
        for child in block.children()
        if type(child).__name__.endswith("Router")
    ]
    if not routers and any("experts" in name for name, _ in model.named_parameters()):
        raise RoutingError(f"{type(model).__name__} has experts but no router module, so its routes are out of reach")
    return routers


def require_routers(model: nn.Module) -> list[Router]:
    if routers := find_routers(model):
        return routers
    raise RoutingError(f"{type(model).__name__} is dense and has no routes; test for that with find_routers(model)")


def chosen_experts(router: nn.Module, output: object) -> Tensor:
    """The [tokens, k] expert ids among a router's outputs."""
    parts = output if isinstance(output, tuple) else ()
    ids = [part for part in parts if isinstance(part, Tensor) and part.dtype in (torch.int64, torch.int32)]
    if len(ids) != 1:
        raise RoutingError(f"{type(router).__name__} does not return the ids of its chosen experts")
    return ids[0].reshape(-1, ids[0].shape[-1])
