"""The sums over the episodes of a step."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlkernels.diagnostics.symptoms import SYMPTOMS, find_marks, is_garbled, last_words, marker_key
from rlkernels.recording.episodes import Episode


@dataclass(frozen=True)
class Summary:
    """The readable episodes of one step, or of several from `step` on. An average of nothing is None."""

    step: int
    total_files: int
    avg_reward: float | None
    min_reward: float | None
    max_reward: float | None
    avg_tokens: float | None
    avg_steps: float | None
    tool_call_pct: float
    truncated_think_pct: float
    endoftext_pct: float
    empty_parsed_pct: float
    very_short_pct: float
    im_end_pct: float
    repetitive_pct: float | None  # None in a pickle of the first release, which did not measure it
    avg_characters: float | None  # of the final message
    markers: dict[str, float]  # the percentage of episodes with each of the user's markers

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"repetitive_pct": None, "avg_characters": None, "markers": {}} | state)

    def percentages(self) -> dict[str, float]:
        """By the key of each symptom and marker that was measured."""
        shares = {symptom: share for symptom in SYMPTOMS if (share := getattr(self, f"{symptom}_pct")) is not None}
        return shares | {marker_key(text): share for text, share in self.markers.items()}


@dataclass
class Tally:
    step: int
    markers: Sequence[str]
    size: int = 0
    marks: Counter[str] = field(default_factory=Counter)
    rewards: list[float] = field(default_factory=list)
    tokens: list[float] = field(default_factory=list)
    turns: list[float] = field(default_factory=list)
    characters: list[float] = field(default_factory=list)
    messages: Counter[int] = field(default_factory=Counter)  # by their hash
    answers: Counter[int] = field(default_factory=Counter)  # the same for the parsed messages
    _recent_words: deque[set[str]] = field(default_factory=lambda: deque(maxlen=4))

    def add(self, episode: Episode) -> None:
        self.size += 1
        marks, words = find_marks(episode, self.markers), last_words(episode.raw)
        if "repetitive" not in marks and is_garbled(words, self._recent_words):
            marks.append("garbled")
        self.marks.update(marks)
        self._recent_words.append(words)
        self.messages[hash(episode.raw.strip())] += 1
        self.answers[hash(episode.parsed.strip())] += 1
        self.characters.append(len(episode.raw))
        for values, value in (
            (self.rewards, episode.reward),
            (self.tokens, episode.tokens),
            (self.turns, episode.steps),
        ):
            if value is not None:
                values.append(value)

    def summary(self) -> Summary:
        return Summary(
            step=self.step,
            total_files=self.size,
            avg_reward=_mean(self.rewards),
            min_reward=min(self.rewards, default=None),
            max_reward=max(self.rewards, default=None),
            avg_tokens=_mean(self.tokens),
            avg_steps=_mean(self.turns),
            avg_characters=_mean(self.characters),
            markers={text: self.marks[marker_key(text)] / self.size * 100 for text in self.markers},
            **{f"{mark}_pct": self.marks[mark] / self.size * 100 for mark in (*SYMPTOMS, "im_end")},
        )


def _mean(values: Sequence[float]) -> float | None:
    return math.fsum(values) / len(values) if values else None


def pooled(tallies: Sequence[Tally]) -> Tally:
    whole = Tally(tallies[0].step, tallies[0].markers)
    for tally in tallies:
        whole.size += tally.size
        whole.marks.update(tally.marks)
        whole.rewards += tally.rewards
        whole.tokens += tally.tokens
        whole.turns += tally.turns
        whole.characters += tally.characters
    return whole


def tenth(steps: Sequence[object]) -> int:
    """How many steps are averaged to say where a run stands."""
    return max(1, len(steps) // 10)
