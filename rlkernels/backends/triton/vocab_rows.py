"""What the vocabulary kernels share. One program takes one row, so no row's bits depend on another.

Compiled for sm_90, the forward and the backward together take 17 instructions for a bfloat16 logit, and 53 with a
softcap. Logits are read 128 bits at a time only when V and the strides are multiples of 16. With a V such as 50,257
they are read one at a time, which takes 22 instructions. A slice whose V is such a multiple, but whose strides or first
address are not, is slower still, because it must add in the same order as an aligned copy.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rlkernels.backends.triton.dtypes import widen
from rlkernels.backends.triton.fast import tanh
from rlkernels.backends.triton.launch import register_limit
from rlkernels.backends.vocab_interface import IGNORED_ID, Transform

IGNORED = tl.constexpr(IGNORED_ID)
ID_BLOCK = tl.constexpr(32)
# A thread takes two runs of eight logits a step, and a run of half-precision logits is one 128-bit load.
RUNS, RUN = tl.constexpr(512), tl.constexpr(8)
STEP = tl.constexpr(RUNS.value * RUN.value)
# The logits, their width and their strides stay specialized: divisibility by 16 is what allows wide loads.
# The small per-row tensors are slices, whose alignment follows the number of rows.
UNSPECIALIZED = [
    "length",
    "n_ids",
    "offset",
    "ids_ptr",
    "picked_ptr",
    "inv_temperature_ptr",
    "inv_temperature_stride",
    "inv_softcap_ptr",
]


@triton.jit
def row_start(
    ptr: tl.tensor, row: tl.tensor, length: tl.tensor, batch_stride: tl.tensor, token_stride: tl.tensor
) -> tl.tensor:
    return ptr + row // length * batch_stride + row % length * token_stride


@triton.jit
def load_y(ptr: tl.tensor, mask: tl.tensor, inv_softcap: tl.tensor) -> tl.tensor:
    y = widen(tl.load(ptr) if mask is None else tl.load(ptr, mask=mask, other=0))
    if inv_softcap is not None:
        y = tanh(y * tl.full((), inv_softcap, tl.float32))
    return y


def row_arguments(rows: Tensor) -> tuple[Any, int, int]:
    """A pointer and two strides. The stride of a dimension of size 1 is arbitrary and would spoil the alignment."""
    batch, length, _ = rows.shape
    return rows, rows.stride(0) if batch > 1 else 0, rows.stride(1) if length > 1 else 0


def temperature_arguments(inv_temperature: float | Tensor) -> tuple[float, Tensor | None, int]:
    """A value, or else a pointer and its stride from row to row."""
    if isinstance(inv_temperature, Tensor):
        return 0.0, inv_temperature, inv_temperature.dim()
    return inv_temperature, None, 0


def transform_arguments(transform: Transform) -> tuple[Any, ...]:
    inv_temperature, inv_softcap = transform
    softcap_arguments = (0.0, inv_softcap) if isinstance(inv_softcap, Tensor) else (inv_softcap, None)
    return *temperature_arguments(inv_temperature), *softcap_arguments


def row_options() -> dict[str, Any]:
    # The compiler fuses nothing of its own accord, so a row has the same bits in every specialization.
    return {"num_warps": 8, "enable_fp_fusion": False, **register_limit(128)}
