"""Cuts a head's logits into tiles whose buffers fit a budget."""

from typing import NamedTuple

from rlkernels.ops.head.head import Head, HeadOptions
from rlkernels.ops.head.head_products import Products

ALIGNMENT = 64  # columns; keeps the rows of every tile aligned for vector loads and tensor cores
MOVED_SHARE = 16  # rows of kept logits move through a buffer of this fraction of their tile


class Limits(NamedTuple):
    """The most that is worth having, in any budget."""

    rows: int
    columns: int
    hidden_sums: int  # elements of the float32 gradient of the hidden states


# A CPU's tile is scanned while it is still in the cache. A GPU has no such cache, and pays for each further tile with a
# pass over a float32 sum, so only the budget holds its tiles back.
CPU_LIMITS = Limits(rows=4096, columns=2048, hidden_sums=24 * 2**20)
GPU_LIMITS = Limits(rows=8192, columns=2**18, hidden_sums=2**28)


class Tiling(NamedTuple):
    rows: int
    columns: int
    summed_rows: int  # how many hidden states have room for a float32 gradient at once


class _Footprint(NamedTuple):
    """Bytes of scratch for each row of a tile, each of its columns and each of its logits."""

    row: int
    column: int
    logit: float
    vocab_size: int

    def of(self, rows: int, columns: int) -> float:
        partials = 24 * -(-self.vocab_size // columns)
        return rows * (self.row + partials + columns * self.logit) + columns * self.column


def plan_tiles(head: Head, options: HeadOptions, products: Products, keep_logits: bool) -> Tiling:
    """With `keep_logits`, a chunk of rows holds its logits for the whole vocabulary. Ranks plan alike."""
    limits, budget = CPU_LIMITS if head.hidden.is_cpu else GPU_LIMITS, options.scratch_bytes
    footprint = _footprint(head, options, products, keep_logits)
    if (least := footprint.of(1, ALIGNMENT)) > budget:
        raise ValueError(f"scratch_bytes must be at least {int(least) + 1:,} for this head; got {budget:,}")

    # Rows come first, because each further chunk of them reads the weight again, and may add to its gradient.
    row_budget = budget if keep_logits else budget // 4
    rows = max(1, min(limits.rows, row_budget // footprint.row))
    tile_budget = budget // (4 if keep_logits else 2)
    columns = min(limits.columns, int(tile_budget / (footprint.column + rows * footprint.logit)))
    # A GPU multiplies an odd width slowly, so there the last few columns are left a tile of their own.
    columns = min(columns, footprint.vocab_size + (ALIGNMENT - 1 if head.hidden.is_cpu else 0))
    columns = max(ALIGNMENT, columns // ALIGNMENT * ALIGNMENT)
    while footprint.of(1, columns) > budget:
        columns -= ALIGNMENT
    per_row = footprint.of(1, columns) - footprint.of(0, columns)
    rows = min(rows, int((budget - footprint.of(0, columns)) // per_row))

    width = head.weight.shape[1]
    spare_rows = int(budget - footprint.of(rows, columns)) // (width * products.sum_dtype.itemsize)
    return Tiling(rows, columns, min(rows + spare_rows, limits.hidden_sums // width))


def _footprint(head: Head, options: HeadOptions, products: Products, keep_logits: bool) -> _Footprint:
    width, logits = head.weight.shape[1], options.precision.logits
    vocab_size = options.shard.widest if options.shard else len(head.weight)
    total, state = products.sum_dtype.itemsize, head.hidden.element_size()
    # A hidden state is gathered, converted, has its gradient added up, and has that rounded.
    row = width * (2 * state + products.conversion_bytes(head.hidden.dtype) + total + products.product_bytes)
    row += 64 * (head.ids.shape[1] + 3)
    column = width * (products.conversion_bytes(head.weight.dtype) + products.product_bytes) + 4 * total
    logit: float = sum(dtype.itemsize for dtype in {products.logits_product_dtype, products.dtype} - {logits})
    if head.bias is not None and head.hidden.is_cpu and products.dtype is not products.sum_dtype:
        logit += total  # torch widens a copy in order to add it up
    if keep_logits:
        return _Footprint(row + vocab_size * logits.itemsize, column, logit + logits.itemsize / MOVED_SHARE, vocab_size)
    return _Footprint(row, column + width * total, logit + logits.itemsize, vocab_size)
