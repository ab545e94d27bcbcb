"""A harness for tests that keeps its history in a neutral form and speaks any dialect, streaming or not."""

import json
from dataclasses import dataclass, field

from proxy_kit import SCHEMA


@dataclass(frozen=True)
class Turn:
    role: str
    text: str = ""
    reasoning: str = ""
    calls: tuple[tuple[str, str, dict], ...] = ()
    """Each call's id, name and arguments."""
    call_id: str = ""


@dataclass
class Thread:
    system: str
    turns: list[Turn]
    tools: list[str] = field(default_factory=lambda: ["bash"])
    headers: dict[str, str] = field(default_factory=dict)


def events(stream: str) -> list[dict]:
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]


class Chat:
    route = "chat/completions"

    def request(self, thread: Thread) -> dict:
        tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in thread.tools]
        messages = [self._message(turn) for turn in (Turn("system", thread.system), *thread.turns)]
        return {"messages": messages, "tools": tools}

    def _message(self, turn: Turn) -> dict:
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for call_id, name, arguments in turn.calls
        ]
        extra = {"reasoning_content": turn.reasoning, "tool_calls": calls, "tool_call_id": turn.call_id}
        return {"role": turn.role, "content": turn.text} | {key: value for key, value in extra.items() if value}

    def reply(self, body: str, stream: bool) -> Turn:
        message = events(body)[0]["choices"][0]["delta"] if stream else json.loads(body)["choices"][0]["message"]
        calls = [
            (call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
            for call in message.get("tool_calls", ())
        ]
        return Turn("assistant", message["content"] or "", message.get("reasoning_content", ""), tuple(calls))


class Anthropic:
    route = "messages"

    def request(self, thread: Thread) -> dict:
        messages = []
        for turn in thread.turns:
            role, blocks = "user" if turn.role == "tool" else turn.role, self._blocks(turn)
            if (
                role == "user"
                and messages
                and messages[-1]["content"][-1:]
                and "tool_use_id" in messages[-1]["content"][-1]
            ):
                messages[-1]["content"] += blocks
            else:
                messages.append({"role": role, "content": blocks})
        for block in messages[-1]["content"][-1:]:
            block["cache_control"] = {"type": "ephemeral"}
        tools = [{"name": name, "input_schema": SCHEMA} for name in thread.tools]
        return {"system": thread.system, "messages": messages, "tools": tools, "max_tokens": 32000}

    def _blocks(self, turn: Turn) -> list[dict]:
        if turn.role == "tool":
            return [{"type": "tool_result", "tool_use_id": turn.call_id, "content": turn.text}]
        blocks = [{"type": "thinking", "thinking": turn.reasoning, "signature": ""}] if turn.reasoning else []
        blocks += [{"type": "text", "text": turn.text}] if turn.text else []
        return blocks + [{"type": "tool_use", "id": i, "name": name, "input": args} for i, name, args in turn.calls]

    def reply(self, body: str, stream: bool) -> Turn:
        blocks = [] if stream else json.loads(body)["content"]
        for event in events(body) if stream else ():
            if event["type"] == "content_block_start":
                blocks.append(event["content_block"])
            elif event["type"] == "content_block_delta":
                ((name, value),) = (item for item in event["delta"].items() if item[0] != "type")
                blocks[-1] |= {"input": json.loads(value)} if name == "partial_json" else {name: value}
        text, reasoning = ("".join(block.get(key, "") for block in blocks) for key in ("text", "thinking"))
        calls = [(block["id"], block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
        return Turn("assistant", text, reasoning, tuple(calls))


class Responses:
    route = "responses"

    def request(self, thread: Thread) -> dict:
        items = [item for turn in (Turn("system", thread.system), *thread.turns) for item in self._items(turn)]
        return {"input": items, "tools": [{"type": "function", "name": n, "parameters": SCHEMA} for n in thread.tools]}

    def _items(self, turn: Turn):
        if turn.role == "tool":
            yield {"type": "function_call_output", "call_id": turn.call_id, "output": turn.text}
            return
        if turn.reasoning:
            yield {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": turn.reasoning}]}
        if turn.text or not turn.calls:
            part = {"type": "output_text" if turn.role == "assistant" else "input_text", "text": turn.text}
            yield {"type": "message", "role": turn.role.replace("system", "developer"), "content": [part]}
        for call_id, name, arguments in turn.calls:
            yield {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)}

    def reply(self, body: str, stream: bool) -> Turn:
        done = [event["item"] for event in events(body) if event["type"] == "response.output_item.done"]
        items = done if stream else json.loads(body)["output"]
        text, reasoning = (
            "".join(item["content"][0]["text"] for item in items if item["type"] == kind)
            for kind in ("message", "reasoning")
        )
        calls = [(item["call_id"], item["name"], json.loads(item["arguments"])) for item in items if "call_id" in item]
        return Turn("assistant", text, reasoning, tuple(calls))


DIALECTS = {"chat": Chat(), "anthropic": Anthropic(), "responses": Responses()}


async def ask(http, endpoint, dialect: str, thread: Thread, stream: bool = False) -> Turn:
    wire = DIALECTS[dialect]
    headers = {"x-api-key": endpoint.api_key} | thread.headers
    body = wire.request(thread) | {"model": "policy", "stream": stream}
    async with http.post(f"{endpoint.base_url}/v1/{wire.route}", json=body, headers=headers) as response:
        text = await response.text()
    assert response.status == 200, text
    return wire.reply(text, stream)
