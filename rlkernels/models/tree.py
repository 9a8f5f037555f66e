"""Lays sequences out as a prefix tree in one row, in which each distinct token appears once.

In lexicographic order, a sequence shares its longest prefix with the one before it. What follows that prefix is the
sequence's branch. The row is the branches, end to end; a branch's queries attend to the keys of its whole sequence.
"""

import itertools
from typing import NamedTuple

import numpy as np

from rlkernels.models.batch import PADDING

_BACKWARD_COST = 2  # in forwards


class Span(NamedTuple):
    """Queries at the positions `start` to `end`, over keys at the positions `first_key` to `end`."""

    first_key: int
    start: int
    end: int


class Attention(NamedTuple):
    """The row as runs of equal spans, each of which is one batched call of attention."""

    runs: list[tuple[Span, int]]
    keys: np.ndarray | None  # the nodes of every span's keys, end to end; None if that is the row itself


class Tree(NamedTuple):
    token_ids: np.ndarray  # [N]: the row
    positions: np.ndarray  # [N]
    nodes: np.ndarray  # [S, T]: where each sequence's tokens are in the row; arbitrary past its end
    branches: np.ndarray  # [n, 3]: sequence, start and end, in the row's order

    def attention(self, window: int | None) -> Attention:
        """With a sliding or chunked `window`, long branches are cut, so that the work grows with their length."""
        window = window or self.nodes.shape[1]
        _, starts, ends = self.branches.T
        counts = (ends - 1) // window - starts // window + 1
        sequences, starts, ends = self.branches.repeat(counts, 0).T
        blocks = starts // window + np.arange(len(starts)) - (counts.cumsum() - counts).repeat(counts)
        starts, ends = np.maximum(starts, blocks * window), np.minimum(ends, (blocks + 1) * window)
        first_keys = np.maximum(starts - window + 1, 0)
        # Both kinds of window repeat, so spans that are whole windows apart have one mask.
        spans = np.stack([first_keys, starts, ends], 1) - (first_keys // window * window)[:, None]
        runs = [(Span(*span), len(list(equal))) for span, equal in itertools.groupby(spans.tolist())]
        if (first_keys == starts).all():
            return Attention(runs, None)
        paths = zip(sequences.tolist(), first_keys.tolist(), ends.tolist(), strict=True)
        return Attention(runs, np.concatenate([self.nodes[sequence, low:high] for sequence, low, high in paths]))


def plan_tree(token_ids: np.ndarray, lengths: np.ndarray, share: bool) -> Tree:
    """Of the first `lengths` tokens of each row of `token_ids`. Without `share` it only leaves the padding out."""
    count, width = len(lengths), int(lengths.max())
    column = np.arange(width, dtype=np.int32)
    filled = column < lengths[:, None].astype(np.int32)
    token_ids = np.where(filled, token_ids[:, :width], np.int32(PADDING))
    order, starts = _branch_points(token_ids, lengths) if share else (np.arange(count), np.zeros(count, np.int64))
    lengths = lengths[order]

    # Branches of one shape become neighbours in the row.
    in_row = np.lexsort((starts, lengths))
    in_row = in_row[starts[in_row] < lengths[in_row]]
    sizes = (lengths - starts)[in_row]
    origins = np.zeros(count, np.int32)  # where position 0 of a branch's sequence would be
    origins[in_row] = sizes.cumsum() - sizes - starts[in_row]

    nodes = origins[np.argsort(order), None] + column
    for (above, sequence), start in zip(itertools.pairwise(order.tolist()), starts[1:].tolist(), strict=True):
        nodes[sequence, :start] = nodes[above, :start]

    sequences = order[in_row]
    in_branch = (column >= starts[in_row, None].astype(np.int32)) & filled[sequences]
    positions = np.broadcast_to(column, in_branch.shape)[in_branch]
    branches = np.stack([sequences, starts[in_row], lengths[in_row]], 1)
    return Tree(token_ids[sequences][in_branch], positions, nodes, branches)


def cheaper_with_a_graph(token_ids: np.ndarray, lengths: np.ndarray, has_graph: np.ndarray) -> np.ndarray:
    """Which sequences had better join those that have a graph. Apart, they would repeat the prefix they share."""
    order, starts = _branch_points(token_ids, lengths)
    has_graph, lengths = has_graph[order], lengths[order]
    from_above = _shared_with_last_graph(has_graph[:-1], starts[1:])
    from_below = _shared_with_last_graph(has_graph[:0:-1], starts[:0:-1])[::-1]
    shared = np.maximum(from_above, from_below)
    # Neighbours that leave the graph's tree at one node would repeat its prefix once between them.
    _, subtree = np.unique(has_graph.cumsum() * (token_ids.shape[1] + 1) + shared, return_inverse=True)
    own = np.bincount(subtree, (lengths - np.maximum(starts, shared)) * ~has_graph)
    return (shared > _BACKWARD_COST * own[subtree])[np.argsort(order)]


def _shared_with_last_graph(previous_has_graph: np.ndarray, shared_with_previous: np.ndarray) -> list[int]:
    shared = [0]
    for has_graph, length in zip(previous_has_graph.tolist(), shared_with_previous.tolist(), strict=True):
        shared.append(length if has_graph else min(length, shared[-1]))
    return shared


def _branch_points(token_ids: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A lexicographic order of rows that end in PADDING, and in it how much each shares with the one before."""
    count, width = token_ids.shape
    order = np.argsort(token_ids.view(f"V{width * token_ids.itemsize}")[:, 0], kind="stable")
    in_order, differs = token_ids[order], np.ones((count, width + 1), bool)
    np.not_equal(in_order[1:], in_order[:-1], out=differs[1:, :width])
    return order, np.minimum(differs.argmax(1), lengths[order])
