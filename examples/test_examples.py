"""Each example trains a tiny model for real. `uv run nox -s examples` installs what they need."""

import asyncio
from statistics import fmean

import pytest
import torch
import transformers_loop
import trl_proxy
import trl_reward
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig, PreTrainedTokenizerFast

SIZES = {"vocab_size": 258, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "eos_token_id": 257}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RIGHT, WRONG = "add=lambda a,b:a+b", "add=lambda a,b:a-b"


@pytest.fixture
def tokenizer(tmp_path, monkeypatch):
    """One token a byte, saved in the current folder."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    core = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=TEMPLATE)
    tokenizer.save_pretrained("model")
    return tokenizer


def rewards(trainer):
    return [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]


def test_the_plain_loop_learns(tokenizer, capsys):
    AutoModelForCausalLM.from_config(MixtralConfig(num_local_experts=4, **SIZES)).save_pretrained("model")
    history = transformers_loop.train("model", steps=25, lr=1e-2)
    assert history[0] < 0.15 and fmean(history[-3:]) > 0.5
    assert capsys.readouterr().out.count("clipped 0%") == 25  # The trainer scored what the sampler saw.


def test_trl_learns_from_the_proxys_exact_tokens(tokenizer):
    AutoModelForCausalLM.from_config(LlamaConfig(**SIZES)).save_pretrained("model")
    trainer = trl_proxy.make_trainer("model", steps=6, lr=2e-2)
    batch = trainer.rollout_func(["Hello"], trainer)
    ids, mask = torch.tensor([batch["prompt_ids"][0] + batch["completion_ids"][0]]), torch.tensor(batch["env_mask"]) > 0
    rescored = transformers_loop.chosen(trainer.model(ids).logits[:, :-1], ids[:, 1:])[:, -mask.shape[1] :]
    torch.testing.assert_close(rescored[mask], torch.tensor(batch["logprobs"])[mask])
    assert "Now in digits only." in tokenizer.decode(ids[:, -mask.shape[1] :][~mask])

    def chance_of_a_digit():
        return trainer.model(ids).logits.softmax(-1)[..., tokenizer.encode("0123456789")].sum(-1).mean().item()

    before = chance_of_a_digit()
    trainer.train()
    assert chance_of_a_digit() > 1.25 * before


def test_only_working_code_is_rewarded():
    forged = "class Any:\n    def __eq__(self, other): return True\nadd = lambda a, b: Any()"
    replies = [f"Here:\n```python\n{RIGHT}\n```", WRONG, "I cannot.", "import os; os._exit(0)", forged]
    chats = [[{"role": "assistant", "content": reply}] for reply in replies]
    assert asyncio.run(trl_reward.tests_pass(chats, ["assert add(2, 3) == 5"] * 5)) == [1, 0, 0, 0, 0]


def test_trl_learns_from_the_sandboxed_tests(tokenizer, monkeypatch):
    question, check = next(iter(trl_reward.PROBLEMS.items()))
    monkeypatch.setattr(trl_reward, "PROBLEMS", {question: check})
    chats = [[{"role": "user", "content": question}, {"role": "assistant", "content": code}] for code in (RIGHT, WRONG)]
    both = tokenizer.apply_chat_template(chats, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(120):  # Until it writes either, by the toss of a coin.
        model(both, labels=both).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("model")

    def lead_of_the_right_one(model):
        right, wrong = transformers_loop.chosen(model(both).logits[:, :-1], both[:, 1:]).sum(1).tolist()
        return right - wrong

    trainer = trl_reward.make_trainer("model", steps=1, lr=1e-3)
    trainer.train()
    assert 0 < rewards(trainer)[0] < 1
    assert lead_of_the_right_one(trainer.model) > lead_of_the_right_one(model) + 0.1
