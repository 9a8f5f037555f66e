"""Users' paths, and files that appear whole or not at all."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from rlkernels._files.errors import InputError


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expands a leading `~`. `Path.expanduser` would raise for a user that does not exist."""
    return Path(os.path.expanduser(path))


def file_size(path: Path) -> int:
    """Refuses all but a regular file: a pipe or a device has no size, and could block for ever."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path}: not a regular file")
    return status.st_size


@contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[BinaryIO]:
    """A stream whose bytes appear at `path` whole or not at all. `sync` extends that promise to a power cut."""
    partial = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            if sync:
                stream.flush()
                os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
