"""`linear_logprobs`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels.ops.arguments import is_dtensor, result_dtype, warn_of_lost_gradients
from rlkernels.ops.distributed import collectives, dtensors
from rlkernels.ops.head import scoring
from rlkernels.ops.head.head import (
    DIFFERENTIABLE,
    GradientOptions,
    Gradients,
    Head,
    HeadOptions,
    Needed,
    check_head,
    fake_gradients,
    head_options,
    sharded,
)
from rlkernels.ops.head.loop import add_gradients
from rlkernels.ops.head.scoring import Scored
from rlkernels.ops.head.support import flat_support, score_support, to_compare
from rlkernels.ops.head.tiling import Chunk, TiledHead, scatter_scores, tile_heads
from rlkernels.ops.registration import Derivative, Op
from rlkernels.results import TokenScores


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    logits_dtype: torch.dtype | None = None,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    extra_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
    sync_free: bool = False,
    scratch_bytes: int | None = None,
    group: "collectives.Group | None" = None,
    backend: str | None = None,
) -> TokenScores:
    """`token_logprobs(F.linear(hidden, weight, bias), ...)` without the logits tensor.

    It computes one tile of the logits at a time, and computes it again in the backward. The forward multiplies live
    rows only, and the backward only rows whose incoming gradient is not zero. A frozen head costs neither memory nor a
    product for its gradient, and a head may be tied to the embedding.

    torch does the matrix products, so a row's last bits may depend on its batch. A CPU without half-precision matrix
    instructions widens the tiles to float32, which is exact. On one that has them, torch rounds each tile's product to
    half precision before it joins the sum.

    Args:
        hidden: `[..., H]`, with any strides.
        weight: `[V, H]`.
        bias: `[V]`.
        logits_dtype: what the logits are rounded to. By default the dtype that `F.linear` would give, autocast
            included; `torch.float32` leaves them unrounded, and lets `hidden` and `weight` differ in dtype.
        support_ids: as in `token_logprobs`. Only those rows of the weight are multiplied, and the host never waits.
            The weight's gradient is still dense, and has the same bits in every run. Four bytes for each candidate are
            kept for the backward.
        sync_free: multiply every row, so that the host never waits for a GPU to count the rows that matter. Masked
            rows still have no effect. It cannot be combined with a sharded vocabulary.
        scratch_bytes: the most memory for tiles and float32 sums: by default 512 MB on a CPU and 2 GB on a GPU. Rows
            whose sums do not fit are computed once more. With `support_ids`, it bounds the sorting of the ids.
        group: ranks with the same tokens and hidden states, whose `weight` and `bias` are shards of the vocabulary in
            rank order, of any sizes. Ids are global. The gradient of `hidden` is summed over the ranks in float32. The
            ranks compare their ids and options, but not the values of `hidden` or of the incoming gradient.

    The other arguments and the result are those of `token_logprobs`, which alone has `inplace_backward`.

    DTensor heads:
        The scores are plain tensors, and each gradient has the placements of its parameter. The vocabulary stays
        sharded over `group`, or over the mesh of a DTensor `hidden`, which is gathered first if it is sharded itself.
        On every other dimension of its mesh, the head is gathered and its gradient is averaged, as by FSDP2. With torch
        2.8, a head that is sharded both ways is gathered whole on its way to the tensor-parallel shard.

        Under FSDP2, a head is still sharded if it has a `fully_shard` of its own, and after a `forward` that reshards.
        It is then gathered for each call and kept until the backward, and its gradient is reduced in every backward.
        `MixedPrecisionPolicy`, `set_gradient_divide_factor` and `set_requires_gradient_sync` do not reach it. Pass
        `weight.to(hidden.dtype)` to gather it in half precision.
    """
    if is_dtensor(hidden) or is_dtensor(weight) or is_dtensor(bias):
        hidden, weight, bias, group = dtensors.local_head(hidden, weight, bias, group)
    check_head(hidden, weight, bias, is_shard=group is not None)
    ids = scoring.gather_ids("hidden", hidden, token_ids, mask, extra_ids)
    support = flat_support(support_ids, token_ids)
    head = Head(scoring.as_three_dims(hidden), weight, bias, ids)
    options = head_options(
        head,
        scoring.make_transform(temperature, logit_scale, softcap, token_ids),
        logits_dtype=logits_dtype,
        entropy=entropy,
        sync_free=sync_free,
        scratch_bytes=scratch_bytes,
        backend=backend,
    )
    warn_of_lost_gradients("linear_logprobs", {"temperature": temperature})
    scored = score_head(head, support, options) if group is None else _score_shard(head, support, options, group)
    return scoring.token_scores(scored, token_ids, entropy, extra_ids)


def score_head(head: Head, support: Tensor | None, options: HeadOptions) -> Scored:
    return _scores_op(head, options) if support is None else score_support(head, support, options)


@collectives.outside_graphs
def _score_shard(head: Head, support: Tensor | None, options: HeadOptions, group: collectives.Group) -> Scored:
    compared = to_compare(support, head.ids, options.scratch_bytes)
    return score_head(head, support, sharded(head, options, group, compared))


class _Saved(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    ids: Tensor
    totals: Tensor
    picked: Tensor


class _GradientInputs(NamedTuple):
    upstream: Tensor
    saved: _Saved


def _score(head: Head, options: HeadOptions) -> Scored:
    (tiled,) = tile_heads((head, options), keep_logits=False)
    tiled.check_rows()
    scored, live, shard = tiled.zero_scores(), tiled.live(), options.shard
    for chunk in tiled.chunks(tiled.rows_to_multiply(live), live):
        scatter_scores(scored, chunk.rows, tiled.score(chunk))
    return shard.merged(scored, head.ids, options.transform, tiled.kernels) if shard else scored


def _save(head: Head, scored: Scored) -> _Saved:
    return _Saved(*head, scored.totals, scored.picked)


def _backward(
    saved: _Saved, options: HeadOptions, needed: Sequence[bool], *grad_scores: Tensor | None
) -> list[Tensor | None]:
    upstream = scoring.pack_upstream(saved.ids.shape[0], saved.hidden, *grad_scores)
    gradients = _gradients_op(_GradientInputs(upstream, saved), GradientOptions(options, Needed(*needed)))
    return [gradient if wanted else None for gradient, wanted in zip(gradients, needed, strict=True)]


def _gradients(inputs: _GradientInputs, options: GradientOptions) -> Gradients:
    """One sweep over the vocabulary finishes the parameters' gradients, and those of as many hidden states as have
    room for float32 sums. Each further group of hidden states takes another sweep, over its own rows alone.
    """
    (hidden, weight, bias, ids, _, _), needed, shard = inputs.saved, options.needed, options.head.shard
    (head,) = tile_heads((Head(hidden, weight, bias, ids), options.head), keep_logits=False)
    wanted = head.live() & (inputs.upstream != 0).any(1)
    chunks = head.chunks(head.rows_to_multiply(wanted), wanted) if head.tiles else []

    def room_for(parameter: Tensor) -> Tensor:
        gradient = head.kernels.empty(parameter.shape, parameter.dtype, parameter.device)
        return gradient if chunks else gradient.zero_()

    # The shards' parts largely cancel, so they are added up before autograd rounds them to half precision.
    hidden_dtype = result_dtype(hidden) if shard else hidden.dtype
    out = Gradients(
        head.kernels.empty(hidden.shape, hidden_dtype, hidden.device).zero_() if needed.hidden else None,
        room_for(weight) if needed.weight else None,
        room_for(bias) if needed.bias and bias is not None else None,
    )
    if chunks:
        group, n_done = max(1, head.tiling.summed_rows // len(chunks[0].rows)), 0
        if needed.weight or needed.bias:
            _sweep(head, chunks, group if needed.hidden else 0, inputs, out)
            n_done = group
        for start in range(n_done, len(chunks) if needed.hidden else 0, group):
            _sweep(head, chunks[start : start + group], group, inputs, Gradients(out.hidden, None, None))
    if shard and out.hidden is not None:
        collectives.all_sum(out.hidden, shard.group)
    return out


def _sweep(head: TiledHead, chunks: list[Chunk], n_summed: int, inputs: _GradientInputs, out: Gradients) -> None:
    """Computes each tile again and adds up its gradients. The first `n_summed` chunks get their hidden states'."""
    products, (upstream, saved) = head.products, inputs

    def sum_for(name: str, target: Tensor) -> Tensor:
        in_place = products.dtype_of_sum(target.dtype, len(chunks)) is target.dtype
        return target if in_place else products.buffer(name, target.shape, products.sum_dtype)

    states = [head.row_state(chunk.rows, saved.totals, saved.picked, upstream[chunk.rows]) for chunk in chunks]
    hidden_sums = [
        products.buffer(f"hidden sum {index}", (len(chunk.rows), head.width), products.sum_dtype)
        for index, chunk in enumerate(chunks[:n_summed])
    ]
    for columns in head.tiles:
        weight, bias = head.parameters(columns)
        weight_sum = None if out.weight is None else sum_for("weight sum", out.weight[columns])
        bias_sum = None if out.bias is None else sum_for("bias sum", out.bias[columns])
        for index, (chunk, state) in enumerate(zip(chunks, states, strict=True)):
            hidden = head.hidden(chunk)
            logits = products.logits(hidden, weight, bias)
            grad_logits = products.gradient_buffer(logits)
            head.write_gradient(state, columns, logits, grad_logits)
            sums = Gradients(hidden_sums[index] if index < n_summed else None, weight_sum, bias_sum)
            add_gradients(products, grad_logits, hidden, weight, sums, columns, first_chunk=index == 0)
        for target, total in ((out.weight, weight_sum), (out.bias, bias_sum)):
            if target is not None and total is not None and target.dtype is not total.dtype:
                target[columns] = total
    if out.hidden is not None:
        for chunk, total in zip(chunks, hidden_sums, strict=False):
            out.hidden.view(-1, head.width).index_copy_(0, chunk.rows, total.to(out.hidden.dtype))


# The host reads the count of rows.
_scores_op = Op(
    "linear_logprobs",
    _score,
    lambda head, options: scoring.empty_scored(head.ids, head.hidden, options.entropy),
    Derivative(scoring.SCORES, DIFFERENTIABLE, _save, _backward),
    syncs=True,
)
_gradients_op = Op("linear_logprobs_backward", _gradients, fake_gradients, syncs=True)
