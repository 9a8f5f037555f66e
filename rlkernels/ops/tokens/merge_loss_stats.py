"""`merge_loss_stats`."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from rlkernels.ops.distributed import collectives
from rlkernels.results import LOSS_FIELDS, LossStats


def merge_loss_stats(stats: LossStats | Iterable[LossStats], *, group: "collectives.Group | None" = None) -> LossStats:
    """The statistics of several calls of `policy_loss` as those of one call on all their tokens.

    Args:
        stats: any number of `LossStats`. They must all have a KL penalty, or all have none.
        group: also merges over these ranks, with one all-gather. Every rank must call it, even with no statistics,
            and each gets the same result.
    """
    parts = list(stats) if isinstance(stats, Iterable) else [stats]
    for part in parts:
        if not isinstance(part, LossStats):
            raise TypeError(f"stats must be the LossStats of policy_loss, or several; got {type(part).__name__}")
    totals = torch.zeros(len(LOSS_FIELDS), dtype=torch.float64, device=parts[0]._totals.device if parts else "cpu")
    totals = sum((part._totals.to(totals.device) for part in parts), totals)
    flags = [part._has_kl_penalty for part in parts if part._has_kl_penalty is not None]
    n_calls, n_penalized = len(flags), sum(flags)
    if group is not None:
        totals, n_calls, n_penalized = _over_ranks(totals, n_calls, n_penalized, group)
    if 0 < n_penalized < n_calls:
        raise ValueError(f"stats must all have a kl_penalty or all have none; {n_penalized} of {n_calls} have one")
    return LossStats(totals, n_penalized > 0 if n_calls else None)


@collectives.outside_graphs
def _over_ranks(totals: Tensor, n_calls: int, n_penalized: int, group: collectives.Group) -> tuple[Tensor, int, int]:
    collectives.check_group(group)
    device = collectives.exchange_device(group, totals.device)
    message = torch.cat([totals, totals.new_tensor([n_calls, n_penalized])])
    pooled = functools.reduce(torch.add, collectives.all_gather(message.to(device), group).cpu())
    return pooled[:-2].to(device), int(pooled[-2]), int(pooled[-1])
