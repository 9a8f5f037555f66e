"""A head that takes its loss while it has the logits, and their gradients at once: three products, not four.

The loop scores a chunk of rows and keeps their logits. The loss then says which of those rows have a gradient; that
gradient replaces their logits and is multiplied. The op's backward has only to scale the results.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rlkernels.ops import torch_private
from rlkernels.ops.arguments import result_dtype
from rlkernels.ops.distributed import collectives
from rlkernels.ops.head.head import DIFFERENTIABLE, Gradients, Head, Needed
from rlkernels.ops.head.products import Products
from rlkernels.ops.head.scoring import Scored
from rlkernels.ops.head.tiling import MOVED_SHARE, Chunk, TiledHead

# float16 gradients are scaled up to this, since the loss scale arrives only in the backward. The entropy's gradient can
# be some tens of times its coefficient.
_FLOAT16_PEAK = 2.0**10

# Takes a tile's columns and its logits, and writes their gradient to the third argument, which may be the logits.
TileGradient = Callable[[slice, Tensor, Tensor], None]


class ChunkLoss(Protocol):
    """A loss, as the loop sees it."""

    def add_scores(self, chunk: Chunk, scored: Scored) -> None:
        """Called while the head still keeps the chunk's logits."""

    def upstream(self, chunk: Chunk) -> Tensor:
        """`[rows, n]`: numbers in which the gradient of each row's logits is linear, and that roughly bound it."""

    def tile_gradient(self, active: "ActiveRows") -> TileGradient: ...


class GradientPlan(NamedTuple):
    needed: Needed
    hidden_dtype: torch.dtype
    weight_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    traced: bool  # then each output's dtype must be known beforehand, and none may be overwritten


class KeptGradients(NamedTuple):
    """The gradients for an incoming gradient of 1. Those of the parameters may be float32."""

    grad_hidden: Tensor | None
    hidden_factors: Tensor | None  # [B, T, 1]; what each row of a float16 `grad_hidden` was divided by
    grad_weight: Tensor | None
    grad_bias: Tensor | None


def run_loop(head: TiledHead, loss: ChunkLoss, groups: list[list[Chunk]], plan: GradientPlan) -> KeptGradients:
    """A group has the chunks that must all be scored before the gradient of any of them is known."""
    chunks, products = [chunk for group in groups for chunk in group], head.products
    sums = _GradientSums(head, plan, len(chunks))
    head.room_for_logits(max((len(chunk.rows) for chunk in chunks), default=0))
    for group in groups:
        for chunk in group:
            loss.add_scores(chunk, head.score_and_keep(chunk))  # the first product: hidden @ weight.T

        # Only the last chunk of a group still has its logits.
        for chunk in reversed(group) if any(plan.needed) else ():
            active, is_kept = ActiveRows(head, chunk, loss.upstream(chunk)), chunk is group[-1]
            if not active.count:
                continue
            hidden, write_gradient = head.hidden(active.chunk), loss.tile_gradient(active)
            grad_hidden = sums.start_chunk(active)
            for columns, kept in zip(head.tiles, head.kept, strict=True):
                weight, bias = head.parameters(columns) if plan.needed.hidden or not is_kept else (None, None)
                logits = active.of(kept) if is_kept else _recomputed(head, hidden, weight, bias)
                grad_logits = products.gradient_buffer(logits)
                write_gradient(columns, logits, grad_logits)
                out = Gradients(grad_hidden, *sums.of_parameters(columns))
                add_gradients(products, grad_logits, hidden, weight, out, columns, sums.are_unset, active.factor)
            sums.finish_chunk(active, grad_hidden)
    return sums.result()


def add_gradients(
    products: Products,
    grad_logits: Tensor,
    hidden: Tensor,
    weight: Tensor | None,
    out: Gradients,
    columns: slice,
    first_chunk: bool,
    factor: Tensor | None = None,
) -> None:
    """The second and the third product, for one tile. `factor` multiplies the parameters' parts."""
    if out.hidden is not None and weight is not None:
        products.accumulate(out.hidden, grad_logits, weight, first=columns.start == 0)
    if out.weight is not None:
        products.accumulate(out.weight, grad_logits.T, hidden, first_chunk, factor)
    if out.bias is not None:
        part = grad_logits.sum(0, dtype=products.sum_dtype)
        (out.bias.copy_ if first_chunk else out.bias.add_)(part if factor is None else part * factor)


def _recomputed(head: TiledHead, hidden: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    assert weight is not None
    room = head.products.buffer("kept", (len(hidden), len(weight)), head.options.precision.logits)
    return head.products.logits(hidden, weight, bias, room)


class ActiveRows:
    """The rows of a chunk that have a gradient. The last of them fill the gaps, so that few logits have to move."""

    def __init__(self, head: TiledHead, chunk: Chunk, upstream: Tensor) -> None:
        self.chunk, self.upstream, self.count = chunk, upstream, len(chunk.rows)
        self._gaps = self._moved = chunk.rows[:0]
        if not head.options.sync_free:
            self._leave_out_zeros()
        # What `upstream` was divided by, so that the gradient of the logits fills the range of float16.
        self.factor: Tensor | None = None
        if head.products.dtype is torch.float16 and self.count:
            inv_temperature, inv_softcap = head.options.transform.of_rows(self.chunk.rows)
            bounds = self.upstream.abs().sum(1) * inv_temperature * (1.0 if inv_softcap is None else inv_softcap)
            self.factor = (bounds.nan_to_num(0.0, 0.0).max() / _FLOAT16_PEAK).clamp(min=1e-30).float()
            self.upstream = self.upstream / self.factor

    def _leave_out_zeros(self) -> None:
        """The one wait for a GPU in a chunk."""
        wanted = (self.upstream != 0).any(1).cpu()
        count = self.count = int(wanted.sum())
        if count == len(wanted):
            return
        gaps, moved = (~wanted[:count]).nonzero()[:, 0], wanted[count:].nonzero()[:, 0] + count
        front = torch.arange(count, device="cpu").index_copy_(0, gaps, moved)
        on_device = torch.cat([front, gaps, moved]).to(self.upstream.device)
        front, self._gaps, self._moved = on_device.split([count, len(gaps), len(moved)])
        self.chunk, self.upstream = Chunk(self.chunk.rows[front], None), self.upstream[front]

    def of(self, kept: Tensor) -> Tensor:
        """These rows of a tile of the whole chunk, which is overwritten."""
        if len(self._gaps):
            step = max(1, len(kept) // MOVED_SHARE)
            for gaps, moved in zip(self._gaps.split(step), self._moved.split(step), strict=True):
                kept.index_copy_(0, gaps, kept.index_select(0, moved))
        return kept[: self.count]


class _GradientSums:
    def __init__(self, head: TiledHead, plan: GradientPlan, n_chunks: int) -> None:
        (hidden, weight, bias, _), needed, products = head.head, plan.needed, head.products

        def sum_for(parameter: Tensor) -> Tensor:
            dtype = products.sum_dtype if plan.traced else products.dtype_of_sum(parameter.dtype, n_chunks)
            return head.kernels.empty(parameter.shape, dtype, parameter.device)

        self._head, self.are_unset = head, True
        self._hidden = head.kernels.empty(hidden.shape, hidden.dtype, hidden.device).zero_() if needed.hidden else None
        self._hidden_factors = _hidden_factors(hidden) if needed.hidden else None
        self._weight = sum_for(weight) if needed.weight else None
        self._bias = sum_for(bias) if needed.bias and bias is not None else None

    def start_chunk(self, active: ActiveRows) -> Tensor | None:
        """Room to add up the gradient of its hidden states."""
        if self._hidden is None:
            return None
        products = self._head.products
        return products.buffer("hidden sum", (active.count, self._head.width), products.sum_dtype)

    def of_parameters(self, columns: slice) -> tuple[Tensor | None, Tensor | None]:
        weight, bias = (None if whole is None else whole[columns] for whole in (self._weight, self._bias))
        return weight, bias

    def finish_chunk(self, active: ActiveRows, total: Tensor | None) -> None:
        self.are_unset = False
        if self._hidden is None or total is None:
            return
        head, rows = self._head, active.chunk.rows
        if active.factor is not None:
            total *= active.factor
        if shard := head.options.shard:
            # The shards' parts largely cancel, so they are added up before they are rounded.
            collectives.all_sum(total if head.tiles else total.zero_(), shard.group)
        if self._hidden_factors is not None:
            peaks = torch.linalg.vector_norm(total, torch.inf, dim=1, keepdim=True)
            factors = (peaks / _FLOAT16_PEAK).clamp(min=1e-30)
            self._hidden_factors.view(-1, 1).index_copy_(0, rows, factors)
            total /= factors
        self._hidden.view(-1, head.width).index_copy_(0, rows, total.to(self._hidden.dtype))

    def result(self) -> KeptGradients:
        for gradient in (self._weight, self._bias):
            if gradient is not None and self.are_unset:
                gradient.zero_()
        return KeptGradients(self._hidden, self._hidden_factors, self._weight, self._bias)


def _hidden_factors(hidden: Tensor) -> Tensor | None:
    return hidden.new_zeros((*hidden.shape[:2], 1), dtype=torch.float32) if hidden.dtype is torch.float16 else None


def needed_gradients(head: Head) -> Needed:
    parameters = (getattr(head, name) for name in DIFFERENTIABLE)
    return Needed(*[x is not None and x.requires_grad and torch.is_grad_enabled() for x in parameters])


def plan_gradients(head: Head, needed: Needed) -> GradientPlan:
    dtypes = head.hidden.dtype, head.weight.dtype, None if head.bias is None else head.bias.dtype
    return GradientPlan(needed, *dtypes, torch_private.is_traced())


def fake_kept_gradients(head: Head, needed: Needed) -> KeptGradients:
    (hidden, weight, bias, _), dtype = head, result_dtype(head.hidden)
    return KeptGradients(
        grad_hidden=hidden.new_empty(hidden.shape) if needed.hidden else None,
        hidden_factors=_hidden_factors(hidden) if needed.hidden else None,
        grad_weight=weight.new_empty(weight.shape, dtype=dtype) if needed.weight else None,
        grad_bias=bias.new_empty(bias.shape, dtype=dtype) if needed.bias and bias is not None else None,
    )


def save_kept(inputs: object, result: Any) -> KeptGradients:
    """From the result of an op, which must be flat and so has these fields among its own."""
    return KeptGradients._make(getattr(result, name) for name in KeptGradients._fields)


def scale_kept(kept: KeptGradients, plan: GradientPlan, needed: Sequence[bool], grad_loss: Tensor) -> Gradients:
    """The backward of an op that ran the loop in its forward."""
    wanted = Needed(*needed)
    if any(now and not then for now, then in zip(wanted, plan.needed, strict=True)):
        raise RuntimeError("the head was traced without this gradient; trace it on tensors that require one")
    in_place = not (plan.traced or torch_private.graph_is_retained())

    def scaled(gradient: Tensor | None, dtype: torch.dtype | None, row_factors: Tensor | None = None) -> Tensor:
        assert gradient is not None and dtype is not None
        # A factor with a dimension stays float32 beside a half-precision gradient.
        factor = grad_loss[None] if row_factors is None else grad_loss * row_factors
        return _scale_in_place(gradient, factor, dtype) if in_place else (gradient * factor).to(dtype)

    row_factors = kept.hidden_factors if plan.hidden_dtype is torch.float16 else None
    return Gradients(
        scaled(kept.grad_hidden, plan.hidden_dtype, row_factors) if wanted.hidden else None,
        scaled(kept.grad_weight, plan.weight_dtype) if wanted.weight else None,
        scaled(kept.grad_bias, plan.bias_dtype) if wanted.bias else None,
    )


def _scale_in_place(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In one pass on a GPU. A CPU would mix dtypes through copies, and can see for free that a factor is 1."""
    if gradient.is_cpu and factor.numel() == 1:
        return (gradient if factor.item() == 1 else gradient.mul_(factor.item())).to(dtype)
    return torch.mul(
        gradient, factor, out=gradient if gradient.dtype is dtype else torch.empty_like(gradient, dtype=dtype)
    )
