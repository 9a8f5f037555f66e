"""What a user gains, as the sentences that open the page and as the README's table."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.harness.markdown import link, table
from benchmarks.harness.results import Results
from benchmarks.harness.section import Sections, memory_share, speed_over
from benchmarks.harness.verdicts import tally

_PAGE = "docs/benchmarks.md"


class _Gain(NamedTuple):
    """Over one rival, with a number for each measured case."""

    rival: str
    speeds: list[float]
    memory_percents: list[float]


def _gains(shown: Sections, results: Results) -> Iterator[tuple[str, str, list[_Gain]]]:
    """The work, the title of its section, and the gain over each rival that ran."""
    for file, section in shown.items():
        for headline in section.headlines:
            cases = [result for label, result in results.files.get(file, {}).items() if label in headline.cases]
            gains = []
            for name, in_prose in headline.rivals.items():
                speeds, memory = (
                    [value.number for value in map(measure(name).take, cases) if value]
                    for measure in (speed_over, memory_share)
                )
                gains += [_Gain(in_prose, speeds, memory)] if speeds else []
            if gains:
                yield headline.work, section.title, gains


def _span(numbers: list[float], decimals: int, unit: str) -> str:
    ends = dict.fromkeys(f"{number:.{decimals}f}" for number in (min(numbers), max(numbers))) if numbers else ()
    return "–".join(ends) + unit if ends else ""


def sentences(shown: Sections, results: Results) -> str:
    def time(gain: _Gain) -> str:
        return f"{_span([100 / speed for speed in gain.speeds], 0, '%')} of the time"

    items = []
    for work, title, (first, *others) in _gains(shown, results):
        memory = f" and {_span(first.memory_percents, 0, '%')} of the memory" if first.memory_percents else ""
        more = "".join(f" It takes {time(gain)} of {gain.rival}." for gain in others)
        items.append(f"- {link(work, title)} takes {time(first)}{memory} that {first.rival} needs.{more}")
    machine = f"The machine was {results.machine}.\n" if results.files else ""
    return "\n".join([*items, "", machine + tally(shown, results)]).strip()


def readme_table(shown: Sections, results: Results) -> str:
    rows = []
    for work, title, gains in _gains(shown, results):
        cells = [(gain.rival, _span(gain.speeds, 1, "×"), _span(gain.memory_percents, 0, "%")) for gain in gains]
        rows.append([link(work, title, _PAGE), *map("<br>".join, zip(*cells, strict=True))])
    if not rows:
        return "Not measured."
    caption = (
        f"The machine was {results.machine.partition(';')[0]}. The model has 135M parameters, and generation is not "
        "timed.\nOn a CPU, TRL and verl lack their GPU kernels, which adds to our lead. "
        f"The benchmarks also list {link('the targets that we miss', 'Targets', _PAGE)}."
    )
    return table(["Work", "Compared with", "Speed-up", "Our memory, as a share of theirs"], rows) + f"\n\n{caption}"
