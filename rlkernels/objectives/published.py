"""Objectives from papers and other trainers, each written as a user would write it."""

import torch

from rlkernels._checks import check_number
from rlkernels.objectives.custom import checked_by, custom_objective
from rlkernels.objectives.function import Term, Token


def _check_gmpo(epsilon: float, epsilon_high: float | None) -> None:
    check_number("epsilon", epsilon, or_equal=True)
    if epsilon_high is not None:
        check_number("epsilon_high", epsilon_high, or_equal=True)


def _check_ipo(delta: float, kappa: float) -> None:
    check_number("delta", delta)
    check_number("kappa", kappa, or_equal=True, finite=True)


def _check_band(low: float, high: float) -> None:
    check_number("high", high)
    check_number("low", low, or_equal=True, finite=True, at_most=high)


@checked_by(_check_gmpo)
@custom_objective
def GMPO(token: Token, epsilon: float = 0.4, epsilon_high: float | None = None) -> Term:
    """The geometric mean of a sequence's ratios, each clipped as a log-ratio (arXiv 2507.20673; verl's `geo_mean`).

    A token is clipped if A > 0 and ln r > `epsilon_high`, which defaults to `epsilon`, or if A < 0 and
    ln r < −`epsilon`. Its log-ratio is then held at that bound. With one advantage for each sequence and the reduction
    `"seq-mean-token-mean"`, the loss and its gradient are those of −A times the geometric mean, as in the paper.
    """
    low, high = -epsilon, epsilon if epsilon_high is None else epsilon_high
    above = (token.advantage > 0) & (token.log_ratio > high)
    below = (token.advantage < 0) & (token.log_ratio < low)
    held = torch.where(above, high, torch.where(below, low, token.log_ratio))
    # The last factor is 1, and gives each token its share of the gradient of the mean.
    ratio = token.sequence_mean(held).exp() * (held - held.detach() + 1)
    return Term(-token.advantage * ratio, clipped=above | below)


@checked_by(_check_ipo)
@custom_objective
def IPO(token: Token, delta: float = 0.3, kappa: float = 1e-3) -> Term:
    """Drops a token whose probability has moved by more than `delta`, and adds `kappa` times the squared log-ratio.

    The loss is kappa·(ln r)² − A·r. If |p − q| > delta, the token counts as clipped and loses the second term, whatever
    the sign of its advantage.

    It is the `ipo` loss of prime-rl (github.com/PrimeIntellect-ai/prime-rl, src/prime_rl/trainer/rl/loss.py), which
    has changed between versions. This is the form with no cap on r, whose parameters are `ipo_threshold` and `kl_tau`.
    """
    outside = (token.prob - token.old_prob).abs() > delta
    gain = torch.where(outside, 0.0, token.advantage * token.ratio)
    return Term(kappa * token.log_ratio**2 - gain, clipped=outside)


@checked_by(lambda delta: check_number("delta", delta))
@custom_objective
def DRPO(token: Token, delta: float = 12.5) -> Term:
    """A quadratic penalty in place of DPPO's mask (arXiv 2606.09821). No token counts as clipped.

    The loss is −A·r + |A|·q·(r − 1)² / (2·delta). A token's gradient falls to zero where it has moved by `delta` in the
    direction of its advantage, and points back beyond that. The default is that of the authors' code.
    """
    penalty = token.advantage.abs() * token.old_prob * (token.ratio - 1) ** 2 * (0.5 / delta)
    return Term(penalty - token.advantage * token.ratio)


@checked_by(_check_band)
@custom_objective
def RatioBand(token: Token, low: float = 0.2, high: float = 5.0) -> Term:
    """Drops a token whose ratio lies outside [low, high], whatever its advantage. It is prime-rl's `icepop` loss."""
    outside = (token.ratio < low) | (token.ratio > high)
    return Term(torch.where(outside, 0.0, -token.advantage * token.ratio), clipped=outside)
