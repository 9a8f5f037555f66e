"""`global_normalizer`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from rlkernels._checks import check_choice, check_flag
from rlkernels.backends.interface import REDUCTIONS, check_cu_seqlens
from rlkernels.ops import torch_private
from rlkernels.ops.arguments import REAL_DTYPES, check_tensor
from rlkernels.ops.distributed import collectives
from rlkernels.ops.tokens.inputs import checked_offsets


def global_normalizer(
    masks: Tensor | Iterable[Tensor],
    *,
    reduction: str = "token-mean",
    cu_seqlens: Tensor | Iterable[Tensor | None] | None = None,
    group: "collectives.Group | None" = None,
    averaged: bool = True,
) -> Tensor:
    """The `normalizer` with which the micro-batches of all ranks give the whole batch's gradient.

    It is a 0-d float64 tensor that holds what `reduction` divides by, counted over all ranks with one all-gather. The
    whole batch's loss is then the mean over the ranks of each one's summed losses, or their sum if not `averaged`.

    Args:
        masks: the mask of each of this rank's micro-batches in one optimizer step, or just one mask.
        reduction: must be the one that `policy_loss` will get, since it decides what is counted.
        cu_seqlens: for packed masks, the offsets of each.
        group: the ranks that hold different sequences. Each must call this, even with no masks. By default this
            process alone.
        averaged: whether the ranks' gradients will be averaged, as by DDP and FSDP2, and not summed. If so, the count
            is divided by the number of ranks. On CPUs with torch 2.8, FSDP2 sums by mistake unless each module is
            given `set_force_sum_reduction_for_comms(True)`.
    """
    check_choice("reduction", reduction, [name for name, rule in REDUCTIONS.items() if not rule.per_token])
    check_flag("averaged", averaged)
    parts = _listed("masks", masks)
    offsets = [None] * len(parts) if cu_seqlens is None else _listed("cu_seqlens", cu_seqlens)
    if len(offsets) != len(parts):
        raise ValueError(f"cu_seqlens must have one entry for each of the {len(parts)} masks; got {len(offsets)}")

    divide_by = REDUCTIONS[reduction].divide_by
    counts = [_count(mask, bounds, divide_by) for mask, bounds in zip(parts, offsets, strict=True)]
    own = torch.zeros((), dtype=torch.float64, device=counts[0].device if counts else "cpu")
    own = sum((count.to(own.device) for count in counts), own)
    if group is not None:
        return _over_ranks(own, reduction, averaged, group)
    return own + 1 if divide_by == "one" else own


def _listed(name: str, values: Tensor | Iterable[Tensor | None]) -> list[Tensor | None]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a tensor, or a sequence with one a micro-batch; got {type(values).__name__}")
    return [values] if isinstance(values, Tensor) else list(values)


def _count(mask: Tensor | None, cu_seqlens: Tensor | None, divide_by: str) -> Tensor:
    check_tensor("each of masks", mask, REAL_DTYPES)
    assert mask is not None
    if mask.dim() not in (1, 2):
        raise ValueError(f"each of masks must have the shape [B, T] or [N]; got {list(mask.shape)}")
    if cu_seqlens is not None:
        cu_seqlens, mask = checked_offsets(cu_seqlens, "masks", mask), mask.flatten()
        if mask.is_cpu and not torch_private.is_traced():
            check_cu_seqlens(cu_seqlens, len(mask))

    if divide_by == "one":
        return mask.new_zeros((), dtype=torch.int64)
    live = mask != 0
    if divide_by == "tokens":
        return live.sum()
    if cu_seqlens is None:
        return live.any(-1).sum()
    n_live_before = torch.nn.functional.pad(live.cumsum(0), (1, 0))
    # Unchecked offsets must not be read out of bounds; policy_loss answers them with NaN.
    return n_live_before[cu_seqlens.clamp(0, len(mask))].diff().count_nonzero()


@collectives.outside_graphs
def _over_ranks(own: Tensor, reduction: str, averaged: bool, group: collectives.Group) -> Tensor:
    collectives.check_group(group)
    message = torch.cat([own[None], own.new_tensor([list(REDUCTIONS).index(reduction), averaged])])
    rows = collectives.all_gather(message.to(collectives.exchange_device(group, own.device)), group)
    counts, reductions, flags = rows.T.tolist()
    collectives.check_same("reduction", reductions)
    collectives.check_same("averaged", flags)
    count = 1 if REDUCTIONS[reduction].divide_by == "one" else sum(counts)
    return own.new_tensor(count / group.size() if averaged else count)
