"""Users' text files, with one line that names the cause where one cannot be read."""

import os
from pathlib import Path

from .task import TaskError

MAX_FILE_BYTES = 64 << 20


def read_text(path: str | Path) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise TaskError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB; shorten it")
            text = file.read()
    except FileNotFoundError:
        raise TaskError(f"{path} is missing; add that file") from None
    except UnicodeDecodeError:
        raise TaskError(f"{path} is not UTF-8; save it with that encoding") from None
    except OSError as error:
        raise TaskError(f"{path} cannot be read: {error.strerror}") from None
    if "\0" in text:  # No command line can hold one.
        raise TaskError(f"{path} holds a NUL character; remove it, or save the file as UTF-8")
    return text
