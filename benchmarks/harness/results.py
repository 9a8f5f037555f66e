"""What was measured, and the JSON file that gathers it from several runs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

OURS = "rlkernels"
FILE = "benchmarks.json"
Role = Literal["ours", "rival", "floor"]


class Value(NamedTuple):
    number: float
    unit: str
    spread: float | None = None  # to either side, as a share of the number

    def __str__(self) -> str:
        decimals = 0 if self.number >= 99.95 else 1 if self.number >= 9.995 else 2
        spread = "" if self.spread is None else f" ±{self.spread:.{int(self.spread < 0.0095)}%}"
        return f"{self.number:,.{decimals}f}{self.unit}{spread}"


@dataclass
class Figures:
    """Of one contender. Without `seconds`, which is the median, `note` says why."""

    role: Role
    seconds: float = 0
    iqr: float = 0
    fastest: float = 0
    calls: int = 0
    peak_bytes: int | None = None
    note: str = ""
    failed: bool = False

    def time(self) -> Value:
        scale, unit = (1, " s") if self.seconds >= 1 else (1e3, " ms") if self.seconds >= 1e-3 else (1e6, " µs")
        return Value(scale * self.seconds, unit, self.iqr / 2 / self.seconds)


@dataclass
class Result:
    """Of one case in one run. The first figures are ours; without any, `note` says why."""

    figures: dict[str, Figures] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    note: str = ""
    machine: str = ""

    def timed(self, name: str | None = None) -> Figures | None:
        """The figures of `name`, or else our first, if that contender ran."""
        row = self.figures.get(name or next(iter(self.figures), ""))
        return row if row and row.seconds else None

    def fastest(self, prefix: str) -> Figures | None:
        """Of those whose name starts with `prefix`. None if one of them failed."""
        rows = [row for name, row in self.figures.items() if name.startswith(prefix)]
        timed = [] if any(row.failed for row in rows) else [row for row in rows if row.seconds]
        return min(timed, key=lambda row: row.seconds, default=None)

    def is_beaten(self, name: str) -> bool:
        """Whether `name` is a floor whose fastest call is slower than another contender's median."""
        row, others = self.timed(name), (other for other in self.figures.values() if other.role != "floor")
        return bool(row) and row.role == "floor" and any(0 < other.seconds < row.fastest for other in others)


def ratio(above: Figures, below: Figures) -> Value:
    return Value(above.seconds / below.seconds, "×", above.time().spread + below.time().spread)


@dataclass
class Results:
    quick: bool = False
    files: dict[str, dict[str, Result]] = field(default_factory=dict)  # by the file's stem, then by the case's label


def read(folder: Path) -> Results:
    if not (folder / FILE).exists():
        return Results()
    results = Results(**json.loads((folder / FILE).read_bytes()))
    for cases in results.files.values():
        for label, case in cases.items():
            figures = {name: Figures(**row) for name, row in case.pop("figures").items()}
            cases[label] = Result(figures, **case)
    return results


def can_join(folder: Path, new: Results) -> bool:
    saved = read(folder)
    return not saved.files or saved.quick == new.quick


def save(folder: Path, new: Results) -> None:
    """Replaces whole cases, so that each ratio is of one run, and in one step, so that a killed run harms nothing."""
    files = read(folder).files
    files |= {file: files.get(file, {}) | cases for file, cases in new.files.items()}
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{FILE}.partial"
    partial.write_text(json.dumps(asdict(Results(new.quick, files)), indent=1) + "\n")
    partial.replace(folder / FILE)
