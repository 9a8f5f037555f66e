"""The reports' figures. matplotlib is imported on first use, and pyplot never, so no display is needed."""

import math
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rlkernels._files.errors import counted
from rlkernels._files.extras import require
from rlkernels.diagnostics.symptoms import label, marker_key
from rlkernels.diagnostics.trajectories import TrajectoryReport

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay distinct under colour blindness.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_GUIDE: dict[str, Any] = {"color": "#444444", "linestyle": "--", "linewidth": 1.1}
_MAX_MARKERS = 60
_DPI = 150

_DRIFT_PANELS = (
    ("policy_drift_abs_p_q90", "Drift, 90th percentile", "|p − q|"),
    ("policy_drift_abs_p_max", "Drift, maximum", "|p − q|"),
    ("dppo_masked_token_fraction", "Masked by DPPO", "Share of tokens"),
    ("ppo_clip_fraction", "Clipped by PPO's rule", "Share of tokens"),
)
_SYMPTOM_PANELS = {
    "tool_call": "Tool calls in the final message",
    "truncated_think": "Truncated thinking",
    "endoftext": "End-of-text leaks",
    "repetitive": "Repetitive messages",
}


def plot_drift(analysis: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Draws the result of `analyze_drift`: drift and masked fractions by update, one line an epoch.

    A panel that would be flat at zero is left out. If all would be, the first stays.
    """
    updates, epochs = analysis["updates"], analysis["epochs"]
    n_tokens = sum(row["n_loss_tokens"] for row in updates)
    title = f"Policy drift and the trust region: {counted(len(updates), 'update')}, {counted(n_tokens, 'token')}"
    shown = [panel for panel in _DRIFT_PANELS if any(row[panel[0]] for row in updates)] or [_DRIFT_PANELS[0]]
    figure, panels = _grid(title, "Update", [row["update"] for row in updates], len(shown))
    n_drifts = sum(panel in _DRIFT_PANELS[:2] for panel in shown)

    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.ticker import MaxNLocator

    many = len(epochs) > len(_COLOURS)
    scale = ScalarMappable(Normalize(epochs[0], epochs[-1]), "viridis")
    colours = scale.to_rgba(np.array(epochs)) if many else _COLOURS
    by_epoch: dict[int, list[dict[str, Any]]] = {epoch: [] for epoch in epochs}
    for row in updates:
        by_epoch[row["epoch"]].append(row)
    for axes, (key, heading, unit) in zip(panels, shown, strict=True):
        _label(axes, heading, unit)
        for index, (epoch, rows) in enumerate(by_epoch.items()):
            name = None if many else f"Epoch {epoch}"
            _line(axes, [row["update"] for row in rows], (row[key] for row in rows), colours[index], name)

    # Only the total-variation δ is in the units of the drift.
    deltas = [float(row["dppo"]["delta"]) if row["dppo"]["metric"] == "tv" else math.inf for row in updates]
    for axes in panels[:n_drifts]:
        if len(set(deltas)) > 1:
            axes.plot([row["update"] for row in updates], deltas, drawstyle="steps-mid", label="δ", **_GUIDE)
        elif deltas[0] < 1:
            axes.axhline(deltas[0], label=f"δ = {deltas[0]:g}", **_GUIDE)
        _from_zero(axes, axes.get_ylim()[1] if axes.dataLim.y1 > 0 else 0.01)
    top = max(row[key] or 0.0 for row in updates for key, _, _ in _DRIFT_PANELS[2:])
    for axes in panels[n_drifts:]:
        _from_zero(axes, top or 0.01)
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    if starts := [row["began_at_update"] for row in analysis.get("epoch_checks", ()) if row["passed"] is False]:
        for axes in panels:
            axes.axvline(float(min(starts)), label=f"Onset: update {min(starts)}", color="black", linestyle=":")
    if many:
        figure.colorbar(scale, ax=panels, label="Epoch", shrink=0.6, ticks=MaxNLocator(integer=True))
    _save(figure, panels[:1], path)


def plot_trajectories(report: TrajectoryReport, path: str | os.PathLike[str]) -> None:
    """Draws the result of `analyze_trajectories`: each symptom that occurs, and reward with length, by step."""
    rows = report.steps
    steps = [float(row.step) for row in rows]
    n_episodes = sum(row.total_files for row in rows)
    headings = _SYMPTOM_PANELS | {key: "Final " + label(key) for key in map(marker_key, rows[0].markers)}
    by_step = [row.percentages() for row in rows]
    shown = {heading: [shares[key] for shares in by_step if key in shares] for key, heading in headings.items()}
    shown = {heading: shares for heading, shares in shown.items() if any(shares)}
    figure, panels = _grid(
        f"Episodes over training: {counted(len(rows), 'step')}, {counted(n_episodes, 'episode')}",
        "Training step",
        steps,
        len(shown) + 1,
    )

    from matplotlib.ticker import PercentFormatter

    for axes, (heading, shares) in zip(panels, shown.items(), strict=False):
        _label(axes, heading, "Share of episodes")
        _line(axes, steps, shares, _COLOURS[1])
        _from_zero(axes, max(10.0, *map(max, shown.values())))
        axes.yaxis.set_major_formatter(PercentFormatter(decimals=0))

    reward = panels[-1]
    _label(reward, "Reward and length", "Reward")
    _line(reward, steps, (row.avg_reward for row in rows), _COLOURS[0], "Mean reward")
    lowest, highest = _gaps(row.min_reward for row in rows), _gaps(row.max_reward for row in rows)
    reward.fill_between(steps, lowest, highest, color=_COLOURS[0], alpha=0.12, linewidth=0, label="Reward, min to max")
    with_legend = [reward]
    unit, lengths = "tokens", [row.avg_tokens for row in rows]
    if not any(lengths):
        unit, lengths = "characters", [row.avg_characters for row in rows]
    if any(lengths):
        tokens = reward.twinx()
        _line(tokens, steps, lengths, _COLOURS[2], f"Mean {unit}", marker="s")
        _from_zero(tokens, max(length or 0.0 for length in lengths))
        tokens.set_ylabel(f"{unit.capitalize()} per episode", color=_COLOURS[2])
        tokens.spines["top"].set_visible(False)
        reward.yaxis.label.set_color(_COLOURS[0])
        with_legend.append(tokens)
    if report.onset:
        for axes in panels:
            axes.axvline(float(report.onset.step), label=f"Onset: step {report.onset.step}", **_GUIDE)
    _save(figure, with_legend, path)


def _grid(title: str, unit: str, positions: Sequence[float], n_panels: int) -> tuple["Figure", list["Axes"]]:
    require("matplotlib")
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine
    from matplotlib.ticker import MaxNLocator

    n_rows = math.ceil(n_panels / 2)
    figure = Figure(figsize=(11, 1.2 + 3 * n_rows), layout=ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.1))
    figure.suptitle(title, fontsize=14, fontweight="bold")
    grid = figure.add_gridspec(n_rows, 2)
    # An odd last panel takes its whole row.
    panels = [figure.add_subplot(grid[index]) for index in range(n_panels - 1)]
    panels.append(figure.add_subplot(grid[-1, :] if n_panels % 2 else grid[-1, 1]))
    margin = max(0.5, 0.03 * (positions[-1] - positions[0]))
    for axes in panels:
        axes.set_xlabel(unit)
        axes.set_xlim(positions[0] - margin, positions[-1] + margin)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.locator_params(axis="y", steps=[1, 2, 5, 10])
        axes.grid(color="#E4E4E4", linewidth=0.7)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _label(axes: "Axes", heading: str, unit: str) -> None:
    axes.set_title(heading, loc="left", fontsize=11.5, parse_math=False)
    axes.set_ylabel(unit)


def _gaps(values: Iterable[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]


def _line(
    axes: "Axes",
    x: Sequence[float],
    y: Iterable[float | None],
    colour: Any,
    name: str | None = None,
    marker: str = "o",
) -> None:
    width, marker = (1.8, marker) if len(x) <= _MAX_MARKERS else (0.9, "")
    axes.plot(x, _gaps(y), color=colour, label=name, linewidth=width, marker=marker, markersize=4.5)


def _from_zero(axes: "Axes", top: float) -> None:
    """A little room below zero keeps a flat line off the axis."""
    axes.set_ylim(-0.03 * top, 1.06 * top)


def _save(figure: "Figure", with_legend: Sequence["Axes"], path: str | os.PathLike[str]) -> None:
    handles = [handle for axes in with_legend for handle in axes.get_legend_handles_labels()[0]]
    if handles:
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=_DPI)
