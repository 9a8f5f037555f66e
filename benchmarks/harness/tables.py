"""Results as Markdown tables, and as lines for a terminal."""

from collections.abc import Iterable, Sequence

from benchmarks.harness.results import OURS, Result


def significant(value: float) -> str:
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{significant(scale * seconds)} {unit}"


def megabytes(n_bytes: float) -> str:
    return f"{n_bytes / 1e6:,.0f} MB" if n_bytes >= 1e6 else "under 1 MB"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def grid(results: Sequence[Result]) -> str:
    """Cases against contenders, with whichever are fewer across the top."""
    names = list(dict.fromkeys(name for result in results for name in result.figures))
    lines = [["", *names]]
    lines += [[result.label, *("<br>".join(_cell(result, name)) for name in names)] for result in results]
    header, *rows = zip(*lines, strict=True) if len(results) < len(names) else lines
    return markdown(header, rows)


def listing(results: Sequence[Result]) -> str:
    """For cases that have few contenders in common."""

    def column(result: Result, role: str) -> str:
        names = (name for name, row in result.figures.items() if row.role == role)
        return "<br>".join(f"{name}: {_cell(result, name)[0]}" for name in names)

    rows = ([result.label, column(result, "ours"), column(result, "rival")] for result in results)
    return markdown(["", "Ours", "Rivals"], rows)


def plain_text(result: Result) -> str:
    lines = [result.label]
    for name, row in result.figures.items():
        calls = [f"calls: {row.n_calls}"] if row.n_calls else []
        lines.append(f"  {name:<34} " + ", ".join(_cell(result, name) + calls).replace("**", ""))
    return "\n".join(lines)


def _cell(result: Result, name: str) -> list[str]:
    row = result.figures.get(name)
    if row is None or row.seconds is None:
        return [row.note if row else ""]
    time = duration(row.seconds)
    if row.role == "floor":
        own = (other for other, figures in result.figures.items() if figures.role == "ours" and figures.seconds)
        return [time, *(f"{other} takes {significant(result.ratio(other, to=name))}×" for other in own)]
    lines = [f"**{time}**" if row.role == "ours" else f"{time} ({significant(result.ratio(name, to=OURS))}×)"]
    if row.peak_bytes is not None:
        lines.append(megabytes(row.peak_bytes))
    shares = ((part, seconds, 100 * seconds / row.seconds) for part, seconds in row.parts.items())
    return lines + [f"{part} {duration(seconds)} ({significant(share)}%)" for part, seconds, share in shares]
