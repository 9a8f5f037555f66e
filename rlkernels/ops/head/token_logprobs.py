"""`token_logprobs`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels import backends
from rlkernels._checks import check_flag
from rlkernels.backends.vocab_interface import Tile
from rlkernels.ops import torch_private
from rlkernels.ops.arguments import FLOAT_DTYPES, awaited, check_tensor, is_dtensor, warn_of_lost_gradients
from rlkernels.ops.distributed import collectives, dtensors
from rlkernels.ops.head import scoring
from rlkernels.ops.head.logits import LogitsOptions, check_rows_are_apart
from rlkernels.ops.head.scoring import Scored
from rlkernels.ops.head.sharding import Shard
from rlkernels.ops.head.support import flat_support, to_compare
from rlkernels.ops.head.support_logits import score_support
from rlkernels.ops.head.transform import check_gains, make_transform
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
    transform = make_transform(temperature, logit_scale, softcap, token_ids)
    check_flag("entropy", entropy)
    check_flag("inplace_backward", inplace_backward)
    warn_of_lost_gradients("token_logprobs", {"temperature": temperature})
    logits = scoring.as_three_dims((logits if logits.stride(-1) == 1 else logits.contiguous()).resolve_neg())

    # Autograd does not check the version of a tensor that was saved through hooks, as under activation checkpointing,
    # so another op would take the gradient for its logits without an error.
    in_place = inplace_backward and (torch.compiler.is_compiling() or not torch_private.saves_through_hooks())
    rows, options = _Rows(logits, ids), LogitsOptions(transform, entropy, in_place, backend)
    scored = _score_rows(rows, support, options) if group is None else _score_shard(rows, support, options, group)
    return scoring.token_scores(scored, token_ids, entropy, extra_ids)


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


def _score_rows(rows: _Rows, support: Tensor | None, options: LogitsOptions) -> Scored:
    return _scores_op(rows, options) if support is None else score_support(rows.logits, rows.ids, support, options)


@collectives.outside_graphs
def _score_shard(rows: _Rows, support: Tensor | None, options: LogitsOptions, group: collectives.Group) -> Scored:
    compared = to_compare(support, rows.ids)
    shard = Shard(group, rows.logits.shape[2], rows.ids, options.transform, options.entropy, compared)
    return _score_rows(rows, support, options._replace(shard=shard))


def _score(rows: _Rows, options: LogitsOptions) -> Scored:
    (logits, ids), transform, shard = rows, options.transform, options.shard
    kernels, vocab_size = backends.select(options.backend, logits), shard.vocab_size if shard else logits.shape[2]
    scoring.check_id_range(ids, vocab_size)
    check_gains(transform, ids)
    if options.in_place:
        check_rows_are_apart(logits)
    scored = scoring.empty_scored(ids, logits, options.entropy)
    if logits.shape[2]:
        tile, partial = Tile(awaited(logits), ids, shard.offset if shard else 0), torch.empty_like(scored.totals)
        kernels.scan_logits(tile, transform, options.entropy, partial, scored.picked)
        kernels.merge_partials(partial[None], scored.picked, ids, vocab_size, transform.gain, scored.scores)
    return shard.merged(scored, ids, transform, kernels) if shard else scored


def _save(rows: _Rows, scored: Scored) -> _Saved:
    return _Saved(*rows, scored.totals, scored.picked)


def _backward(
    saved: _Saved, options: LogitsOptions, needed: Sequence[bool], *of_scores: Tensor | None
) -> tuple[Tensor]:
    logits, ids, totals, picked = saved
    upstream = scoring.pack_upstream(ids.shape[0], logits, *of_scores)
    out, source = (logits.detach(), None) if options.in_place else (logits.new_empty(logits.shape), logits)
    _gradient_op(_GradientInputs(out, source, ids, totals, picked, upstream), options)
    return (out,)


def _write_gradient(inputs: _GradientInputs, options: LogitsOptions) -> None:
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
