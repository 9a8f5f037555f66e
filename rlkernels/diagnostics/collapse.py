"""Judges a run's steps: what changed, from which step on, and whether that is a collapse.

The reward is the judge. What arrives together with a better reward is something that the model has learned.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from statistics import median_low
from typing import Literal, NamedTuple

import numpy as np

from rlkernels.diagnostics.change_point import SIGNIFICANCE, Rise, Series, first_rise, first_start
from rlkernels.diagnostics.reward_curve import RewardCurve
from rlkernels.diagnostics.symptoms import MALFORMED
from rlkernels.diagnostics.tally import Tally, tenth

Severity = Literal["critical", "warning", "change"]
# A rise of more than this many percentage points from the early steps to the late ones.
ALARMS: dict[str, tuple[int, Severity]] = {
    "tool_call": (10, "critical"),
    "truncated_think": (5, "critical"),
    "endoftext": (2, "warning"),
}
GENERAL_LIMIT = 10  # for repetition and the user's markers
# In percent of the last episodes: a policy has degenerated with this much garbage, or this many identical answers.
_GARBLED, _SAME_ANSWER = 50, 90
_SUDDEN = 30  # in percentage points: a rise that is no part of a run's usual scatter
_LENGTH_FACTOR, _LENGTH_FACTOR_WITHOUT_REWARD = 2, 4


@dataclass(frozen=True)
class Finding:
    symptom: str  # a symptom, "marker_" and a marker, "garbled", "same_answer", "reward" or "length"
    severity: Severity
    rise: float  # in percentage points; for reward and length in their own units, and negative for a fall
    before: float = 0.0


@dataclass(frozen=True)
class Onset:
    step: int
    signal: str  # as in `Finding`, or "malformed" for any of the first four symptoms


class Verdict(NamedTuple):
    findings: list[Finding]
    changes: list[Finding]
    onset: Onset | None


def judge(steps: Sequence[Tally], markers: Sequence[str]) -> Verdict:
    """`steps` are two or more. `markers` are the keys of the user's own."""
    reward, general = RewardCurve(steps), ("repetitive", *markers)
    results: list[tuple[Finding | None, int | None]] = [
        (_symptom_rise(steps, reward, mark), None) for mark in (*ALARMS, *general)
    ]
    if fall := reward.fall:
        results.append((Finding("reward", "critical", fall.after - fall.before, fall.before), fall.start))
    results.append(_length_change(steps, reward))
    results += islice(_degenerations(steps, reward), 1)
    found = [finding for finding, _ in results if finding]

    # A healthy policy may learn to be brief, so short messages count only where nothing else changes.
    first = _first_harm(steps, reward, {mark: _rate(steps, mark) for mark in (*MALFORMED, "malformed", *general)})
    first = first or _first_harm(steps, reward, {"very_short": _rate(steps, "very_short"), "reward": reward.shortfall})
    rises = [first] if first else []
    rises += [Rise(start, it.symptom) for it, start in results if it and start is not None and it.severity != "change"]
    earliest = min(rises, key=lambda rise: rise.start, default=None)
    return Verdict(
        [finding for finding in found if finding.severity != "change"],
        [finding for finding in found if finding.severity == "change"],
        Onset(steps[_first_broken(steps, earliest.start)].step, earliest.series) if earliest else None,
    )


def _symptom_rise(steps: Sequence[Tally], reward: RewardCurve, mark: str) -> Finding | None:
    limit, severity = ALARMS.get(mark, (GENERAL_LIMIT, "critical"))
    middle = len(steps) // 2
    # A habit that is lost in a collapse rises only in the steps before it.
    start = first_start(_rate(steps, mark)) or (reward.fall and first_start(_rate(steps[: reward.fall.start], mark)))
    early, late = steps[:middle], steps[middle:]
    if start and mark not in ALARMS:
        early, late = steps[:start], steps[start:][-tenth(steps) :]
    if (rise := _percent(late, mark) - _percent(early, mark)) <= limit:
        return None
    is_noise = not start and reward.trend(middle) == 0
    harmless = is_noise or _is_learned(steps, reward, mark, start or middle)
    return Finding(mark, "change" if harmless else severity, float(rise), float(_percent(early, mark)))


def _degenerations(steps: Sequence[Tally], reward: RewardCurve) -> Iterator[tuple[Finding, int]]:
    """The states in which a destroyed policy ends, with their starts. They need no reward that could fall."""
    n_late = max(2, tenth(steps))
    late = steps[-n_late:]
    if _percent(late, "garbled") > _GARBLED and (start := first_start(_rate(steps, "garbled"))):
        before = float(_percent(steps[:start], "garbled"))
        if not _is_learned(steps, reward, "garbled", start):
            yield Finding("garbled", "critical", float(_percent(late, "garbled")) - before, before), start

    # A step may hold a single prompt, so an answer must be the same in several steps to be the same for every prompt.
    messages, answers = [step.messages for step in steps], [step.answers for step in steps]
    for counts, width in ((messages, n_late), (answers, max(3, n_late))):
        (answer, share), (_, before) = _commonest(counts[-width:]), _commonest(counts[: tenth(steps)])
        if share < max(_SAME_ANSWER, before + _SUDDEN) or reward.is_solved(width):
            continue
        if start := first_start(_series([count[answer] for count in counts], [step.size for step in steps])):
            yield Finding("same_answer", "critical", share - before, before), start

    # A recording that starts after the collapse has no rise to show.
    if reward.is_dead(len(steps) // 2) and not reward.fall:
        for mark in ("repetitive", "garbled"):
            if min(_percent(steps[:1], mark), _percent(late, mark)) > _GARBLED:
                yield Finding(mark, "critical", 0.0, float(_percent(steps, mark))), 0
        if (share := _commonest(messages)[1]) >= _SAME_ANSWER:
            yield Finding("same_answer", "critical", 0.0, share), 0


def _commonest(counts: Sequence[Counter[int]]) -> tuple[int, float]:
    """The text that occurs most in these steps, and its percentage."""
    total: Counter[int] = Counter()
    for count in counts:
        total.update(count)
    ((text, hits),) = total.most_common(1) or [(0, 0)]
    return text, 100 * hits / max(1, total.total())


def _first_broken(steps: Sequence[Tally], start: int) -> int:
    """Goes back from an onset over the steps that were already full of loops or garbage, if less so than later ones."""
    shares = [_percent([step], "repetitive") + _percent([step], "garbled") for step in steps[:start]]
    while start > 1 and shares[start - 1] - median_low(shares[: start - 1]) >= _SUDDEN:
        start -= 1
    return start


def _is_learned(steps: Sequence[Tally], reward: RewardCurve, mark: str, start: int) -> bool:
    # No reward makes up for a policy that mostly loops: that is a reward which can be gamed.
    if mark == "reward" or (mark == "repetitive" and _percent(steps[-tenth(steps) :], mark) > 50):
        return False
    return reward.trend(start) == 1


def _first_harm(steps: Sequence[Tally], reward: RewardCurve, signals: dict[str, Series]) -> Rise | None:
    while signals and (rise := first_rise(signals, SIGNIFICANCE / 2)):
        if not _is_learned(steps, reward, rise.series, rise.start):
            return rise
        signals = {name: series for name, series in signals.items() if name != rise.series}
    return None


def _length_change(steps: Sequence[Tally], reward: RewardCurve) -> tuple[Finding | None, int | None]:
    """Answers grow or shrink in most healthy runs, so that alone is only a change."""
    has_tokens = all(step.tokens for step in steps)
    lengths = [np.array(step.tokens if has_tokens else step.characters) for step in steps]
    usual, sizes = np.median(np.concatenate(lengths[: tenth(steps)])), list(map(len, lengths))
    longer = _series([(values > _LENGTH_FACTOR * usual).sum() for values in lengths], sizes)
    shorter = _series([(values < usual / _LENGTH_FACTOR).sum() for values in lengths], sizes)
    if not (start := max(first_start(longer) or 0, first_start(shorter) or 0)):
        return None, None
    before = float(np.concatenate(lengths[:start]).mean())
    after = float(np.concatenate(lengths[start:][-tenth(steps) :]).mean())
    low, high = sorted((before, after))
    if high < _LENGTH_FACTOR * low:
        return None, None
    if any(step.rewards for step in steps):
        harmful = reward.trend(start, errors=4) == -1 or reward.is_dead(start)
    else:
        harmful = high >= _LENGTH_FACTOR_WITHOUT_REWARD * low
    return Finding("length", "warning" if harmful else "change", after - before, before), start


def _rate(steps: Sequence[Tally], mark: str) -> Series:
    return _series([step.marks[mark] for step in steps], [step.size for step in steps])


def _series(hits: Sequence[float], trials: Sequence[int]) -> Series:
    return Series(np.array(hits, dtype=np.float64), np.array(trials, dtype=np.float64))


def _percent(steps: Sequence[Tally], mark: str) -> Fraction:
    """Exact: in floating point, 30% to 40% would be a rise of over 10 points."""
    return 100 * Fraction(sum(step.marks[mark] for step in steps), sum(step.size for step in steps))
