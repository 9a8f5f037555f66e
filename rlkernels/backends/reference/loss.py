"""The loss driver: masking, weights, the KL term, sums and statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rlkernels.backends.interface import LossOutput, LossSpec, Tokens
from rlkernels.backends.reference.custom import custom_term
from rlkernels.backends.reference.exact import ordered_sum, with_slope
from rlkernels.backends.reference.objectives import KL_ESTIMATORS, OBJECTIVES
from rlkernels.backends.reference.tokens import Batch, load
from rlkernels.objectives import Rule, Term


def policy_loss(tokens: Tokens, spec: LossSpec, with_gradient: bool) -> LossOutput:
    with _private_autograd():
        batch = load(tokens)
        lengths = batch.live.sum(-1, keepdim=True)
        logprob = batch.logprob.detach().requires_grad_()

        policy = _policy_term(spec.objective, batch, logprob)
        terms = batch.weight * policy.loss.detach()
        gradient = batch.weight * _derivative(policy.loss, logprob)

        kl = torch.zeros_like(terms)
        if spec.kl_penalty is not None:
            (coef,) = batch.parameters(spec.kl_penalty)
            kl = KL_ESTIMATORS[spec.kl_penalty.name](batch.token(logprob), batch.ref_logprob)
            terms = terms + coef * kl.detach()
            gradient = gradient + coef * _derivative(kl, logprob)

    if spec.reduction.mean_within_sequence:
        gradient = gradient / lengths.to(gradient.dtype)
    # Adding 0 turns −0 into +0, so that equal results have equal bits.
    terms, gradient = ((x + 0).where(batch.usable, torch.nan).where(batch.live, 0) for x in (terms, gradient))

    finite = batch.live & terms.isfinite()
    token, clipped = batch.token(batch.logprob), finite & policy.clipped
    flags = (
        batch.live,
        batch.live & ~finite,
        clipped & (batch.advantage > 0),
        clipped & (batch.advantage < 0),
        clipped & (batch.advantage == 0),
        finite & policy.capped,
    )
    summands = (token.log_ratio, token.ratio - 1 - token.log_ratio, kl.detach())
    n_tokens, n_sequences = lengths.sum().double(), lengths.count_nonzero().double()
    totals = [flag.sum().double() for flag in flags] + [ordered_sum(ordered_sum(x.where(finite, 0))) for x in summands]

    count = {"one": 1.0, "tokens": n_tokens, "sequences": n_sequences}[spec.reduction.divide_by]
    count = torch.as_tensor(count if spec.normalizer is None else spec.normalizer, dtype=torch.float64).to(terms.device)
    denominator = torch.where((count > 0) & count.isfinite(), count, torch.where(count == 0, torch.inf, torch.nan))

    if spec.reduction.per_token:
        loss = batch.layout.as_input(terms)
    else:
        sums = ordered_sum(terms)
        if spec.reduction.mean_within_sequence:
            sums = sums / lengths[:, 0].clamp(min=1)
        loss = (ordered_sum(sums) / denominator).to(terms.dtype) + 0
    return LossOutput(
        loss,
        batch.layout.as_input(gradient) if with_gradient else None,
        denominator if with_gradient else None,
        torch.stack([*totals, n_sequences]),
    )


def scale_gradient(gradient: Tensor, upstream: Tensor, denominator: Tensor, out: Tensor) -> None:
    scale = (upstream.double() / denominator).to(gradient.dtype)
    out.copy_(torch.where(gradient == 0, 0, gradient * scale))


def _policy_term(rule: Rule, batch: Batch, logprob: Tensor) -> Term:
    if rule.is_program:
        return custom_term(rule, batch, logprob)
    log_ratio = None
    if rule.sequence_ratio:
        mean = ordered_sum(batch.logprob - batch.old_logprob)[:, None] / batch.live.sum(-1, keepdim=True).clamp(min=1)
        log_ratio = with_slope(logprob, mean.to(logprob.dtype), logprob.new_ones(()))
    return OBJECTIVES[rule.name](batch.token(logprob, log_ratio), *batch.parameters(rule))


def _derivative(values: Tensor, logprob: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), logprob)[0]


@contextmanager
def _private_autograd() -> Iterator[None]:
    """Records a graph whatever the caller's mode, out of sight of the caller's activation checkpointing."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield
