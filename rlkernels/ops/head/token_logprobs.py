"""`token_logprobs`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels import backends
from rlkernels._checks import check_flag
from rlkernels.backends.vocab_interface import Tile, Transform
from rlkernels.ops import torch_private
from rlkernels.ops.arguments import FLOAT_DTYPES, awaited, check_tensor, is_dtensor, warn_of_lost_gradients
from rlkernels.ops.distributed import collectives, dtensors
from rlkernels.ops.head import scoring
from rlkernels.ops.head.scoring import Scored
from rlkernels.ops.head.sharding import Shard
from rlkernels.ops.head.support import (
    Slots,
    SupportScored,
    empty_support_scored,
    flat_support,
    to_compare,
    without_logits,
)
from rlkernels.ops.registration import Derivative, Op
from rlkernels.results import TokenScores


def token_logprobs(
    logits: Tensor,
    token_ids: Tensor,
    mask: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    extra_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
    inplace_backward: bool = False,
    group: "collectives.Group | None" = None,
    backend: str | None = None,
) -> TokenScores:
    """Log-probs and entropy from one read of the logits.

    A logit x counts as softcap·tanh(logit_scale·x / softcap) / temperature. A logit of −inf has probability 0. A live
    row gives NaN if it holds a NaN, +inf or nothing but −inf, although a softcap makes infinite logits finite first.
    On one backend and instruction set, a row has the same bits in any batch and on any number of threads.

    On a CPU, it is an error if an id is outside the vocabulary or a live token's temperature is not positive. On a GPU,
    where a check would mean waiting, that row is NaN.

    Args:
        logits: `[..., V]` in float32, bfloat16 or float16. float64 runs on the reference. A slice is not copied if its
            last stride is 1 and two strides describe its rows. A DTensor may be replicated or sharded along V.
        token_ids: `[...]`, in int32 or int64. An id of −100 masks its row.
        mask: non-zero where a token is live. Other rows are not read; they score 0 and get a zero gradient.
        temperature: a number, or a tensor with one value for each token, or `[B, 1]`. It gets no gradient.
        logit_scale: multiplies the logits, before the softcap.
        softcap: bounds the scaled logits, if it is given.
        entropy: also return the entropy of each row.
        extra_ids: `[..., K]` more ids to score, such as the sampler's top K. They may repeat, and −100 scores 0.
        support_ids: `[..., K]`, padded with −100. The softmax is over these ids and the token itself, each counted
            once, as a top-k or top-p sampler's is. The entropy and `extra_ids` use that softmax, so an extra id outside
            it scores −inf and passes on no gradient. The logits are then not kept, unless `inplace_backward` is set.
        inplace_backward: let the backward overwrite `logits` with their gradient. See below.
        group: ranks with the same tokens, whose `logits` are shards of the vocabulary in rank order, of any sizes. Ids
            are global. DTensor logits need no group.
        backend: `cpu`, `triton` or `reference`; by default the fastest for the device.

    Returns:
        `(logprobs, entropy, extra_logprobs)`, which are float32 and can be differentiated once. The last two are None
        unless they were asked for.

    Overwriting the logits:
        If another backward needs the overwritten logits, autograd normally raises. It cannot notice under saved-tensor
        hooks, which non-reentrant checkpointing and offloading use, so an eager call under them does not overwrite.
        Two cases remain unguarded: a compiled call under hooks whose logits come from outside its graph, and hooks
        around the other op alone. In those, leave the option off if another backward reads the logits.

        A leaf's `.grad` may share its memory. Under `torch.compile`, the compiler decides whether the buffer is reused.
        For a slice such as `logits[:, :-1]`, autograd still allocates a gradient for the whole tensor. To save that
        too, pass the whole logits, shift the ids instead, and put −100 in their last place.
    """
    if is_dtensor(logits):
        logits, group = dtensors.local_logits(logits, group)
    check_tensor("logits", logits, FLOAT_DTYPES)
    ids = scoring.gather_ids("logits", logits, token_ids, mask, extra_ids, is_shard=group is not None)
    support = flat_support(support_ids, token_ids)
    transform = scoring.make_transform(temperature, logit_scale, softcap, token_ids)
    check_flag("entropy", entropy)
    check_flag("inplace_backward", inplace_backward)
    warn_of_lost_gradients("token_logprobs", {"temperature": temperature})
    logits = scoring.as_three_dims((logits if logits.stride(-1) == 1 else logits.contiguous()).resolve_neg())

    # Autograd does not check the version of a tensor that was saved through hooks, as under activation checkpointing,
    # so another op would take the gradient for its logits without an error.
    in_place = inplace_backward and (torch.compiler.is_compiling() or not torch_private.saves_through_hooks())
    rows, options = _Rows(logits, ids), _Options(transform, entropy, in_place, backend)
    scored = _score_rows(rows, support, options) if group is None else _score_shard(rows, support, options, group)
    return scoring.token_scores(scored, token_ids, entropy, extra_ids)


class _Options(NamedTuple):
    transform: Transform
    entropy: bool
    in_place: bool
    backend: str | None
    shard: Shard | None = None


class _Rows(NamedTuple):
    logits: Tensor
    ids: Tensor


class _Saved(NamedTuple):
    logits: Tensor
    ids: Tensor
    totals: Tensor
    picked: Tensor


class _GradientInputs(NamedTuple):
    out: Tensor
    logits: Tensor | None  # None if `out` holds them
    ids: Tensor
    totals: Tensor
    picked: Tensor
    upstream: Tensor


def _score_rows(rows: _Rows, support: Tensor | None, options: _Options) -> Scored:
    if support is None:
        return _scores_op(rows, options)
    logits = rows.logits
    kept = logits.detach() if options.in_place else logits.new_empty(()).expand(logits.shape)
    return without_logits(_support_scores_op(_SupportRows(logits, kept, rows.ids, support), options))


@collectives.outside_graphs
def _score_shard(rows: _Rows, support: Tensor | None, options: _Options, group: collectives.Group) -> Scored:
    compared = to_compare(support, rows.ids)
    shard = Shard(group, rows.logits.shape[2], rows.ids, options.transform, options.entropy, compared)
    return _score_rows(rows, support, options._replace(shard=shard))


def _check_rows_are_apart(logits: Tensor) -> None:
    extent = logits.shape[2]
    for stride, size in sorted(zip(logits.stride()[:2], logits.shape[:2], strict=True)):
        if size > 1 and stride < extent and logits.numel():
            raise ValueError("inplace_backward needs logits whose rows do not share memory; got an expanded tensor")
        extent += (size - 1) * stride


def _score(rows: _Rows, options: _Options) -> Scored:
    (logits, ids), transform, shard = rows, options.transform, options.shard
    kernels, vocab_size = backends.select(options.backend, logits), shard.vocab_size if shard else logits.shape[2]
    scoring.check_rows(ids, transform, vocab_size)
    if options.in_place:
        _check_rows_are_apart(logits)
    scored = scoring.empty_scored(ids, logits, options.entropy)
    if logits.shape[2]:
        tile, partial = Tile(awaited(logits), ids, shard.offset if shard else 0), torch.empty_like(scored.totals)
        kernels.scan_logits(tile, transform, options.entropy, partial, scored.picked)
        kernels.merge_partials(partial[None], scored.picked, ids, vocab_size, transform.inv_temperature, scored.scores)
    return shard.merged(scored, ids, transform, kernels) if shard else scored


def _save(rows: _Rows, scored: Scored) -> _Saved:
    return _Saved(*rows, scored.totals, scored.picked)


def _backward(saved: _Saved, options: _Options, needed: Sequence[bool], *grad_scores: Tensor | None) -> tuple[Tensor]:
    logits, ids, totals, picked = saved
    upstream = scoring.pack_upstream(ids.shape[0], logits, *grad_scores)
    out, source = (logits.detach(), None) if options.in_place else (logits.new_empty(logits.shape), logits)
    _gradient_op(_GradientInputs(out, source, ids, totals, picked, upstream), options)
    return (out,)


def _write_gradient(inputs: _GradientInputs, options: _Options) -> None:
    out, logits, ids, totals, picked, upstream = inputs
    if out.shape[2]:
        tile = Tile(awaited(out if logits is None else logits), ids, options.shard.offset if options.shard else 0)
        kernels = backends.select(options.backend, out)
        kernels.logits_gradient(tile, options.transform, totals, picked, upstream, awaited(out))
    # Whoever else saved these logits now gets autograd's error rather than a wrong gradient.
    torch.autograd.graph.increment_version(out)


_scores_op = Op(
    "token_logprobs",
    _score,
    lambda rows, options: scoring.empty_scored(rows.ids, rows.logits, options.entropy),
    Derivative(scoring.SCORES, ("logits",), _save, _backward),
)
_gradient_op = Op("token_logprobs_backward", _write_gradient, lambda *_: None, mutates="out")


# Over a support, the op reads K logits of a row, and keeps no others for the backward.


class _SupportRows(NamedTuple):
    logits: Tensor
    kept: Tensor  # the logits if their gradient is to replace them, or else only something of their shape and dtype
    ids: Tensor
    support: Tensor


class _SupportSaved(NamedTuple):
    kept: Tensor
    ids: Tensor
    support: Tensor
    slot_logits: Tensor
    totals: Tensor
    picked: Tensor


class _SupportGradientInputs(NamedTuple):
    out: Tensor
    ids: Tensor
    support: Tensor
    slot_logits: Tensor
    totals: Tensor
    picked: Tensor
    upstream: Tensor


def _score_support(rows: _SupportRows, options: _Options) -> SupportScored:
    logits, (batch, length, width) = awaited(rows.logits.detach()), rows.logits.shape
    kernels = backends.select(options.backend, logits)
    scoring.check_rows(rows.ids, options.transform, options.shard.vocab_size if options.shard else width)
    if options.in_place:
        _check_rows_are_apart(logits)
    slots, out = Slots(rows.ids, rows.support, options.transform, width, options.shard), _fake_support(rows, options)
    if width:
        index = slots.columns.clamp(min=0).unflatten(0, (batch, length))
        out.slot_logits.copy_(logits.gather(2, index).flatten(0, 1))
    out.slot_logits.masked_fill_(slots.columns < 0, 0)
    slots.score(kernels, out)
    return out


def _fake_support(rows: _SupportRows, options: _Options) -> SupportScored:
    return empty_support_scored(rows.ids, rows.support, rows.logits, options.entropy)


def _save_support(rows: _SupportRows, out: SupportScored) -> _SupportSaved:
    return _SupportSaved(rows.kept, rows.ids, rows.support, out.slot_logits, out.totals, out.picked)


def _support_backward(
    saved: _SupportSaved, options: _Options, needed: Sequence[bool], *grad_scores: Tensor | None
) -> tuple[Tensor]:
    logits, *rest = saved
    upstream = scoring.pack_upstream(saved.ids.shape[0], logits, *grad_scores)
    out = logits.detach() if options.in_place else logits.new_empty(logits.shape)
    _support_gradient_op(_SupportGradientInputs._make([out, *rest, upstream]), options)
    return (out,)


def _write_support_gradient(inputs: _SupportGradientInputs, options: _Options) -> None:
    out, (batch, length, width) = awaited(inputs.out), inputs.out.shape
    if width:
        slots = Slots(inputs.ids, inputs.support, options.transform, width, options.shard)
        kernels = backends.select(options.backend, out)
        gradient = slots.gradient(kernels, inputs.slot_logits, inputs.totals, inputs.picked, inputs.upstream)
        index, values = (x.unflatten(0, (batch, length)) for x in (slots.columns.clamp(min=0), gradient.to(out.dtype)))
        # Empty slots add 0 to the first column. No column gets two other terms, so their order cannot matter.
        out.zero_().scatter_add_(2, index, values)
    torch.autograd.graph.increment_version(inputs.out)


_support_scores_op = Op(
    "support_logprobs",
    _score_support,
    _fake_support,
    Derivative(scoring.SCORES, ("logits",), _save_support, _support_backward),
)
_support_gradient_op = Op("support_logprobs_backward", _write_support_gradient, lambda *_: None, mutates="out")
