"""Each objective's loss and its derivative by the log-prob, for one block of tokens.

Products are grouped as autograd groups them in backends/reference/objectives.py.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rlkernels.backends.interface import BINARY_KL_EPSILON, LINEAR_KL_LIMIT
from rlkernels.backends.triton.exact import at_least, at_most, clamp, exp, log
from rlkernels.backends.triton.tokens import RATIO_LIMIT, Token

_KL_EPSILON = tl.constexpr(BINARY_KL_EPSILON)
_LINEAR_LIMIT = tl.constexpr(LINEAR_KL_LIMIT)


class Term(NamedTuple):
    loss: tl.tensor
    derivative: tl.tensor
    clipped: tl.tensor  # the trust region acted
    capped: tl.tensor  # a cap held the ratio


@triton.jit
def _smooth(loss: tl.tensor, derivative: tl.tensor) -> Term:
    never = tl.zeros(loss.shape, tl.int1)
    return Term(loss, derivative, never, never)


@triton.jit
def _through_ratio(token: Token, slope: tl.tensor) -> tl.tensor:
    """The chain rule: from a derivative by the ratio to one by the log-prob."""
    return tl.where(token.unclamped, slope * token.ratio, 0.0)


@triton.jit
def ppo(token: Token, parameters: tl.tuple) -> Term:
    low, high, positive_ceiling, negative_ceiling = parameters
    positive = token.advantage > 0
    negative = token.advantage < 0
    ceiling = tl.where(positive, positive_ceiling, negative_ceiling)
    below = negative & (token.ratio < low)
    above = token.ratio > ceiling
    clipped = below | (positive & (token.ratio > high))
    held = tl.where(below, low, at_most(token.ratio, ceiling))
    slope = tl.where(below | above, 0.0, -token.advantage)
    return Term(
        -token.advantage * held, _through_ratio(token, slope), clipped, above & ~clipped & (positive | negative)
    )


@triton.jit
def _dppo(token: Token, parameters: tl.tuple, p: tl.tensor, q: tl.tensor, distance: tl.tensor) -> Term:
    delta, delta_high, cap = parameters
    blocked = tl.where(token.advantage > 0, (distance > delta_high) & (p > q), (distance > delta) & (p < q))
    slope = -token.advantage * at_most(token.ratio, cap)
    loss = tl.where(blocked, 0.0, slope * token.logprob)
    return Term(loss, tl.where(blocked, 0.0, slope), blocked, ~blocked & (token.ratio > cap))


@triton.jit
def dppo_tv(token: Token, parameters: tl.tuple) -> Term:
    p = exp(token.logprob)
    q = exp(token.old_logprob)
    return _dppo(token, parameters, p, q, tl.abs(p - q))


@triton.jit
def dppo_kl(token: Token, parameters: tl.tuple) -> Term:
    p = exp(token.logprob)
    q = exp(token.old_logprob)
    sampled = tl.where(q == 0, 0.0, q * (token.old_logprob - token.logprob))
    rest = (1.0 - q) * log(tl.div_rn(1.0 - q + _KL_EPSILON, 1.0 - p + _KL_EPSILON))
    return _dppo(token, parameters, p, q, sampled + rest)


@triton.jit
def dppo_given(token: Token, parameters: tl.tuple) -> Term:
    return _dppo(token, parameters, exp(token.logprob), exp(token.old_logprob), token.divergence)


@triton.jit
def critic(token: Token, parameters: tl.tuple) -> Term:
    """The log-probs hold the critic's values, and the advantages hold the returns."""
    (clip,) = parameters
    held = at_most(at_least(token.logprob, token.old_logprob - clip), token.old_logprob + clip)
    error = token.logprob - token.advantage
    held_error = held - token.advantage
    clipped = held_error * held_error > error * error
    worse = tl.where(clipped, held_error, error)
    return Term(0.5 * (worse * worse), tl.where(clipped, 0.0, 2.0 * (0.5 * error)), clipped, tl.zeros_like(clipped))


@triton.jit
def k1(token: Token, ref_logprob: tl.tensor) -> Term:
    raw = token.logprob - ref_logprob
    log_ratio = clamp(raw, _LINEAR_LIMIT)
    return _smooth(log_ratio, tl.where(raw == log_ratio, 1.0, 0.0))


@triton.jit
def k2(token: Token, ref_logprob: tl.tensor) -> Term:
    linear = k1(token, ref_logprob)
    return _smooth(0.5 * (linear.loss * linear.loss), 2.0 * (0.5 * linear.loss) * linear.derivative)


@triton.jit
def _k3_parts(token: Token, ref_logprob: tl.tensor) -> tl.tuple:
    raw = ref_logprob - token.logprob
    log_ratio = clamp(raw, RATIO_LIMIT)
    ratio = exp(log_ratio)
    return ratio - log_ratio - 1.0, ratio, raw == log_ratio


@triton.jit
def k3(token: Token, ref_logprob: tl.tensor) -> Term:
    value, ratio, unclamped = _k3_parts(token, ref_logprob)
    return _smooth(value, tl.where(unclamped, 1.0 - ratio, 0.0))


@triton.jit
def k3_ratio(token: Token, ref_logprob: tl.tensor) -> Term:
    value, ratio, unclamped = _k3_parts(token, ref_logprob)
    derivative = _through_ratio(token, value) + tl.where(unclamped, token.ratio - token.ratio * ratio, 0.0)
    return _smooth(value * token.ratio, derivative)


OBJECTIVES = {
    "ppo": ppo,
    "dppo_tv": dppo_tv,
    "dppo_kl": dppo_kl,
    "dppo_given": dppo_given,
    "critic": critic,
}
KL_ESTIMATORS = {"k1": k1, "k2": k2, "k3": k3, "k3_ratio": k3_ratio}
