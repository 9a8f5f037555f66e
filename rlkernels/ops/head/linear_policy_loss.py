"""`linear_policy_loss`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels._checks import check_flag
from rlkernels.objectives import KLPenalty, Objective
from rlkernels.ops import torch_private
from rlkernels.ops.arguments import is_dtensor, result_dtype, warn_of_lost_gradients
from rlkernels.ops.distributed import collectives, dtensors
from rlkernels.ops.head import scoring
from rlkernels.ops.head.head import (
    DIFFERENTIABLE,
    Gradients,
    Head,
    HeadOptions,
    Needed,
    check_head,
    head_options,
    sharded,
)
from rlkernels.ops.head.keeping_head import KeepingHead, Result
from rlkernels.ops.head.linear_logprobs import score_head
from rlkernels.ops.head.loss import (
    HeadLoss,
    LossInputs,
    LossOptions,
    LossPlan,
    as_policy_loss,
    check_options,
    plan_loss,
)
from rlkernels.ops.head.support import flat_support, to_compare
from rlkernels.ops.head.transform import make_transform
from rlkernels.ops.registration import Derivative, Op
from rlkernels.results import LOSS_FIELDS, ScoredLoss, TokenScores


def linear_policy_loss(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    old_logprobs: Tensor | None,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    objective: Objective,
    entropy_coef: float = 0.0,
    top_ids: Tensor | None = None,
    top_logprobs: Tensor | None = None,
    reduction: str = "token-mean",
    normalizer: float | Tensor | None = None,
    weights: Tensor | None = None,
    divergence: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    kl_penalty: KLPenalty | None = None,
    cu_seqlens: Tensor | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    bias: Tensor | None = None,
    logits_dtype: torch.dtype | None = None,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    extra_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
    inplace_backward: bool = False,
    sync_free: bool = False,
    scratch_bytes: int | None = None,
    group: "collectives.Group | None" = None,
    backend: str | None = None,
) -> ScoredLoss:
    """`policy_loss` of `linear_logprobs`, with one matrix product fewer. The gradients are taken in the forward.

        loss, stats, scores = rk.linear_policy_loss(
            hidden, lm_head.weight, token_ids, old_logprobs, advantages, mask, objective=rk.DPPO()
        )

    A live row costs one product with the head. A row with a gradient costs two more, or one if the head is frozen. Its
    logits are computed again with `reduction="none"`, or if its objective reads a sequence that exceeds a chunk.

    Args:
        hidden: `[B, T, H]` or `[N, H]`.
        token_ids: `[B, T]` or `[N]`. An id of −100 masks its token, in the loss too.
        entropy_coef: subtracts this times the entropy, which takes `reduction` and `normalizer` but not `weights`.
        top_ids: `[..., K]`, the sampler's most likely tokens, padded with −100. With them DPPO judges a token by the
            `topk_divergence` over these and itself. Its KL form is infinite if one lies outside `support_ids`.
            `ScoreCentering` needs them. They take the place of `extra_ids`, so `scores.extra_logprobs` are theirs.
        top_logprobs: the sampler's log-probs of `top_ids`.
        temperature: with `cu_seqlens`, the shape `[B, 1]` has one value for each packed sequence.
        sync_free: cannot see where packed sequences end, so GSPO and its like recompute all chunks but the last.
        scratch_bytes: bounds a chunk of logits. Outside it are the gradients, of which the weight's is held in float32
            until the backward, and about 100 bytes for each token, with up to 35 more for each top or extra id.
        group: as in `linear_logprobs`. Every rank must give the same advantages and other inputs of the loss.

    The other arguments are those of `policy_loss` and `linear_logprobs`. float16 works with a `GradScaler`.

    Returns:
        `(loss, stats, scores)`. `scores` covers every live token and carries no gradient. Apart from the entropy
        bonus, `loss` and `stats` have the bits of `policy_loss` on `scores.logprobs`.
    """
    if is_dtensor(hidden) or is_dtensor(weight) or is_dtensor(bias):
        hidden, weight, bias, group = dtensors.local_head(hidden, weight, bias, group)
    check_head(hidden, weight, bias, is_shard=group is not None)
    loss_options = LossOptions(
        old_logprobs=old_logprobs,
        advantages=advantages,
        objective=objective,
        entropy_coef=entropy_coef,
        top_ids=top_ids,
        top_logprobs=top_logprobs,
        reduction=reduction,
        normalizer=normalizer,
        weights=weights,
        divergence=divergence,
        ref_logprobs=ref_logprobs,
        kl_penalty=kl_penalty,
        cu_seqlens=cu_seqlens,
        inputs=inputs,
    )
    check_options(loss_options, extra_ids)
    extra_name, extra_ids = ("extra_ids", extra_ids) if top_ids is None else ("top_ids", top_ids)
    ids = scoring.gather_ids("hidden", hidden, token_ids, mask, extra_ids, extra_name=extra_name)
    support = flat_support(support_ids, token_ids)
    head = Head(scoring.as_three_dims(hidden), weight, bias, ids)
    check_flag("entropy", entropy)
    check_flag("inplace_backward", inplace_backward)
    options = head_options(
        head,
        make_transform(temperature, logit_scale, softcap, token_ids, cu_seqlens),
        logits_dtype=logits_dtype,
        entropy=True if entropy_coef > 0 else entropy,
        sync_free=sync_free,
        scratch_bytes=scratch_bytes,
        backend=backend,
        extra_name=extra_name,
    )

    warn_of_lost_gradients("linear_policy_loss", {"temperature": temperature})
    loss_inputs, plan = plan_loss(loss_options, ids, token_ids, result_dtype(hidden))
    arguments = head, support, options, loss_inputs, plan
    value, totals, flat = _loss(*arguments) if group is None else _shard_loss(*arguments, group)
    loss, stats = as_policy_loss(value, totals, plan.spec, token_ids)
    return ScoredLoss(loss, stats, scoring.token_scores(flat, token_ids, options.entropy, extra_ids))


def _needed(head: Head) -> Needed:
    parameters = (getattr(head, name) for name in DIFFERENTIABLE)
    return Needed(*[x is not None and x.requires_grad and torch.is_grad_enabled() for x in parameters])


@collectives.outside_graphs
def _shard_loss(
    head: Head,
    support: Tensor | None,
    options: HeadOptions,
    inputs: LossInputs,
    plan: LossPlan,
    group: collectives.Group,
) -> tuple[Tensor, Tensor, TokenScores]:
    spec = plan.spec
    # These decide the chunks, each of which is a collective.
    chunking: list[float] = [
        options.scratch_bytes,
        spec.objective.reads_sequence,
        spec.reduction.per_token,
        any(_needed(head)),
    ]
    compared = {
        "scratch_bytes, the objective, the reduction and the need for a gradient": [
            *chunking,
            *spec.objective.parameters,
        ],
        # These decide which rows of a chunk have a gradient, and the ranks add up those rows alone.
        "old_logprobs, advantages and the other inputs of the loss": inputs.checksums(head.ids),
    }
    compared |= to_compare(support, head.ids)
    return _loss(head, support, sharded(head, options, group, compared), inputs, plan)


def _loss(
    head: Head, support: Tensor | None, options: HeadOptions, inputs: LossInputs, plan: LossPlan
) -> tuple[Tensor, Tensor, TokenScores]:
    """The loss, its totals, and the flat scores."""
    needed = _needed(head)
    if any(needed) and support is None and not plan.spec.reduction.per_token:
        dtypes = head.hidden.dtype, head.weight.dtype, None if head.bias is None else head.bias.dtype
        result = _loss_op(_Inputs(*head, inputs), _Options(options, plan, needed, *dtypes, torch_private.is_traced()))
        return result.loss, result.totals, TokenScores(result.logprobs, result.entropy, result.extra_logprobs)

    # Without a gradient there is nothing to keep, and terms that are not reduced get theirs only in the backward. The
    # logits of a support are few enough for its own op to keep.
    scored, loss = score_head(head, support, options), HeadLoss(head.ids, inputs, plan, options.backend)
    flat = TokenScores(scored.logprobs.detach(), scored.entropy.detach(), scored.extra_logprobs.detach())
    return *loss.attached(scored), flat


class _Inputs(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    ids: Tensor
    loss: LossInputs


class _Options(NamedTuple):
    head: HeadOptions
    loss: LossPlan
    needed: Needed
    hidden_dtype: torch.dtype
    weight_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    traced: bool  # then each output's dtype must be known beforehand, and none may be overwritten


class _Saved(NamedTuple):
    of_hidden: Tensor | None
    hidden_factors: Tensor | None
    of_weight: Tensor | None
    of_bias: Tensor | None


def _forward(inputs: _Inputs, options: _Options) -> Result:
    head = Head(inputs.hidden, inputs.weight, inputs.bias, inputs.ids)
    loss = HeadLoss(inputs.ids, inputs.loss, options.loss, options.head.backend)
    tiled = KeepingHead(head, options.head, loss, options.needed, narrow_sums=not options.traced)
    return tiled.run(options.loss.spec.objective.reads_sequence)


def _fake(inputs: _Inputs, options: _Options) -> Result:
    hidden, weight, bias, ids, _ = inputs
    scored, dtype, needed = (
        scoring.empty_scored(ids, hidden, options.head.entropy),
        result_dtype(hidden),
        options.needed,
    )
    has_factors = needed.hidden and hidden.dtype is torch.float16
    return Result(
        loss=hidden.new_empty((), dtype=dtype),
        totals=hidden.new_empty(len(LOSS_FIELDS), dtype=torch.float64),
        logprobs=scored.logprobs,
        entropy=scored.entropy,
        extra_logprobs=scored.extra_logprobs,
        of_hidden=hidden.new_empty(hidden.shape) if needed.hidden else None,
        hidden_factors=hidden.new_empty((*hidden.shape[:2], 1), dtype=dtype) if has_factors else None,
        of_weight=weight.new_empty(weight.shape, dtype=dtype) if needed.weight else None,
        of_bias=bias.new_empty(bias.shape, dtype=dtype) if needed.bias and bias is not None else None,
    )


def _save(inputs: _Inputs, result: Result) -> _Saved:
    return _Saved(result.of_hidden, result.hidden_factors, result.of_weight, result.of_bias)


def _backward(saved: _Saved, options: _Options, needed: Sequence[bool], of_loss: Tensor) -> Gradients:
    wanted = Needed(*needed)
    if any(now and not then for now, then in zip(wanted, options.needed, strict=True)):
        raise RuntimeError("linear_policy_loss was traced without this gradient; trace it on tensors that require one")
    in_place = not (options.traced or torch_private.graph_is_retained())

    def scaled(gradient: Tensor | None, dtype: torch.dtype | None, row_factors: Tensor | None = None) -> Tensor:
        assert gradient is not None and dtype is not None
        # A factor with a dimension stays float32 beside a half-precision gradient.
        factor = of_loss[None] if row_factors is None else of_loss * row_factors
        return _scale_in_place(gradient, factor, dtype) if in_place else (gradient * factor).to(dtype)

    row_factors = saved.hidden_factors if options.hidden_dtype is torch.float16 else None
    return Gradients(
        scaled(saved.of_hidden, options.hidden_dtype, row_factors) if wanted.hidden else None,
        scaled(saved.of_weight, options.weight_dtype) if wanted.weight else None,
        scaled(saved.of_bias, options.bias_dtype) if wanted.bias else None,
    )


def _scale_in_place(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In one pass on a GPU. A CPU would mix dtypes through copies, and can see for free that a factor is 1."""
    if gradient.is_cpu and factor.numel() == 1:
        return (gradient if factor.item() == 1 else gradient.mul_(factor.item())).to(dtype)
    return torch.mul(
        gradient, factor, out=gradient if gradient.dtype is dtype else torch.empty_like(gradient, dtype=dtype)
    )


# The host reads which rows are live, and which of them have a gradient.
_loss_op = Op(
    "linear_policy_loss", _forward, _fake, Derivative(("loss",), DIFFERENTIABLE, _save, _backward), syncs=True
)
