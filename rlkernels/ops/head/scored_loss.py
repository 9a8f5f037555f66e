"""The part of `linear_policy_loss` that needs no head: its loss's arguments, and that loss on finished scores."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlkernels.backends.vocab_interface import IGNORED_ID
from rlkernels.objectives import DPPO, KLPenalty, Objective, Reinforce, ScoreCentering
from rlkernels.ops.arguments import FLOAT_DTYPES, check_tensor, warn_of_lost_gradients
from rlkernels.ops.head import scoring
from rlkernels.ops.head.head_loss import HeadLoss, LossInputs, LossOptions
from rlkernels.ops.tokens.inputs import gather_tokens, read_by
from rlkernels.ops.tokens.policy_loss import attached_loss, loss_spec
from rlkernels.results import LossStats, PolicyLoss, TokenScores


def loss_of_scores(
    scores: TokenScores,
    token_ids: Tensor,
    mask: Tensor | None,
    *,
    top_ids: Tensor | None = None,
    extra_ids: Tensor | None = None,
    backend: str | None = None,
    **options: Any,
) -> PolicyLoss:
    """The loss of `linear_policy_loss`, for a head that is not one matrix and has been scored already."""
    check_top(options["objective"], top_ids, options.get("top_logprobs"), options.get("divergence"), extra_ids)
    logprobs, entropy, of_top = scores
    ids = scoring.gather_ids("scores", logprobs[..., None], token_ids, mask, top_ids, extra_name="top_ids")
    unused = logprobs.new_empty(0)
    scored = scoring.Scored(
        logprobs.flatten(),
        unused if entropy is None else entropy.flatten(),
        unused if of_top is None else of_top.flatten(0, -2),
        unused,
        unused,
    )
    inputs, loss_options = loss_arguments(ids, token_ids, logprobs.dtype, **options)
    loss, totals = sum_of_parts(HeadLoss(ids, inputs, loss_options, backend), scored, backend)
    return PolicyLoss(loss, LossStats(totals, loss_options.spec.kl_penalty is not None))


def loss_arguments(
    ids: Tensor,
    token_ids: Tensor,
    dtype: torch.dtype,
    *,
    old_logprobs: Tensor | None,
    advantages: Tensor,
    objective: Objective,
    entropy_coef: float,
    top_logprobs: Tensor | None = None,
    reduction: str = "token-mean",
    normalizer: float | Tensor | None = None,
    weights: Tensor | None = None,
    divergence: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    kl_penalty: KLPenalty | None = None,
    cu_seqlens: Tensor | None = None,
    inputs: Mapping[str, Tensor] | None = None,
) -> tuple[LossInputs, LossOptions]:
    # It stands in for the inputs that only the scores will give.
    pending = ids.new_zeros((), dtype=dtype).expand(token_ids.shape)
    own_anchor = old_logprobs is None and isinstance(objective, Reinforce)
    top, top_metric, band = None, None, None
    if top_logprobs is not None:
        top = top_logprobs.reshape(ids[:, 1:].shape)
        if isinstance(objective, DPPO):
            top_metric, divergence = objective.metric, pending
        elif isinstance(objective, ScoreCentering):
            band, objective = (objective.low, objective.high), objective._sampled_part()
    inputs = read_by(objective, inputs)
    tokens = gather_tokens(
        pending,
        pending if own_anchor else old_logprobs,
        advantages,
        (ids[:, 0] != IGNORED_ID).view(token_ids.shape),
        weights=weights,
        divergence=divergence,
        ref_logprobs=ref_logprobs,
        cu_seqlens=cu_seqlens,
        inputs=inputs,
        shaped_by="token_ids",
    )
    spec = loss_spec(tokens, objective, reduction, normalizer, kl_penalty)
    constants = {"advantages": advantages, "weights": weights, "normalizer": normalizer, **inputs}
    warn_of_lost_gradients("linear_policy_loss", constants)
    bonus = entropy_coef if entropy_coef > 0 else None
    return LossInputs(tokens, top), LossOptions(spec, own_anchor, bonus, top_metric, band)


def sum_of_parts(loss: HeadLoss, scored: scoring.Scored, backend: str | None) -> tuple[Tensor, Tensor]:
    """The loss, attached to the scores, and its totals."""
    parts = loss.parts(scored, loss.top_terms(scored, slice(None)) if loss.has_top else None)
    policy, *others = (attached_loss(*part, backend) for part in parts if part is not None)
    return sum([part.loss for part in others], policy.loss), policy.totals


def check_top(
    objective: Objective,
    top_ids: Tensor | None,
    top_logprobs: Tensor | None,
    divergence: Tensor | None,
    extra_ids: Tensor | None,
) -> None:
    if top_ids is None and top_logprobs is None:
        return
    if top_ids is None or top_logprobs is None:
        raise ValueError("top_ids and top_logprobs must be given together")
    if not isinstance(objective, (DPPO, ScoreCentering)):
        raise ValueError(f"top_ids is used by DPPO and ScoreCentering only; got {type(objective).__name__}")
    if divergence is not None or extra_ids is not None:
        raise ValueError("top_ids takes the place of divergence and of extra_ids, so neither can be given with it")
    if isinstance(top_ids, Tensor):
        check_tensor("top_logprobs", top_logprobs, FLOAT_DTYPES, top_ids.device)
        if top_logprobs.shape != top_ids.shape:
            raise ValueError(
                f"top_logprobs must have the shape of top_ids, {list(top_ids.shape)}; got {list(top_logprobs.shape)}"
            )
