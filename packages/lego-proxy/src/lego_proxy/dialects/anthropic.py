"""Anthropic Messages. A tool result becomes a message of its own, ahead of any text that shares its turn."""

from typing import Literal

import msgspec

from lego_proxy.dialects.base import MAX_MESSAGES, Dialect, Json, Positive, check_count, decode, event
from lego_proxy.errors import PromptTooLongError, RequestError
from lego_proxy.messages import Conversation, Message, Reply, Tool, ToolCall

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# Claude Code opens its system prompt with this line. It is meant for the server, and its suffix varies.
_BILLING_LINE = "x-anthropic-billing-header:"
_HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search")
"""Anthropic's servers run these, so a call would get no result."""


class _Source(msgspec.Struct, gc=False):
    type: str
    data: msgspec.Raw = msgspec.Raw(b'""')
    """Left undecoded, since it is most often a picture."""
    content: "str | list[_Block]" = ""


class _Block(msgspec.Struct, gc=False):
    type: str
    text: str | None = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: msgspec.Raw = msgspec.Raw(b"{}")
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | list[_Block] | Json | None" = None
    """An object only in the result of a hosted tool."""
    source: str | _Source = ""


class _Message(msgspec.Struct, gc=False):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]


class _Tool(msgspec.Struct, gc=False):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: msgspec.Raw = msgspec.Raw(b"{}")


class _Request(msgspec.Struct):
    messages: list[_Message]
    model: str = ""
    system: str | list[_Block] | None = None
    tools: list[_Tool] | None = None
    stream: bool | None = None
    max_tokens: Positive | None = None


class AnthropicMessages(Dialect):
    """`POST /v1/messages` and `/v1/messages/count_tokens`."""

    name = "anthropic"

    def parse(self, body: bytes) -> Conversation:
        request = decode(body, _Request)
        check_count(request.messages, MAX_MESSAGES, "messages")
        self.model, self.stream = request.model, bool(request.stream)
        system = self._text(request.system)
        if system := system.partition("\n")[2] if system.startswith(_BILLING_LINE) else system:
            self.messages.append(Message("system", system))
        for message in request.messages:
            if isinstance(message.content, str):
                self.messages.append(Message(message.role, message.content))
            elif message.role == "assistant":
                self._add_assistant(message.content)
            else:
                self._add_input(message.role, message.content)
        tools = [_tool(tool) for tool in request.tools or () if not (tool.type or "").startswith(_HOSTED_TOOLS)]
        return self.conversation(tools, request.max_tokens)

    def _text(self, content: str | list[_Block] | Json | None) -> str:
        if isinstance(content, dict):
            raise RequestError("invalid", "Content must be a string or a list of blocks, not an object.")
        if not isinstance(content, list):
            return content or ""
        return "\n".join([self._block_text(block) if block.text is None else block.text for block in content])

    def _block_text(self, block: _Block) -> str:
        if block.type == "tool_reference":
            return f"[tool loaded: {block.tool_name}]"
        if block.type == "search_result":
            return self._text(block.content)
        if isinstance(source := block.source, _Source) and source.type in ("text", "content"):
            return decode(bytes(source.data), str) or self._text(source.content)
        return self.placeholder(block.type)

    def _add_assistant(self, blocks: list[_Block]) -> None:
        reasoning, calls, rest = "", [], []
        for block in blocks:
            if block.type == "tool_use":
                calls.append(ToolCall(block.id, block.name, str(block.input, "utf-8", "replace")))
            elif block.type in ("thinking", "redacted_thinking"):
                reasoning += block.thinking
            else:
                rest.append(block)
        self.messages.append(Message("assistant", self._text(rest), reasoning, tuple(calls)))

    def _add_input(self, role: Literal["system", "user"], blocks: list[_Block]) -> None:
        rest = []
        for block in blocks:
            if block.type == "tool_result":
                self.messages.append(Message("tool", self._text(block.content), call_id=block.tool_use_id))
            else:
                rest.append(block)
        if rest or not blocks:
            self.messages.append(Message(role, self._text(rest)))

    def body(self, reply: Reply) -> Json:
        message = reply.message
        content: list[Json] = []
        if message.reasoning:
            content.append({"type": "thinking", "thinking": message.reasoning, "signature": self.id})
        if message.text:
            content.append({"type": "text", "text": message.text})
        for call in message.calls:
            content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": msgspec.Raw(call.arguments)})
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": "max_tokens" if reply.truncated else "tool_use" if message.calls else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.sampled_tokens},
        }

    def events(self, reply: Reply) -> bytes:
        whole = self.body(reply)
        opening: Json = whole | {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 0}}
        events = [_event("message_start", message=opening)]
        for index, block in enumerate(whole["content"]):
            empty, deltas = _split(block)
            events.append(_event("content_block_start", index=index, content_block=block | empty))
            events += [_event("content_block_delta", index=index, delta=delta) for delta in deltas]
            events.append(_event("content_block_stop", index=index))
        stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        return b"".join([*events, _event("message_delta", delta=stop, usage=whole["usage"]), _event("message_stop")])

    def keep_alive(self) -> bytes:
        return _event("ping")

    def error(self, error: RequestError) -> Json:
        message = str(error)
        if isinstance(error, PromptTooLongError):  # Claude Code reads both numbers to decide how much to compact
            message = f"prompt is too long: {error.tokens} tokens > {min(error.limit, error.tokens - 1)} maximum"
        kind = _ERROR_TYPES.get(self.status(error), "api_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def error_event(self, error: RequestError) -> bytes:
        return event(self.error(error), "error")


def _tool(tool: _Tool) -> Tool:
    if tool.type not in (None, "custom") or not tool.name:  # Claude knows a built-in tool's schema from its training.
        raise RequestError(
            "invalid", f"A tool needs a name and an input_schema, and no type such as {tool.type!r:.60}."
        )
    return Tool(tool.name, tool.description or "", bytes(tool.input_schema))


def _split(block: Json) -> tuple[Json, list[Json]]:
    """The fields of a block as they start in a stream, and the deltas that fill them."""
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": str(block["input"], "utf-8")}]
    return {"thinking": "", "signature": ""}, [
        {"type": "thinking_delta", "thinking": block["thinking"]},
        {"type": "signature_delta", "signature": block["signature"]},
    ]


def _event(kind: str, **fields: object) -> bytes:
    return event({"type": kind, **fields}, kind)
