"""The statistics of `rollout_correction` and `value_loss`, and how they pool."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from rlkernels.backends.rollout_interface import CORRECTION_FIELDS, CORRECTION_SUMS
from rlkernels.ops.distributed import collectives
from rlkernels.results import LOSS_FIELDS, Figure, Number, Statistics, count_of, extreme_of, mean_of, n_finite, where


@dataclass(frozen=True, eq=False, repr=False)
class _Totals(Statistics):
    _totals: Tensor

    _FIELDS: ClassVar[tuple[str, ...]]
    _N_SUMS: ClassVar[int]  # the remaining fields are maxima
    _FIGURES: ClassVar[dict[str, Figure]]

    def _vector(self) -> tuple[Tensor, tuple[str, ...]]:
        return self._totals, self._FIELDS

    def _figures(self) -> dict[str, Figure]:
        return self._FIGURES

    @classmethod
    def merge(cls, stats: Self | Iterable[Self], *, group: "collectives.Group | None" = None) -> Self:
        """The statistics of several calls as those of one call on all their tokens.

        With `group`, every rank must call it, even with no statistics, and each gets the same result.
        """
        parts = list(stats) if isinstance(stats, Iterable) else [stats]
        for part in parts:
            if not isinstance(part, cls):
                raise TypeError(f"stats must be a {cls.__name__}, or several; got {type(part).__name__}")
        device = parts[0]._totals.device if parts else "cpu"
        totals = torch.zeros(len(cls._FIELDS), dtype=torch.float64, device=device)
        totals[cls._N_SUMS :] = -math.inf
        totals = _pool([totals, *(part._totals.to(device) for part in parts)], cls._N_SUMS)
        return cls(totals if group is None else _over_ranks(totals, cls._N_SUMS, group))


def _pool(parts: Iterable[Tensor], n_sums: int) -> Tensor:
    return functools.reduce(lambda a, b: torch.cat([(a + b)[:n_sums], a.maximum(b)[n_sums:]]), parts)


@collectives.outside_graphs
def _over_ranks(totals: Tensor, n_sums: int, group: collectives.Group) -> Tensor:
    collectives.check_group(group)
    return _pool(collectives.all_gather(totals.to(collectives.exchange_device(group, totals.device)), group), n_sums)


def _effective_share(totals: dict[str, Number]) -> Number:
    """(Σw)² / (n·Σw²)"""
    bound = n_finite(totals) * totals["weight_square_sum"]
    return totals["weight_sum"] * totals["weight_sum"] / where(bound == 0, math.nan, bound)


_COUNTS = {name: count_of(name) for name in ("n_loss_tokens", "n_nonfinite", "n_sequences")}


class CorrectionStats(_Totals):
    """How far the sampler is from the trainer, and what the correction cut.

    Each figure is a key of `to_dict()` and an attribute. Means and fractions leave out non-finite tokens.

    Attributes:
        n_loss_tokens, n_sequences: the live tokens before any rejection, and the sequences that have one.
        n_nonfinite: the live tokens that have no log-ratio.
        n_below, n_above, below_fraction, above_fraction: the tokens that were cut on each side. A sequence that is cut
            counts all its tokens, and counts them as above if it is out on both sides.
        n_cut_sequences, cut_sequence_fraction: the sequences with a token that was cut.
        weight_mean, sequence_weight_mean: the mean of the returned weights, and the mean of each sequence's mean.
        effective_sample_size: (Σw)² / (n·Σw²) over the n weights. It is 1 if all are equal, and small if few dominate.
        ratio_min, ratio_max: the extremes of the weights before the bounds act.
        log_ratio_mean, approx_kl: the means over tokens of ln r and of r − 1 − ln r.
    """

    _FIELDS, _N_SUMS = CORRECTION_FIELDS, len(CORRECTION_SUMS)
    _FIGURES: ClassVar = {
        **_COUNTS,
        **{name: count_of(name) for name in ("n_below", "n_above", "n_cut_sequences")},
        "below_fraction": mean_of("n_below", over=n_finite),
        "above_fraction": mean_of("n_above", over=n_finite),
        "cut_sequence_fraction": mean_of("n_cut_sequences", over=_COUNTS["n_sequences"].formula),
        "weight_mean": mean_of("weight_sum", over=n_finite),
        "sequence_weight_mean": mean_of("sequence_weight_sum", over=_COUNTS["n_sequences"].formula),
        "effective_sample_size": Figure(_effective_share),
        "ratio_min": extreme_of("max_negated_ratio", sign=-1.0),
        "ratio_max": extreme_of("max_ratio"),
        "log_ratio_mean": mean_of("log_ratio_sum", over=n_finite),
        "approx_kl": mean_of("approx_kl_sum", over=n_finite),
    }


# The loss driver counts clipped tokens by the sign of what is, for the critic, the return.
_CLIPPED = ("n_clipped_pos_adv", "n_clipped_neg_adv", "n_clipped_zero_adv")


class ValueStats(_Totals):
    """How often the clip held the critic back. Each figure is a key of `to_dict()` and an attribute.

    Attributes:
        n_loss_tokens, n_sequences, n_nonfinite: as in `LossStats`.
        n_clipped, clip_fraction: the clipped tokens, and their share of the live tokens that are finite.
    """

    _FIELDS, _N_SUMS = LOSS_FIELDS, len(LOSS_FIELDS)
    _FIGURES: ClassVar = {
        **_COUNTS,
        "n_clipped": count_of(*_CLIPPED),
        "clip_fraction": mean_of(*_CLIPPED, over=n_finite),
    }
