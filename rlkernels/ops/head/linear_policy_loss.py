"""`linear_policy_loss`."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels._checks import check_flag
from rlkernels.backends.interface import LossOutput, Tokens
from rlkernels.objectives import KLPenalty, Objective
from rlkernels.ops.arguments import is_dtensor, result_dtype, warn_of_lost_gradients
from rlkernels.ops.distributed import collectives, dtensors
from rlkernels.ops.head import loop, scoring
from rlkernels.ops.head.head import DIFFERENTIABLE, Gradients, Head, HeadOptions, check_head, head_options, sharded
from rlkernels.ops.head.linear_logprobs import score_head
from rlkernels.ops.head.loss import (
    HeadLoss,
    LossInputs,
    LossOptions,
    LossPlan,
    as_policy_loss,
    check_options,
    plan_loss,
    token_gradients,
)
from rlkernels.ops.head.scoring import Scored
from rlkernels.ops.head.support import flat_support, to_compare
from rlkernels.ops.head.tiling import Chunk, TiledHead, scatter_scores, tile_heads
from rlkernels.ops.registration import Derivative, Op
from rlkernels.ops.tokens.policy_loss import run_loss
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
    options = head_options(
        head,
        scoring.make_transform(temperature, logit_scale, softcap, token_ids, cu_seqlens),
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
        any(loop.needed_gradients(head)),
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
    needed = loop.needed_gradients(head)
    if any(needed) and support is None and not plan.spec.reduction.per_token:
        result = _loss_op(_Inputs(*head, inputs), _Options(options, plan, loop.plan_gradients(head, needed)))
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
    gradients: loop.GradientPlan


class _Result(NamedTuple):
    loss: Tensor
    totals: Tensor
    logprobs: Tensor
    entropy: Tensor
    extra_logprobs: Tensor
    grad_hidden: Tensor | None
    hidden_factors: Tensor | None
    grad_weight: Tensor | None
    grad_bias: Tensor | None


def _forward(inputs: _Inputs, options: _Options) -> _Result:
    (head,) = tile_heads((Head(inputs.hidden, inputs.weight, inputs.bias, inputs.ids), options.head), keep_logits=True)
    head.check_rows()
    loss = _PolicyChunkLoss(head, HeadLoss(inputs.ids, inputs.loss, options.loss, options.head.backend))
    groups = _groups(head, inputs.loss.tokens, options.loss.spec.objective.reads_sequence)
    gradients = loop.run_loop(head, loss, groups, options.gradients)

    policy, *others = (part for part in loss.parts() if part is not None)
    scores = loss.scored.logprobs, loss.scored.entropy, loss.scored.extra_logprobs
    return _Result(sum((part.loss for part in others), policy.loss), policy.totals, *scores, *gradients)


class _PolicyChunkLoss:
    """The per-token kernels are a millionth of the head's work, so each chunk simply runs them on the whole batch.

    A token that has no score yet affects no other sequence.
    """

    def __init__(self, head: TiledHead, loss: HeadLoss) -> None:
        self._head, self._loss, self.scored = head, loss, head.zero_scores()
        self._top_terms = torch.zeros_like(self.scored.logprobs) if loss.has_top else None
        self._parts: list[LossOutput | None] | None = None

    def add_scores(self, chunk: Chunk, scored: Scored) -> None:
        scatter_scores(self.scored, chunk.rows, scored)
        if self._top_terms is not None:
            self._top_terms[chunk.rows] = self._loss.top_terms(self.scored, chunk.rows)
        self._parts = None

    def parts(self) -> list[LossOutput | None]:
        """Of the scores so far."""
        if self._parts is None:
            parts, backend = self._loss.parts(self.scored, self._top_terms), self._head.options.backend
            self._parts = [None if part is None else run_loss(*part, True, backend) for part in parts]
        return self._parts

    def upstream(self, chunk: Chunk) -> Tensor:
        rows, grad_extra = chunk.rows, None
        gradients = (None if part is None else token_gradients(part, rows) for part in self.parts())
        grad_logprobs, grad_entropy, grad_top_terms = gradients
        if grad_top_terms is not None:
            grad_extra = grad_top_terms[:, None] * self._loss.centering_slopes(self.scored, rows)
        return scoring.pack_upstream(len(rows), self.scored.logprobs, grad_logprobs, grad_entropy, grad_extra)

    def tile_gradient(self, active: loop.ActiveRows) -> loop.TileGradient:
        state = self._head.row_state(active.chunk.rows, self.scored.totals, self.scored.picked, active.upstream)
        return functools.partial(self._head.write_gradient, state)


def _groups(head: TiledHead, tokens: Tokens, whole_sequences: bool) -> list[list[Chunk]]:
    """Only a sequence that is longer than a chunk makes a group of more than one."""
    live = head.live()
    rows = head.rows_to_multiply(live)
    if not whole_sequences or not len(rows):
        return [[chunk] for chunk in head.chunks(rows, live)]
    cuts, starts = [0], _sequence_starts(tokens, rows, head.options.sync_free)
    for start, end in itertools.pairwise(sorted({0, *starts, len(rows)})):
        if end - cuts[-1] > head.tiling.rows and start > cuts[-1]:
            cuts.append(start)
    return [head.chunks(rows[start:end], live) for start, end in itertools.pairwise([*cuts, len(rows)])]


def _sequence_starts(tokens: Tokens, rows: Tensor, sync_free: bool) -> list[int]:
    """As places in `rows`."""
    n_tokens, length = tokens.logprobs.numel(), tokens.logprobs.shape[1]
    if sync_free:
        return list(range(0, n_tokens, length)) if tokens.cu_seqlens is None else []
    starts = torch.arange(0, n_tokens, length, device=rows.device)
    return torch.searchsorted(rows, starts if tokens.cu_seqlens is None else tokens.cu_seqlens.long()).tolist()


def _fake(inputs: _Inputs, options: _Options) -> _Result:
    hidden, weight, bias, ids, _ = inputs
    scored = scoring.empty_scored(ids, hidden, options.head.entropy)
    return _Result(
        hidden.new_empty((), dtype=result_dtype(hidden)),
        hidden.new_empty(len(LOSS_FIELDS), dtype=torch.float64),
        scored.logprobs,
        scored.entropy,
        scored.extra_logprobs,
        *loop.fake_kept_gradients(Head(hidden, weight, bias, ids), options.gradients.needed),
    )


def _backward(saved: loop.KeptGradients, options: _Options, needed: Sequence[bool], grad_loss: Tensor) -> Gradients:
    return loop.scale_kept(saved, options.gradients, needed, grad_loss)


# The host reads which rows are live, and which of them have a gradient.
_loss_op = Op(
    "linear_policy_loss", _forward, _fake, Derivative(("loss",), DIFFERENTIABLE, loop.save_kept, _backward), syncs=True
)
