"""Report how far the policy drifted in a recorded run, and whether the trust region acted.

Every count is computed afresh from the recorded tensors, under the settings
that the update logged. An update is one optimiser step, and an epoch is a pass
over the same rollouts. A token's drift is the change in its probability since
it was sampled. A token is masked if DPPO stops its gradient.

Did the policies come too far apart? This is checked in every epoch. An update
is over the limit if more than --max-masked-fraction of its tokens are masked
or not finite, or if it is in the first epoch and its KL from the anchor is
over --max-fresh-kl. An epoch fails if its pooled tokens are over the limit, or
if it has a burst of such updates, each at most ten of its updates after the
last. The burst must concern at least 30 tokens, and have three updates or no
recovery. A run has recovered if it still learns more than five updates later,
or halfway to its end: it has advantages, and after the first epoch also drift.
A single update of 30 tokens or more fails if its KL is over --max-kl. The KL
is the mean of r - 1 - ln r for the ratio r, with at most 20 for each token.
The mismatch is said to begin where its measure had risen a fifth of the way
from its earlier median to the limit.

Did the trust region act? This is checked in epoch 2, when the policy has moved
since it sampled. The options above bound the share that DPPO masks, the share
that PPO would clip, and the drift. DPPO must also remove some gradient for
each sign of the advantage that occurs. A check that does not apply, as in a
run with no epoch 2, never fails.

The exit status is 2 for bad input, 1 if a check fails under --strict, and
otherwise 0. In Python, help("rlkernels.diagnostics.analyze_drift") lists
the keys of analysis.json.
"""

import argparse
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from rlkernels._checks import check_number
from rlkernels._files.errors import InputError, counted, printable, ranges
from rlkernels._files.json_files import write_object
from rlkernels.cli import terminal
from rlkernels.cli.terminal import make_table, number, section
from rlkernels.diagnostics.drift import analyze_drift
from rlkernels.diagnostics.drift_checks import CHECKED_EPOCH, Check, DriftThresholds, run_checks
from rlkernels.diagnostics.plots import plot_drift
from rlkernels.objectives import DPPO, PPO

_EXIT_FAILED_CHECK = 1
_MAX_ROWS = 20
_THRESHOLD_HELP = {
    "min_masked_fraction": "DPPO must mask at least this share of the tokens",
    "max_masked_fraction": "DPPO may mask at most this share of the tokens, in any epoch or burst of updates",
    "min_clip_fraction": "the share of tokens that PPO would clip must reach this",
    "min_drift_q90": "the 90th percentile of drift must reach this",
    "expected_calls": "the number of updates that the epoch must have (default: any)",
    "max_kl": "the KL from the anchor may be at most this, in any update of any epoch",
    "max_fresh_kl": "the KL from the anchor may be at most this, in the first epoch or a burst of its updates",
}
_VERDICTS = {True: Text("pass", "green"), False: Text("FAIL", "bold red"), None: Text("n/a", "dim")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN_DIR [options]"  # after --delta, RUN_DIR would pass for one more value
    parser.add_argument(
        "run_dir", type=Path, metavar="RUN_DIR", help="the recorded run's folder, which holds events.jsonl"
    )
    parser.add_argument(
        "--output-dir",
        type=Path,
        metavar="D",
        help="the folder to write analysis.json and drift.png to (default: RUN_DIR)",
    )
    parser.add_argument(
        "--delta",
        type=float,
        nargs="+",
        action="extend",
        default=[],
        help="show how many tokens DPPO would have masked at each of these values of its threshold",
    )
    checks = parser.add_argument_group(f"checks, on epoch {CHECKED_EPOCH} unless stated")
    checks.add_argument("--strict", action="store_true", help="exit with status 1 if a check fails")
    for field in fields(DriftThresholds):
        checks.add_argument(
            "--" + field.name.replace("_", "-"),
            type=int if field.type is int else float,
            default=field.default,
            metavar="N" if field.type is int else "X",
            help=_THRESHOLD_HELP[field.name] + ("" if field.type is int else " (default: %(default)s)"),
        )
    settings = parser.add_argument_group("the run's own settings, for updates that logged none")
    settings.add_argument("--run-delta", type=float, metavar="X", help=f"DPPO's threshold (default: {DPPO()._delta()})")
    settings.add_argument(
        "--run-ratio-cap", type=float, metavar="X", help=f"DPPO's cap on the ratio (default: {DPPO().ratio_cap})"
    )
    settings.add_argument("--run-epsilon", type=float, metavar="X", help=f"PPO's clip range (default: {PPO().epsilon})")


def run(arguments: argparse.Namespace) -> int:
    options = _options(arguments)
    output_dir = terminal.output_folder(arguments.output_dir, arguments.run_dir)
    with terminal.progress_bar("Pooling updates") as progress:
        analysis = analyze_drift(arguments.run_dir, progress=progress, **options)
    write_object(output_dir / "analysis.json", analysis)

    console = terminal.make_console()
    checks = run_checks(analysis["pooled"], options["thresholds"])
    try:
        _show_epochs(console, analysis)
        _show_sweep(console, analysis["delta_sweep"])
        _show_sentinels(console, analysis["sentinels"])
        _show_mismatches(console, analysis["count_mismatches"])
        _show_checks(console, checks)
        _show_epoch_checks(console, analysis)
    finally:  # also when a pager closes the pipe
        terminal.warn(analysis["warnings"])
        terminal.try_plot(partial(plot_drift, analysis), output_dir / "drift.png")
    terminal.announce(output_dir / "analysis.json")
    return _EXIT_FAILED_CHECK if arguments.strict and not analysis["passed"] else 0


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {"delta": arguments.run_delta, "ratio_cap": arguments.run_ratio_cap}
    dppo = {name: value for name, value in given.items() if value is not None}
    try:
        for delta in arguments.delta:
            check_number("--delta", delta, finite=True)
        return {
            "deltas": arguments.delta,
            "thresholds": DriftThresholds(**{name: getattr(arguments, name) for name in _THRESHOLD_HELP}),
            "dppo": DPPO(**dppo) if dppo else None,
            "ppo": None if arguments.run_epsilon is None else PPO(arguments.run_epsilon),
        }
    except ValueError as error:
        raise InputError(error) from None


def _show_epochs(console: Console, analysis: dict[str, Any]) -> None:
    columns = {
        "Calls": ("n_calls", ","),
        "Tokens": ("n_loss_tokens", ","),
        "DPPO\nmasked": ("dppo_masked_token_fraction", ".2%"),
        "PPO\nclipped": ("ppo_clip_fraction", ".2%"),
        "Removed\nA > 0": ("removed_nonzero_grad_pos", ","),
        "Removed\nA < 0": ("removed_nonzero_grad_neg", ","),
        "Drift\nq90": ("policy_drift_abs_p_q90", ".4f"),
        "Drift\nmax": ("policy_drift_abs_p_max", ".3f"),
    }
    table = make_table("Epoch", *columns)
    for epoch in analysis["epochs"]:
        values = (number(analysis["pooled"][f"epoch{epoch}_{key}"], style) for key, style in columns.values())
        table.add_row(str(epoch), *values)
    settings = {f"{_call('DPPO', row['dppo'])}, {_call('PPO', row['ppo'])}" for row in analysis["updates"]}
    note = f"Under {settings.pop()}." if len(settings) == 1 else "The settings change from update to update."
    if given := analysis["given_divergence"]:
        which = "" if len(given) == analysis["updates_executed"] else f" in update {ranges(given)}"
        note += f" DPPO compares delta with the recorded divergence{which}."
    section(console, f"Pooled over {counted(analysis['updates_executed'], 'update')}", table, Text(note, "dim"))


def _call(name: str, settings: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={value}' for key, value in settings.items() if value is not None)})"


def _show_sweep(console: Console, sweep: list[dict[str, Any]]) -> None:
    if not sweep:
        return
    table = make_table("Epoch", "Delta", "Masked", "Of all tokens", "Of A != 0", "A > 0", "A < 0")
    for row in sweep:
        table.add_row(
            str(row["epoch"]),
            f"{row['delta']:g}",
            f"{row['dppo_masked']:,}",
            number(row["dppo_masked_token_fraction"], ".2%"),
            number(row["dppo_masked_nonzero_adv_fraction"], ".2%"),
            f"{row['removed_nonzero_grad_pos']:,}",
            f"{row['removed_nonzero_grad_neg']:,}",
        )
    section(console, "What each delta would have masked", table)


def _show_sentinels(console: Console, sentinels: list[dict[str, Any]]) -> None:
    if not sentinels:
        return
    table = make_table("After update", "Mean log-prob")
    for sentinel in sentinels[:_MAX_ROWS]:
        cells = (sentinel.get(key) for key in ("after_update", "mean_logprob"))
        table.add_row(*(number(cell, ".4f") if isinstance(cell, float | None) else printable(cell) for cell in cells))
    section(console, "Sentinels", table, *_rest(sentinels))


def _show_mismatches(console: Console, mismatches: list[dict[str, Any]]) -> None:
    if not mismatches:
        return
    table = make_table("Update", "Rank", "Count", "Logged", "Recomputed", left=[2])
    for row in mismatches[:_MAX_ROWS]:
        table.add_row(*(printable(row[key]) for key in ("update", "rank", "count", "logged", "recomputed")))
    hint = (
        "The report uses the recomputed counts. If the run used other settings and did not log them, "
        "give --run-delta, --run-ratio-cap or --run-epsilon."
    )
    section(console, "Logged counts that disagree with the arrays", table, *_rest(mismatches), Text(hint, "yellow"))


def _rest(rows: list[dict[str, Any]]) -> list[str]:
    return [f"analysis.json has {len(rows) - _MAX_ROWS:,} more."] if len(rows) > _MAX_ROWS else []


def _show_checks(console: Console, checks: list[Check]) -> None:
    title = f"Checks on epoch {CHECKED_EPOCH}"
    checks = [check for check in checks if check.required]
    applied = [check.passed for check in checks if check.passed is not None]
    if not applied:
        section(console, title, f"Skipped: no update is in epoch {CHECKED_EPOCH}, the second pass over the rollouts.")
        return
    table = make_table("Check", "Measured", "Required", "Result", left=[0, 2, 3])
    for check in checks:
        measured = number(check.measured, "," if isinstance(check.measured, int) else ".4g")
        table.add_row(check.label, measured, check.required, _VERDICTS[check.passed])
    if all(applied):
        verdict = Text("The trust region acted.", "green")
    else:
        verdict = Text(f"{applied.count(False)} of {len(applied)} checks failed.", "bold red")
    section(console, title, table, verdict)


def _show_epoch_checks(console: Console, analysis: dict[str, Any]) -> None:
    limit = f"{100 * analysis['thresholds']['max_masked_fraction']:g}%"
    table = make_table("Epoch", "Pooled", "Worst", "At update", f"Updates over {limit}", "Worst KL", "Result", left=[6])
    verdicts = []
    for row in analysis["epoch_checks"]:
        shares = number(row["pooled_fraction"], ".2%"), number(row["worst_fraction"], ".2%")
        counts = number(row["worst_update"], "d"), number(row["n_updates_over_limit"], ",")
        table.add_row(str(row["epoch"]), *shares, *counts, number(row["worst_kl"], ".3f"), _VERDICTS[row["passed"]])
        if row["passed"] is False:
            name = row["failed_threshold"]
            bound = limit if name == "max_masked_fraction" else f"a KL of {analysis['thresholds'][name]:g}"
            verdict = (
                f"Epoch {row['epoch']}: the mismatch began at update {row['began_at_update']}, "
                f"and passed {bound} at update {row['over_limit_at_update']}."
            )
            verdicts.append(Text(verdict, "bold red"))
    section(console, "Masked or non-finite tokens, and the KL, in every epoch", table, *verdicts)
