"""The steps on one chunk of a head's rows and one tile of its columns, which both kinds of backward share."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels import backends
from rlkernels.backends.vocab_interface import IGNORED_ID, Tile, Transform
from rlkernels.ops.head import scoring
from rlkernels.ops.head.head import Gradients, Head, HeadOptions
from rlkernels.ops.head.head_products import Products
from rlkernels.ops.head.scoring import Scored
from rlkernels.ops.head.tiling import plan_tiles
from rlkernels.ops.head.transform import check_gains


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
    def __init__(self, head: Head, options: HeadOptions, keep_logits: bool = False) -> None:
        self.head, self.options = head, options
        self.kernels = backends.select(options.backend, head.hidden)
        self.products = Products(options.precision, head.hidden.device, self.kernels.empty, rescaled=keep_logits)
        self.tiling = plan_tiles(head, options, self.products, keep_logits)
        (n_columns, self.width), step, shard = head.weight.shape, self.tiling.columns, options.shard
        self.tiles = [slice(start, min(start + step, n_columns)) for start in range(0, n_columns, step)]
        self._offset: int = shard.offset if shard else 0
        self._vocab_size: int = shard.vocab_size if shard else n_columns
        self._loaded: tuple[Chunk, Tensor] | None = None

    def check_rows(self) -> None:
        scoring.check_id_range(self.head.ids, self._vocab_size, self.options.extra_name)
        check_gains(self.options.transform, self.head.ids)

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
            tile = Tile(logits[None], ids, self._offset + columns.start)
            self.kernels.scan_logits(tile, transform, entropy, partials[index], scored.picked)
        if self.tiles:
            self.kernels.merge_partials(partials, scored.picked, ids, self._vocab_size, transform.gain, scored.scores)
        return scored

    def row_state(self, rows: Tensor, totals: Tensor, picked: Tensor, upstream: Tensor) -> RowState:
        """`totals` and `picked` are those of all rows, and `upstream` is that of `rows`."""
        return RowState(self.head.ids[rows], self.options.transform.of_rows(rows), totals[rows], picked[rows], upstream)

    def add_gradients(
        self,
        logits: Tensor,
        columns: slice,
        state: RowState,
        hidden: Tensor,
        weight: Tensor | None,
        sums: Gradients,
        first_chunk: bool,
        factor: Tensor | None = None,
    ) -> None:
        """Adds one tile's part to each of `sums`, and may overwrite `logits`.

        The first tile starts the hidden states' sum, and the `first_chunk` those of the parameters. `factor` multiplies
        the parameters' parts.
        """
        products, tile = self.products, Tile(logits[None], state.ids, self._offset + columns.start)
        gradient = products.gradient_buffer(logits)
        self.kernels.logits_gradient(tile, state.transform, state.totals, state.picked, state.upstream, gradient[None])
        if sums.hidden is not None and weight is not None:
            products.accumulate(sums.hidden, gradient, weight, first=columns.start == 0)
        if sums.weight is not None:
            products.accumulate(sums.weight, gradient.T, hidden, first_chunk, factor)
        if sums.bias is not None:
            part = gradient.sum(0, dtype=products.sum_dtype)
            (sums.bias.copy_ if first_chunk else sums.bias.add_)(part if factor is None else part * factor)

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
