"""Reads tool calls that a model wrote as text.

A string argument reaches the harness exactly as written, indentation included. A call that has a name and arguments is
passed on even if it is wrong, so that the harness can say why; anything less stays in the reply's text.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from lego_proxy.formats.base import MAX_NESTING, Json, Parsed
from lego_proxy.messages import Message, ToolCall

_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # what Jinja prints, so what these models have learnt


@dataclass(frozen=True)
class Attempt:
    """One try at a tool call."""

    raw: str
    name: object = None
    arguments: object = None
    well_formed: bool = True
    native_id: str = ""


def assemble(text: str, reasoning: str, attempts: list[Attempt], tools: list[Json]) -> Parsed:
    known = {tool["function"]["name"] for tool in tools}
    calls, texts, malformed = [], [text], 0
    for attempt in attempts:
        call = _as_call(attempt) if tools else None
        if call:
            calls.append(call)
        else:
            texts.append(attempt.raw)
        malformed += not (call and attempt.well_formed and call.name in known)
    return Parsed(Message("assistant", "\n".join(filter(None, texts)), reasoning, tuple(calls)), malformed)


def _as_call(attempt: Attempt) -> ToolCall | None:
    name, arguments = attempt.name, attempt.arguments
    if isinstance(arguments, str):
        arguments = _loads(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, dict) and _shallow(arguments, MAX_NESTING - 2)):
        return None
    try:
        return ToolCall("", name.encode().decode(), msgspec.json.encode(arguments).decode(), attempt.native_id)
    except UnicodeError:  # half a surrogate pair
        return None


def _shallow(value: object, levels: int) -> bool:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels >= 0 and all(_shallow(child, levels - 1) for child in children)


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def between(text: str, opening: str, closing: str) -> Iterator[str]:
    """Each closed span. Unlike a lazy regular expression, this stays linear when spans are left open."""
    end = 0
    while (start := text.find(opening, end)) >= 0 and (end := text.find(closing, start + len(opening))) >= 0:
        yield text[start + len(opening) : end]


def written_arguments(raw: str) -> dict[str, str]:
    """The values in a call's markup as they were written; empty for a call in JSON."""
    if raw.lstrip().startswith("{"):
        return {}
    starts = {tag: raw.find(tag) for tag in ("<parameter=", "<arg_key>", '<parameter name="') if tag in raw}
    match min(starts, key=starts.__getitem__, default=None):
        case "<parameter=":  # Qwen: one newline on each side belongs to the markup
            pairs = [span.partition(">") for span in between(raw, "<parameter=", "</parameter>")]
            return {key: value.removeprefix("\n").removesuffix("\n") for key, _, value in pairs}
        case "<arg_key>":  # GLM
            pairs = [span.partition("<arg_value>") for span in between(raw, "<arg_key>", "</arg_value>")]
            return {key.partition("</arg_key>")[0].strip(): value for key, _, value in pairs}
        case '<parameter name="':  # MiniMax
            pairs = [span.partition('">') for span in between(raw, '<parameter name="', "</parameter>")]
            return {key: value for key, _, value in pairs}
    return {}


def typed_call(raw: str, name: str, written: dict[str, str], tools: list[Json]) -> Attempt:
    """Markup does not quote values, so the tool's schema decides which of them are strings."""
    schema: Json = next((t["function"]["parameters"] for t in tools if t["function"]["name"] == name), {})
    properties = schema.get("properties")
    arguments, well_formed = {}, True
    for key, text in written.items():
        types = _types(properties.get(key) if isinstance(properties, dict) else None)
        arguments[key], fits = _typed(text, types)
        well_formed &= fits
    return Attempt(raw, name, arguments, well_formed)


def _types(schema: object) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    declared, branches = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    types = {str(name) for name in (declared if isinstance(declared, list) else [declared]) if name}
    return types.union(*map(_types, branches if isinstance(branches, list) else ()))


def _typed(text: str, types: set[str]) -> tuple[object, bool]:
    word = text.strip()
    if "null" in types and word in ("null", "None"):
        return None, True
    if types and types <= {"string", "null"}:
        return text, True
    if word in _PYTHON_WORDS and types:
        return _PYTHON_WORDS[word], True
    value = _loads(word)
    if value is None or (isinstance(value, str) and "string" in types):
        return text, not types or "string" in types
    return value, True


def read_blocks(text: str, tools: list[Json]) -> tuple[str, list[Attempt]]:
    """Split text into prose and `<tool_call>` blocks, whose content may be JSON, Qwen's markup or GLM's."""
    prose, attempts, position = [], [], 0
    while (start := text.find("<tool_call>", position)) >= 0:
        prose.append(text[position:start])
        end = text.find("</tool_call>", start)
        position = len(text) if end < 0 else end + len("</tool_call>")
        raw = text[start:position]
        attempts.append(Attempt(raw) if end < 0 else _read_block(raw, text[start + len("<tool_call>") : end], tools))
    if not attempts:
        return text, []
    return "\n".join(filter(None, (part.strip() for part in [*prose, text[position:]]))), attempts


def _read_block(raw: str, body: str, tools: list[Json]) -> Attempt:
    if body.lstrip().startswith("{"):
        call = _loads(body) or {}
        return Attempt(raw, call.get("name"), call.get("arguments", {}))
    name = next(between(body, "<function=", ">"), None) or body.partition("<arg_key>")[0].strip()
    return typed_call(raw, name, written_arguments(body), tools) if len(name.split()) == 1 else Attempt(raw)
