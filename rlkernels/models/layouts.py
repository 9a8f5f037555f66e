"""The ways to lay a batch out for a model, and the signals that one of them is not exact."""

from enum import IntEnum
from typing import NamedTuple


class Layout(IntEnum):
    """Each saves more than the one before it, and is exact only if that one is."""

    ALONE = 0  # a call for each sequence, which is the model's own forward
    PADDED = 1  # sequences of similar length in one call, padded on the right
    PACKED = 2  # whole sequences one after another in a row
    SHARED = 3  # a row that holds each distinct token once
    CARRIED = 4  # and whose prefix may have run in an earlier call


class Limit(NamedTuple):
    layout: Layout
    reason: str = ""  # why no better one is exact


NO_LIMIT = Limit(Layout.CARRIED)


def lowest(*limits: Limit) -> Limit:
    """Of equal ones, the first that has a reason."""
    return min(limits, key=lambda limit: (limit.layout, not limit.reason))


class Contradiction(Exception):
    """A call has shown that we assumed too much of the model. The batch must be planned anew."""


class Unsupported(Contradiction):
    """The model can take no layout beyond `at_best`, today or ever. The message says why."""

    def __init__(self, reason: str, at_best: Layout = Layout.PADDED) -> None:
        super().__init__(reason)
        self.at_best = at_best


class HeadChanged(Contradiction):
    """The model has done something else to its logits than when it was measured."""


class DrewRandomNumbers(Contradiction):
    """Sequences would have shared their noise."""
