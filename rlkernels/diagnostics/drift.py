"""`analyze_drift`."""

import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rlkernels._checks import as_count, check_number
from rlkernels._files.errors import InputError, counted, ranges
from rlkernels._files.json_files import strict_json
from rlkernels.diagnostics.drift_checks import CHECKED_EPOCH, DriftThresholds, check_epochs, run_checks
from rlkernels.objectives import DPPO, PPO
from rlkernels.ops.arguments import check_instance
from rlkernels.ops.tokens.drift_accumulator import DriftAccumulator
from rlkernels.ops.tokens.drift_stats import drift_stats
from rlkernels.recording import layout
from rlkernels.recording.batches import Batch, count_positions, load_batch, load_divergence
from rlkernels.recording.events import Share, read_run
from rlkernels.results import Metrics

# Exact quantiles keep one float for each position of the epoch in hand: 8 GiB at this limit.
MAX_EPOCH_POSITIONS = 2**31
# A log-prob passes 0 by rounding only.
_MAX_LOGPROB = 0.01
# The estimate r − 1 − ln r has no bound for a large ratio, so that one token could outweigh an update.
_MAX_TOKEN_KL = 20
_SWEEP_KEYS = (
    "dppo_masked",
    "dppo_masked_token_fraction",
    "dppo_masked_nonzero_adv_fraction",
    "removed_nonzero_grad_pos",
    "removed_nonzero_grad_neg",
)


def analyze_drift(
    directory: str | os.PathLike[str],
    *,
    deltas: Iterable[float] = (),
    thresholds: DriftThresholds | None = None,
    dppo: DPPO | None = None,
    ppo: PPO | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> dict[str, Any]:
    """Pools each epoch of a recorded run, and runs the checks that `rlkernels drift --help` explains.

    It holds one file in memory at a time, and for exact quantiles 4 bytes for each position of the epoch in hand.
    float64 arrays take 8 bytes, and run on the slower reference backend. A folder that it cannot use raises InputError.

    Args:
        directory: the recorded folder.
        deltas: other values of δ to try on the same tokens, for both signs of the advantage and in the run's metric.
        thresholds: the bounds of the checks.
        dppo, ppo: the settings of updates that logged none. They default to `DPPO()` and `PPO()`.
        progress: a function that is called with the files done and their total.

    Returns:
        What analysis.json holds, under these keys:

        passed: False if any check failed.
        epoch_checks: whether the policies came too far apart in each epoch, with `passed`, `began_at_update`,
            `over_limit_at_update`, `worst_kl` and the name of the `failed_threshold`.
        revised_checks, thresholds: the checks on epoch 2, and their bounds. `DriftThresholds` names them.
        pooled: `epochN_n_calls`, and each key of `DriftStats.to_dict()` with `epochN_` before it.
        updates: each update's statistics and settings. `capped_kl` is `approx_kl` with at most 20 for each token.
        updates_executed, epochs, sentinels: the number of updates, the epochs that occur, and the sentinel lines.
        given_divergence: the updates whose masks come from a recorded divergence.
        delta_sweep: the masked counts and fractions for each epoch and δ.
        count_mismatches: each logged count that disagrees with the tensors.
        warnings: everything that was left out or looks wrong.
    """
    deltas = list(deltas)
    for delta in deltas:
        check_number("each of deltas", delta, finite=True)
    thresholds = DriftThresholds() if thresholds is None else thresholds
    check_instance("thresholds", thresholds, DriftThresholds, "diagnostics.DriftThresholds()")
    root = layout.open_folder(directory)
    log = read_run(root)
    shares = [share for parts in log.updates.values() for share in parts]
    for name, given in (("dppo", dppo), ("ppo", ppo)):
        if given is not None and all(getattr(share, name) for share in shares):
            log.warnings.append(f"every update logged its {name.upper()} settings, so the given ones were not used")

    epochs: dict[int, list[list[Share]]] = {}
    for parts in log.updates.values():
        epochs.setdefault(parts[0].epoch, []).append(parts)
    for epoch, updates in epochs.items():
        _check_size(root, epoch, updates)
    if 0 in epochs:
        log.warnings.append(
            f"epoch 0 occurs, but the checks count from 1: they take epoch {CHECKED_EPOCH} as the second pass"
        )

    scan = _Scan(dppo or DPPO(), ppo or PPO(), sorted(set(map(float, deltas))), len(shares), progress)
    for epoch in sorted(epochs):
        scan.add_epoch(epoch, epochs[epoch])
    by_update = sorted(scan.updates, key=lambda row: row["update"])
    if spoiled := [row for row in by_update if row["n_nonfinite"]]:
        log.warnings.append(
            f"update {ranges(row['update'] for row in spoiled)}: NaN or infinity in "
            f"{counted(sum(row['n_nonfinite'] for row in spoiled), 'live token')}; left out of all but n_loss_tokens"
        )
    if scan.not_logprobs:
        log.warnings.append(
            f"update {ranges(sorted(scan.not_logprobs))}: current_lp or sampler_lp has live values above 0, "
            "which are no log-probs; the statistics include them"
        )
    checks, epoch_checks = run_checks(scan.pooled, thresholds), check_epochs(by_update, thresholds)
    analysis = {
        "passed": False not in [check.passed for check in checks] + [check.passed for check in epoch_checks],
        "pooled": scan.pooled,
        "revised_checks": {check.key: check.passed for check in checks},
        "epoch_checks": [check._asdict() for check in epoch_checks],
        "sentinels": log.sentinels,
        "updates_executed": len(log.updates),
        "epochs": sorted(epochs),
        "thresholds": asdict(thresholds) | {"expected_calls": int(thresholds.expected_calls)},
        "count_mismatches": sorted(scan.mismatches, key=lambda row: row["update"]),
        "given_divergence": sorted(scan.given_divergence),
        "warnings": log.warnings,
        "delta_sweep": scan.sweep,
        "updates": by_update,
    }
    return strict_json(analysis)


def _check_size(root: Path, epoch: int, updates: list[list[Share]]) -> None:
    """Reads headers only, so a missing array or an oversized run fails before the long work."""
    total = 0
    for parts in updates:
        total += sum(count_positions(share.arrays) for share in parts)
        if total > MAX_EPOCH_POSITIONS:
            raise InputError(f"{root}: epoch {epoch} passes the limit of {MAX_EPOCH_POSITIONS:,} tokens, with padding")


class _Scan:
    """One pass over a run's arrays."""

    def __init__(
        self, dppo: DPPO, ppo: PPO, deltas: list[float], n_files: int, progress: Callable[[int, int], object] | None
    ) -> None:
        self._dppo, self._ppo, self._deltas = dppo, ppo, deltas
        self._n_done, self._n_files, self._progress = 0, n_files, progress
        self.pooled: Metrics = {}
        self.updates: list[dict[str, Any]] = []
        self.sweep: list[dict[str, Any]] = []
        self.mismatches: list[dict[str, Any]] = []
        self.not_logprobs: set[int] = set()
        self.given_divergence: set[int] = set()

    def add_epoch(self, epoch: int, updates: list[list[Share]]) -> None:
        whole, alternatives = DriftAccumulator(), {delta: DriftAccumulator(quantiles=()) for delta in self._deltas}
        for shares in updates:
            update = DriftAccumulator()
            kl_sum = sum(self._add_share(share, (whole, update), alternatives) for share in shares)
            row = update.compute().to_dict()
            row["capped_kl"] = kl_sum / max(1, (row["n_loss_tokens"] or 0) - (row["n_nonfinite"] or 0))
            dppo, ppo = self._settings(shares[0])
            settings = {"dppo": layout.encode_settings(dppo), "ppo": layout.encode_settings(ppo)}
            self.updates.append({"update": shares[0].update, "epoch": epoch, **row, **settings})

        stats = {"n_calls": len(updates), **whole.compute().to_dict()}
        self.pooled.update({f"epoch{epoch}_{name}": value for name, value in stats.items()})
        for delta, pool in alternatives.items():
            stats = pool.compute().to_dict()
            self.sweep.append({"epoch": epoch, "delta": delta, **{name: stats[name] for name in _SWEEP_KEYS}})

    def _settings(self, share: Share) -> tuple[DPPO, PPO]:
        return share.dppo or self._dppo, share.ppo or self._ppo

    def _add_share(
        self, share: Share, pools: Iterable[DriftAccumulator], alternatives: dict[float, DriftAccumulator]
    ) -> float:
        """Returns the sum of its tokens' capped KL."""
        batch = load_batch(share.arrays)
        if (divergence := load_divergence(share.arrays, batch)) is not None:
            self.given_divergence.add(share.update)
        if _has_positive_logprobs(batch):
            self.not_logprobs.add(share.update)
        dppo, ppo = self._settings(share)
        for pool in pools:
            pool.update(*batch, divergence=divergence, dppo=dppo, ppo=ppo)
        for delta, pool in alternatives.items():
            pool.update(*batch, divergence=divergence, dppo=replace(dppo, delta=delta, delta_high=None), ppo=ppo)

        counts = drift_stats(*batch, divergence=divergence, dppo=dppo, ppo=ppo, quantiles=()).to_dict()
        self.mismatches += [
            {"update": share.update, "rank": share.rank, "count": name, "logged": logged, "recomputed": counts[name]}
            for name, logged in share.logged.items()
            if not _agrees(logged, counts[name])
        ]
        self._n_done += 1
        if self._progress:
            self._progress(self._n_done, self._n_files)
        return _capped_kl_sum(batch)


def _capped_kl_sum(batch: Batch) -> float:
    log_ratio = batch.logprobs.float() - batch.old_logprobs.float()
    kl = (log_ratio.expm1() - log_ratio).clamp_(max=_MAX_TOKEN_KL)
    return kl.where(batch.mask & log_ratio.isfinite(), 0).sum().item()


def _has_positive_logprobs(batch: Batch) -> bool:
    # The plain maximum clears nearly every file, at a fraction of the masked test's cost.
    return any(
        values.numel() and not values.amax() <= _MAX_LOGPROB and ((values > _MAX_LOGPROB) & batch.mask).any()
        for values in (batch.logprobs, batch.old_logprobs)
    )


def _agrees(logged: object, recomputed: float | None) -> bool:
    try:
        return as_count("a count", logged) in (None, recomputed)
    except ValueError:
        return False
