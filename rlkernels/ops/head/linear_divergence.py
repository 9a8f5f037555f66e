"""`linear_divergence`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels._checks import check_choice, check_number
from rlkernels.backends.interface import LossSpec, Tokens
from rlkernels.backends.vocab_interface import IGNORED_ID, METRICS, Metric, Softmax
from rlkernels.objectives import Reinforce
from rlkernels.ops.arguments import FLOAT_DTYPES, check_tensor, is_dtensor, result_dtype, warn_of_lost_gradients
from rlkernels.ops.distributed import collectives, dtensors
from rlkernels.ops.head import loop, scoring
from rlkernels.ops.head.head import (
    DIFFERENTIABLE,
    Gradients,
    Head,
    HeadOptions,
    Needed,
    check_head,
    fake_gradients,
    head_options,
    sharded,
)
from rlkernels.ops.head.loss import LossInputs, token_gradients
from rlkernels.ops.head.scoring import Scored
from rlkernels.ops.head.tiling import Chunk, TiledHead, tile_heads
from rlkernels.ops.registration import Derivative, Op
from rlkernels.ops.schema import replaced
from rlkernels.ops.tokens.inputs import gather_tokens
from rlkernels.ops.tokens.policy_loss import attached_loss, loss_spec, run_loss

_ROWS = "hidden without its last dimension"  # what errors call the shape of the tokens


def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    other_hidden: Tensor,
    other_weight: Tensor,
    mask: Tensor | None = None,
    *,
    metric: str,
    beta: float | None = None,
    temperature: float | Tensor = 1.0,
    reduction: str = "none",
    normalizer: float | Tensor | None = None,
    weights: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    other_bias: Tensor | None = None,
    other_logit_scale: float = 1.0,
    other_softcap: float | None = None,
    logits_dtype: torch.dtype | None = None,
    sync_free: bool = False,
    scratch_bytes: int | None = None,
    group: "collectives.Group | None" = None,
    backend: str | None = None,
) -> Tensor:
    """The divergence of two policies over the whole vocabulary, from their hidden states and heads.

        loss = rk.linear_divergence(
            hidden, head.weight, teacher_hidden, teacher_head.weight, mask, metric="reverse_kl", reduction="token-mean"
        )

    Only `hidden`, `weight` and `bias` get a gradient. A live row costs one product with each head. With a reduction its
    gradients are taken in the forward, in two more products, or one if the head is frozen. With `reduction="none"` the
    backward computes both sets of logits again, for the rows whose incoming gradient is not zero.

    The result is never negative, and stays accurate where the policies nearly agree. A logit of −inf has probability 0.
    A KL is infinite if its first policy gives a token a probability and its second gives it none. The gradient of such
    a row is still finite for `kl`, but not for `reverse_kl`.

    Args:
        hidden: `[B, T, H]` or `[N, H]`, with any strides.
        weight: `[V, H]`.
        other_hidden: the other policy's, at the same positions. Its width and its dtype may differ.
        other_weight: `[V, width of other_hidden]`.
        mask: non-zero where a position is live. The others are not read, and give 0.
        metric: with p for the policy and q for the other, `kl` is KL(q‖p), `reverse_kl` is KL(p‖q), and `tv` is half
            the L1 distance. `jsd` is beta·KL(q‖m) + (1 − beta)·KL(p‖m), where m = beta·q + (1 − beta)·p.
        beta: for `jsd` alone, strictly between 0 and 1. By default it is 0.5.
        temperature: of both policies, as in `linear_policy_loss`. The result is not multiplied by its square.
        reduction: as in `policy_loss`, and so are `normalizer`, `weights` and `cu_seqlens`.
        bias: as in `linear_logprobs`, and so are `logit_scale` and `softcap`. The other head has its own three.
        logits_dtype: what both sets of logits are rounded to. By default they stay float32, since rounding them to half
            precision would swamp a small divergence. Half precision halves their memory, and lets a CPU use its
            half-precision matrix instructions.
        scratch_bytes: bounds a chunk's logits under both heads. The gradients are outside it.
        group: as in `linear_policy_loss`. `other_weight` and `other_bias` are sharded as `weight` is, or are whole.

    `sync_free`, `backend` and DTensor heads are as in `linear_logprobs`.

    Returns:
        In float32, the divergence at each position, or its reduction.
    """
    options = DivergenceOptions(
        metric=metric,
        beta=beta,
        temperature=temperature,
        reduction=reduction,
        normalizer=normalizer,
        weights=weights,
        cu_seqlens=cu_seqlens,
        logits_dtype=logits_dtype,
        sync_free=sync_free,
        scratch_bytes=scratch_bytes,
        group=group,
        backend=backend,
    )
    policy = Policy(hidden, weight, bias, logit_scale, softcap)
    other = Policy(other_hidden, other_weight, other_bias, other_logit_scale, other_softcap)
    return scored_divergence(policy, other, mask, options).value


class Policy(NamedTuple):
    """The arguments of `linear_divergence` that each of its two policies has."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None


class DivergenceOptions(NamedTuple):
    """Its other arguments, under their names there, and whether to return the policy's entropy."""

    metric: str
    beta: float | None = None
    temperature: float | Tensor = 1.0
    reduction: str = "none"
    normalizer: float | Tensor | None = None
    weights: Tensor | None = None
    cu_seqlens: Tensor | None = None
    logits_dtype: torch.dtype | None = None
    sync_free: bool = False
    scratch_bytes: int | None = None
    group: "collectives.Group | None" = None
    backend: str | None = None
    entropy: bool = False


class ScoredDivergence(NamedTuple):
    value: Tensor  # what `linear_divergence` returns; the others carry no gradient
    per_token: Tensor  # before `weights`
    entropy: Tensor | None


def scored_divergence(
    policy: Policy, other: Policy, mask: Tensor | None, options: DivergenceOptions
) -> ScoredDivergence:
    """`linear_divergence`, with what a trainer logs beside it."""
    metric = checked_metric(options.metric, options.beta)
    policy, other, group = _local(policy, other, options.group)
    _check_policies(policy, other, is_shard=group is not None)
    tokens, shape = _tokens(policy.hidden, mask, options), policy.hidden.shape[:-1]
    spec = loss_spec(tokens, Reinforce(), options.reduction, options.normalizer, None)
    constants = {"temperature": options.temperature, "weights": options.weights, "normalizer": options.normalizer}
    warn_of_lost_gradients("linear_divergence", constants)

    # No token is scored, so a live row has the id 0.
    ids = policy.hidden.new_zeros(shape, dtype=torch.int64)
    ids = ids if mask is None else torch.where(mask.bool(), ids, IGNORED_ID)
    head, own_options = _head(policy, ids, options, options.entropy, prefix="")
    other_head, other_options = _head(_detached(other), ids, options, False, prefix="other_")
    heads = _Heads(head.hidden, head.weight, head.bias, head.ids, other_head)
    arguments = heads, _Comparison(own_options, other_options, metric), tokens, spec
    value, per_token, entropy = _divergence(*arguments) if group is None else _shard_divergence(*arguments, group)
    return ScoredDivergence(
        value.squeeze(0) if spec.reduction.per_token and len(shape) == 1 else value,
        per_token.view(shape),
        entropy.view(shape) if options.entropy else None,
    )


def checked_metric(name: str, beta: float | None) -> Metric:
    check_choice("metric", name, METRICS)
    if beta is None:
        return Metric(name, 0.5)
    if name != "jsd":
        raise ValueError(f"beta is the weight of metric='jsd', so it cannot be given with metric={name!r}")
    # The kernels round it to float32, where it must not become 1.
    check_number("beta", beta, below=1 - 2.0**-25)
    return Metric(name, beta)


class _Heads(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    ids: Tensor
    other: Head


class _Comparison(NamedTuple):
    policy: HeadOptions
    other: HeadOptions
    metric: Metric


def _local(
    policy: Policy, other: Policy, group: "collectives.Group | None"
) -> tuple[Policy, Policy, "collectives.Group | None"]:
    """Without DTensors. The other's vocabulary stays sharded only over the ranks where the policy's does."""
    if any(is_dtensor(x) for x in (policy.hidden, policy.weight, policy.bias)):
        hidden, weight, bias, group = dtensors.local_head(policy.hidden, policy.weight, policy.bias, group)
        policy = replaced(policy, hidden=hidden, weight=weight, bias=bias)
    if any(is_dtensor(x) for x in (other.hidden, other.weight, other.bias)):
        hidden, weight, bias = dtensors.local_constant_head(other.hidden, other.weight, other.bias, group)
        other = replaced(other, hidden=hidden, weight=weight, bias=bias)
    return policy, other, group


def _detached(other: Policy) -> Policy:
    bias = None if other.bias is None else other.bias.detach()
    return replaced(other, hidden=other.hidden.detach(), weight=other.weight.detach(), bias=bias)


def _check_policies(policy: Policy, other: Policy, is_shard: bool) -> None:
    hidden = policy.hidden
    check_head(hidden, policy.weight, policy.bias, is_shard)
    check_tensor("other_hidden", other.hidden, FLOAT_DTYPES, hidden.device)
    check_head(other.hidden, other.weight, other.bias, is_shard, prefix="other_")
    if hidden.shape[-1] == 0 or other.hidden.shape[-1] == 0 or other.hidden.shape[:-1] != hidden.shape[:-1]:
        raise ValueError(
            "hidden and other_hidden must have one shape, apart from a last dimension that is not empty; "
            f"got {list(hidden.shape)} and {list(other.hidden.shape)}"
        )
    if result_dtype(hidden) is not result_dtype(other.hidden):
        raise TypeError("hidden and other_hidden must both be float64 if one is")
    if not is_shard:
        _check_vocabularies(policy.weight.shape[0], other.weight.shape[0])


def _check_vocabularies(size: int, other_size: int) -> None:
    if size != other_size:
        raise ValueError(
            f"both heads must have one vocabulary; weight has {size} tokens and other_weight has {other_size}. "
            "If they differ only in padding, slice the longer one"
        )


def _tokens(hidden: Tensor, mask: Tensor | None, options: DivergenceOptions) -> Tokens:
    """The reduction is `Reinforce` with an advantage of 1, once minus the divergences replace these log-probs."""
    zero = hidden.new_zeros((), dtype=result_dtype(hidden))
    zeros, ones = zero.expand(hidden.shape[:-1]), (zero + 1).expand(hidden.shape[:-1])
    return gather_tokens(
        zeros, zeros, ones, mask, weights=options.weights, cu_seqlens=options.cu_seqlens, shaped_by=_ROWS
    )


def _head(
    policy: Policy, ids: Tensor, options: DivergenceOptions, entropy: bool, prefix: str
) -> tuple[Head, HeadOptions]:
    head = Head(scoring.as_three_dims(policy.hidden), policy.weight, policy.bias, ids.reshape(-1, 1).contiguous())
    transform = scoring.make_transform(
        options.temperature, policy.logit_scale, policy.softcap, ids, options.cu_seqlens, prefix=prefix, shaped_by=_ROWS
    )
    return head, head_options(
        head,
        transform,
        logits_dtype=result_dtype(policy.hidden) if options.logits_dtype is None else options.logits_dtype,
        entropy=entropy,
        sync_free=options.sync_free,
        scratch_bytes=options.scratch_bytes,
        backend=options.backend,
    )


def _policy_head(heads: "_Heads | _ReducedInputs | _Saved") -> Head:
    return Head(heads.hidden, heads.weight, heads.bias, heads.ids)


@collectives.outside_graphs
def _shard_divergence(
    heads: _Heads, comparison: _Comparison, tokens: Tokens, spec: LossSpec, group: collectives.Group
) -> tuple[Tensor, Tensor, Tensor]:
    head, other, metric = _policy_head(heads), heads.other, comparison.metric
    compared: dict[str, list[float]] = {
        "metric and beta": [METRICS.index(metric.name), float(metric.beta)],
        # These decide the chunks, and which of their rows have a gradient. Each chunk is a collective.
        "scratch_bytes, the reduction and the need for a gradient": [
            comparison.policy.scratch_bytes,
            spec.reduction.per_token,
            any(loop.needed_gradients(head)),
        ],
        "mask, weights and cu_seqlens": LossInputs(tokens, None).checksums(head.ids),
    }
    options = sharded(head, comparison.policy, group, compared)
    shard, other_shard = options.shard, sharded(other, comparison.other, group).shard
    assert shard is not None and other_shard is not None
    if all(width == shard.vocab_size for width in other_shard.widths):
        own = slice(shard.offset, shard.offset + shard.width)
        other = other._replace(weight=other.weight[own], bias=None if other.bias is None else other.bias[own])
    elif other_shard.widths != shard.widths:
        _check_vocabularies(shard.vocab_size, other_shard.vocab_size)
        raise ValueError(f"other_weight must be sharded as weight is, {shard.widths}; got {other_shard.widths}")
    comparison = _Comparison(options, comparison.other._replace(shard=shard), metric)
    return _divergence(heads._replace(other=other), comparison, tokens, spec)


def _divergence(
    heads: _Heads, comparison: _Comparison, tokens: Tokens, spec: LossSpec
) -> tuple[Tensor, Tensor, Tensor]:
    """The value, and the flat divergences and entropies."""
    head = _policy_head(heads)
    needed = loop.needed_gradients(head)
    if any(needed) and not spec.reduction.per_token:
        options = _ReducedOptions(comparison, spec, loop.plan_gradients(head, needed))
        result = _reduced_op(_ReducedInputs(*heads, tokens), options)
        return result.value, result.per_token, result.entropy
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
    head: Head, other: Head, comparison: _Comparison, plan: loop.GradientPlan, grad_rows: Tensor | None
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
    comparison: _Comparison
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
    out, gradients = _run(_policy_head(inputs), inputs.other, comparison, plan, grad_rows)
    value = run_loss(_with_divergences(inputs.tokens, out.per_token), spec, False, backend).loss
    return _Reduced(value, *out, *gradients)


def _fake_reduced(inputs: _ReducedInputs, options: _ReducedOptions) -> _Reduced:
    head = _policy_head(inputs)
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
    comparison: _Comparison
    needed: Needed


def _per_token(heads: _Heads, comparison: _Comparison) -> _PerToken:
    head = _policy_head(heads)
    return _run(head, heads.other, comparison, loop.plan_gradients(head, Needed(False, False, False)), None)[0]


def _save(heads: _Heads, out: _PerToken) -> _Saved:
    return _Saved(*_policy_head(heads), heads.other.hidden, heads.other.weight, heads.other.bias)


def _per_token_backward(
    saved: _Saved, comparison: _Comparison, needed: Sequence[bool], grad_rows: Tensor
) -> list[Tensor | None]:
    gradients = _gradients_op(_GradientInputs(grad_rows, saved), _GradientOptions(comparison, Needed(*needed)))
    return [gradient if wanted else None for gradient, wanted in zip(gradients, needed, strict=True)]


def _gradients(inputs: _GradientInputs, options: _GradientOptions) -> Gradients:
    saved = inputs.saved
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
    lambda heads, comparison: _empty_per_token(_policy_head(heads), comparison.policy),
    Derivative(("per_token",), DIFFERENTIABLE, _save, _per_token_backward),
    syncs=True,
)
_gradients_op = Op("linear_divergence_backward", _gradients, fake_gradients, syncs=True)
