"""Which tiles see each other in a tree. The P ancestors outside the row count as the nodes −P to −1.

A tile of queries sees itself and the path of its first node, which is a few chains of neighbouring nodes. A tile of
keys is seen by one run of queries, up to the last end of its subtrees. A window cuts gaps into both.

Links are clamped as they are read, so that a wrong one can neither hang the walk nor lead it out of the row.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rlkernels.backends.triton.launch import run_time_range
from rlkernels.backends.triton.tree_tiles import Heads, Shape

_FAR = tl.constexpr(2**30)


class Tree(NamedTuple):
    positions_ptr: tl.tensor
    parents_ptr: tl.tensor
    subtree_ends_ptr: tl.tensor
    chain_starts_ptr: tl.tensor
    ancestor_ends_ptr: tl.tensor
    n_nodes: tl.tensor
    n_ancestors: tl.tensor
    window: tl.tensor


class Nodes(NamedTuple):
    """A tile. Its `positions` are 0 where no node is `present`."""

    indices: tl.tensor
    present: tl.tensor
    positions: tl.tensor


@triton.jit
def nodes_of(tree: Tree, first: tl.tensor, stop: tl.tensor, SIZE: tl.constexpr) -> Nodes:
    indices = first + tl.arange(0, SIZE)
    present = indices < stop
    in_row = tl.load(tree.positions_ptr + indices, mask=present & (indices >= 0), other=0).to(tl.int32)
    return Nodes(indices, present, tl.where(indices < 0, indices + tree.n_ancestors, in_row))


@triton.jit
def _ends_of(tree: Tree, first: tl.tensor, nodes: Nodes) -> tl.tensor:
    """The first query after those that descend from each node, and 0 for a node that is not there."""
    ptr = tl.where(first < 0, tree.ancestor_ends_ptr + tree.n_ancestors, tree.subtree_ends_ptr)
    return tl.minimum(tl.load(ptr + nodes.indices, mask=nodes.present, other=0).to(tl.int32), tree.n_nodes)


@triton.jit
def source_of(tree: Tree, node: tl.tensor, of_row: Heads, of_ancestors: Heads) -> Heads:
    """The tensor that holds `node`, to be indexed by it."""
    outside = node < 0
    after_ancestors = of_ancestors.ptr + tree.n_ancestors.to(tl.int64) * of_ancestors.node_stride
    return Heads(
        tl.where(outside, after_ancestors, of_row.ptr),
        tl.where(outside, of_ancestors.node_stride, of_row.node_stride),
        tl.where(outside, of_ancestors.head_stride, of_row.head_stride),
    )


@triton.jit
def _least(values: tl.tensor, among: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(among, values, _FAR))


@triton.jit
def _greatest(values: tl.tensor, among: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(among, values, -1))


@triton.jit
def _chain_of(tree: Tree, node: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first node of a node's chain, that one's position, and its parent, which is below −P if there is none."""
    in_row = node >= 0
    start = tl.load(tree.chain_starts_ptr + node, mask=in_row, other=0).to(tl.int32)
    start = tl.where(in_row, tl.minimum(tl.maximum(start, 0), node), -tree.n_ancestors)
    position = tl.load(tree.positions_ptr + start, mask=in_row, other=0).to(tl.int32)
    parent = tl.load(tree.parents_ptr + start, mask=in_row, other=-1).to(tl.int32)
    ancestor = tl.minimum(position - tree.n_ancestors, 0) - 1
    return start, position, tl.where(parent < 0, ancestor, tl.minimum(parent, start - 1))


@triton.jit
def _visible(tree: Tree, queries: Nodes, keys: Nodes, ends: tl.tensor, QUERY_AXIS: tl.constexpr) -> tl.tensor:
    query = tl.expand_dims(queries.indices, 1 - QUERY_AXIS)
    visible = (tl.expand_dims(keys.indices, QUERY_AXIS) <= query) & (query < tl.expand_dims(ends, QUERY_AXIS))
    if tree.window is not None:
        too_far = tl.expand_dims(queries.positions - tree.window, 1 - QUERY_AXIS)
        visible &= tl.expand_dims(keys.positions, QUERY_AXIS) > too_far
    return visible


@triton.jit
def over_seen_keys(
    STEP: tl.constexpr, state: tl.tuple, context: tl.tuple, tree: Tree, first: tl.tensor, queries: Nodes, shape: Shape
) -> tl.tuple:
    """Folds `STEP(state, context, tree, first_key, present, visible, shape)` over the tiles of keys that a query sees.

    `visible` is None where every query sees every key.
    """
    positions = queries.positions
    shallowest, deepest = _least(positions, queries.present), _greatest(positions, queries.present)
    # The first chain runs on through the queries themselves.
    node, stop = first, tl.minimum(first + shape.queries, tree.n_nodes)
    while node >= -tree.n_ancestors:
        start, position, parent = _chain_of(tree, node)
        root = start - position  # a node of this chain is `root` plus its position
        open_start = start
        if tree.window is not None:
            # Take the deepest run of positions that some window covers. What is above it comes in the next round.
            reach = positions - tree.window + 1
            top = tl.minimum(node - root, _greatest(positions, queries.present & (reach <= node - root)))
            bottom = _least(reach, queries.present & (positions >= top - tree.window))
            stop = tl.where(node == first, stop, tl.minimum(stop, root + top + 1))
            parent = tl.where(root + bottom > start, tl.minimum(root + bottom, node) - 1, parent)
            parent = tl.where(tl.maximum(bottom, position) > shallowest - tree.window + 1, parent, -_FAR)
            start = tl.maximum(start, root + bottom)
            open_start = (
                start + tl.cdiv(tl.maximum(root + deepest - tree.window + 1 - start, 0), shape.keys) * shape.keys
            )
        # A node of the path that is shallower than all the queries is an ancestor of them all.
        n_open = tl.maximum(tl.minimum(root + shallowest, stop) - open_start, 0) // shape.keys * shape.keys

        for key in run_time_range(open_start, open_start + n_open, shape.keys):
            state = STEP(state, context, tree, key, tl.full((shape.keys,), True, tl.int1), None, shape)
        for index in run_time_range(start, stop - n_open, shape.keys, num_stages=shape.masked_stages):
            key = tl.where(index < open_start, index, index + n_open)
            keys = nodes_of(tree, key, stop, shape.keys)
            visible = _visible(tree, queries, keys, _ends_of(tree, key, keys), QUERY_AXIS=0)
            state = STEP(state, context, tree, key, keys.present, visible, shape)
        node, stop = parent, parent + 1
    return state


@triton.jit
def _run_of_queries(
    tree: Tree, start: tl.tensor, end: tl.tensor, keys: Nodes, ends: tl.tensor, shape: Shape
) -> tuple[tl.tensor, tl.tensor]:
    """Where a run of queries from `start` stops, which may be at once, and where the next one starts."""
    if tree.window is None:
        stop, following = end, end
    else:
        queries = nodes_of(tree, start, end, shape.queries)
        # A position grows by at most 1 a node, so this many queries are still within the window of the deepest key.
        n_near = _greatest(keys.positions, ends > start) + tree.window - _least(queries.positions, queries.present)
        # That key's subtree may end soon, so look again after one window.
        longest = tl.minimum(tree.window + shape.keys, end - start)
        stop = start + tl.cdiv(tl.minimum(tl.maximum(n_near, 0), longest), shape.queries) * shape.queries
        # Descendants of queries that are too deep are deeper still.
        following = tl.where(
            n_near > 0, stop, tl.maximum(tl.max(_ends_of(tree, start, queries)), start + shape.queries)
        )
    return stop, following


@triton.jit
def over_seeing_queries(
    STEP: tl.constexpr, state: tl.tuple, context: tl.tuple, tree: Tree, first: tl.tensor, keys: Nodes, shape: Shape
) -> tl.tuple:
    """Folds `STEP(state, context, member, first_query, present, visible, shape)` over the tiles of queries that see a
    key, and over the members of a group of heads.

    `visible` is `[keys, queries]`, and None where every query sees every key.
    """
    ends = _ends_of(tree, first, keys)
    start, earliest_end, end = tl.maximum(first, 0), _least(ends, keys.present), tl.max(ends)
    while start < end:
        stop, following = _run_of_queries(tree, start, end, keys, ends, shape)
        # Queries that come after the last key and before the earliest end descend from all the keys.
        first_open = tl.cdiv(tl.maximum(first + shape.keys - 1 - start, 0), shape.queries)
        n_descendants = tl.minimum(earliest_end, stop) - start
        if tree.window is not None:
            position = tl.load(tree.positions_ptr + start).to(tl.int32)
            n_descendants = tl.minimum(n_descendants, _least(keys.positions, keys.present) + tree.window - position)
        n_open = tl.maximum(n_descendants // shape.queries - first_open, 0)

        for step in run_time_range(first_open * shape.group, (first_open + n_open) * shape.group):
            query, present = start + step // shape.group * shape.queries, tl.full((shape.queries,), True, tl.int1)
            state = STEP(state, context, step % shape.group.value, query, present, None, shape)
        n_masked = tl.cdiv(stop - start, shape.queries) - n_open
        for step in run_time_range(n_masked * shape.group, num_stages=shape.masked_stages):
            tile = step // shape.group
            query = start + tl.where(tile < first_open, tile, tile + n_open) * shape.queries
            queries = nodes_of(tree, query, end, shape.queries)
            visible = _visible(tree, queries, keys, ends, QUERY_AXIS=1)
            state = STEP(state, context, step % shape.group.value, query, queries.present, visible, shape)
        start = following
    return state
