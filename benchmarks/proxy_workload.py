"""The proxy benchmark's inputs: a tokenizer, a coding rollout, and an engine that plays the model's part.

Text is the standard library's source, a different stretch for each rollout of a case.
"""

import base64
import io
import json
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import orjson
from aiohttp import web
from transformers import AutoTokenizer

CONTROLS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|vision_start|>", "<|vision_end|>"]
CONTROLS += ["<|image_pad|>", "<|video_pad|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
ROUTE_SHAPE = (40, 8)
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}


def save_tokenizer(folder: Path):
    """Granite's vocabulary with Qwen's marker tokens, for both proxies' Qwen3.5 renderer."""
    tokenizer = AutoTokenizer.from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct")
    tokenizer.add_tokens(CONTROLS, special_tokens=True)
    tokenizer.add_tokens(MARKERS)
    tokenizer.eos_token, tokenizer.chat_template, tokenizer.model_max_length = "<|im_end|>", None, 10**9
    tokenizer.save_pretrained(folder)
    return tokenizer


@dataclass
class Script:
    system: str
    task: str
    tools: dict[str, str]
    replies: list[list[int]]
    results: list[str]


class Corpus:
    def __init__(self, tokenizer):
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        texts = [file.read_text(errors="replace") for file in files]
        self._tokenizer = tokenizer
        self._ids = [token for ids in tokenizer(texts, add_special_tokens=False)["input_ids"] for token in ids]

    def script(self, index: int, turns: int) -> Script:
        """A prompt of 4,000 tokens that grows by 970 a turn, 258 of them sampled."""
        position = index * 101_000 % (len(self._ids) - 1000 * turns - 4000)

        def take(count: int) -> str:
            nonlocal position
            position += count
            return self._tokenizer.decode(self._ids[position - count : position])

        def reply() -> list[int]:
            call = f"<function=tool0>\n<parameter=command>\n{take(55)}\n</parameter>\n</function>"
            text = f"{take(150)}\n</think>\n\n{take(25)}\n\n<tool_call>\n{call}\n</tool_call><|im_end|>"
            return self._tokenizer.encode(text, add_special_tokens=False)

        tools = {f"tool{number}": take(130) for number in range(8)}
        return Script(take(1500), take(500), tools, [reply() for _ in range(turns)], [take(700) for _ in range(turns)])


class Engine:
    """Answers `/inference/v1/generate` from a script, in the wire form that each proxy's client expects."""

    def __init__(self):
        self.replies, self.routes, self.for_peer = iter(()), False, False
        self.last_path: list[int] = []
        self._rows = np.random.default_rng(0).integers(1, 256, (262144, *ROUTE_SHAPE), np.uint8)

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if request.method == "GET":
            return web.json_response({"data": [{"id": "policy", "max_model_len": 262144}]})
        body = orjson.loads(await request.content.read())
        tokens = next(self.replies)
        self.last_path = body["token_ids"] + tokens
        entries = [
            {"token": f"token_id:{token}"} if self.for_peer else {"token_id": token, "rank": 1} for token in tokens
        ]
        entries = [entry | {"logprob": -(token % 997 + 1) / 331} for entry, token in zip(entries, tokens, strict=True)]
        choice = {
            "index": 0,
            "token_ids": tokens,
            "finish_reason": "stop",
            "logprobs": {"content": [entry | {"top_logprobs": [entry]} for entry in entries]},
            "weight_versions": [{"version": "3", "start": 0, "end": len(tokens)}],
            "routed_experts": self._routes(body["sampling_params"].get("routed_experts_prompt_start", 0)),
        }
        answer = {"request_id": "generate-tokens-0", "choices": [choice]}
        return web.Response(body=orjson.dumps(answer), content_type="application/json")

    def _routes(self, start: int):
        if not self.routes:
            return None
        rows = self._rows[start : len(self.last_path) - 1]
        if self.for_peer:
            return {"data": base64.b64encode(rows).decode(), "shape": rows.shape, "start": start, "dtype": "uint8"}
        np.save(file := io.BytesIO(), rows)
        return base64.b64encode(file.getvalue()).decode()


def events(stream: bytes) -> list[dict]:
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]


class Chat:
    """A harness that echoes each reply as it came. The other dialects differ only in spelling."""

    path, field = "chat/completions", "messages"

    def start(self, script: Script) -> dict:
        functions = [{"name": name, "description": text, "parameters": SCHEMA} for name, text in script.tools.items()]
        return {
            "messages": [{"role": "system", "content": script.system}, {"role": "user", "content": script.task}],
            "tools": [{"type": "function", "function": function} for function in functions],
        }

    def follow(self, answer: bytes, stream: bool, result: str) -> list[dict]:
        message = events(answer)[0]["choices"][0]["delta"] if stream else json.loads(answer)["choices"][0]["message"]
        return [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result}]


class Anthropic:
    path, field = "messages", "messages"

    def start(self, script: Script) -> dict:
        tools = [{"name": name, "description": text, "input_schema": SCHEMA} for name, text in script.tools.items()]
        messages = [{"role": "user", "content": script.task}]
        return {"system": script.system, "messages": messages, "tools": tools, "max_tokens": 8192}

    def follow(self, answer: bytes, stream: bool, result: str) -> list[dict]:
        blocks = [] if stream else json.loads(answer)["content"]
        for event in events(answer) if stream else ():
            if event["type"] == "content_block_start":
                blocks.append(event["content_block"])
            elif event["type"] == "content_block_delta":
                ((name, value),) = (item for item in event["delta"].items() if item[0] != "type")
                blocks[-1] |= {"input": json.loads(value)} if name == "partial_json" else {name: value}
        outcome = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": result}
        return [{"role": "assistant", "content": blocks}, {"role": "user", "content": [outcome]}]


class Responses:
    path, field = "responses", "input"

    def start(self, script: Script) -> dict:
        functions = [{"name": name, "description": text, "parameters": SCHEMA} for name, text in script.tools.items()]
        tools = [{"type": "function", **function} for function in functions]
        return {"instructions": script.system, "input": [{"role": "user", "content": script.task}], "tools": tools}

    def follow(self, answer: bytes, stream: bool, result: str) -> list[dict]:
        output = (events(answer)[-1]["response"] if stream else json.loads(answer))["output"]
        return [*output, {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": result}]
