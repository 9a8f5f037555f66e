"""The loss of a head's scores, as a sum of parts that the per-token kernels compute.

Besides the policy's own part there may be an entropy bonus and score centering's correction. Each is −A·x for some x
under the policy's reduction, which is `Reinforce` with x in the place of the log-probs.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels._checks import check_number
from rlkernels.backends.interface import LossOutput, LossSpec, Tokens
from rlkernels.backends.vocab_interface import IGNORED_ID
from rlkernels.objectives import DPPO, KLPenalty, Objective, Reinforce, ScoreCentering
from rlkernels.ops.arguments import FLOAT_DTYPES, check_tensor, warn_of_lost_gradients
from rlkernels.ops.head import scoring
from rlkernels.ops.head.scoring import Scored
from rlkernels.ops.head.sharding import checksum
from rlkernels.ops.head.topk_divergence import topk_divergence_with_sampled
from rlkernels.ops.schema import replaced
from rlkernels.ops.tokens.inputs import gather_tokens, read_by
from rlkernels.ops.tokens.policy_loss import attached_loss, loss_spec
from rlkernels.results import LossStats, PolicyLoss, TokenScores

Part = tuple[Tokens, LossSpec]


class LossOptions(NamedTuple):
    """The arguments of `linear_policy_loss` that describe its loss, under their names there."""

    old_logprobs: Tensor | None
    advantages: Tensor
    objective: Objective
    entropy_coef: float = 0.0
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None
    reduction: str = "token-mean"
    normalizer: float | Tensor | None = None
    weights: Tensor | None = None
    divergence: Tensor | None = None
    ref_logprobs: Tensor | None = None
    kl_penalty: KLPenalty | None = None
    cu_seqlens: Tensor | None = None
    inputs: Mapping[str, Tensor] | None = None


def loss_of_scores(
    scores: TokenScores, token_ids: Tensor, mask: Tensor | None, options: LossOptions, backend: str | None = None
) -> PolicyLoss:
    """The loss of `linear_policy_loss`, for a head that is not one matrix and has been scored already.

    `scores` needs the entropy if there is an entropy bonus, and the log-probs of `top_ids` as its extra ones.
    """
    check_options(options)
    logprobs, entropy, top = scores
    if entropy is None and options.entropy_coef > 0:
        raise ValueError("entropy_coef needs scores that hold the entropy")
    if top is None and options.top_ids is not None:
        raise ValueError("top_ids needs scores that hold their log-probs as extra_logprobs")
    ids = scoring.gather_ids("scores", logprobs[..., None], token_ids, mask, options.top_ids, extra_name="top_ids")
    unused = logprobs.new_empty(0)
    scored = Scored(
        logprobs.flatten(),
        unused if entropy is None else entropy.flatten(),
        unused if top is None else top.flatten(0, -2),
        unused,
        unused,
    )
    inputs, plan = plan_loss(options, ids, token_ids, logprobs.dtype)
    return as_policy_loss(*HeadLoss(ids, inputs, plan, backend).attached(scored), plan.spec, token_ids)


def check_options(options: LossOptions, extra_ids: Tensor | None = None) -> None:
    """What can be checked before there are scores. `extra_ids` are those that the caller was asked to score."""
    check_number("entropy_coef", options.entropy_coef, or_equal=True, finite=True)
    top_ids, top_logprobs = options.top_ids, options.top_logprobs
    if top_ids is None and top_logprobs is None:
        return
    if top_ids is None or top_logprobs is None:
        raise ValueError("top_ids and top_logprobs must be given together")
    if not isinstance(options.objective, (DPPO, ScoreCentering)):
        raise ValueError(f"top_ids is used by DPPO and ScoreCentering only; got {type(options.objective).__name__}")
    if options.divergence is not None or extra_ids is not None:
        raise ValueError("top_ids takes the place of divergence and of extra_ids, so neither can be given with it")
    if isinstance(top_ids, Tensor):
        check_tensor("top_logprobs", top_logprobs, FLOAT_DTYPES, top_ids.device)
        if top_logprobs.shape != top_ids.shape:
            raise ValueError(
                f"top_logprobs must have the shape of top_ids, {list(top_ids.shape)}; got {list(top_logprobs.shape)}"
            )


class LossInputs(NamedTuple):
    tokens: Tokens  # its `logprobs` give the shape alone
    top_logprobs: Tensor | None  # [N, K], of the extra ids

    def checksums(self, ids: Tensor) -> list[float]:
        """Of the values that have an effect."""
        tokens, used = self.tokens, (ids != IGNORED_ID) & (ids[:, :1] != IGNORED_ID)
        live = used[:, 0].view(tokens.logprobs.shape)
        given = tokens.old_logprobs, tokens.advantages, tokens.weights, tokens.divergence, tokens.ref_logprobs
        values = [x.where(live, 0) if x.shape == live.shape else x for x in (*given, *tokens.inputs) if x is not None]
        if tokens.cu_seqlens is not None:
            values.append(tokens.cu_seqlens)
        if self.top_logprobs is not None:
            values.append(self.top_logprobs.where(used[:, 1:], 0))
        return torch.cat([checksum(x.detach().float().view(torch.int32)) % 2**53 for x in values]).tolist()


class LossPlan(NamedTuple):
    spec: LossSpec
    own_anchor: bool  # there are no old log-probs, so the scores stand in for them
    entropy_coef: float | Tensor | None
    top_metric: str | None  # for top-K DPPO
    centering_band: tuple[float, ...] | Tensor | None


def plan_loss(options: LossOptions, ids: Tensor, token_ids: Tensor, dtype: torch.dtype) -> tuple[LossInputs, LossPlan]:
    """Checks the options, and splits them into the tensors and the settings of an op."""
    objective, divergence = options.objective, options.divergence
    # It stands in for the inputs that only the scores will give.
    pending = ids.new_zeros((), dtype=dtype).expand(token_ids.shape)
    own_anchor = options.old_logprobs is None and isinstance(objective, Reinforce)
    top, top_metric, band = None, None, None
    if options.top_logprobs is not None:
        top = options.top_logprobs.reshape(ids[:, 1:].shape)
        if isinstance(objective, DPPO):
            top_metric, divergence = objective.metric, pending
        elif isinstance(objective, ScoreCentering):
            band, objective = (objective.low, objective.high), objective._sampled_part()
    inputs = read_by(objective, options.inputs)
    tokens = gather_tokens(
        pending,
        pending if own_anchor else options.old_logprobs,
        options.advantages,
        (ids[:, 0] != IGNORED_ID).view(token_ids.shape),
        weights=options.weights,
        divergence=divergence,
        ref_logprobs=options.ref_logprobs,
        cu_seqlens=options.cu_seqlens,
        inputs=inputs,
        shaped_by="token_ids",
    )
    spec = loss_spec(tokens, objective, options.reduction, options.normalizer, options.kl_penalty)
    constants = {"advantages": options.advantages, "weights": options.weights, "normalizer": options.normalizer}
    warn_of_lost_gradients("linear_policy_loss", {**constants, **inputs})
    bonus = options.entropy_coef if options.entropy_coef > 0 else None
    return LossInputs(tokens, top), LossPlan(spec, own_anchor, bonus, top_metric, band)


def as_policy_loss(loss: Tensor, totals: Tensor, spec: LossSpec, token_ids: Tensor) -> PolicyLoss:
    unbatched = spec.reduction.per_token and token_ids.dim() == 1
    return PolicyLoss(loss.squeeze(0) if unbatched else loss, LossStats(totals, spec.kl_penalty is not None))


def token_gradients(part: LossOutput, rows: Tensor | slice) -> Tensor:
    """The gradient of a loss by its values at `rows`."""
    assert part.gradient is not None and part.denominator is not None
    unscaled = part.gradient.view(-1)[rows]
    return torch.where(unscaled == 0, 0, unscaled * part.denominator.reciprocal().to(unscaled.dtype))


class Parts(NamedTuple):
    policy: Part
    bonus: Part | None
    centering: Part | None


class HeadLoss:
    def __init__(self, ids: Tensor, inputs: LossInputs, plan: LossPlan, backend: str | None) -> None:
        self._ids, self._plan, self._backend = ids, plan, backend
        self.tokens, self._top_logprobs = inputs
        self.has_top = inputs.top_logprobs is not None

    def attached(self, scored: Scored) -> tuple[Tensor, Tensor]:
        """The loss, attached to the scores by autograd, and its totals."""
        parts = self.parts(scored, self.top_terms(scored, slice(None)) if self.has_top else None)
        policy, *others = (attached_loss(*part, self._backend) for part in parts if part is not None)
        return sum([part.loss for part in others], policy.loss), policy.totals

    def parts(self, scored: Scored, top_terms: Tensor | None) -> Parts:
        """`top_terms` is the result of the method of that name for all rows."""
        tokens, plan, shape = self.tokens, self._plan, self.tokens.logprobs.shape
        policy = replaced(tokens, logprobs=scored.logprobs.view(shape))
        if plan.own_anchor:
            policy = replaced(policy, old_logprobs=policy.logprobs.detach())
        bonus = centering = None
        if plan.entropy_coef is not None:
            coef = scored.entropy.new_ones(()) * plan.entropy_coef
            bonus = self._linear(scored.entropy.view(shape), coef.expand(shape), None)
        if top_terms is not None and plan.top_metric is not None:
            policy = replaced(policy, divergence=top_terms.view(shape))
        elif top_terms is not None:
            centering = self._linear(top_terms.view(shape), tokens.advantages, tokens.weights)
        return Parts((policy, plan.spec), bonus, centering)

    def _linear(self, values: Tensor, advantages: Tensor, weights: Tensor | None) -> Part:
        mask, cu_seqlens = self.tokens.mask, self.tokens.cu_seqlens
        tokens = Tokens(values, values.detach(), advantages, mask, weights=weights, cu_seqlens=cu_seqlens)
        return tokens, replaced(self._plan.spec, objective=Reinforce()._rule(), kl_penalty=None)

    def top_terms(self, scored: Scored, rows: Tensor | slice) -> Tensor:
        """What the sampler's top K make of each of `rows`: DPPO's divergence, or the x of the centering part."""
        new, old = self._top(scored, rows)
        if (metric := self._plan.top_metric) is None:
            slopes = self.centering_slopes(scored, rows)
            return (slopes * new.where(slopes != 0, 0)).sum(1)
        ids, scores = self._ids[rows], TokenScores(scored.logprobs[rows], None, new)
        anchor = self.tokens.old_logprobs.flatten()[rows]
        return topk_divergence_with_sampled(scores, ids[:, 0], anchor, ids[:, 1:], old, metric, self._backend)

    def centering_slopes(self, scored: Scored, rows: Tensor | slice) -> Tensor:
        """x is linear in the log-probs of the top K, and these are its coefficients (arXiv 2609.20807, appendix A.2).

        The sampler's expectation of the weighted score is exact over the K, and takes the rest as one more token. The
        policy's scores sum to zero over the vocabulary, which gives that token's score in terms of the K.
        """
        assert self._plan.centering_band is not None
        low, high = self._plan.centering_band[0], self._plan.centering_band[1]
        new, old = self._top(scored, rows)
        q = old.exp()
        p = new.detach().exp() * (q > 0)
        rest_of_p, rest_of_q = (1 - mass.sum(1, keepdim=True) for mass in (p, q))
        rest_ratio = rest_of_p.clamp(min=0) / rest_of_q.clamp(min=torch.finfo(q.dtype).tiny)
        rest_counts, counts = (rest_ratio >= low) & (rest_ratio <= high), (p >= low * q) & (p <= high * q)
        # `0 * q` lets a NaN of the sampler's reach the loss.
        return p * rest_counts - p * counts + 0 * q

    def _top(self, scored: Scored, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """The policy's and the sampler's log-probs of the top K, with −inf in empty slots."""
        assert self._top_logprobs is not None
        empty, new = self._ids[rows, 1:] == IGNORED_ID, scored.extra_logprobs[rows]
        old = self._top_logprobs[rows].detach().to(new.dtype)
        return new.masked_fill(empty, -torch.inf), old.masked_fill(empty, -torch.inf)
