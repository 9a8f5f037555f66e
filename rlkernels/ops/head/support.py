"""The softmax over each token's support: a vocabulary of a few slots, which the usual kernels then score.

The slots of a row are its token and its support in ascending order. A pad or a repeat leaves its slot empty. The
softcap is applied here, since in the kernels it would give mass to the −inf of an empty slot.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlkernels.backends.vocab_interface import IGNORED_ID, Tile, Transform, VocabBackend
from rlkernels.ops.arguments import INDEX_DTYPES, check_tensor, result_dtype
from rlkernels.ops.distributed import collectives
from rlkernels.ops.head import scoring
from rlkernels.ops.head.scoring import Scored
from rlkernels.ops.head.sharding import Shard, checksum
from rlkernels.ops.head.transform import check_gains

_ALIGNMENT = 16  # slots; Triton then loads a row whole, with one binary for every K


class SupportScored(NamedTuple):
    """`Scored`, and the logits of the slots."""

    logprobs: Tensor
    entropy: Tensor
    extra_logprobs: Tensor
    totals: Tensor
    picked: Tensor
    slot_logits: Tensor


def without_logits(out: SupportScored) -> Scored:
    """Not a property, which torch 2.8 could not trace."""
    return Scored(out.logprobs, out.entropy, out.extra_logprobs, out.totals, out.picked)


def flat_support(support_ids: Tensor | None, token_ids: Tensor) -> Tensor | None:
    """`[N, K]`."""
    if support_ids is None:
        return None
    check_tensor("support_ids", support_ids, INDEX_DTYPES, token_ids.device)
    if support_ids.dim() == 0 or support_ids.shape[:-1] != token_ids.shape:
        raise ValueError(
            f"support_ids must have the shape of token_ids, {list(token_ids.shape)}, and one more dimension; "
            f"got {list(support_ids.shape)}"
        )
    # A sampler may have made them in inference mode, and autograd refuses to save such a tensor.
    if not torch.compiler.is_compiling() and support_ids.is_inference() and torch.is_grad_enabled():
        support_ids = support_ids.clone()
    return support_ids.reshape(token_ids.numel(), support_ids.shape[-1])


def to_compare(support: Tensor | None, ids: Tensor, scratch_bytes: int = 0) -> dict[str, list[float]]:
    """What the ranks of a sharded vocabulary must agree on. The budget decides the chunks, each a collective."""
    name = "support_ids, and scratch_bytes beside them,"
    if support is None:
        return {name: []}
    live = support.where(ids[:, :1] != IGNORED_ID, IGNORED_ID)
    return {name: [support.shape[1], scratch_bytes, *divmod(int(checksum(live)), 2**32)]}


def empty_scored(ids: Tensor, support: Tensor, like: Tensor, entropy: bool) -> SupportScored:
    slot_logits = ids.new_empty((ids.shape[0], 1 + support.shape[1]), dtype=result_dtype(like))
    return SupportScored(*scoring.empty_scored(ids, like, entropy), slot_logits)


def check_rows(ids: Tensor, transform: Transform, width: int, shard: Shard | None) -> None:
    """`Slots.score` checks the support itself."""
    scoring.check_id_range(ids, shard.vocab_size if shard else width)
    check_gains(transform, ids)


class Slots:
    """Those of some rows, on a rank that holds `width` columns of the vocabulary."""

    def __init__(self, ids: Tensor, support: Tensor, transform: Transform, width: int, shard: Shard | None) -> None:
        self._transform, self._shard, self._vocab_size = transform, shard, shard.vocab_size if shard else width
        self._ids = ids.where(ids[:, :1] != IGNORED_ID, IGNORED_ID)
        token = self._ids[:, :1]
        self._slots = torch.cat([token, support], 1).masked_fill_(token == IGNORED_ID, IGNORED_ID).sort(1).values
        # The first of equal ids keeps its slot.
        places = torch.searchsorted(self._slots, self._ids).clamp_(max=support.shape[1])
        ignored = self._ids == IGNORED_ID
        self._outside = (self._slots.gather(1, places) != self._ids) & ~ignored
        self._places = places.masked_fill_(self._outside | ignored, IGNORED_ID)
        self._slots[:, 1:].masked_fill_(self._slots[:, 1:] == self._slots[:, :-1], IGNORED_ID)

        columns = self._slots - (shard.offset if shard else 0)
        # Negative where a slot is empty, or another rank's.
        self.columns = columns.masked_fill_(columns >= width, -1)

    def score(self, kernels: VocabBackend, out: SupportScored, first_row: int = 0) -> None:
        """`out.slot_logits` holds the logits of `columns`, and 0 elsewhere."""
        logits, gain = out.slot_logits, self._transform.gain
        if self._shard:
            collectives.all_sum(logits, self._shard.group)
        self._refuse_stray_ids(logits, first_row)
        tile, partial = self._tile(logits), torch.empty_like(out.totals)
        kernels.scan_logits(tile, Transform(gain, None), out.entropy.numel() > 0, partial, out.picked)
        kernels.merge_partials(partial[None], out.picked, tile.ids, logits.shape[1], gain, without_logits(out).scores)
        # A row that is NaN stays so.
        torch.where(self._outside[:, 1:], out.logprobs[:, None] - torch.inf, out.extra_logprobs, out=out.extra_logprobs)

    def gradient(
        self, kernels: VocabBackend, logits: Tensor, totals: Tensor, picked: Tensor, upstream: Tensor
    ) -> Tensor:
        """Of the logits of `columns`, and 0 elsewhere."""
        tile, (gain, squash) = self._tile(logits), self._transform
        kernels.logits_gradient(tile, Transform(gain, None), totals, picked, upstream, tile.logits)
        gradient = tile.logits[0, :, : logits.shape[1]]
        unused = (self.columns < 0) | (gradient == 0)
        if squash is not None:
            gradient = (logits.double() * squash).cosh_().pow_(-2).mul_(squash).mul_(gradient).to(logits.dtype)
        return gradient.masked_fill(unused, 0)

    def _refuse_stray_ids(self, logits: Tensor, first_row: int) -> None:
        """On a GPU an error would stall the stream, so there the row becomes NaN."""
        ids = torch.cat([self._ids, self._slots], 1)
        stray = ((ids < 0) | (ids >= self._vocab_size)) & (ids != IGNORED_ID)
        if ids.is_cpu and stray.any():
            row, column = stray.nonzero()[0].tolist()
            raise ValueError(
                f"support_ids must lie in [0, {self._vocab_size}) or be {IGNORED_ID}; "
                f"got {int(ids[row, column])} for token {first_row + row}"
            )
        logits.masked_fill_(stray.any(1, keepdim=True), torch.nan)

    def _tile(self, logits: Tensor) -> Tile:
        squash = self._transform.squash
        y = logits if squash is None else (logits.double() * squash).tanh_().to(logits.dtype)
        y = y.masked_fill(self._slots == IGNORED_ID, -torch.inf)
        return Tile(F.pad(y, (0, -y.shape[1] % _ALIGNMENT), value=-torch.inf)[None], self._places, 0)
