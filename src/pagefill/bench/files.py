"""Writes a file whole or not at all."""

import contextlib
import os
from pathlib import Path

from pagefill.errors import PagefillError


def write_whole(flag: str, path: Path, data: bytes) -> None:
    """A run that is killed leaves the file as it last was."""
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not os.path.isfile(target):
        raise PagefillError(f"{flag} is {path}, which is not a regular file")
    draft = target.with_name(f".{target.name}.{os.getpid()}.draft")
    try:
        draft.write_bytes(data)
        draft.replace(target)
    except OSError as error:
        raise PagefillError(f"{flag} is {path}, which cannot be written: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
