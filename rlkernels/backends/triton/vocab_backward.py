"""The gradient of a tile of logits."""

import triton
import triton.language as tl
from torch import Tensor

from rlkernels.backends.triton.exact import INFINITY
from rlkernels.backends.triton.fast import LN_2, LOG2_E, exponent, narrow
from rlkernels.backends.triton.launch import launch, run_time_range
from rlkernels.backends.triton.vocab_rows import (
    ID_BLOCK,
    IGNORED,
    STEP,
    UNSPECIALIZED,
    load_y,
    row_arguments,
    row_options,
    row_start,
    transform_arguments,
)
from rlkernels.backends.vocab_interface import Tile, Transform


@triton.jit
def _tanh_slope(x: tl.tensor) -> tl.tensor:
    """1 − tanh²(x) without the difference, which would keep few bits near the cap."""
    e = tl.exp(-2.0 * tl.abs(x))
    return 4.0 * e / ((1.0 + e) * (1.0 + e))


@triton.jit
def _write_step(
    logits_ptr: tl.tensor, out_ptr: tl.tensor, mask: tl.tensor, inv_softcap: tl.tensor, terms: tl.tuple
) -> None:
    peak, rate, base, slope = terms
    y = load_y(logits_ptr, mask, inv_softcap)
    z = exponent(y - peak, rate)
    gradient = tl.exp2(z) * tl.fma(slope, z, base)
    if inv_softcap is not None:
        gradient *= tl.fma(-y, y, 1.0)
    tl.store(out_ptr, narrow(gradient, out_ptr.dtype.element_ty), mask=mask)


@triton.jit
def _sorted_ids(ids_ptr: tl.tensor, order_ptr: tl.tensor, ranks: tl.tensor, n_scored: tl.tensor) -> tl.tuple:
    """The slots and the ids at some ranks of a row's ascending order. Ranks out of range give an ignored id."""
    present = (ranks >= 0) & (ranks < n_scored)
    slots = ranks if order_ptr is None else tl.load(order_ptr + ranks, mask=present, other=0)
    return slots, tl.load(ids_ptr + slots, mask=present, other=IGNORED)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "n_scored", "totals_ptr", "upstream_ptr", "slopes_ptr", "order_ptr"])
def _gradient_kernel(
    logits_ptr: tl.tensor,
    batch_stride: tl.int64,
    token_stride: tl.int64,
    out_ptr: tl.tensor,
    out_batch_stride: tl.int64,
    out_token_stride: tl.int64,
    ids_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    picked_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    order_ptr: tl.tensor,
    length: tl.int64,
    width: tl.tensor,
    n_ids: tl.tensor,
    n_scored: tl.tensor,
    offset: tl.int64,
    inv_temperature: tl.float64,
    inv_temperature_ptr: tl.tensor,
    inv_temperature_stride: tl.int64,
    inv_softcap: tl.tensor,
    inv_softcap_ptr: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if inv_temperature_ptr is not None:
        inv_temperature = tl.load(inv_temperature_ptr + row * inv_temperature_stride)
    if inv_softcap_ptr is not None:
        inv_softcap = tl.load(inv_softcap_ptr).to(tl.float32)
    logits_ptr = row_start(logits_ptr, row, length, batch_stride, token_stride)
    out_ptr = row_start(out_ptr, row, length, out_batch_stride, out_token_stride)
    ids_ptr += row * n_ids
    if order_ptr is not None:
        order_ptr += row * n_scored
    upstream_ptr += row * (1 + n_scored)
    out_dtype: tl.constexpr = out_ptr.dtype.element_ty

    grad_entropy = tl.load(upstream_ptr).to(tl.float64)
    grad_all_ids = tl.zeros((), tl.float64)
    is_zero = grad_entropy == 0
    for slot in run_time_range(n_scored):
        grad_id = tl.where(tl.load(ids_ptr + slot) == IGNORED, 0.0, tl.load(upstream_ptr + 1 + slot))
        grad_all_ids += grad_id.to(tl.float64)
        is_zero &= grad_id == 0
    if is_zero | (tl.load(ids_ptr) == IGNORED):
        for start in run_time_range(0, width, STEP):
            columns = start + tl.arange(0, STEP)
            tl.store(out_ptr + columns, narrow(tl.zeros((STEP,), tl.float32), out_dtype), mask=columns < width)
        return

    # Away from the picked ids the gradient is exp(z)·(base + slope·z), with z = inv_temperature·(y − peak).
    factor = tl.full((), inv_temperature, tl.float64)
    chain = factor
    if inv_softcap is not None:
        chain *= tl.full((), inv_softcap, tl.float32)
        # The softcap's slopes at the picked ids come from their logits, which the gradient may replace.
        for first in run_time_range(0, n_scored, ID_BLOCK):
            slots = first + tl.arange(0, ID_BLOCK)
            ids = tl.load(ids_ptr + slots, mask=slots < n_scored, other=IGNORED)
            inside = (ids >= offset) & (ids - offset < width)
            x = load_y(logits_ptr + (ids - offset), inside, None).to(tl.float64) * tl.full((), inv_softcap, tl.float32)
            tl.store(slopes_ptr + row * n_scored + slots, _tanh_slope(x), mask=inside)
        tl.debug_barrier()
    peak = tl.load(totals_ptr + 3 * row)
    mass = tl.load(totals_ptr + 3 * row + 1)
    base = chain * (grad_entropy * tl.load(totals_ptr + 3 * row + 2) / mass - grad_all_ids) / mass
    slope = -chain * grad_entropy / mass

    terms = peak.to(tl.float32), (factor * LOG2_E).to(tl.float32), base.to(tl.float32), (slope * LN_2).to(tl.float32)
    lanes, whole = tl.arange(0, STEP), width - width % STEP
    for start in run_time_range(0, whole, STEP):
        _write_step(logits_ptr + start + lanes, out_ptr + start + lanes, None, inv_softcap, terms)
    if whole < width:
        _write_step(logits_ptr + whole + lanes, out_ptr + whole + lanes, lanes < width - whole, inv_softcap, terms)

    # Other threads have just written the places that are corrected next.
    tl.debug_barrier()
    for first in run_time_range(0, n_scored, ID_BLOCK):
        ranks = first + tl.arange(0, ID_BLOCK)
        slots, ids = _sorted_ids(ids_ptr, order_ptr, ranks, n_scored)
        _, previous_ids = _sorted_ids(ids_ptr, order_ptr, ranks - 1, n_scored)
        # The first of equal ids adds up the gradients of them all, in their order.
        inside = (ids >= offset) & (ids - offset < width) & (ids != previous_ids)
        grad_ids = tl.zeros((ID_BLOCK,), tl.float64)
        repeats, is_repeat = slots, inside
        while tl.max(is_repeat.to(tl.int32)) > 0:
            grad_ids += tl.load(upstream_ptr + 1 + repeats, mask=is_repeat, other=0).to(tl.float64)
            ranks += 1
            repeats, next_ids = _sorted_ids(ids_ptr, order_ptr, ranks, n_scored)
            is_repeat &= next_ids == ids
        # This is a difference of near equals when p is near 1, so it is rounded only once.
        picked = tl.load(picked_ptr + row * n_ids + slots, mask=inside, other=0)
        picked_z = factor * (picked - peak)
        exact = chain * grad_ids + tl.exp(picked_z) * (base + slope * tl.where(picked == -INFINITY, 0.0, picked_z))
        if inv_softcap is not None:
            exact *= tl.load(slopes_ptr + row * n_scored + slots, mask=inside, other=0)
        tl.store(out_ptr + (ids - offset), narrow(exact.to(tl.float32), out_dtype), mask=inside)


def logits_gradient(
    tile: Tile, transform: Transform, totals: Tensor, picked: Tensor, upstream: Tensor, out: Tensor
) -> None:
    (n_rows, n_ids), (_, length, width) = tile.ids.shape, tile.logits.shape
    n_scored = upstream.shape[1] - 1
    slopes = None if transform.inv_softcap is None else picked.new_empty((n_rows, n_scored))
    order = None if n_scored == 1 else tile.ids[:, :n_scored].argsort(dim=1, stable=True).contiguous()
    tensors = (*row_arguments(tile.logits), *row_arguments(out), tile.ids, totals, picked, upstream, slopes, order)
    sizes = (length, width, n_ids, n_scored, tile.offset)
    launch(_gradient_kernel, (n_rows,), out.device, *tensors, *sizes, *transform_arguments(transform), **row_options())
