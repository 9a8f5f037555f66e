"""`drift_stats`."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels import backends
from rlkernels._checks import check_number
from rlkernels.backends.interface import Tokens
from rlkernels.objectives import DPPO, PPO, Rule
from rlkernels.ops.arguments import check_instance, result_dtype
from rlkernels.ops.registration import Op
from rlkernels.ops.tokens.inputs import gather_tokens, objective_rule
from rlkernels.results import DRIFT_FIELDS, DriftStats

DEFAULT_QUANTILES = (0.5, 0.9, 0.99)
MAX_QUANTILES = 128


class Scan(NamedTuple):
    totals: Tensor
    magnitudes: Tensor


def drift_stats(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dppo: DPPO = DPPO(),
    ppo: PPO = PPO(),
    quantiles: Iterable[float] = DEFAULT_QUANTILES,
    divergence: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    backend: str | None = None,
) -> DriftStats:
    """How far the probabilities of the live tokens have moved, and which of them `dppo` and `ppo` would stop.

    `DriftStats` describes the result. The op takes one float32 of memory for each token.

    Args:
        advantages: without them every advantage is 0, so no token counts as blocked or clipped.
        dppo: the settings by which a token counts as blocked.
        ppo: the settings by which a token counts as clipped.
        quantiles: up to 128 levels from 0 to 1. The quantiles of |p − q| are exact at any size, and are interpolated
            like those of `torch.quantile`. The level 0.999 gives the key `policy_drift_abs_p_q99.9`.
        divergence: pass it if your loss got one, so that both count the same tokens as blocked.

    The other arguments are those of `policy_loss`.
    """
    tokens = drift_tokens(logprobs, old_logprobs, advantages, mask, divergence, cu_seqlens)
    levels = checked_quantiles(quantiles)
    totals, magnitudes = scan_drift(tokens, dppo, ppo, backend)
    return with_quantiles(totals, (magnitudes,), levels, backend)


def drift_tokens(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor | None,
    mask: Tensor | None,
    divergence: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Tokens:
    if advantages is None and isinstance(logprobs, Tensor):
        advantages = torch.zeros((), dtype=torch.float32, device=logprobs.device).expand(logprobs.shape)
    return gather_tokens(logprobs, old_logprobs, advantages, mask, divergence=divergence, cu_seqlens=cu_seqlens)


def check_trust_regions(dppo: DPPO, ppo: PPO) -> None:
    check_instance("dppo", dppo, DPPO, "DPPO()")
    check_instance("ppo", ppo, PPO, "PPO()")


def checked_quantiles(quantiles: Iterable[float]) -> tuple[float, ...]:
    if not isinstance(quantiles, Iterable):
        raise TypeError(f"quantiles must be a sequence of numbers in [0, 1]; got {quantiles!r}")
    levels = tuple(quantiles)
    if len(levels) > MAX_QUANTILES:
        raise ValueError(f"quantiles may hold at most {MAX_QUANTILES} levels; got {len(levels)}")
    for level in levels:
        check_number("each of quantiles", level, or_equal=True, at_most=1)
    return tuple(float(level) for level in levels)


def scan_drift(tokens: Tokens, dppo: DPPO, ppo: PPO, backend: str | None) -> Scan:
    check_trust_regions(dppo, ppo)
    device = tokens.logprobs.device
    rules = objective_rule(dppo, device, tokens.divergence is not None), objective_rule(ppo, device)
    return _scan_op(tokens, _ScanOptions(*rules, backend))


def with_quantiles(
    totals: Tensor, magnitudes: tuple[Tensor, ...], levels: tuple[float, ...], backend: str | None
) -> DriftStats:
    if levels:
        totals = torch.cat([totals, _select_op(_Keys(totals, magnitudes), _SelectOptions(levels, backend))])
    return DriftStats(totals, levels)


class _ScanOptions(NamedTuple):
    dppo: Rule
    ppo: Rule
    backend: str | None


def _scan(tokens: Tokens, options: _ScanOptions) -> Scan:
    return Scan(*backends.select(options.backend, tokens.logprobs).drift_scan(tokens, options.dppo, options.ppo))


def _fake_scan(tokens: Tokens, options: _ScanOptions) -> Scan:
    like = tokens.logprobs
    totals = like.new_empty(len(DRIFT_FIELDS), dtype=torch.float64)
    return Scan(totals, like.new_empty(like.numel(), dtype=result_dtype(like)))


class _Keys(NamedTuple):
    totals: Tensor
    magnitudes: tuple[Tensor, ...]


class _SelectOptions(NamedTuple):
    levels: tuple[float, ...] | Tensor
    backend: str | None


def _select(keys: _Keys, options: _SelectOptions) -> Tensor:
    kernels = backends.select(options.backend, max(keys.magnitudes, key=Tensor.element_size))
    return kernels.order_statistics(keys.magnitudes, keys.totals, options.levels)


_scan_op = Op("drift_scan", _scan, _fake_scan)
_select_op = Op("order_statistics", _select, lambda keys, options: keys.totals.new_empty(2 * len(options.levels)))
