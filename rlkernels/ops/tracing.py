"""Carries arguments across the custom ops that stand for the kernels under torch.compile.

Eager calls bypass those ops, whose dispatch costs as much as a small kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlkernels.backends.interface import Tokens

# For ops that read `as_tensor`'s result on the host: a CUDA graph would replay the values that it was captured with.
READS_HOST_VALUES = (torch.Tag.cudagraph_unsafe,)


def as_tensor(numbers: Sequence[float]) -> Tensor:
    """A float argument of a custom op is compiled in, so a schedule would recompile; arithmetic keeps it symbolic."""
    one = torch.ones(1, dtype=torch.float64, device="cpu")
    return torch.cat([one * number for number in numbers]) if numbers else one[:0]


def derived(numbers: Sequence[float], objective: Any) -> Tensor:
    """`as_tensor` for an objective's parameters. torch 2.11 compiles in a field that it meets only inside 1 + ε."""
    fields = [getattr(objective, name) for name in objective.__match_args__]
    return as_tensor([*numbers, *(value for value in fields if isinstance(value, float))])[: len(numbers)]


def detached(tokens: Tokens) -> list[Tensor | None]:
    return [None if values is None else values.detach() for values in tokens]


def restored(values: Sequence[Tensor | None]) -> Tokens:
    return Tokens._make(values)


def result_dtype(logprobs: Tensor) -> torch.dtype:
    return torch.promote_types(logprobs.dtype, torch.float32)
