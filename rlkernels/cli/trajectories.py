"""Look for collapse in a run's episodes, and for the step where it starts."""

import argparse
from functools import partial
from operator import attrgetter
from pathlib import Path

from rich.console import Console
from rich.text import Text

from rlkernels.cli import terminal
from rlkernels.cli.terminal import make_table, number, section
from rlkernels.diagnostics.episodes import SYMPTOMS
from rlkernels.diagnostics.plots import plot_trajectories
from rlkernels.diagnostics.trajectories import ALARMS, Summary, TrajectoryReport, analyze_trajectories
from rlkernels.diagnostics.wording import counted, ranges

_RATE_HEADERS = {
    "tool_call_pct": "Tool\ncall",
    "truncated_think_pct": "Cut\nthink",
    "endoftext_pct": "EOT\nleak",
    "empty_parsed_pct": "Empty",
    "very_short_pct": "Very\nshort",
    "im_end_pct": "Has\nim_end",
}
_CHANGES = {
    **{symptom: f"a rise in {label}" for symptom, label in SYMPTOMS.items()},
    "malformed": "a rise in malformed final messages",
    "reward": "a fall in reward",
}
_ADVICE = {
    "tool_call": "Penalise a tool call as the final message, and check the limit on turns.",
    "truncated_think": "Raise the token limit, or penalise completions that reach it.",
    "endoftext": "Check that the stop tokens and the chat template match the tokenizer.",
}
_GENERAL_ADVICE = "Lower the learning rate, tighten the trust region, or add a KL penalty."
_MAX_LISTING = 200
_STYLES = {"critical": "bold red", "warning": "yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("dir", nargs="?", type=Path, metavar="DIR", help="the folder with step_N/train/*.json")
    source.add_argument("--trajectories-dir", type=Path, metavar="DIR", help="the same, as an option")
    parser.add_argument("--output-dir", type=Path, metavar="D", help="for trajectory_analysis.* (default: DIR)")
    parser.add_argument("--no-graph", action="store_true", help="write no plot")


def run(arguments: argparse.Namespace) -> int:
    directory = arguments.dir or arguments.trajectories_dir
    output_dir = terminal.output_folder(arguments.output_dir, directory)
    with terminal.progress_bar("Reading episodes") as progress:
        report = analyze_trajectories(directory, progress=progress)
    output_dir.mkdir(parents=True, exist_ok=True)
    report.write_csv(output_dir / "trajectory_analysis.csv")

    console = terminal.make_console()
    try:
        _show_steps(console, report.steps)
        _show_problems(console, report.steps)
        _show_comparison(console, report)
        section(console, "Diagnosis", *_diagnosis(report))
    finally:  # also when a pager closes the pipe
        terminal.warn(report.warnings)
        if not arguments.no_graph:
            terminal.try_plot(partial(plot_trajectories, report), output_dir / "trajectory_analysis.png")
    terminal.announce(output_dir / "trajectory_analysis.csv")
    return 0


def _show_steps(console: Console, steps: list[Summary]) -> None:
    table = make_table("Step", "Files", "Mean\nreward", "Mean\ntokens", "Mean\nsteps", *_RATE_HEADERS.values())
    for row in steps:
        means = number(row.avg_reward, ".3f"), number(row.avg_tokens, ".0f"), number(row.avg_steps, ".1f")
        table.add_row(
            str(row.step), str(row.total_files), *means, *(f"{getattr(row, key):.1f}" for key in _RATE_HEADERS)
        )
    section(console, "By step (symptoms in % of episodes)", table)


def _show_problems(console: Console, steps: list[Summary]) -> None:
    table = make_table("Problem", "Worst", "Steps", left=[0, 2])
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    for symptom, label in SYMPTOMS.items():
        if affected := [row.step for row in steps if getattr(row, f"{symptom}_pct")]:
            listing = ranges(affected)
            if len(listing) > _MAX_LISTING:
                listing = f"{len(affected):,} of {len(steps):,}, from {affected[0]} to {affected[-1]}; see the table"
            worst = max(steps, key=attrgetter(f"{symptom}_pct"))
            table.add_row(label.capitalize(), f"{getattr(worst, f'{symptom}_pct'):.1f}% at {worst.step}", listing)
    section(console, "Steps with problems", table if table.row_count else "None.")


def _show_comparison(console: Console, report: TrajectoryReport) -> None:
    early, late = report.early, report.late
    if early is None or late is None:
        return
    table = make_table("", f"Before step {late.step}", f"From step {late.step}", "Change", left=[0])
    table.add_row("Episodes", f"{early.total_files:,}", f"{late.total_files:,}")
    measures = [("Mean reward", "avg_reward", ".3f"), ("Mean tokens", "avg_tokens", ",.0f")]
    measures += [(f"{label.capitalize()}, %", f"{symptom}_pct", ".1f") for symptom, label in SYMPTOMS.items()]
    for label, key, style in measures:
        before, after = getattr(early, key), getattr(late, key)
        change = None if before is None or after is None else after - before
        table.add_row(label, number(before, style), number(after, style), number(change, "+" + style))
    section(console, "Early and late steps", table)


def _diagnosis(report: TrajectoryReport) -> list[Text | str]:
    if report.late is None:
        return ["One step only: there is nothing to compare, and no onset."]
    lines: list[Text | str] = [
        Text(
            f"{finding.severity.upper()}: {SYMPTOMS[finding.symptom]} rose by {finding.rise:.1f} points "
            f"(the limit is {ALARMS[finding.symptom][0]}).",
            _STYLES[finding.severity],
        )
        for finding in report.findings
    ]
    onset = report.onset
    if onset:
        lines.append(f"Onset: step {onset.step}, with {_CHANGES[onset.signal]}.")
    else:
        n_episodes = sum(row.total_files for row in report.steps)
        lines.append(f"Onset: none. No change stands out from the noise of {counted(n_episodes, 'episode')}.")
    if not report.collapsed:
        # A late change is diluted in the comparison, so an onset alone still deserves a look.
        style = "yellow" if onset else "green"
        verdict = "No symptom rose past its limit from the early steps to the late ones."
        return [Text(verdict, style), *lines, *([Text("Read the episodes from that step on.", style)] if onset else [])]

    advice = [_ADVICE[finding.symptom] for finding in report.findings] + [_GENERAL_ADVICE]
    if onset:
        advice.insert(0, f"Restart from a checkpoint before step {onset.step}.")
    return [*lines, Text("The run shows collapse. What to try:", "bold"), *(f"- {line}" for line in advice)]
