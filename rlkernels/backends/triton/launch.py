"""What every Triton launch has in common."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
import triton
import triton.language as tl
from triton import knobs

# Triton fixes this for each kernel when it is defined, so a later change of the variable has no effect.
INTERPRETED: bool = knobs.runtime.interpret


def _interpreted_range(*bounds: Any, num_stages: int | None = None) -> range:
    """Triton 3.6's interpreter cannot turn its own scalars into integers under NumPy 2.4."""
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


# `range` in a kernel, for bounds that are not constexpr.
run_time_range = _interpreted_range if INTERPRETED else tl.range


class _Variant(str):
    """A Triton function as a kernel's constexpr argument, which the kernel calls as `ARGUMENT.call(...)`.

    Under a compile hook, Triton 3.6 writes every constexpr as JSON, which a function itself cannot be. This is a string
    that holds the hash of the function's source, and so Triton's caches follow that source too.
    """

    call: Any

    def __new__(cls, function: Any) -> Self:
        variant = super().__new__(cls, function.__name__ + ("" if INTERPRETED else "_" + function.cache_key))
        variant.call = function
        return variant


def unspecialized_jit(function: Callable[..., None]) -> Any:
    """`triton.jit` for a kernel that compiles once, whatever its lengths, strides and pointer alignments.

    Annotate its integers, or their width follows their value. Triton still specializes on the members of a tuple.
    """
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is not tl.constexpr])


def cdiv(total: int, part: int) -> int:
    """`triton.cdiv` spends microseconds on unwrapping constexprs."""
    return -(-total // part)


def register_limit(registers: int) -> dict[str, int]:
    """A launch option for NVIDIA alone. Left to choose, ptxas spills a few values to get down to a round number."""
    return {} if INTERPRETED or torch.version.hip else {"maxnreg": registers}


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    """Runs on `device` and its current stream; left alone, Triton would use the current device."""
    if 0 in grid:
        return
    # The interpreter computes masked lanes in NumPy, which warns of their NaNs.
    with np.errstate(all="ignore"), torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        kernel[grid](*map(_argument, args), **{name: _argument(value) for name, value in options.items()})


def _argument(value: Any) -> Any:
    return _Variant(value) if isinstance(value, triton.KernelInterface) else value
