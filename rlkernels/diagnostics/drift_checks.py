"""The checks that the trust region acted in the second pass over the rollouts, and was overrun in no pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, NamedTuple

from rlkernels._checks import check_number, checked_count

CHECKED_EPOCH = 2
# Updates over the limit make one burst while they are at most _BURST_GAP apart within their epoch.
_BURST_GAP, _BURST_UPDATES, _BURST_TOKENS = 10, 3, 30
# A policy that a spike has destroyed may go on moving for this many updates.
_SETTLING_UPDATES = 5
# A rise begins where it has gone this far from the usual share to the limit.
_FOOT = 0.2


class _DefaultCount(int):
    """Tells the default from the same number, asked for."""


@dataclass(frozen=True)
class DriftThresholds:
    """What `analyze_drift` requires, of epoch 2 unless stated. Every bound is inclusive.

    Args:
        min_masked_fraction, max_masked_fraction: bound the share of tokens that DPPO masks, in the check
            `dppo_masked_in_range`. The upper bound also holds for every epoch, over time.
        min_clip_fraction: the least share that PPO would clip, in `ppo_clip_ge_0.0005`.
        min_drift_q90: the least 90th percentile of drift, in `drift_q90_ge_0.005`.
        expected_calls: the number of updates, in `all_8_second_epoch_calls`. It can fail a run only if you give it.
            Otherwise the check is True for 8 updates, and None for any other number.
        max_kl: the most KL from the anchor, in nats a token, that a single update of any epoch may have.
        max_fresh_kl: the same for fresh rollouts, which are those of the first epoch, pooled or in a burst of updates.

    The number in a check's name follows its bound. Two more checks, `removed_grad_pos_present` and
    `removed_grad_neg_present`, require that some gradient is removed for that sign of the advantage. A check is None,
    and never fails, if the run has no epoch 2 or no advantage of its sign.
    """

    min_masked_fraction: float = 0.001
    max_masked_fraction: float = 0.3
    min_clip_fraction: float = 0.0005
    min_drift_q90: float = 0.005
    expected_calls: int = _DefaultCount(8)
    max_kl: float = 1.0
    max_fresh_kl: float = 0.2

    def __post_init__(self) -> None:
        for name in ("min_masked_fraction", "max_masked_fraction", "min_clip_fraction", "min_drift_q90"):
            check_number(name, getattr(self, name), or_equal=True, at_most=1)
        for name in ("max_kl", "max_fresh_kl"):
            check_number(name, getattr(self, name), finite=True)
        if self.min_masked_fraction > self.max_masked_fraction:
            raise ValueError(
                f"min_masked_fraction must not exceed max_masked_fraction ({self.max_masked_fraction}); "
                f"got {self.min_masked_fraction}"
            )
        if not isinstance(self.expected_calls, _DefaultCount):
            object.__setattr__(self, "expected_calls", checked_count("expected_calls", self.expected_calls, 1))


class Check(NamedTuple):
    key: str
    label: str
    required: str
    measured: float | None
    passed: bool | None  # None: does not apply


class EpochCheck(NamedTuple):
    """Shares count the tokens that DPPO masks, and those that are not finite."""

    epoch: int
    passed: bool | None  # None: it has no tokens
    pooled_fraction: float | None = None
    worst_fraction: float | None = None
    worst_update: int | None = None
    n_updates_over_limit: int = 0
    began_at_update: int | None = None  # of a failure: the foot of its rise
    over_limit_at_update: int | None = None
    worst_kl: float | None = None
    failed_threshold: str | None = None  # the field of `DriftThresholds` that was passed first


def run_checks(pooled: dict[str, Any], limits: DriftThresholds) -> list[Check]:
    """`pooled` is the part of the analysis of that name."""

    def check(key: str, label: str, name: str, low: float, high: float | None = None, given: str = "n_calls") -> Check:
        measured = pooled.get(f"epoch{CHECKED_EPOCH}_{name}")
        required = f"at least {low:g}" if high is None else f"{low}" if low == high else f"{low:g} to {high:g}"
        if not pooled.get(f"epoch{CHECKED_EPOCH}_{given}"):
            return Check(key, label, required, None, None)
        passed = measured is not None and measured >= low and (high is None or measured <= high)
        return Check(key, label, required, measured, passed)

    masked = limits.min_masked_fraction, limits.max_masked_fraction
    clip, q90, calls = limits.min_clip_fraction, limits.min_drift_q90, limits.expected_calls
    count = check(f"all_{calls}_second_epoch_calls", "Calls", "n_calls", calls, calls)
    if isinstance(calls, _DefaultCount):
        count = count._replace(required="", passed=count.passed or None)
    return [
        check("dppo_masked_in_range", "DPPO masked fraction", "dppo_masked_token_fraction", *masked),
        check(f"ppo_clip_ge_{clip:g}", "PPO clip fraction", "ppo_clip_fraction", clip),
        check(f"drift_q90_ge_{q90:g}", "Drift q90", "policy_drift_abs_p_q90", q90),
        check("removed_grad_pos_present", "Gradients removed, A > 0", "removed_nonzero_grad_pos", 1, given="n_pos_adv"),
        check("removed_grad_neg_present", "Gradients removed, A < 0", "removed_nonzero_grad_neg", 1, given="n_neg_adv"),
        count,
    ]


def check_epochs(updates: Sequence[dict[str, Any]], limits: DriftThresholds) -> list[EpochCheck]:
    """`updates` is the part of the analysis of that name."""
    epochs: dict[int, list[dict[str, Any]]] = {row["epoch"]: [] for row in updates}
    for row in updates:
        if row["n_loss_tokens"]:
            epochs[row["epoch"]].append(row)
    fresh = 0 if 0 in epochs else 1
    return [_check_epoch(epoch, epochs[epoch], limits, epoch == fresh) for epoch in sorted(epochs)]


def _check_epoch(epoch: int, rows: list[dict[str, Any]], limits: DriftThresholds, is_fresh: bool) -> EpochCheck:
    if not rows:
        return EpochCheck(epoch, None)
    sizes, kls = [row["n_loss_tokens"] for row in rows], [row["capped_kl"] for row in rows]
    lost = [row["dppo_masked"] + row["n_nonfinite"] for row in rows]
    shares = [count / size for count, size in zip(lost, sizes, strict=True)]
    # Fresh rollouts need not drift at all.
    least_drift = 0 if is_fresh else limits.min_drift_q90
    learning = [row["n_nonzero_adv_tokens"] > 0 and (row["policy_drift_abs_p_q90"] or 0) >= least_drift for row in rows]

    def lasting(values: list[float], limit: float, tokens: list[int]) -> list[int]:
        """The updates at which a lasting burst starts, and then the first over the limit if the whole epoch is."""
        over = [index for index, value in enumerate(values) if value > limit]
        bursts = [burst for burst in _lasting_bursts(over, learning) if sum(tokens[i] for i in burst) >= _BURST_TOKENS]
        return [burst[0] for burst in bursts] + (over[:1] if fmean(values, sizes) > limit else [])

    far = [index for index, kl in enumerate(kls) if kl > limits.max_kl and sizes[index] >= _BURST_TOKENS]
    crossings = {
        "max_kl": far or lasting(kls, limits.max_kl, sizes),
        "max_masked_fraction": lasting(shares, limits.max_masked_fraction, lost),
        "max_fresh_kl": lasting(kls, limits.max_fresh_kl, sizes) if is_fresh else [],
    }
    worst, n_over = max(shares), sum(share > limits.max_masked_fraction for share in shares)
    check = EpochCheck(
        epoch, True, sum(lost) / sum(sizes), worst, rows[shares.index(worst)]["update"], n_over, worst_kl=max(kls)
    )
    if not (failed := {name: indices[0] for name, indices in crossings.items() if indices}):
        return check
    name = min(failed, key=failed.__getitem__)
    index, values = failed[name], shares if name == "max_masked_fraction" else kls
    return check._replace(
        passed=False,
        began_at_update=rows[_foot(values, index, getattr(limits, name))]["update"],
        over_limit_at_update=rows[index]["update"],
        failed_threshold=name,
    )


def _lasting_bursts(over: list[int], learning: list[bool]) -> list[list[int]]:
    """All but the spikes that the run recovers from. To stop drifting is no recovery: a dead policy does that too."""
    bursts: list[list[int]] = []
    for index in over:
        if not bursts or index - bursts[-1][-1] > _BURST_GAP:
            bursts.append([])
        bursts[-1].append(index)

    def recovers(later: list[bool]) -> bool:
        return any(later[min(_SETTLING_UPDATES, len(later) // 2) :])

    return [burst for burst in bursts if len(burst) >= _BURST_UPDATES or not recovers(learning[burst[-1] + 1 :])]


def _foot(values: list[float], crossing: int, limit: float) -> int:
    foot, usual = crossing, median(values[:crossing] or [0.0])
    while foot and values[foot - 1] > usual + _FOOT * (limit - usual):
        foot -= 1
    return foot
