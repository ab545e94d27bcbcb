"""Record and replay on whole transformers models, tiny and with random weights."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import lego_r3
from lego_r3 import RoutingError, find_routers, record, replay

FAMILIES = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    "mixtral": {"num_local_experts": 6},
    "granitemoe": {"num_local_experts": 6},
    "olmoe": {"num_experts": 6},
    "glm4_moe": {"n_routed_experts": 6, "moe_intermediate_size": 16, "n_group": 3, "topk_group": 2},
}
IDS = torch.arange(2, 16).view(2, 7)


def tiny(family):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 3, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.3}
    config = AutoConfig.for_model(family, **sizes, **FAMILIES.get(family, {}), pad_token_id=0, eos_token_id=1)
    return AutoModelForCausalLM.from_config(config).eval()


def logits_and_gradients(model):
    model.zero_grad()
    logits = model(IDS, use_cache=False).logits
    logits.square().mean().backward()
    return logits, {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def test_public_names():
    assert sorted(lego_r3.__all__) == ["Recording", "RoutingError", "find_routers", "record", "replay"]


@pytest.mark.parametrize("family", FAMILIES)
def test_replaying_a_models_own_routes_changes_nothing(family):
    model = tiny(family)
    with record(model) as recording:
        native = logits_and_gradients(model)
    assert recording.routes.shape == (2, 7, 2 if family in ("qwen3_moe", "glm4_moe") else 3, 2)
    model.train().gradient_checkpointing_enable()
    with replay(model, recording.routes.to(torch.uint8)):
        torch.testing.assert_close(logits_and_gradients(model), native)


@pytest.mark.parametrize("family", FAMILIES)
def test_other_routes_are_obeyed_and_the_router_keeps_its_gradient(family):
    model = tiny(family)
    with record(model) as own:
        native, _ = logits_and_gradients(model)
    foreign = (own.routes + 1) % 6
    with replay(model, foreign), record(model) as seen:
        logits, _ = logits_and_gradients(model)
    assert torch.equal(seen.routes, foreign)
    assert not torch.allclose(logits, native)
    assert all(next(router.module.parameters()).grad.any() for router in find_routers(model))
    torch.testing.assert_close(logits_and_gradients(model)[0], native)


def test_cached_decoding_has_a_row_for_every_token_but_the_last():
    model = tiny("mixtral")
    with record(model) as decoding:
        tokens = model.generate(IDS, max_new_tokens=4, min_new_tokens=4, do_sample=False)
    with record(model) as at_once:
        model(tokens[:, :-1])
    assert torch.equal(decoding.routes, at_once.routes)


@pytest.mark.parametrize(
    ("shape", "value", "message"),
    [
        ((2, 7, 2, 2), 0, "3 MoE layers"),
        ((2, 6, 3, 2), 0, "tokens"),
        ((7, 2, 3, 2), 0, "tokens"),
        ((2, 7, 3, 1), 0, "tokens, k"),
        ((2, 7, 3, 2), 6, "outside"),
    ],
)
def test_routes_that_do_not_fit_are_an_error(shape, value, message):
    model = tiny("mixtral")
    with pytest.raises(RoutingError, match=message), replay(model, torch.full(shape, value)):
        model(IDS)


def test_a_dense_model_has_no_routes():
    model = tiny("llama")
    assert find_routers(model) == []
    with pytest.raises(RoutingError, match="dense"), record(model):
        pass
