"""What a benchmark file declares as its `SECTION`: its text and its headlines. Cases go by their label."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Headline(NamedTuple):
    """A row of the README's table, and a sentence at the top of the page."""

    cases: Sequence[str]  # the figures span those of them that were measured
    work: str  # the subject of a sentence that goes on with "takes 40% of the time"
    rivals: Mapping[str, str]  # from the start of a contender's name to its name in that sentence


class Section(NamedTuple):
    title: str  # files with the same title share a heading and a table
    text: str  # what a reader needs for the table; the finer points go in the file's docstring
    order: int  # whole steps come first, at about 10; the head is at 30, and the per-token ops are at about 50
    headlines: Sequence[Headline] = ()
    is_in_manual: bool = True  # or else only on the page of a run with `--report-dir`


Sections = dict[str, Section]  # by the file's stem
