"""Causal attention on a packed row that shares nothing, by torch's FlashAttention."""

import torch
from torch import Tensor
from torch.backends import cuda

from rlkernels.ops.torch_private import flash_attention

_VECTOR = 8  # FlashAttention moves 16 bytes at a time, and does not check that they are aligned


def has_varlen_attention(query: Tensor, key: Tensor, value: Tensor, *, window: int | None) -> bool:
    """Whether `varlen_attention` can take these `[tokens, heads, width]` tensors on this device and torch."""
    tensors = query, key, value
    if not (query.is_cuda and query.dtype in (torch.bfloat16, torch.float16) and all(map(_is_aligned, tensors))):
        return False
    if window is not None and torch.version.hip:  # there, windows depend on the library that torch was built with
        return False
    # torch knows its own build, the card's limits on a width, and whether the user has turned FlashAttention off.
    query, key, value = (tensor.unsqueeze(0).transpose(1, 2) for tensor in tensors)
    no_mask, dropout, causal, grouped = None, 0.0, True, query.shape[1] != key.shape[1]
    return cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, no_mask, dropout, causal, grouped))


def _is_aligned(tensor: Tensor) -> bool:
    sizes = tensor.shape[2], tensor.storage_offset(), *tensor.stride()[:2]
    return tensor.stride(2) == 1 and all(size % _VECTOR == 0 for size in sizes)


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, *, scale: float | None, window: int | None
) -> Tensor:
    """Each token attends to its own sequence, or to the last `window` tokens of it, itself included.

    `offsets` is on the device, and has the start of each sequence and then the row's length. No sequence is longer than
    `longest`. The query's gradient has the same bits in every run only under `torch.use_deterministic_algorithms`.
    """
    # Told that every sequence has one token, FlashAttention regroups the heads for decoding, which has no backward.
    longest = max(longest, 2)
    earlier_tokens = None if window is None or window >= longest else window - 1
    return flash_attention(query, key, value, offsets.to(torch.int32).contiguous(), longest, scale, earlier_tokens)
