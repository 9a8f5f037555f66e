"""The forward of the vocabulary ops: a partial for each row of a tile, then their merge into scores."""

import triton
import triton.language as tl
from torch import Tensor

from rlkernels.backends.triton.exact import INFINITY, nan
from rlkernels.backends.triton.fast import LN_2, LOG2_E, exponent
from rlkernels.backends.triton.launch import cdiv, launch, register_limit, run_time_range, unspecialized_jit
from rlkernels.backends.triton.vocab_rows import (
    ID_BLOCK,
    IGNORED,
    RUN,
    RUNS,
    STEP,
    UNSPECIALIZED,
    load_y,
    row_arguments,
    row_options,
    row_start,
    temperature_arguments,
    transform_arguments,
)
from rlkernels.backends.vocab_interface import RowScores, Tile, Transform

_MERGED_ROWS = tl.constexpr(128)


@triton.jit
def _finite_or_zero(peak: tl.tensor) -> tl.tensor:
    return tl.where(peak == -INFINITY, 0.0, peak)


@triton.jit
def _rebased(mass: tl.tensor, moment: tl.tensor, shift: tl.tensor) -> tl.tuple:
    """The sums as seen from a peak that is higher by −shift, in base 2."""
    scale = tl.exp2(shift)
    return mass * scale, tl.fma(shift, mass, moment) * scale


@triton.jit
def _add_step(
    y: tl.tensor, peaks: tl.tensor, mass: tl.tensor, moment: tl.tensor, rate: tl.tensor, BOUND: tl.constexpr
) -> tl.tuple:
    """Without BOUND, a y of −inf spoils the moment."""
    raised = tl.maximum(peaks, tl.max(y, axis=1, keep_dims=True))
    origin = _finite_or_zero(raised)
    mass, moment = _rebased(mass, moment, exponent(peaks - origin, rate))
    z = exponent(y - origin, rate) if BOUND else (y - origin) * rate
    weights = tl.exp2(z)
    return raised, mass + weights, tl.fma(weights, z, moment)


@triton.jit
def _total(sums: tl.tensor) -> tl.tensor:
    """tl.sum's order follows the layout, and so the alignment. Pairs have one sum, and float64 hides the rest."""
    for _ in tl.static_range(3):
        sums = tl.sum(tl.reshape(sums, (RUNS, sums.shape[1] // 2, 2)), axis=2)
    return tl.sum(sums.to(tl.float64))


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "partial_ptr"])
def _scan_kernel(
    logits_ptr: tl.tensor,
    batch_stride: tl.int64,
    token_stride: tl.int64,
    ids_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    picked_ptr: tl.tensor,
    length: tl.int64,
    width: tl.tensor,
    n_ids: tl.tensor,
    offset: tl.int64,
    inv_temperature: tl.float64,
    inv_temperature_ptr: tl.tensor,
    inv_temperature_stride: tl.int64,
    inv_softcap: tl.tensor,
    inv_softcap_ptr: tl.tensor,
    WITH_MOMENT: tl.constexpr,
    WIDE_LOADS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if inv_temperature_ptr is not None:
        inv_temperature = tl.load(inv_temperature_ptr + row * inv_temperature_stride)
    if inv_softcap_ptr is not None:
        inv_softcap = tl.load(inv_softcap_ptr).to(tl.float32)
    ids_ptr += row * n_ids
    if tl.load(ids_ptr) == IGNORED:
        return
    logits_ptr = row_start(logits_ptr, row, length, batch_stride, token_stride)
    rate = (tl.full((), inv_temperature, tl.float64) * LOG2_E).to(tl.float32)

    # Each run keeps its own peak, and lies within one thread, so the loop has no exchange between threads.
    if WIDE_LOADS:
        lanes = tl.arange(0, RUNS)[:, None] * RUN + tl.arange(0, RUN)[None, :]
    else:
        lanes = tl.arange(0, RUNS)[:, None] + tl.arange(0, RUN)[None, :] * RUNS
    peaks = tl.full((RUNS, 1), -INFINITY, tl.float32)
    mass = tl.zeros((RUNS, RUN), tl.float32)
    moment = tl.zeros((RUNS, RUN), tl.float32)
    whole = width - width % STEP
    for start in run_time_range(0, whole, STEP):
        y = load_y(logits_ptr + start + lanes, None, inv_softcap)
        peaks, mass, moment = _add_step(y, peaks, mass, moment, rate, WITH_MOMENT and inv_softcap is None)
    if whole < width:
        inside = lanes < width - whole
        y = tl.where(inside, load_y(logits_ptr + whole + lanes, inside, inv_softcap), -INFINITY)
        peaks, mass, moment = _add_step(y, peaks, mass, moment, rate, WITH_MOMENT)

    peak = tl.max(peaks)
    mass, moment = _rebased(mass, moment, exponent(peaks - _finite_or_zero(peak), rate))
    tl.store(partial_ptr + 3 * row, peak.to(tl.float64))
    tl.store(partial_ptr + 3 * row + 1, _total(mass))
    tl.store(partial_ptr + 3 * row + 2, _total(moment) * LN_2 if WITH_MOMENT else 0.0)

    for first in run_time_range(0, n_ids, ID_BLOCK):
        slots = first + tl.arange(0, ID_BLOCK)
        wanted = tl.load(ids_ptr + slots, mask=slots < n_ids, other=IGNORED) - offset
        inside = (wanted >= 0) & (wanted < width)
        tl.store(
            picked_ptr + row * n_ids + slots, load_y(logits_ptr + wanted, inside, inv_softcap).to(tl.float64), inside
        )


@unspecialized_jit
def _merge_kernel(
    partials_ptr: tl.tensor,
    picked_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    entropy_ptr: tl.tensor,
    extra_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    n_tiles: tl.int64,
    n_rows: tl.int64,
    n_ids: tl.int64,
    vocab_size: tl.int64,
    inv_temperature: tl.float64,
    inv_temperature_ptr: tl.tensor,
    inv_temperature_stride: tl.int64,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * _MERGED_ROWS + tl.arange(0, _MERGED_ROWS)
    present = rows < n_rows
    live = tl.load(ids_ptr + rows * n_ids, mask=present, other=IGNORED) != IGNORED
    if inv_temperature_ptr is None:
        factor = tl.full((), inv_temperature, tl.float64)
    else:
        factor = tl.load(inv_temperature_ptr + rows * inv_temperature_stride, mask=live, other=1.0)

    peak = tl.full((_MERGED_ROWS,), -INFINITY, tl.float64)
    for tile in run_time_range(n_tiles):
        peak = tl.maximum(peak, tl.load(partials_ptr + 3 * (tile * n_rows + rows), mask=live, other=0))
    mass = tl.zeros((_MERGED_ROWS,), tl.float64)
    moment = tl.zeros((_MERGED_ROWS,), tl.float64)
    for tile in run_time_range(n_tiles):
        partial_ptr = partials_ptr + 3 * (tile * n_rows + rows)
        tile_peak = tl.load(partial_ptr, mask=live, other=0)
        tile_mass = tl.load(partial_ptr + 1, mask=live, other=0)
        shift = tl.where(tile_peak == -INFINITY, 0.0, factor * (tile_peak - peak))
        mass += tl.exp(shift) * tile_mass
        moment += tl.exp(shift) * (tl.load(partial_ptr + 2, mask=live, other=0) + shift * tile_mass)
    for slot in run_time_range(n_ids):
        ids = tl.load(ids_ptr + rows * n_ids + slot, mask=live, other=IGNORED)
        mass = tl.where((ids == IGNORED) | ((ids >= 0) & (ids < vocab_size)), mass, nan())

    tl.store(totals_ptr + 3 * rows, peak, mask=present)
    tl.store(totals_ptr + 3 * rows + 1, mass, mask=present)
    tl.store(totals_ptr + 3 * rows + 2, moment, mask=present)
    log_mass = tl.log(mass)
    if entropy_ptr is not None:
        tl.store(entropy_ptr + rows, tl.where(live, log_mass - moment / mass, 0.0).to(tl.float32), mask=present)
    for slot in run_time_range(n_ids):
        scored = tl.load(ids_ptr + rows * n_ids + slot, mask=live, other=IGNORED) != IGNORED
        y = tl.load(picked_ptr + rows * n_ids + slot, mask=scored, other=0)
        scores = tl.where(scored, factor * (y - peak) - log_mass, 0.0).to(tl.float32)
        tl.store(logprobs_ptr + rows, scores, mask=present & (slot == 0))
        if extra_ptr is not None:
            tl.store(extra_ptr + rows * (n_ids - 1) + (slot - 1), scores, mask=present & (slot > 0))


def scan_logits(tile: Tile, transform: Transform, with_moment: bool, partial: Tensor, picked: Tensor) -> None:
    (n_rows, n_ids), (_, length, width) = tile.ids.shape, tile.logits.shape
    tensors = (*row_arguments(tile.logits), tile.ids, partial, picked)
    sizes = (length, width, n_ids, tile.offset)
    launch(
        _scan_kernel,
        (n_rows,),
        picked.device,
        *tensors,
        *sizes,
        *transform_arguments(transform),
        with_moment,
        # This orders the sums, so it follows the width alone: a row's address changes from batch to batch.
        width % 16 == 0,
        **row_options(),
    )


def merge_partials(
    partials: Tensor, picked: Tensor, ids: Tensor, vocab_size: int, inv_temperature: float | Tensor, out: RowScores
) -> None:
    outputs = (output if output.numel() else None for output in out)
    grid = (cdiv(ids.shape[0], _MERGED_ROWS.value),)
    sizes = (partials.shape[0], *ids.shape, vocab_size)
    launch(
        _merge_kernel,
        grid,
        ids.device,
        partials,
        picked,
        ids,
        *outputs,
        *sizes,
        *temperature_arguments(inv_temperature),
        enable_fp_fusion=False,
        **register_limit(64),
    )
