"""The policy computes in its own type. The optimizer works on float32 masters, where small steps are not rounded away.

On several ranks FSDP2 shards every parameter along its first dimension, and a master is this rank's rows of one.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..config.model import LearnerConfig
from ..policy import Policy
from .world import World


class Weights:
    """Takes a policy as it was read, then places and checks it."""

    def __init__(self, policy: Policy, config: LearnerConfig, world: World, momentum: float = 0.9) -> None:
        self._policy, self._config, self._world = policy, config, world
        if world.distributed:
            _shard(policy, world, config.offload_optimizer)
            policy.as_forward(policy.check)  # FSDP2 settles its storage in the first forward pass.
            self.masters = {name: _local(shard) for name, shard in policy.trained_parameters().items()}
        else:
            self.masters = _mirror(policy, torch.device("cpu") if config.offload_optimizer else policy.device)
            policy.check()
        self.parameters: dict[str, Tensor] = dict(policy.model.named_parameters())
        if self.masters:
            self.optimizer = torch.optim.AdamW(
                self.masters.values(),
                lr=config.lr,
                betas=(momentum, 0.999),
                weight_decay=config.weight_decay,
                fused=True,
            )

    def gradient_norm(self) -> float:
        """Over all ranks, once the step's passes have run."""
        if self._world.distributed:
            for name, master in self.masters.items():
                shard = self.parameters[name]
                master.grad, shard.grad = None if shard.grad is None else _local(shard.grad), None
        norm = nn.utils.get_total_norm([master.grad for master in self.masters.values() if master.grad is not None])
        return math.hypot(*self._world.gather(float(norm)))

    def step(self, norm: float) -> None:
        if norm > self._config.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self.masters.values(), self._config.max_grad_norm, torch.tensor(norm))
        # AdamW's own count of steps is in the checkpoint, so the warm-up goes on after a resume.
        done = next((int(state["step"]) for state in self.optimizer.state.values()), 0)
        self.optimizer.param_groups[0]["lr"] = self._config.lr * min((done + 1) / max(self._config.warmup, 1), 1)
        self.optimizer.step()
        self.refresh()

    def zero_grad(self) -> None:
        for tensor in (*self.masters.values(), *self.parameters.values()):
            tensor.grad = None

    @torch.no_grad()
    def refresh(self) -> None:
        """After the masters have changed."""
        for name, master in () if self._world.distributed else self.masters.items():
            if master.data_ptr() != self.parameters[name].data_ptr():
                self.parameters[name].copy_(master)

    def rows(self, name: str) -> slice:
        """The part of a parameter that this rank holds."""
        share = -(-len(self.parameters[name]) // self._world.size)
        return slice(self._world.rank * share, (self._world.rank + 1) * share)

    def full(self, name: str, dtype: torch.dtype) -> Tensor:
        """A whole parameter. Every rank must ask for it; the result may share memory with the learner."""
        parameter: Any = self.parameters[name].detach()
        if self._world.distributed:
            whole: Tensor = parameter.to(self._policy.device, dtype).full_tensor()
            return whole
        source: Tensor = parameter if parameter.dtype == dtype else self.masters.get(name, parameter)
        return source.to(self._policy.device, dtype)


def _mirror(policy: Policy, home: torch.device) -> dict[str, Tensor]:
    masters = {}
    for name, parameter in policy.trained_parameters().items():
        master = masters[name] = parameter.detach().to(home, torch.float32)
        parameter.data = master.to(policy.device, policy.dtype)
        parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
    policy.place()
    return masters


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Gradients of several passes add up in float32."""
    assert parameter.grad is not None
    gradient, parameter.grad = parameter.grad.to(master.device), None
    master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)


def _shard(policy: Policy, world: World, offload: bool) -> None:
    """A layer at a time, so that no device ever holds the whole model."""
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    shard = partial(
        fsdp.fully_shard,
        mesh=init_device_mesh(policy.device.type, (world.size,)),
        reshard_after_forward=True,
        # Casting a layer's inputs would round the residual stream.
        mp_policy=fsdp.MixedPrecisionPolicy(policy.dtype, torch.float32, cast_forward_inputs=False),
        offload_policy=fsdp.CPUOffloadPolicy() if offload and policy.device.type == "cuda" else fsdp.OffloadPolicy(),
    )
    for module in (*policy.layers, policy):
        for parameter in module.parameters():
            if not hasattr(parameter, "to_local"):
                parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else policy.dtype)
        shard(module)
    fsdp.register_fsdp_forward_method(policy, "as_forward")


def _local(shard: Any) -> Tensor:
    local: Tensor = shard.detach().to_local().detach()
    return local
