"""`token_logprobs` over a support. It reads K logits of a row, and keeps no others for the backward."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels import backends
from rlkernels.ops.arguments import awaited
from rlkernels.ops.head import scoring, support
from rlkernels.ops.head.logits import LogitsOptions, check_rows_are_apart
from rlkernels.ops.head.scoring import Scored
from rlkernels.ops.head.support import Slots, SupportScored
from rlkernels.ops.registration import Derivative, Op


def score_support(logits: Tensor, ids: Tensor, support_ids: Tensor, options: LogitsOptions) -> Scored:
    kept = logits.detach() if options.in_place else logits.new_empty(()).expand(logits.shape)
    return support.without_logits(_scores_op(_Rows(logits, kept, ids, support_ids), options))


class _Rows(NamedTuple):
    logits: Tensor
    kept: Tensor  # the logits if their gradient is to replace them, or else only something of their shape and dtype
    ids: Tensor
    support: Tensor


class _Saved(NamedTuple):
    kept: Tensor
    ids: Tensor
    support: Tensor
    slot_logits: Tensor
    totals: Tensor
    picked: Tensor


class _GradientInputs(NamedTuple):
    out: Tensor
    ids: Tensor
    support: Tensor
    slot_logits: Tensor
    totals: Tensor
    picked: Tensor
    upstream: Tensor


def _score(rows: _Rows, options: LogitsOptions) -> SupportScored:
    logits, (batch, length, width) = awaited(rows.logits.detach()), rows.logits.shape
    kernels, arguments = backends.select(options.backend, logits), (options.transform, width, options.shard)
    support.check_rows(rows.ids, *arguments)
    if options.in_place:
        check_rows_are_apart(logits)
    slots, out = Slots(rows.ids, rows.support, *arguments), _fake(rows, options)
    if width:
        index = slots.columns.clamp(min=0).unflatten(0, (batch, length))
        out.slot_logits.copy_(logits.gather(2, index).flatten(0, 1))
    out.slot_logits.masked_fill_(slots.columns < 0, 0)
    slots.score(kernels, out)
    return out


def _fake(rows: _Rows, options: LogitsOptions) -> SupportScored:
    return support.empty_scored(rows.ids, rows.support, rows.logits, options.entropy)


def _save(rows: _Rows, out: SupportScored) -> _Saved:
    return _Saved(rows.kept, rows.ids, rows.support, out.slot_logits, out.totals, out.picked)


def _backward(
    saved: _Saved, options: LogitsOptions, needed: Sequence[bool], *of_scores: Tensor | None
) -> tuple[Tensor]:
    logits, *rest = saved
    upstream = scoring.pack_upstream(saved.ids.shape[0], logits, *of_scores)
    out = logits.detach() if options.in_place else logits.new_empty(logits.shape)
    _gradient_op(_GradientInputs._make([out, *rest, upstream]), options)
    return (out,)


def _write_gradient(inputs: _GradientInputs, options: LogitsOptions) -> None:
    out, (batch, length, width) = awaited(inputs.out), inputs.out.shape
    if width:
        slots = Slots(inputs.ids, inputs.support, options.transform, width, options.shard)
        kernels = backends.select(options.backend, out)
        gradient = slots.gradient(kernels, inputs.slot_logits, inputs.totals, inputs.picked, inputs.upstream)
        index, values = (x.unflatten(0, (batch, length)) for x in (slots.columns.clamp(min=0), gradient.to(out.dtype)))
        # Empty slots add 0 to the first column. No column gets two other terms, so their order cannot matter.
        out.zero_().scatter_add_(2, index, values)
    torch.autograd.graph.increment_version(inputs.out)


_scores_op = Op("support_logprobs", _score, _fake, Derivative(scoring.SCORES, ("logits",), _save, _backward))
_gradient_op = Op("support_logprobs_backward", _write_gradient, lambda *_: None, mutates="out")
