"""Model families that `renderers` knows. This is the only module that imports it.

Around it: a family is recognised by what it renders, not only by its name; reasoning is kept across user messages;
control tokens in content stay text; and arguments are read again from the raw call, which keeps their indentation.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from jinja2 import TemplateError
from renderers import base, configs  # type: ignore[import-untyped]

from lego_proxy.errors import FormatError
from lego_proxy.formats.base import ChatFormat, Json, Parsed, SampledTurn
from lego_proxy.formats.calls import Attempt, assemble, between, typed_call, written_arguments
from lego_proxy.formats.vocabulary import ESCAPE, Vocabulary
from lego_proxy.messages import Message

_ALIASES = {"qwen3-coder": "prime-qwen3"}
# Switches under which a family's template keeps all earlier reasoning.
_RETAIN = {
    "preserve_thinking": True,
    "preserved_thinking": True,
    "clear_thinking": False,
    "drop_thinking": False,
    "truncate_history_thinking": False,
    "auto_drop_analysis": False,
}
_REFUSALS = (AssertionError, ValueError, TypeError, LookupError, AttributeError, TemplateError)


def load_tokenizer(model: str) -> Any:
    try:
        return base.load_tokenizer(model)
    except Exception as error:  # transformers and the Hub client raise many unrelated types
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        raise FormatError(f"Cannot load a tokenizer from {model} ({cause}); give a Hub name or a folder.") from error


def choose(name: str, tokenizer: Any, vocabulary: Vocabulary, options: Json) -> Any | None:
    """The renderer called `name`. For "auto": the one listed for this model, else one that agrees with its template."""
    families = sorted(set(base.MODEL_RENDERER_MAP.values()))
    if name == "auto" and vocabulary.name_or_path not in base.MODEL_RENDERER_MAP:
        return next(_agreeing(families, tokenizer, vocabulary, options), None) if tokenizer.chat_template else None
    name = base.MODEL_RENDERER_MAP[vocabulary.name_or_path] if name == "auto" else _ALIASES.get(name, name)
    if name not in families:
        known = ", ".join(sorted([*families, *_ALIASES]))
        raise FormatError(f"There is no renderer {name!r}; choose auto, template, or one of {known}.")
    try:
        return _create(name, vocabulary, options, retain=True)
    except _REFUSALS as error:
        cause = " ".join(str(error).split())[:300]
        raise FormatError(f"Renderer {name} does not fit {vocabulary.name_or_path} ({cause}); try auto.") from error


def _create(name: str, vocabulary: Vocabulary, options: Json, *, retain: bool) -> Any:
    config: Any = type(configs.config_from_name(name))
    retention = {key: value for key, value in _RETAIN.items() if key in config.model_fields}
    fields = retention | {"thinking_retention": "all"} if retain else {}
    return base.create_renderer(vocabulary, config(**fields | options))


def _agreeing(families: list[str], tokenizer: Any, vocabulary: Vocabulary, options: Json) -> Iterator[Any]:
    """Renderers that give the template's own tokens for each probe."""
    try:
        texts = [tokenizer.apply_chat_template(m, tokenize=False, **rest, **options) for m, rest in _probes()]
    except _REFUSALS:
        return
    expected = [vocabulary.encode(text) for text in texts]
    for name in families:
        if name == "gpt-oss" and "<|channel|>" not in vocabulary.controls:
            continue  # creating it downloads a vocabulary
        for variant in (options, {"enable_thinking": False} | options, {"enable_thinking": True} | options):
            try:
                renderer = _create(name, vocabulary, variant, retain=False)
                if [renderer.render_ids(messages, **rest) for messages, rest in _probes()] == expected:
                    yield _create(name, vocabulary, variant, retain=True)
            except _REFUSALS:
                continue


def _probes() -> Iterator[tuple[list[Json], Json]]:
    """A bare question, and a conversation with a system prompt, a tool and a call."""
    parameters = {"type": "object", "properties": {"text": {"type": "string"}, "flag": {"type": "boolean"}}}
    tool = {"type": "function", "function": {"name": "run", "description": "Runs.", "parameters": parameters}}
    function = {"name": "run", "arguments": {"text": "a", "flag": True}}
    messages: list[Json] = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go."},
        {
            "role": "assistant",
            "content": "Going.",
            "tool_calls": [{"type": "function", "id": "c", "function": function}],
        },
        {"role": "tool", "content": "Gone.", "tool_call_id": "c", "name": "run"},
    ]
    yield messages[1:2], {"add_generation_prompt": True}
    yield messages, {"add_generation_prompt": True, "tools": [tool]}


class FamilyFormat(ChatFormat):
    """A chat format backed by one renderer."""

    def __init__(self, renderer: Any, vocabulary: Vocabulary, stop_token_ids: Sequence[int]) -> None:
        self._renderer = renderer
        self._own_stops: list[int] = list(renderer.get_stop_token_ids())
        super().__init__(renderer.config.name, vocabulary, [*self._own_stops, *stop_token_ids])
        if ESCAPE in self._shows([Message("user", "".join(vocabulary.controls[:1]))]):
            self._escape = str  # this renderer has an encoder of its own, which takes content as text
        self._probe_late_system()

    def _render(self, messages: list[Json], tools: list[Json]) -> list[int]:
        return list(self._renderer.render_ids(messages, tools=tools or None, add_generation_prompt=True))

    def _extend(self, turn: SampledTurn, messages: list[Json], tools: list[Json]) -> list[int] | None:
        sampled = self._as_known(turn.token_ids)
        before = turn.prompt_tail + sampled
        bridged = self._renderer.bridge_to_next_turn(turn.prompt_tail, sampled, messages[2:], tools=tools or None)
        if bridged is not None and bridged.token_ids[: len(before)] == before:
            return list(bridged.token_ids[len(before) :])
        # Bridges decline an assistant turn that was not sampled here, and a reply that stopped inside its reasoning.
        rendered = self._renderer.render(messages, add_generation_prompt=True)
        owned = zip(rendered.token_ids, rendered.message_indices, strict=True)
        closes = [index for index, (token, owner) in enumerate(owned) if owner == 1 and token in self._own_stops]
        if not closes:
            return None
        return list(rendered.token_ids[closes[-1] + (turn.token_ids[-1] == rendered.token_ids[closes[-1]]) :])

    def _as_known(self, token_ids: list[int]) -> list[int]:
        """A reply without a stop token that only the generation config lists."""
        return token_ids if token_ids[-1] in self._own_stops else self._without_stop(token_ids)

    def _parse(self, prompt_tail: list[int], token_ids: list[int], tools: list[Json]) -> Parsed:
        parsed = self._renderer.parse_response(self._as_known(token_ids), tools=tools or None, prompt_ids=prompt_tail)
        attempts, seen = [], dict[object, int]()
        for call in parsed.tool_calls:
            position = seen[call.token_span] = seen.get(call.token_span, -1) + 1
            attempts.append(self._attempt(call, position, token_ids, tools))
        return assemble(parsed.content, parsed.reasoning_content or "", attempts, tools)

    def _attempt(self, call: Any, position: int, token_ids: list[int], tools: list[Json]) -> Attempt:
        """`position` counts the calls that share one block."""
        raw = self.decode(token_ids[slice(*call.token_span)]) if call.token_span else call.raw
        raw = raw or call.raw or json.dumps(call.arguments)
        if call.status in ("unclosed_block", "malformed_structure"):
            return Attempt(raw)
        invokes = list(between(call.raw, "<invoke ", "</invoke>")) if call.raw.lstrip().startswith("<invoke ") else []
        written = written_arguments(invokes[position] if position < len(invokes) else call.raw)
        if written and call.name and isinstance(call.arguments, dict) and written.keys() == call.arguments.keys():
            return typed_call(raw, call.name, written, tools)
        return Attempt(raw, call.name, call.arguments, call.status == "ok", call.id or "")
