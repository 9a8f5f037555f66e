"""The calls that the audit makes of `tree_attention`. A saved batch holds no attention, so it gives only the dtype."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlkernels.audit.calls import Call, leaf
from rlkernels.audit.promises import AsAccurateAs
from rlkernels.audit.registry import Calls, audited
from rlkernels.ops.tree.prefix_tree import tree_of_row
from rlkernels.ops.tree.tree_attention import tree_attention
from rlkernels.recording.batches import Batch

_N_ANCESTORS = 100  # more than a tile of keys
_CHAINS = (_N_ANCESTORS, 9), (104, 5), (60, 6), (0, 4)  # each has its first position and its length
_HEADS, _KV_HEADS, _WIDTH, _VALUE_WIDTH = 2, 1, 32, 24


def _on_a_tree(
    query: Tensor, key: Tensor, value: Tensor, positions: np.ndarray, sinks: Tensor | None = None, **options: Any
) -> Tensor:
    """The first rows of `key` and `value` are those of the ancestors."""
    tree, first = tree_of_row(np.zeros_like(positions), positions, query.device), positions[0]
    ancestors = key[:first], value[:first]
    return tree_attention(query, key[first:], value[first:], tree, sinks=sinks, ancestors=ancestors, **options)


def _with_a_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: np.ndarray,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """torch's fused attention, or where that cannot serve, the formula as models write it."""
    visible, path = torch.zeros(len(query), len(key), dtype=torch.bool), list(range(positions[0]))
    for node, position in enumerate(positions):
        path[position:] = [positions[0] + node]
        visible[node, path[-(window or len(path)) :]] = True
    visible = visible.to(query.device)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    if softcap is None or sinks is None:
        return F.scaled_dot_product_attention(query, key, value, visible)[0].transpose(0, 1)
    logits = (softcap * (query @ key.mT * query.shape[3] ** -0.5 / softcap).tanh()).where(visible, -torch.inf)
    weights = torch.cat([logits, sinks[:, None, None].expand_as(logits[..., :1])], 3).softmax(3)[..., :-1]
    return (weights @ value)[0].transpose(0, 1)


@audited(tree_attention, AsAccurateAs(_with_a_mask, factor=1.5, half_factor=1.5), through=_on_a_tree)
def _(batch: Batch) -> Calls:
    positions = np.concatenate([np.arange(first, first + length) for first, length in _CHAINS])
    generator, n_keys = torch.Generator().manual_seed(0), _N_ANCESTORS + len(positions)
    sizes = (len(positions), _HEADS, _WIDTH), (n_keys, _KV_HEADS, _WIDTH), (n_keys, _KV_HEADS, _WIDTH), (_HEADS,)
    query, key, value, sinks = (leaf(torch.randn(size, generator=generator).to(batch.logprobs.dtype)) for size in sizes)
    yield Call("tree_attention", query, key, value, positions)
    # In 16 bits, which of two errors in four numbers is the larger is luck.
    sinks.requires_grad_(sinks.itemsize > 2)
    narrow_value, options = leaf(value[..., :_VALUE_WIDTH]), {"window": 50, "softcap": 2.0, "sinks": sinks}
    yield Call("tree_attention with every option", query, key, narrow_value, positions, **options)
