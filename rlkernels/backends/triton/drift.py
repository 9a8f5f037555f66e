"""The DPPO mask, and every drift statistic but the quantiles."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlkernels.backends.interface import Tokens
from rlkernels.backends.triton.exact import BLOCK, EXACT, INFINITY, count_five, exp, fold, is_finite
from rlkernels.backends.triton.launch import launch, unspecialized_jit
from rlkernels.backends.triton.objectives import OBJECTIVES, ppo
from rlkernels.backends.triton.partials import combine_blocks, store_partials
from rlkernels.backends.triton.tokens import Layout, as_float32, four_parameters, load_block, locate, make_token
from rlkernels.objectives import Rule
from rlkernels.results import DRIFT_FIELDS, DRIFT_SUMS

_N_FIELDS = tl.constexpr(len(DRIFT_FIELDS))
_N_SUMS = tl.constexpr(len(DRIFT_SUMS))


# fmt: off
@unspecialized_jit
def _mask_kernel(
    logprobs_ptr: tl.tensor, logprobs_sequence_stride: tl.int64, logprobs_token_stride: tl.int64,
    old_ptr: tl.tensor, old_sequence_stride: tl.int64, old_token_stride: tl.int64,
    advantages_ptr: tl.tensor, advantages_sequence_stride: tl.int64, advantages_token_stride: tl.int64,
    mask_ptr: tl.tensor, mask_sequence_stride: tl.int64, mask_token_stride: tl.int64,
    divergence_ptr: tl.tensor, divergence_sequence_stride: tl.int64, divergence_token_stride: tl.int64,
    width: tl.int64, keep_ptr: tl.tensor,
    delta: tl.float32, delta_high: tl.float32, cap: tl.float32,
    DPPO: tl.constexpr,
) -> None:
    # fmt: on
    inputs = (
        (logprobs_ptr, logprobs_sequence_stride, logprobs_token_stride),
        (old_ptr, old_sequence_stride, old_token_stride),
        (advantages_ptr, advantages_sequence_stride, advantages_token_stride),
        (mask_ptr, mask_sequence_stride, mask_token_stride),
        (None,),
        (divergence_ptr, divergence_sequence_stride, divergence_token_stride),
        (None,),
    )
    parameters = as_float32(delta, delta_high, cap, 0.0)
    span = locate(tl.program_id(0), True, None, width)
    turn = tl.program_id(1).to(tl.int64)
    while turn * BLOCK < span.length:
        index = turn * BLOCK + tl.arange(0, BLOCK)
        block = load_block(inputs, span, index)
        blocked = DPPO(make_token(block, block.logprob - block.old_logprob), parameters).clipped
        tl.store(keep_ptr + span.offset + index, block.live & ~(block.usable & blocked), mask=index < span.length)
        turn += tl.num_programs(1)


@triton.jit
def _maximum(among: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(among, x, -INFINITY))


# fmt: off
@unspecialized_jit
def _drift_kernel(
    logprobs_ptr: tl.tensor, logprobs_sequence_stride: tl.int64, logprobs_token_stride: tl.int64,
    old_ptr: tl.tensor, old_sequence_stride: tl.int64, old_token_stride: tl.int64,
    advantages_ptr: tl.tensor, advantages_sequence_stride: tl.int64, advantages_token_stride: tl.int64,
    mask_ptr: tl.tensor, mask_sequence_stride: tl.int64, mask_token_stride: tl.int64,
    width: tl.int64, magnitudes_ptr: tl.tensor, partials_ptr: tl.tensor,
    delta: tl.float32, delta_high: tl.float32, cap: tl.float32,
    low: tl.float32, high: tl.float32, positive_ceiling: tl.float32, negative_ceiling: tl.float32,
    DPPO: tl.constexpr,
) -> None:
    # fmt: on
    inputs = (
        (logprobs_ptr, logprobs_sequence_stride, logprobs_token_stride),
        (old_ptr, old_sequence_stride, old_token_stride),
        (advantages_ptr, advantages_sequence_stride, advantages_token_stride),
        (mask_ptr, mask_sequence_stride, mask_token_stride),
        (None,),
        (None,),
        (None,),
    )
    dppo_parameters = as_float32(delta, delta_high, cap, 0.0)
    ppo_parameters = as_float32(low, high, positive_ceiling, negative_ceiling)
    span = locate(tl.program_id(0), True, None, width)
    turn = tl.program_id(1).to(tl.int64)
    while turn * BLOCK < span.length:
        index = turn * BLOCK + tl.arange(0, BLOCK)
        block = load_block(inputs, span, index)
        token = make_token(block, block.logprob - block.old_logprob)
        # DPPO takes the same two exponentials, and the compiler shares them.
        p = exp(block.logprob)
        q = exp(block.old_logprob)
        magnitude = tl.abs(p - q)
        finite = block.usable & is_finite(magnitude)
        tl.store(magnitudes_ptr + span.offset + index, tl.where(finite, magnitude, INFINITY), mask=index < span.length)

        positive = finite & (block.advantage > 0)
        negative = finite & (block.advantage < 0)
        blocked = DPPO(token, dppo_parameters).clipped
        over_cap = finite & (token.ratio > dppo_parameters[2])
        counts = count_five((block.live, block.live & ~finite, positive, negative, blocked & positive))
        flags = (
            blocked & negative,
            finite & ppo(token, ppo_parameters).clipped,
            over_cap,
            over_cap & (positive | negative),
            finite & (magnitude > dppo_parameters[0]),
        )
        measures = (
            fold(tl.where(finite, magnitude, 0.0)),
            fold(tl.where(finite, token.ratio - 1.0 - token.log_ratio, 0.0)),
            _maximum(finite, p - q),
            _maximum(finite, q - p),
            _maximum(positive, p - q),
            _maximum(negative, q - p),
        )
        store_partials(partials_ptr, span.first_slot + turn, counts + count_five(flags) + measures)
        turn += tl.num_programs(1)


@unspecialized_jit
def _drift_totals_kernel(
    partials_ptr: tl.tensor, n_sequences: tl.int64, width: tl.int64, totals_ptr: tl.tensor
) -> None:
    """One program a field."""
    field = tl.program_id(0)
    total = tl.where(field < _N_SUMS, 0.0, -INFINITY).to(tl.float64)
    first = tl.zeros((), tl.int64)
    while first < n_sequences:
        sequence = first + tl.arange(0, BLOCK)
        spans = locate(sequence, sequence < n_sequences, None, width)
        if field < _N_SUMS:
            total += fold(combine_blocks(partials_ptr + field, spans, _N_FIELDS, MAXIMUM=False))
        else:
            total = tl.maximum(total, tl.max(combine_blocks(partials_ptr + field, spans, _N_FIELDS, MAXIMUM=True)))
        first += BLOCK
    tl.store(totals_ptr + field, total)


def dppo_mask(tokens: Tokens, dppo: Rule) -> Tensor:
    layout = Layout(tokens)
    keep = tokens.logprobs.new_empty(tokens.logprobs.shape, dtype=torch.bool)
    inputs = layout.arguments(*tokens[:4], tokens.divergence)
    arguments = (*inputs, layout.width, keep, *map(float, dppo.parameters), OBJECTIVES[dppo.name])
    launch(_mask_kernel, layout.grid(), keep.device, *arguments, **EXACT)
    return keep


def drift_scan(tokens: Tokens, dppo: Rule, ppo: Rule) -> tuple[Tensor, Tensor]:
    layout, device = Layout(tokens), tokens.logprobs.device
    magnitudes = torch.empty(tokens.logprobs.numel(), dtype=torch.float32, device=device)
    partials = torch.empty((layout.n_slots, len(DRIFT_FIELDS)), dtype=torch.float64, device=device)
    totals = partials.new_empty(len(DRIFT_FIELDS))
    parameters = (*map(float, dppo.parameters), *four_parameters(ppo))
    arguments = (*layout.arguments(*tokens[:4]), layout.width, magnitudes, partials, *parameters, OBJECTIVES[dppo.name])
    launch(_drift_kernel, layout.grid(), device, *arguments, **EXACT)
    arguments = (partials, layout.n_sequences, layout.width, totals)
    launch(_drift_totals_kernel, (len(DRIFT_FIELDS),), device, *arguments, **EXACT)
    return totals, magnitudes
