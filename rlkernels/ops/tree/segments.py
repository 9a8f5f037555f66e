"""Cuts a row in depth-first order into the pieces that a causal convolution or a recurrence can take.

Such a layer has one state for each token. A state is named by the node after which it holds. A row may hang off a path
outside it, and `entry(p)` names the state after the first p tokens of that path. So `entry(0)` is the empty state.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

# Kernels work on chunks of 64 tokens or more, so this many come almost free.
_FEW_TOKENS = 32
_LARGEST_REPLAYED_SHARE = 1 / 16  # of the row, by one branch
_LARGEST_PADDED_SHARE = 1 / 4
_NO_NODES = np.zeros(0, np.int64)


def entry(position: int) -> int:
    return -1 - position


class Chain(NamedTuple):
    """A run of nodes in which each is the child of the one before it."""

    start: int
    end: int
    position: int  # of its first node
    origin: int  # the state before it


def chains_of(positions: np.ndarray) -> list[Chain]:
    bounds = [*np.flatnonzero(np.diff(positions, prepend=-2) != 1).tolist(), len(positions)]
    chains: list[Chain] = []
    path: list[Chain] = []
    for start, end in itertools.pairwise(bounds):
        position = int(positions[start])
        while path and path[-1].position >= position:
            path.pop()
        origin = path[-1].start + position - path[-1].position - 1 if path else entry(position)
        path.append(Chain(start, end, position, origin))
        chains.append(path[-1])
    return chains


class Windows(NamedTuple):
    """A longer row for a convolution, in which each chain follows the last few inputs of its own path."""

    entries: list[int]  # the inputs before each of these states stand in front of the row's, `reach` for each
    reads: np.ndarray  # the longer row, as indices of those inputs
    places: np.ndarray  # of each node in the longer row


def windows_of(chains: list[Chain], reach: int) -> Windows:
    """For a convolution that reads `reach` tokens before each one."""
    entries = list(dict.fromkeys(chain.origin for chain in chains if chain.origin < 0))
    path = np.empty(reach + max(position + end - start for start, end, position, _ in chains), np.int64)
    reads, places = [], []
    for index, (start, end, position, origin) in enumerate(chains):
        window = path[position : position + reach + end - start]
        if origin < 0:
            window[:reach] = entries.index(origin) * reach + np.arange(reach)
        window[reach:] = len(entries) * reach + np.arange(start, end)
        reads.append(window.copy())
        places.append((index + 1) * reach + np.arange(start, end))
    return Windows(entries, np.concatenate(reads), np.concatenate(places))


class Segment(NamedTuple):
    """Nodes that a recurrence takes as one sequence."""

    origin: int  # the state that it starts from
    nodes: np.ndarray
    n_replayed: int  # its first nodes, whose outputs another segment gives

    @property
    def final(self) -> int:
        return int(self.nodes[-1])


def segments_by_depth(chains: list[Chain], exits: Collection[int], longest: int) -> list[list[Segment]]:
    """Each starts from an entry, or from the final state of one of the depth before. One ends at each of `exits`.

    A chain is cut where another branches off it. But rollouts often part within their first few tokens, and each cut
    costs a call. So a fork that closely follows a cut makes none, and its branches replay the tokens in between:

        prompt ─┬─ a ─┬─ b b b       depth 0   prompt
                │     └─ c c         depth 1   a b b b,  (a) c c,  d d
                └─ d d
    """
    stops = np.unique([*exits, *(chain.origin for chain in chains), *(chain.end - 1 for chain in chains)])
    most_replayed = min(_FEW_TOKENS, chains[-1].end * _LARGEST_REPLAYED_SHARE, longest - 1)
    by_depth: dict[int, list[Segment]] = defaultdict(list)
    # For each fork: the last state on its path at which there is a cut, that cut's depth, and the nodes since then.
    routes: dict[int, tuple[int, int, np.ndarray]] = {}
    for start, end, _, parent in chains:
        origin, depth, nodes = routes.get(parent, (parent, 0, _NO_NODES))
        n_replayed = len(nodes)
        for stop in stops[slice(*stops.searchsorted([start, end]))].tolist():
            nodes, start = np.append(nodes, np.arange(start, stop + 1)), stop + 1
            if start == end or stop in exits or len(nodes) > most_replayed:
                for piece in np.split(nodes, range(longest, len(nodes), longest)):
                    by_depth[depth].append(Segment(origin, piece, n_replayed))
                    origin, depth, n_replayed = int(piece[-1]), depth + 1, 0
                nodes = _NO_NODES
            routes[stop] = origin, depth, nodes
    return [by_depth[depth] for depth in range(len(by_depth))]


def of_similar_length(segments: list[Segment], needed: Collection[int]) -> Iterator[list[Segment]]:
    """Batches, each with its longest first. Padding would change a final state, so one that is `needed` gets none."""
    batch: list[Segment] = []
    for segment in sorted(segments, key=lambda segment: -len(segment.nodes)):
        width = len((batch or [segment])[0].nodes)
        most_padding = 0 if segment.final in needed else max(_FEW_TOKENS, width * _LARGEST_PADDED_SHARE)
        if width - len(segment.nodes) > most_padding:
            yield batch
            batch = []
        batch.append(segment)
    yield batch
