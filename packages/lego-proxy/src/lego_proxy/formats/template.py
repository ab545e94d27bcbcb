"""Any model, through its own Jinja chat template.

A sampled turn is extended by rendering only the new messages after a stand-in turn and keeping what follows it. Where a
template has no tool calls, or writes them in a way that cannot be read back, tools are described in the system prompt.
"""

import json
import secrets
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from jinja2 import TemplateError

from lego_proxy.errors import FormatError
from lego_proxy.formats.base import ChatFormat, Json, Parsed, SampledTurn
from lego_proxy.formats.calls import assemble, read_blocks
from lego_proxy.formats.vocabulary import Vocabulary
from lego_proxy.messages import Message, Tool, ToolCall

_TOOL_GUIDE = """You can use these tools, each given as JSON with a schema for its arguments:
{tools}

To use one, write the following. Its result comes back in the next message.
<tool_call>
{{"name": "TOOL NAME", "arguments": {{"ARGUMENT": "VALUE"}}}}
</tool_call>"""


class TemplateFormat(ChatFormat):
    """What the template can do is found by trying it, once."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, stop_token_ids: Sequence[int], options: Json) -> None:
        super().__init__("template", vocabulary, stop_token_ids)
        self._tokenizer, self._options = tokenizer, options
        self._marker = secrets.token_hex(8)
        self._native_tools = self._has_system = self._repeats_roles = True
        if "first?" not in self._shows([Message("user", "first?")]):
            raise FormatError(f"The chat template of {vocabulary.name_or_path} cannot show a user message; fix it.")
        self._has_system = "first?" in self._shows([Message("system", "first?"), Message("user", "second?")])
        self._repeats_roles = "second?" in self._shows([Message("user", "first?"), Message("user", "second?")])
        self._native_tools = self._probe_tools()
        self._probe_late_system()
        self.stop_token_ids = tuple(dict.fromkeys([*self._probe_turn_end(), *self.stop_token_ids]))

    def _probe_tools(self) -> bool:
        call = ToolCall("call00001", "probe", '{"text":"  two"}')
        tools = (Tool("probe", "third?", b'{"type":"object","properties":{"text":{"type":"string"}}}'),)
        turns = [
            Message("user", "first?"),
            Message("assistant", calls=(call,)),
            Message("tool", "second?", call_id=call.id),
        ]
        shown = self._shows(turns, tools)
        attempts = read_blocks(shown.partition("first?")[2], self._specs(tools))[1]
        readable = [(attempt.name, attempt.arguments) for attempt in attempts] == [("probe", {"text": "  two"})]
        return readable and "second?" in shown and "third?" in shown

    def _probe_turn_end(self) -> list[int]:
        """The control token that closes an assistant turn. Some models do not list it as an end of sequence."""
        shown = self._shows([Message("user", "first?"), Message("assistant", "second?"), Message("user", "third?")])
        first = self.encode(shown.partition("second?")[2].lstrip())[:1]
        return first if self.decode(first) in self._vocabulary.controls else []

    def _render(self, messages: list[Json], tools: list[Json]) -> list[int]:
        return self.encode(self._text(messages, tools))

    def _extend(self, turn: SampledTurn, messages: list[Json], tools: list[Json]) -> list[int] | None:
        stand_in = messages[1]
        stand_in["content"] = self._marker
        if not self._native_tools:
            stand_in.pop("tool_calls", None)
        _, found, after = self._text(messages, []).partition(self._marker)
        added = self.encode(after)
        close = next((index for index, token in enumerate(added) if token in self.stop_token_ids), None)
        if not found or close is None:
            return added if found and "tool_calls" not in stand_in else None
        if "tool_calls" not in stand_in and self.decode(added[:close]).strip():
            return added  # that stop token closes a later message
        return added[close + (turn.token_ids[-1] == added[close]) :]

    def _parse(self, prompt_tail: list[int], token_ids: list[int], tools: list[Json]) -> Parsed:
        text, reasoning = self.decode(self._without_stop(token_ids)), ""
        if text.lstrip().startswith("<think>") or self.decode(prompt_tail).rstrip().endswith("<think>"):
            text = text.lstrip().removeprefix("<think>")
            # A call inside reasoning that was never closed is still a call.
            end = text.find("</think>" if "</think>" in text else "<tool_call>")
            end = len(text) if end < 0 else end
            reasoning, text = text[:end].strip(), text[end:].removeprefix("</think>").lstrip("\n")
        text, attempts = read_blocks(text, tools) if tools else (text, [])
        return assemble(text, reasoning, attempts, tools)

    def _text(self, messages: list[Json], tools: list[Json]) -> str:
        if not self._native_tools:
            messages, tools = _tools_as_text(messages, tools), []
        if not self._has_system:
            messages = [message | {"role": "user"} if message["role"] == "system" else message for message in messages]
        if not (self._has_system and self._repeats_roles):
            messages = _alternating(messages)
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=True, tokenize=False, **self._options
            )
        except TemplateError as error:
            raise ValueError(str(error)) from error
        return text


def _tools_as_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    out: list[Json] = []
    for role, run in groupby(messages, itemgetter("role")):
        if role == "tool":
            results = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in run]
            out.append({"role": "user", "content": "\n".join(results)})
        else:
            out += map(_calls_as_text, run)
    if tools:
        guide = _TOOL_GUIDE.format(tools="\n".join(_dump(tool["function"]) for tool in tools))
        system = [out.pop(0)["content"]] if out and out[0]["role"] == "system" else []
        out.insert(0, {"role": "system", "content": "\n\n".join([*system, guide])})
    return out


def _calls_as_text(message: Json) -> Json:
    calls = [f"<tool_call>\n{_dump(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    return plain | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _alternating(messages: list[Json]) -> list[Json]:
    """Join neighbouring user messages, for templates that insist on taking turns."""
    out: list[Json] = []
    for role, run in groupby(messages, itemgetter("role")):
        turns = list(run)
        out += [{"role": role, "content": "\n\n".join(turn["content"] for turn in turns)}] if role == "user" else turns
    return out


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
