"""Prove on this machine that every op keeps its numerical promise, on every backend.

The ops run on DPPO cases with known answers, on a generated batch in float32,
bfloat16 and float16, and on each BATCH.npz. float64 is tried on the reference
alone. Without a GPU, TRITON_INTERPRET=1 adds Triton's interpreter. The
reference is an op's pure-torch version, and each op makes one of two promises:

  same bits         Every result equals that of the reference on the CPU.
  torch's accuracy  The root-mean-square error against float64 is within the
                    op's factor of plain torch's error on the same device. A
                    millionth of the result is allowed on top, since torch may
                    be lucky on so few rows.

In a saved batch, adv may have one value for each sequence, and float64
log-probs are rounded to float32. A batch holds no logits, so the log-prob ops
score a small random head, at the tokens whose log-probs are nearest to the
batch's.

A broken promise or an exception goes to standard error as it happens, and the
audit goes on. With --json, "ops" lists the ops, and each member of "targets"
has its "mismatches" and, under "ops", each op's promise, dtypes and outcome.

The exit status is 0 if every op kept its promise, and 2 for a wrong file or
option. It is 1 if an op broke its promise or raised, the reference missed a
known answer, there is no kernel to audit, or a GPU's kernels cannot be loaded.

With --objective, there is a third promise, "as eager torch": the reference
gives each token what the function gives it on plain tensors, in float64.

With --losses, the file must define make_loss, token_terms and diagnostics, as
rlkernels.integrations.tinker does. They are called for "grpo" and "dppo", with
one-dimensional float64 log-probs and integer advantages and masks. If
make_loss or diagnostics takes no delta, it skips the cases with delta=0.125.

Gradients must agree to a relative 1e-4, so float32 code passes. Loss values
are not judged, since correct DPPO surrogates differ in value. diagnostics must
return grpo_clip_fraction and dppo_removed_gradient_tokens. The other counts
and fractions of drift_stats are checked if they are present. Each kind of
disagreement has its typical causes:

  gradient        a wrong sign, a mean in place of the sum, an ignored mask, or
                  blocking a token that the update brings back
  boundary        >= in place of >, another delta, or a clip range other than
                  0.8 to 1.2
  cap             no cap, a cap other than 10, or a clamp that also removes the
                  gradient
  zero advantage  counting a token with no gradient as masked or clipped
  count           any other wrong count, such as padding in a denominator

With --losses, the status is 0 if all agrees, 1 if something does not, and 2
for a file that cannot be imported, lacks a function or raises, or other bad
input.
"""

import argparse
import json
import sys
from pathlib import Path

from rich.table import Column, Table

from rlkernels._files.errors import InputError, counted, printable
from rlkernels._files.paths import user_path
from rlkernels.audit.loss_audit import audit_losses
from rlkernels.audit.replay import audit
from rlkernels.audit.report import AuditReport, Mismatch, TargetReport
from rlkernels.audit.targets import SPEED_SHAPE
from rlkernels.audit.user_objective import objective_cases
from rlkernels.cli.terminal import make_console, make_table, section

_MISMATCHES_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "batches",
        nargs="*",
        type=Path,
        metavar="BATCH.npz",
        help="also audit the ops on these saved batches, with the arrays current_lp, sampler_lp, adv and mask",
    )
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "--objective", metavar="FILE.py:NAME", help="audit this custom objective, in place of the library's own ops"
    )
    subject.add_argument(
        "--losses",
        type=Path,
        metavar="FILE.py",
        help="audit the Tinker losses in this file on cases with known answers, in place of the kernels",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    if arguments.losses is not None:
        if arguments.batches:
            raise InputError("--losses runs the forced cases only; audit saved batches in a separate command")
        return _report_losses(arguments.losses, arguments.json)
    if arguments.objective is None:
        report = audit(arguments.batches, _announce)
    else:
        with objective_cases(arguments.objective) as cases:
            report = audit(arguments.batches, _announce, cases)
        report.notes.append(f"Only the objective {arguments.objective} was audited.")
    if arguments.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        _print_report(report)
    return 0 if report.passed else 1


def _announce(target: TargetReport, mismatch: Mismatch) -> None:
    """At once, since a faulty kernel may go on to end the process."""
    place = f"{target.backend} {target.instruction_set}"
    if len(target.mismatches) <= _MISMATCHES_SHOWN:
        line = f"{place}: {mismatch.batch}: {mismatch.result}: {mismatch.problem} ({mismatch.dtype})"
        print(printable(line), file=sys.stderr)
    elif len(target.mismatches) == _MISMATCHES_SHOWN + 1:
        print(f"{place}: and more; --json lists them all", file=sys.stderr)


def _print_report(report: AuditReport) -> None:
    console = make_console()
    console.print(_ops_table(report), _targets_table(report))
    lines = [f"Not audited: {backend}: {reason}" for backend, reason in report.not_audited.items()] + report.notes
    lines += [f"The reference is wrong on the forced case: {name}" for name in report.wrong_forced_cases]
    for line in lines:
        console.print(printable(line), soft_wrap=True)
    console.print(_verdict(report), style="bold green" if report.passed else "bold red", soft_wrap=True)


def _ops_table(report: AuditReport) -> Table:
    table = Table("Op", "Promise", "Passes run", "Outcome")
    for name, op in report.reference.ops.items():
        failed = [t.instruction_set for t in report.targets if not t.ops[name].passed] + ["reference"] * (not op.passed)
        outcome = f"fails on {', '.join(failed)}" if failed else "kept" if report.targets else "not audited"
        passes = "forward, backward" if op.backward else "forward"
        table.add_row(name, op.promise, passes, outcome, style="red" if failed else "")
    return table


def _targets_table(report: AuditReport) -> Table:
    numbers = (Column(title, justify="right") for title in ("Values compared", "Bits that differ", "Speed-up"))
    caption = f"Speed-up: DPPO forward and backward at {SPEED_SHAPE[0]}×{SPEED_SHAPE[1]:,}, over plain torch."
    table = Table("Backend", "Instruction set", *numbers, caption=caption, caption_justify="left")
    for target in report.targets:
        speedup = "-" if target.speedup is None else f"{target.speedup:.1f}×"
        cells = target.backend, target.instruction_set, f"{target.values_compared:,}", f"{target.bits_differing:,}"
        table.add_row(*cells, speedup, style="red" if target.mismatches else "")
    return table


def _verdict(report: AuditReport) -> str:
    if report.passed:
        return f"PASSED: no bit differs on {len(report.batches)} batches, and every op keeps its promise"
    if not report.targets:
        return "FAILED: there is no kernel to audit"
    return "FAILED: the kernels for this machine's GPU cannot be loaded" if report.gpu_without_kernels else "FAILED"


def _report_losses(path: Path, as_json: bool) -> int:
    result = audit_losses(user_path(path))
    if as_json:
        print(json.dumps(result.to_dict(), indent=1, allow_nan=False))
        return 1 if result.disagreements else 0
    tables: dict[str, Table] = {}
    for found in result.disagreements:
        table = tables.setdefault(found.kind, make_table("case", "call and quantity", "expected", "got", left=(0, 1)))
        got = printable(found.got) if isinstance(found.got, str) else f"{found.got:.6g}"
        table.add_row(found.case, f"{found.call}: {found.quantity}", f"{found.expected:.6g}", got)
    for kind, table in tables.items():
        section(make_console(), kind.capitalize(), table)
    outcome = counted(len(result.disagreements), "disagreement") if tables else "no disagreement"
    print(f"{printable(path)}: {outcome} in {counted(result.n_checks, 'check')}")
    return 1 if result.disagreements else 0
