"""Keeps results in a folder, beside the page that shows them. New results replace those of the same case only."""

import re
from pathlib import Path

from benchmarks.harness import tables, targets
from benchmarks.harness.results import Results, in_table, read, to_json

DOCS = Path(__file__).parents[2] / "docs"
PAGE, DATA, CHART = "benchmarks.md", "benchmarks.json", "benchmarks.png"
_REGION = re.compile(r"(<!-- generated: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def save(folder: Path, new: Results, template: Path = DOCS / PAGE) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    results = read(folder / DATA) | new
    _replace(folder / DATA, to_json(results))
    _replace(folder / PAGE, fill(template.read_text(encoding="utf-8"), results))


def fill(page: str, results: Results) -> str:
    shown = {name for _, name, _ in _REGION.findall(page)}
    if missing := {key.partition("/")[0] for key in results} - shown:
        raise ValueError(f"{PAGE} has no `<!-- generated: NAME -->` region for {', '.join(sorted(missing))}")
    return _REGION.sub(lambda match: f"{match[1]}\n{_region(match[2], results)}\n\n{match[3]}", page)


def _region(name: str, results: Results) -> str:
    machines = list(dict.fromkeys(result.machine for result in results.values()))
    if name == "targets":
        return targets.table(results)
    if name == "machines":
        return "\n".join(f"{number}. {machine}" for number, machine in enumerate(machines, 1))
    shown = in_table(results, name)
    if not shown:
        return "Not measured."
    paragraphs = [(tables.listing if name == "avx2" else tables.grid)(shown)]
    if len(machines) > 1:
        for number, machine in enumerate(machines, 1):
            if labels := [result.label for result in shown if result.machine == machine]:
                paragraphs.append(
                    f"Machine {number}" + (f": {'; '.join(labels)}." if len(labels) < len(shown) else ".")
                )
    if any(result.quick for result in shown):
        paragraphs.append("**From a quick run at tiny sizes: these figures mean nothing.**")
    return "\n\n".join(paragraphs)


def _replace(path: Path, text: str) -> None:
    """In one step, so that a run which is killed leaves the last complete version."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
