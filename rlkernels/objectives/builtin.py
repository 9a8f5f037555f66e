"""Objectives and the KL penalty, with the validation of their parameters. The package's docstring has the notation.

A parameter is a plain number that fits in float32. `math.inf` lifts a threshold or a cap.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rlkernels._checks import check_choice, check_number
from rlkernels.objectives.base import Objective, Rule
from rlkernels.objectives.custom import traced_rule
from rlkernels.objectives.function import Term, Token

KL_ESTIMATORS = ("k1", "k2", "k3", "k3_ratio")
_DEFAULT_DELTA = {"tv": 0.15, "kl": 0.05}


def _check_optional(name: str, value: float | None, *, above: float = 0.0) -> None:
    if value is not None:
        check_number(name, value, above=above)


def _or(value: float | None, default: float) -> float:
    return default if value is None else value


class _MultipleOfAdvantage(Objective):
    def _needs_advantage(self) -> bool:
        return True


@dataclass(frozen=True)
class _ClippedRatio(_MultipleOfAdvantage):
    epsilon: float = 0.2
    epsilon_high: float | None = None
    dual_clip: float | None = None
    ratio_cap: float | None = None

    def __post_init__(self) -> None:
        check_number("epsilon", self.epsilon, or_equal=True)
        if self.epsilon_high is not None:
            check_number("epsilon_high", self.epsilon_high, or_equal=True)
        _check_optional("dual_clip", self.dual_clip, above=1.0)
        _check_optional("ratio_cap", self.ratio_cap)

    def _bounds(self) -> tuple[float, ...]:
        """The clip range, then the largest ratio that a positive and a negative advantage can see."""
        high = 1.0 + _or(self.epsilon_high, self.epsilon)
        positive_ceiling, negative_ceiling = high, math.inf
        if self.ratio_cap is not None:
            positive_ceiling, negative_ceiling = (
                (self.ratio_cap, high) if self.ratio_cap < high else (high, self.ratio_cap)
            )
        if self.dual_clip is not None and (self.ratio_cap is None or self.dual_clip < negative_ceiling):
            negative_ceiling = self.dual_clip
        return 1.0 - self.epsilon, high, positive_ceiling, negative_ceiling


@dataclass(frozen=True)
class PPO(_ClippedRatio):
    """The clipped surrogate −min(A·r, A·clamp(r, 1 − ε, 1 + ε_high)) (arXiv 1707.06347).

    A token counts as clipped if A > 0 and r > 1 + ε_high, or if A < 0 and r < 1 − ε.

    Args:
        epsilon: ε, the width of the range below 1.
        epsilon_high: ε_high, its width above 1. It defaults to `epsilon`.
        dual_clip: bounds the loss of a negative advantage at −A·dual_clip.
        ratio_cap: bounds r in the unclipped branch.
    """

    def _rule(self) -> Rule:
        return Rule("ppo", self._bounds())


@dataclass(frozen=True)
class GSPO(_ClippedRatio):
    """PPO on the geometric mean of each sequence's ratios (arXiv 2507.18071). The arguments are those of `PPO`.

    In place of r, a token has exp(m + ln p − sg(ln p)), with the exponent clamped to ±20. Here m is the mean log-ratio
    of its sequence's live tokens, without gradient. With one advantage and one weight for each sequence, this has the
    gradient of the sequence-level loss. The paper's loss has the reduction `"seq-mean-token-mean"`.
    """

    epsilon: float = 3e-4

    def _rule(self) -> Rule:
        return Rule("ppo", self._bounds(), sequence_ratio=True)


@dataclass(frozen=True)
class DPPO(_MultipleOfAdvantage):
    """Blocks a token that has moved more than δ in the direction of its advantage (arXiv 2602.04879).

    A token with the divergence D is blocked if A > 0, p > q and D > δ_high, or if A ≤ 0, p < q and D > δ. Its loss is
    then 0, and otherwise −A·sg(min(r, ratio_cap))·ln p. That has the paper's gradient, and the value of its authors'
    code and of verl. Take `old_logprobs` from the sampler, because the paper found recomputed ones unstable.

    Args:
        metric: with `"tv"`, D is |p − q|. With `"kl"`, D is q·ln(q / p) + (1 − q)·ln((1 − q + 1e-8) / (1 − p + 1e-8)),
            whose first product is 0 where q is 0. The loss's `divergence` or `top_ids` replace this D.
        delta: δ. It defaults to 0.15 for `"tv"` and 0.05 for `"kl"`.
        delta_high: δ_high, for positive advantages. It defaults to `delta`.
        ratio_cap: truncates the importance weight. None lifts it.
    """

    metric: str = "tv"
    delta: float | None = None
    delta_high: float | None = None
    ratio_cap: float | None = 10.0

    def __post_init__(self) -> None:
        check_choice("metric", self.metric, _DEFAULT_DELTA)
        _check_optional("delta", self.delta)
        _check_optional("delta_high", self.delta_high)
        _check_optional("ratio_cap", self.ratio_cap)

    def _delta(self) -> float:
        """The field stays None, so that `dataclasses.replace` with another metric takes that metric's default."""
        return _or(self.delta, _DEFAULT_DELTA[self.metric])

    def _rule(self, given_divergence: bool = False) -> Rule:
        name, delta = "dppo_given" if given_divergence else "dppo_" + self.metric, self._delta()
        return Rule(name, (delta, _or(self.delta_high, delta), _or(self.ratio_cap, math.inf)))


def _cispo(token: Token, floor: Tensor, cap: Tensor) -> Term:
    below, above = token.ratio < floor, token.ratio > cap
    weight = torch.where(above, cap, torch.where(below, floor, token.ratio.detach()))
    return Term(-token.advantage * weight * token.logprob, clipped=below | above, capped=above)


@dataclass(frozen=True)
class CISPO(_MultipleOfAdvantage):
    """Clips the importance weight and keeps every gradient (arXiv 2506.13585).

    The loss is −A·sg(clamp(r, ratio_floor, ratio_cap))·ln p, with no floor by default. A token counts as clipped if r
    is outside those bounds.
    """

    ratio_cap: float = 5.0
    ratio_floor: float | None = None

    def __post_init__(self) -> None:
        check_number("ratio_cap", self.ratio_cap)
        if self.ratio_floor is not None:
            check_number("ratio_floor", self.ratio_floor, or_equal=True, finite=True)
            if self.ratio_floor > self.ratio_cap:
                raise ValueError(f"ratio_floor must not exceed ratio_cap ({self.ratio_cap}); got {self.ratio_floor}")

    def _rule(self) -> Rule:
        return traced_rule(_cispo, {"floor": _or(self.ratio_floor, 0.0), "cap": self.ratio_cap})


def _sapo(token: Token, tau_pos: Tensor, tau_neg: Tensor, height_pos: Tensor, height_neg: Tensor) -> Tensor:
    positive = token.advantage > 0
    tau, height = torch.where(positive, tau_pos, tau_neg), torch.where(positive, height_pos, height_neg)
    return -token.advantage * height * torch.sigmoid(tau * (token.ratio - 1))


@dataclass(frozen=True)
class SAPO(_MultipleOfAdvantage):
    """A sigmoid gate in place of the clip (arXiv 2511.20347). No token counts as clipped.

    The loss is −A·(4 / τ)·sigmoid(τ·(r − 1)), where τ is `tau_pos` if A > 0 and `tau_neg` otherwise.
    """

    tau_pos: float = 1.0
    tau_neg: float = 1.05

    def __post_init__(self) -> None:
        check_number("tau_pos", self.tau_pos, finite=True)
        check_number("tau_neg", self.tau_neg, finite=True)

    def _rule(self) -> Rule:
        heights = {"height_pos": 4.0 / self.tau_pos, "height_neg": 4.0 / self.tau_neg}  # rounded to float32 only once
        return traced_rule(_sapo, {"tau_pos": self.tau_pos, "tau_neg": self.tau_neg, **heights})


def _dro(token: Token, half_beta: Tensor) -> Tensor:
    unclamped = token.logprob - token.old_logprob
    return half_beta * unclamped.square() - token.advantage * token.logprob


@dataclass(frozen=True)
class DRO(Objective):
    """The policy gradient with a penalty on the log-ratio: −A·ln p + ½·beta·(ln p − ln q)². Nothing is clipped."""

    beta: float = 0.05

    def __post_init__(self) -> None:
        check_number("beta", self.beta, finite=True)

    def _rule(self) -> Rule:
        return traced_rule(_dro, {"half_beta": 0.5 * self.beta})


def _importance_sampling(token: Token) -> Tensor:
    return -token.advantage * token.ratio


@dataclass(frozen=True)
class ImportanceSampling(_MultipleOfAdvantage):
    """The unclipped surrogate −A·r."""

    def _rule(self) -> Rule:
        return traced_rule(_importance_sampling, {})


def _reinforce(token: Token) -> Tensor:
    return -token.advantage * token.logprob


@dataclass(frozen=True)
class Reinforce(_MultipleOfAdvantage):
    """The plain policy gradient −A·logprobs. `old_logprobs` feeds only the statistics and the `"k3_ratio"` penalty."""

    def _rule(self) -> Rule:
        return traced_rule(_reinforce, {})


@dataclass(frozen=True)
class KLPenalty:
    """Adds an estimate of KL(policy‖reference) to each live token's loss, also where the objective clips or blocks it.

    Pass it to a loss as `kl_penalty`, together with `ref_logprobs`. The loss's `weights` do not multiply it.

    Args:
        coef: multiplies the estimate.
        estimator: with x = logprobs − ref_logprobs, `"k1"` is x, `"k2"` is ½x² and `"k3"` is exp(−x) + x − 1.
            `"k3_ratio"` is k3·r, with the gradient through both factors. The gradient of `"k1"` is a constant, so as
            a term of the loss it does not pull towards the reference policy.

    To keep the value and the gradient finite, x is clamped to ±10,000 for the first two and to ±20 for the others.
    Beyond that it has no gradient.
    """

    coef: float
    estimator: str = "k3"

    def __post_init__(self) -> None:
        check_number("coef", self.coef, or_equal=True, finite=True)
        check_choice("estimator", self.estimator, KL_ESTIMATORS)

    def _rule(self) -> Rule:
        return Rule(self.estimator, (self.coef,))
