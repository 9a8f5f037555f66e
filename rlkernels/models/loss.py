"""A policy loss over the calls of a plan. Each call adds the terms of the sequences that it finishes."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlkernels._checks import check_flag, check_number
from rlkernels.models import routers, step
from rlkernels.models.batch import check_ids, check_per_token, to_device
from rlkernels.models.dispatch import RunOptions, run_batch
from rlkernels.models.distributed.ranks import Ranks
from rlkernels.models.probe import Probe
from rlkernels.models.readout import Readout, ScoreOptions, Targets, detached, in_batch, mapped
from rlkernels.models.run import Finished, Runner, Work
from rlkernels.models.scoring import checked_batch, scores_of
from rlkernels.objectives import KLPenalty, Objective
from rlkernels.ops.arguments import check_instance
from rlkernels.ops.head.loss import LossOptions, check_options, loss_of_scores
from rlkernels.ops.tokens.global_normalizer import global_normalizer
from rlkernels.ops.tokens.inputs import read_by
from rlkernels.results import LossStats, PolicyLoss, ScoredLoss, TokenScores

# The anchor is shifted if, over at least so many tokens, a shift brings it so many times closer to the policy.
_FEWEST_ALIGNED_TOKENS, _CLOSER_BY = 8, 5
_ROUNDING_OF_LOGPROBS = 1e-3


class Step(NamedTuple):
    """The result of `model_policy_backward`, for the whole batch. Nothing in it has a graph."""

    loss: Tensor
    stats: LossStats
    scores: TokenScores
    work: Work


class Share(NamedTuple):
    """Of a step whose gradient is the mean over several ranks."""

    n_ranks: int
    n_sequences: int  # on all of them


def needs_backward(
    objective: Objective,
    advantages: Tensor,
    mask: Tensor,
    *,
    kl_penalty: KLPenalty | None = None,
    entropy_coef: float = 0.0,
) -> Tensor | None:
    """`[B]`: which rollouts can have a gradient. None if any can, whatever its advantages."""
    if not objective._needs_advantage() or (kl_penalty is not None and kl_penalty.coef) or entropy_coef:
        return None
    has_advantage = (advantages if advantages.dim() == 2 else advantages[:, None]) != 0
    return (has_advantage & mask.bool()).any(1)


class BatchLoss:
    """Checks all that can be checked before the model runs, and in the caller's words."""

    def __init__(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        mask: Tensor,
        model_inputs: Mapping[str, Any],
        scoring: ScoreOptions,
        loss: LossOptions,
        router_loss_coef: float,
        share: Share | None = None,
    ) -> None:
        check_flag("entropy", scoring.entropy)
        check_number("router_loss_coef", router_loss_coef, or_equal=True, finite=True)
        loss = _checked(loss, input_ids, mask)
        extra_name, extra_ids = ("extra_ids", scoring.extra_ids) if loss.top_ids is None else ("top_ids", loss.top_ids)
        scoring._replace(extra_ids=extra_ids).check(input_ids, extra_name)
        check_options(loss, scoring.extra_ids)
        if router_loss_coef and loss.reduction == "none":
            raise ValueError("router_loss_coef adds one number to the loss, and reduction='none' has none to add it to")
        self._model, self._input_ids, self._mask, self.loss = model, input_ids, mask, loss
        self._scoring = scoring._replace(extra_ids=extra_ids, entropy=scoring.entropy or loss.entropy_coef > 0)
        self._router_loss_coef = router_loss_coef
        self._balancing_loss = routers.own_loss(model) if router_loss_coef else None
        self._of_whole_batch(self._zero_scores())

        terms: dict[str, Any] = {"kl_penalty": loss.kl_penalty, "entropy_coef": loss.entropy_coef}
        needed = None if router_loss_coef else needs_backward(loss.objective, loss.advantages, mask, **terms)
        self.batch = checked_batch(
            model, input_ids, attention_mask, mask, needed, model_inputs, self._scoring, extra_name
        )
        self._share = share or Share(1, int(np.count_nonzero(self.batch.lengths)))

    @torch.compiler.disable
    def with_graph(self, run: RunOptions) -> ScoredLoss:
        run = run._replace(with_routers=self._balancing_loss is not None)
        if self.loss.reduction == "none":  # each term gets its own factor in the backward
            scores, _, _ = scores_of(self._model, self._input_ids, self.batch, self._scoring, run)
            self._check_anchor(scores, self._mask)
            return ScoredLoss(*self._of_whole_batch(scores), detached(scores))
        calls = run_batch(self._model, self.batch, run, lambda runner: step.forward_all(runner, self._read))
        scores = in_batch([_scores(call) for call in calls], self._input_ids.shape)
        self._check_anchor(scores, self._mask)
        value, stats = self._of_whole_batch(scores)
        loss = torch.stack([call.link + _terms(call) for call in calls]).sum()
        loss.detach().copy_(value)  # the parts give the gradient, and the whole gives the bits of `policy_loss`
        if self._balancing_loss is not None:
            outputs = routers.joined([call.routers for call in calls])
            loss = loss + self._router_loss_coef * self._balancing_loss(outputs).to(loss.device)
        return ScoredLoss(loss, stats, scores)

    @torch.compiler.disable
    def backward(self, run: RunOptions, backward: step.Backward) -> Step:
        run = run._replace(with_routers=self._balancing_loss is not None)
        return run_batch(self._model, self.batch, run, functools.partial(self._walk, backward=backward))

    def _walk(self, runner: Runner, backward: step.Backward) -> Step:
        parts: list[tuple[Targets, TokenScores]] = []
        of_routers: list[Tensor] = []
        lengths, device, (n_ranks, n_sequences) = self.batch.lengths, self.batch.device, self._share

        def loss_of(call: Finished) -> Tensor:
            if call.result is None:
                return torch.zeros_like(call.link)
            parts.append(_scores(call))
            if self._balancing_loss is None or not len(call.targets.sequences):
                return _terms(call)
            each = routers.of_each(self._balancing_loss, call.routers, lengths[call.targets.sequences])
            term = self._router_loss_coef * each.sum().to(device) * n_ranks / n_sequences
            of_routers.append(term.detach())
            return _terms(call) + term

        def so_far() -> tuple[TokenScores, Tensor]:
            was_run = torch.zeros(len(lengths), 1, dtype=torch.bool, device=device)
            was_run[to_device(np.concatenate([targets.sequences for targets, _ in parts]), device)] = True
            return in_batch(parts, self._input_ids.shape), self._mask.bool() & was_run

        step.walk(runner, self._read, loss_of, backward, before_first=lambda: self._check_anchor(*so_far()))
        scores, mask = so_far()
        loss, stats = self._of_whole_batch(scores, mask)
        return Step(sum(of_routers, loss), stats, scores, runner.work)

    def _read(self, readout: Readout, targets: Targets) -> tuple[Any, ...]:
        offsets = to_device(np.append(0, targets.counts.cumsum()), self.batch.device)
        loss = mapped(self._summed, targets.take)._replace(cu_seqlens=offsets)
        value, scores = readout.policy_loss(targets.take(self._input_ids), self._scoring.mapped(targets.take), loss)
        return value, *scores

    @functools.cached_property
    def _summed(self) -> LossOptions:
        """The options with which parts add up to the whole batch's loss, or to the sum of its terms."""
        if self.loss.reduction == "none":
            return self.loss._replace(reduction="token-sum", normalizer=1 / self._share.n_ranks)
        if self.loss.normalizer is not None:
            return self.loss
        return self.loss._replace(normalizer=global_normalizer(self._mask, reduction=self.loss.reduction))

    def _of_whole_batch(self, scores: TokenScores, run_mask: Tensor | None = None) -> PolicyLoss:
        """Rollouts outside `run_mask` are in the normaliser alone."""
        loss = self.loss if run_mask is None or self.loss.reduction == "none" else self._summed
        mask = self._mask if run_mask is None else run_mask
        return loss_of_scores(scores, self._input_ids, mask, loss, self._scoring.backend)

    def _zero_scores(self) -> TokenScores:
        zero, ids, extra_ids = torch.zeros((), device=self._mask.device), self._input_ids, self._scoring.extra_ids
        return TokenScores(
            zero.expand(ids.shape), zero.expand(ids.shape), None if extra_ids is None else zero.expand(extra_ids.shape)
        )

    def _check_anchor(self, scores: TokenScores, mask: Tensor) -> None:
        """Until one batch of this model has had enough tokens to tell."""
        probe, old = Probe.of(self._model), self.loss.old_logprobs
        if probe.has_aligned_anchor or old is None:
            return
        verdicts = Ranks.of(self._model).gather(_shift_that_fits(scores.logprobs.detach(), old.detach(), mask.bool()))
        if shift := next(filter(None, verdicts), None):
            neighbour = "t + 1" if shift > 0 else "t - 1"
            raise ValueError(
                f"old_logprobs seem to be shifted: position t holds the log-prob of token {neighbour}. "
                "It must be about token t, as in input_ids and mask"
            )
        probe.has_aligned_anchor = 0 in verdicts


def _scores(call: Finished) -> tuple[Targets, TokenScores]:
    assert call.result is not None
    return call.targets, TokenScores(*call.result[1:])


def _terms(call: Finished) -> Tensor:
    assert call.result is not None
    return call.result[0].to(call.link.device)


def _checked(loss: LossOptions, input_ids: Tensor, mask: Tensor) -> LossOptions:
    """Without the inputs that the objective does not read."""
    check_instance("objective", loss.objective, Objective, "DPPO()")
    check_number("entropy_coef", loss.entropy_coef, or_equal=True, finite=True)
    check_ids(input_ids)
    check_per_token("mask", mask, input_ids)
    check_per_token("advantages", loss.advantages, input_ids, or_per_sequence=True)
    for name in ("old_logprobs", "ref_logprobs", "divergence", "weights"):
        if (values := getattr(loss, name)) is not None:
            check_per_token(name, values, input_ids, or_per_sequence=name == "weights")
    inputs = read_by(loss.objective, loss.inputs)
    for name, values in inputs.items():
        check_per_token(f"inputs[{name!r}]", values, input_ids, or_per_sequence=True)
    return loss._replace(inputs=inputs or None)


def _shift_that_fits(new: Tensor, old: Tensor, is_live: Tensor) -> int | None:
    """1 if `old` is about the next token, −1 if about the one before, and otherwise 0. None if too few tokens tell."""
    is_usable = is_live & new.isfinite() & old.isfinite()
    pairs = is_usable[:, :-1] & is_usable[:, 1:]
    if pairs.sum() < _FEWEST_ALIGNED_TOKENS:
        return None
    first, second = slice(None, -1), slice(1, None)
    for shift, (of_old, of_new) in ((1, (first, second)), (-1, (second, first))):
        as_given, shifted = ((old[:, of_old] - new[:, columns])[pairs].abs().mean() for columns in (of_old, of_new))
        if as_given > (_CLOSER_BY * shifted).clamp(min=_ROUNDING_OF_LOGPROBS):
            return shift
    return 0
