"""The correction for the sampler's mismatch: one launch over the tokens, and one over their partial sums."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rlkernels.backends.rollout_interface import (
    CORRECTION_FIELDS,
    CORRECTION_OF_SEQUENCES,
    CORRECTION_SUMS,
    CorrectionOutput,
    CorrectionSpec,
    Samples,
)
from rlkernels.backends.triton.exact import BLOCK, EXACT, INFINITY, clamp, count, count_five, exp, fold, maximum, nan
from rlkernels.backends.triton.launch import launch, register_limit, unspecialized_jit
from rlkernels.backends.triton.layout import (
    MAX_SUMMARIZING_PROGRAMS,
    Layout,
    Parameters,
    Sequences,
    Span,
    fill,
    load_live,
    load_parameters,
    load_values,
    locate,
    offsets_are_valid,
    pass_parameters,
)
from rlkernels.backends.triton.partials import combine_blocks, store_partials
from rlkernels.backends.triton.tokens import RATIO_LIMIT, comparable

_PARTIALS = CORRECTION_FIELDS[len(CORRECTION_OF_SEQUENCES) :]
_N_PARTIALS = tl.constexpr(len(_PARTIALS))
_N_OF_SEQUENCES = tl.constexpr(len(CORRECTION_OF_SEQUENCES))
_N_SUMS = tl.constexpr(len(CORRECTION_SUMS))
_TOKENS, _NONFINITE, _BELOW, _ABOVE, _WEIGHT_SUM = (
    tl.constexpr(_PARTIALS.index(name)) for name in ("n_loss_tokens", "n_nonfinite", "n_below", "n_above", "weight_sum")
)


class Mismatch(NamedTuple):
    """Of a block of tokens. One that is not usable has a ratio of 1."""

    live: tl.tensor
    usable: tl.tensor
    log_ratio: tl.tensor  # clamped
    ratio: tl.tensor
    approx_kl: tl.tensor
    measured: tl.tensor  # what the bounds apply to


class Summary(NamedTuple):
    """Of a whole sequence, repeated for each token of a block."""

    ratio: tl.tensor
    below: tl.tensor
    above: tl.tensor


@triton.jit
def _load(samples: tl.tuple, span: Span, index: tl.tensor, MEASURE: tl.constexpr) -> Mismatch:
    live = load_live(samples.mask, span, index)
    new = load_values(samples.logprobs, span, index, live)
    old = load_values(samples.sampler_logprobs, span, index, live)
    usable = live & comparable(new, old)
    log_ratio = tl.where(usable, clamp(new - old, RATIO_LIMIT), 0.0)
    ratio = exp(log_ratio)
    approx_kl = ratio - 1.0 - log_ratio
    measured = ratio if MEASURE == "ratio" else approx_kl if MEASURE == "k3" else 0.5 * (log_ratio * log_ratio)
    return Mismatch(live, usable, log_ratio, ratio, approx_kl, measured)


@triton.jit
def _summarize(
    samples: tl.tuple, span: Span, low: tl.tensor, high: tl.tensor, LEVEL: tl.constexpr, MEASURE: tl.constexpr
) -> Summary:
    """The compiler drops whichever sums the level and the measure do not use."""
    n_usable = tl.zeros((), tl.float64)
    n_below, n_above, log_ratio_sum, measured_sum = n_usable, n_usable, n_usable, n_usable
    start = span.length * 0
    while start < span.length:
        tokens = _load(samples, span, start + tl.arange(0, BLOCK), MEASURE)
        n_usable += count(tokens.usable)
        n_below += count(tokens.usable & (tokens.measured < low))
        n_above += count(tokens.usable & (tokens.measured > high))
        log_ratio_sum += fold(tokens.log_ratio)
        measured_sum += fold(tokens.measured)
        start += BLOCK
    if LEVEL == "geometric":
        log_ratio_sum /= tl.maximum(n_usable, 1.0)
        measured_sum /= tl.maximum(n_usable, 1.0)
    # The interpreter cannot broadcast the result of a comparison, so the numbers are broadcast.
    ratio = tl.broadcast_to(exp(clamp(log_ratio_sum.to(tl.float32), RATIO_LIMIT)), (BLOCK,))
    if LEVEL == "any-token":
        above = tl.broadcast_to(n_above, (BLOCK,)) > 0
        below = (tl.broadcast_to(n_below, (BLOCK,)) > 0) & ~above
    else:
        measured = ratio if MEASURE == "ratio" else tl.broadcast_to(measured_sum.to(tl.float32), (BLOCK,))
        below, above = measured < low, measured > high
    return Summary(ratio, below, above)


@unspecialized_jit
def _correction_kernel(
    samples: tl.tuple,
    cu_seqlens_ptr: tl.tensor,
    n_sequences: tl.int64,
    width: tl.int64,
    weights_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    bounds: Parameters,
    LEVEL: tl.constexpr,
    MEASURE: tl.constexpr,
    ACTION: tl.constexpr,
) -> None:
    sequences = Sequences(cu_seqlens_ptr, n_sequences, width)
    low, high = load_parameters(bounds)
    span = locate(sequences, tl.program_id(0))
    turn = tl.program_id(1).to(tl.int64)
    if turn * BLOCK >= span.length:
        return
    if LEVEL != "token":
        whole = _summarize(samples, span, low, high, LEVEL, MEASURE)

    while turn * BLOCK < span.length:
        index = turn * BLOCK + tl.arange(0, BLOCK)
        tokens = _load(samples, span, index, MEASURE)
        ratio = tokens.ratio if LEVEL == "token" or LEVEL == "any-token" else whole.ratio
        below = tokens.usable & (tokens.measured < low if LEVEL == "token" else whole.below)
        above = tokens.usable & (tokens.measured > high if LEVEL == "token" else whole.above)
        cut = below | above
        weight = tl.where(cut, tl.where(below, low, high) if ACTION == "clamp" else 0.0, ratio)
        weight = tl.where(tokens.usable, weight, 0.0)
        nonfinite = tokens.live & ~tokens.usable
        inside = index < span.length
        tl.store(weights_ptr + span.offset + index, tl.where(nonfinite, nan(), weight), mask=inside)
        tl.store(mask_ptr + span.offset + index, tokens.live & ~cut if ACTION == "reject" else tokens.live, mask=inside)

        n_live, n_nonfinite, n_below, n_above, _ = count_five((tokens.live, nonfinite, below, above, cut))
        sums = (fold(weight), fold(weight * weight), fold(tokens.log_ratio), fold(tokens.approx_kl))
        extremes = (maximum(ratio, tokens.usable), maximum(-ratio, tokens.usable))
        store_partials(partials_ptr, span.first_slot + turn, (n_live, n_nonfinite, n_below, n_above) + sums + extremes)
        turn += tl.num_programs(1)


@triton.jit
def _sums(field_ptr: tl.tensor, spans: Span) -> tl.tensor:
    return combine_blocks(field_ptr, spans, _N_PARTIALS, MAXIMUM=False)


@unspecialized_jit
def _correction_totals_kernel(
    partials_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    n_sequences: tl.int64,
    width: tl.int64,
    weights_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    totals_ptr: tl.tensor,
) -> None:
    """One program a field."""
    sequences = Sequences(cu_seqlens_ptr, n_sequences, width)
    field = tl.program_id(0)
    field_ptr = partials_ptr + (field - _N_OF_SEQUENCES)
    total = tl.where(field < _N_SUMS, 0.0, -INFINITY).to(tl.float64)
    first = tl.zeros((), tl.int64)
    while first < sequences.count:
        spans = locate(sequences, first + tl.arange(0, BLOCK))
        if field == 0:
            total += count(_sums(partials_ptr + _TOKENS, spans) > 0)
        elif field == 1:
            total += count(_sums(partials_ptr + _BELOW, spans) + _sums(partials_ptr + _ABOVE, spans) > 0)
        elif field == 2:
            lengths = _sums(partials_ptr + _TOKENS, spans) - _sums(partials_ptr + _NONFINITE, spans)
            total += fold(_sums(partials_ptr + _WEIGHT_SUM, spans) / tl.maximum(lengths, 1.0))
        elif field < _N_SUMS:
            total += fold(_sums(field_ptr, spans))
        else:
            total = tl.maximum(total, tl.max(combine_blocks(field_ptr, spans, _N_PARTIALS, MAXIMUM=True)))
        first += BLOCK
    if sequences.cu_seqlens_ptr is not None:  # noqa: SIM102 (decided at compile time)
        if field == 0:
            valid = offsets_are_valid(sequences)
            total = tl.where(valid, total, nan())
            fill(weights_ptr, tl.where(valid, 0, sequences.width), nan())
            fill(mask_ptr, tl.where(valid, 0, sequences.width), True)
    tl.store(totals_ptr + field, total)


def rollout_correction(samples: Samples, spec: CorrectionSpec) -> CorrectionOutput:
    like, layout = samples.logprobs, Layout(samples.logprobs, samples.cu_seqlens)
    partials = like.new_empty((layout.n_slots, len(_PARTIALS)), dtype=torch.float64)
    weights, mask = like.new_empty(like.shape, dtype=torch.float32), like.new_empty(like.shape, dtype=torch.bool)
    totals = partials.new_empty(len(CORRECTION_FIELDS))
    grid = layout.grid() if spec.level == "token" else layout.grid(MAX_SUMMARIZING_PROGRAMS)
    arguments = (layout.columns(samples), *layout.sequences, weights, mask, partials, pass_parameters(spec.bounds))
    choices = {"LEVEL": spec.level, "MEASURE": spec.measure, "ACTION": spec.action}
    launch(_correction_kernel, grid, like.device, *arguments, **choices, **EXACT, **register_limit(255))
    tensors = (partials, *layout.sequences, weights, mask, totals)
    launch(_correction_totals_kernel, (len(totals),), like.device, *tensors, **EXACT, **register_limit(255))
    return CorrectionOutput(weights, mask, totals)
