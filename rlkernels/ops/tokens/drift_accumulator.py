"""`DriftAccumulator`."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rlkernels import backends
from rlkernels._checks import check_choice
from rlkernels.objectives import DPPO, PPO, Rule
from rlkernels.ops.distributed import collectives, pooled_selection
from rlkernels.ops.tokens.drift_stats import (
    DEFAULT_QUANTILES,
    check_trust_regions,
    checked_quantiles,
    drift_tokens,
    scan_drift,
    with_quantiles,
)
from rlkernels.results import DRIFT_FIELDS, DRIFT_MAXIMA, DRIFT_SUMS, DriftStats


class DriftAccumulator:
    """Pools `drift_stats` over micro-batches and ranks. Its arguments are that function's.

    Call `update` for each micro-batch, `compute` for the statistics so far, and `reset` to start again. For exact
    quantiles it keeps one float for each token.
    """

    def __init__(
        self,
        *,
        dppo: DPPO = DPPO(),
        ppo: PPO = PPO(),
        quantiles: Iterable[float] = DEFAULT_QUANTILES,
        backend: str | None = None,
    ) -> None:
        check_trust_regions(dppo, ppo)
        self._dppo, self._ppo, self._quantiles = dppo, ppo, checked_quantiles(quantiles)
        if backend is not None:
            check_choice("backend", backend, backends.NAMES)
        self._backend = backend
        self.reset()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_dppo"], Rule):  # as the first release pickled it
            self._dppo, self._ppo = _objectives_with(state["_dppo"], state["_ppo"])

    def reset(self) -> None:
        self._totals: Tensor | None = None
        self._magnitudes: list[Tensor] = []

    def update(
        self,
        logprobs: Tensor,
        old_logprobs: Tensor,
        advantages: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        dppo: DPPO | None = None,
        ppo: PPO | None = None,
        divergence: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> None:
        """Adds a micro-batch, with no host sync. The arguments are those of `drift_stats`.

        `dppo` and `ppo` replace the accumulator's own for this micro-batch, as when δ or ε follows a schedule.
        """
        tokens = drift_tokens(logprobs, old_logprobs, advantages, mask, divergence, cu_seqlens)
        regions = self._dppo if dppo is None else dppo, self._ppo if ppo is None else ppo
        totals, magnitudes = scan_drift(tokens, *regions, self._backend)
        if self._totals is not None:
            if totals.device != self._totals.device:
                raise ValueError(
                    f"logprobs must be on {self._totals.device}, like earlier updates; got {totals.device}"
                )
            totals = _pool(self._totals, totals)
        self._totals = totals
        if self._quantiles:
            self._magnitudes.append(magnitudes)

    def compute(self, group: "collectives.Group | None" = None) -> DriftStats:
        """The statistics of every token since the last `reset`, in this process alone or on all ranks of `group`.

        Every rank of `group` must call it, with or without an update, and each gets the same result. Ranks may differ
        in backend and dtype. They exchange no tokens: one all-gather brings their totals, and four all-reduces of
        histograms find the quantiles, or eight if a rank has float64 log-probs.
        """
        totals = _no_tokens() if self._totals is None else self._totals
        if group is not None:
            return self._over_ranks(totals, group)
        if not self._magnitudes:
            return DriftStats(torch.cat([totals, totals.new_zeros(2 * len(self._quantiles))]), self._quantiles)
        return with_quantiles(totals, tuple(self._magnitudes), self._quantiles, self._backend)

    @collectives.outside_graphs
    def _over_ranks(self, totals: Tensor, group: collectives.Group) -> DriftStats:
        collectives.check_group(group)
        device = collectives.exchange_device(group, totals.device)
        settings = {
            "dppo": collectives.digest(self._dppo._rule().parameters, self._dppo.metric),
            "ppo": collectives.digest(self._ppo._rule().parameters),
            "quantiles": collectives.digest(self._quantiles),
        }
        has_float64 = any(part.dtype is torch.float64 for part in self._magnitudes)
        message = torch.cat([totals, totals.new_tensor([has_float64, *settings.values()])])
        rows = collectives.all_gather(message.to(device), group).cpu()
        ranks_have_float64, *digests = rows[:, len(DRIFT_FIELDS) :].T.tolist()
        for name, values in zip(settings, digests, strict=True):
            collectives.check_same(f"DriftAccumulator's {name}", values)

        pooled = functools.reduce(_pool, rows[:, : len(DRIFT_FIELDS)])
        n_tokens, n_nonfinite = pooled[:2].nan_to_num().tolist()  # bad offsets make a NaN, which `to_dict` reports
        dtype = torch.float64 if any(ranks_have_float64) else torch.float32
        neighbours = pooled_selection.order_statistics(
            self._magnitudes, int(n_tokens - n_nonfinite), self._quantiles, dtype, device, group
        )
        return DriftStats(torch.cat([pooled.to(device), neighbours]), self._quantiles)


def _objectives_with(dppo: Rule, ppo: Rule) -> tuple[DPPO, PPO]:
    """The inverse of their `_rule`. Both subtractions are exact, so the bounds keep their bits."""
    low, high, positive_ceiling, negative_ceiling = map(float, ppo.parameters)
    dual_clip = negative_ceiling if negative_ceiling < high else None
    ratio_cap = positive_ceiling if positive_ceiling < high else max(high, negative_ceiling)
    return (
        DPPO(dppo.name.removeprefix("dppo_"), *map(float, dppo.parameters)),
        PPO(1.0 - low, high - 1.0, dual_clip, ratio_cap),
    )


def _no_tokens() -> Tensor:
    values = [0.0] * len(DRIFT_SUMS) + [-torch.inf] * len(DRIFT_MAXIMA)
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _pool(left: Tensor, right: Tensor) -> Tensor:
    split = len(DRIFT_SUMS)
    return torch.cat([left[:split] + right[:split], left[split:].maximum(right[split:])])


# The first release pickled accumulators under this name.
sys.modules["rlkernels.ops.drift_accumulator"] = sys.modules[__name__]
