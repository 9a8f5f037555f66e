"""The divergence of two heads as a loss of the head's loop, with the ops that run it.

Each head scans a chunk's logits and keeps them. A second pass over both then adds up the divergence, and a third
writes its gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels.backends.interface import LossSpec, Tokens
from rlkernels.backends.vocab_interface import IGNORED_ID, Metric, Softmax
from rlkernels.ops.arguments import (
    FLOAT_DTYPES,
    check_tensor,
    result_dtype,
    saveable,
)
from rlkernels.ops.distributed import collectives
from rlkernels.ops.head import loop
from rlkernels.ops.head.head import (
    DIFFERENTIABLE,
    Gradients,
    Head,
    HeadOptions,
    Needed,
    fake_gradients,
)
from rlkernels.ops.head.loss import token_gradients
from rlkernels.ops.head.scoring import Scored
from rlkernels.ops.head.tiling import Chunk, TiledHead, tile_heads
from rlkernels.ops.registration import Derivative, Op
from rlkernels.ops.schema import replaced
from rlkernels.ops.tokens.policy_loss import attached_loss, run_loss


class Heads(NamedTuple):
    """The fields of the policy's `Head`, which an op must find at the top to differentiate by them."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    ids: Tensor
    other: Head


class Comparison(NamedTuple):
    policy: HeadOptions
    other: HeadOptions
    metric: Metric


def policy_head(heads: "Heads | _ReducedInputs | _Saved") -> Head:
    return Head(heads.hidden, heads.weight, heads.bias, heads.ids)


def attached_divergence(
    heads: Heads, comparison: Comparison, tokens: Tokens, spec: LossSpec
) -> tuple[Tensor, Tensor, Tensor]:
    """The value, and the flat divergences and entropies."""
    head = policy_head(heads)
    needed = loop.needed_gradients(head)
    if any(needed) and not spec.reduction.per_token:
        options = _ReducedOptions(comparison, spec, loop.plan_gradients(head, needed))
        result = _reduced_op(_ReducedInputs(*heads, tokens), options)
        return result.value, result.per_token, result.entropy
    if any(needed):
        hidden, weight, bias, ids = heads.other
        other = Head(saveable(hidden), saveable(weight), None if bias is None else saveable(bias), ids)
        heads = replaced(heads, other=other)
    per_token, entropy = _per_token_op(heads, comparison)
    value = attached_loss(_with_divergences(tokens, per_token), spec, comparison.policy.backend).loss
    return value, per_token.detach(), entropy.detach()


def _with_divergences(tokens: Tokens, per_token: Tensor) -> Tokens:
    return replaced(tokens, logprobs=-per_token.view(tokens.logprobs.shape))


class _PerToken(NamedTuple):
    per_token: Tensor
    entropy: Tensor  # empty unless it was asked for


class _ChunkDivergence:
    """The loop's loss. `grad_rows` is the gradient of each row's divergence, if any gradient is needed."""

    def __init__(self, head: TiledHead, other: TiledHead, metric: Metric, grad_rows: Tensor | None) -> None:
        self._head, self._other, self._metric, self._grad_rows = head, other, metric, grad_rows
        self._live = head.live()
        self.out = _PerToken._make(x.zero_() for x in _empty_per_token(head.head, head.options))
        # Those of every row, so that the loop may leave some out.
        self._constants = head.head.ids.new_empty((2, len(self._live), 4), dtype=torch.float64)
        self._slopes = torch.zeros_like(self.out.per_token)

    def add_scores(self, chunk: Chunk, scored: Scored) -> None:
        head, other, rows = self._head, self._other, chunk.rows
        constants = _softmax_constants(head, rows, scored), _softmax_constants(other, rows, other.score_and_keep(chunk))
        sums = scored.totals.new_zeros((len(rows), 2))
        for logits, other_logits in zip(head.kept, other.kept, strict=True):
            softmaxes = _softmax(head, logits, constants[0]), _softmax(other, other_logits, constants[1])
            head.kernels.divergence_sums(*softmaxes, self._metric, sums)
        if shard := head.options.shard:
            sums = collectives.all_gather(sums, shard.group).sum(0)

        values, slopes = sums.where(self._live[rows, None], 0).to(self._slopes.dtype).unbind(1)
        self._constants[:, rows], self._slopes[rows] = torch.stack(constants), slopes
        self.out.per_token[rows] = values.clamp(min=0)  # an underflow may leave a term just below 0
        if head.options.entropy:
            self.out.entropy[rows] = scored.entropy

    def upstream(self, chunk: Chunk) -> Tensor:
        assert self._grad_rows is not None
        gradient = self._grad_rows[chunk.rows]
        return torch.stack([gradient, torch.where(gradient == 0, 0, gradient * self._slopes[chunk.rows])], 1)

    def tile_gradient(self, active: loop.ActiveRows) -> loop.TileGradient:
        head, other = self._head, self._other
        constants, other_constants = self._constants.index_select(1, active.chunk.rows)

        def write_gradient(columns: slice, logits: Tensor, out: Tensor) -> None:
            other_logits = active.of(other.kept[columns.start // other.tiling.columns])
            softmaxes = _softmax(head, logits, constants), _softmax(other, other_logits, other_constants)
            head.kernels.divergence_gradient(*softmaxes, self._metric, active.upstream, out)

        return write_gradient


def _softmax_constants(head: TiledHead, rows: Tensor, scored: Scored) -> Tensor:
    (peak, mass, _), ones = scored.totals.unbind(1), scored.totals.new_ones(len(rows))
    inv_temperature, inv_softcap = head.options.transform.of_rows(rows)
    return torch.stack([peak, mass, ones * inv_temperature, ones * (0.0 if inv_softcap is None else inv_softcap)], 1)


def _softmax(head: TiledHead, logits: Tensor, constants: Tensor) -> Softmax:
    return Softmax(logits, constants, head.options.transform.inv_softcap is not None)


def _run(
    head: Head, other: Head, comparison: Comparison, plan: loop.GradientPlan, grad_rows: Tensor | None
) -> tuple[_PerToken, loop.KeptGradients]:
    tiled, other_tiled = tile_heads((head, comparison.policy), (other, comparison.other), keep_logits=True)
    tiled.check_rows()
    other_tiled.check_rows()
    loss, live = _ChunkDivergence(tiled, other_tiled, comparison.metric, grad_rows), tiled.live()
    groups = [[chunk] for chunk in tiled.chunks(tiled.rows_to_multiply(live), live)]
    return loss.out, loop.run_loop(tiled, loss, groups, plan)


def _empty_per_token(head: Head, options: HeadOptions) -> _PerToken:
    n_rows, dtype = head.ids.shape[0], result_dtype(head.hidden)
    return _PerToken(
        head.ids.new_empty(n_rows, dtype=dtype), head.ids.new_empty(n_rows if options.entropy else 0, dtype=dtype)
    )


# With a reduction, each row's share of the result is known beforehand, so the forward takes the gradients.


class _ReducedInputs(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    ids: Tensor
    other: Head
    tokens: Tokens


class _ReducedOptions(NamedTuple):
    comparison: Comparison
    spec: LossSpec
    gradients: loop.GradientPlan


class _Reduced(NamedTuple):
    value: Tensor
    per_token: Tensor
    entropy: Tensor
    grad_hidden: Tensor | None
    hidden_factors: Tensor | None
    grad_weight: Tensor | None
    grad_bias: Tensor | None


def _reduced(inputs: _ReducedInputs, options: _ReducedOptions) -> _Reduced:
    (comparison, spec, plan), backend = options, options.comparison.policy.backend
    grad_rows = -token_gradients(run_loss(inputs.tokens, spec, True, backend), slice(None))
    out, gradients = _run(policy_head(inputs), inputs.other, comparison, plan, grad_rows)
    value = run_loss(_with_divergences(inputs.tokens, out.per_token), spec, False, backend).loss
    return _Reduced(value, *out, *gradients)


def _fake_reduced(inputs: _ReducedInputs, options: _ReducedOptions) -> _Reduced:
    head = policy_head(inputs)
    out = _empty_per_token(head, options.comparison.policy)
    return _Reduced(out.per_token.new_empty(()), *out, *loop.fake_kept_gradients(head, options.gradients.needed))


def _reduced_backward(
    saved: loop.KeptGradients, options: _ReducedOptions, needed: Sequence[bool], grad_value: Tensor
) -> Gradients:
    return loop.scale_kept(saved, options.gradients, needed, grad_value)


# Without one, the backward runs the loop again.


class _Saved(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    ids: Tensor
    other_hidden: Tensor
    other_weight: Tensor
    other_bias: Tensor | None


class _GradientInputs(NamedTuple):
    grad_rows: Tensor
    saved: _Saved


class _GradientOptions(NamedTuple):
    comparison: Comparison
    needed: Needed


def _per_token(heads: Heads, comparison: Comparison) -> _PerToken:
    head = policy_head(heads)
    return _run(head, heads.other, comparison, loop.plan_gradients(head, Needed(False, False, False)), None)[0]


def _save(heads: Heads, out: _PerToken) -> _Saved:
    return _Saved(*policy_head(heads), heads.other.hidden, heads.other.weight, heads.other.bias)


def _per_token_backward(
    saved: _Saved, comparison: Comparison, needed: Sequence[bool], grad_rows: Tensor
) -> list[Tensor | None]:
    gradients = _gradients_op(_GradientInputs(grad_rows, saved), _GradientOptions(comparison, Needed(*needed)))
    return [gradient if wanted else None for gradient, wanted in zip(gradients, needed, strict=True)]


def _gradients(inputs: _GradientInputs, options: _GradientOptions) -> Gradients:
    saved = inputs.saved
    # FSDP frees a head after its forward, and gathers it again only for a backward of its own.
    check_tensor("other_weight, until the backward of reduction='none',", saved.other_weight, FLOAT_DTYPES)
    grad_rows = inputs.grad_rows.where(saved.ids[:, 0] != IGNORED_ID, 0)
    ids = saved.ids.where(grad_rows[:, None] != 0, IGNORED_ID)
    head = Head(saved.hidden, saved.weight, saved.bias, ids)
    other = Head(saved.other_hidden, saved.other_weight, saved.other_bias, ids)
    plan = loop.plan_gradients(head, options.needed)
    _, kept = _run(head, other, options.comparison, plan, grad_rows)
    return loop.scale_kept(kept, plan, options.needed, grad_rows.new_ones(()))


# The host reads which rows are live, and which of them have a gradient.
_reduced_op = Op(
    "linear_divergence_reduced",
    _reduced,
    _fake_reduced,
    Derivative(("value",), DIFFERENTIABLE, loop.save_kept, _reduced_backward),
    syncs=True,
)
_per_token_op = Op(
    "linear_divergence",
    _per_token,
    lambda heads, comparison: _empty_per_token(policy_head(heads), comparison.policy),
    Derivative(("per_token",), DIFFERENTIABLE, _save, _per_token_backward),
    syncs=True,
)
_gradients_op = Op("linear_divergence_backward", _gradients, fake_gradients, syncs=True)
