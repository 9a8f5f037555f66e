"""Look for collapse in a run's episodes, and for the step where it starts.

An episode is one rollout. The report follows the reward, the length, and these
symptoms in each episode's final message. The limit is on the rise in the share
of episodes with the symptom, in percentage points.

  symptom          limit  the message
  repetitive       10     ends in a loop: zlib compresses its last 1,000
                          characters, or its last half but at least 32, to
                          under 12%, or to under both 45% and 55 bytes
  tool_call        10     has "tool_call", in upper or lower case
  truncated_think  5      has <think> and no </think>
  endoftext        2      has <|endoftext|>
  each --marker    10     has that text
  empty_parsed     none   is under 10 characters when parsed and stripped
  very_short       none   is under 50 characters

A run has collapsed in any of these cases:

- The reward fell and stayed down. The last tenth of the steps is compared with
  the level before the fall. The fall must stand out from the scatter between
  steps. It must also take a tenth of the reward's size, and a third of its
  lead over the worst episodes.
- A symptom rose past its limit from the first half of the steps to the second.
  If repetition or a marker has an onset of its own, the last tenth of the
  steps is compared with those before that onset instead.
- The length doubled or halved while the reward fell, or stayed at its worst.
  With no reward, it takes a factor of four. Length is in characters unless
  every step has tokens.
- Most messages became garbled: they share under a fifth of their words with
  the four before them.
- In the last tenth of the steps, 90% of the messages or of the parsed answers
  are the same, which is 30 points more than in the first tenth. The exception
  is an answer that earns about the run's best reward, if that is at least 0.5,
  or 0.5 above the worst.
- The reward ends at its worst, and from the first step on the messages are
  loops, garbled or all the same.

A model that learns to call tools also has more tool calls. So a symptom that
comes with a rise in reward is reported as a change, and is no collapse. The
same goes for a rise within the noise while a varying reward holds, and for any
other doubling or halving of the length. A run that ends with loops in most of
its messages is the exception: if those earn a high reward, it is being gamed.

The onset is the first step after the earliest change for the worse that is
significant at 1%. The search tries the symptoms and markers first, except
those that came with a rise in reward, and then short messages and the reward.
The other kinds of collapse always count. The onset moves back over steps that
already had 30 points more loops and garbage than usual. A change that is real
but still small has an onset without being a collapse. A short burst from which
the run recovers has none; look for it under "Steps with symptoms".

The exit status is 2 for bad input, and otherwise 0, also after a collapse.
"""

import argparse
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.text import Text

from rlkernels._files.errors import counted, printable, ranges
from rlkernels.cli import terminal
from rlkernels.cli.terminal import make_table, number, section
from rlkernels.diagnostics.collapse import ALARMS, GENERAL_LIMIT, Finding
from rlkernels.diagnostics.plots import plot_trajectories
from rlkernels.diagnostics.symptoms import label
from rlkernels.diagnostics.tally import Summary
from rlkernels.diagnostics.trajectories import TrajectoryReport, analyze_trajectories

_RATE_HEADERS = {
    "tool_call_pct": "Tool\ncall",
    "truncated_think_pct": "Cut\nthink",
    "endoftext_pct": "EOT\nleak",
    "empty_parsed_pct": "Empty",
    "very_short_pct": "Very\nshort",
    "im_end_pct": "Has\nim_end",
}
_ONSETS = {"reward": "a fall in reward", "length": "a change in length"}
_ADVICE = {
    "tool_call": "Penalise a tool call as the final message, and check the limit on turns.",
    "truncated_think": "Raise the token limit, or penalise completions that reach it.",
    "endoftext": "Check that the stop tokens and the chat template match the tokenizer.",
    "repetitive": "Check that the reward gives nothing for a loop, and that sampling is not too cold.",
    "same_answer": "Check that one fixed answer cannot earn most of the reward.",
    "reward": "Check that the prompts and the reward function did not change at that point.",
}
_GENERAL_ADVICE = "Lower the learning rate, tighten the trust region, or add a KL penalty."
_MAX_LISTING = 200
_STYLES = {"critical": "bold red", "warning": "yellow", "change": ""}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "dir", nargs="?", type=Path, metavar="DIR", help="the recorded run's folder, which holds step_N/train/*.json"
    )
    source.add_argument("--trajectories-dir", type=Path, metavar="DIR", help="another way to give DIR")
    parser.add_argument(
        "--output-dir",
        type=Path,
        metavar="D",
        help="the folder to write trajectory_analysis.csv and its plot to (default: DIR)",
    )
    parser.add_argument("--no-graph", action="store_true", help="do not write the plot")
    parser.add_argument(
        "--marker",
        action="append",
        metavar="TEXT",
        help="count this text in a final message as a symptom. You may give this option several times",
    )


def run(arguments: argparse.Namespace) -> int:
    directory = arguments.dir or arguments.trajectories_dir
    output_dir = terminal.output_folder(arguments.output_dir, directory)
    with terminal.progress_bar("Reading episodes") as progress:
        report = analyze_trajectories(directory, markers=arguments.marker or (), progress=progress)
    output_dir.mkdir(parents=True, exist_ok=True)
    report.write_csv(output_dir / "trajectory_analysis.csv")

    console = terminal.make_console()
    try:
        _show_steps(console, report.steps)
        _show_symptoms(console, report.steps)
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


def _show_symptoms(console: Console, steps: list[Summary]) -> None:
    table = make_table("Symptom", "Worst", "Steps", left=[0, 2])
    table.columns[1].no_wrap = True
    by_step = {row.step: row.percentages() for row in steps}
    for symptom in steps[0].percentages():
        if affected := {step: shares[symptom] for step, shares in by_step.items() if shares[symptom]}:
            listing = ranges(affected)
            if len(listing) > _MAX_LISTING:
                listing = f"{len(affected):,} of {len(steps):,}, from {min(affected)} to {max(affected)}"
            worst = max(affected, key=affected.__getitem__)
            table.add_row(_heading(symptom), f"{affected[worst]:.1f}% at {worst}", listing)
    section(console, "Steps with symptoms", table if table.row_count else "None.")


def _heading(symptom: str) -> str:
    words = printable(label(symptom))
    return words[0].upper() + words[1:]


def _show_comparison(console: Console, report: TrajectoryReport) -> None:
    early, late = report.early, report.late
    if early is None or late is None:
        return
    table = make_table("", f"Before step {late.step}", f"From step {late.step}", "Change", left=[0])
    table.add_row("Episodes", f"{early.total_files:,}", f"{late.total_files:,}")
    measures = [
        ("Mean reward", early.avg_reward, late.avg_reward, ".3f"),
        ("Mean tokens", early.avg_tokens, late.avg_tokens, ",.0f"),
        ("Mean characters", early.avg_characters, late.avg_characters, ",.0f"),
        *((f"{_heading(key)}, %", share, late.percentages()[key], ".1f") for key, share in early.percentages().items()),
    ]
    for name, before, after, style in measures:
        change = None if before is None or after is None else after - before
        table.add_row(name, number(before, style), number(after, style), number(change, "+" + style))
    section(console, "Early and late steps", table)


def _diagnosis(report: TrajectoryReport) -> list[Text | str]:
    if report.late is None:
        return ["One step only: there is nothing to compare, and no onset."]
    unit = "tokens" if all(row.avg_tokens is not None for row in report.steps) else "characters"
    lines: list[Text | str] = [
        Text(f"{finding.severity.upper()}: {_describe(finding, unit)}.", _STYLES[finding.severity])
        for finding in (*report.findings, *report.changes)
    ]
    onset = report.onset
    if onset:
        cause = _ONSETS.get(onset.signal) or f"a rise in {printable(label(onset.signal))}"
        lines.append(f"Onset: step {onset.step}, with {cause}.")
    else:
        n_episodes = sum(row.total_files for row in report.steps)
        lines.append(f"Onset: none. Nothing got worse beyond the noise of {counted(n_episodes, 'episode')}.")
    if not report.collapsed:
        # A late change is diluted in the comparison, so an onset alone still deserves a look.
        style = "yellow" if onset else "green"
        verdict = "No signal got worse by more than its limit."
        if report.changes and not onset and report.late.avg_reward is not None:
            verdict = "The answers changed, and the reward shows no harm in that."
        return [Text(verdict, style), *lines, *([Text("Read the episodes from that step on.", style)] if onset else [])]

    advice = [_ADVICE[finding.symptom] for finding in report.findings if finding.symptom in _ADVICE] + [_GENERAL_ADVICE]
    if onset:
        advice.insert(0, f"Restart from a checkpoint before step {onset.step}.")
    return [*lines, Text("The run shows collapse. What to try:", "bold"), *(f"- {line}" for line in advice)]


def _describe(finding: Finding, unit: str) -> str:
    before, after = finding.before, finding.before + finding.rise
    if finding.symptom == "reward":
        return f"the mean reward fell from {before:.3g} to {after:.3g}"
    if finding.symptom == "length":
        return f"the mean length went from {before:,.0f} to {after:,.0f} {unit}"
    name = printable(label(finding.symptom))
    if not finding.rise:
        return f"{name} were {before:.1f}% of the episodes, from the first step on"
    if finding.severity == "change" or finding.symptom in ("garbled", "same_answer"):
        return f"{name} went from {before:.1f}% to {after:.1f}% of the episodes"
    limit = ALARMS[finding.symptom][0] if finding.symptom in ALARMS else GENERAL_LIMIT
    return f"{name} rose by {finding.rise:.1f} points (the limit is {limit})"
