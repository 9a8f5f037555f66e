"""Reads JSON and JSON Lines as editors and other programs save them."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rlkernels._checks import as_count, brief
from rlkernels._files.errors import InputError, naming
from rlkernels._files.paths import file_size

# Not strict: a raw tab or line break inside a string is read as itself.
_DECODER = json.JSONDecoder(strict=False)
# Joined files keep their byte-order marks, and some editors end a file with Ctrl-Z.
_BLANK = "\ufeff\x1a \t\r\n"
_BREAK = r"(?:\r\n|\r|\n)"
# NUL bytes where a crash lost the text, or an object that a formatter has spread over indented lines, or else one line.
_RECORD = re.compile(
    rf"\x00+{_BREAK}?|"
    rf"\ufeff?\{{[ \t]*{_BREAK}(?:[ \t][^\r\n]*+{_BREAK}|[\r\n])++\}}[^\r\n]*{_BREAK}?|[^\r\n]+{_BREAK}?|{_BREAK}"
)
_AFTER_ARRAY = re.compile(r"(?<=[\r\n])\ufeff?\{|\Z")


class Record(NamedTuple):
    place: str  # such as "line 3", or "item 0" of an array
    text: str
    damage: str | None = None  # of a whole array, which its first lines alone would not show

    def parse(self) -> dict[str, Any]:
        if self.damage:
            raise ValueError(self.damage)
        return parse_object(self.text)


def read_object(path: Path, limit: int) -> dict[str, Any]:
    """The JSON object in a file of at most `limit` bytes."""
    text = decode(read_bytes(path, limit))
    with naming(path):
        return parse_object(text)


def read_records(path: Path, limit: int) -> Iterator[Record]:
    """The records of JSON Lines, indented or not, or of a JSON array, in a file of at most `limit` bytes.

    They are left unparsed, so that the caller decides whether a damaged one is skipped or ends the reading.
    """
    return split_records(decode(read_bytes(path, limit)))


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


def decode(data: bytes) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark. A byte of another encoding becomes one U+FFFD."""
    # NUL bytes before UTF-8, as a crash leaves them, would pass for the start of UTF-16 or UTF-32.
    is_utf8 = json.detect_encoding(data.lstrip(b"\0").ljust(4)).startswith("utf-8")
    return data.decode("utf-8-sig" if is_utf8 else json.detect_encoding(data), errors="replace")


def split_records(text: str) -> Iterator[Record]:
    start, end = len(text) - len(text.lstrip(_BLANK)), 0
    if text.startswith("[", start):
        try:
            items, end = _DECODER.raw_decode(text, start)
            yield from (Record(f"item {index}", json.dumps(item) + "\n") for index, item in enumerate(items))
        except json.JSONDecodeError as error:
            if _count_breaks(text[start : error.pos]):  # or else it is one bad line, like any other
                end = next(_AFTER_ARRAY.finditer(text, start)).start()
                column = error.pos - max(text.rfind(mark, 0, error.pos) for mark in "\r\n") - 1
                yield Record(f"line {1 + _count_breaks(text[: error.pos])}", text[:end], _damage(error, column))
        except (ValueError, RecursionError):
            pass  # it is reported line by line
    line = 1 + _count_breaks(text[:end])
    for match in _RECORD.finditer(text, end):
        if match[0].strip(_BLANK):
            yield Record(f"line {line}", match[0])
        line += _count_breaks(match[0])


def parse_object(text: str) -> dict[str, Any]:
    """Raises a ValueError that gives the cause in a few words."""
    text = text.strip(_BLANK)
    if not text:
        raise ValueError("empty")
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(_damage(error, error.pos)) from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("not a JSON object")
    return value


def strict_json(value: Any) -> Any:
    """Python writes NaN and Infinity, which other JSON readers refuse. They become null."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _damage(error: json.JSONDecodeError, character: int) -> str:
    if "\0\0" in error.doc or error.doc.startswith("\0"):
        return "NUL bytes in place of text, as a crash leaves them"
    return f"cut off or not JSON ({error.msg.removesuffix(' at')} at character {character})"


def _count_breaks(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")
