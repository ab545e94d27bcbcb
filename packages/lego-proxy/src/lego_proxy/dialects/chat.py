"""OpenAI Chat Completions, with reasoning in `reasoning_content`."""

from typing import Literal

import msgspec

from lego_proxy.dialects.base import MAX_MESSAGES, Dialect, Json, Positive, check_count, decode, event
from lego_proxy.errors import RequestError
from lego_proxy.messages import Conversation, Message, Reply, Tool, ToolCall


class _Part(msgspec.Struct, gc=False):
    type: str
    text: str | None = None


class _Invocation(msgspec.Struct, gc=False):
    name: str
    arguments: str = "{}"


class _Call(msgspec.Struct, gc=False):
    id: str
    function: _Invocation


class _Message(msgspec.Struct, gc=False):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Function(msgspec.Struct, gc=False):
    name: str
    description: str | None = None
    parameters: msgspec.Raw = msgspec.Raw(b"{}")


class _Tool(msgspec.Struct, gc=False):
    function: _Function | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Request(msgspec.Struct):
    messages: list[_Message]
    model: str = ""
    tools: list[_Tool] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    n: int | None = None
    functions: list[msgspec.Raw] | None = None


class ChatCompletions(Dialect):
    """`POST /v1/chat/completions`."""

    name = "chat"
    _usage_chunk = False

    def parse(self, body: bytes) -> Conversation:
        request = decode(body, _Request)
        if request.n not in (None, 1):
            raise RequestError("invalid", "n must be 1; send one request for each reply.")
        check_count(request.messages, MAX_MESSAGES, "messages")
        self.model, self.stream = request.model, bool(request.stream)
        self._usage_chunk = bool(request.stream_options and request.stream_options.include_usage)
        for message in request.messages:
            self.messages.append(self._message(message))
        functions = [tool.function for tool in request.tools or () if tool.function]
        if request.functions or len(functions) < len(request.tools or ()):
            raise RequestError(
                "invalid", 'Offer each tool in `tools`, with the type "function"; no other form is read.'
            )
        tools = [Tool(function.name, function.description or "", bytes(function.parameters)) for function in functions]
        return self.conversation(tools, request.max_completion_tokens or request.max_tokens)

    def _message(self, message: _Message) -> Message:
        text = self.text_of(message.content)
        if message.role == "assistant":
            calls = [ToolCall(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()]
            return Message("assistant", text, message.reasoning_content or message.reasoning or "", tuple(calls))
        if message.role == "tool":
            return Message("tool", text, call_id=message.tool_call_id or "")
        return Message("user" if message.role == "user" else "system", text)

    def body(self, reply: Reply) -> Json:
        choice = {"index": 0, "message": _wire(reply.message), "logprobs": None, "finish_reason": _finish(reply)}
        return self._envelope("chat.completion", choices=[choice], usage=_usage(reply))

    def events(self, reply: Reply) -> bytes:
        delta = _wire(reply.message)
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish(reply)}]},
        ]
        if self._usage_chunk:
            chunks.append({"choices": [], "usage": _usage(reply)})
        return b"".join(event(self._envelope("chat.completion.chunk", **c)) for c in chunks) + b"data: [DONE]\n\n"

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def _envelope(self, kind: str, **fields: object) -> Json:
        return {"id": f"chatcmpl-{self.id}", "object": kind, "created": self.created, "model": self.model, **fields}


def _wire(message: Message) -> Json:
    wire: Json = {"role": "assistant", "content": message.text or (None if message.calls else "")}
    if message.reasoning:
        wire["reasoning_content"] = message.reasoning
    if message.calls:
        wire["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    return wire


def _finish(reply: Reply) -> str:
    return "length" if reply.truncated else "tool_calls" if reply.message.calls else "stop"


def _usage(reply: Reply) -> Json:
    total = reply.prompt_tokens + reply.sampled_tokens
    return {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.sampled_tokens, "total_tokens": total}
