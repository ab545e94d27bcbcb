"""A tokenizer under which text stays text.

`escape` marks each control token's spelling in content. After a template has put its own control tokens around that
content, `encode` gives the template's their ids and spells the marked ones out as ordinary characters.
"""

import functools
import re
import secrets
from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

# Unicode noncharacters: no template strips them, and JSON without ASCII escapes keeps them.
ESCAPE = "\ufdd0"
_BREAK, _LITERAL = ESCAPE + "\ufdd1", ESCAPE + "\ufdd2"
_MARKUP = re.compile(r"<.+>|\[.+\]")


class Vocabulary:
    """Wraps a transformers tokenizer. It is also the tokenizer that `renderers` is given."""

    def __init__(self, tokenizer: Any) -> None:
        self.name_or_path: str = tokenizer.name_or_path
        self.eos_token_id: int | None = tokenizer.eos_token_id
        self.unk_token_id: int | None = tokenizer.unk_token_id
        self.chat_template = tokenizer.chat_template
        self._tokenizer = tokenizer
        self._backend: Tokenizer | None = getattr(tokenizer, "backend_tokenizer", None)
        self._added: dict[int, AddedToken] = tokenizer.added_tokens_decoder
        # Markers such as <think> and <tool_call> steer a model although its tokenizer does not call them special.
        spellings = {t.content for t in self._added.values() if t.special or _MARKUP.fullmatch(t.content)}
        self.controls = sorted((text for text in spellings if len(text) > 1), key=lambda text: (-len(text), text))
        self._control = re.compile("|".join(map(re.escape, self.controls)) or "(?!)")
        self._encode_short = functools.lru_cache(256)(self._encode)
        self._alias = secrets.token_hex(8)
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()

    def escape(self, text: str) -> str:
        text, found = text.replace(ESCAPE, _LITERAL), 1
        while found:  # again, for a spelling that begins inside another
            text, found = self._control.subn(lambda match: match[0][0] + _BREAK + match[0][1:], text)
        return text

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self._encode_short(text)) if len(text) < 32 else self._encode(text)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False, **options: object) -> str:
        if options:  # passed only by renderers' search for character offsets, which is quadratic and has a fallback
            raise NotImplementedError("Token offsets are not available.")
        decoder = self._backend or self._tokenizer
        return str(decoder.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def convert_tokens_to_ids(self, tokens: Any) -> Any:
        return self._tokenizer.convert_tokens_to_ids(tokens)

    def _encode(self, text: str) -> list[int]:
        if self._backend is None:  # a tokenizer written in Python: no piece holds a whole marked spelling
            pieces = [piece.replace(_LITERAL, ESCAPE) for piece in text.split(_BREAK)]
            return [token for piece in pieces for token in self._tokenizer.encode(piece, add_special_tokens=False)]
        if ESCAPE not in text:
            return _ids(self._backend, text)
        tokenizer, real_ids = self._aliased
        text = self._control.sub(lambda match: self._alias + match[0], text)
        return [real_ids.get(i, i) for i in _ids(tokenizer, text.replace(_BREAK, "").replace(_LITERAL, ESCAPE))]

    @functools.cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """The same tokenizer with each control token under a name that content cannot guess, and its real ids."""
        assert self._backend
        tokenizer, real_ids, controls = Tokenizer(self._backend.model), {}, set(self.controls)
        tokenizer.normalizer, tokenizer.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        names = {i: self._alias + t.content if t.content in controls else t.content for i, t in self._added.items()}
        tokenizer.add_tokens(
            [
                AddedToken(names[i], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for i, t in self._added.items()
            ]
        )
        for real_id, name in names.items():
            real_ids[tokenizer.token_to_id(name)] = real_id
        return tokenizer, real_ids


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """The batch call is the one that skips character offsets and releases the GIL."""
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids
