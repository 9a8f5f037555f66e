"""Deals the sequences of all ranks out again, so that a prefix is on one rank and the ranks finish together.

The ranks are filled one after another up to a capacity, with the largest subtrees that fit. A subtree is split where it
forks only if no rank could hold it, or if filling the gaps with parts shortens the step. Each part repeats the trunk:

    a a ─┬─ b b b b      x x x ─┬─ y          rank 0   a a ─┬─ b b b b
         ├─ c c c               └─ z                        └─ c c c
         └─ d d                               rank 1   x x x ─┬─ y      a a ─ d d
                                                              └─ z

The smallest capacity that is enough is found by bisection.
"""

import bisect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from rlkernels.models.plan import BACKWARD_COST, Call, Forest, forward_cost

_PRECISION = 1.005  # of the capacity
_WORTHWHILE_GAIN = 1.01  # for which subtrees are split to fill gaps
_REPEATS_FOR_EVEN_CALLS = 1.25  # of the cost

Planner = Callable[[Forest, bool], list[Call]]  # and whether it may hold a trunk


def deal(forest: Forest, n_ranks: int) -> np.ndarray:
    """The rank of each sequence, in the forest's order."""
    ranks = np.zeros(len(forest.lengths), np.int64)
    if not forest.lengths.any():
        return ranks
    root = _tree(forest)
    too_small, enough, hands = root.cost / n_ranks, root.cost, [[root]]
    while enough > too_small * _PRECISION:
        capacity = math.sqrt(too_small * enough)
        if dealt := _Dealer(root).hands(n_ranks, capacity, fills_gaps=True):
            enough, hands = capacity, dealt
        else:
            too_small = capacity
    hands = _Dealer(root).hands(n_ranks, enough * _WORTHWHILE_GAIN, fills_gaps=False) or hands
    # A hand holds what earlier ones have left of a subtree, so those overwrite it.
    for rank, hand in reversed(list(enumerate(hands))):
        for node in hand:
            ranks[node.low : node.high] = rank
    return ranks


def deal_in_rounds(forest: Forest, n_ranks: int, plan: Planner) -> np.ndarray:
    """`deal` for ranks that wait for each other in every call, as those of a sharded model do.

    Equal sums are then not enough. So the whole forest is planned, and in each round every rank gets a call, with its
    branches, that is like the others'. What does not make up a round is dealt by cost.
    """
    ranks = np.zeros(len(forest.lengths), np.int64)
    forest = forest._replace(sequences=np.arange(len(ranks)))
    for with_graph in (False, True):
        members = np.flatnonzero(forest.needs_graph == with_graph)
        units = _units(_even_plan(forest.subset(members), plan))
        n_in_rounds = len(units) - len(units) % n_ranks
        for place, sequences in enumerate(units[:n_in_rounds]):
            ranks[sequences] = place % n_ranks
        if rest := units[n_in_rounds:]:
            members = np.sort(np.concatenate(rest))
            ranks[members] = deal(forest.subset(members), n_ranks)
    return ranks


def _even_plan(forest: Forest, plan: Planner) -> list[Call]:
    """Where few trunks are held, all ranks would wait for their branches. Those are better spread over the ranks."""
    holding = plan(forest, True)
    flat = plan(forest, False) if any(call.is_trunk for call in holding) else holding
    cost_of_holding, cost_of_flat = (sum(call.cost for call in calls) for calls in (holding, flat))
    return flat if cost_of_flat <= _REPEATS_FOR_EVEN_CALLS * cost_of_holding else holding


def _units(calls: list[Call]) -> list[np.ndarray]:
    """The sequences of each outermost call and its branches. Those with as many calls of like cost are neighbours."""
    starts = [place for place, call in enumerate(calls) if call.depth == 0]
    units = [(end - start, calls[start]) for start, end in itertools.pairwise([*starts, len(calls)])]
    units.sort(key=lambda unit: (unit[0], unit[1].cost), reverse=True)
    return [np.union1d(call.spans[:, 0], call.continued) for _, call in units]


@dataclass(eq=False, slots=True)
class _Node:
    low: int  # its run in the forest
    high: int
    end: int  # the position after its trunk, which for a leaf is the sequence's length
    needs_graph: bool = False
    trunk_cost: float = 0.0
    cost: float = 0.0  # with all that is below it
    children: list["_Node"] = field(default_factory=list)

    def adopt(self, child: "_Node") -> None:
        """A child that has all its own children."""
        child.trunk_cost = forward_cost(self.end, child.end) * (1 + BACKWARD_COST * child.needs_graph)
        child.cost += child.trunk_cost
        self.children.append(child)
        self.high, self.cost = child.high, self.cost + child.cost
        self.needs_graph |= child.needs_graph


def _tree(forest: Forest) -> _Node:
    path = [_Node(0, 0, 0)]
    shared_with_next = [*forest.shared[1:].tolist(), 0]
    sequences = zip(forest.lengths.tolist(), forest.needs_graph.tolist(), shared_with_next, strict=True)
    for index, (length, needs_graph, fork) in enumerate(sequences):
        node = _Node(index, index + 1, length, needs_graph)
        while path[-1].end > fork:
            path[-1].adopt(node)
            node = path.pop()
        if path[-1].end < fork:
            path.append(_Node(node.low, node.high, fork))
        path[-1].adopt(node)
    return path[0]


class _Dealer:
    """One attempt to deal a tree."""

    def __init__(self, root: _Node) -> None:
        self._root = root
        self._undealt: dict[_Node, list[tuple[float, int, _Node]]] = {}

    def hands(self, n_ranks: int, capacity: float, fills_gaps: bool) -> list[list[_Node]] | None:
        """Each rank's subtrees, or None if some are left over."""
        hands: list[list[_Node]] = []
        while self._left_below(self._root):
            hand: list[_Node] = []
            trunks: set[_Node] = set()
            room = self._fill(hand, trunks, capacity)
            if fills_gaps and self._left_below(self._root):
                self._fill(hand, trunks, room)
            if not hand or len(hands) == n_ranks:
                return None
            hands.append(hand)
        return hands

    def _fill(self, hand: list[_Node], trunks: set[_Node], room: float) -> float:
        """Goes down into the largest subtree while that does not fit, and on the way back takes whatever does.

        `trunks` are those that the hand has paid for. Returns the room that is left.
        """
        path = [(self._root, 0.0, 0.0)]  # with what is left of the node's cost, and what the hand pays for its trunk
        while True:
            cost, _, largest = (children := self._left_below(path[-1][0]))[-1]
            price = 0.0 if largest in trunks else largest.trunk_cost
            if cost <= room or not largest.children or price >= room:
                break
            children.pop()
            path.append((largest, cost, price))
            room -= price

        n_before, removed = len(hand), 0.0
        while path:
            node, cost, price = path.pop()
            children = self._left_below(node)
            while place := bisect.bisect_right(children, (room, math.inf)):
                taken, _, child = children.pop(place - 1)
                hand.append(child)
                room, removed = room - taken, removed + taken
            if len(hand) == n_before:
                room += price
            else:
                trunks.add(node)
            if not children:
                removed += node.trunk_cost
            elif path:
                bisect.insort(self._left_below(path[-1][0]), (cost - removed, -node.low, node))
        return room

    def _left_below(self, node: _Node) -> list[tuple[float, int, _Node]]:
        """Its children that have not been dealt in full, by the cost of what is left of them."""
        if node not in self._undealt:
            self._undealt[node] = sorted((child.cost, -child.low, child) for child in node.children)
        return self._undealt[node]
