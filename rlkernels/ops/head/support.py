"""The softmax over each token's support: a vocabulary of a few slots, which the usual kernels then score.

The slots of a row are its token and its support in ascending order. A pad or a repeat leaves its slot empty. The
softcap is applied here, since in the kernels it would give mass to the −inf of an empty slot.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlkernels import backends
from rlkernels.backends.vocab_interface import IGNORED_ID, Operand, Terms, Tile, Transform, VocabBackend
from rlkernels.ops.arguments import INDEX_DTYPES, check_tensor, readable, result_dtype, saveable
from rlkernels.ops.distributed import collectives
from rlkernels.ops.head import scoring
from rlkernels.ops.head.head import (
    DIFFERENTIABLE,
    GradientOptions,
    Gradients,
    Head,
    HeadOptions,
    Needed,
    fake_gradients,
)
from rlkernels.ops.head.scoring import Scored
from rlkernels.ops.head.sharding import Shard, checksum
from rlkernels.ops.registration import Derivative, Op

_ALIGNMENT = 16  # slots; Triton then loads a row whole, with one binary for every K
# Scratch for each id of a row, most of it for sorting them, and for each row of the weight.
_BYTES_AN_ID, _BYTES_A_COLUMN = 96, 16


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
    return saveable(support_ids).reshape(token_ids.numel(), support_ids.shape[-1])


def to_compare(support: Tensor | None, ids: Tensor, scratch_bytes: int = 0) -> dict[str, list[float]]:
    """What the ranks of a sharded vocabulary must agree on. The budget decides the chunks, each a collective."""
    name = "support_ids, and scratch_bytes beside them,"
    if support is None:
        return {name: []}
    live = support.where(ids[:, :1] != IGNORED_ID, IGNORED_ID)
    return {name: [support.shape[1], scratch_bytes, *divmod(int(checksum(live)), 2**32)]}


def empty_support_scored(ids: Tensor, support: Tensor, like: Tensor, entropy: bool) -> SupportScored:
    slot_logits = ids.new_empty((ids.shape[0], 1 + support.shape[1]), dtype=result_dtype(like))
    return SupportScored(*scoring.empty_scored(ids, like, entropy), slot_logits)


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
        logits, inv_temperature = out.slot_logits, self._transform.inv_temperature
        if self._shard:
            collectives.all_sum(logits, self._shard.group)
        self._refuse_stray_ids(logits, first_row)
        tile, partial = self._tile(logits), torch.empty_like(out.totals)
        kernels.scan_logits(tile, Transform(inv_temperature, None), out.entropy.numel() > 0, partial, out.picked)
        kernels.merge_partials(
            partial[None], out.picked, tile.ids, logits.shape[1], inv_temperature, without_logits(out).scores
        )
        # A row that is NaN stays so.
        torch.where(self._outside[:, 1:], out.logprobs[:, None] - torch.inf, out.extra_logprobs, out=out.extra_logprobs)

    def gradient(
        self, kernels: VocabBackend, logits: Tensor, totals: Tensor, picked: Tensor, upstream: Tensor
    ) -> Tensor:
        """Of the logits of `columns`, and 0 elsewhere."""
        tile, (inv_temperature, inv_softcap) = self._tile(logits), self._transform
        kernels.logits_gradient(tile, Transform(inv_temperature, None), totals, picked, upstream, tile.logits)
        gradient = tile.logits[0, :, : logits.shape[1]]
        unused = (self.columns < 0) | (gradient == 0)
        if inv_softcap is not None:
            gradient = (
                (logits.double() * inv_softcap).cosh_().pow_(-2).mul_(inv_softcap).mul_(gradient).to(logits.dtype)
            )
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
        inv_softcap = self._transform.inv_softcap
        y = logits if inv_softcap is None else (logits.double() * inv_softcap).tanh_().to(logits.dtype)
        y = y.masked_fill(self._slots == IGNORED_ID, -torch.inf)
        return Tile(F.pad(y, (0, -y.shape[1] % _ALIGNMENT), value=-torch.inf)[None], self._places, 0)


def score_support(head: Head, support_ids: Tensor, options: HeadOptions) -> Scored:
    """A head over a support: each token meets K rows of the weight, and none meets the whole vocabulary."""
    return without_logits(_scores_op(_Inputs(head.hidden, head.weight, head.bias, head.ids, support_ids), options))


class _Inputs(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    ids: Tensor
    support: Tensor


class _Saved(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    ids: Tensor
    support: Tensor
    slot_logits: Tensor
    totals: Tensor
    picked: Tensor


class _GradientInputs(NamedTuple):
    upstream: Tensor
    saved: _Saved


def _chunk_rows(inputs: _Inputs | _Saved, options: HeadOptions) -> int:
    """Ranks plan alike."""
    fixed = _BYTES_A_COLUMN * (1 + (options.shard.widest if options.shard else len(inputs.weight)))
    row = _BYTES_AN_ID * (inputs.ids.shape[1] + inputs.support.shape[1] + 2)
    if fixed + row > options.scratch_bytes:
        raise ValueError(f"scratch_bytes must be at least {fixed + row:,} for this head; got {options.scratch_bytes:,}")
    return (options.scratch_bytes - fixed) // row


def _chunks(inputs: _Inputs | _Saved, options: HeadOptions) -> Iterator[tuple[slice, Slots]]:
    step = _chunk_rows(inputs, options)
    for start in range(0, len(inputs.ids), step):
        rows = slice(start, min(start + step, len(inputs.ids)))
        transform = options.transform.of_rows(rows)
        yield rows, Slots(inputs.ids[rows], inputs.support[rows], transform, len(inputs.weight), options.shard)


def _operands(inputs: _Inputs | _Saved, options: HeadOptions) -> tuple[Operand, Operand]:
    hidden, weight = (readable(x.detach()) for x in (inputs.hidden, inputs.weight))
    return Operand(hidden, options.precision.operands), Operand(weight[None], options.precision.operands)


def _score(inputs: _Inputs, options: HeadOptions) -> SupportScored:
    kernels, (hidden, weight) = backends.select(options.backend, inputs.hidden), _operands(inputs, options)
    scoring.check_rows(inputs.ids, options.transform, options.shard.vocab_size if options.shard else len(inputs.weight))
    out = _fake(inputs, options)
    for rows, slots in _chunks(inputs, options):
        part = SupportScored._make(x[rows] for x in out)
        logits, columns = part.slot_logits, slots.columns
        kernels.gathered_products(hidden, rows.start, weight, columns, logits)
        if inputs.bias is not None and len(inputs.bias):
            logits += inputs.bias.detach()[columns.clamp(min=0)].to(weight.rounding).masked_fill_(columns < 0, 0)
        logits.copy_(logits.to(options.precision.logits))
        slots.score(kernels, part, rows.start)
    return out


def _fake(inputs: _Inputs, options: HeadOptions) -> SupportScored:
    return empty_support_scored(inputs.ids, inputs.support, inputs.hidden, options.entropy)


def _save(inputs: _Inputs, out: SupportScored) -> _Saved:
    return _Saved(*inputs, out.slot_logits, out.totals, out.picked)


def _backward(
    saved: _Saved, options: HeadOptions, needed: Sequence[bool], *grad_scores: Tensor | None
) -> list[Tensor | None]:
    upstream = scoring.pack_upstream(saved.ids.shape[0], saved.hidden, *grad_scores)
    gradients = _gradients_op(_GradientInputs(upstream, saved), GradientOptions(options, Needed(*needed)))
    return [gradient if wanted else None for gradient, wanted in zip(gradients, needed, strict=True)]


def _gradients(inputs: _GradientInputs, gradient_options: GradientOptions) -> Gradients:
    (upstream, saved), (options, needed) = inputs, gradient_options
    kernels, (hidden, weight) = backends.select(options.backend, saved.hidden), _operands(saved, options)
    n_rows, sum_dtype = len(saved.ids), result_dtype(saved.hidden)
    # One chunk writes the parameters' gradients as they are. Several add to a float32 sum.
    add = not 0 < n_rows <= _chunk_rows(saved, options)

    def allocate(like: Tensor | None, wanted: bool, wide: bool, zeroed: bool) -> Tensor | None:
        if like is None or not wanted:
            return None
        gradient = kernels.empty(like.shape, sum_dtype if wide else like.dtype, like.device)
        return gradient.zero_() if zeroed else gradient

    out = Gradients(
        # The shards' parts largely cancel, so they are added up before they are rounded to half precision.
        allocate(saved.hidden, needed.hidden, wide=options.shard is not None, zeroed=False),
        allocate(saved.weight, needed.weight, wide=add, zeroed=add),
        allocate(saved.bias, needed.bias, wide=add, zeroed=add),
    )
    for rows, slots in _chunks(saved, options):
        factors = slots.gradient(kernels, *(x[rows] for x in (saved.slot_logits, saved.totals, saved.picked, upstream)))
        if out.hidden is not None:
            kernels.weighted_sums(weight, _by_token(slots.columns, factors), False, out.hidden.flatten(0, 1)[rows])
        if out.weight is not None or out.bias is not None:
            terms = _by_column(slots.columns, factors, rows.start, len(saved.weight))
        if out.weight is not None:
            kernels.weighted_sums(hidden, terms, add, out.weight)
        if out.bias is not None:
            ones = factors.new_ones(()).expand(1, n_rows, 1)
            kernels.weighted_sums(Operand(ones, sum_dtype), terms, add, out.bias[:, None])
    if options.shard and out.hidden is not None:
        collectives.all_sum(out.hidden, options.shard.group)
    pairs = zip(out, (saved.hidden, saved.weight, saved.bias), strict=True)
    return Gradients._make(None if x is None or like is None else x.to(like.dtype) for x, like in pairs)


def _by_token(columns: Tensor, factors: Tensor) -> Terms:
    starts = torch.arange(0, columns.numel() + 1, columns.shape[1], device=columns.device)
    return Terms(starts, columns.flatten(), factors.flatten())


def _by_column(columns: Tensor, factors: Tensor, first_row: int, n_columns: int) -> Terms:
    """A stable sort leaves each column its tokens in their order, which is what makes its sum repeatable."""
    ordered, order = columns.masked_fill(factors == 0, -1).flatten().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(n_columns + 1, device=columns.device))
    return Terms(starts, first_row + order // columns.shape[1], factors.flatten()[order])


_scores_op = Op("support_head", _score, _fake, Derivative(scoring.SCORES, DIFFERENTIABLE, _save, _backward))
_gradients_op = Op("support_head_backward", _gradients, fake_gradients)
