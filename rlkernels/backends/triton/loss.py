"""The loss driver: one launch over the tokens, one over their partial sums, and one for the backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlkernels.backends.interface import SUM_BLOCK, LossOutput, LossSpec, Tokens
from rlkernels.backends.triton.dtypes import narrow, widen
from rlkernels.backends.triton.exact import BLOCK, EXACT, INFINITY, count, count_five, fold, is_finite, nan
from rlkernels.backends.triton.launch import cdiv, launch, register_limit, unspecialized_jit
from rlkernels.backends.triton.layout import (
    MAX_SUMMARIZING_PROGRAMS,
    Layout,
    Parameters,
    Sequences,
    Span,
    fill,
    load_parameters,
    locate,
    offsets_are_valid,
    pass_parameters,
)
from rlkernels.backends.triton.objectives import KL_ESTIMATORS, OBJECTIVES
from rlkernels.backends.triton.partials import combine_blocks, store_partials
from rlkernels.backends.triton.program import functions_of
from rlkernels.backends.triton.tokens import Block, load_block, make_token
from rlkernels.results import LOSS_FIELDS

# Partial results follow LOSS_FIELDS, with the sum of the terms in the last place, where the totals count sequences.
_N_FIELDS = tl.constexpr(len(LOSS_FIELDS))


@triton.jit
def _summarize(inputs: tl.tuple, span: Span) -> tl.tuple:
    """The sequence's live tokens and mean log-ratio. The compiler drops the loads of whichever is not used."""
    n_tokens = tl.zeros((), tl.float64)
    log_ratio_sum = tl.zeros((), tl.float64)
    start = span.length * 0
    while start < span.length:
        block = load_block(inputs, span, start + tl.arange(0, BLOCK))
        n_tokens += count(block.live)
        log_ratio_sum += fold(tl.where(block.usable, block.logprob - block.old_logprob, 0.0))
        start += BLOCK
    return n_tokens.to(tl.float32), (log_ratio_sum / tl.maximum(n_tokens, 1.0)).to(tl.float32)


@triton.jit
def _masked(block: Block, x: tl.tensor) -> tl.tensor:
    """0 for padding and NaN for a token that is not usable. Adding 0 turns −0 into +0."""
    return tl.where(block.live, tl.where(block.usable, x + 0.0, nan()), 0.0)


@unspecialized_jit
def _loss_kernel(
    inputs: tl.tuple,
    cu_seqlens_ptr: tl.tensor,
    n_sequences: tl.int64,
    width: tl.int64,
    terms_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    objective_numbers: Parameters,
    kl_numbers: Parameters,
    OBJECTIVE: tl.constexpr,
    REDUCTIONS: tl.constexpr,
    KL: tl.constexpr,
    SEQUENCE_RATIO: tl.constexpr,
    MEAN_WITHIN_SEQUENCE: tl.constexpr,
) -> None:
    sequences = Sequences(cu_seqlens_ptr, n_sequences, width)
    parameters = load_parameters(objective_numbers)
    if KL is not None:
        (coef,) = load_parameters(kl_numbers)
    span = locate(sequences, tl.program_id(0))
    turn = tl.program_id(1).to(tl.int64)
    if turn * BLOCK >= span.length:
        return
    if SEQUENCE_RATIO or MEAN_WITHIN_SEQUENCE:
        n_tokens, mean_log_ratio = _summarize(inputs, span)
    if REDUCTIONS is not None:
        parameters = REDUCTIONS.call(inputs, span, parameters)

    while turn * BLOCK < span.length:
        index = turn * BLOCK + tl.arange(0, BLOCK)
        block = load_block(inputs, span, index)
        token = make_token(block, block.logprob - block.old_logprob)
        if SEQUENCE_RATIO:
            policy = OBJECTIVE.call(make_token(block, tl.broadcast_to(mean_log_ratio, (BLOCK,))), parameters)
        else:
            policy = OBJECTIVE.call(token, parameters)
        term = block.weight * policy.loss
        derivative = block.weight * policy.derivative
        if KL is not None:
            penalty = KL.call(token, block.ref_logprob)
            term += coef * penalty.loss
            derivative += coef * penalty.derivative
        if MEAN_WITHIN_SEQUENCE:
            derivative = tl.div_rn(derivative, n_tokens)

        term = _masked(block, term)
        if terms_ptr is not None:
            tl.store(terms_ptr + span.offset + index, term, mask=index < span.length)
        if gradient_ptr is not None:
            tl.store(gradient_ptr + span.offset + index, _masked(block, derivative), mask=index < span.length)

        finite = block.live & is_finite(term)
        clipped = finite & policy.clipped
        flags = (
            block.live & ~finite,
            clipped & (block.advantage > 0),
            clipped & (block.advantage < 0),
            clipped & (block.advantage == 0),
            finite & policy.capped,
        )
        sums = (
            fold(tl.where(finite, token.log_ratio, 0.0)),
            fold(tl.where(finite, token.ratio - 1.0 - token.log_ratio, 0.0)),
            tl.zeros((), tl.float64) if KL is None else fold(tl.where(finite, penalty.loss, 0.0)),
            fold(term),
        )
        store_partials(partials_ptr, span.first_slot + turn, (count(block.live),) + count_five(flags) + sums)
        turn += tl.num_programs(1)


@unspecialized_jit
def _loss_totals_kernel(
    partials_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    n_sequences: tl.int64,
    width: tl.int64,
    normalizer_ptr: tl.tensor,
    normalizer: tl.float64,
    loss_ptr: tl.tensor,
    denominator_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    PER_TOKEN: tl.constexpr,
    MEAN_WITHIN_SEQUENCE: tl.constexpr,
    DIVIDE_BY: tl.constexpr,
) -> None:
    """One program a field; the last one finishes the loss."""
    sequences = Sequences(cu_seqlens_ptr, n_sequences, width)
    field = tl.program_id(0)
    is_loss = field == _N_FIELDS - 1
    total = tl.zeros((), tl.float64)
    n_tokens = tl.zeros((), tl.float64)
    n_live_sequences = tl.zeros((), tl.float64)
    first = tl.zeros((), tl.int64)
    while first < sequences.count:
        spans = locate(sequences, first + tl.arange(0, BLOCK))
        sums = combine_blocks(partials_ptr + field, spans, _N_FIELDS, MAXIMUM=False)
        if is_loss:
            lengths = combine_blocks(partials_ptr, spans, _N_FIELDS, MAXIMUM=False)
            n_tokens += tl.sum(lengths)
            n_live_sequences += count(lengths > 0)
            if MEAN_WITHIN_SEQUENCE:
                sums = sums / tl.maximum(lengths, 1.0)
        total += fold(sums)
        first += BLOCK
    if not is_loss:
        tl.store(totals_ptr + field, total)
        return

    if normalizer_ptr is not None:
        divisor = tl.load(normalizer_ptr)
        if divisor.dtype == tl.bfloat16:
            divisor = widen(divisor)
        divisor = divisor.to(tl.float64)
    elif DIVIDE_BY == "tokens":
        divisor = n_tokens
    elif DIVIDE_BY == "sequences":
        divisor = n_live_sequences
    else:
        divisor = tl.full((), normalizer, tl.float64)
    positive = (divisor > 0) & (divisor < INFINITY)
    denominator = tl.where(positive, divisor, tl.where(divisor == 0, INFINITY, nan()).to(tl.float64))
    if sequences.cu_seqlens_ptr is not None:
        # Bad offsets poison the loss and the gradient, and make `LossStats.to_dict` raise.
        valid = offsets_are_valid(sequences)
        denominator = tl.where(valid, denominator, nan())
        n_live_sequences = tl.where(valid, n_live_sequences, nan())
        if PER_TOKEN:
            fill(loss_ptr, tl.where(valid, 0, sequences.width), nan())
    if denominator_ptr is not None:
        tl.store(denominator_ptr, denominator)
    tl.store(totals_ptr + field, n_live_sequences)
    if not PER_TOKEN:
        tl.store(loss_ptr, (total / denominator).to(tl.float32) + 0.0)


@unspecialized_jit
def _scale_kernel(
    gradient_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    upstream_sequence_stride: tl.int64,
    upstream_token_stride: tl.int64,
    denominator_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_tokens: tl.int64,
    width: tl.int64,
    PER_TOKEN: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < n_tokens
    if PER_TOKEN:
        upstream_offsets = offsets // width * upstream_sequence_stride + offsets % width * upstream_token_stride
        upstream = tl.load(upstream_ptr + upstream_offsets, mask=inside, other=0)
    else:
        upstream = tl.load(upstream_ptr)
    scale = (upstream.to(tl.float64) / tl.load(denominator_ptr)).to(tl.float32)
    gradient = tl.load(gradient_ptr + offsets, mask=inside, other=0)
    scaled = tl.where(gradient == 0, 0.0, gradient * scale)
    tl.store(out_ptr + offsets, narrow(scaled, out_ptr.dtype.element_ty), mask=inside)


def policy_loss(tokens: Tokens, spec: LossSpec, with_gradient: bool) -> LossOutput:
    reduction, layout = spec.reduction, Layout(tokens.logprobs, tokens.cu_seqlens)
    shape, device = tokens.logprobs.shape, tokens.logprobs.device
    # By keyword torch parses a size in half the time.
    partials = torch.empty(size=(layout.n_slots, len(LOSS_FIELDS)), dtype=torch.float64, device=device)
    output = LossOutput(
        torch.empty(size=shape if reduction.per_token else (), dtype=torch.float32, device=device),
        torch.empty(size=shape, dtype=torch.float32, device=device) if with_gradient else None,
        torch.empty(size=(), dtype=torch.float64, device=device) if with_gradient else None,
        torch.empty(size=(len(LOSS_FIELDS),), dtype=torch.float64, device=device),
    )
    rule = spec.objective
    objective, reductions = functions_of(rule.name) if rule.is_program else (OBJECTIVES[rule.name], None)
    summarizes = rule.reads_sequence or reduction.mean_within_sequence
    launch(
        _loss_kernel,
        layout.grid(MAX_SUMMARIZING_PROGRAMS) if summarizes else layout.grid(),
        device,
        layout.columns(tokens),
        *layout.sequences,
        output.loss if reduction.per_token else None,
        output.gradient,
        partials,
        pass_parameters(rule.parameters),
        None if spec.kl_penalty is None else pass_parameters(spec.kl_penalty.parameters),
        OBJECTIVE=objective,
        REDUCTIONS=reductions,
        KL=None if spec.kl_penalty is None else KL_ESTIMATORS[spec.kl_penalty.name],
        SEQUENCE_RATIO=rule.sequence_ratio,
        MEAN_WITHIN_SEQUENCE=reduction.mean_within_sequence,
        **EXACT,
        **register_limit(255),
    )
    normalizer = 1.0 if spec.normalizer is None else spec.normalizer
    launch(
        _loss_totals_kernel,
        (len(LOSS_FIELDS),),
        device,
        partials,
        *layout.sequences,
        *((normalizer, 0.0) if isinstance(normalizer, Tensor) else (None, float(normalizer))),
        output.loss,
        output.denominator,
        output.totals,
        PER_TOKEN=reduction.per_token,
        MEAN_WITHIN_SEQUENCE=reduction.mean_within_sequence,
        DIVIDE_BY=reduction.divide_by if spec.normalizer is None else "normalizer",
        **EXACT,
    )
    return output


def scale_gradient(gradient: Tensor, upstream: Tensor, denominator: Tensor, out: Tensor) -> None:
    per_token, (rows, width) = upstream.dim() > 0, gradient.shape
    launch(
        _scale_kernel,
        (cdiv(rows * width, SUM_BLOCK),),
        gradient.device,
        gradient,
        upstream,
        *(upstream.stride() if per_token else (0, 0)),
        denominator,
        out,
        rows * width,
        width,
        PER_TOKEN=per_token,
        **EXACT,
    )
