"""`prefix_tree`, which lays sequences out in one row that holds each distinct token once."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkernels.ops.arguments import INDEX_DTYPES, REAL_DTYPES, check_tensor
from rlkernels.ops.distributed.collectives import outside_graphs


class PrefixTree(NamedTuple):
    """Sequences as a forest of N nodes in depth-first order. Every field is int64.

    The sequences `a b c d`, `a b e` and `a f` make this tree:

        a ─┬─ b ─┬─ c ── d       node          0  1  2  3  4  5
           │     └─ e            token_ids     a  b  c  d  e  f        nodes   0  1  2  3
           └─ f                  positions     0  1  2  3  2  1                0  1  4 -1
                                 parents      -1  0  1  2  1  0                0  5 -1 -1
                                 subtree_ends  6  5  4  4  5  6
                                 chain_starts  0  0  0  0  4  5

    A subtree is a slice of the row, so node j lies on the path of node i if j ≤ i < subtree_ends[j].

    Attributes:
        token_ids: `[N]`, each distinct token once.
        positions: `[N]`, a node's depth, which is its position in each of its sequences.
        nodes: `[B, T]`, where each real token of the batch is among the N, and −1 for padding.
        parents: `[N]`, and −1 for a root.
        subtree_ends: `[N]`, the first node after a node's descendants.
        chain_starts: `[N]`, the first node of the run in which each node is the child of the one before it.
        ancestor_ends: `[P]`, for a row that hangs off a path of P nodes outside it: the first node of the row that
            does not descend from each. It is empty for the tree of a whole batch.
    """

    token_ids: Tensor
    positions: Tensor
    nodes: Tensor
    parents: Tensor
    subtree_ends: Tensor
    chain_starts: Tensor
    ancestor_ends: Tensor


@outside_graphs
def prefix_tree(input_ids: Tensor, attention_mask: Tensor | None = None) -> PrefixTree:
    """The tree of a batch, on the device of `input_ids`. Tokens are one node if they and all before them are equal.

    The tree is built on the CPU, in time proportional to the tokens. It waits for a GPU once.

    Args:
        input_ids: `[B, T]`, in int32 or int64.
        attention_mask: non-zero where a token is real. Padding may be anywhere, and takes no position.
    """
    check_tensor("input_ids", input_ids, INDEX_DTYPES)
    if input_ids.dim() != 2:
        raise ValueError(f"input_ids must have the shape [B, T]; got {list(input_ids.shape)}")
    if attention_mask is None:
        is_real = torch.ones(input_ids.shape, dtype=torch.bool, device="cpu")
    else:
        check_tensor("attention_mask", attention_mask, REAL_DTYPES, input_ids.device)
        if attention_mask.shape != input_ids.shape:
            raise ValueError(
                f"attention_mask must have the shape of input_ids, {list(input_ids.shape)}; "
                f"got {list(attention_mask.shape)}"
            )
        # This copy is queued before the next, for which the host waits.
        is_real = attention_mask.bool().to("cpu", non_blocking=True)
    ids, real = input_ids.numpy(force=True), is_real.numpy()

    sequences = [row[keep] for row, keep in zip(ids, real, strict=True)]
    order, shared = sort_sequences(sequences)
    n_nodes = np.count_nonzero(real) - shared.sum()
    token_ids, positions = np.empty((2, n_nodes), np.int64)
    nodes, path, first = np.full(ids.shape, -1, np.int64), np.empty(ids.shape[1], np.int64), 0
    for index, fork in zip(order.tolist(), shared.tolist(), strict=True):
        length = len(sequences[index])
        end = first + length - fork
        token_ids[first:end], positions[first:end] = sequences[index][fork:], np.arange(fork, length)
        path[fork:length] = np.arange(first, end)
        nodes[index, real[index]], first = path[:length], end
    return tree_of_row(token_ids, positions, input_ids.device)._replace(nodes=_to_device(nodes, input_ids.device))


def sort_sequences(sequences: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """A stable lexicographic order, and in that order how many tokens each sequence shares with the one before."""
    # With the sign bit flipped and the high byte first, the order of the bytes is that of the integers.
    keys = [(sequence ^ np.int64(-(2**63))).astype(">i8").tobytes() for sequence in map(_as_int64, sequences)]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    shared = np.zeros(len(order), np.int64)
    for place, (before, after) in enumerate(itertools.pairwise(sequences[index] for index in order), 1):
        length = min(len(before), len(after))
        differs = before[:length] != after[:length]
        shared[place] = differs.argmax() if differs.any() else length
    return np.array(order, np.int64), shared


def tree_of_row(token_ids: np.ndarray, positions: np.ndarray, device: torch.device | str) -> PrefixTree:
    """The tree of a row in depth-first order, without a wait for the device. It has no batch, so `nodes` is empty.

    A node's parent is the last earlier node whose position is one less. If the first position is P, the row hangs off
    a path of P ancestors, at the positions 0 to P − 1. Later roots may hang off that path higher up, or start at 0.
    """
    n_nodes, n_ancestors = len(positions), int(positions[0]) if len(positions) else 0
    steps = np.diff(positions, prepend=n_ancestors)
    if len(token_ids) != n_nodes or (steps > 1).any() or (positions < 0).any():
        raise ValueError("positions must give each token a depth, which is not negative and grows by at most 1 a token")
    starts = np.flatnonzero(steps != 1)
    lengths = np.diff(starts, append=n_nodes)

    # The ancestors count as the nodes −P to −1, so `ends` is shifted by P.
    parents, ends = np.arange(-1, n_nodes - 1), np.full(n_ancestors + n_nodes, n_nodes)
    path = [(0, n_ancestors, -n_ancestors)]  # its chains: first position, end position, and node minus position
    for start, fork, length in zip(starts.tolist(), positions[starts].tolist(), lengths.tolist(), strict=True):
        while path and path[-1][1] > fork:
            low, high, offset = path.pop()
            ends[n_ancestors + offset + max(low, fork) : n_ancestors + offset + high] = start
            if low < fork:
                path.append((low, fork, offset))
        parents[start] = max(path[-1][2] + fork - 1, -1) if fork else -1
        path.append((fork, fork + length, start - fork))

    no_batch = np.empty((0, 0), np.int64)
    fields = token_ids, positions, no_batch, parents, ends[n_ancestors:], starts.repeat(lengths), ends[:n_ancestors]
    return PrefixTree._make(_to_device(field, device) for field in fields)


def _as_int64(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, np.int64)


def _to_device(values: np.ndarray, device: torch.device | str) -> Tensor:
    return torch.from_numpy(_as_int64(values)).to(device, non_blocking=True)
