"""Objectives and the KL penalty: their parameters and the validation of those. Formulas: docs/objectives.md."""

import math
from dataclasses import dataclass

from torch import Tensor

from rlkernels._checks import check_choice, check_number
from rlkernels.objectives.base import Objective, Rule
from rlkernels.objectives.custom import traced
from rlkernels.objectives.function import Token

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
    """The clipped surrogate (arXiv 1707.06347), on the range [1 − epsilon, 1 + epsilon_high].

    `epsilon_high` defaults to `epsilon`. `dual_clip` bounds the loss of a negative advantage at −A·dual_clip.
    `ratio_cap` bounds the ratio in the unclipped branch.
    """

    def _rule(self) -> Rule:
        return Rule("ppo", self._bounds())


@dataclass(frozen=True)
class GSPO(_ClippedRatio):
    """PPO on the geometric mean of each sequence's ratios (arXiv 2507.18071), in its per-token form."""

    epsilon: float = 3e-4

    def _rule(self) -> Rule:
        return Rule("ppo", self._bounds(), sequence_ratio=True)


@dataclass(frozen=True)
class DPPO(_MultipleOfAdvantage):
    """Blocks a token that has moved more than δ in the direction of its advantage (arXiv 2602.04879).

    `delta` defaults to 0.15 for `"tv"` and 0.05 for `"kl"`. `delta_high` serves positive advantages and defaults to
    `delta`. `ratio_cap` truncates the importance weight; None lifts it.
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


@dataclass(frozen=True)
class CISPO(_MultipleOfAdvantage):
    """Clips the importance weight and keeps every gradient (arXiv 2506.13585). `ratio_floor` makes it two-sided."""

    ratio_cap: float = 5.0
    ratio_floor: float | None = None

    def __post_init__(self) -> None:
        check_number("ratio_cap", self.ratio_cap)
        if self.ratio_floor is not None:
            check_number("ratio_floor", self.ratio_floor, or_equal=True, finite=True)
            if self.ratio_floor > self.ratio_cap:
                raise ValueError(f"ratio_floor must not exceed ratio_cap ({self.ratio_cap}); got {self.ratio_floor}")

    def _rule(self) -> Rule:
        return Rule("cispo", (_or(self.ratio_floor, 0.0), self.ratio_cap))


@dataclass(frozen=True)
class SAPO(_MultipleOfAdvantage):
    """A sigmoid gate in place of the clip (arXiv 2511.20347), with a temperature for each sign of the advantage."""

    tau_pos: float = 1.0
    tau_neg: float = 1.05

    def __post_init__(self) -> None:
        check_number("tau_pos", self.tau_pos, finite=True)
        check_number("tau_neg", self.tau_neg, finite=True)

    def _rule(self) -> Rule:
        return Rule("sapo", (self.tau_pos, self.tau_neg, 4.0 / self.tau_pos, 4.0 / self.tau_neg))


@dataclass(frozen=True)
class DRO(Objective):
    """The policy gradient with a quadratic penalty of weight `beta` on the log-ratio."""

    beta: float = 0.05

    def __post_init__(self) -> None:
        check_number("beta", self.beta, finite=True)

    def _rule(self) -> Rule:
        return Rule("dro", (0.5 * self.beta,))


@dataclass(frozen=True)
class ImportanceSampling(_MultipleOfAdvantage):
    """The unclipped surrogate −A·r."""

    def _rule(self) -> Rule:
        return Rule("importance_sampling")


def _reinforce(token: Token) -> Tensor:
    return -token.advantage * token.logprob


@dataclass(frozen=True)
class Reinforce(_MultipleOfAdvantage):
    """The plain policy gradient −A·logprobs. `old_logprobs` feeds only the statistics and the `"k3_ratio"` penalty."""

    def _rule(self) -> Rule:
        return Rule(traced(_reinforce, ()).text)


@dataclass(frozen=True)
class KLPenalty:
    """Adds `coef` times an estimate of KL(policy‖reference) to each token: `"k1"`, `"k2"`, `"k3"` or `"k3_ratio"`."""

    coef: float
    estimator: str = "k3"

    def __post_init__(self) -> None:
        check_number("coef", self.coef, or_equal=True, finite=True)
        check_choice("estimator", self.estimator, KL_ESTIMATORS)

    def _rule(self) -> Rule:
        return Rule(self.estimator, (self.coef,))
