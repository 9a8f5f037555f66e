"""What a backend receives and returns for attention on a prefix tree. The backends agree to torch's accuracy.

The row holds N nodes in depth-first order, and may hang off a path of P ancestors, at the positions 0 to P − 1.

    query i sees key j of the row   if  j ≤ i < subtree_ends[j]
    query i sees ancestor a         if  i < ancestor_ends[a]

With a window, the key's position must also be greater than positions[i] − window. So every query sees itself, and
whatever a run of queries sees before its first node lies on the path of that node.

The floating-point tensors but `sinks` have one dtype and a last stride of 1; their other strides are free. The tree's
tensors are contiguous int64. Results are contiguous. N and P may be 0.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

LARGEST_HEAD = 512


class AttentionInputs(NamedTuple):
    query: Tensor  # [N, heads, D]; head h reads the key head h // (heads / kv_heads)
    key: Tensor  # [N, kv_heads, D]
    value: Tensor  # [N, kv_heads, Dv]
    ancestor_key: Tensor  # [P, kv_heads, D]
    ancestor_value: Tensor  # [P, kv_heads, Dv]
    sinks: Tensor | None  # [heads], contiguous, in the dtype of `logsumexp`
    positions: Tensor  # [N]; this and the rest are those of `PrefixTree`
    parents: Tensor  # [N]
    subtree_ends: Tensor  # [N]
    chain_starts: Tensor  # [N]
    ancestor_ends: Tensor  # [P]


class AttentionSpec(NamedTuple):
    """A logit is softcap·tanh(scale·q·k / softcap). Under torch.compile a float may be 0-d float64 on the device."""

    scale: float | Tensor
    softcap: float | Tensor | None
    window: int | None


class AttentionOutput(NamedTuple):
    """A NaN or an infinity in the inputs reaches only the rows that see it."""

    output: Tensor  # [N, heads, Dv]
    logsumexp: Tensor  # [heads, N]: in nats, of the visible logits and the sink; float32, or float64 for float64


class AttentionGradients(NamedTuple):
    """Each has the shape and dtype of its input, and the same bits from run to run."""

    query: Tensor
    key: Tensor
    value: Tensor
    ancestor_key: Tensor
    ancestor_value: Tensor
    sinks: Tensor | None


def empty_output(inputs: AttentionInputs) -> AttentionOutput:
    query, (n_nodes, heads, _) = inputs.query, inputs.query.shape
    logsumexp = query.new_empty((heads, n_nodes), dtype=torch.promote_types(query.dtype, torch.float32))
    return AttentionOutput(query.new_empty((n_nodes, heads, inputs.value.shape[2])), logsumexp)


def empty_gradients(inputs: AttentionInputs) -> AttentionGradients:
    states = (x.new_empty(x.shape) for x in inputs[:5])
    return AttentionGradients._make((*states, None if inputs.sinks is None else torch.empty_like(inputs.sinks)))


class TreeBackend(Protocol):
    def tree_attention(self, inputs: AttentionInputs, spec: AttentionSpec) -> AttentionOutput: ...

    def tree_attention_backward(
        self, inputs: AttentionInputs, spec: AttentionSpec, forward: AttentionOutput, grad_output: Tensor
    ) -> AttentionGradients: ...
