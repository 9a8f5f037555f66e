"""Turns the inputs into padded `[B, T]` tensors of one precision, with zeros wherever a token does not count."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels.backends.interface import LOG_RATIO_LIMIT, Tokens, check_cu_seqlens
from rlkernels.backends.reference.exact import clamp, exp
from rlkernels.objectives import Rule


class Token(NamedTuple):
    """What an objective sees."""

    logprob: Tensor
    old_logprob: Tensor
    log_ratio: Tensor  # clamped
    ratio: Tensor
    advantage: Tensor
    divergence: Tensor


class Batch(NamedTuple):
    live: Tensor
    usable: Tensor  # live, with no NaN input and no infinity where one has no meaning
    logprob: Tensor
    old_logprob: Tensor
    advantage: Tensor
    weight: Tensor
    divergence: Tensor
    ref_logprob: Tensor

    def token(self, logprob: Tensor, log_ratio: Tensor | None = None) -> Token:
        log_ratio = clamp(logprob - self.old_logprob if log_ratio is None else log_ratio, LOG_RATIO_LIMIT)
        return Token(logprob, self.old_logprob, log_ratio, exp(log_ratio), self.advantage, self.divergence)

    def parameters(self, rule: Rule) -> tuple[Tensor, ...]:
        return self.logprob.new_tensor(rule.parameters).unbind()


def occupied(cu_seqlens: Tensor, n_tokens: int) -> Tensor:
    """Where the packed tokens lie in a right-padded batch."""
    check_cu_seqlens(cu_seqlens, n_tokens)
    lengths = cu_seqlens.diff()
    return torch.arange(max(lengths.tolist(), default=0), device=lengths.device) < lengths[:, None]


def load(tokens: Tokens, slots: Tensor | None = None) -> Batch:
    """`slots` is the result of `occupied` for packed tokens."""
    dtype = torch.promote_types(tokens.logprobs.dtype, torch.float32)
    shape = tokens.logprobs.shape if slots is None else slots.shape

    def spread(values: Tensor | None, default: float) -> Tensor:
        if values is None:
            return torch.full(shape, default, dtype=dtype, device=tokens.logprobs.device)
        values = values.detach().to(dtype)
        if slots is not None and values.shape == tokens.logprobs.shape:
            return values.new_zeros(shape).masked_scatter(slots, values)
        return values.expand(shape)

    live = spread(None if tokens.mask is None else tokens.mask != 0, 1).bool()
    if slots is not None:
        live &= slots
    new, old, advantage = spread(tokens.logprobs, 0), spread(tokens.old_logprobs, 0), spread(tokens.advantages, 0)
    weight, divergence, ref = spread(tokens.weights, 1), spread(tokens.divergence, 0), spread(tokens.ref_logprobs, 0)
    usable = (
        live
        & (new < torch.inf)
        & (old < torch.inf)
        & (ref < torch.inf)
        & advantage.isfinite()
        & weight.isfinite()
        & ~((new - old).isnan() | (new - ref).isnan() | divergence.isnan())
    )
    return Batch(live, usable, *(values.where(usable, 0) for values in (new, old, advantage, weight, divergence, ref)))
