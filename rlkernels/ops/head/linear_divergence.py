"""`linear_divergence`."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels._checks import check_choice, check_number
from rlkernels.backends.interface import LossSpec, Tokens
from rlkernels.backends.vocab_interface import IGNORED_ID, METRICS, Metric
from rlkernels.objectives import Reinforce
from rlkernels.ops.arguments import FLOAT_DTYPES, check_tensor, is_dtensor, result_dtype, warn_of_lost_gradients
from rlkernels.ops.distributed import collectives, dtensors
from rlkernels.ops.head import loop, scoring
from rlkernels.ops.head.divergence import Comparison, Heads, attached_divergence, policy_head
from rlkernels.ops.head.head import (
    Head,
    HeadOptions,
    check_head,
    head_options,
    sharded,
)
from rlkernels.ops.head.loss import LossInputs
from rlkernels.ops.schema import replaced
from rlkernels.ops.tokens.inputs import gather_tokens
from rlkernels.ops.tokens.policy_loss import loss_spec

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
    heads = Heads(head.hidden, head.weight, head.bias, head.ids, other_head)
    arguments = heads, Comparison(own_options, other_options, metric), tokens, spec
    value, per_token, entropy = (
        attached_divergence(*arguments) if group is None else _shard_divergence(*arguments, group)
    )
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


@collectives.outside_graphs
def _shard_divergence(
    heads: Heads, comparison: Comparison, tokens: Tokens, spec: LossSpec, group: collectives.Group
) -> tuple[Tensor, Tensor, Tensor]:
    head, other, metric = policy_head(heads), heads.other, comparison.metric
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
    comparison = Comparison(options, comparison.other._replace(shard=shard), metric)
    return attached_divergence(heads._replace(other=other), comparison, tokens, spec)
