"""Replay. Only the choice of experts is replaced: the router's own code computes their weights, with gradients."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .routers import RoutingError, chosen_experts, require_routers


@contextmanager
def replay(model: nn.Module, routes: Tensor) -> Iterator[None]:
    """Send every token through its recorded experts. `routes` is [batch, tokens, MoE layers, k].

    With gradient checkpointing, call `backward` inside the block too.
    """
    routers = require_routers(model)
    if routes.dim() != 4 or routes.shape[2] != len(routers):
        raise RoutingError(f"routes must be [batch, tokens, {len(routers)} MoE layers, k], not {list(routes.shape)}")
    routes = routes.long()
    with ExitStack() as restore:
        for router, ids_BTK in zip(routers, routes.unbind(2), strict=True):
            module = router.module
            restore.enter_context(router.block.register_forward_pre_hook(partial(_check_batch, routes.shape[:2])))
            if "forward" in vars(module):  # Device-placement hooks and an outer replay live there.
                restore.callback(setattr, module, "forward", module.forward)
            else:
                restore.callback(delattr, module, "forward")
            module.forward = partial(_forced_forward, module, module.forward, ids_BTK.flatten(0, 1))
        yield


def _check_batch(shape: torch.Size, _: nn.Module, args: tuple[Any, ...]) -> None:
    """Routers see tokens flattened, where a transposed batch would pass unnoticed."""
    if args and args[0].dim() == 3 and args[0].shape[:2] != shape:
        raise RoutingError(f"the input has [batch, tokens] = {list(args[0].shape[:2])}, the routes {list(shape)}")


def _forced_forward(router: nn.Module, forward: Callable[..., Any], ids_NK: Tensor, *args: Any, **kwargs: Any) -> Any:
    with _ForcedTopK(ids_NK, getattr(router, "num_experts", None)):
        output = forward(*args, **kwargs)
    chosen = chosen_experts(router, output)
    if chosen.shape != ids_NK.shape:
        raise RoutingError(f"the model routes [tokens, k] = {list(chosen.shape)}, the routes {list(ids_NK.shape)}")
    if not torch.equal(chosen.long(), ids_NK.to(chosen.device)):
        raise RoutingError(
            f"{type(router).__name__} does not choose its experts with one topk, so replay cannot steer it"
        )
    return output


class _ForcedTopK(TorchFunctionMode):
    """Answers the topk over experts with the recorded ids. A topk over groups of experts has another shape."""

    def __init__(self, ids_NK: Tensor, experts: int | None) -> None:
        super().__init__()
        self._ids, self._experts = ids_NK, experts

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or result.indices.shape != self._ids.shape:
            return result
        scores_NE = args[0]
        if self._experts not in (None, scores_NE.shape[-1]):
            return result
        ids = self._ids.to(scores_NE.device)
        if ids.min() < 0 or ids.max() >= scores_NE.shape[-1]:
            raise RoutingError(f"routes hold an id outside the model's {scores_NE.shape[-1]} experts")
        return torch.return_types.topk((scores_NE.gather(-1, ids), ids))
