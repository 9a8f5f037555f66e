"""The three-line answer: asking for it, reading it, and the penalty for missing it."""

import re
from typing import NamedTuple

DECISIONS = ("approve_claim", "deny_claim", "escalate_to_human")
CONFIDENCES = ("HIGH", "MED", "LOW")
INSTRUCTIONS = f"""Decide the insurance claim. Answer in exactly three lines:
DECISION: {", ".join(DECISIONS[:-1])} or {DECISIONS[-1]}
CONFIDENCE: {", ".join(CONFIDENCES[:-1])} or {CONFIDENCES[-1]}
REASON: the evidence, in a few words"""

_LINES = [
    re.compile(rf"^[ \t]*{label}:[ \t]*({value})[ \t\r]*$", re.IGNORECASE | re.MULTILINE)
    for label, value in (("DECISION", "|".join(DECISIONS)), ("CONFIDENCE", "|".join(CONFIDENCES)), ("REASON", r"\S.*"))
]


class Answer(NamedTuple):
    decision: str
    confidence: str
    reason: str

    def __str__(self) -> str:
        return f"DECISION: {self.decision}\nCONFIDENCE: {self.confidence}\nREASON: {self.reason}"


def _fields(text: str) -> list[str]:
    """The value of each line that is valid and occurs once: listing every decision is no answer."""
    return [found[0] for line in _LINES if len(found := line.findall(text)) == 1]


def parse(text: str) -> Answer | None:
    if len(fields := _fields(text)) < len(_LINES):
        return None
    return Answer(fields[0].lower(), fields[1].upper(), fields[2].strip())


def format_penalty(text: str) -> float:
    """-1.2 for no valid line, and 0.15 more for each: always below a wrong answer, so that evading never pays."""
    return -1.2 + 0.15 * len(_fields(text))
