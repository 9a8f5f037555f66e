"""Fills the generated regions of the page and of the README. As a program, it does so from the saved results."""

import importlib
import inspect
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from benchmarks.harness import headlines
from benchmarks.harness.markdown import table
from benchmarks.harness.results import Result, Results, ratio, read
from benchmarks.harness.section import Sections

ROOT = Path(__file__).parents[2]
DOCS, README, PAGE = ROOT / "docs", ROOT / "README.md", "benchmarks.md"
_REGION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def sections(files: Iterable[str]) -> Sections:
    found = {file: importlib.import_module(f"benchmarks.{file}").SECTION for file in sorted(files)}
    return dict(sorted(found.items(), key=lambda item: item[1].order))


def shown_in(folder: Path, results: Results) -> Sections:
    """The published page has the manual's sections, and any other page those that were run."""
    if folder != DOCS:
        return sections(results.files)
    found = sections(path.stem for path in ROOT.glob("benchmarks/test_*.py"))
    return {file: section for file, section in found.items() if section.is_in_manual}


def write(folder: Path) -> Path:
    results = read(folder)
    shown = shown_in(folder, results)
    for template, path in [(DOCS / PAGE, folder / PAGE), (README, README)][: 1 + (folder == DOCS)]:
        path.write_text(fill(template.read_text(encoding="utf-8"), shown, results), encoding="utf-8")
    return folder / PAGE


def fill(text: str, shown: Sections, results: Results) -> str:
    regions = {"machines": _machines, "headlines": headlines.readme_table, "sections": _sections}
    return _REGION.sub(lambda match: f"{match[1]}\n{regions[match[2]](shown, results)}\n\n{match[3]}", text)


def _sections(shown: Sections, results: Results) -> str:
    texts, cases = defaultdict(list), defaultdict(dict)
    for file, section in shown.items():
        texts[section.title].append(inspect.cleandoc(section.text))
        cases[section.title] |= results.files.get(file, {})
    blocks = []
    for title, paragraphs in texts.items():
        blocks += [f"## {title}", *paragraphs, _table(cases[title])]
        blocks += _not_measured(cases[title])
    return "\n\n".join(blocks)


def _machines(shown: Sections, results: Results) -> str:
    """The machine of most cases, and then each other with its sections, or with its cases where a section is mixed."""
    cases = [
        (case.machine, section.title, label)
        for file, section in shown.items()
        for label, case in results.files.get(file, {}).items()
        if case.figures
    ]
    lines = ["**This was a quick run at tiny sizes, so its figures mean nothing.**"] * results.quick
    for index, (machine, _) in enumerate(Counter(machine for machine, *_ in cases).most_common()):
        mixed = {title for other, title, _ in cases if other != machine}
        names = dict.fromkeys(label if title in mixed else title for own, title, label in cases if own == machine)
        lines.append(f"Measured on {machine}" + (f": {'; '.join(names)}." if index else "."))
    return "\n\n".join(lines)


def _not_measured(cases: dict[str, Result]) -> list[str]:
    reasons = dict.fromkeys(case.note for case in cases.values() if not case.figures)
    return [f"Some cases were not run, because {', or because '.join(reasons)}."] if reasons else []


def _table(cases: dict[str, Result]) -> str:
    roles = {name: row.role for result in cases.values() for name, row in result.figures.items()}
    if not roles:
        return "Not measured."
    names = sorted(roles, key=lambda name: roles[name] == "floor")
    counted = list(dict.fromkeys(name for result in cases.values() for name in result.counts))
    lines = [["", *(name.replace("floor: ", "our time over ") for name in names), *counted]]
    for label, case in cases.items():
        if case.figures:
            counts = (_count(case.counts[name]) if name in case.counts else "" for name in counted)
            lines.append([label, *(_cell(case, name) for name in names), *counts])
    header, *rows = zip(*lines, strict=True) if len(lines) <= len(names) else lines  # the fewer go across
    return table(header, rows)


def _count(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"


def _cell(result: Result, name: str) -> str:
    if not (row := result.timed(name)):
        return result.figures[name].note if name in result.figures else ""
    if row.role == "floor":
        return "**beaten, so no floor**" if result.is_beaten(name) else str(ratio(result.timed(), row))
    time = f"**{row.time()}**" if row.role == "ours" else str(ratio(row, result.timed()))
    if row.peak_bytes is None:
        return time
    return f"{time}, " + (f"{row.peak_bytes / 1e6:,.0f} MB" if row.peak_bytes >= 1e6 else "under 1 MB")


if __name__ == "__main__":
    print(f"Wrote {write(Path(sys.argv[1]).resolve() if sys.argv[1:] else DOCS)}")
