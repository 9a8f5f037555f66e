"""What the ops return. Statistics are one float64 vector on the inputs' device until `to_dict()` reads it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

# The layouts of the vectors, shared by every backend. float64 holds any count below 2⁵³ exactly.
LOSS_COUNTS = (
    "n_loss_tokens",
    "n_nonfinite",
    "n_clipped_pos_adv",
    "n_clipped_neg_adv",
    "n_clipped_zero_adv",
    "n_capped",
)
LOSS_FIELDS = (*LOSS_COUNTS, "log_ratio_sum", "approx_kl_sum", "kl_penalty_sum", "n_sequences")

DRIFT_COUNTS = (
    "n_loss_tokens",
    "n_nonfinite",
    "n_pos_adv",
    "n_neg_adv",
    "removed_nonzero_grad_pos",
    "removed_nonzero_grad_neg",
    "ppo_clipped",
    "ratio_cap_hits",
    "ratio_cap_hits_nonzero_adv",
    "abs_drift_gt_delta_tokens",
)
DRIFT_SUMS = (*DRIFT_COUNTS, "abs_drift_sum", "approx_kl_sum")
# A rise is p − q and a fall is q − p, so that every extreme pools by a maximum. An empty set has −inf.
DRIFT_MAXIMA = ("max_rise", "max_fall", "max_rise_pos_adv", "max_fall_neg_adv")
DRIFT_FIELDS = (*DRIFT_SUMS, *DRIFT_MAXIMA)

Metrics = dict[str, int | float | None]


def quantile_key(level: float) -> str:
    return f"policy_drift_abs_p_q{100 * level:.10g}"


def _mean(total: float, count: float) -> float | None:
    return total / count if count else None


def _extreme(maximum: float, sign: float = 1.0) -> float | None:
    return None if maximum == -math.inf else sign * maximum + 0.0


def _interpolate(level: float, count: int, below: float, above: float) -> float | None:
    """torch.quantile's linear rule, which works from the nearer of the two order statistics."""
    if not count:
        return None
    weight = level * (count - 1) % 1.0
    gap = above - below
    return below + gap * weight if weight < 0.5 else above - gap * (1.0 - weight)


@dataclass(frozen=True, eq=False)
class LossStats:
    """What the objective did on one call of `policy_loss`, or on several that were merged."""

    _totals: Tensor
    _has_kl_penalty: bool | None  # None for a merge of no calls

    def to_dict(self) -> Metrics:
        """JSON-ready numbers, in one transfer. Means and fractions leave out non-finite tokens."""
        totals = dict(zip(LOSS_FIELDS, self._totals.tolist(), strict=True))
        if math.isnan(totals["n_sequences"]):
            raise ValueError("cu_seqlens must start at 0, never decrease and end at the number of tokens")
        finite = totals["n_loss_tokens"] - totals["n_nonfinite"]
        metrics: Metrics = {name: int(totals[name]) for name in (*LOSS_COUNTS, "n_sequences")}
        metrics["clip_fraction"] = _mean(totals["n_clipped_pos_adv"] + totals["n_clipped_neg_adv"], finite)
        metrics["log_ratio_mean"] = _mean(totals["log_ratio_sum"], finite)
        metrics["approx_kl"] = _mean(totals["approx_kl_sum"], finite)
        if self._has_kl_penalty:
            metrics["kl_penalty"] = _mean(totals["kl_penalty_sum"], finite)
        return metrics


class PolicyLoss(NamedTuple):
    loss: Tensor
    stats: LossStats


class TokenScores(NamedTuple):
    """`entropy` and `extra_logprobs` are None unless they were asked for."""

    logprobs: Tensor
    entropy: Tensor | None
    extra_logprobs: Tensor | None


@dataclass(frozen=True, eq=False)
class DriftStats:
    """How far the policy has moved, and what DPPO and PPO would do about it."""

    _values: Tensor  # DRIFT_FIELDS, then the order statistics below and above each quantile
    _quantiles: tuple[float, ...]

    def to_dict(self) -> Metrics:
        """JSON-ready numbers, in one transfer. All but `n_loss_tokens` leave out non-finite tokens."""
        values = self._values.tolist()
        totals = dict(zip(DRIFT_FIELDS, values, strict=False))
        neighbours = values[len(DRIFT_FIELDS) :]
        counts = {name: int(totals[name]) for name in DRIFT_COUNTS}
        finite = counts["n_loss_tokens"] - counts["n_nonfinite"]
        with_advantage = counts["n_pos_adv"] + counts["n_neg_adv"]
        masked = counts["removed_nonzero_grad_pos"] + counts["removed_nonzero_grad_neg"]
        return {
            **counts,
            "n_nonzero_adv_tokens": with_advantage,
            "dppo_masked": masked,
            "dppo_masked_token_fraction": _mean(masked, finite),
            "dppo_masked_nonzero_adv_fraction": _mean(masked, with_advantage),
            "ppo_clip_fraction": _mean(counts["ppo_clipped"], finite),
            "ppo_clip_nonzero_adv_fraction": _mean(counts["ppo_clipped"], with_advantage),
            "policy_drift_abs_p_mean": _mean(totals["abs_drift_sum"], finite),
            **{
                quantile_key(level): _interpolate(level, finite, neighbours[2 * index], neighbours[2 * index + 1])
                for index, level in enumerate(self._quantiles)
            },
            "policy_drift_abs_p_max": _extreme(max(totals["max_rise"], totals["max_fall"])),
            "signed_drift_min": _extreme(totals["max_fall"], -1.0),
            "signed_drift_max": _extreme(totals["max_rise"]),
            "pos_adv_drift_max": _extreme(totals["max_rise_pos_adv"]),
            "neg_adv_drift_min": _extreme(totals["max_fall_neg_adv"], -1.0),
            "approx_kl": _mean(totals["approx_kl_sum"], finite),
        }
