"""Rows from JSONL, JSON, Parquet and Arrow files, one at a time. A row that cannot be read is reported in its place."""

import gzip
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from .task import TaskError

MAX_ROW_CHARACTERS = 64 << 20
SUFFIXES = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".json.gz", ".parquet", ".arrow")

_RECORD_KEYS = ("instance_id", "path", "task_id", "private_tests")
_CHUNK = 1 << 20
_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")
_TOO_LONG = f"the record is over {MAX_ROW_CHARACTERS >> 20} MiB, or is never closed"


@dataclass(frozen=True)
class Row:
    place: str
    """The file, with the line or the row's number."""
    value: Any = None
    error: str | None = None


def read_rows(path: Path, progress: Callable[[float], None] = lambda _: None) -> Iterator[Row]:
    """`progress` is told what share of the file has been read."""
    try:
        if path.suffix.lower() in (".parquet", ".arrow"):
            yield from _columnar(path, progress)
        else:
            yield from _text(path, progress)
    except (OSError, EOFError) as error:
        raise TaskError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _text(path: Path, progress: Callable[[float], None]) -> Iterator[Row]:
    size, name = path.stat().st_size, path.name.lower()
    with open(path, "rb") as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if name.endswith(".gz") else raw
        start = stream.peek(64)[:64]
        if b"\0" in start:
            raise TaskError(f"{path} is not UTF-8 text; save it with that encoding, or name it .parquet if it is that")
        text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
        is_array = start.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"[" and not re.match(rb"\W*\[[^{]*\]", start)
        for line, value, error in (_values if is_array or name.endswith((".json", ".json.gz")) else _lines)(text):
            progress(raw.tell() / size if size else 0)  # A pipe has no size.
            yield Row(f"{path}:{line}", value, error)


def _lines(file: IO[str]) -> Iterator[tuple[int, Any, str | None]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), 1):
        if len(line) >= MAX_ROW_CHARACTERS and not line.endswith("\n"):
            while (rest := file.readline(_CHUNK)) and not rest.endswith("\n"):
                pass
            yield number, None, _TOO_LONG
        elif line := line.strip().removeprefix("\ufeff"):  # Files joined with `cat` have a mark at each joint.
            try:
                yield number, json.loads(line), _encoding_error(line)
            except (ValueError, RecursionError) as error:
                yield number, None, _invalid(error)


def _values(file: IO[str]) -> Iterator[tuple[int, Any, str | None]]:
    """The objects of an array, or objects one after another. After a broken one, the next that is indented alike."""
    text, at, line, decoder = "", 0, 1, json.JSONDecoder()
    while True:
        start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        try:
            value, end = decoder.raw_decode(text, at)
            miscoded = _encoding_error(text[at:end])
            for item in _unwrapped(value):
                yield line, item, miscoded and _encoding_error(json.dumps(item, ensure_ascii=False))
        except (ValueError, RecursionError) as error:
            indent = min(at - text.rfind("\n", 0, at) - 1, 8)
            resumes = rf"\n[ \t]{{0,{indent}}}\{{" if text.startswith("{", at) else r"\n\s{0,64}[\[{]"
            if following := re.compile(resumes).search(text, at):
                end = following.start()
                yield line, None, _invalid(error)
            elif len(text) - at < MAX_ROW_CHARACTERS and (more := file.read(max(_CHUNK, len(text) - at))):
                kept = min(at, 9)  # Enough to see the indentation.
                text, at = text[at - kept :] + more, kept
                continue
            else:
                cause = _invalid(error) if len(text) - at < MAX_ROW_CHARACTERS else _TOO_LONG
                yield from [(line, None, f"{cause}; nothing after it in this file was read")] * (at < len(text))
                return
        line, at = line + text.count("\n", at, end), end


def _unwrapped(value: Any) -> list[Any]:
    """People also save records under one key such as "data", or under their ids."""
    if isinstance(value, dict) and value and not any(key.lower() in _RECORD_KEYS for key in value):
        if all(isinstance(item, dict) for item in value.values()):
            return [{"instance_id": key, **item} for key, item in value.items()]
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        if len(lists) == 1:
            return lists[0]
    return [value]


def _invalid(error: Exception) -> str:
    return f"not valid JSON: {getattr(error, 'msg', None) or 'it is nested too deeply or holds a huge number'}"


def _encoding_error(text: str) -> str | None:
    return None if text.isascii() or not re.search("[\udc80-\udcff]", text) else "not UTF-8; save it with that encoding"


def _columnar(path: Path, progress: Callable[[float], None]) -> Iterator[Row]:
    import pyarrow  # type: ignore[import-untyped,unused-ignore]
    import pyarrow.parquet  # type: ignore[import-untyped,unused-ignore]

    number, size = 0, path.stat().st_size
    try:
        with open(path, "rb") as file:
            if path.suffix.lower() == ".arrow":
                batches, total = pyarrow.ipc.open_stream(file), 0
            else:
                table = pyarrow.parquet.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False)
                batches, total = table.iter_batches(batch_size=256, use_threads=False), table.metadata.num_rows
            for batch in batches:
                for value in batch.to_pylist():
                    number += 1
                    progress(number / total if total else file.tell() / size)
                    yield Row(f"{path}: row {number}", value)
    except (pyarrow.ArrowException, ValueError) as error:
        raise TaskError(f"{path} is not a whole {path.suffix[1:].title()} file: {error}") from None
