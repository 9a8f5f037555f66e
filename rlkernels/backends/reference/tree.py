"""Attention on a prefix tree, with a dense mask for a block of queries at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rlkernels.backends.tree_interface import (
    AttentionGradients,
    AttentionInputs,
    AttentionOutput,
    AttentionSpec,
    empty_output,
)

_BLOCK = 256


def tree_attention(inputs: AttentionInputs, spec: AttentionSpec) -> AttentionOutput:
    output, logsumexp = empty_output(inputs)
    query, key, value = _by_head(inputs, logsumexp.dtype)
    with torch.autocast(query.device.type, enabled=False):
        for rows, columns, visible in _blocks(inputs, spec.window):
            logits = _logits(query[:, rows], key[:, columns], spec).where(visible, -torch.inf)
            logsumexp[:, rows] = logits.logsumexp(2)
            if inputs.sinks is not None:
                logsumexp[:, rows] = logsumexp[:, rows].logaddexp(inputs.sinks[:, None])
            weights, values = (logits - logsumexp[:, rows, None]).exp(), value[:, columns]
            # A weight of 0 would not hide a value that is not finite.
            spoiled = visible.to(values) @ (~values.isfinite()).to(values) > 0
            output[rows] = (weights @ values.nan_to_num(0, 0, 0)).masked_fill(spoiled, torch.nan).transpose(0, 1)
    return AttentionOutput(output, logsumexp)


def tree_attention_backward(
    inputs: AttentionInputs, spec: AttentionSpec, forward: AttentionOutput, grad_output: Tensor
) -> AttentionGradients:
    logsumexp = forward.logsumexp
    query, key, value = states = _by_head(inputs, logsumexp.dtype)
    grad_query, grad_key, grad_value = map(torch.zeros_like, states)
    upstream = grad_output.to(query).transpose(0, 1)
    delta = (upstream * forward.output.transpose(0, 1)).sum(2)
    # A weight of 0 would not hide an operand that is not finite. The pairs that see it get a NaN in their weight.
    finite_query, finite_key, finite_upstream = (x.nan_to_num(0, 0, 0) for x in (query, key, upstream))
    logsumexp = logsumexp.where(delta.isfinite(), torch.nan)
    with torch.autocast(query.device.type, enabled=False):
        for rows, columns, visible in _blocks(inputs, spec.window):
            logits = _logits(query[:, rows], key[:, columns], spec)
            weights = (logits - logsumexp[:, rows, None]).exp().where(visible, 0)
            grad_logits = weights * (upstream[:, rows] @ value[:, columns].mT - delta[:, rows, None])
            slope = spec.scale if spec.softcap is None else spec.scale * (1 - (logits / spec.softcap) ** 2)
            grad_products = (grad_logits * slope).where(visible, 0)
            grad_query[:, rows] = grad_products @ finite_key[:, columns]
            grad_key[:, columns] += grad_products.mT @ finite_query[:, rows]
            grad_value[:, columns] += weights.mT @ finite_upstream[:, rows]

    n_ancestors, kv_heads, _ = inputs.ancestor_key.shape
    grad_key, grad_value = (x.unflatten(0, (kv_heads, -1)).sum(1) for x in (grad_key, grad_value))
    of_row = grad_query, grad_key[:, n_ancestors:], grad_value[:, n_ancestors:]
    of_states = *of_row, grad_key[:, :n_ancestors], grad_value[:, :n_ancestors]
    of_sinks = None if inputs.sinks is None else -((inputs.sinks[:, None] - logsumexp).exp() * delta).sum(1)
    by_node = (
        x.transpose(0, 1).to(grad_output.dtype, memory_format=torch.contiguous_format, copy=True) for x in of_states
    )
    return AttentionGradients._make((*by_node, of_sinks))


def _blocks(inputs: AttentionInputs, window: int | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some queries, the keys that any of them sees, and which sees which. The ancestors are the nodes −P to −1."""
    n_ancestors = len(inputs.ancestor_ends)
    keys = torch.arange(-n_ancestors, len(inputs.positions), device=inputs.positions.device)
    ends = torch.cat([inputs.ancestor_ends, inputs.subtree_ends])
    positions = torch.cat([keys[:n_ancestors] + n_ancestors, inputs.positions])
    for start in range(0, len(inputs.positions), _BLOCK):
        rows = slice(start, start + _BLOCK)
        queries = keys[n_ancestors:][rows, None]
        visible = (keys <= queries) & (queries < ends)
        if window is not None:
            visible &= inputs.positions[rows, None] - positions < window
        columns = visible.any(0).nonzero()[:, 0]
        yield rows, columns, visible[:, columns]


def _logits(query: Tensor, key: Tensor, spec: AttentionSpec) -> Tensor:
    logits = query @ key.mT * spec.scale
    return logits if spec.softcap is None else (logits / spec.softcap).tanh() * spec.softcap


def _by_head(inputs: AttentionInputs, dtype: torch.dtype) -> list[Tensor]:
    """Query, key and value as `[heads, nodes, width]`, with the ancestors first."""
    heads = inputs.query.shape[1]
    states = (
        inputs.query,
        torch.cat([inputs.ancestor_key, inputs.key]),
        torch.cat([inputs.ancestor_value, inputs.value]),
    )
    return [x.to(dtype).transpose(0, 1).repeat_interleave(heads // x.shape[1], 0) for x in states]
