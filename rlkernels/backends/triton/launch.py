"""What every Triton launch has in common."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

# Triton fixes this for each kernel when it is defined, so a later change of the variable has no effect.
INTERPRETED: bool = triton.knobs.runtime.interpret


def _interpreted_range(*bounds: Any) -> range:
    """Triton 3.6's interpreter cannot turn its own scalars into integers under NumPy 2.4."""
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


# `range` in a kernel, for bounds that are not constexpr.
run_time_range = _interpreted_range if INTERPRETED else tl.range


def unspecialized_jit(function: Callable[..., None]) -> Any:
    """`triton.jit` for a kernel that compiles once, whatever its lengths, strides and pointer alignments."""
    parameters = inspect.signature(function).parameters.values()
    run_time = [parameter.name for parameter in parameters if parameter.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=run_time)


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
    if INTERPRETED:
        # The interpreter computes masked lanes in NumPy, which warns of their NaNs.
        with np.errstate(all="ignore"):
            kernel[grid](*args, **options)
    elif device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[grid](*args, **options)
    else:
        kernel[grid](*args, **options)
