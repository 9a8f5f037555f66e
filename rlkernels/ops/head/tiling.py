"""Cuts a head's logits into chunks of rows and tiles of columns whose buffers fit a budget, and scores them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels import backends
from rlkernels.backends.vocab_interface import IGNORED_ID, Tile, Transform, VocabBackend
from rlkernels.ops.head import scoring
from rlkernels.ops.head.head import Head, HeadOptions
from rlkernels.ops.head.products import Products
from rlkernels.ops.head.scoring import Scored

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


class Chunk(NamedTuple):
    """The rows of one tile."""

    rows: Tensor
    unwanted: Tensor | None  # [rows, 1]; only where such rows could not be left out


class RowState(NamedTuple):
    """What the gradient of a chunk's logits needs besides them."""

    ids: Tensor
    transform: Transform
    totals: Tensor
    picked: Tensor
    upstream: Tensor


class TiledHead:
    """The steps on one chunk of a head's rows and one tile of its columns. `tile_heads` makes it."""

    def __init__(
        self, head: Head, options: HeadOptions, kernels: VocabBackend, products: Products, tiling: Tiling
    ) -> None:
        self.head, self.options, self.kernels, self.products, self.tiling = head, options, kernels, products, tiling
        (n_columns, self.width), step, shard = head.weight.shape, tiling.columns, options.shard
        self.tiles = [slice(start, min(start + step, n_columns)) for start in range(0, n_columns, step)]
        self.kept: list[Tensor] = []  # the logits of each tile, from the last `score_and_keep`
        self._offset: int = shard.offset if shard else 0
        self._vocab_size: int = shard.vocab_size if shard else n_columns
        self._loaded: tuple[Chunk, Tensor] | None = None

    def check_rows(self) -> None:
        scoring.check_rows(self.head.ids, self.options.transform, self._vocab_size, self.options.extra_name)

    def live(self) -> Tensor:
        return self.head.ids[:, 0] != IGNORED_ID

    def rows_to_multiply(self, wanted: Tensor) -> Tensor:
        """`nonzero` makes the host wait for a GPU, since it needs the count."""
        return torch.arange(len(wanted), device=wanted.device) if self.options.sync_free else wanted.nonzero()[:, 0]

    def chunks(self, rows: Tensor, wanted: Tensor) -> list[Chunk]:
        """Of equal size, since a product of a few leftover rows would read the whole weight for little work."""
        parts = rows.tensor_split(-(-len(rows) // self.tiling.rows)) if len(rows) else ()
        return [Chunk(part, ~wanted[part, None] if self.options.sync_free else None) for part in parts]

    def zero_scores(self) -> Scored:
        scored = scoring.empty_scored(self.head.ids, self.head.hidden, self.options.entropy)
        for output in scored.scores:
            output.zero_()
        return scored

    def score(self, chunk: Chunk, kept: Sequence[Tensor] | None = None) -> Scored:
        """Over this rank's columns. `kept` has room for the logits of each tile."""
        ids, hidden, entropy = self.head.ids[chunk.rows], self.hidden(chunk), self.options.entropy
        transform = self.options.transform.of_rows(chunk.rows)
        scored = scoring.empty_scored(ids, self.head.hidden, entropy)
        partials = self.products.buffer("partials", (len(self.tiles), *scored.totals.shape), torch.float64)
        for index, columns in enumerate(self.tiles):
            logits = self.products.logits(hidden, *self.parameters(columns), None if kept is None else kept[index])
            self.kernels.scan_logits(
                self.tile(logits, ids, columns), transform, entropy, partials[index], scored.picked
            )
        if self.tiles:
            self.kernels.merge_partials(
                partials, scored.picked, ids, self._vocab_size, transform.inv_temperature, scored.scores
            )
        return scored

    def room_for_logits(self, n_rows: int) -> Tensor:
        return self.products.buffer("kept", (n_rows * len(self.head.weight),), self.options.precision.logits)

    def score_and_keep(self, chunk: Chunk) -> Scored:
        """Over the whole vocabulary. Each kept tile is contiguous, so that a CPU finds it in the cache."""
        rows, n_rows, shard = chunk.rows, len(chunk.rows), self.options.shard
        room = self.room_for_logits(n_rows)
        self.kept = [room[n_rows * tile.start : n_rows * tile.stop].view(n_rows, -1) for tile in self.tiles]
        scored = self.score(chunk, self.kept)
        if shard is None:
            return scored
        return shard.merged(scored, self.head.ids[rows], self.options.transform.of_rows(rows), self.kernels)

    def tile(self, logits: Tensor, ids: Tensor, columns: slice) -> Tile:
        return Tile(logits[None], ids, self._offset + columns.start)

    def row_state(self, rows: Tensor, totals: Tensor, picked: Tensor, upstream: Tensor) -> RowState:
        """`totals` and `picked` are those of all rows, and `upstream` is that of `rows`."""
        return RowState(self.head.ids[rows], self.options.transform.of_rows(rows), totals[rows], picked[rows], upstream)

    def write_gradient(self, state: RowState, columns: slice, logits: Tensor, out: Tensor) -> None:
        """The gradient of a tile's logits. `out` may be `logits`."""
        tile = self.tile(logits, state.ids, columns)
        self.kernels.logits_gradient(tile, state.transform, state.totals, state.picked, state.upstream, out[None])

    def hidden(self, chunk: Chunk) -> Tensor:
        """Lasts until the call for another chunk."""
        if self._loaded is None or self._loaded[0] is not chunk:
            self._loaded = None
            states = self.head.hidden
            batch, length, _ = states.shape
            if batch == 1 or states.stride(0) == length * states.stride(1):
                hidden = states.flatten(0, 1).index_select(0, chunk.rows)
            else:
                hidden = states[chunk.rows // length, chunk.rows % length]
            if chunk.unwanted is not None:
                # A NaN here would survive its product with a zero gradient.
                hidden.masked_fill_(chunk.unwanted, 0)
            self._loaded = chunk, self.products.operand("hidden", hidden)
        return self._loaded[1]

    def parameters(self, columns: slice) -> tuple[Tensor, Tensor | None]:
        weight, bias, operand = self.head.weight, self.head.bias, self.products.operand
        return operand("weight", weight[columns]), None if bias is None else operand("bias", bias[columns])


def scatter_scores(whole: Scored, rows: Tensor, part: Scored) -> None:
    for target, source in zip(whole, part, strict=True):
        if target.numel():
            target.index_copy_(0, rows, source)


def tile_heads(*heads: tuple[Head, HeadOptions], keep_logits: bool) -> list[TiledHead]:
    """Heads over the same rows and vocabulary get the same tiles, and share the budget of the first.

    With `keep_logits`, a chunk of rows holds its logits for the whole vocabulary. Ranks plan alike.
    """
    first, first_options = heads[0]
    kernels = backends.select(first_options.backend, first.hidden)
    parts = [
        (head, options, Products(options.precision, head.hidden.device, kernels.empty, rescaled=keep_logits))
        for head, options in heads
    ]
    footprints = [_footprint(*part, keep_logits) for part in parts]
    tiling = _plan(*parts[0], _Footprint._make(map(sum, zip(*footprints, strict=True))), keep_logits)
    return [TiledHead(head, options, kernels, products, tiling) for head, options, products in parts]


class _Footprint(NamedTuple):
    """Bytes of scratch for each row of a tile, each of its columns, each of its logits, and each partial of a row."""

    row: int
    column: int
    logit: float
    partial: int = 24


def _plan(head: Head, options: HeadOptions, products: Products, footprint: _Footprint, keep_logits: bool) -> Tiling:
    limits, budget = CPU_LIMITS if head.hidden.is_cpu else GPU_LIMITS, options.scratch_bytes
    vocab_size = _widest_shard(head, options)

    def scratch(rows: int, columns: int) -> float:
        partials = footprint.partial * -(-vocab_size // columns)
        return rows * (footprint.row + partials + columns * footprint.logit) + columns * footprint.column

    if (least := scratch(1, ALIGNMENT)) > budget:
        raise ValueError(f"scratch_bytes must be at least {int(least) + 1:,} for this head; got {budget:,}")

    # Rows come first, because each further chunk of them reads the weight again, and may add to its gradient.
    row_budget = budget if keep_logits else budget // 4
    rows = max(1, min(limits.rows, row_budget // footprint.row))
    tile_budget = budget // (4 if keep_logits else 2)
    columns = min(limits.columns, int(tile_budget / (footprint.column + rows * footprint.logit)))
    # A GPU multiplies an odd width slowly, so there the last few columns are left a tile of their own.
    columns = min(columns, vocab_size + (ALIGNMENT - 1 if head.hidden.is_cpu else 0))
    columns = max(ALIGNMENT, columns // ALIGNMENT * ALIGNMENT)
    while scratch(1, columns) > budget:
        columns -= ALIGNMENT
    per_row = scratch(1, columns) - scratch(0, columns)
    rows = min(rows, int((budget - scratch(0, columns)) // per_row))

    width = head.weight.shape[1]
    spare_rows = int(budget - scratch(rows, columns)) // (width * products.sum_dtype.itemsize)
    return Tiling(rows, columns, min(rows + spare_rows, limits.hidden_sums // width))


def _footprint(head: Head, options: HeadOptions, products: Products, keep_logits: bool) -> _Footprint:
    width, logits = head.weight.shape[1], options.precision.logits
    total, state = products.sum_dtype.itemsize, head.hidden.element_size()
    # A hidden state is gathered, converted, has its gradient added up, and has that rounded.
    row = width * (2 * state + products.conversion_bytes(head.hidden.dtype) + total + products.product_bytes)
    row += 64 * (head.ids.shape[1] + 3)
    column = width * (products.conversion_bytes(head.weight.dtype) + products.product_bytes) + 4 * total
    logit: float = sum(dtype.itemsize for dtype in {products.logits_product_dtype, products.dtype} - {logits})
    if head.bias is not None and head.hidden.is_cpu and products.dtype is not products.sum_dtype:
        logit += total  # torch widens a copy in order to add it up
    if keep_logits:
        kept = _widest_shard(head, options) * logits.itemsize
        return _Footprint(row + kept, column, logit + logits.itemsize / MOVED_SHARE)
    return _Footprint(row, column + width * total, logit + logits.itemsize)


def _widest_shard(head: Head, options: HeadOptions) -> int:
    return options.shard.widest if options.shard else len(head.weight)
