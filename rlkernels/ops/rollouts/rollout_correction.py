"""`rollout_correction`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels import backends
from rlkernels._checks import check_choice, check_number
from rlkernels.backends.rollout_interface import (
    ACTIONS,
    CORRECTION_FIELDS,
    LEVELS,
    MEASURES,
    CorrectionOutput,
    CorrectionSpec,
    Samples,
)
from rlkernels.ops.arguments import FLOAT_DTYPES, REAL_DTYPES, result_dtype
from rlkernels.ops.registration import Op
from rlkernels.ops.rollouts.statistics import CorrectionStats
from rlkernels.ops.tokens.inputs import TokenLayout


class Correction(NamedTuple):
    """`weights` and `mask` have the shape of the log-probs, and go to `policy_loss` under the same names."""

    weights: Tensor
    mask: Tensor
    stats: CorrectionStats


def rollout_correction(
    logprobs: Tensor,
    sampler_logprobs: Tensor,
    mask: Tensor | None = None,
    *,
    level: str = "token",
    low: float | None = None,
    high: float | None = None,
    action: str = "clamp",
    measure: str = "ratio",
    cu_seqlens: Tensor | None = None,
    backend: str | None = None,
) -> Correction:
    """Importance weights for tokens that were sampled by another engine, or by older weights. They carry no gradient.

    A token's ratio is r = exp(x), where x is logprobs − sampler_logprobs, clamped to ±20.

    A live token whose x does not exist, as with a NaN, is left out of its sequence's product. It gets a NaN weight and
    is never rejected, so that it reaches the loss. TRL gives such a token a ratio of 1. For the same result, pass
    `torch.where(sampler_logprobs.isnan(), logprobs, sampler_logprobs)`.

    Args:
        logprobs: the trainer's, as `[B, T]` or `[N]`. Sequences packed by `cu_seqlens` are `[N]` or `[1, N]`.
        sampler_logprobs: the sampler's, of the same tokens.
        mask: non-zero where a token is live. Values under the mask have no effect.
        level: with `token`, a weight is the token's own r. With `sequence`, it is the product of the sequence's ratios,
            held within exp(±20), and with `geometric` their geometric mean. `any-token` keeps each token's r, and cuts
            a whole sequence if one of its tokens is out of bounds.
        low: the lower bound, if any. A value on a bound is inside.
        high: the upper bound, if any.
        action: out of bounds, `clamp` holds the weight, `zero` zeroes it, and `reject` also clears the token's mask.
            `clamp` cannot be used with `any-token`, `k2` or `k3`.
        measure: what the bounds apply to: the `ratio`, or one of the KL estimates `k2`, ½x², and `k3`, r − 1 − x. The
            level `sequence` sums an estimate and `geometric` averages it. An estimate takes no `low`.
        cu_seqlens: `[sequences + 1]` offsets into packed tokens.
        backend: `cpu`, `triton` or `reference`; by default the fastest for the device.

    Returns:
        `(weights, mask, stats)`. A weight is 0 wherever that mask is false. `CorrectionStats` describes the statistics.

    From TRL's settings:
        `token_truncate` and `sequence_truncate` are the levels `token` and `sequence`, with `low=clip_min` and
        `high=clip_max`. `token_mask` and `sequence_mask` are the same with `action="zero"`.

    From verl's settings:
        `rollout_is` is the level. A threshold of 2.0 is `high=2.0`, and `"0.5_2.0"` adds `low=0.5, action="zero"`.
        For `rollout_is_batch_normalize`, divide the weights by `stats.weight_mean`, or at the level `sequence` by
        `stats.sequence_weight_mean`.

        `rollout_rs` is `action="reject"`. Its rules `token_*`, `seq_sum_*`, `seq_mean_*` and `seq_max_*` are the levels
        `token`, `sequence`, `geometric` and `any-token`. The `*_k2` and `*_k3` rules are a `measure` with `high`. The
        `*_k1` rules bound the inverse ratio, so their threshold `"a_b"` is `low=1 / b, high=1 / a`. To combine rules,
        call once for each with the original mask, take the weights from one call, and join the masks with `&`.

    TRL and verl add up unclamped log-ratios, so their sequence weights differ where one token's is beyond ±20.
    """
    layout = TokenLayout("logprobs", logprobs, cu_seqlens)
    samples = Samples(
        layout.values,
        layout.rows("sampler_logprobs", sampler_logprobs, FLOAT_DTYPES),
        None if mask is None else layout.rows("mask", mask, REAL_DTYPES),
        layout.cu_seqlens,
    )
    weights, kept, totals = _correction_op(samples, _Options(_checked_spec(level, low, high, action, measure), backend))
    return Correction(weights.view(logprobs.shape), kept.view(logprobs.shape), CorrectionStats(totals))


def _checked_spec(level: str, low: float | None, high: float | None, action: str, measure: str) -> CorrectionSpec:
    check_choice("level", level, LEVELS)
    check_choice("action", action, ACTIONS)
    check_choice("measure", measure, MEASURES)
    if action == "clamp" and (measure != "ratio" or level == "any-token"):
        cause = f"level={level!r}" if measure == "ratio" else f"measure={measure!r}"
        raise ValueError(f"action must be 'zero' or 'reject' with {cause}, whose bounds are not those of the weight")
    if high is not None:
        check_number("high", high)
    if low is not None:
        check_number("low", low, or_equal=True, finite=True)
        if measure != "ratio":
            raise ValueError(f"low must be None with measure={measure!r}, which grows on both sides of a ratio of 1")
        if high is not None and low > high:
            raise ValueError(f"low must not exceed high ({high}); got {low}")
    return CorrectionSpec(
        level, measure, action, (-math.inf if low is None else low, math.inf if high is None else high)
    )


class _Options(NamedTuple):
    spec: CorrectionSpec
    backend: str | None


def _correct(samples: Samples, options: _Options) -> CorrectionOutput:
    return backends.select(options.backend, samples.logprobs).rollout_correction(samples, options.spec)


def _fake(samples: Samples, options: _Options) -> CorrectionOutput:
    like = samples.logprobs
    return CorrectionOutput(
        weights=like.new_empty(like.shape, dtype=result_dtype(like)),
        mask=like.new_empty(like.shape, dtype=torch.bool),
        totals=like.new_empty(len(CORRECTION_FIELDS), dtype=torch.float64),
    )


_correction_op = Op("rollout_correction", _correct, _fake)
