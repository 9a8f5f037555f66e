"""Products with rows that are gathered from a matrix. Each result has one program, so there are no atomics.

One program adds up all the terms for a row of the weight's gradient, so an id that is in nearly every support sets the
time of that kernel.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlkernels.backends.triton.dtypes import widen
from rlkernels.backends.triton.fast import narrow
from rlkernels.backends.triton.launch import cdiv, launch, run_time_range
from rlkernels.backends.triton.vocab_rows import row_arguments, row_options, row_start
from rlkernels.backends.vocab_interface import Operand, Terms

# A program reads this many rows at a time, and this many values of each.
_ROWS, _BLOCK = tl.constexpr(8), tl.constexpr(512)
_HALVES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


@triton.jit
def _load_rounded(ptr: tl.tensor, mask: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    x = widen(tl.load(ptr, mask=mask, other=0))
    if ROUNDING == "bfloat16":
        x = widen(narrow(x, tl.bfloat16))
    elif ROUNDING == "float16":
        x = widen(narrow(x, tl.float16))
    return x


@triton.jit(do_not_specialize=["hidden_length", "weight_length", "columns_ptr", "out_ptr", "first_row", "n_slots"])
def _products_kernel(
    hidden_ptr: tl.tensor,
    hidden_batch_stride: tl.int64,
    hidden_row_stride: tl.int64,
    hidden_stride: tl.tensor,
    hidden_length: tl.int64,
    HIDDEN_ROUNDING: tl.constexpr,
    weight_ptr: tl.tensor,
    weight_batch_stride: tl.int64,
    weight_row_stride: tl.int64,
    weight_stride: tl.tensor,
    weight_length: tl.int64,
    WEIGHT_ROUNDING: tl.constexpr,
    columns_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_row: tl.int64,
    n_slots: tl.tensor,
    width: tl.tensor,
) -> None:
    # Neighbouring programs share a hidden state.
    program, per_row = tl.program_id(0).to(tl.int64), tl.cdiv(n_slots, _ROWS)
    row, slots = program // per_row, program % per_row * _ROWS + tl.arange(0, _ROWS)
    columns = tl.load(columns_ptr + row * n_slots + slots, mask=slots < n_slots, other=-1)
    hidden_ptr = row_start(hidden_ptr, first_row + row, hidden_length, hidden_batch_stride, hidden_row_stride)
    weight_ptrs = row_start(weight_ptr, columns, weight_length, weight_batch_stride, weight_row_stride)

    sums = tl.zeros((_ROWS, _BLOCK), tl.float32)
    for start in run_time_range(0, tl.where(tl.max(columns) < 0, 0, width), _BLOCK):
        lanes = (start + tl.arange(0, _BLOCK))[None, :].to(tl.int64)
        inside = lanes < width
        left = _load_rounded(hidden_ptr + lanes * hidden_stride, inside, HIDDEN_ROUNDING)
        wanted = (columns >= 0)[:, None] & inside
        sums = tl.fma(left, _load_rounded(weight_ptrs[:, None] + lanes * weight_stride, wanted, WEIGHT_ROUNDING), sums)
    tl.store(out_ptr + row * n_slots + slots, tl.where(columns < 0, 0.0, tl.sum(sums, axis=1)), mask=slots < n_slots)


@triton.jit(do_not_specialize=["length", "starts_ptr", "rows_ptr", "factors_ptr"])
def _sums_kernel(
    source_ptr: tl.tensor,
    batch_stride: tl.int64,
    row_stride: tl.int64,
    stride: tl.tensor,
    length: tl.int64,
    ROUNDING: tl.constexpr,
    starts_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    target = tl.program_id(0).to(tl.int64)
    lanes = tl.program_id(1).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    first, last = tl.load(starts_ptr + target), tl.load(starts_ptr + target + 1)
    out_ptr += target * width + lanes
    if first == last:  # as for most rows of a weight
        if not ADD:
            tl.store(out_ptr, narrow(tl.zeros((_BLOCK,), tl.float32), out_ptr.dtype.element_ty), mask=lanes < width)
        return

    sums = tl.zeros((_ROWS, _BLOCK), tl.float32)
    for start in run_time_range(first, last, _ROWS):
        terms = tl.arange(0, _ROWS).to(tl.int64) + start
        factors = tl.load(factors_ptr + terms, mask=terms < last, other=0)
        rows = tl.load(rows_ptr + terms, mask=terms < last, other=0)
        row_ptrs = row_start(source_ptr, rows, length, batch_stride, row_stride)
        wanted = (factors != 0)[:, None] & (lanes < width)[None, :]
        values = _load_rounded(row_ptrs[:, None] + lanes[None, :] * stride, wanted, ROUNDING)
        sums = tl.fma(factors[:, None], values, sums)
    total = tl.sum(sums, axis=0)
    if ADD:
        total += tl.load(out_ptr, mask=lanes < width)
    tl.store(out_ptr, narrow(total, out_ptr.dtype.element_ty), mask=lanes < width)


def gathered_products(hidden: Operand, first_row: int, weight: Operand, columns: Tensor, out: Tensor) -> None:
    n_rows, n_slots = columns.shape
    arguments = *_arguments(hidden), *_arguments(weight), columns, out, first_row, n_slots, hidden.rows.shape[2]
    launch(_products_kernel, (n_rows * cdiv(n_slots, _ROWS.value),), out.device, *arguments, **row_options())


def weighted_sums(source: Operand, terms: Terms, add: bool, out: Tensor) -> None:
    n_sums, width = out.shape
    grid = n_sums, cdiv(width, _BLOCK.value)
    launch(_sums_kernel, grid, out.device, *_arguments(source), *terms, out, width, add, **row_options())


def _arguments(operand: Operand) -> tuple[Any, ...]:
    rows, rounding = operand
    narrower = None if rounding is rows.dtype else _HALVES.get(rounding)
    return *row_arguments(rows), rows.stride(2), rows.shape[1], narrower
