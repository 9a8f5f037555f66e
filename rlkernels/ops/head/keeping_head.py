"""A head that takes the loss while it has the logits, and their gradients at once: three products, not four.

It scores a chunk of rows and keeps their logits. The loss then says which of those rows have a gradient; that gradient
replaces their logits and is multiplied. The per-token kernels are a millionth of this work, so each chunk simply runs
them on the whole batch, where a token that has no score yet affects no other sequence.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels.backends.interface import LossOutput
from rlkernels.ops.distributed import collectives
from rlkernels.ops.head import scoring
from rlkernels.ops.head.head import Gradients, Head, HeadOptions, Needed
from rlkernels.ops.head.loss import HeadLoss
from rlkernels.ops.head.tiled_head import Chunk, RowState, TiledHead, scatter_scores
from rlkernels.ops.head.tiling import MOVED_SHARE
from rlkernels.ops.tokens.policy_loss import run_loss

# float16 gradients are scaled up to this, since the loss scale arrives only in the backward. The entropy's gradient can
# be some tens of times its coefficient.
_FLOAT16_PEAK = 2.0**10


class Result(NamedTuple):
    loss: Tensor
    totals: Tensor
    logprobs: Tensor
    entropy: Tensor
    extra_logprobs: Tensor
    of_hidden: Tensor | None
    hidden_factors: Tensor | None  # [B, T, 1]; what each row of a float16 `of_hidden` was divided by
    of_weight: Tensor | None
    of_bias: Tensor | None


class _Order(NamedTuple):
    """Brings the rows that have a gradient to the front of a chunk, by moving the last of them into the gaps."""

    front: Tensor  # the row that ends up in each place
    gaps: Tensor
    moved: Tensor


class KeepingHead(TiledHead):
    """With `narrow_sums`, the parameters' gradients may come out in their own dtype, and not in float32."""

    def __init__(self, head: Head, options: HeadOptions, loss: HeadLoss, needed: Needed, narrow_sums: bool) -> None:
        super().__init__(head, options, keep_logits=True)
        self.check_rows()
        self._loss, self._scored = loss, self.zero_scores()
        self._top_terms = torch.zeros_like(self._scored.logprobs) if loss.has_top else None
        self._needed, self._narrow_sums, self._has_sums = needed, narrow_sums, False
        self._hidden_factors = None
        if needed.hidden and head.hidden.dtype is torch.float16:
            self._hidden_factors = self._scored.logprobs.new_zeros((*head.hidden.shape[:2], 1))

    def run(self, whole_sequences: bool) -> Result:
        groups = self._groups(whole_sequences)
        chunks = list(itertools.chain(*groups))
        out = self._empty_gradients(len(chunks))
        most_rows = max((len(chunk.rows) for chunk in chunks), default=0)
        room = self.products.buffer("kept", (most_rows * len(self.head.weight),), self.options.precision.logits)

        parts = self._evaluate() if not groups else []
        for group in groups:
            for chunk in group:
                kept = self._tiles_in(room, len(chunk.rows))
                self._score(chunk, kept)
            parts = self._evaluate()
            # Only a sequence that is longer than a chunk has more than one, and all but its last are computed again.
            for chunk in reversed(group):
                self._differentiate(chunk, self._upstream(parts, chunk.rows), kept if chunk is group[-1] else None, out)
        for gradient in (out.weight, out.bias):
            if gradient is not None and not self._has_sums:
                gradient.zero_()

        policy, *others = (part for part in parts if part is not None)
        loss, scored = sum((part.loss for part in others), policy.loss), self._scored
        scores = scored.logprobs, scored.entropy, scored.extra_logprobs
        return Result(loss, policy.totals, *scores, out.hidden, self._hidden_factors, out.weight, out.bias)

    def _groups(self, whole_sequences: bool) -> list[list[Chunk]]:
        """The chunks that must all be scored before the gradient of any of them is known."""
        live = self.live()
        rows = self.rows_to_multiply(live)
        if not whole_sequences or not len(rows):
            return [[chunk] for chunk in self.chunks(rows, live)]
        cuts = [0]
        for start, end in itertools.pairwise(sorted({0, *self._sequence_starts(rows), len(rows)})):
            if end - cuts[-1] > self.tiling.rows and start > cuts[-1]:
                cuts.append(start)
        return [self.chunks(rows[start:end], live) for start, end in itertools.pairwise([*cuts, len(rows)])]

    def _sequence_starts(self, rows: Tensor) -> list[int]:
        """As places in `rows`."""
        tokens = self._loss.tokens
        n_tokens, length = tokens.logprobs.numel(), tokens.logprobs.shape[1]
        if self.options.sync_free:
            return list(range(0, n_tokens, length)) if tokens.cu_seqlens is None else []
        starts = torch.arange(0, n_tokens, length, device=rows.device)
        return torch.searchsorted(rows, starts if tokens.cu_seqlens is None else tokens.cu_seqlens.long()).tolist()

    def _empty_gradients(self, n_chunks: int) -> Gradients:
        (hidden, weight, bias, _), needed, products = self.head, self._needed, self.products

        def sum_for(parameter: Tensor) -> Tensor:
            dtype = products.dtype_of_sum(parameter.dtype, n_chunks) if self._narrow_sums else products.sum_dtype
            return self.kernels.empty(parameter.shape, dtype, parameter.device)

        return Gradients(
            self.kernels.empty(hidden.shape, hidden.dtype, hidden.device).zero_() if needed.hidden else None,
            sum_for(weight) if needed.weight else None,
            sum_for(bias) if needed.bias and bias is not None else None,
        )

    def _tiles_in(self, room: Tensor, n_rows: int) -> list[Tensor]:
        """Each tile is contiguous, so that a CPU's products and scans find it in the cache."""
        return [room[n_rows * tile.start : n_rows * tile.stop].view(n_rows, -1) for tile in self.tiles]

    def _score(self, chunk: Chunk, kept: list[Tensor]) -> None:
        scored, rows = self.score(chunk, kept), chunk.rows
        if shard := self.options.shard:
            scored = shard.merged(scored, self.head.ids[rows], self.options.transform.of_rows(rows), self.kernels)
        scatter_scores(self._scored, rows, scored)
        if self._top_terms is not None:
            self._top_terms[rows] = self._loss.top_terms(self._scored, rows)

    def _evaluate(self) -> list[LossOutput | None]:
        parts = self._loss.parts(self._scored, self._top_terms)
        return [None if part is None else run_loss(*part, True, self.options.backend) for part in parts]

    def _upstream(self, parts: list[LossOutput | None], rows: Tensor) -> Tensor:
        like = self._scored.logprobs
        of_logprobs, of_entropy, of_top_terms = (None if part is None else _gradient(part, rows) for part in parts)
        of_extra = None
        if of_top_terms is not None:
            of_extra = of_top_terms[:, None] * self._loss.centering_slopes(self._scored, rows)
        return scoring.pack_upstream(len(rows), like, of_logprobs, of_entropy, of_extra)

    def _differentiate(self, chunk: Chunk, upstream: Tensor, kept: list[Tensor] | None, out: Gradients) -> None:
        order = None if self.options.sync_free else _order((upstream != 0).any(1))
        if order is not None and len(order.front) < len(chunk.rows):
            chunk, upstream = Chunk(chunk.rows[order.front], None), upstream[order.front]
        n_rows, products = len(chunk.rows), self.products
        if not n_rows:
            return
        state, factor = self.row_state(chunk.rows, self._scored.totals, self._scored.picked, upstream), None
        if products.dtype is torch.float16:
            factor = _float16_factor(state)
            state = state._replace(upstream=upstream / factor)

        hidden, total = self.hidden(chunk), None
        if out.hidden is not None:
            total = products.buffer("hidden sum", (n_rows, self.width), products.sum_dtype)
        for index, columns in enumerate(self.tiles):
            weight, bias = self.parameters(columns) if kept is None or total is not None else (None, None)
            if kept is not None:
                logits = _reordered(kept[index], order)[:n_rows]
            else:
                assert weight is not None
                room = products.buffer("kept", (n_rows, len(weight)), self.options.precision.logits)
                logits = products.logits(hidden, weight, bias, room)
            sums = Gradients(total, *(None if whole is None else whole[columns] for whole in (out.weight, out.bias)))
            self.add_gradients(logits, columns, state, hidden, weight, sums, not self._has_sums, factor)
        self._has_sums = True
        if out.hidden is not None and total is not None:
            self._store_hidden(out.hidden, chunk.rows, total if factor is None else total.mul_(factor))

    def _store_hidden(self, of_hidden: Tensor, rows: Tensor, total: Tensor) -> None:
        if shard := self.options.shard:
            # The shards' parts largely cancel, so they are added up before they are rounded.
            collectives.all_sum(total if self.tiles else total.zero_(), shard.group)
        if self._hidden_factors is not None:
            peaks = torch.linalg.vector_norm(total, torch.inf, dim=1, keepdim=True)
            factors = (peaks / _FLOAT16_PEAK).clamp(min=1e-30)
            self._hidden_factors.view(-1, 1).index_copy_(0, rows, factors)
            total /= factors
        of_hidden.view(-1, self.width).index_copy_(0, rows, total.to(of_hidden.dtype))


def _gradient(part: LossOutput, rows: Tensor) -> Tensor:
    assert part.gradient is not None and part.denominator is not None
    unscaled = part.gradient.view(-1)[rows]
    return torch.where(unscaled == 0, 0, unscaled * part.denominator.reciprocal().to(unscaled.dtype))


def _order(wanted: Tensor) -> _Order:
    """The one wait for a GPU in a chunk."""
    on_host = wanted.cpu()
    count = int(on_host.sum())
    gaps, moved = (~on_host[:count]).nonzero()[:, 0], on_host[count:].nonzero()[:, 0] + count
    front = torch.arange(count, device="cpu").index_copy_(0, gaps, moved)
    return _Order(*torch.cat([front, gaps, moved]).to(wanted.device).split([count, len(gaps), len(moved)]))


def _reordered(logits: Tensor, order: _Order | None) -> Tensor:
    if order is not None and len(order.gaps):
        step = max(1, len(logits) // MOVED_SHARE)
        for gaps, moved in zip(order.gaps.split(step), order.moved.split(step), strict=True):
            logits.index_copy_(0, gaps, logits.index_select(0, moved))
    return logits


def _float16_factor(state: RowState) -> Tensor:
    """What a chunk's upstream is divided by, so that the gradient of its logits fills the range of float16."""
    gain, squash = state.transform
    bounds = state.upstream.abs().sum(1) * gain * (1.0 if squash is None else squash)
    return (bounds.nan_to_num(0.0, 0.0).max() / _FLOAT16_PEAK).clamp(min=1e-30).float()
