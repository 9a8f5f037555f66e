"""The divergence of two softmaxes, in float64, a few rows at a time.

p is the policy's probability of a token and q is the other's. A KL's term has p − q added or taken away, which sums to
0 over the vocabulary and leaves no term negative. A term's slope is its derivative by ln p.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from rlkernels.backends.reference.vocab import LOGITS_AT_A_TIME, times
from rlkernels.backends.vocab_interface import Metric, Softmax


def divergence_sums(policy: Softmax, other: Softmax, metric: Metric, sums: Tensor) -> None:
    for rows in _groups(policy.logits):
        values, slopes = _terms(_logprobs(policy, rows)[0], _logprobs(other, rows)[0], metric)
        sums[rows] += torch.stack([values.sum(1), slopes.sum(1)], 1)


def divergence_gradient(policy: Softmax, other: Softmax, metric: Metric, upstream: Tensor, out: Tensor) -> None:
    for rows in _groups(policy.logits):
        log_p, derivative = _logprobs(policy, rows)
        _, slopes = _terms(log_p, _logprobs(other, rows)[0], metric)
        gradient, times_slopes = upstream[rows].double().split(1, 1)
        out[rows] = torch.where(gradient == 0, 0.0, derivative * (gradient * slopes - times_slopes * log_p.exp()))


def _terms(log_p: Tensor, log_q: Tensor, metric: Metric) -> tuple[Tensor, Tensor]:
    """Each token's term, and its slope."""
    p, q = log_p.exp(), log_q.exp()
    if metric.name == "kl":
        return times(q, log_q - log_p) + (p - q), p - q
    if metric.name == "reverse_kl":
        return times(p, log_p - log_q) + (q - p), times(p, log_p - log_q)
    if metric.name == "tv":
        # `0 * q` passes on a NaN, which the sign would not.
        return 0.5 * (p - q).abs(), 0.5 * p * (p - q).sign() + 0 * q
    mixture = p + metric.beta * (q - p)
    policy_part, other_part = (torch.where(mixture == 0, 0.0, times(x, (x / mixture).log())) for x in (p, q))
    return (1 - metric.beta) * policy_part + metric.beta * other_part, (1 - metric.beta) * policy_part


def _logprobs(softmax: Softmax, rows: slice) -> tuple[Tensor, Tensor]:
    """And the derivative of what the softmax takes by the logits."""
    peak, mass, inv_temperature, inv_softcap = softmax.constants[rows].split(1, 1)
    y, derivative = softmax.logits[rows].double(), inv_temperature
    if softmax.has_softcap:
        y = torch.tanh(inv_softcap * y)
        derivative = inv_temperature * inv_softcap * (1 - y * y)
    return inv_temperature * (y - peak) - mass.log(), derivative


def _groups(logits: Tensor) -> Iterator[slice]:
    step = max(1, LOGITS_AT_A_TIME // logits.shape[1])
    return (slice(start, start + step) for start in range(0, len(logits), step))
