"""What a user gains, as the README's table."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.harness.markdown import link, table
from benchmarks.harness.results import Result, Results
from benchmarks.harness.section import Sections

_PAGE = "docs/benchmarks.md"


class _Gain(NamedTuple):
    """Over one rival, with a number for each measured case."""

    rival: str
    speeds: list[float]
    memory_percents: list[float]
    token_percents: list[float]  # run, of those given


def _gains(shown: Sections, results: Results) -> Iterator[tuple[str, str, list[_Gain]]]:
    """The work, the title of its section, and the gain over each rival that ran."""
    for file, section in shown.items():
        for headline in section.headlines:
            cases = [result for label, result in results.files.get(file, {}).items() if label in headline.cases]
            gains = [_gain(cases, name, in_prose) for name, in_prose in headline.rivals.items()]
            if gains := [gain for gain in gains if gain.speeds]:
                yield headline.work, section.title, gains


def _gain(cases: list[Result], prefix: str, in_prose: str) -> _Gain:
    pairs = [(own, theirs) for case in cases if (own := case.timed()) and (theirs := case.fastest(prefix))]
    peaks = [(own.peak_bytes, theirs.peak_bytes) for own, theirs in pairs]
    return _Gain(
        in_prose,
        [theirs.seconds / own.seconds for own, theirs in pairs],
        [100 * own / theirs for own, theirs in peaks if own is not None and theirs],
        [
            100 * case.counts["tokens run"] / case.counts["tokens given"]
            for case in cases
            if "tokens given" in case.counts
        ],
    )


def _span(numbers: list[float], decimals: int, unit: str) -> str:
    ends = dict.fromkeys(f"{number:.{decimals}f}" for number in (min(numbers), max(numbers))) if numbers else ()
    return "–".join(ends) + unit if ends else ""


def readme_table(shown: Sections, results: Results) -> str:
    rows = []
    for work, title, gains in _gains(shown, results):
        cells = [(gain.rival, _span(gain.speeds, 1, "×"), _span(gain.memory_percents, 0, "%")) for gain in gains]
        tokens = _span(gains[0].token_percents, 0, "%")
        rows.append([link(work, title, _PAGE), *map("<br>".join, zip(*cells, strict=True)), tokens])
    if not rows:
        return "Not measured."
    cases = (case for file in shown if shown[file].headlines for case in results.files.get(file, {}).values())
    machines = dict.fromkeys(case.machine.partition(";")[0] for case in cases if case.figures)
    header = ["Work", "Compared with", "Speed-up", "Our memory, of theirs", "Tokens run, of those given"]
    return table(header, rows) + f"\n\nMeasured on {' and on '.join(machines)}."
