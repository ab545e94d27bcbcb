"""A transformers model run on a flat list of tokens, with attention supplied by the caller.

The engine supplies attention over its cache and the learner over a prefix tree; all else is the model's own code.
`Policy.load` proves that this gives the model's own probabilities, and refuses a model for which it does not.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

import lego_r3
from lego_gspo import TreeAttention, pack_tree

from .config import ModelConfig
from .errors import SetupError

Attend = Callable[[Tensor, Tensor, Tensor, float | None, int | None], Tensor]
"""Query, key and value as [1, heads, tokens, head size], the scale and the sliding window; called once per layer."""

_ATTENTION = "lego_rl"


class Policy:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.config = model.config.get_text_config()
        self.head: Tensor = model.get_output_embeddings().weight
        # Granite divides its logits, and Cohere multiplies them.
        self.logit_divisor: float = getattr(self.config, "logits_scaling", 1) / getattr(self.config, "logit_scale", 1)
        self.is_moe = bool(lego_r3.find_routers(model))

    @classmethod
    def load(cls, config: ModelConfig) -> Self:
        """The model in float32, with dropout off."""
        device = _device(config)
        if not sys.stderr.isatty():
            logging.disable_progress_bar()
        AttentionInterface.register(_ATTENTION, _attention)
        try:
            model: Any = AutoModelForCausalLM.from_pretrained(config.name, dtype=torch.float32)
            policy = cls(model.to(device).eval())
        except (OSError, ValueError) as error:
            raise SetupError(f"model {config.name!r} does not load: {str(error).splitlines()[0]}") from error
        if not policy._adopt_attention():
            raise SetupError(
                f"model {config.name!r} ({policy.config.model_type}) cannot be trained exactly: it has something "
                "beyond plain or sliding-window attention, such as recurrent layers; use Llama, Qwen3 or Granite"
            )
        return policy

    def copy(self, dtype: torch.dtype) -> "Policy":
        """Only parameters change type: rotary frequencies and other buffers need their precision."""
        converted = {id(p): nn.Parameter(p.detach().to(dtype, copy=True), p.requires_grad) for p in self.parameters()}
        model = copy.deepcopy(self.model, converted)
        if self.head.dtype == torch.float32 and dtype != torch.float32:  # A later copy inherits the hooks.
            _keep_residual_in_float32(model, dtype)
        return Policy(model)

    def parameters(self) -> list[nn.Parameter]:
        return list(self.model.parameters())

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[tokens, hidden size], ready for `head`."""
        ids, position_ids = (tensor[None].to(self.head.device) for tensor in (tokens, positions))
        output = self.model.base_model(input_ids=ids, position_ids=position_ids, use_cache=False, attend=attend)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    @torch.no_grad()
    def _adopt_attention(self) -> bool:
        """Switch to the caller's attention, and say whether a small tree still gets the model's own probabilities."""
        rows = torch.tensor([[5, 6, 7, 8, 9, 10], [5, 6, 11, 12, 13, 14]])
        expected = self.model(input_ids=rows[:, :-1].to(self.head.device)).logits.flatten(0, 1).log_softmax(-1)
        tree, windows = pack_tree(list(rows), [torch.arange(6) > 0] * 2), []
        over_tree = TreeAttention(tree, self.head.device)

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
            windows.append(window)
            return over_tree(query, key, value, scale, window)

        self.model.set_attn_implementation(_ATTENTION)
        try:
            hidden = self.hidden(tree.tokens, tree.positions, attend)
        except (NotImplementedError, TypeError):
            return False
        ours = (hidden[tree.sources] @ self.head.T / self.logit_divisor).log_softmax(-1)
        return torch.allclose(ours, expected, atol=2e-3, rtol=0) and self._holds_when_long(windows)

    def _holds_when_long(self, windows: list[int | None]) -> bool:
        """What a few tokens cannot show: a window known only to the model's mask, or positions scaled by length."""
        default = "sliding_attention" if getattr(self.config, "sliding_window", None) else "full_attention"
        declared = set(getattr(self.config, "layer_types", None) or [default])
        seen = {"sliding_attention" if window else "full_attention" for window in windows}
        rope = getattr(self.config, "rope_parameters", None) or {}
        return declared == seen and rope.get("rope_type") not in ("dynamic", "longrope")


def context_limit(name: str) -> int | None:
    """The model's longest sequence. This is also the quick check that the model exists."""
    try:
        config = AutoConfig.from_pretrained(name).get_text_config()
    except (OSError, ValueError) as error:
        raise SetupError(
            f"model {name!r} was not found or cannot be read ({str(error).splitlines()[0][:160]}); "
            "set model.name to a Hugging Face model that you can download, or to a folder with config.json"
        ) from error
    return getattr(config, "max_position_embeddings", None)


def compute_dtype(config: ModelConfig) -> torch.dtype:
    if config.dtype != "auto":
        return torch.bfloat16 if config.dtype == "bfloat16" else torch.float32
    # Emulated bfloat16 is several times slower than float32.
    on_cuda = _device(config) == "cuda"
    native = torch.cuda.is_bf16_supported(False) if on_cuda else torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def _keep_residual_in_float32(model: nn.Module, dtype: torch.dtype) -> None:
    """Rounding the residual stream at every layer is over half of the noise between the engine and the learner.

    In a pre-norm model only the norms read that stream, so they alone need to convert back.
    """
    layers = [module for module in model.modules() if hasattr(module, "input_layernorm")]
    norms = [module for module in model.modules() if type(module).__name__.endswith("Norm")]
    if layers and all(type(norm).__name__.endswith("RMSNorm") for norm in norms):
        layers[0].register_forward_pre_hook(lambda _, args: (args[0].float(), *args[1:]))
        for norm in norms:
            norm.register_forward_hook(lambda _, args, output: output.to(dtype))


def _device(config: ModelConfig) -> str:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise SetupError("model.device is 'cuda', but torch sees no GPU; set it to 'auto' or 'cpu'")
    return "cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu"


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise NotImplementedError("capped attention scores and attention sinks")
    return attend(query, key, value, options.get("scaling"), options.get("sliding_window")).transpose(1, 2), None
