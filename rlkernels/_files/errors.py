"""The error that a user can correct, and the phrases that messages share."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby


class InputError(ValueError):
    """A file or option that the user can correct. The command line prints it without a traceback."""


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Turns the error of a bad value into an `InputError` that begins with `place`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InputError(f"{place}: {error}") from None


def printable(text: object) -> str:
    """Escapes what a terminal would obey, or could not encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    visible = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
    return visible.encode(encoding, "backslashreplace").decode(encoding)


def ranges(numbers: Iterable[int]) -> str:
    """Rising numbers as "1-4, 7, 9-10"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
