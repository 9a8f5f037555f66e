"""Each objective's loss for one token. No derivative is written here: autograd finds it.

These have hand-derived kernels, as an independent check of both autograd and the tracer, and every other objective is
traced. Such a kernel is one small function here, one in backends/triton/objectives.py and one in
csrc/tokens/objectives.h. For equal bits, group the derivative's products there as autograd does: it takes
`scale * (gap * gap)` to `scale * gap` twice over, so write `2 * (scale * gap)`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from rlkernels.backends.interface import BINARY_KL_EPSILON, LINEAR_KL_LIMIT, LOG_RATIO_LIMIT
from rlkernels.backends.reference.exact import clamp, exp, log
from rlkernels.backends.reference.tokens import Token
from rlkernels.objectives import Term


def ppo(token: Token, low: Tensor, high: Tensor, positive_ceiling: Tensor, negative_ceiling: Tensor) -> Term:
    ratio, advantage = token.ratio, token.advantage
    ceiling = torch.where(advantage > 0, positive_ceiling, negative_ceiling)
    below, above = (advantage < 0) & (ratio < low), ratio > ceiling
    clipped = below | ((advantage > 0) & (ratio > high))
    held = torch.where(below, low, torch.where(above, ceiling, ratio))
    return Term(-advantage * held, clipped, above & ~clipped & (advantage != 0))


def dppo(divergence: Callable[[Token, Tensor, Tensor], Tensor]) -> Callable[..., Term]:
    def objective(token: Token, delta: Tensor, delta_high: Tensor, cap: Tensor) -> Term:
        with torch.no_grad():
            p, q = exp(token.logprob), exp(token.old_logprob)
            distance = divergence(token, p, q)
            blocked = torch.where(token.advantage > 0, (distance > delta_high) & (p > q), (distance > delta) & (p < q))
            weight = token.ratio.minimum(cap).where(~blocked, 0)
        loss = -token.advantage * weight * token.logprob
        return Term(loss.where(~blocked, 0), blocked, (token.ratio > cap) & ~blocked)

    return objective


def binary_tv(token: Token, p: Tensor, q: Tensor) -> Tensor:
    return (p - q).abs()


def binary_kl(token: Token, p: Tensor, q: Tensor) -> Tensor:
    sampled = torch.where(q == 0, 0, q * (token.old_logprob - token.logprob))
    return sampled + (1 - q) * log((1 - q + BINARY_KL_EPSILON) / (1 - p + BINARY_KL_EPSILON))


def given_divergence(token: Token, p: Tensor, q: Tensor) -> Tensor:
    return token.divergence


def critic(token: Token, clip: Tensor) -> Term:
    """The log-probs hold the critic's values, and the advantages hold the returns."""
    held = token.logprob.detach().clamp(token.old_logprob - clip, token.old_logprob + clip)
    error, held_error = token.logprob - token.advantage, held - token.advantage
    clipped = held_error * held_error > error * error
    worse = torch.where(clipped, held_error, error)
    return Term(0.5 * (worse * worse), clipped)


def k1(token: Token, ref_logprob: Tensor) -> Tensor:
    return clamp(token.logprob - ref_logprob, LINEAR_KL_LIMIT)


def k2(token: Token, ref_logprob: Tensor) -> Tensor:
    log_ratio = k1(token, ref_logprob)
    return 0.5 * (log_ratio * log_ratio)


def k3(token: Token, ref_logprob: Tensor) -> Tensor:
    log_ratio = clamp(ref_logprob - token.logprob, LOG_RATIO_LIMIT)
    return exp(log_ratio) - log_ratio - 1


def k3_ratio(token: Token, ref_logprob: Tensor) -> Tensor:
    return k3(token, ref_logprob) * token.ratio


OBJECTIVES: dict[str, Callable[..., Term]] = {
    "ppo": ppo,
    "dppo_tv": dppo(binary_tv),
    "dppo_kl": dppo(binary_kl),
    "dppo_given": dppo(given_divergence),
    "critic": critic,
}
KL_ESTIMATORS = {"k1": k1, "k2": k2, "k3": k3, "k3_ratio": k3_ratio}
