"""What may be wrong with an episode's final message."""

import re
import zlib
from collections.abc import Sequence

from rlkernels.recording.episodes import Episode

SHORT_MESSAGE = 50
EMPTY_ANSWER = 10
# A loop compresses to under this share of its bytes. Prose and code keep a third or more.
LOOP_SHARE, LOOP_TAIL = 0.12, 1000
LEAST_LOOP_TAIL = 32  # or the digits of 0.333333333333 would be a loop
# A short text has little to refer back to: its loops compress less, and its prose hardly at all.
SHORT_LOOP_BYTES, SHORT_LOOP_SHARE = 55, 0.45
# Garbage shares under a fifth of its words with the messages before it. Answers in any language share more.
GARBAGE_SHARE, GARBAGE_MIN_WORDS, GARBAGE_TAIL = 0.2, 8, 400
_WORD = re.compile(r"[a-z]+|[0-9]+|\w")  # other scripts go by the letter, since some have no spaces

SYMPTOMS = {
    "tool_call": "tool calls",
    "truncated_think": "truncated thinking",
    "endoftext": "end-of-text leaks",
    "empty_parsed": "empty answers",
    "very_short": "very short messages",
    "repetitive": "repetitive messages",
}
MALFORMED = ("tool_call", "truncated_think", "endoftext", "empty_parsed")
_OTHER_SIGNALS = {
    "malformed": "malformed final messages",
    "garbled": "garbled messages",
    "same_answer": "identical answers",
    "reward": "reward",
    "length": "length",
}


def find_marks(episode: Episode, markers: Sequence[str]) -> list[str]:
    """Keys of SYMPTOMS and of the user's `markers`, "malformed", and "im_end", which ends a healthy ChatML message."""
    raw = episode.raw
    found = {
        "tool_call": "tool_call" in raw.lower(),
        "truncated_think": "<think>" in raw and "</think>" not in raw,
        "endoftext": "<|endoftext|>" in raw,
        "empty_parsed": len(episode.parsed.strip()) < EMPTY_ANSWER,
        "very_short": len(raw) < SHORT_MESSAGE,
        "repetitive": _ends_in_a_loop(raw),
        "im_end": "<|im_end|>" in raw,
        **{marker_key(text): text in raw for text in markers},
    }
    found["malformed"] = any(found[name] for name in MALFORMED)
    return [name for name, present in found.items() if present]


def marker_key(text: str) -> str:
    """The prefix keeps it apart from our own keys, and from a spreadsheet's formulas. `repr` escapes the rest."""
    return f"marker_{repr(text)[1:-1]}"


def label(signal: str) -> str:
    return (SYMPTOMS | _OTHER_SIGNALS).get(signal) or f"messages with '{signal.removeprefix('marker_')}'"


def last_words(text: str) -> set[str]:
    return set(_WORD.findall(text[-GARBAGE_TAIL:].lower()))


def is_garbled(words: set[str], neighbours: Sequence[set[str]]) -> bool:
    """Needs no dictionary: random tokens lack the common words that any two answers have."""
    if len(words) < GARBAGE_MIN_WORDS or not neighbours:
        return False
    return len(words.difference(*neighbours)) > (1 - GARBAGE_SHARE) * len(words)


def _ends_in_a_loop(text: str) -> bool:
    """Compression needs no tokenizer and no spaces between words, and finds a loop of any short period."""
    lengths = {LOOP_TAIL, min(max(len(text) - len(text) // 2, LEAST_LOOP_TAIL), LOOP_TAIL)}
    tails = (text[-length:].encode(errors="replace") for length in lengths)
    return any(
        len(zlib.compress(tail, wbits=-12))
        < max(LOOP_SHARE * len(tail), min(SHORT_LOOP_SHARE * len(tail), SHORT_LOOP_BYTES))
        for tail in tails
    )
