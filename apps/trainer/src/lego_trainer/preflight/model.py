"""The checks on the model's config, tokenizer and shapes."""

import json
from contextlib import suppress

from lego_proxy import ChatFormat, FormatError, Message, Tool, ToolCall
from lego_proxy.errors import RequestError
from lego_proxy.formats.base import PROMPT_TAIL
from lego_sandbox import HARNESSES

from ..rollouts.station import model_format
from .subject import Subject, needs

_TYPES = {"path": "string", "line": "integer", "text": "string"}
_SCHEMA = {"type": "object", "properties": {name: {"type": kind} for name, kind in _TYPES.items()}}
_TOOLS = (Tool("edit", "Replace a line of a file.", json.dumps(_SCHEMA).encode()),)
_ARGUMENTS = {"path": "a.py", "line": 7, "text": '    if x < 1:\n        return "é"'}


async def model(run: Subject) -> str:
    from ..learner.memory import without_weights
    from ..workers.opening import within_context

    run.config = within_context(run.config)
    with run.noting():
        run.chat_format = model_format(run.config.model.name, run.config.model.renderer)
    run.shapes = without_weights(run.config.model.model_copy(update={"device": "cpu"}))
    size = sum(parameter.numel() for parameter in run.shapes.parameters())
    return f"{size / 1e6:,.0f} M parameters, chat format {run.chat_format and run.chat_format.name}"


async def tool_calls(run: Subject) -> str:
    """A call that the chat format writes must be read back as that call, indentation and types included."""
    chat_format, settings = needs(run.chat_format, "the model's chat format"), run.config.model
    fault = _round_trip(chat_format, chat_format)
    users = [name for name in run.config.rollout.harness if name != "repair"]
    if fault and users:
        built_in = any(name in HARNESSES and name not in run.config.harnesses for name in users)
        run.note(
            "problem" if built_in else "warning",
            f"no tool call of this model would reach {users[0]}: {fault}; set model.renderer to the model's family",
        )
    elif users and settings.renderer not in ("auto", "template"):
        with suppress(FormatError):  # A model may have no template.
            if differs := _round_trip(model_format(settings.name, "template"), chat_format):
                run.note(
                    "warning",
                    f"renderer {settings.renderer} cannot read a tool call as the model's own template writes it: "
                    f"{differs}; set model.renderer to auto",
                )
    return f"the harness needs none ({fault})" if fault else "a call survives the chat format unchanged"


async def context(run: Subject) -> str:
    chat_format, room = needs(run.chat_format, "the model's chat format"), run.config.rollout.max_context_tokens
    # A token holds at least one byte, so only a long text needs counting.
    long = (task for task in run.training + run.held_out if len(task.instruction.encode()) >= room)
    if over := [task.id for task in long if len(chat_format.encode(task.instruction)) >= room]:
        run.note(
            "problem" if len(over) == len(run.training + run.held_out) else "warning",
            f"the instruction alone fills the context of {room:,} tokens in {len(over):,} tasks, such as {over[0]}; "
            "raise rollout.max_context_tokens, or exclude them",
        )
    return f"{room:,} tokens, and {run.config.rollout.max_reply_tokens:,} for a reply"


async def replay(run: Subject) -> str:
    if not needs(run.shapes, "the model").is_moe:
        return "the model is dense, and has no routes"
    if not run.config.learner.replay_routes:
        run.note("warning", "the learner will choose other experts than the engine did; turn learner.replay_routes on")
    return "the model's routers can be replayed"


def _round_trip(chat_format: ChatFormat, reader: ChatFormat) -> str | None:
    question, call = Message("user", "Fix a.py."), ToolCall("call00001", "edit", json.dumps(_ARGUMENTS))
    history = [question, Message("assistant", calls=(call,)), Message("tool", "Done.", call_id=call.id)]
    try:
        prompt, whole = chat_format.render([question], _TOOLS), chat_format.render(history, _TOOLS)
    except RequestError as error:
        return str(error)
    if "Replace a line" not in chat_format.decode(prompt):
        return "the chat format does not show the tools"
    start = next((at for at, pair in enumerate(zip(prompt, whole, strict=False)) if pair[0] != pair[1]), len(prompt))
    stop = next((at + 1 for at in range(start, len(whole)) if whole[at] in chat_format.stop_token_ids), len(whole))
    read = reader.parse(whole[:start][-PROMPT_TAIL:], whole[start:stop], _TOOLS).message.calls
    if [(made.name, json.loads(made.arguments)) for made in read] == [(call.name, _ARGUMENTS)]:
        return None
    became = " and ".join(f"{made.name} {made.arguments}" for made in read) or "plain text"
    return f"{chat_format.decode(whole[start:stop])[:300]!r} is read as {became}"
