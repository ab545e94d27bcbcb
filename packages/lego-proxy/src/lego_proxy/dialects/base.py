"""What dialects share. Unknown fields are ignored; content that the model cannot see is never dropped in silence."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Protocol, TypeVar

import msgspec

from lego_proxy.errors import Refusal, RequestError
from lego_proxy.messages import Conversation, Message, Reply, Tool

MAX_MESSAGES = 20_000
MAX_TOOLS = 2_000
Json = dict[str, Any]
Positive = Annotated[int, msgspec.Meta(ge=1)]
_T = TypeVar("_T")
STATUS: dict[Refusal, int] = {
    "invalid": 400,
    "overflow": 400,
    "key": 401,
    "budget": 403,  # the status on which Claude Code, OpenCode and OpenHands stop without retrying
    "not_found": 404,
    "too_large": 413,
    "busy": 429,
    "storage": 500,
    "engine": 502,
}


class Part(Protocol):
    """A piece of content in any dialect."""

    @property
    def type(self) -> str: ...
    @property
    def text(self) -> str | None: ...


class Dialect(ABC):
    """One request and its answer. Errors default to OpenAI's shape."""

    name: ClassVar[str]

    def __init__(self) -> None:
        self.stream = False
        self.model = ""
        self.id, self.created = secrets.token_hex(12), int(time.time())
        self.messages: list[Message] = []
        self._attachments: list[int] = []

    @abstractmethod
    def parse(self, body: bytes) -> Conversation: ...

    @abstractmethod
    def body(self, reply: Reply) -> Json: ...

    @abstractmethod
    def events(self, reply: Reply) -> bytes:
        """The rest of the stream."""

    @abstractmethod
    def keep_alive(self) -> bytes: ...

    def status(self, error: RequestError) -> int:
        return STATUS[error.kind]

    def error(self, error: RequestError) -> Json:
        codes = {"overflow": "context_length_exceeded", "key": "invalid_api_key", "busy": "rate_limit_exceeded"}
        kind = "server_error" if self.status(error) >= 500 else "invalid_request_error"
        code = codes.get(error.kind, error.kind)
        return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}

    def error_event(self, error: RequestError) -> bytes:
        return event(self.error(error))

    def text_of(self, content: str | Sequence[Part] | None) -> str:
        """The text of the message about to be added, with a placeholder for each part that is not text."""
        if content is None or isinstance(content, str):
            return content or ""
        return "\n".join([self.placeholder(part.type) if part.text is None else part.text for part in content])

    def placeholder(self, kind: str) -> str:
        self._attachments.append(len(self.messages))
        return f"[{'image' if 'image' in kind else kind[:40]} omitted: this model reads only text]"

    def conversation(self, tools: list[Tool], max_tokens: int | None) -> Conversation:
        if not self.messages:
            raise RequestError("invalid", "The request has no messages; send at least one.")
        check_count(self.messages, MAX_MESSAGES, "messages")
        check_count(tools, MAX_TOOLS, "tools")
        return Conversation(self.messages, tuple(tools), max_tokens, tuple(self._attachments))


def check_count(items: Sequence[object], limit: int, what: str) -> None:
    if len(items) > limit:
        raise RequestError("too_large", f"The request has {len(items)} {what}; the limit is {limit}.")


def decode(body: bytes, wire: type[_T]) -> _T:
    try:
        try:
            return msgspec.json.decode(body, type=wire)
        except msgspec.DecodeError as error:
            if isinstance(error, msgspec.ValidationError) or b"\\ud" not in body.lower():
                raise
        # JavaScript harnesses cut long output in the middle of a surrogate pair.
        return msgspec.json.decode(json.dumps(json.loads(body), ensure_ascii=False).encode(errors="replace"), type=wire)
    except (ValueError, msgspec.DecodeError) as error:
        raise RequestError("invalid", f"The request body is not valid: {str(error)[:300]}") from None
    except RecursionError:
        raise RequestError("invalid", "The request body is nested too deeply.") from None


def event(data: Json, name: str | None = None) -> bytes:
    """One server-sent event."""
    return (b"event: %b\n" % name.encode() if name else b"") + b"data: %b\n\n" % msgspec.json.encode(data)
