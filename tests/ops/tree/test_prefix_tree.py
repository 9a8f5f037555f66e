"""`prefix_tree`, against the set of all prefixes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlkernels as rk
from rlkernels.ops.tree.prefix_tree import sort_sequences, tree_of_row
from tests.support.trees import row_of

PAD = 7
TOKENS = st.sampled_from([0, 1, 256, -1, 2**40, PAD])
BATCHES = st.integers(0, 6).flatmap(lambda n: st.lists(st.lists(TOKENS, min_size=n, max_size=n), min_size=1))


def test_the_example_of_the_docstring():
    ids = torch.tensor([[1, 2, 3, 4], [1, 2, 5, 0], [1, 6, 0, 0]], dtype=torch.int32)
    tree = rk.prefix_tree(ids, ids != 0)
    assert {name: field.tolist() for name, field in tree._asdict().items()} == {
        "token_ids": [1, 2, 3, 4, 5, 6],
        "positions": [0, 1, 2, 3, 2, 1],
        "nodes": [[0, 1, 2, 3], [0, 1, 4, -1], [0, 5, -1, -1]],
        "parents": [-1, 0, 1, 2, 1, 0],
        "subtree_ends": [6, 5, 4, 4, 5, 6],
        "chain_starts": [0, 0, 0, 0, 4, 5],
        "ancestor_ends": [],
    }
    assert {field.dtype for field in tree} == {torch.int64}


@given(BATCHES)
def test_the_nodes_are_the_distinct_prefixes_in_order(rows):
    ids = torch.tensor(rows, dtype=torch.int64)
    tree = rk.prefix_tree(ids, ids != PAD)
    sequences = [tuple(token for token in row if token != PAD) for row in rows]
    prefixes = sorted({sequence[: end + 1] for sequence in sequences for end in range(len(sequence))})
    node_of = {prefix: node for node, prefix in enumerate(prefixes)} | {(): -1}

    assert tree.token_ids.tolist() == [prefix[-1] for prefix in prefixes]
    assert tree.positions.tolist() == [len(prefix) - 1 for prefix in prefixes]
    assert tree.parents.tolist() == [node_of[prefix[:-1]] for prefix in prefixes]
    sizes = [sum(other[: len(prefix)] == prefix for other in prefixes) for prefix in prefixes]
    assert tree.subtree_ends.tolist() == [node + size for node, size in enumerate(sizes)]
    assert (tree.nodes[ids == PAD] == -1).all()
    assert tree.nodes[ids != PAD].tolist() == [node_of[x[: end + 1]] for x in sequences for end in range(len(x))]


def test_equal_sequences_keep_their_order():
    order, shared = sort_sequences([np.array(tokens) for tokens in ([2, 1], [1, 5, 5], [2], [1, 5, 5], [1, 6])])
    assert (order.tolist(), shared.tolist()) == ([1, 3, 4, 2, 0], [0, 3, 1, 0, 1])


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (2, 0)])
def test_an_empty_batch(shape):
    tree = rk.prefix_tree(torch.zeros(shape, dtype=torch.int64))
    assert (tree.nodes.shape, tree.token_ids.shape) == (shape, (0,))


def test_a_row_that_hangs_off_a_path():
    tree = row_of((3, 2), (3, 1), (1, 2), (0, 1))
    assert tree.parents.tolist() == [-1, 0, -1, -1, 3, -1]
    assert (tree.subtree_ends.tolist(), tree.ancestor_ends.tolist()) == ([2, 2, 3, 5, 5, 6], [5, 3, 3])
    with pytest.raises(ValueError, match="grows by at most 1"):
        tree_of_row(np.zeros(2), np.array([0, 2]), "cpu")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.zeros(2, 3),), TypeError, "input_ids must"),
        (([[1, 2]],), TypeError, "input_ids must"),
        ((torch.arange(3),), ValueError, r"input_ids must have the shape \[B, T\]; got \[3\]"),
        ((torch.arange(3)[None], torch.ones(1, 2)), ValueError, "attention_mask must have the shape of input_ids"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        rk.prefix_tree(*arguments)
