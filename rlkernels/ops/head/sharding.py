"""A vocabulary that is sharded over ranks.

A shard is one more tile of the logits. Each rank scans its own, and the ranks exchange and merge their partials just as
the tiles of a head do. With the merged totals, the backward of a shard is local.

For N tokens and K extra ids, a rank sends 8·N·(4 + K) bytes of partials, after one small message that compares the
arguments. A head adds an all-reduce of 4·N·H bytes if the hidden states need a gradient. Neither grows with the
vocabulary. A divergence sends partials for each of its heads, and 16·N bytes of sums.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from rlkernels.backends.vocab_interface import IGNORED_ID, Transform, VocabBackend
from rlkernels.ops.distributed import collectives
from rlkernels.ops.head.scoring import Scored


class Shard:
    """This rank's `width` columns. Creating it is a collective, which also compares the ranks' arguments."""

    def __init__(
        self,
        group: collectives.Group,
        width: int,
        ids: Tensor,
        transform: Transform,
        entropy: bool,
        more_to_compare: Mapping[str, Iterable[float]] | None = None,
    ) -> None:
        collectives.check_group(group)
        live = ids[:, :1] != IGNORED_ID
        compared = {
            "the number of tokens and of extra_ids": ids.shape,
            "temperature, logit_scale and softcap": [_summary(x, live[:, 0]) for x in transform if x is not None],
            "entropy": [entropy],
            **(more_to_compare or {}),
        }
        numbers = ids.new_tensor([width, *map(collectives.digest, compared.values())])
        message = torch.cat([numbers, checksum(ids.where(live, IGNORED_ID))])
        widths, *digests = collectives.all_gather(message, group).T.tolist()
        for name, values in zip((*compared, "token_ids, mask and extra_ids"), digests, strict=True):
            collectives.check_same(name, values)

        self.group, self.width, self.widths, self.widest = group, width, widths, max(widths)
        self.offset, self.vocab_size = sum(widths[: group.rank()]), sum(widths)
        if not self.vocab_size:
            raise ValueError("the vocabulary must not be empty; got an empty shard on every rank of the group")

    def merged(self, own: Scored, ids: Tensor, transform: Transform, kernels: VocabBackend) -> Scored:
        """Turns the totals and `picked` of this shard's columns into the results for the whole vocabulary."""
        if not self.width:
            own.totals.zero_()[:, 0] = -torch.inf
        gathered = collectives.all_gather(torch.cat([own.totals, own.picked], 1), self.group)
        partials, picked_by_rank = gathered.split([own.totals.shape[1], own.picked.shape[1]], 2)
        whole = own._replace(picked=picked_by_rank.sum(0))
        kernels.merge_partials(
            partials.contiguous(), whole.picked, ids, self.vocab_size, transform.inv_temperature, whole.scores
        )
        return whole


def _summary(factor: float | Tensor, live: Tensor) -> float:
    if not isinstance(factor, Tensor):
        return factor
    return float(factor if factor.dim() == 0 else checksum(factor.where(live, 0).view(torch.int64)) >> 11)


def checksum(values: Tensor) -> Tensor:
    """Changes with any one value and with a swap of two."""
    return (values.flatten() * torch.arange(1, 2 * values.numel() + 1, 2, device=values.device)).sum(0, keepdim=True)
