"""The chart: each rival's time as a multiple of ours, and its memory beside ours."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from benchmarks.harness.results import OURS, Result, Results
from benchmarks.harness.tables import duration, significant

_TABLES = ("loss", "mask", "drift", "topk", "logprobs", "logits-to-loss", "head", "trl", "serving")
# By the start of a contender's name. The colours are Okabe and Ito's, and the shapes tell them apart in grey.
_STYLES = {
    "eager": ("eager torch", "#999999", "o"),
    "full logits": ("eager torch", "#999999", "o"),
    "compiled": ("torch.compile", "#E69F00", "s"),
    "verl": ("verl", "#009E73", "^"),
    "TRL": ("TRL", "#CC79A7", "v"),
    "Liger": ("Liger", "#D55E00", "P"),
    "NumPy": ("NumPy", "#56B4E9", "X"),
    OURS: (OURS, "#0072B2", "D"),
}
_LEAST_MEGABYTES = 1


def draw(results: Results, path: Path) -> None:
    """Shows the usual sizes; the tables have the rest."""
    keys = [key for table in _TABLES for key in results if key.startswith(f"{table}/") and "tenfold" not in key]
    shown = [results[key] for key in keys]
    rows = [(result, name) for result in shown for name, row in result.figures.items() if row.role == "ours"]
    figure = Figure(figsize=(12.5, 1.9 + 0.3 * len(rows)), layout="constrained")
    time, memory = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for position, row in enumerate(rows):
        _draw_row(time, memory, position, *row)

    time.axvline(1, color=_STYLES[OURS][1], linewidth=1.2)
    time.set_yticks(range(len(rows)), [_label(*row) for row in rows])
    time.set_ylim(max(len(rows), 1) - 0.5, -0.5)
    _style(time, "A rival's time as a multiple of ours (right of the line, we are faster)", (1, 2, 5), "×")
    _style(memory, f"Peak memory in MB (less is drawn at {_LEAST_MEGABYTES})", (1,), "")
    time.annotate("fastest\nrival", (1.02, 1), xycoords="axes fraction", va="bottom", fontsize=9)
    styles = dict.fromkeys(_STYLES.values())
    handles = [Line2D([], [], label=name, color=color, marker=marker, ls="") for name, color, marker in styles]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    hardware = " and ".join(dict.fromkeys(result.machine.partition(";")[0] for result in shown))
    warning = ". A quick run at tiny sizes: the figures mean nothing" if any(row.quick for row in shown) else ""
    figure.supxlabel(
        f"{hardware}{warning}. Each row names our median time. Of several forms of one rival, the fastest is shown.",
        fontsize=9,
    )
    figure.savefig(path, dpi=130)


def _label(result: Result, own: str) -> str:
    work = result.label if own == OURS else f"the same,{own.removeprefix(OURS)}"
    return f"{work}: {duration(result.figures[own].seconds)}"


def _draw_row(time: Axes, memory: Axes, position: int, result: Result, own: str) -> None:
    for prefix, (_, color, marker) in _STYLES.items():
        name = own if prefix == OURS else result.fastest_rival(prefix)
        if name is None:
            continue
        if name != own:
            time.plot(result.ratio(name, to=own), position, marker, color=color, markersize=7)
        if (peak := result.figures[name].peak_bytes) is not None:
            memory.plot(max(peak / 1e6, _LEAST_MEGABYTES), position, marker, color=color, markersize=7)
    if ratio := result.ratio(result.fastest_rival(), to=own):
        time.text(1.02, position, f"{significant(ratio)}×", transform=time.get_yaxis_transform(), va="center")
    if position % 2 == 0:
        for axes in (time, memory):
            axes.axhspan(position - 0.5, position + 0.5, color="#F3F3F3", linewidth=0, zorder=0)


def _style(axes: Axes, label: str, steps: tuple[int, ...], unit: str) -> None:
    axes.set(xscale="log", xlabel=label, axisbelow=True)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}{unit}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="x", color="#DDDDDD")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
