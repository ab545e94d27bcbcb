"""lego-proxy in front of TRL's `GRPOTrainer`: an agent that knows only a base URL, trained on its exact tokens.

Needs lego-proxy and trl. Run it as `python trl_proxy.py [MODEL]`.
"""

import asyncio
import sys

import numpy as np
import torch
from datasets import Dataset
from openai import AsyncOpenAI
from transformers import GenerationConfig
from trl import GRPOConfig, GRPOTrainer

from lego_proxy import Endpoint, GenerateRequest, Generation, Proxy, RolloutSettings, load_format


async def agent(endpoint: Endpoint, question: str) -> str:
    """Any program could stand here, as long as it never rewrites its history: TRL takes one row for each rollout."""
    async with AsyncOpenAI(base_url=f"{endpoint.base_url}/v1", api_key=endpoint.api_key) as client:
        messages = []
        for text in (question, "Now in digits only."):
            messages.append({"role": "user", "content": text})
            answer = await client.chat.completions.create(model="policy", messages=messages)
            messages.append(answer.choices[0].message)
        return messages[-1].content


def digits(answer: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in answer]


class TrainersModel:
    """The proxy's `Engine`, on the weights that are being trained. With a vLLM server, use `VllmEngine(url)`."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._model, self._version = trainer.model, trainer.state.global_step
        self._model.generation_config = GenerationConfig(do_sample=True, top_k=0, use_cache=True)

    async def generate(self, request: GenerateRequest) -> Generation:
        prompt = torch.tensor(request.prompt[None], dtype=torch.long, device=self._model.device)
        sample = self._model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=request.max_tokens,
            temperature=request.temperature,
            eos_token_id=list(request.stop_token_ids),
            pad_token_id=request.stop_token_ids[0],
            output_scores=True,
            return_dict_in_generate=True,
        )
        logprobs = self._model.compute_transition_scores(sample.sequences, sample.scores, normalize_logits=True)
        tokens = sample.sequences[0, prompt.shape[1] :].int().cpu().numpy()
        versions = np.full(len(tokens), self._version, np.int32)
        finish = "stop" if tokens[-1] in request.stop_token_ids else "length"
        return Generation(tokens, logprobs[0].float().cpu().numpy(), versions, finish)


async def roll_out(proxy: Proxy, questions: list[str], settings: RolloutSettings) -> dict[str, list]:
    batch = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": [], "answer": []}
    async with proxy.listen():
        for question in questions:
            endpoint = proxy.open(settings=settings)
            batch["answer"].append(await agent(endpoint, question))
            (trace,) = (await proxy.finish(endpoint.id)).traces
            start = trace.mask.argmax()
            batch["prompt_ids"].append(trace.token_ids[:start].tolist())
            batch["completion_ids"].append(trace.token_ids[start:].tolist())
            batch["logprobs"].append(trace.logprobs[start:].tolist())
            batch["env_mask"].append(trace.mask[start:].astype(int).tolist())
    return batch


def make_trainer(name: str, steps: int = 10, lr: float = 1e-5, group_size: int = 8) -> GRPOTrainer:
    chat_format = load_format(name)

    def rollout_func(prompts: list[str], trainer: GRPOTrainer) -> dict[str, list]:
        settings = RolloutSettings(temperature=trainer.args.temperature, max_reply_tokens=16)
        return asyncio.run(roll_out(Proxy(TrainersModel(trainer), chat_format), prompts, settings))

    config = GRPOConfig(
        max_steps=steps,
        learning_rate=lr,
        num_generations=group_size,
        per_device_train_batch_size=group_size,
        gradient_checkpointing=False,  # It would turn the KV cache off for sampling too.
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        logging_steps=1,
        save_strategy="no",
    )
    questions = Dataset.from_dict({"prompt": ["How many legs do spiders have?", "How long is a marathon?"]})
    return GRPOTrainer(name, digits, config, questions, rollout_func=rollout_func)


if __name__ == "__main__":
    make_trainer(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct").train()
