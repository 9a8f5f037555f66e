"""File operations that lose no byte of a recorded run, and leave it readable if the process dies in them."""

import itertools
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from rlkernels._checks import as_count
from rlkernels._files.errors import printable
from rlkernels._files.json_files import parse_records
from rlkernels._files.paths import replacing
from rlkernels.recording import layout

ORIGINAL_LOG = "events.original.jsonl"
# What `replacing` leaves if it is killed. Only an episode's name has a rank, since all ranks share a step's folder.
_PARTIAL = re.compile(r"\.(?:rank([0-9]+)_.+\.|.+\.)?[0-9a-f]{32}\.partial")

_Event = dict[str, Any]
_log = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the recorders of one rank take turns, where the file system has locks."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked worker may share the descriptor
        yield


@contextmanager
def all_or_none() -> Iterator[list[Path]]:
    """If the block fails, the new files that it has listed are removed, so that it can be run again."""
    written: list[Path] = []
    try:
        yield written
    except BaseException:
        for path in written:
            with suppress(OSError):
                path.unlink()
        raise


def append_line(path: Path, line: str) -> None:
    """Adds the whole line or, if it raises, nothing."""
    with path.open("a+b", buffering=0) as stream:
        data = f"{line}\n".encode()
        if size := stream.seek(0, os.SEEK_END):
            stream.seek(-1, os.SEEK_END)
            data = data if stream.read(1) == b"\n" else b"\n" + data  # a cut-off last line must not swallow this one
        try:
            while data:
                data = data[stream.write(data) :]
            os.fsync(stream.fileno())
        except BaseException:
            with suppress(OSError):
                stream.truncate(size)
            raise


def remove_partial_files(directory: Path, is_ours: Callable[[int], bool]) -> None:
    """Those of other ranks stay, since they may be in use."""
    places = [(0, folder / "train") for _, folder in layout.numbered(directory, layout.STEP_FOLDER)]
    for rank, folder in layout.rank_folders(directory):
        places += [(rank, place) for place in (folder, *folder.glob("superseded_*"))]
    for rank, place in places:
        for path in place.glob(".*.partial"):
            if (match := _PARTIAL.fullmatch(path.name)) and is_ours(int(match[1] or rank)):
                path.unlink(missing_ok=True)


def set_aside_updates(folder: Path, first: int) -> None:
    """Moves a rank's updates from `first` on into a new folder, and leaves a log that UTF-8 lines can be added to."""
    log = folder / layout.EVENTS_FILE
    stored = log.read_bytes() if log.exists() else b""
    kept, moved = _divide([record.value for record in parse_records(stored) if isinstance(record.value, dict)], first)
    is_foreign = b"\0" in stored  # as in UTF-16 and UTF-32, or after a crash
    calls = [path for update, path in layout.numbered(folder, layout.CALL_FILE) if update >= first]
    if not (is_foreign or moved or calls):
        return

    aside = _new_aside(folder)
    if moved:
        _write(aside / layout.EVENTS_FILE, _joined(moved))
    # The log shrinks before the arrays go, so no line ever lacks its arrays.
    if moved or is_foreign:
        _write(aside / ORIGINAL_LOG, stored)
        _write(log, _joined(kept))
    for path in calls:
        path.replace(aside / path.name)
    if is_foreign:
        _log.warning(
            "The log was not UTF-8 text. Its readable records stay, and the original is in %s.", printable(aside)
        )
    if moved or calls:
        _log.warning("Updates from %d on were recorded before. Those records are now in %s.", first, printable(aside))


def set_aside_episodes(directory: Path, first: int, rank: int, is_ours: Callable[[int], bool]) -> None:
    """Moves the episodes from the step `first` on into a new folder within that of `rank`."""
    paths = [
        path
        for step, folder in layout.numbered(directory, layout.STEP_FOLDER)
        if step >= first
        for writer, path in layout.numbered(folder / "train", layout.EPISODE_FILE)
        if is_ours(writer)
    ]
    if not paths:
        return
    aside = _new_aside(layout.rank_folder(directory, rank))
    for path in paths:
        target = aside / path.relative_to(directory)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    _log.warning("Steps from %d on were recorded before. Those episodes are now in %s.", first, printable(aside))


def _divide(events: list[_Event], first: int) -> tuple[list[_Event], list[_Event]]:
    """Those before the update `first`, and the rest. An event that is no update goes with the update before it."""
    kept: list[_Event] = []
    moved: list[_Event] = []
    side = kept
    for event in events:
        if layout.stage_of(event) == "update":
            with suppress(ValueError):
                if (update := as_count("update", event.get("update"))) is not None:
                    side = kept if update < first else moved
        side.append(event)
    return kept, moved


def _joined(events: list[_Event]) -> bytes:
    return "".join(json.dumps(event) + "\n" for event in events).encode()


def _write(path: Path, data: bytes) -> None:
    with replacing(path) as stream:
        stream.write(data)


def _new_aside(folder: Path) -> Path:
    aside = next(path for index in itertools.count(1) if not (path := folder / f"superseded_{index}").exists())
    aside.mkdir(parents=True)
    return aside
