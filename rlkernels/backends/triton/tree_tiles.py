"""Tiles of attention's heads, their products, and the sizes that fit each card.

A head of up to `Tiles.columns` is loaded once and held. A wider one is read in steps for each product, and each program
computes one slice of its columns, so that registers and shared memory do not grow with the width.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlkernels.backends.tree_interface import LARGEST_HEAD
from rlkernels.backends.triton.dtypes import widen
from rlkernels.backends.triton.fast import narrow
from rlkernels.backends.triton.launch import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
_SHORTEST_PRODUCT = 16
_STEP_BYTES = 128  # a line of the cache


class Heads(NamedTuple):
    """`[nodes, heads, width]`. Triton specializes on strides that are multiples of 16, which allow wide loads."""

    ptr: tl.tensor
    node_stride: tl.tensor
    head_stride: tl.tensor


class Width(NamedTuple):
    total: tl.constexpr
    columns: tl.constexpr  # of a tile
    step: tl.constexpr  # of a product, if the head is wider than a tile
    precision: tl.constexpr


class Shape(NamedTuple):
    """All that a kernel is compiled for. Triton 3.6 needs each member to be a constexpr, and not the tuple."""

    queries: tl.constexpr
    keys: tl.constexpr
    group: tl.constexpr  # query heads for each key head
    masked_stages: tl.constexpr  # of the pipeline over masked tiles, which need shared memory for a second copy
    key: Width
    value: Width


class Tiles(NamedTuple):
    queries: int
    keys: int
    columns: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


class KernelTiles(NamedTuple):
    output: Tiles
    query_gradient: Tiles
    key_gradient: Tiles


# By the bytes of an element, and then the widest head. No card has timed these: they were chosen to keep the sums
# in registers and to fit the smallest shared memory, which is 99 KB on NVIDIA and 64 KB on AMD.
_NVIDIA_TILES = {
    2: {
        128: KernelTiles(Tiles(128, 64, 128, 8, 3), Tiles(128, 32, 128, 8, 3), Tiles(32, 128, 128, 8, 3)),
        LARGEST_HEAD: KernelTiles(Tiles(64, 32, 256, 8, 2), Tiles(32, 32, 256, 8, 2), Tiles(32, 32, 256, 8, 2)),
    },
    4: {
        64: KernelTiles(Tiles(64, 32, 64, 4, 1), Tiles(64, 32, 64, 4, 1), Tiles(32, 32, 64, 4, 1)),
        LARGEST_HEAD: KernelTiles(Tiles(32, 32, 128, 8, 1), Tiles(32, 16, 128, 8, 1), Tiles(16, 32, 128, 8, 1)),
    },
}
# With four warps, each has 512 registers.
_AMD_TILES = {
    2: {
        128: KernelTiles(Tiles(128, 32, 128, 4, 1), Tiles(128, 32, 128, 4, 1), Tiles(32, 64, 128, 4, 1)),
        LARGEST_HEAD: KernelTiles(Tiles(64, 16, 256, 4, 1), Tiles(64, 16, 256, 4, 1), Tiles(16, 32, 256, 4, 1)),
    },
    4: {LARGEST_HEAD: KernelTiles(Tiles(64, 16, 128, 4, 1), Tiles(64, 16, 128, 4, 1), Tiles(16, 64, 128, 4, 1))},
}


def choose_tiles(query: Tensor, value: Tensor) -> KernelTiles:
    by_width = (_AMD_TILES if torch.version.hip else _NVIDIA_TILES)[query.itemsize]
    return next(tiles for widest, tiles in by_width.items() if max(query.shape[2], value.shape[2]) <= widest)


def shape_of(query: Tensor, value: Tensor, tiles: Tiles) -> Shape:
    # NVIDIA's tensor cores reach the accuracy of float32 in three products, as in torch's own attention.
    precision = "tf32x3" if query.dtype is torch.float32 and not torch.version.hip else "ieee"

    def width(total: int) -> Width:
        columns = min(max(1 << (total - 1).bit_length(), _SHORTEST_PRODUCT), tiles.columns)
        return Width(*map(tl.constexpr, (total, columns, min(columns, _STEP_BYTES // query.itemsize), precision)))

    sizes = map(tl.constexpr, (tiles.queries, tiles.keys, query.shape[1] // value.shape[1], min(tiles.stages, 2)))
    return Shape._make((*sizes, width(query.shape[2]), width(value.shape[2])))


@triton.jit
def locate(heads: Heads, head: tl.tensor, first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """`[ROWS, 1]` pointers to a head of the nodes from `first` on."""
    ptr = heads.ptr + tl.cast(head, tl.int64) * heads.head_stride + tl.cast(first, tl.int64) * heads.node_stride
    return ptr + tl.arange(0, ROWS).to(tl.int64)[:, None] * heads.node_stride


@triton.jit
def load(
    rows: tl.tensor, present: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr, TOTAL: tl.constexpr
) -> tl.tensor:
    columns, mask = first + tl.arange(0, COLUMNS)[None, :], present[:, None]
    if TOTAL % COLUMNS:
        mask &= columns < TOTAL
    return tl.load(rows + columns, mask=mask, other=0)


@triton.jit
def hold(rows: tl.tensor, present: tl.tensor, width: Width) -> tl.tensor:
    """An operand of `products` and `add_weighted`: the values themselves if they fit a tile, or else where they are."""
    return load(rows, present, 0, width.columns, width.total) if width.total <= width.columns else (rows, present)


@triton.jit
def _own_slice(held: tl.tensor, width: Width) -> tl.tensor:
    """The columns that this program computes with. Beyond the last slice it repeats that one, and stores nothing."""
    if width.total <= width.columns:
        tile = held
    else:
        first = tl.minimum(tl.program_id(1), (width.total - 1) // width.columns) * width.columns
        tile = load(held[0], held[1], first, width.columns, width.total)
    return tile


@triton.jit
def store_slice(rows: tl.tensor, present: tl.tensor, tile: tl.tensor, width: Width) -> None:
    columns = tl.program_id(1) * width.columns + tl.arange(0, width.columns)[None, :]
    tl.store(rows + columns, narrow(tile, rows.dtype.element_ty), mask=present[:, None] & (columns < width.total))


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, width: Width) -> tl.tensor:
    if _INTERPRETED:  # which multiplies the bits of bfloat16 as integers
        left, right = widen(left), widen(right)
    return tl.dot(left, right, total, input_precision=width.precision)


@triton.jit
def products(left: tl.tensor, right: tl.tensor, width: Width) -> tl.tensor:
    """Of each row of `left` with each row of `right`, over the whole head, in float32."""
    if width.total <= width.columns:
        total = _dot(left, tl.trans(right), None, width)
    else:
        total = tl.zeros((left[0].shape[0], right[0].shape[0]), tl.float32)
        for first in range(0, width.total, width.step):
            left_part = load(left[0], left[1], first, width.step, width.total)
            right_part = load(right[0], right[1], first, width.step, width.total)
            total = _dot(left_part, tl.trans(right_part), total, width)
    return total


@triton.jit
def add_weighted(total: tl.tensor, weights: tl.tensor, held: tl.tensor, visible: tl.tensor, width: Width) -> tl.tensor:
    """`total + weights @ held` over the `visible` pairs, or all for None. The weights are rounded to `held`'s dtype."""
    tile = _own_slice(held, width)
    if visible is not None:
        # A weight of 0 would not hide a row that is not finite. So its NaN moves to the weights, which can be masked.
        zero_or_nan = tl.sum(widen(tile) * 0, axis=1)
        tile = tl.where(zero_or_nan[:, None] == 0, tile, tl.zeros_like(tile))
        weights = tl.where(visible, weights + zero_or_nan[None, :], 0.0)
    return _dot(narrow(weights, tile.dtype), tile, total, width)
