"""Gathers the metrics of one micro-batch on the device, then pools them in one collective and one transfer."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

Pool = Callable[[Sequence[float]], float]


class Metrics:
    """Every rank must add the same names in the same order. `counted` says which of the values enter a metric."""

    def __init__(self) -> None:
        self._pools: dict[str, Pool | None] = {}
        self._parts: list[Tensor] = []

    def fraction(self, name: str, total: Tensor, count: Tensor) -> None:
        """The ranks' totals over the ranks' counts."""
        self._pools[name] = None
        self._parts += [total.detach(), count]

    def per_rank(self, name: str, value: Tensor, pool: Pool = fmean) -> None:
        """`pool` of the ranks' values, leaving out NaN."""
        self._pools[name] = pool
        self._parts.append(value.detach())

    def mean(self, name: str, values: Tensor, counted: Tensor) -> None:
        self.fraction(name, values.detach().where(counted, 0).sum(), counted.sum())

    def mean_of_ranks(self, name: str, values: Tensor, counted: Tensor) -> None:
        """Each rank weighs the same, however many values it has."""
        self.per_rank(name, values.where(counted, 0).sum() / counted.sum().clamp(min=1))

    def extreme(self, name: str, values: Tensor, counted: Tensor, pool: Pool, empty: float = 0.0) -> None:
        """`pool` is `min` or `max`. Indexing by `counted` would wait for the device."""
        found = values.where(counted, torch.inf).amin() if pool is min else values.where(counted, -torch.inf).amax()
        self.per_rank(name, found.where(counted.any(), empty), pool)

    def clip_ratios(self, clipped: Tensor, advantages: Tensor, counted: Tensor) -> None:
        """TRL's five metrics under `clip_ratio/`, from one row for each rollout."""
        low, high = clipped & counted & (advantages < 0), clipped & counted & (advantages > 0)
        for name, flags in (("low_mean", low), ("high_mean", high), ("region_mean", low | high)):
            self.mean("clip_ratio/" + name, flags, counted)
        for name, flags, pool in (("low_min", low, min), ("high_max", high, max)):
            self.extreme("clip_ratio/" + name, flags.sum(1) / counted.sum(1), counted.any(1), pool, empty=math.nan)

    def pooled(self, accelerator: Any) -> dict[str, float]:
        local = torch.stack([part.to(accelerator.device, torch.float32) for part in self._parts])
        columns = iter(accelerator.gather(local[None]).T.tolist())
        metrics = {}
        for name, pool in self._pools.items():
            if pool is None:
                metrics[name] = sum(next(columns)) / max(sum(next(columns)), 1.0)
            else:
                numbers = [value for value in next(columns) if not math.isnan(value)]
                metrics[name] = pool(numbers) if numbers else math.nan
        return metrics
