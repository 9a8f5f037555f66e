"""Reads JSON and JSON Lines as editors and other programs save them, and writes JSON."""

import io
import json
import math
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from rlkernels._checks import as_count, brief
from rlkernels._files.errors import InputError, naming
from rlkernels._files.paths import file_size, replacing

# Not strict: a raw tab or line break inside a string is read as itself.
_DECODER = json.JSONDecoder(strict=False)
# Joined files keep their byte-order marks, and some editors end a file with Ctrl-Z.
_CONTENT = re.compile(r"[^\s\ufeff\x1a]")
# A line that is indented or closes a bracket belongs to the record before it.
_NEXT_RECORD = re.compile(r"\n(?![\s\]}])")


class Record(NamedTuple):
    place: str  # such as "line 3", or "item 0" of an array
    value: Any
    damage: str | None = None

    def fields(self) -> dict[str, Any]:
        """Raises a ValueError that gives the cause in a few words."""
        if self.damage or not isinstance(self.value, dict):
            raise ValueError(self.damage or "not a JSON object")
        return self.value


def read_object(path: Path, limit: int) -> dict[str, Any]:
    """The JSON object in a file of at most `limit` bytes."""
    records = list(islice(parse_records(read_bytes(path, limit), unpack=False), 2))
    with naming(path):
        objects = [record.fields() for record in records]
        if len(objects) != 1:
            raise ValueError("more than one JSON object" if objects else "empty")
    return objects[0]


def read_records(path: Path, limit: int) -> Iterator[Record]:
    """The records of JSON Lines, indented or not, or of a JSON array, in a file of at most `limit` bytes.

    The caller decides whether a damaged one is skipped or ends the reading.
    """
    return parse_records(read_bytes(path, limit))


def parse_records(data: bytes, *, unpack: bool = True) -> Iterator[Record]:
    """`unpack` makes a record of each item of an array that opens the file."""
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()
    start, end, line = 0, 0, 1
    while (following := _search(_CONTENT, text, end)) < len(text):
        line += text.count("\n", start, following)
        start = following
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            end = _search(_NEXT_RECORD, text, start)
            yield Record(f"line {line}", None, f"cut off or not JSON ({error})")
        else:
            if unpack and isinstance(value, list):
                yield from (Record(f"item {index}", item) for index, item in enumerate(value))
            else:
                yield Record(f"line {line}", value)
        unpack = False


def _search(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.search(text, start)
    return match.start() if match else len(text)


def check_version(values: Mapping[str, Any], key: str, newest: int, *, default: int | None = None) -> None:
    """Refuses a file whose format this release does not know. `default` is the version of one that states none."""
    stated = as_count(key, values.get(key))
    if not (version := default if stated is None else stated):
        raise ValueError(f"{key} must be {newest}; got {brief(values.get(key))}")
    if version > newest:
        raise ValueError(
            f"format version {brief(version)}, from a newer rlkernels than this one, which knows version {newest}; "
            "upgrade rlkernels"
        )


def read_bytes(path: Path, limit: int) -> bytes:
    if (size := file_size(path)) > limit:
        raise InputError(f"{path}: {size:,} bytes; the limit is {limit // 2**20} MiB")
    return path.read_bytes()


def strict_json(value: Any) -> Any:
    """Python writes NaN and Infinity, which other JSON readers refuse. They become null."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_object(path: Path, values: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as stream:
        stream.write(json.dumps(values, indent=1, allow_nan=False).encode() + b"\n")
