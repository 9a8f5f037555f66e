"""The DPPO mask, and every drift statistic but the quantiles."""

import torch
import triton.language as tl
from torch import Tensor

from rlkernels.backends.interface import Tokens
from rlkernels.backends.triton.exact import BLOCK, EXACT, INFINITY, count_five, exp, fold, is_finite, maximum, nan
from rlkernels.backends.triton.launch import launch, unspecialized_jit
from rlkernels.backends.triton.layout import (
    Layout,
    Parameters,
    Sequences,
    load_parameters,
    locate,
    offsets_are_valid,
    pass_parameters,
)
from rlkernels.backends.triton.objectives import OBJECTIVES, ppo
from rlkernels.backends.triton.partials import combine_blocks, store_partials
from rlkernels.backends.triton.tokens import load_block, make_token
from rlkernels.objectives import Rule
from rlkernels.results import DRIFT_FIELDS, DRIFT_SUMS

_N_FIELDS = tl.constexpr(len(DRIFT_FIELDS))
_N_SUMS = tl.constexpr(len(DRIFT_SUMS))


@unspecialized_jit
def _mask_kernel(
    inputs: tl.tuple,
    cu_seqlens_ptr: tl.tensor,
    n_sequences: tl.int64,
    width: tl.int64,
    keep_ptr: tl.tensor,
    dppo_numbers: Parameters,
    DPPO: tl.constexpr,
) -> None:
    sequences = Sequences(cu_seqlens_ptr, n_sequences, width)
    parameters = load_parameters(dppo_numbers)
    span = locate(sequences, tl.program_id(0))
    turn = tl.program_id(1).to(tl.int64)
    while turn * BLOCK < span.length:
        index = turn * BLOCK + tl.arange(0, BLOCK)
        block = load_block(inputs, span, index)
        blocked = DPPO.call(make_token(block, block.logprob - block.old_logprob), parameters).clipped
        tl.store(keep_ptr + span.offset + index, block.live & ~(block.usable & blocked), mask=index < span.length)
        turn += tl.num_programs(1)


@unspecialized_jit
def _drift_kernel(
    inputs: tl.tuple,
    cu_seqlens_ptr: tl.tensor,
    n_sequences: tl.int64,
    width: tl.int64,
    magnitudes_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    dppo_numbers: Parameters,
    ppo_numbers: Parameters,
    DPPO: tl.constexpr,
) -> None:
    sequences = Sequences(cu_seqlens_ptr, n_sequences, width)
    dppo_parameters = load_parameters(dppo_numbers)
    ppo_parameters = load_parameters(ppo_numbers)
    delta, _, cap = dppo_parameters
    span = locate(sequences, tl.program_id(0))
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
        blocked = DPPO.call(token, dppo_parameters).clipped
        over_cap = finite & (token.ratio > cap)
        counts = count_five((block.live, block.live & ~finite, positive, negative, blocked & positive))
        flags = (
            blocked & negative,
            finite & ppo(token, ppo_parameters).clipped,
            over_cap,
            over_cap & (positive | negative),
            finite & (magnitude > delta),
        )
        measures = (
            fold(tl.where(finite, magnitude, 0.0)),
            fold(tl.where(finite, token.ratio - 1.0 - token.log_ratio, 0.0)),
            maximum(p - q, finite),
            maximum(q - p, finite),
            maximum(p - q, positive),
            maximum(q - p, negative),
        )
        store_partials(partials_ptr, span.first_slot + turn, counts + count_five(flags) + measures)
        turn += tl.num_programs(1)


@unspecialized_jit
def _drift_totals_kernel(
    partials_ptr: tl.tensor, cu_seqlens_ptr: tl.tensor, n_sequences: tl.int64, width: tl.int64, totals_ptr: tl.tensor
) -> None:
    """One program a field."""
    sequences = Sequences(cu_seqlens_ptr, n_sequences, width)
    field = tl.program_id(0)
    total = tl.where(field < _N_SUMS, 0.0, -INFINITY).to(tl.float64)
    first = tl.zeros((), tl.int64)
    while first < sequences.count:
        spans = locate(sequences, first + tl.arange(0, BLOCK))
        if field < _N_SUMS:
            total += fold(combine_blocks(partials_ptr + field, spans, _N_FIELDS, MAXIMUM=False))
        else:
            total = tl.maximum(total, tl.max(combine_blocks(partials_ptr + field, spans, _N_FIELDS, MAXIMUM=True)))
        first += BLOCK
    if sequences.cu_seqlens_ptr is not None:  # noqa: SIM102 (decided at compile time)
        if field == 0:
            total = tl.where(offsets_are_valid(sequences), total, nan())
    tl.store(totals_ptr + field, total)


def dppo_mask(tokens: Tokens, dppo: Rule) -> Tensor:
    layout = Layout(tokens.logprobs, tokens.cu_seqlens)
    keep = tokens.logprobs.new_empty(tokens.logprobs.shape, dtype=torch.bool)
    arguments = (layout.columns(tokens), *layout.sequences, keep, pass_parameters(dppo.parameters))
    launch(_mask_kernel, layout.grid(), keep.device, *arguments, DPPO=OBJECTIVES[dppo.name], **EXACT)
    return keep


def drift_scan(tokens: Tokens, dppo: Rule, ppo: Rule) -> tuple[Tensor, Tensor]:
    layout, device = Layout(tokens.logprobs, tokens.cu_seqlens), tokens.logprobs.device
    magnitudes = torch.empty(tokens.logprobs.numel(), dtype=torch.float32, device=device)
    partials = torch.empty((layout.n_slots, len(DRIFT_FIELDS)), dtype=torch.float64, device=device)
    totals = partials.new_empty(len(DRIFT_FIELDS))
    parameters = pass_parameters(dppo.parameters), pass_parameters(ppo.parameters)
    arguments = (layout.columns(tokens), *layout.sequences, magnitudes, partials, *parameters)
    launch(_drift_kernel, layout.grid(), device, *arguments, DPPO=OBJECTIVES[dppo.name], **EXACT)
    launch(_drift_totals_kernel, (len(DRIFT_FIELDS),), device, partials, *layout.sequences, totals, **EXACT)
    return totals, magnitudes
