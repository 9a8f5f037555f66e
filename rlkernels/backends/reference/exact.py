"""Arithmetic whose bits do not depend on the device."""

from typing import Any

import torch
from torch import Tensor

from rlkernels.backends.interface import SUM_BLOCK


class _Exp(torch.autograd.Function):
    """Its derivative is its own rounded value; through `double()` autograd would use the unrounded one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        result = x.double().exp().to(x.dtype)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream * ctx.saved_tensors[0]


class _Sigmoid(torch.autograd.Function):
    """Its derivative is s·(1 − s), which stays finite where the exponential overflows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        result = (1 + exp(-x)).reciprocal()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (result,) = ctx.saved_tensors
        return upstream * (result * (1 - result))


class _Sqrt(torch.autograd.Function):
    """Rounded from float64, so that its last bit does not depend on a device's math library."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        result = x.double().sqrt().to(x.dtype)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream / (2 * ctx.saved_tensors[0])


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        return value.expand_as(x).clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream * ctx.saved_tensors[0], None, None


def with_slope(x: Tensor, value: Tensor, slope: Tensor) -> Tensor:
    """`value + slope · (x − stopgrad(x))`, also where x is infinite."""
    return _WithSlope.apply(x, value.detach(), slope.detach()) if x.requires_grad else value.detach()


def exp(x: Tensor) -> Tensor:
    return _Exp.apply(x)


def sigmoid(x: Tensor) -> Tensor:
    return _Sigmoid.apply(x)


def sqrt(x: Tensor) -> Tensor:
    return _Sqrt.apply(x)


def log(x: Tensor) -> Tensor:
    return x.double().log().to(x.dtype)


def clamp(x: Tensor, limit: float) -> Tensor:
    """Clamps to ±limit, with a gradient at the limit itself in every torch version."""
    return torch.where(x.abs() > limit, limit * x.detach().sign(), x)


def ordered_sum(x: Tensor) -> Tensor:
    """Sums the last dimension in float64, in an order that depends on position alone."""
    length = x.shape[-1]
    # Folding zeros changes nothing, so a short row needs no full block.
    width = min(SUM_BLOCK, 1 << max(length - 1, 0).bit_length())
    blocks = torch.nn.functional.pad(x.double(), (0, -length % width)).unflatten(-1, (-(-length // width), width))
    while width > 1:
        width //= 2
        blocks = blocks[..., :width] + blocks[..., width:]
    return sum(blocks.squeeze(-1).unbind(-1), start=blocks.new_zeros(x.shape[:-1]))


def maximum(x: Tensor, among: Tensor) -> Tensor:
    """In float64, and −inf if `among` selects nothing."""
    return x.where(among, -torch.inf).max().double() if x.numel() else x.new_full((), -torch.inf, dtype=torch.float64)
