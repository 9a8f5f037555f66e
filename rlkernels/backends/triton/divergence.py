"""The divergence of two softmaxes and its gradient, with the arithmetic of csrc/vocab/divergence.h.

One program takes one row of a tile.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rlkernels.backends.triton.exact import INFINITY, at_least
from rlkernels.backends.triton.fast import LOG2_E, log1p, narrow
from rlkernels.backends.triton.launch import launch, run_time_range
from rlkernels.backends.triton.vocab_rows import load_y, row_options
from rlkernels.backends.vocab_interface import Metric, Softmax

# A thread takes eight logits of each policy a step, which is one 128-bit load in half precision.
_STEP = tl.constexpr(2048)
_NEAR = tl.constexpr(0.5)  # a smaller log-ratio goes through a series
_SMALLEST_NORMAL = tl.constexpr(2.0**-126)
_UNSPECIALIZED = ["constants_ptr", "other_constants_ptr", "beta_ptr"]


@triton.jit
def _exp_remainder(x: tl.tensor) -> tl.tensor:
    """eˣ − 1 − x, within ±_NEAR."""
    series = tl.fma(x, 1 / 40320, 1 / 5040)
    series = tl.fma(x, tl.fma(x, series, 1 / 720), 1 / 120)
    series = tl.fma(x, tl.fma(x, series, 1 / 24), 1 / 6)
    return x * x * tl.fma(x, series, 0.5)


@triton.jit
def _weighted(p: tl.tensor, log_ratio: tl.tensor) -> tl.tensor:
    return tl.where(p == 0, 0.0, p * log_ratio)


@triton.jit
def _gap(p: tl.tensor, q: tl.tensor, log_ratio: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(log_ratio) < _NEAR, q * (log_ratio + _exp_remainder(log_ratio)), p - q)


@triton.jit
def _kl_term(p: tl.tensor, q: tl.tensor, log_ratio: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(log_ratio) < _NEAR, p * _exp_remainder(-log_ratio), _weighted(p, log_ratio) + (q - p))


# Each metric gives the tokens' terms, and their slopes by ln p.


@triton.jit
def _kl(p: tl.tensor, q: tl.tensor, log_ratio: tl.tensor, beta: tl.tensor) -> tl.tuple:
    return _kl_term(q, p, -log_ratio), _gap(p, q, log_ratio)


@triton.jit
def _reverse_kl(p: tl.tensor, q: tl.tensor, log_ratio: tl.tensor, beta: tl.tensor) -> tl.tuple:
    return _kl_term(p, q, log_ratio), _weighted(p, log_ratio)


@triton.jit
def _tv(p: tl.tensor, q: tl.tensor, log_ratio: tl.tensor, beta: tl.tensor) -> tl.tuple:
    gap = _gap(p, q, log_ratio)
    return 0.5 * tl.abs(gap), 0.5 * p * tl.where(gap > 0, 1.0, tl.where(gap < 0, -1.0, gap))


@triton.jit
def _jsd(p: tl.tensor, q: tl.tensor, log_ratio: tl.tensor, beta: tl.tensor) -> tl.tuple:
    p_is_larger = log_ratio > 0
    mixture = (1 - beta) * p + beta * q
    excess = tl.where(p_is_larger, beta, 1 - beta) * tl.abs(_gap(p, q, log_ratio))
    larger = log1p(excess / at_least(mixture, _SMALLEST_NORMAL))
    policy_ratio = tl.where(p_is_larger, larger, larger + log_ratio)
    other_ratio = tl.where(p_is_larger, larger - log_ratio, larger)
    values = (1 - beta) * _kl_term(p, mixture, policy_ratio) + beta * _kl_term(q, mixture, other_ratio)
    return values, (1 - beta) * _weighted(p, policy_ratio)


_METRICS = {"kl": _kl, "reverse_kl": _reverse_kl, "jsd": _jsd, "tv": _tv}


@triton.jit
def _row_constants(constants_ptr: tl.tensor, other_constants_ptr: tl.tensor) -> tl.tuple:
    log_mass_ratio = tl.log(tl.load(constants_ptr + 1) / tl.load(other_constants_ptr + 1))
    return _softmax_constants(constants_ptr), _softmax_constants(other_constants_ptr), log_mass_ratio.to(tl.float32)


@triton.jit
def _softmax_constants(ptr: tl.tensor) -> tl.tuple:
    peak, inv_mass = tl.load(ptr).to(tl.float32), (1.0 / tl.load(ptr + 1)).to(tl.float32)
    inv_temperature, inv_softcap = tl.load(ptr + 2), tl.load(ptr + 3).to(tl.float32)
    return peak, inv_mass, inv_temperature.to(tl.float32), (inv_temperature * LOG2_E).to(tl.float32), inv_softcap


@triton.jit
def _read(logits_ptr: tl.tensor, inside: tl.tensor, constants: tl.tuple, SOFTCAP: tl.constexpr) -> tl.tuple:
    """y, z and the probability."""
    peak, inv_mass, inv_temperature, rate, inv_softcap = constants
    y = load_y(logits_ptr, inside, inv_softcap) if SOFTCAP else load_y(logits_ptr, inside, None)
    below_peak = tl.where(inside, y - peak, -INFINITY)
    return y, below_peak * inv_temperature, tl.exp2(below_peak * rate) * inv_mass


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "sums_ptr"])
def _divergence_kernel(
    sums_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    other_logits_ptr: tl.tensor,
    constants_ptr: tl.tensor,
    other_constants_ptr: tl.tensor,
    width: tl.tensor,
    beta: tl.tensor,
    beta_ptr: tl.tensor,
    METRIC: tl.constexpr,
    SOFTCAP: tl.constexpr,
    OTHER_SOFTCAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    weight = tl.full((), beta, tl.float32) if beta_ptr is None else tl.load(beta_ptr).to(tl.float32)
    policy, other, log_mass_ratio = _row_constants(constants_ptr + 4 * row, other_constants_ptr + 4 * row)
    values, slopes = tl.zeros((_STEP,), tl.float32), tl.zeros((_STEP,), tl.float32)
    for start in run_time_range(0, width, _STEP):
        columns = start + tl.arange(0, _STEP)
        _y, z, p = _read(logits_ptr + row * width + columns, columns < width, policy, SOFTCAP)
        _y, other_z, q = _read(other_logits_ptr + row * width + columns, columns < width, other, OTHER_SOFTCAP)
        value, slope = METRIC.call(p, q, z - other_z - log_mass_ratio, weight)
        values += value
        slopes += slope
    sums_ptr += 2 * row
    tl.store(sums_ptr, tl.load(sums_ptr) + tl.sum(values.to(tl.float64)))
    tl.store(sums_ptr + 1, tl.load(sums_ptr + 1) + tl.sum(slopes.to(tl.float64)))


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "upstream_ptr"])
def _divergence_gradient_kernel(
    out_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    other_logits_ptr: tl.tensor,
    constants_ptr: tl.tensor,
    other_constants_ptr: tl.tensor,
    width: tl.tensor,
    beta: tl.tensor,
    beta_ptr: tl.tensor,
    METRIC: tl.constexpr,
    SOFTCAP: tl.constexpr,
    OTHER_SOFTCAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    weight = tl.full((), beta, tl.float32) if beta_ptr is None else tl.load(beta_ptr).to(tl.float32)
    policy, other, log_mass_ratio = _row_constants(constants_ptr + 4 * row, other_constants_ptr + 4 * row)
    chain = policy[2] * policy[4] if SOFTCAP else policy[2]
    grad_row, times_slopes = tl.load(upstream_ptr + 2 * row), tl.load(upstream_ptr + 2 * row + 1)
    for start in run_time_range(0, width, _STEP):
        columns = start + tl.arange(0, _STEP)
        y, z, p = _read(logits_ptr + row * width + columns, columns < width, policy, SOFTCAP)
        _y, other_z, q = _read(other_logits_ptr + row * width + columns, columns < width, other, OTHER_SOFTCAP)
        _value, slope = METRIC.call(p, q, z - other_z - log_mass_ratio, weight)
        gradient = (chain * grad_row) * slope - (chain * times_slopes) * p
        if SOFTCAP:
            gradient *= tl.fma(-y, y, 1.0)
        gradient = narrow(tl.where(grad_row == 0, 0.0, gradient), out_ptr.dtype.element_ty)
        tl.store(out_ptr + row * width + columns, gradient, mask=columns < width)


def divergence_sums(policy: Softmax, other: Softmax, metric: Metric, sums: Tensor) -> None:
    arguments = _arguments(policy, other, metric)
    launch(_divergence_kernel, (len(sums),), sums.device, sums, *arguments, **row_options())


def divergence_gradient(policy: Softmax, other: Softmax, metric: Metric, upstream: Tensor, out: Tensor) -> None:
    arguments = _arguments(policy, other, metric)
    launch(_divergence_gradient_kernel, (len(out),), out.device, out, upstream, *arguments, **row_options())


def _arguments(policy: Softmax, other: Softmax, metric: Metric) -> tuple[Any, ...]:
    tensors = policy.logits, other.logits, policy.constants, other.constants
    beta = (0.0, metric.beta) if isinstance(metric.beta, Tensor) else (metric.beta, None)
    return *tensors, policy.logits.shape[1], *beta, _METRICS[metric.name], policy.has_softcap, other.has_softcap
