"""Finds where a run's reward rose, and whether it fell for good. Rewards may be on any scale."""

import math
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np

from rlkernels.diagnostics.change_point import Series, first_start
from rlkernels.diagnostics.tally import Tally, pooled, tenth

# A collapse takes these shares of the reward: of its lead over the worst episodes, and of its size.
_LOST_LEAD, _LOST_SIZE = 1 / 3, 0.1
_FULL_REWARD = 0.5  # half of the usual reward for a right answer
_MAD_TO_STEP_NOISE = 1 / (0.6745 * math.sqrt(2))  # for the differences of normal values


class Fall(NamedTuple):
    start: int  # the position of its first step
    before: float
    after: float


class RewardCurve:
    """`shortfall` and `fall` begin where the first climb ends: against a whole run's average, a late fall is small."""

    def __init__(self, steps: Sequence[Tally]) -> None:
        self._steps = steps
        self.shortfall = Series(*np.zeros((2, len(steps))))
        self.fall: Fall | None = None
        scored = [index for index, step in enumerate(steps) if step.rewards]
        if len(scored) < 2:
            return
        # A few outliers must not set the scale.
        medians = [np.median(steps[index].rewards) for index in scored]
        low, high = np.quantile(pooled(steps).rewards, [0.01, 0.99])
        worst, best = min(low, *medians), max(high, *medians)
        self._means = np.full(len(steps), math.nan)
        self._means[scored] = [np.clip(steps[index].rewards, worst, best).mean() for index in scored]
        moves = np.diff(self._means[scored])
        self._noise = _MAD_TO_STEP_NOISE * median_low(np.abs(moves - median_low(moves)))

        scored = self._after_the_climb(scored)
        # A reward's shortfall from the best, as a share of the range, varies no more than a 0-or-1 outcome does.
        hits, trials = self.shortfall
        trials[scored] = [len(steps[index].rewards) for index in scored]
        hits[scored] = trials[scored] * np.clip((best - self._means[scored]) / (best - worst or 1.0), 0, 1)
        if start := first_start(self.shortfall):
            self.fall = self._large_fall(scored[: scored.index(start)], scored[scored.index(start) :], worst)

    def trend(self, start: int, errors: float = 2.0) -> int | None:
        """1, 0 or -1 as the reward rose, held or fell from `start` on. None if it is missing or never varies."""
        # A collapse that comes much later says nothing about this point.
        is_early = self.fall is not None and start + tenth(self._steps) <= self.fall.start
        if self.fall and is_early and _trend(self._steps[: self.fall.start], start, errors) == 1:
            return 1
        return _trend(self._steps, start, errors)

    def is_dead(self, start: int) -> bool:
        """Whether the run earns nothing but its worst reward from `start` on."""
        late, every = pooled(self._steps[start:]).rewards, pooled(self._steps).rewards
        return bool(late) and max(late) == min(every) and (min(every) <= 0 or max(every) > min(every))

    def is_solved(self, n_late: int) -> bool:
        """Whether the last steps earn about the run's best reward, and that is more than a small bonus."""
        late, every = pooled(self._steps[-n_late:]).rewards, pooled(self._steps).rewards
        if not late:
            return False
        best, worst = max(every), min(every)
        return max(best, best - worst) >= _FULL_REWARD and best - float(np.mean(late)) <= (best - worst) / 10 + 1e-9

    def _after_the_climb(self, scored: list[int]) -> list[int]:
        width = tenth(scored)
        rolling = np.convolve(self._means[scored], np.full(width, 1 / width), "valid")
        if not self._stands_out(climb := rolling.max() - rolling[0], width, width):
            return scored
        return scored[int(np.argmax(rolling >= rolling.max() - climb / 5)) :]

    def _large_fall(self, early: list[int], since: list[int], worst: float) -> Fall | None:
        late, level = since[-tenth(self._steps) :], self._means[early].mean()
        if level - self._means[late].mean() < max(_LOST_LEAD * (level - worst), _LOST_SIZE * abs(level)):
            return None
        if not any(self._stands_out(level - self._means[part].mean(), len(early), len(part)) for part in (since, late)):
            return None
        before, after = (np.mean(pooled([self._steps[index] for index in part]).rewards) for part in (early, late))
        return Fall(since[0], float(before), float(after))

    def _stands_out(self, difference: float, n_early: int, n_late: int) -> bool:
        """From the scatter between one step and the next, which easy and hard prompts cause."""
        return difference > 3 * self._noise * math.sqrt(1 / n_early + 1 / n_late)


def _trend(steps: Sequence[Tally], start: int, errors: float) -> int | None:
    before, after = pooled(steps[:start]).rewards, pooled(steps[start:]).rewards
    if not (before and after) or min(before + after) == max(before + after):
        return None
    # A reward that climbed for long can fall, and still be above its earlier average.
    if (recent := pooled(steps[:start][-tenth(steps) :]).rewards) and _shift(recent, after, 4.0) < 0:
        return -1
    return _shift(before, after, errors)


def _shift(before: Sequence[float], after: Sequence[float], errors: float) -> int:
    """The sign of the difference of the means, if it is over that many standard errors."""
    early, late = np.array(before), np.array(after)
    difference, error = late.mean() - early.mean(), math.sqrt(early.var() / len(early) + late.var() / len(late))
    is_clear = abs(difference) > errors * error and not math.isclose(early.mean(), late.mean())
    return int(np.sign(difference)) if is_clear else 0
