"""Exact order statistics by radix selection, with no host sync.

Non-negative floats order as their bits do. Each pass counts one byte of the keys that share a target's higher bytes.
Integer atomics make the counts independent of the order in which programs run.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlkernels.backends.triton.exact import EXACT
from rlkernels.backends.triton.launch import launch, unspecialized_jit

_PASSES, _BINS, _KEYS_A_TURN = 4, 256, 4096
# Enough to fill any card, and few enough that the closing atomics stay a small share of the work.
_MAX_PROGRAMS_A_TARGET = 512

PASSES, BINS, KEYS_A_TURN = tl.constexpr(_PASSES), tl.constexpr(_BINS), tl.constexpr(_KEYS_A_TURN)


@triton.jit
def _n_finite(totals_ptr: tl.tensor) -> tl.tensor:
    return tl.load(totals_ptr) - tl.load(totals_ptr + 1)


@triton.jit
def _histogram(counts_ptr: tl.tensor, target: tl.tensor, PASS: tl.constexpr) -> tl.tensor:
    """In the first pass no byte is known yet, so every target shares one histogram."""
    return counts_ptr + (0 if PASS == 0 else target * PASSES + PASS) * BINS + tl.arange(0, BINS)


@triton.jit
def _known_bytes(
    counts_ptr: tl.tensor, totals_ptr: tl.tensor, levels_ptr: tl.tensor, target: tl.tensor, DONE: tl.constexpr
) -> tl.tensor:
    """The top DONE bytes of a target. Targets 2i and 2i + 1 are the floor and the ceiling of the rank of level i.

    Every program works this out for itself from the finished histograms, which saves a launch a pass.
    """
    position = tl.load(levels_ptr + target // 2) * tl.maximum(_n_finite(totals_ptr) - 1.0, 0.0)
    rank = position.to(tl.int64)
    rank += ((target % 2 == 1) & (rank.to(tl.float64) < position)).to(tl.int64)
    known = tl.zeros((), tl.int32)
    for earlier in tl.static_range(DONE):
        counts = tl.load(_histogram(counts_ptr, target, earlier))
        below = tl.cumsum(counts, axis=0) <= rank
        rank -= tl.sum(tl.where(below, counts, 0))
        known = (known << 8) | tl.sum(below.to(tl.int32))
    return known


@unspecialized_jit
def _count_kernel(
    magnitudes_ptr: tl.tensor,
    n_keys: tl.int64,
    counts_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    PASS: tl.constexpr,
) -> None:
    target = tl.program_id(0)
    known = _known_bytes(counts_ptr, totals_ptr, levels_ptr, target, PASS)
    counts = tl.zeros((BINS,), tl.int64)
    first = tl.program_id(1).to(tl.int64) * KEYS_A_TURN
    while first < n_keys:
        index = first + tl.arange(0, KEYS_A_TURN)
        keys = tl.load(magnitudes_ptr + index, mask=index < n_keys, other=0).to(tl.int32, bitcast=True)
        leading = keys >> (8 * (PASSES - 1 - PASS))
        matches = (index < n_keys) & ((leading >> 8) == known)
        counts += tl.histogram(leading & (BINS - 1), BINS, mask=matches)
        first += tl.num_programs(1) * KEYS_A_TURN
    tl.atomic_add(_histogram(counts_ptr, target, PASS), counts, mask=counts > 0, sem="relaxed")


@unspecialized_jit
def _read_off_kernel(counts_ptr: tl.tensor, totals_ptr: tl.tensor, levels_ptr: tl.tensor, out_ptr: tl.tensor) -> None:
    target = tl.program_id(0)
    value = _known_bytes(counts_ptr, totals_ptr, levels_ptr, target, PASSES).to(tl.float32, bitcast=True)
    tl.store(out_ptr + target, tl.where(_n_finite(totals_ptr) > 0, value, 0.0).to(tl.float64))


def order_statistics(magnitudes: Sequence[Tensor], totals: Tensor, quantiles: Sequence[float]) -> Tensor:
    device, n_targets = totals.device, 2 * len(quantiles)
    # A copy from pinned memory does not wait for the stream.
    levels = torch.tensor(quantiles, dtype=torch.float64, device="cpu", pin_memory=totals.is_cuda)
    shared = (
        torch.zeros((n_targets, _PASSES, _BINS), dtype=torch.int64, device=device),
        totals,
        levels.to(device, non_blocking=True),
    )
    for index in range(_PASSES):
        for keys in magnitudes:
            programs = min(triton.cdiv(keys.numel(), _KEYS_A_TURN), _MAX_PROGRAMS_A_TARGET)
            grid = (n_targets if index else min(n_targets, 1), programs)
            launch(_count_kernel, grid, device, keys, keys.numel(), *shared, PASS=index, **EXACT)
    out = totals.new_empty(n_targets)
    launch(_read_off_kernel, (n_targets,), device, *shared, out, **EXACT)
    return out
