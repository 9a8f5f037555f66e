"""The ranks that a sharded model lies on. They gather its weights in each call, so all must make the same calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from rlkernels.models.distributed.sharding import Sharding, sharding_of
from rlkernels.models.layouts import Contradiction, Unsupported
from rlkernels.ops.distributed.collectives import Group, all_sum, exchange_device

_Value = TypeVar("_Value")


class Ranks(NamedTuple):
    """A model that is whole on this rank, as under DDP, has no groups, and then nothing here communicates."""

    groups: list[Group]  # one for each dimension of the sharding
    sharding: Sharding

    @classmethod
    def of(cls, model: nn.Module) -> "Ranks":
        sharding = sharding_of(model)
        groups = dict.fromkeys(sharding.groups())
        return cls([group for group in groups if group is not None and group.size() > 1], sharding)

    def gather(self, value: _Value) -> list[_Value]:
        """Each rank's `value`."""
        by_rank = {dist.get_rank() if self.groups else 0: value}
        for group in self.groups:
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, by_rank, group)
            by_rank = {rank: each for part in parts for rank, each in part.items()}
        return [by_rank[rank] for rank in sorted(by_rank)]

    def any(self, holds: bool) -> bool:
        """Far cheaper than `gather`."""
        for group in self.groups:
            holds = bool(all_sum(torch.tensor([int(holds)], device=exchange_device(group, None)), group))
        return holds

    def first(self, value: _Value | None) -> _Value | None:
        """The same on every rank: that of the lowest which has one."""
        if not self.any(value is not None):
            return None
        return next(each for each in self.gather(value) if each is not None)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Around a forward. If it raises on any rank, it raises the same kind of error on all."""
        if not self.groups:
            yield
            return
        try:
            with self.sharding.completing_forward():
                yield
        except Exception as error:
            if self.sharding.is_out_of_step:
                raise
            first = self.first(told := _for_other_ranks(error))
            self.sharding.abandon()
            if first is None or first.args == told.args:
                raise
            raise first from error
        if (first := self.first(None)) is not None:
            self.sharding.abandon()
            raise first


def _for_other_ranks(error: Exception) -> Exception:
    """Any other error may hold what cannot be pickled."""
    if isinstance(error, Unsupported):
        return Unsupported(str(error), error.at_best)
    if isinstance(error, Contradiction):
        return type(error)(str(error))
    kind = torch.OutOfMemoryError if isinstance(error, torch.OutOfMemoryError) else RuntimeError
    return kind(f"the model failed on rank {dist.get_rank()} with {type(error).__name__}: {error}")
