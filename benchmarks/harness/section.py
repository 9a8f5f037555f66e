"""What a benchmark file declares as its `SECTION`: its text, its targets and its headlines. Cases go by their label."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from benchmarks.harness.results import Result, Value, ratio

MET, AIM_MISSED, MISSED = "met", "met; **aim missed**", "**missed**"


class Measure(NamedTuple):
    """Of our first contender, or of the one that is named by `of`."""

    words: str
    unit: str
    take: Callable[[Result], Value | None]


def speed_over(rivals: str = "", of: str | None = None) -> Measure:
    """Over the fastest contender whose name starts with `rivals`."""
    words = _of(of, f"speed over {rivals or 'the fastest rival'}")
    return Measure(words, "×", lambda result: ratio(result.fastest(rivals), result.timed(of)))


def time_over(other: str, of: str | None = None) -> Measure:
    def take(result: Result) -> Value | None:
        return None if result.is_beaten(other) else ratio(result.timed(of), result.timed(other))

    return Measure(_of(of, f"time over {other.removeprefix('floor: ')}"), "×", take)


def memory_share(rivals: str, of: str | None = None) -> Measure:
    def take(result: Result) -> Value | None:
        own, theirs = result.timed(of), result.fastest(rivals)
        is_known = own and theirs and own.peak_bytes is not None and theirs.peak_bytes
        return Value(100 * own.peak_bytes / theirs.peak_bytes, "%") if is_known else None

    return Measure(_of(of, f"share of the memory of {rivals}"), "%", take)


def megabytes(of: str | None = None) -> Measure:
    def take(result: Result) -> Value | None:
        own = result.timed(of)
        return Value(own.peak_bytes / 1e6, " MB") if own and own.peak_bytes is not None else None

    return Measure(_of(of, "peak memory"), " MB", take)


def milliseconds(of: str | None = None) -> Measure:
    def take(result: Result) -> Value | None:
        own = result.timed(of)
        return own and Value(1e3 * own.seconds, " ms", own.time().spread)

    return Measure(_of(of, "time"), " ms", take)


def counted(name: str, unit: str = "") -> Measure:
    return Measure(name, unit, lambda result: Value(result.counts[name], unit) if name in result.counts else None)


def _of(contender: str | None, words: str) -> str:
    return f"{contender}: {words}" if contender else words


@dataclass(frozen=True)
class Target:
    case: str
    measure: Measure
    _: KW_ONLY
    at_least: float | None = None
    at_most: float | None = None
    aim: float | None = None  # a harder bound beyond the required one

    def __str__(self) -> str:
        return self._bound() + (f", aim {self.aim:g}{self.measure.unit}" if self.aim else "")

    def demand(self, aim: bool = False) -> str:
        """The quantity with its required bound, or else with its aim."""
        return f"{self.measure.words}, {self._bound(aim)}"

    def _bound(self, aim: bool = False) -> str:
        words, required = ("at most", self.at_most) if self.at_least is None else ("at least", self.at_least)
        return f"{words} {self.aim if aim else required:g}{self.measure.unit}"

    def verdict(self, value: Value) -> str:
        sign, bound = (-1, self.at_most) if self.at_least is None else (1, self.at_least)
        if sign * (value.number - bound) < 0:
            return MISSED
        return AIM_MISSED if self.aim and sign * (value.number - self.aim) < 0 else MET


class Headline(NamedTuple):
    """A row of the README's table, and a sentence at the top of the page."""

    cases: Sequence[str]  # the figures span those of them that were measured
    work: str  # the subject of a sentence that goes on with "takes 40% of the time"
    rivals: Mapping[str, str]  # from the start of a contender's name to its name in that sentence


class Section(NamedTuple):
    title: str  # files with the same title share a heading and a table
    text: str  # what a reader needs for the table; the finer points go in the file's docstring
    order: int  # whole steps come first, at about 10; the head is at 30, and the per-token ops are at about 50
    targets: Sequence[Target] = ()
    headlines: Sequence[Headline] = ()


Sections = dict[str, Section]  # by the file's stem
