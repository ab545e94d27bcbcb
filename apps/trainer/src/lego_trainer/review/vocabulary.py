"""Spells token ids with the model's `tokenizer.json`. It never downloads, and needs no transformers."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tokenizers import Tokenizer

from .run import StoredRun, setting

_FILE = "tokenizer.json"


class Vocabulary:
    """Loaded on first use. Until a tokenizer is found it is looked for each time, since a live run may yet write it."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._tokenizer: Tokenizer | None = None

    def decode(self, ids: list[int]) -> str | None:
        tokenizer = self._load()
        return tokenizer and str(tokenizer.decode(ids, skip_special_tokens=False))

    def pieces(self, ids: Iterable[int]) -> dict[int, str]:
        """Empty without a tokenizer. Each token is decoded behind another, or SentencePiece would drop its space."""
        if not (tokenizer := self._load()):
            return {}
        lead, wanted = tokenizer.encode("a", add_special_tokens=False).ids, sorted(set(ids))
        head, *texts = tokenizer.decode_batch([lead, *([*lead, token] for token in wanted)], skip_special_tokens=False)
        return {token: text.removeprefix(head) for token, text in zip(wanted, texts, strict=True)}

    def _load(self) -> Tokenizer | None:
        if self._tokenizer is None and (path := next(filter(None, self._candidates()), None)):
            with suppress(ValueError, OSError):
                self._tokenizer = Tokenizer.from_buffer(path.read_bytes())
        return self._tokenizer

    def _candidates(self) -> Iterator[Path | None]:
        yield self._run.file(_FILE)
        yield self._run.file(f"model/{_FILE}")
        name = str(setting(self._run.config(), "model.name", ""))
        if Path(name).is_absolute():
            yield path if (path := Path(name, _FILE)).is_file() else None
            return
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):
            yield Path(cached) if isinstance(cached := try_to_load_from_cache(name, _FILE), str) else None
