"""Moves the rollouts of a process group to the ranks that will run them, and their results back.

Every rank works out the same deal from a digest of all sequences. Only then do tokens travel, straight from their owner
to the rank that runs them, and without their padding.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor, nn

from rlkernels.models import dispatch, wrappers
from rlkernels.models.batch import Sequences, joined, read_batch
from rlkernels.models.distributed.deal import Planner, deal, deal_in_rounds
from rlkernels.models.distributed.exchange import Side, exchange, gather_checked
from rlkernels.models.distributed.ranks import Ranks
from rlkernels.models.layouts import Layout
from rlkernels.models.plan import Forest, plan_padded, plan_rows
from rlkernels.ops.distributed import collectives
from rlkernels.ops.tree.prefix_tree import sort_sequences

# Beyond so many tokens in all, the digest has one number for a block of them, and prefixes are seen in whole blocks.
_DIGEST_SIZE = 2**19


class _Holdings(NamedTuple):
    """Of one rank or of all, with an entry for each rollout."""

    lengths: np.ndarray
    lengths_to_run: np.ndarray  # 0 if it is not run
    needs_graph: np.ndarray


class Pool:
    """The rollouts of all ranks, dealt out again so that a prefix is shared and the ranks finish together.

    Every rank of `group` must build it, and make the same calls of `take` and `give_back`. Ranks may differ in the
    shape of their batches, and may have no rollouts. Bad input on one rank raises on all. A pool for scoring without a
    graph is built under `torch.no_grad()`. A rollout that will not be run stays with its owner.

    Attributes:
        input_ids, attention_mask, mask, needs_gradient: the batch that this rank is to run, padded on the right.
    """

    @torch.compiler.disable
    def __init__(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        mask: Tensor | None = None,
        needs_gradient: Tensor | None = None,
        *,
        group: collectives.Group,
        max_tokens: int | None = None,
        score_all: bool = True,
    ) -> None:
        def read() -> tuple[Sequences, Mapping[str, object], _Holdings]:
            dispatch.RunOptions(max_tokens, score_all=score_all).check()
            batch = read_batch(input_ids, attention_mask, mask, needs_gradient, {}, wrappers.vocab_size(model))
            to_run = batch.lengths_to_run(whole=False) * (batch.needs_gradient | score_all)
            settings = {"max_tokens": max_tokens, "score_all": score_all, "the grad mode": torch.is_grad_enabled()}
            return batch, settings, _Holdings(batch.lengths, to_run, batch.needs_gradient & torch.is_grad_enabled())

        batch, by_rank = gather_checked(read, group)
        pooled = _Holdings._make(map(np.concatenate, zip(*by_rank, strict=True)))
        owners = np.arange(group.size()).repeat([len(each.lengths) for each in by_rank])
        is_own = owners == group.rank()
        runners = owners.copy()
        forest = _forest(batch, pooled, is_own, group)
        runners[forest.sequences] = _dealt(forest, model, batch.device, group, max_tokens)

        is_dealt = runners == group.rank()
        columns = [np.arange(length) for length in pooled.lengths[is_dealt]]
        self._own = Side.of(batch.columns, batch.width, runners[is_own], group, batch.device)
        self._dealt = Side.of(columns, max([1, *map(len, columns)]), owners[is_dealt], group, batch.device)
        self._group = group

        is_scored = np.zeros(input_ids.shape, bool)
        for row, real, sources in zip(is_scored, batch.columns, batch.sources, strict=True):
            row[real[sources + 1]] = True
        taken = self.take(
            {
                "input_ids": input_ids.long(),
                "attention_mask": torch.ones_like(input_ids, dtype=torch.bool),
                "mask": torch.from_numpy(is_scored).to(batch.device),
                "needs_gradient": torch.from_numpy(batch.needs_gradient).to(batch.device),
            }
        )
        self.input_ids: Tensor = taken["input_ids"]
        self.attention_mask: Tensor = taken["attention_mask"]
        self.mask: Tensor = taken["mask"]
        self.needs_gradient: Tensor = taken["needs_gradient"]

    @overload
    def take(self, values: Tensor, fill: float | None = None) -> Tensor: ...
    @overload
    def take(self, values: Mapping[str, Tensor | None], fill: Mapping[str, float] | None = None) -> dict[str, Any]: ...
    def take(self, values: Any, fill: Any = None) -> Any:
        """From values about this rank's own rollouts, those about the rollouts that it is to run. They have no graph.

        Args:
            values: `[B, T, ...]` in the layout of `input_ids`, or one value a sequence as `[B]` or `[B, 1]`. Several in
                a dict travel together, and None stays None.
            fill: what the result holds under the padding, instead of 0. With it, the ranks may differ in the last
                dimension of a `[B, T, K]`, which is filled up to the largest.
        """
        return self._moved(values, fill, self._own, self._dealt)

    @overload
    def give_back(self, values: Tensor) -> Tensor: ...
    @overload
    def give_back(self, values: Mapping[str, Tensor | None]) -> dict[str, Any]: ...
    def give_back(self, values: Any) -> Any:
        """The inverse of `take`."""
        return self._moved(values, None, self._dealt, self._own)

    @torch.compiler.disable
    def _moved(self, values: Any, fill: Any, source: Side, target: Side) -> Any:
        if isinstance(values, Mapping):
            return exchange(values, fill or {}, source, target, self._group)
        fills = {} if fill is None else {"values": fill}
        return exchange({"values": values}, fills, source, target, self._group)["values"]


def _forest(batch: Sequences, pooled: _Holdings, is_own: np.ndarray, group: collectives.Group) -> Forest:
    """Of the rollouts that will run. The deal alone rests on the digest, so a collision in it could only cost time."""
    lengths = pooled.lengths_to_run
    block = max(1, math.ceil(lengths.sum() / _DIGEST_SIZE))
    counts = -(-lengths // block)
    own = [_block_hashes(ids[:n], block) for ids, n in zip(batch.token_ids, lengths[is_own], strict=True)]
    # A sum needs no padding, where a gather would be as large as the largest share times the ranks.
    digest = np.zeros(counts.sum(), np.int64)
    digest[is_own.repeat(counts)] = joined(own)
    message = torch.from_numpy(digest).to(collectives.exchange_device(group, batch.device))
    digests = np.split(collectives.all_sum(message, group).cpu().numpy(), counts.cumsum())

    sequences = np.flatnonzero(lengths)
    order, shared_blocks = sort_sequences([digests[each] for each in sequences.tolist()])
    sequences = sequences[order]
    shorter = np.minimum(lengths[sequences], np.roll(lengths[sequences], 1))
    shared = np.minimum(shared_blocks * block, shorter)
    return Forest(sequences, lengths[sequences], shared, pooled.needs_graph[sequences])


def _block_hashes(token_ids: np.ndarray, block: int) -> np.ndarray:
    blocks = np.zeros((-(-len(token_ids) // block), block), np.int64)
    blocks.ravel()[: len(token_ids)] = token_ids + 1
    return blocks @ _multipliers(block)


@functools.lru_cache(maxsize=1)
def _multipliers(block: int) -> np.ndarray:
    return np.random.PCG64(0).random_raw(block).view(np.int64) | 1


def _dealt(
    forest: Forest, model: nn.Module, device: torch.device, group: collectives.Group, max_tokens: int | None
) -> np.ndarray:
    """By what the calls of this model will cost."""
    wanted = Layout.SHARED if max_tokens is None else Layout.CARRIED
    _, layouts = gather_checked(lambda: (None, {}, dispatch.best_layout(model, device, wanted).layout), group)
    layout = min(layouts)
    if layout < Layout.SHARED:
        forest = forest._replace(shared=np.zeros_like(forest.shared))
    if not Ranks.of(model).groups:
        return deal(forest, group.size())
    budget = math.inf if max_tokens is None else max(max_tokens, forest.lengths.max(initial=0))
    call_cost = dispatch.cost_of_a_call(device, is_sharded=True)
    return deal_in_rounds(forest, group.size(), _planner(layout, budget, call_cost))


def _planner(layout: Layout, budget: float, call_cost: int) -> Planner:
    if layout < Layout.PACKED:
        return lambda forest, _: plan_padded(forest, budget, call_cost if layout == Layout.PADDED else 0)
    return lambda forest, may_hold: plan_rows(forest, budget, call_cost, may_hold and layout == Layout.CARRIED, True)
