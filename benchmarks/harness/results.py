"""What a case measured, and the JSON file that keeps it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

OURS = "rlkernels"
Role = Literal["ours", "rival", "floor"]


@dataclass
class Figures:
    """Of one contender. Without `seconds`, `note` says why."""

    role: Role
    seconds: float | None = None
    n_calls: int = 0
    peak_bytes: int | None = None
    parts: dict[str, float] = field(default_factory=dict)  # seconds spent in named parts of a call
    note: str = ""
    failed: bool = False


@dataclass
class Result:
    label: str
    machine: str
    figures: dict[str, Figures]
    quick: bool = False

    def fastest_rival(self, prefix: str = "") -> str | None:
        """Among those whose name starts with `prefix`. None if there is none, or if one of them failed."""
        rivals = {name: row for name, row in self.figures.items() if row.role == "rival" and name.startswith(prefix)}
        seconds = {name: row.seconds for name, row in rivals.items() if row.seconds}
        if not seconds or any(row.failed for row in rivals.values()):
            return None
        return min(seconds, key=seconds.__getitem__)

    def ratio(self, name: str | None, to: str = OURS) -> float | None:
        """The time of `name` as a multiple of that of `to`."""
        above, below = (self.figures[key].seconds if key in self.figures else None for key in (name, to))
        return above / below if above and below else None


# By key. A key is a table's name, a slash and a name for the case that stays the same in a quick run.
Results = dict[str, Result]


def in_table(results: Results, table: str) -> list[Result]:
    return [result for key, result in results.items() if key.partition("/")[0] == table]


def read(path: Path) -> Results:
    saved = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    return {
        key: Result(**fields | {"figures": {name: Figures(**row) for name, row in fields["figures"].items()}})
        for key, fields in saved.items()
    }


def to_json(results: Results) -> str:
    """One case a line, so that a diff shows which were measured again."""
    lines = (f"{json.dumps(key)}: {json.dumps(asdict(result), ensure_ascii=False)}" for key, result in results.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"
