"""From sequences to calls of the model. It needs only their lengths and what they share, and so no torch.

In lexicographic order, the sequences below any node of the prefix tree are a run of neighbours: a subtree. Subtrees
that fit the budget are packed into calls. One that does not fit is split where it forks. Its trunk runs first and is
held, with its graph, while its branches run in the room that is left:

    budget 10          a a a a a a ─┬─ b b b      call 1   a a a a a a     depth 0, held
                                    ├─ c c c c    call 2   c c c c         depth 1
                                    └─ d          call 3   b b b d         depth 1, and then the trunk's backward

A trunk that is too short to be worth a call of its own is repeated in each call of its branches.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

BACKWARD_COST = 2  # in forwards
# A token's products take as long as this many pairs of attention, in a model of 8B parameters on FlashAttention 2.
PAIRS_PER_TOKEN = 12_000
_LARGEST_REPEATED_SHARE = 0.1
# Padding makes attention read a mask, which about doubles its work. This many such pairs cost as much as a token.
_MASKED_PAIRS_PER_TOKEN = 8192
_NOTHING = np.zeros(0, np.int64)
_Positions = TypeVar("_Positions", int, np.ndarray)


def forward_cost(start: _Positions, end: _Positions) -> Any:
    """Of a sequence's positions from `start` to `end`, with their attention, in tokens."""
    return (end - start) * (1 + (start + end) / (2 * PAIRS_PER_TOKEN))


class Call(NamedTuple):
    """One call of the model. A plan lists each trunk before the calls that read it."""

    # [n, 3]: sequence, first position and end, in the row's order. Earlier positions are those of the spans before, or
    # of the held trunks. The call that reaches a sequence's end scores it. Without any span the call is idle.
    spans: np.ndarray
    with_graph: bool
    depth: int = 0  # how many trunks are held while it runs
    continued: np.ndarray = _NOTHING  # of a trunk: the sequences that later calls go on with
    forks: np.ndarray = _NOTHING  # of a trunk: the first positions of those branches that leave it before its end

    @classmethod
    def idle(cls, with_graph: bool, depth: int = 0) -> "Call":
        return cls(np.zeros((0, 3), np.int64), with_graph, depth)

    @classmethod
    def whole(cls, sequences: Sequence[int] | np.ndarray, lengths: np.ndarray, with_graph: bool) -> "Call":
        """Of sequences that share nothing."""
        chosen = np.asarray(sequences, np.int64)
        return cls(np.stack([chosen, 0 * chosen, lengths[chosen]], 1), with_graph)

    @property
    def is_trunk(self) -> bool:
        return len(self.continued) > 0

    @property
    def exits(self) -> list[int]:
        """The positions at which later calls may leave it."""
        return np.union1d(self.forks, self.spans[0, 2]).tolist() if self.is_trunk else []

    @property
    def n_tokens(self) -> int:
        return int((self.spans[:, 2] - self.spans[:, 1]).sum())

    @property
    def cost(self) -> float:
        """Of its forward."""
        return float(forward_cost(self.spans[:, 1], self.spans[:, 2]).sum())


class Forest(NamedTuple):
    """Sequences in lexicographic order."""

    sequences: np.ndarray  # their indices in the batch
    lengths: np.ndarray
    shared: np.ndarray  # with the one before
    needs_graph: np.ndarray

    def subset(self, places: np.ndarray) -> "Forest":
        """The sequences at `places`, which ascend."""
        shared = np.zeros(len(places), np.int64)
        if len(places) > 1:
            shared[1:] = np.minimum.reduceat(self.shared[: places[-1] + 1], places[:-1] + 1)
        return Forest(self.sequences[places], self.lengths[places], shared, self.needs_graph[places])

    def without_slight_sharing(self, attention_slowdown: float) -> "Forest":
        """Takes apart each tree that saves few tokens, and less time than its slower attention loses."""
        roots = np.flatnonzero(self.shared == 0)
        counts = self.lengths, self.shared, self.lengths**2 / 2, self.shared**2 / 2
        tokens, saved, pairs, saved_pairs = (np.add.reduceat(each, roots) for each in counts)
        is_slower = (pairs - saved_pairs) * attention_slowdown > pairs + saved * PAIRS_PER_TOKEN
        is_slight = is_slower & (saved < _LARGEST_REPEATED_SHARE * (tokens - saved))
        return self._replace(shared=self.shared * ~is_slight.repeat(np.diff(roots, append=len(self.shared))))


def plan_rows(forest: Forest, budget: float, call_cost: int, may_hold: bool, in_step: bool = False) -> list[Call]:
    """Calls on packed rows, such that no row and the trunks that it reads have more than `budget` tokens.

    `budget` must hold the longest sequence. `call_cost` is what a call costs by itself, in tokens. Unless `may_hold`,
    every call is complete in itself, and repeats the prefixes that it needs. Ranks that run `in_step` wait least if all
    their calls are alike, so for them a trunk is repeated wherever that adds little to its subtree.
    """
    return _Planner(forest, budget, call_cost, may_hold, in_step).calls()


def plan_padded(forest: Forest, budget: float, call_cost: float, multiple: int = 1) -> list[Call]:
    """Calls on sequences of similar length. One joins a call only if its padding costs less than a call of its own.

    Widths are rounded up to `multiple`.
    """
    calls, widths = [], -(-forest.lengths // multiple) * multiple
    for with_graph in (False, True):
        members = np.flatnonzero(forest.needs_graph == with_graph)
        groups: list[list[int]] = []
        for member in members[np.argsort(-forest.lengths[members], kind="stable")].tolist():
            width = int(widths[groups[-1][0]]) if groups else 0
            padding = width - widths[member]
            waste = padding + width**2 / _MASKED_PAIRS_PER_TOKEN if padding else 0
            if groups and waste < call_cost and (len(groups[-1]) + 1) * width <= budget:
                groups[-1].append(member)
            else:
                groups.append([member])
        for group in map(np.sort, groups):
            calls.append(Call(np.stack([forest.sequences[group], 0 * group, forest.lengths[group]], 1), with_graph))
    return calls


class _Subtree(NamedTuple):
    low: int  # its run in the forest
    high: int
    start: int  # the first position that no held trunk has


class _Bundle(NamedTuple):
    """Subtrees that go into one call."""

    subtrees: list[_Subtree]
    n_tokens: int
    with_graph: bool


class _Planner:
    def __init__(self, forest: Forest, budget: float, call_cost: int, may_hold: bool, in_step: bool) -> None:
        self._forest, self._budget, self._call_cost, self._may_hold = forest, budget, call_cost, may_hold
        self._repeated_share = _LARGEST_REPEATED_SHARE if in_step else 0.0
        self._distinct_before = [0, *(forest.lengths - forest.shared).cumsum().tolist()]
        self._graphs_before = [0, *forest.needs_graph.cumsum().tolist()]
        self._repeats_left = _LARGEST_REPEATED_SHARE * self._distinct_before[-1]

    def calls(self) -> list[Call]:
        if not len(self._forest.sequences):
            return []
        roots = self._children(_Subtree(0, len(self._forest.sequences), 0), fork=0, start=0)
        calls, levels = [], [self._level(roots, held=0, depth=0)]
        while levels:
            call, branches = next(levels[-1], (None, []))
            if call is None:
                levels.pop()
                continue
            calls.append(call)
            if branches:
                levels.append(self._level(branches, held=int(call.spans[0, 2]), depth=call.depth + 1))
        return calls

    def _level(self, subtrees: list[_Subtree], held: int, depth: int) -> Iterator[tuple[Call, list[_Subtree]]]:
        """The calls for subtrees that hang off `held` tokens, each with the branches that are to follow it."""
        room, bundles, pending = self._budget - held, [], subtrees[::-1]
        while pending:
            subtree = pending.pop()
            if self._fits(subtree, room):
                bundles.append(self._bundle(subtree))
            elif split := self._with_trunk_repeated(subtree, room):
                bundles += split[0]
                pending += split[1]
            else:
                yield self._trunk(subtree, depth)
        # The fullest call with a graph comes last, where DDP can overlap its backward with the synchronisation.
        for bundle in sorted(_packed(bundles, room), key=lambda bundle: (bundle.with_graph, bundle.n_tokens)):
            yield Call(self._spans(bundle.subtrees), bundle.with_graph, depth), []

    def _with_trunk_repeated(self, subtree: _Subtree, room: float) -> tuple[list[_Bundle], list[_Subtree]] | None:
        """The children that fit, in bundles, and those that do not. None if it is better to hold the trunk."""
        fork = self._fork(subtree)
        trunk, children = fork - subtree.start, self._children(subtree, fork, subtree.start)
        too_large = [child for child in children if not self._fits(child, room)]
        branches = [self._bundle(child, without=trunk) for child in children if self._fits(child, room)]
        idle_tokens = sum(branch.n_tokens for branch in branches if not branch.with_graph)
        if not self._may_hold and self._n_graphs(subtree) and trunk > BACKWARD_COST * idle_tokens:
            # A needless backward of these branches is cheaper than a second forward of the trunk.
            branches = [branch._replace(with_graph=True) for branch in branches]
        bundles = [bundle._replace(n_tokens=bundle.n_tokens + trunk) for bundle in _packed(branches, room - trunk)]
        repeated = trunk * (len(bundles) + len(too_large) - 1)
        cost_of_holding = max(self._call_cost, self._repeated_share * self._size(subtree))
        if self._may_hold and (repeated > cost_of_holding or repeated >= self._repeats_left):
            return None
        self._repeats_left -= repeated
        return bundles, too_large

    def _trunk(self, subtree: _Subtree, depth: int) -> tuple[Call, list[_Subtree]]:
        """It goes on through a fork if just one child is too large, and the others still fit beside all of it."""
        fork = self._fork(subtree)
        last, largest = subtree, 0
        branches: list[_Subtree] = []
        children = self._children(subtree, fork, fork)
        while len(too_large := [child for child in children if not self._fits(child, self._budget - fork)]) == 1:
            (heavy,), others = too_large, [child for child in children if child != too_large[0]]
            largest = max([largest, *map(self._size, others)])
            same_need = bool(self._n_graphs(heavy)) == bool(self._n_graphs(subtree))
            if not same_need or self._fork(heavy) + largest > self._budget:
                break
            last, fork, branches = heavy, self._fork(heavy), branches + others
            children = self._children(heavy, fork, fork)
        branches += children

        sequences, lengths = self._forest.sequences, self._forest.lengths
        ended = [branch for branch in branches if not self._size(branch)]
        branches = [branch for branch in branches if self._size(branch)]
        # The last of a run is never a prefix of the others, so it goes on beyond the fork.
        spans = [(sequences[last.high - 1], subtree.start, fork)]
        spans += [(sequences[low], lengths[low], lengths[low]) for low, _, _ in ended]
        continued = np.concatenate([sequences[low:high] for low, high, _ in branches])
        forks = np.array([branch.start for branch in branches if branch.start < fork], np.int64)
        return Call(np.array(spans, np.int64), bool(self._n_graphs(subtree)), depth, continued, forks), branches

    def _spans(self, subtrees: list[_Subtree]) -> np.ndarray:
        """Those that leave the held path last come first, which keeps the row in depth-first order."""
        forest, parts, previous = self._forest, [], None
        for subtree in sorted(subtrees, key=lambda subtree: (-subtree.start, subtree.low)):
            run = slice(subtree.low, subtree.high)
            starts = forest.shared[run].copy()
            starts[0] = subtree.start
            if previous is not None and previous.start == subtree.start:
                starts[0] = max(subtree.start, forest.shared[previous.high : subtree.low + 1].min())
            parts.append(np.stack([forest.sequences[run], starts, forest.lengths[run]], 1))
            previous = subtree
        return np.concatenate(parts)

    def _fits(self, subtree: _Subtree, room: float) -> bool:
        """In one call, which has a graph or has none."""
        size, is_mixed = self._size(subtree), 0 < self._n_graphs(subtree) < subtree.high - subtree.low
        return size <= room and (not is_mixed or size == self._fork(subtree) - subtree.start)

    def _bundle(self, subtree: _Subtree, without: int = 0) -> _Bundle:
        return _Bundle([subtree], self._size(subtree) - without, bool(self._n_graphs(subtree)))

    def _size(self, subtree: _Subtree) -> int:
        low, high, start = subtree
        return int(self._forest.lengths[low]) - start + self._distinct_before[high] - self._distinct_before[low + 1]

    def _n_graphs(self, subtree: _Subtree) -> int:
        return self._graphs_before[subtree.high] - self._graphs_before[subtree.low]

    def _fork(self, subtree: _Subtree) -> int:
        """How many tokens all its sequences have in common."""
        low, high, _ = subtree
        return int(self._forest.shared[low + 1 : high].min(initial=self._forest.lengths[low]))

    def _children(self, subtree: _Subtree, fork: int, start: int) -> list[_Subtree]:
        low, high, _ = subtree
        bounds = (low + 1 + np.flatnonzero(self._forest.shared[low + 1 : high] <= fork)).tolist()
        return [_Subtree(*run, start) for run in itertools.pairwise([low, *bounds, high])]


def _packed(bundles: Iterable[_Bundle], room: float) -> list[_Bundle]:
    """Best fit, largest first. Bundles with a graph and without one stay apart."""
    bins: list[_Bundle] = []
    by_free_room: dict[bool, list[tuple[float, int]]] = {False: [], True: []}
    for subtrees, n_tokens, with_graph in sorted(bundles, key=lambda bundle: -bundle.n_tokens):
        open_bins = by_free_room[with_graph]
        place = bisect.bisect_left(open_bins, (n_tokens, 0))
        free, index = open_bins.pop(place) if place < len(open_bins) else (room, len(bins))
        if index == len(bins):
            bins.append(_Bundle([], 0, with_graph))
        bins[index].subtrees.extend(subtrees)
        bins[index] = bins[index]._replace(n_tokens=bins[index].n_tokens + n_tokens)
        bisect.insort(open_bins, (free - n_tokens, index))
    return bins
