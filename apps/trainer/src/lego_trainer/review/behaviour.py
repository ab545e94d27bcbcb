"""What an agent did, by rules that hold for every harness. docs/dashboard.md states them."""

import re
from collections import Counter
from dataclasses import dataclass

from lego_proxy import ToolCall

from .conversation import Conversation, arguments_of
from .run import Json

_TOOLS = {
    "read": "read read_file view view_image",
    "search": "grep glob list ls",
    "edit": "edit multiedit notebookedit write patch apply_patch",
    "delegate": "agent task spawn_agent",
    "shell": "bash shell terminal exec_command execute_bash shell_command",
    "editor": "file_editor str_replace_editor",
}
_KINDS = {name: kind for kind, names in _TOOLS.items() for name in names.split()}
_PATH_KEYS = ("file_path", "filePath", "path", "notebook_path")

_PROGRAM = r"(?:^|[;&|(\n])[ \t]*(?:(?:\w+=\S*|timeout \S+|(?:uv|poetry) run|npx|sudo|time) ){0,8}(?:[\w./-]{0,80}/)?"
_UNPIPED = _PROGRAM.replace("[;&|(", "[;&(")  # `grep ... | head` reads no file.
_PYTHON = r"python[\d.]* (?:-\w+ )?"
_SHELL = {
    "edit": re.compile(
        rf"{_PROGRAM}(?:(?:sed|perl) (?:-\w+ )?-\w*i|(?:apply_patch|patch|tee|git apply)\b"
        r"|(?:cat|echo|printf)\b[^\n;&|]{0,2000}?(?<![\d&>])>>? ?(?!/dev/)[\w./'\"])"
    ),
    "test": re.compile(
        rf"{_PROGRAM}(?:pytest|py\.test|tox|nox|jest|vitest|ctest|rspec|(?:go|cargo|make|mvn|gradlew?|npm|yarn|pnpm)"
        rf" (?:run )?test|{_PYTHON}-m (?:pytest|unittest)|(?:{_PYTHON})?(?:[\w./-]{{0,80}}/)?"
        r"(?:run_?tests\.(?:py|sh)|manage\.py test|bin/test|test_\w+\.py))\b"
    ),
    "read": re.compile(rf"{_UNPIPED}(?:cat|head|tail|nl|less|more|sed -n|git diff)\b"),
    "search": re.compile(rf"{_PROGRAM}(?:grep|rg|find|ls|tree|git grep)\b"),
}
_FILE = re.compile(r"\b[\w-]{1,80}\.[A-Za-z]\w{0,7}\b")
_PATCHED = re.compile(r"^(?:\*\*\* \w+ File:|\+\+\+) (.+)", re.MULTILINE)
_FAILED = re.compile(
    r"^(?:Error\b|ERROR\b|<tool_use_error>|Traceback \(most recent call last\)|FAILED\b|A test failed|The code failed"
    r"|Tool call error|Tool '\S*' not found|That reply has no valid code|unsupported call"
    r"|The arguments provided to the tool are invalid)"
    r"|(?:^Exit code|exited with code|with exit code|<returncode>|\"returncode\":) ?-?[1-9]",
    re.MULTILINE,
)
_COMMAND_CHARACTERS = 4000
_EDGE_CHARACTERS = 400
"""A harness reports a failure at the start or the end of a result. The middle may be a file that only mentions one."""


@dataclass(frozen=True)
class Action:
    kinds: tuple[str, ...]
    """A shell command may do several things. The first is its kind in the tool mix."""
    target: str = ""
    """The command, or the path."""


def classify(call: ToolCall) -> Action:
    kind, arguments = _KINDS.get(call.name.rpartition(".")[2].lower(), "other"), arguments_of(call)
    if kind == "shell":
        command = arguments.get("command") or arguments.get("cmd") or ""
        command = str(command[-1] if isinstance(command, list) else command)[:_COMMAND_CHARACTERS]
        return Action(tuple(name for name, rule in _SHELL.items() if rule.search(command)) or ("shell",), command)
    if kind == "editor":
        kind = "read" if arguments.get("command") == "view" else "edit"
    path = next((arguments[key] for key in _PATH_KEYS if key in arguments), None)
    return Action((kind,), str(path or "\n".join(_PATCHED.findall("\n".join(map(str, arguments.values()))))))


def reports_failure(text: str) -> bool:
    edges = text if len(text) <= 2 * _EDGE_CHARACTERS else f"{text[:_EDGE_CHARACTERS]}\n.{text[-_EDGE_CHARACTERS:]}"
    return bool(_FAILED.search(edges))


def observe(conversation: Conversation, reward: float | None) -> Json:
    """`tools` counts actions by kind. Each of `rates` is a numerator and a denominator, to be summed over rollouts."""
    turns = conversation.delivered
    replies = [turn.call.reply for turn in turns]
    calls = [call for reply in replies for call in reply.calls]
    actions = [classify(call) for call in calls]
    tools = Counter(action.kinds[0] for action in actions)
    if not calls:
        tools.update("code" for reply in replies if "```" in reply.text)
    feedback = [m.text for turn in turns if turn.after is not None for m in turn.messages if m.role == "user"]
    erred = any(map(reports_failure, [*feedback, *(conversation.results.get(call.id, "") for call in calls)]))
    reasoning = sum(len(reply.reasoning) for reply in replies)
    written = reasoning + sum(len(reply.text) for reply in replies) + sum(len(call.arguments) for call in calls)
    rates = {
        "called": (bool(calls), bool(turns)),
        "reread": (_rereads(actions), any("edit" in action.kinds for action in actions)),
        "tested": (any("test" in action.kinds for action in actions), bool(turns)),
        "recovered": (erred and (reward or 0) >= 1, erred),
        "malformed": (sum(turn.call.malformed_calls > 0 for turn in turns), len(turns)),
        "reasoning": (reasoning, written),
    }
    return {"tools": dict(tools), "calls": len(calls), "rates": {k: [int(a), int(b)] for k, (a, b) in rates.items()}}


def _rereads(actions: list[Action]) -> bool:
    """Files are told apart by their last name, since one tool takes whole paths and the next relative ones."""
    edited: set[str] | None = None
    for action in actions:
        reads = edited is not None and "read" in action.kinds and "edit" not in action.kinds
        if reads and ("git diff" in action.target or set(_FILE.findall(action.target)) & (edited or set())):
            return True
        if "edit" in action.kinds:
            named = "\n".join(_PATCHED.findall(action.target)) or action.target.partition("\n")[0]
            edited = (edited or set()).union(_FILE.findall(named))
    return False
