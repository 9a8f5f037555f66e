"""Score centering, which needs the head as well as the log-probs."""

from dataclasses import dataclass

import torch

from rlkernels._checks import check_number
from rlkernels.objectives.base import Objective, Rule
from rlkernels.objectives.custom import custom_objective
from rlkernels.objectives.function import Term, Token


@custom_objective
def weighted_score(token: Token, low: float, high: float) -> Term:
    outside = (token.ratio < low) | (token.ratio > high)
    return Term(torch.where(outside, 0.0, -token.advantage * token.ratio.detach() * token.logprob), clipped=outside)


@dataclass(frozen=True)
class ScoreCentering(Objective):
    """A token's importance-weighted score, less its expectation under the sampler (arXiv 2609.20807).

    The expectation is exact over the sampler's top K, and takes all other tokens as one. The gradient reaches the
    log-probs of those K too, so this is an objective of `linear_policy_loss` and `model_policy_loss` only, with
    `top_ids` and `top_logprobs`.

    A ratio below `low` or above `high` counts as 0, in the score and in its expectation. The statistics count such a
    sampled token as clipped.
    """

    low: float = 0.5
    high: float = 5.0

    def __post_init__(self) -> None:
        check_number("high", self.high)
        check_number("low", self.low, or_equal=True, finite=True, at_most=self.high)

    def _rule(self) -> Rule:
        raise ValueError("ScoreCentering needs the sampler's top K: use linear_policy_loss with top_ids")

    def _sampled_part(self) -> Objective:
        return weighted_score(self.low, self.high)

    def _needs_advantage(self) -> bool:
        return True
