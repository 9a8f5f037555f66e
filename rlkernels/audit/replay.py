"""Makes every case's calls on every target, and has each op's promise judge the results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch

from rlkernels.audit import cases, tree_cases, vocab_cases  # noqa: F401 (they fill CASES)
from rlkernels.audit.batches import forced_batch, generated_batch, in_standard_form
from rlkernels.audit.calls import Call, leaf
from rlkernels.audit.forced_cases import FORCED_CASES
from rlkernels.audit.promises import SAME_BITS, Judges
from rlkernels.audit.registry import CASES, Case
from rlkernels.audit.report import AuditReport, Mismatch, OpReport, TargetReport
from rlkernels.audit.targets import REFERENCE, Target, find_targets, speedup
from rlkernels.objectives import DPPO
from rlkernels.ops.tokens.policy_loss import policy_loss
from rlkernels.recording.batches import Batch, load_batch

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Listener = Callable[[TargetReport, Mismatch], None]


def audit(
    paths: Iterable[Path] = (), on_mismatch: Listener = lambda *_: None, chosen: Sequence[Case] = CASES
) -> AuditReport:
    """Replays the forced cases, a generated batch and the saved batches at `paths`, one in memory at a time."""
    paths = list(paths)
    for path in paths:  # a bad file is refused before the long work
        load_batch(path)
    targets, missing = find_targets()
    outcomes = {target: TargetReport(target.backend, target.instruction_set) for target in (*targets, REFERENCE)}
    report = AuditReport(
        ops=list(dict.fromkeys(case.op for case in chosen)),
        targets=[outcomes[target] for target in targets],
        reference=outcomes[REFERENCE],
        not_audited=missing,
        gpu_without_kernels=torch.cuda.is_available() and "triton" in missing,
    )

    def replay(name: str, batch: Batch, dtypes: Iterable[torch.dtype]) -> None:
        for dtype in dtypes:
            able = outcomes if dtype in _KERNEL_DTYPES else {REFERENCE: outcomes[REFERENCE]}
            _Replay(name, batch._replace(logprobs=batch.logprobs.to(dtype)), able, on_mismatch).run(chosen)
        report.batches.append(name)

    replay("forced cases", forced_batch(), (torch.float32, torch.float64))
    for path in paths:
        batch = load_batch(path)
        if batch.logprobs.dtype is torch.float64:
            report.notes.append(f"{path}: the kernels compute in float32, so current_lp was rounded to it")
        batch = in_standard_form(batch)
        replay(str(path), batch, [batch.logprobs.dtype])
    # The interpreter is a thousand times slower than a kernel.
    sequences = 2 if any(target.interpreted for target in targets) else 16
    replay("generated batch", generated_batch(sequences, 2500), _KERNEL_DTYPES)

    if report.reference.ops["policy_loss"].passed:
        report.wrong_forced_cases = list(_wrong_forced_cases())
    for target in targets:
        if not target.interpreted and not outcomes[target].mismatches:
            with target.active():
                outcomes[target].speedup = speedup(target)
    return report


class _Replay:
    """One batch in one dtype. A call that raises is a mismatch, and stops no other."""

    def __init__(self, name: str, batch: Batch, outcomes: dict[Target, TargetReport], on_mismatch: Listener) -> None:
        self._name, self._batch, self._outcomes, self._on_mismatch = name, batch, outcomes, on_mismatch
        self._dtype = str(batch.logprobs.dtype).removeprefix("torch.")

    def run(self, chosen: Sequence[Case]) -> None:
        for case in chosen:
            for outcome in self._outcomes.values():
                dtypes = outcome.ops.setdefault(case.op, OpReport(case.promise.name)).dtypes
                if self._dtype not in dtypes:
                    dtypes.append(self._dtype)
            for call in case.calls(self._batch):
                self._on_every_target(case, call)

    def _on_every_target(self, case: Case, call: Call) -> None:
        judges: dict[torch.device, Judges] = {}
        for target, outcome in self._outcomes.items():
            blamed = self._outcomes[REFERENCE]
            try:
                if target.device not in judges:
                    with REFERENCE.active():
                        judges[target.device] = case.promise.judges(case.function, call, target.device)
                blamed = outcome
                self._judge(case, call, target, judges[target.device])
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                self._record(blamed, case, call.name, f"raised {type(error).__name__}: {cause}")
                if blamed is not outcome:
                    return

    def _judge(self, case: Case, call: Call, target: Target, judges: Judges) -> None:
        outcome = self._outcomes[target]
        op = outcome.ops[case.op]
        op.backward |= any(name.endswith("gradient") for name in judges)
        if target is REFERENCE and case.promise is SAME_BITS:
            return  # it has just set the standard, and had only not to raise
        with target.active():
            results = call.run(case.function, target.device)
        for name, judge in judges.items():
            verdict = judge(results[name])
            outcome.values_compared += results[name].numel()
            op.values_compared += results[name].numel()
            if verdict.kept:
                op.largest_error_ratio = max(op.largest_error_ratio, verdict.error_ratio)
            elif bits := verdict.bits_differing:
                self._record(outcome, case, name, f"{bits:,} bits differ", bits)
            else:
                self._record(outcome, case, name, f"errs by {verdict.error_ratio:.3g} times what is allowed")

    def _record(self, outcome: TargetReport, case: Case, result: str, problem: str, bits: int = 0) -> None:
        mismatch = Mismatch(self._name, result, bits, case.op, self._dtype, problem)
        outcome.ops[case.op].passed = False
        outcome.bits_differing += bits
        outcome.mismatches.append(mismatch)
        self._on_mismatch(outcome, mismatch)


def _wrong_forced_cases() -> Iterator[str]:
    """The expected gradients are float64; rounding the log-probs to float32 moves them by about a millionth."""
    new, *others = forced_batch()
    call = Call("DPPO", leaf(new), *others, objective=DPPO(), reduction="token-sum", backend="reference")
    (gradients,) = call.run(policy_loss, REFERENCE.device)["DPPO gradient"].tolist()
    for case, actual in zip(FORCED_CASES, gradients, strict=True):
        if not abs(actual - case.gradient) <= 1e-5 * abs(case.gradient):
            yield case.name
