"""A head over a support: each token meets K rows of the weight, and nothing is multiplied with the whole vocabulary."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels import backends
from rlkernels.backends.vocab_interface import Operand, Terms
from rlkernels.ops.arguments import readable, result_dtype
from rlkernels.ops.distributed import collectives
from rlkernels.ops.head import scoring, support
from rlkernels.ops.head.head import (
    DIFFERENTIABLE,
    GradientOptions,
    Gradients,
    Head,
    HeadOptions,
    Needed,
    fake_gradients,
)
from rlkernels.ops.head.scoring import Scored
from rlkernels.ops.head.support import Slots, SupportScored
from rlkernels.ops.registration import Derivative, Op

# Scratch for each id of a row, most of it for sorting them, and for each row of the weight.
_BYTES_AN_ID, _BYTES_A_COLUMN = 96, 16


def score_support(head: Head, support_ids: Tensor, options: HeadOptions) -> Scored:
    return support.without_logits(
        _scores_op(_Inputs(head.hidden, head.weight, head.bias, head.ids, support_ids), options)
    )


class _Inputs(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    ids: Tensor
    support: Tensor


class _Saved(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    ids: Tensor
    support: Tensor
    slot_logits: Tensor
    totals: Tensor
    picked: Tensor


class _GradientInputs(NamedTuple):
    upstream: Tensor
    saved: _Saved


def _chunk_rows(inputs: _Inputs | _Saved, options: HeadOptions) -> int:
    """Ranks plan alike."""
    fixed = _BYTES_A_COLUMN * (1 + (options.shard.widest if options.shard else len(inputs.weight)))
    row = _BYTES_AN_ID * (inputs.ids.shape[1] + inputs.support.shape[1] + 2)
    if fixed + row > options.scratch_bytes:
        raise ValueError(f"scratch_bytes must be at least {fixed + row:,} for this head; got {options.scratch_bytes:,}")
    return (options.scratch_bytes - fixed) // row


def _chunks(inputs: _Inputs | _Saved, options: HeadOptions) -> Iterator[tuple[slice, Slots]]:
    step = _chunk_rows(inputs, options)
    for start in range(0, len(inputs.ids), step):
        rows = slice(start, min(start + step, len(inputs.ids)))
        transform = options.transform.of_rows(rows)
        yield rows, Slots(inputs.ids[rows], inputs.support[rows], transform, len(inputs.weight), options.shard)


def _operands(inputs: _Inputs | _Saved, options: HeadOptions) -> tuple[Operand, Operand]:
    hidden, weight = (readable(x.detach()) for x in (inputs.hidden, inputs.weight))
    return Operand(hidden, options.precision.operands), Operand(weight[None], options.precision.operands)


def _score(inputs: _Inputs, options: HeadOptions) -> SupportScored:
    kernels, (hidden, weight) = backends.select(options.backend, inputs.hidden), _operands(inputs, options)
    support.check_rows(inputs.ids, options.transform, len(inputs.weight), options.shard)
    out = _fake(inputs, options)
    for rows, slots in _chunks(inputs, options):
        part = SupportScored._make(x[rows] for x in out)
        logits, columns = part.slot_logits, slots.columns
        kernels.gathered_products(hidden, rows.start, weight, columns, logits)
        if inputs.bias is not None and len(inputs.bias):
            logits += inputs.bias.detach()[columns.clamp(min=0)].to(weight.rounding).masked_fill_(columns < 0, 0)
        logits.copy_(logits.to(options.precision.logits))
        slots.score(kernels, part, rows.start)
    return out


def _fake(inputs: _Inputs, options: HeadOptions) -> SupportScored:
    return support.empty_scored(inputs.ids, inputs.support, inputs.hidden, options.entropy)


def _save(inputs: _Inputs, out: SupportScored) -> _Saved:
    return _Saved(*inputs, out.slot_logits, out.totals, out.picked)


def _backward(
    saved: _Saved, options: HeadOptions, needed: Sequence[bool], *of_scores: Tensor | None
) -> list[Tensor | None]:
    upstream = scoring.pack_upstream(saved.ids.shape[0], saved.hidden, *of_scores)
    gradients = _gradients_op(_GradientInputs(upstream, saved), GradientOptions(options, Needed(*needed)))
    return [gradient if wanted else None for gradient, wanted in zip(gradients, needed, strict=True)]


def _gradients(inputs: _GradientInputs, gradient_options: GradientOptions) -> Gradients:
    (upstream, saved), (options, needed) = inputs, gradient_options
    kernels, (hidden, weight) = backends.select(options.backend, saved.hidden), _operands(saved, options)
    n_rows, sum_dtype = len(saved.ids), result_dtype(saved.hidden)
    # One chunk writes the parameters' gradients as they are. Several add to a float32 sum.
    add = not 0 < n_rows <= _chunk_rows(saved, options)

    def allocate(like: Tensor | None, wanted: bool, wide: bool, zeroed: bool) -> Tensor | None:
        if like is None or not wanted:
            return None
        gradient = kernels.empty(like.shape, sum_dtype if wide else like.dtype, like.device)
        return gradient.zero_() if zeroed else gradient

    out = Gradients(
        # The shards' parts largely cancel, so they are added up before they are rounded to half precision.
        allocate(saved.hidden, needed.hidden, wide=options.shard is not None, zeroed=False),
        allocate(saved.weight, needed.weight, wide=add, zeroed=add),
        allocate(saved.bias, needed.bias, wide=add, zeroed=add),
    )
    for rows, slots in _chunks(saved, options):
        factors = slots.gradient(kernels, *(x[rows] for x in (saved.slot_logits, saved.totals, saved.picked, upstream)))
        if out.hidden is not None:
            kernels.weighted_sums(weight, _by_token(slots.columns, factors), False, out.hidden.flatten(0, 1)[rows])
        if out.weight is not None or out.bias is not None:
            terms = _by_column(slots.columns, factors, rows.start, len(saved.weight))
        if out.weight is not None:
            kernels.weighted_sums(hidden, terms, add, out.weight)
        if out.bias is not None:
            ones = factors.new_ones(()).expand(1, n_rows, 1)
            kernels.weighted_sums(Operand(ones, sum_dtype), terms, add, out.bias[:, None])
    if options.shard and out.hidden is not None:
        collectives.all_sum(out.hidden, options.shard.group)
    pairs = zip(out, (saved.hidden, saved.weight, saved.bias), strict=True)
    return Gradients._make(None if x is None or like is None else x.to(like.dtype) for x, like in pairs)


def _by_token(columns: Tensor, factors: Tensor) -> Terms:
    starts = torch.arange(0, columns.numel() + 1, columns.shape[1], device=columns.device)
    return Terms(starts, columns.flatten(), factors.flatten())


def _by_column(columns: Tensor, factors: Tensor, first_row: int, n_columns: int) -> Terms:
    """A stable sort leaves each column its tokens in their order, which is what makes its sum repeatable."""
    ordered, order = columns.masked_fill(factors == 0, -1).flatten().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(n_columns + 1, device=columns.device))
    return Terms(starts, first_row + order // columns.shape[1], factors.flatten()[order])


_scores_op = Op("support_head", _score, _fake, Derivative(scoring.SCORES, DIFFERENTIABLE, _save, _backward))
_gradients_op = Op("support_head_backward", _gradients, fake_gradients)
