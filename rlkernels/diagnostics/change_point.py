"""Finds where a rate starts to rise.

Each split of the steps is scored by the binomial likelihood ratio G of two rates against one. Episodes of a step share
prompts and weights, so steps scatter more than independent episodes would; G is divided by that excess (Pearson's
dispersion, at least 1). A split of pure noise reaches G with a probability of about exp(−G/2) at most, and the union
bound over all splits and series turns that into the bar for a change.

The tests hold the search on one series to these results, on simulated runs:

- At a constant rate, over 2 to 100 steps, at most 1 run in 500 has a false onset.
- At a rate that scatters by 12 points about 10%, with 64 episodes a step, at most 10% of runs with 4 steps have one, 3%
  with 8 steps, and 0.5% with 100.
- A jump from 5% to 30%, in 100 steps of 64 episodes, is found at its exact step in at least 95% of runs.
- A ramp from 2% to 90% over 100 steps has a median onset within 10 steps of its foot.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SIGNIFICANCE = 0.01

Values = NDArray[np.float64]


class Series(NamedTuple):
    """By step: the sum of values in [0, 1], and how many there were."""

    hits: Values
    trials: Values


class Rise(NamedTuple):
    start: int  # the position of the first step after the change
    series: str


def first_rise(series: Mapping[str, Series], significance: float = SIGNIFICANCE) -> Rise | None:
    """The earliest significant rise in series of one length.

    The best split of a gradual rise lies in its middle, so the search repeats on the steps before each split.
    """
    found = None
    end = len(next(iter(series.values())).hits)
    while end > 1:
        splits = {name: _best_split(hits[:end], trials[:end]) for name, (hits, trials) in series.items()}
        name = max(splits, key=lambda name: splits[name][0])
        score, start = splits[name]
        if score < 2 * math.log(len(series) * (end - 1) / significance):
            break
        found, end = Rise(start, name), start
    return found


def first_start(series: Series) -> int | None:
    """Where one series starts to rise. The bar allows for about ten series that are tried one by one."""
    rise = first_rise({"": series}, SIGNIFICANCE / 10)
    return rise.start if rise else None


def _best_split(hits: Values, trials: Values) -> tuple[float, int]:
    observed = np.flatnonzero(trials)
    hits, trials = hits[observed], trials[observed]
    if len(observed) < 2:
        return 0.0, 0
    early_hits, early_trials = hits.cumsum()[:-1], trials.cumsum()[:-1]
    late_hits, late_trials = hits.sum() - early_hits, trials.sum() - early_trials
    gain = _log_likelihood(early_hits, early_trials) + _log_likelihood(late_hits, late_trials)
    ratios = 2 * (gain - _log_likelihood(hits.sum(keepdims=True), trials.sum(keepdims=True)))
    ratios[late_hits * early_trials <= early_hits * late_trials] = 0.0
    split = int(ratios.argmax()) + 1

    return float(ratios[split - 1]) / _dispersion(hits, trials), int(observed[split])


def _log_likelihood(hits: Values, trials: Values) -> Values:
    """Of a binomial at its own rate, with 0·ln 0 = 0."""
    outcomes = np.stack([hits, trials - hits])
    return (outcomes * np.log(np.where(outcomes > 0, outcomes / trials, 1.0))).sum(axis=0)


def _dispersion(hits: Values, trials: Values) -> float:
    """Pearson's χ² a degree of freedom, about the best rising curve, so that a steep rise does not pass for noise."""
    levels: list[tuple[float, float, int]] = []
    for level_hits, level_trials in zip(hits.tolist(), trials.tolist(), strict=True):
        length = 1
        # Isotonic regression: a level that is no higher than the one before it merges with that one.
        while levels and levels[-1][0] * level_trials >= level_hits * levels[-1][1]:
            earlier_hits, earlier_trials, earlier_length = levels.pop()
            level_hits += earlier_hits
            level_trials += earlier_trials
            length += earlier_length
        levels.append((level_hits, level_trials, length))
    rates = np.repeat([level[0] / level[1] for level in levels], [level[2] for level in levels])
    variances = trials * rates * (1 - rates)
    chi_squared = ((hits - rates * trials) ** 2 / np.where(variances > 0, variances, np.inf)).sum()
    return max(1.0, float(chi_squared) / max(1, len(hits) - len(levels)))
