"""Flash-style attention on a prefix tree, in one launch forward and two backward.

A program owns a tile of queries, or for the last launch a tile of keys, and adds up all its terms in a fixed order. So
there are no atomics, at the price of computing the logits twice in the backward. Logits are in base 2.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlkernels.backends.tree_interface import (
    AttentionGradients,
    AttentionInputs,
    AttentionOutput,
    AttentionSpec,
    empty_gradients,
    empty_output,
)
from rlkernels.backends.triton.dtypes import widen
from rlkernels.backends.triton.exact import INFINITY
from rlkernels.backends.triton.fast import LN_2, LOG2_E, tanh
from rlkernels.backends.triton.launch import cdiv, launch
from rlkernels.backends.triton.tree_tiles import (
    Heads,
    Shape,
    Tiles,
    add_weighted,
    choose_tiles,
    hold,
    load,
    locate,
    products,
    shape_of,
    store_slice,
)
from rlkernels.backends.triton.tree_walk import Nodes, Tree, nodes_of, over_seeing_queries, over_seen_keys, source_of

# A peak that is finite keeps −inf − peak from being NaN while a query has seen nothing.
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
# The tree is passed field by field, because `do_not_specialize` does not reach inside a tuple.
_for_any_tree = triton.jit(do_not_specialize=[*Tree._fields, "sinks_ptr"])


class _States(NamedTuple):
    query: Heads
    key: Heads
    value: Heads
    ancestor_key: Heads
    ancestor_value: Heads


@triton.jit
def _read(number: tl.tensor) -> tl.tensor:
    """A float, or under torch.compile a pointer to one."""
    if isinstance(number, tl.tensor) and number.dtype.is_ptr():
        number = tl.load(number).to(tl.float32)
    return tl.full((), number, tl.float32)


@triton.jit
def _logits(query_dot_key: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logits, and the softcap's derivative."""
    if softcap is None:
        logits, slope = query_dot_key * (scale * LOG2_E), tl.full((), 1, tl.float32)
    else:
        squashed = tanh(query_dot_key * (scale / softcap))
        logits, slope = squashed * (softcap * LOG2_E), 1 - squashed * squashed
    return logits, slope


@triton.jit
def _own_queries(tree: Tree, n_heads: tl.tensor, shape: Shape) -> tuple[tl.tensor, tl.tensor, Nodes]:
    """Late tiles see the most, so they start first. The heads of a tile run together, and share keys in the cache."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    first = program // n_heads * shape.queries
    return program % n_heads, first, nodes_of(tree, first, tree.n_nodes, shape.queries)


@triton.jit
def _hold_keys(
    states: _States, tree: Tree, kv_head: tl.tensor, first: tl.tensor, present: tl.tensor, shape: Shape
) -> tl.tuple:
    key = locate(source_of(tree, first, states.key, states.ancestor_key), kv_head, first, shape.keys)
    value = locate(source_of(tree, first, states.value, states.ancestor_value), kv_head, first, shape.keys)
    return hold(key, present, shape.key), hold(value, present, shape.value)


@triton.jit
def _forward_step(
    state: tl.tuple,
    context: tl.tuple,
    tree: Tree,
    first: tl.tensor,
    present: tl.tensor,
    visible: tl.tensor,
    shape: Shape,
) -> tl.tuple:
    peak, mass, output = state
    states, kv_head, query, scale, softcap = context
    key, value = _hold_keys(states, tree, kv_head, first, present, shape)
    logits, _ = _logits(products(query, key, shape.key), scale, softcap)
    if visible is not None:
        logits = tl.where(visible, logits, -INFINITY)
    new_peak = tl.maximum(peak, tl.max(logits, axis=1))
    weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
    output = add_weighted(output * decay[:, None], weights, value, visible, shape.value)
    return new_peak, mass * decay + tl.sum(weights, axis=1), output


@_for_any_tree
def _attention_kernel(
    positions_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    subtree_ends_ptr: tl.tensor,
    chain_starts_ptr: tl.tensor,
    ancestor_ends_ptr: tl.tensor,
    n_nodes: tl.int32,
    n_ancestors: tl.int32,
    window: tl.tensor,
    states: _States,
    n_heads: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    shape: Shape,
    sinks_ptr: tl.tensor,
    output: Heads,
    logsumexp_ptr: tl.tensor,
) -> None:
    tree = Tree(
        positions_ptr, parents_ptr, subtree_ends_ptr, chain_starts_ptr, ancestor_ends_ptr, n_nodes, n_ancestors, window
    )
    head, first, queries = _own_queries(tree, n_heads, shape)
    query = hold(locate(states.query, head, first, shape.queries), queries.present, shape.key)
    context = states, head // shape.group, query, _read(scale), None if softcap is None else _read(softcap)

    sink = tl.full((shape.queries,), -INFINITY if sinks_ptr is None else tl.load(sinks_ptr + head) * LOG2_E, tl.float32)
    peak = tl.maximum(sink, _LOWEST)
    state = peak, tl.exp2(sink - peak), tl.zeros((shape.queries, shape.value.columns), tl.float32)
    peak, mass, total = over_seen_keys(_forward_step, state, context, tree, first, queries, shape)

    store_slice(locate(output, head, first, shape.queries), queries.present, total / mass[:, None], shape.value)
    if tl.program_id(1) == 0:
        rows = head.to(tl.int64) * n_nodes + queries.indices
        tl.store(logsumexp_ptr + rows, (peak + tl.log2(mass)) * LN_2, mask=queries.present)


@triton.jit
def _query_gradient_step(
    total: tl.tensor,
    context: tl.tuple,
    tree: Tree,
    first: tl.tensor,
    present: tl.tensor,
    visible: tl.tensor,
    shape: Shape,
) -> tl.tensor:
    states, kv_head, query, upstream, logsumexp, delta, scale, softcap = context
    key, value = _hold_keys(states, tree, kv_head, first, present, shape)
    logits, slope = _logits(products(query, key, shape.key), scale, softcap)
    weights = tl.exp2(logits - logsumexp[:, None])
    grad_logits = weights * (products(upstream, value, shape.value) - delta[:, None]) * slope
    return add_weighted(total, grad_logits, key, visible, shape.key)


@_for_any_tree
def _query_gradient_kernel(
    positions_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    subtree_ends_ptr: tl.tensor,
    chain_starts_ptr: tl.tensor,
    ancestor_ends_ptr: tl.tensor,
    n_nodes: tl.int32,
    n_ancestors: tl.int32,
    window: tl.tensor,
    states: _States,
    n_heads: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    shape: Shape,
    output: Heads,
    grad_output: Heads,
    logsumexp_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    grad_query: Heads,
) -> None:
    """Also writes delta, the product of each output with its gradient, for the kernel that follows."""
    tree = Tree(
        positions_ptr, parents_ptr, subtree_ends_ptr, chain_starts_ptr, ancestor_ends_ptr, n_nodes, n_ancestors, window
    )
    head, first, queries = _own_queries(tree, n_heads, shape)
    outputs, upstreams = locate(output, head, first, shape.queries), locate(grad_output, head, first, shape.queries)
    delta = tl.zeros((shape.queries,), tl.float32)
    for column in range(0, shape.value.total, shape.value.step):
        part = widen(load(outputs, queries.present, column, shape.value.step, shape.value.total))
        delta += tl.sum(
            part * widen(load(upstreams, queries.present, column, shape.value.step, shape.value.total)), axis=1
        )
    rows = head.to(tl.int64) * n_nodes + queries.indices
    if tl.program_id(1) == 0:
        tl.store(delta_ptr + rows, delta, mask=queries.present)

    logsumexp = tl.load(logsumexp_ptr + rows, mask=queries.present, other=0) * LOG2_E
    query = hold(locate(states.query, head, first, shape.queries), queries.present, shape.key)
    upstream, factor = hold(upstreams, queries.present, shape.value), _read(scale)
    context = (
        states,
        head // shape.group,
        query,
        upstream,
        logsumexp,
        delta,
        factor,
        None if softcap is None else _read(softcap),
    )
    total = tl.zeros((shape.queries, shape.key.columns), tl.float32)
    total = over_seen_keys(_query_gradient_step, total, context, tree, first, queries, shape)
    store_slice(locate(grad_query, head, first, shape.queries), queries.present, total * factor, shape.key)


@triton.jit
def _key_gradient_step(
    totals: tl.tuple,
    context: tl.tuple,
    member: tl.tensor,
    first: tl.tensor,
    present: tl.tensor,
    visible: tl.tensor,
    shape: Shape,
) -> tl.tuple:
    """For one member of a group of heads. Logits are `[keys, queries]` here."""
    grad_key, grad_value = totals
    queries, grad_output, logsumexp_ptr, delta_ptr, n_nodes, kv_head, key, value, scale, softcap = context
    head = kv_head * shape.group + member
    query = hold(locate(queries, head, first, shape.queries), present, shape.key)
    upstream = hold(locate(grad_output, head, first, shape.queries), present, shape.value)
    rows = head.to(tl.int64) * n_nodes + first + tl.arange(0, shape.queries)
    logsumexp = tl.load(logsumexp_ptr + rows, mask=present, other=0) * LOG2_E
    delta = tl.load(delta_ptr + rows, mask=present, other=0)

    logits, slope = _logits(products(key, query, shape.key), scale, softcap)
    weights = tl.exp2(logits - logsumexp[None, :])
    grad_value = add_weighted(grad_value, weights, upstream, visible, shape.value)
    grad_logits = weights * (products(value, upstream, shape.value) - delta[None, :]) * slope
    return add_weighted(grad_key, grad_logits, query, visible, shape.key), grad_value


@_for_any_tree
def _key_gradient_kernel(
    positions_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    subtree_ends_ptr: tl.tensor,
    chain_starts_ptr: tl.tensor,
    ancestor_ends_ptr: tl.tensor,
    n_nodes: tl.int32,
    n_ancestors: tl.int32,
    window: tl.tensor,
    states: _States,
    n_heads: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    shape: Shape,
    grad_output: Heads,
    logsumexp_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    gradients: _States,
) -> None:
    """The tiles of the ancestors come first, then those of the row. Early tiles are seen the most."""
    tree = Tree(
        positions_ptr, parents_ptr, subtree_ends_ptr, chain_starts_ptr, ancestor_ends_ptr, n_nodes, n_ancestors, window
    )
    kv_heads, n_outside = n_heads // shape.group, tl.cdiv(n_ancestors, shape.keys)
    kv_head, tile = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads
    first = tl.where(tile < n_outside, tile * shape.keys - n_ancestors, (tile - n_outside) * shape.keys)
    keys = nodes_of(tree, first, tl.where(first < 0, 0, n_nodes), shape.keys)
    key, value = _hold_keys(states, tree, kv_head, first, keys.present, shape)
    factor, cap = _read(scale), None if softcap is None else _read(softcap)
    context = states.query, grad_output, logsumexp_ptr, delta_ptr, n_nodes, kv_head, key, value, factor, cap
    totals = (
        tl.zeros((shape.keys, shape.key.columns), tl.float32),
        tl.zeros((shape.keys, shape.value.columns), tl.float32),
    )
    grad_key, grad_value = over_seeing_queries(_key_gradient_step, totals, context, tree, first, keys, shape)

    of_keys = source_of(tree, first, gradients.key, gradients.ancestor_key)
    of_values = source_of(tree, first, gradients.value, gradients.ancestor_value)
    store_slice(locate(of_keys, kv_head, first, shape.keys), keys.present, grad_key * factor, shape.key)
    store_slice(locate(of_values, kv_head, first, shape.keys), keys.present, grad_value, shape.value)


def tree_attention(inputs: AttentionInputs, spec: AttentionSpec) -> AttentionOutput:
    output, logsumexp = result = empty_output(inputs)
    tiles, (n_nodes, heads, width) = choose_tiles(inputs.query, inputs.value).output, output.shape
    grid = cdiv(n_nodes, tiles.queries) * heads, cdiv(width, tiles.columns)
    arguments = *_shared_arguments(inputs, spec, tiles), inputs.sinks, _heads(output), logsumexp
    launch(_attention_kernel, grid, output.device, *arguments, **tiles.options)
    return result


def tree_attention_backward(
    inputs: AttentionInputs, spec: AttentionSpec, forward: AttentionOutput, grad_output: Tensor
) -> AttentionGradients:
    (n_nodes, heads, width), (n_ancestors, kv_heads, value_width) = inputs.query.shape, inputs.ancestor_value.shape
    gradients, delta = empty_gradients(inputs), torch.empty_like(forward.logsumexp)
    of_outputs = _heads(grad_output), forward.logsumexp, delta

    tiles = choose_tiles(inputs.query, inputs.value).query_gradient
    grid = cdiv(n_nodes, tiles.queries) * heads, cdiv(width, tiles.columns)
    arguments = *_shared_arguments(inputs, spec, tiles), _heads(forward.output), *of_outputs, _heads(gradients.query)
    launch(_query_gradient_kernel, grid, delta.device, *arguments, **tiles.options)

    tiles = choose_tiles(inputs.query, inputs.value).key_gradient
    n_tiles = cdiv(n_ancestors, tiles.keys) + cdiv(n_nodes, tiles.keys)
    grid = n_tiles * kv_heads, cdiv(max(width, value_width), tiles.columns)
    arguments = *_shared_arguments(inputs, spec, tiles), *of_outputs, _States(*map(_heads, gradients[:5]))
    launch(_key_gradient_kernel, grid, delta.device, *arguments, **tiles.options)

    if inputs.sinks is None:
        return gradients
    return gradients._replace(sinks=-((inputs.sinks[:, None] - forward.logsumexp).exp_() * delta).sum(1))


def _heads(states: Tensor) -> Heads:
    return Heads(states, *states.stride()[:2])


def _shared_arguments(inputs: AttentionInputs, spec: AttentionSpec, tiles: Tiles) -> tuple[Any, ...]:
    (n_nodes, heads, _), n_ancestors = inputs.query.shape, inputs.ancestor_key.shape[0]
    # The interpreter mistakes an empty storage for another at the same address.
    ancestor_ends = inputs.ancestor_ends if n_ancestors else inputs.subtree_ends
    links = inputs.positions, inputs.parents, inputs.subtree_ends, inputs.chain_starts, ancestor_ends
    # A longer window sees no more, and a position plus it could overflow.
    window = None if spec.window is None else min(spec.window, n_nodes + n_ancestors)
    numbers = (x if x is None or isinstance(x, Tensor) else float(x) for x in (spec.scale, spec.softcap))
    states, shape = _States(*map(_heads, inputs[:5])), shape_of(inputs.query, inputs.value, tiles)
    return *links, n_nodes, n_ancestors, window, states, heads, *numbers, shape
