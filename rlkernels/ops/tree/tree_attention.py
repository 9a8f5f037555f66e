"""`tree_attention`."""

from collections import namedtuple
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels import backends
from rlkernels._checks import check_number, checked_count
from rlkernels.backends.tree_interface import (
    LARGEST_HEAD,
    AttentionGradients,
    AttentionInputs,
    AttentionOutput,
    AttentionSpec,
    empty_gradients,
    empty_output,
)
from rlkernels.ops.arguments import FLOAT_DTYPES, check_tensor, readable, result_dtype
from rlkernels.ops.registration import Derivative, Op
from rlkernels.ops.tree.prefix_tree import PrefixTree

_LONGEST_WINDOW = 2**31 - 1  # kernels count positions in 32 bits


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: PrefixTree,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    ancestors: tuple[Tensor, Tensor] | None = None,
    backend: str | None = None,
) -> Tensor:
    """Gives each node of a tree what causal attention gives it in its own sequence, as `[N, heads, Dv]`.

    The work is that of the pairs that see each other. No key is copied for a branch and no mask is stored. Sums are
    taken in float32, and gradients have the same bits from run to run. A NaN or an infinity passes only between
    nodes that see each other. Under autocast, the inputs are cast as for torch's own attention.

    Args:
        query: `[N, heads, D]` in float32, bfloat16 or float16, with D up to 512. float64 runs on the reference. Like
            the keys and values, it is not copied if its last stride is 1.
        key: `[N, kv_heads, D]`. Each key head serves `heads / kv_heads` neighbouring query heads.
        value: `[N, kv_heads, Dv]`, with Dv up to 512.
        tree: of these N nodes, from `prefix_tree`.
        scale: multiplies each product of a query and a key; by default 1 / √D.
        window: how many positions a node sees, its own included.
        softcap: turns a scaled logit x into softcap·tanh(x / softcap).
        sinks: `[heads]`, one more logit in each softmax of a head, which has no value. It gets a gradient.
        ancestors: keys `[P, kv_heads, D]` and values `[P, kv_heads, Dv]` of the path that the tree hangs off, if its
            first position P is not 0. They get a gradient.
        backend: `cpu`, `triton` or `reference`; by default the fastest for the device.
    """
    states = {"query": query, "key": key, "value": value}
    if ancestors is not None:
        if not isinstance(ancestors, (tuple, list)) or len(ancestors) != 2:
            raise TypeError(f"ancestors must be a pair of keys and values; got {type(ancestors).__name__}")
        states.update({"ancestors[0]": ancestors[0], "ancestors[1]": ancestors[1]})
    for name, values in states.items():
        check_tensor(name, values, FLOAT_DTYPES, None if name == "query" else query.device)
        states[name] = _as_operand(name, values)
    _check_tree(tree, query.device)
    _check_states(states, tree)
    if sinks is not None:
        check_tensor("sinks", sinks, FLOAT_DTYPES, query.device)
        if sinks.shape != query.shape[1:2]:
            raise ValueError(f"sinks must have one logit a head, [{query.shape[1]}]; got {list(sinks.shape)}")
        sinks = readable(sinks).to(result_dtype(query)).contiguous()
    for name, number in (("scale", scale), ("softcap", softcap)):
        if number is not None:
            check_number(name, number, finite=True)
    if window is not None:
        window = min(checked_count("window", window, least=1), _LONGEST_WINDOW)

    query, key, value, *outside = states.values()
    ancestor_key, ancestor_value = outside or (key.detach()[:0], value.detach()[:0])
    links = (getattr(tree, name).contiguous() for name in _LINKS)
    inputs = AttentionInputs(query, key, value, ancestor_key, ancestor_value, sinks, *links)
    return _attention_op(inputs, _Options(scale, softcap, window, backend)).output


_LINKS = "positions", "parents", "subtree_ends", "chain_starts", "ancestor_ends"


def _as_operand(name: str, values: Tensor) -> Tensor:
    if values.dim() != 3:
        raise ValueError(f"{name} must have the shape [nodes, heads, width]; got {list(values.shape)}")
    device = values.device.type
    if values.dtype is not torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        values = values.to(torch.get_autocast_dtype(device))
    return _with_dense_rows(readable(values))


def _with_dense_rows(values: Tensor) -> Tensor:
    return values if values.stride(2) == 1 else values.clone(memory_format=torch.contiguous_format)


def _check_tree(tree: PrefixTree, device: torch.device) -> None:
    if not isinstance(tree, PrefixTree):
        raise TypeError(f"tree must be a PrefixTree, from rlkernels.prefix_tree; got {type(tree).__name__}")
    for name in _LINKS:
        check_tensor(f"tree.{name}", links := getattr(tree, name), (torch.int64,), device)
        if links.dim() != 1 or (name != "ancestor_ends" and links.shape != tree.positions.shape):
            raise ValueError(f"tree.{name} must have one entry a node; got the shape {list(links.shape)}")


def _check_states(states: dict[str, Tensor], tree: PrefixTree) -> None:
    query, key, value, *outside = states.values()
    (n_nodes, heads, width), kv_heads, value_width = query.shape, key.shape[1], value.shape[2]
    n_ancestors = tree.ancestor_ends.shape[0]
    if n_nodes != tree.positions.shape[0]:
        raise ValueError(
            f"query must have a row for each of the tree's {tree.positions.shape[0]} nodes; got {list(query.shape)}. "
            "Is the tree that of another batch?"
        )
    if n_ancestors and not outside:
        raise ValueError(f"ancestors must be given, since the tree hangs off a path of {n_ancestors} nodes")
    if not (heads and kv_heads) or heads % kv_heads:
        raise ValueError(f"the heads of query must be a positive multiple of those of key; got {heads} and {kv_heads}")
    if not (1 <= width <= LARGEST_HEAD and 1 <= value_width <= LARGEST_HEAD):
        raise ValueError(f"heads must be 1 to {LARGEST_HEAD} wide; got {width} in query and {value_width} in value")
    shapes = [[rows, kv_heads, columns] for rows in (n_nodes, n_ancestors) for columns in (width, value_width)]
    for (name, values), shape in zip(list(states.items())[1:], shapes, strict=False):
        if list(values.shape) != shape:
            raise ValueError(f"{name} must have the shape {shape}, to fit query and the tree; got {list(values.shape)}")
        if values.dtype is not query.dtype:
            raise TypeError(f"{name} must have the dtype of query, {query.dtype}; got {values.dtype}")


class _Options(NamedTuple):
    scale: float | Tensor | None
    softcap: float | Tensor | None
    window: int | None
    backend: str | None


class _Upstream(NamedTuple):
    grad_output: Tensor
    forward: AttentionOutput
    inputs: AttentionInputs


# Autograd saves a flat tuple.
_Saved = namedtuple("_Saved", AttentionOutput._fields + AttentionInputs._fields)  # type: ignore[misc]


def _spec(query: Tensor, options: _Options) -> AttentionSpec:
    scale = query.shape[2] ** -0.5 if options.scale is None else options.scale
    return AttentionSpec(scale, options.softcap, options.window)


def _attend(inputs: AttentionInputs, options: _Options) -> AttentionOutput:
    return backends.select(options.backend, inputs.query).tree_attention(inputs, _spec(inputs.query, options))


def _gradients(upstream: _Upstream, options: _Options) -> AttentionGradients:
    grad_output, forward, inputs = upstream
    kernels, spec = backends.select(options.backend, inputs.query), _spec(inputs.query, options)
    return kernels.tree_attention_backward(inputs, spec, forward, _with_dense_rows(grad_output))


def _backward(
    saved: Sequence[Tensor], options: _Options, needed: Sequence[bool], grad_output: Tensor
) -> list[Tensor | None]:
    output, logsumexp, *inputs = saved
    upstream = _Upstream(grad_output, AttentionOutput(output, logsumexp), AttentionInputs(*inputs))
    return [
        gradient if wanted else None for gradient, wanted in zip(_gradients_op(upstream, options), needed, strict=True)
    ]


_attention_op = Op(
    "tree_attention",
    _attend,
    lambda inputs, _: empty_output(inputs),
    Derivative(("output",), AttentionGradients._fields, lambda inputs, outputs: _Saved(*outputs, *inputs), _backward),
)
_gradients_op = Op("tree_attention_backward", _gradients, lambda upstream, _: empty_gradients(upstream.inputs))
