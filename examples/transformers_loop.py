"""GSPO with routing replay in a plain transformers loop. It teaches a mixture of experts to answer in digits.

Needs lego-gspo, lego-r3 and transformers. Run it as `python transformers_loop.py [MODEL]`.
"""

import sys
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import lego_r3
from lego_gspo import group_advantages, gspo_loss

QUESTIONS = ["How many legs do spiders have?", "How long is a marathon?"]


def reward(reply: str) -> float:
    return sum(map(str.isdigit, reply)) / max(len(reply), 1)


def train(name: str, steps: int = 10, lr: float = 1e-5, group_size: int = 8) -> list[float]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    # The whole softmax, whatever the model's own settings: top-k or top-p would bias the ratio.
    stop = tokenizer.eos_token_id
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, eos_token_id=stop, pad_token_id=stop)
    optimizer, history = torch.optim.AdamW(model.parameters(), lr), []
    for step in range(steps):
        chat = [{"role": "user", "content": QUESTIONS[step % len(QUESTIONS)]}]
        prompt = tokenizer.apply_chat_template([chat] * group_size, add_generation_prompt=True, return_tensors="pt")
        start = prompt.input_ids.shape[1]
        with lego_r3.record(model) as recording:
            sample = model.generate(
                **prompt.to(model.device), max_new_tokens=16, output_logits=True, return_dict_in_generate=True
            )
        replies_BT = sample.sequences[:, start:]
        is_stop_BT = (replies_BT == stop).long()
        mask_BT = is_stop_BT.cumsum(1) == is_stop_BT  # Up to the first stop token, and with it.
        old_logprobs_BT = chosen(torch.stack(sample.logits, 1), replies_BT)
        rewards = [reward(reply) for reply in tokenizer.batch_decode(replies_BT, skip_special_tokens=True)]
        advantages_B = group_advantages(rewards, groups=[0] * group_size).to(model.device)

        # The last token was never an input, so it has no routes.
        with lego_r3.replay(model, recording.routes) as replay:
            logprobs_BT = chosen(model(sample.sequences[:, :-1]).logits[:, start - 1 :], replies_BT)
            result = gspo_loss(logprobs_BT, old_logprobs_BT, mask_BT, advantages_B)
            result.loss.backward()
        replay.agreement().check()
        optimizer.step()
        optimizer.zero_grad()
        history.append(fmean(rewards))
        print(f"step {step}: reward {history[-1]:.3f}, clipped {result.metrics['clip_fraction']:.0%}")
    return history


def chosen(logits_BTV: torch.Tensor, tokens_BT: torch.Tensor) -> torch.Tensor:
    return logits_BTV.log_softmax(-1).gather(-1, tokens_BT[..., None])[..., 0]


if __name__ == "__main__":
    train(sys.argv[1] if sys.argv[1:] else "ibm-granite/granite-3.1-1b-a400m-instruct")
