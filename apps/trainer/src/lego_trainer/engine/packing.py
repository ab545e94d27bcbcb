"""On a CPU, a linear layer rearranges its weight on every call. Doing that once per version halves a decode pass."""

from functools import partial

import torch
from torch import Tensor, nn


def pack_linear_layers(model: nn.Module) -> None:
    """Call it again whenever the weights have changed. These are the operators that `torch.compile` emits."""
    for layer in model.modules():
        if type(layer) is nn.Linear and _supported(layer.weight):
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.data, 32)
            layer.forward = partial(_linear, packed, layer.bias)  # type: ignore[method-assign]


def _supported(weight: Tensor) -> bool:
    if not weight.is_cpu or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return weight.dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return outputs
