"""What the ops return. Statistics are one float64 vector on the inputs' device until `to_dict()` reads it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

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
_QUANTILE_PREFIX = "policy_drift_abs_p_q"

Metrics = dict[str, int | float | None]
# A float on the host, or a 0-d tensor on the device: each figure has one formula for both.
Number = Any


def quantile_key(level: float) -> str:
    return f"{_QUANTILE_PREFIX}{100 * level + 0.0:.10g}"


class Figure(NamedTuple):
    formula: Callable[[dict[str, Number]], Number]  # of the vector's fields; NaN where there is nothing to measure
    is_count: bool = False


def where(condition: Number, chosen: Number, otherwise: Number) -> Number:
    if type(condition) is bool:
        return chosen if condition else otherwise
    return torch.where(condition, chosen, otherwise)


def _sum_of(field: str, *others: str) -> Callable[[dict[str, Number]], Number]:
    if not others:
        return lambda totals: totals[field]
    rest = _sum_of(*others)
    return lambda totals: totals[field] + rest(totals)


def count_of(*fields: str) -> Figure:
    return Figure(_sum_of(*fields), is_count=True)


def mean_of(*fields: str, over: Callable[[dict[str, Number]], Number]) -> Figure:
    total = _sum_of(*fields)

    def formula(totals: dict[str, Number]) -> Number:
        count = over(totals)
        return total(totals) / where(count == 0, math.nan, count)

    return Figure(formula)


def n_finite(totals: dict[str, Number]) -> Number:
    return totals["n_loss_tokens"] - totals["n_nonfinite"]


class Statistics:
    """Each key of `to_dict()` is also an attribute: a 0-d tensor on the device, which takes no sync."""

    def _vector(self) -> tuple[Tensor, tuple[str, ...]]:
        """The values, and the name of each."""
        raise NotImplementedError

    def _figures(self) -> dict[str, Figure]:
        raise NotImplementedError

    def to_dict(self, *, drop_none: bool = False) -> Metrics:
        """All the figures as JSON-ready numbers, in one transfer from the device.

        A mean of no tokens is None here, and NaN as an attribute. `drop_none` leaves it out, for a logger that takes
        only numbers, such as TensorBoard.
        """
        values, fields = self._vector()
        totals = dict(zip(fields, values.tolist(), strict=True))
        metrics: Metrics = {}
        for key, (formula, is_count) in self._figures().items():
            value = formula(totals)
            if not math.isnan(value):
                metrics[key] = int(value) if is_count else value
            elif is_count:  # how a kernel that cannot raise reports bad offsets
                raise ValueError("cu_seqlens must start at 0, never decrease and end at the number of tokens")
            elif not drop_none:
                metrics[key] = None
        return metrics

    def __getattr__(self, key: str) -> Tensor:
        if key.startswith("_") or key not in self._figures():
            raise AttributeError(f"{type(self).__name__} has no figure {key!r}", name=key, obj=self)
        values, fields = self._vector()
        formula, is_count = self._figures()[key]
        value: Tensor = formula(dict(zip(fields, values.unbind(), strict=True)))
        return value.long() if is_count else value

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._figures()]

    def __repr__(self) -> str:
        try:
            metrics = self.to_dict().items()
        except (RuntimeError, TypeError, ValueError) as error:  # bad offsets, or a tensor without values
            return f"{type(self).__name__}(<{error}>)"
        figures = (f"{key}={value:.6g}" if isinstance(value, float) else f"{key}={value}" for key, value in metrics)
        return f"{type(self).__name__}({', '.join(figures)})"


_LOSS_FIGURES = {
    **{name: count_of(name) for name in (*LOSS_COUNTS, "n_sequences")},
    "clip_fraction": mean_of("n_clipped_pos_adv", "n_clipped_neg_adv", over=n_finite),
    "log_ratio_mean": mean_of("log_ratio_sum", over=n_finite),
    "approx_kl": mean_of("approx_kl_sum", over=n_finite),
}
_PENALIZED_LOSS_FIGURES = {**_LOSS_FIGURES, "kl_penalty": mean_of("kl_penalty_sum", over=n_finite)}


@dataclass(frozen=True, eq=False, repr=False)
class LossStats(Statistics):
    """What the objective did on one call, or on several that were merged.

    Each figure is a key of `to_dict()`, and an attribute that gives a 0-d tensor without waiting for a GPU.

    Attributes:
        n_loss_tokens, n_sequences: the live tokens, and the sequences that have one.
        n_nonfinite: the live tokens whose loss is NaN or infinite. The figures below leave them out.
        n_clipped_pos_adv, n_clipped_neg_adv: the clipped or blocked tokens with a positive or a negative advantage.
        clip_fraction: the share of the live tokens that those two make up.
        n_clipped_zero_adv: those with an advantage of 0. They had no gradient to lose, so no fraction counts them.
        n_capped: the tokens whose ratio r was held by a cap or a dual clip.
        log_ratio_mean, approx_kl: the means of ln r and of r − 1 − ln r.
        kl_penalty: the mean KL estimate, before it is multiplied by `coef`. It exists only if there is a penalty.
    """

    _totals: Tensor
    _has_kl_penalty: bool | None  # None for a merge of no calls

    def _vector(self) -> tuple[Tensor, tuple[str, ...]]:
        return self._totals, LOSS_FIELDS

    def _figures(self) -> dict[str, Figure]:
        return _PENALIZED_LOSS_FIGURES if self._has_kl_penalty else _LOSS_FIGURES


def extreme_of(*fields: str, sign: float = 1.0) -> Figure:
    def formula(totals: dict[str, Number]) -> Number:
        first, last = totals[fields[0]], totals[fields[-1]]
        maximum = where(last > first, last, first)
        return where(maximum == -math.inf, math.nan, sign * maximum + 0.0)

    return Figure(formula)


def _quantile(index: int, level: float) -> Figure:
    """torch.quantile's linear rule, which works from the nearer of the two order statistics."""
    field_below, field_above = f"below {index}", f"above {index}"

    def formula(totals: dict[str, Number]) -> Number:
        count, below, above = n_finite(totals), totals[field_below], totals[field_above]
        weight, gap = level * (count - 1) % 1.0, above - below
        return where(count == 0, math.nan, where(weight < 0.5, below + gap * weight, above - gap * (1.0 - weight)))

    return Figure(formula)


_REMOVED = ("removed_nonzero_grad_pos", "removed_nonzero_grad_neg")
_WITH_ADVANTAGE = count_of("n_pos_adv", "n_neg_adv")
_DRIFT_MEANS = {
    **{name: count_of(name) for name in DRIFT_COUNTS},
    "n_nonzero_adv_tokens": _WITH_ADVANTAGE,
    "dppo_masked": count_of(*_REMOVED),
    "dppo_masked_token_fraction": mean_of(*_REMOVED, over=n_finite),
    "dppo_masked_nonzero_adv_fraction": mean_of(*_REMOVED, over=_WITH_ADVANTAGE.formula),
    "ppo_clip_fraction": mean_of("ppo_clipped", over=n_finite),
    "ppo_clip_nonzero_adv_fraction": mean_of("ppo_clipped", over=_WITH_ADVANTAGE.formula),
    "policy_drift_abs_p_mean": mean_of("abs_drift_sum", over=n_finite),
}
_DRIFT_EXTREMES = {
    "policy_drift_abs_p_max": extreme_of("max_rise", "max_fall"),
    "signed_drift_min": extreme_of("max_fall", sign=-1.0),
    "signed_drift_max": extreme_of("max_rise"),
    "pos_adv_drift_max": extreme_of("max_rise_pos_adv"),
    "neg_adv_drift_min": extreme_of("max_fall_neg_adv", sign=-1.0),
    "approx_kl": mean_of("approx_kl_sum", over=n_finite),
}


def _drift_fields(n_levels: int) -> tuple[str, ...]:
    return *DRIFT_FIELDS, *(f"{side} {index}" for index in range(n_levels) for side in ("below", "above"))


def _drift_table(levels: tuple[float, ...]) -> tuple[tuple[str, ...], dict[str, Figure]]:
    """The fields of the vector, and the figures."""
    quantiles = {quantile_key(level): _quantile(index, level) for index, level in enumerate(levels)}
    return _drift_fields(len(levels)), {**_DRIFT_MEANS, **quantiles, **_DRIFT_EXTREMES}


_remembered_drift_table = functools.lru_cache(_drift_table)


@dataclass(frozen=True, eq=False, repr=False)
class DriftStats(Statistics):
    """How far the policy has moved, and what DPPO and PPO would do about it.

    Each figure is a key of `to_dict()`, and an attribute that gives a 0-d tensor without waiting for a GPU. Here A is
    the advantage, r is the ratio p / q, and d is the signed drift p − q.

    Attributes:
        n_loss_tokens, n_nonfinite: the live tokens, and the non-finite ones among them, which all others leave out.
        n_pos_adv, n_neg_adv, n_nonzero_adv_tokens: the tokens with A > 0, A < 0 and A ≠ 0.
        removed_nonzero_grad_pos, removed_nonzero_grad_neg: the tokens with A > 0, and with A < 0, that DPPO blocks.
        dppo_masked: the sum of those two.
        dppo_masked_token_fraction, dppo_masked_nonzero_adv_fraction: its share of all tokens, and of those with A ≠ 0.
        ppo_clipped, ppo_clip_fraction, ppo_clip_nonzero_adv_fraction: the same count and shares for PPO's clip.
        ratio_cap_hits, ratio_cap_hits_nonzero_adv: the tokens whose r is above DPPO's cap, and those with A ≠ 0.
        policy_drift_abs_p_mean, policy_drift_abs_p_max: the mean and the maximum of |d|.
        policy_drift_abs_p_q50, policy_drift_abs_p_q90, policy_drift_abs_p_q99: the default quantiles of |d|.
        signed_drift_min, signed_drift_max: the extremes of d.
        pos_adv_drift_max, neg_adv_drift_min: the largest d where A > 0, and the smallest where A < 0.
        abs_drift_gt_delta_tokens: the tokens with |d| > δ.
        approx_kl: the mean of r − 1 − ln r.
    """

    _values: Tensor  # DRIFT_FIELDS, then the order statistics below and above each quantile
    _quantiles: tuple[float, ...]

    def _vector(self) -> tuple[Tensor, tuple[str, ...]]:
        return self._values, self._table()[0]

    def _figures(self) -> dict[str, Figure]:
        return self._table()[1]

    def __getattr__(self, key: str) -> Tensor:
        if not is_dynamo_compiling() or not len(self._quantiles):
            return super().__getattr__(key)
        # In a graph the levels may be symbolic. Their keys cannot be spelt then, but they can be compared with one.
        totals, neighbours = self._values[: len(DRIFT_FIELDS)], self._values[len(DRIFT_FIELDS) :]
        if key.startswith(_QUANTILE_PREFIX):
            percent = float(key.removeprefix(_QUANTILE_PREFIX))
            for index, level in enumerate(self._quantiles):
                if abs(100 * level - percent) <= 5e-10 * percent:  # a key has ten digits
                    values = torch.cat([totals, neighbours[2 * index : 2 * index + 2]]).unbind()
                    return _quantile(0, level).formula(dict(zip(_drift_fields(1), values, strict=True)))
        return getattr(DriftStats(totals, ()), key)

    def _table(self) -> tuple[tuple[str, ...], dict[str, Figure]]:
        return (_drift_table if is_dynamo_compiling() else _remembered_drift_table)(self._quantiles)


class PolicyLoss(NamedTuple):
    loss: Tensor
    stats: LossStats


class TokenScores(NamedTuple):
    """`entropy` and `extra_logprobs` are None unless they were asked for."""

    logprobs: Tensor
    entropy: Tensor | None
    extra_logprobs: Tensor | None


class ScoredLoss(NamedTuple):
    """A loss that was taken from hidden states or from a model. `scores` carries no gradient."""

    loss: Tensor
    stats: LossStats
    scores: TokenScores
