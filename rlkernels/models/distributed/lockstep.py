"""Merges the plans of ranks that must run every forward and every backward together. Each waits for the slowest.

Calls of like cost meet in a slot, and a rank that has none for a slot makes an idle call. If a call meets the trunks of
other ranks, it may be cut in two, so that its second part keeps the rank busy while those run their branches:

    rank 0    a a a a a a     b b b     c c c c          rank 0    a a a a a a     b b b     c c c c
    rank 1    x x x x x y y z z     idle      idle       rank 1    x x x x x       y y z z   idle
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rlkernels.models.plan import BACKWARD_COST, Call, forward_cost


class Outline(NamedTuple):
    """What other ranks need to know of a call."""

    with_graph: bool
    depth: int
    cost: float

    @classmethod
    def of(cls, call: Call) -> "Outline":
        return cls(call.with_graph, call.depth, call.cost)


class Slot(NamedTuple):
    """A call that every rank makes."""

    with_graph: bool
    cost: float  # of the dearest of them
    trunk_cost: float  # of the dearest that has branches
    branches: list["Slot"]


class _Node(NamedTuple):
    place: int  # in its plan
    outline: Outline
    branches: list["_Node"]


def merge(outlines: Sequence[Sequence[Outline]]) -> list[Slot]:
    """The outermost slots for the plans of all ranks: those without a graph first, and the largest last."""
    outermost: list[Slot] = []
    pending = [(outermost, [_nested(plan) for plan in outlines])]
    while pending:
        slots, by_rank = pending.pop()
        for with_graph in (True, False):
            for meeting in itertools.zip_longest(*(_largest_first(nodes, with_graph) for nodes in by_rank)):
                nodes = [node for node in meeting if node is not None]
                trunks = [node for node in nodes if node.branches]
                slots.append(Slot(with_graph, _dearest(nodes), _dearest(trunks), []))
                pending.append((slots[-1].branches, [trunk.branches for trunk in trunks]))
        slots.reverse()
    return outermost


def fastest(choices: Sequence[Sequence[Sequence[Outline]]], call_cost: int) -> tuple[int, list[Slot]]:
    """Each rank offers the same kinds of plan. Returns the kind that all should follow, and its slots."""
    merged = [merge(outlines) for outlines in zip(*choices, strict=True)]
    return min(enumerate(merged), key=lambda kind: _duration(kind[1], call_cost))


def _duration(slots: list[Slot], call_cost: int) -> float:
    """In tokens of a forward. A call's gathers overlap with its work."""
    total, pending = 0.0, slots.copy()
    while pending:
        slot = pending.pop()
        total += max(slot.cost, call_cost) * (1 + BACKWARD_COST * slot.with_graph)
        pending += slot.branches
    return total


def in_step(calls: Sequence[Call], slots: list[Slot], may_cut: bool = False) -> list[Call]:
    """A rank's plan with one call for each slot. `may_cut` if its model can hold a trunk."""
    calls, filled = list(calls), []
    levels = [_matched(slots, _nested([Outline.of(call) for call in calls]))]
    while levels:
        if (match := next(levels[-1], None)) is None:
            levels.pop()
            continue
        slot, node = match
        call = Call.idle(slot.with_graph, len(levels) - 1) if node is None else calls[node.place]
        branches = [] if node is None else node.branches
        if may_cut and (parts := _cut(call, slot)):
            call, branches = parts[0], [_Node(len(calls), Outline.of(parts[1]), [])]
            calls.append(parts[1])
        filled.append(call)
        levels.append(_matched(slot.branches, branches))
    return filled


def _cut(call: Call, slot: Slot) -> tuple[Call, Call] | None:
    """An outermost call of one subtree as a trunk and a branch, if that ends sooner."""
    branch_costs = [branch.cost for branch in slot.branches if branch.with_graph == call.with_graph]
    if not branch_costs or call.depth or call.is_trunk or call.cost <= slot.trunk_cost:
        return None
    sequences, starts, ends = call.spans.T
    fork = int(starts[1:].min(initial=ends.min() - 1))
    end = int(fork * slot.trunk_cost / max(forward_cost(0, fork), slot.trunk_cost))
    if not end or slot.trunk_cost - forward_cost(0, end) >= max(branch_costs):
        return None
    spans = call.spans.copy()
    spans[0, 1] = end
    return Call(np.array([[sequences[0], 0, end]]), call.with_graph, 0, sequences), Call(spans, call.with_graph, 1)


def _matched(slots: list[Slot], nodes: list[_Node]) -> Iterator[tuple[Slot, _Node | None]]:
    for with_graph in (False, True):
        alike = [slot for slot in reversed(slots) if slot.with_graph == with_graph]
        yield from reversed(list(itertools.zip_longest(alike, _largest_first(nodes, with_graph))))


def _nested(outlines: Sequence[Outline]) -> list[_Node]:
    levels: list[list[_Node]] = [[]]
    for place, outline in enumerate(outlines):
        del levels[outline.depth + 1 :]
        levels[-1].append(_Node(place, outline, []))
        levels.append(levels[-1][-1].branches)
    return levels[0]


def _largest_first(nodes: list[_Node], with_graph: bool) -> list[_Node]:
    alike = (node for node in nodes if node.outline.with_graph == with_graph)
    return sorted(alike, key=lambda node: (-len(node.branches), -node.outline.cost))


def _dearest(nodes: list[_Node]) -> float:
    return max((node.outline.cost for node in nodes), default=0.0)
