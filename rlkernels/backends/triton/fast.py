"""exp, tanh and log1p to a few units in the last place, and rounding, for loops over a whole vocabulary."""

import math

import triton
import triton.language as tl

from rlkernels.backends.triton.dtypes import narrow as narrow_by_hand
from rlkernels.backends.triton.exact import at_least
from rlkernels.backends.triton.launch import INTERPRETED

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def exponent(below_peak: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """The argument for tl.exp2. It is finite for −inf, so that its product with a weight of 0 is 0."""
    return at_least(below_peak * rate, -200.0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The hardware's own tanh is good to 11 bits, which a softcap of 30 would magnify."""
    # A minimax fit of (tanh(x) − x)/x³ on [0, 0.85].
    square = x * x
    series = tl.fma(square, 0.0014401793, -0.007142827)
    series = tl.fma(series, square, 0.021121092)
    series = tl.fma(series, square, -0.053796463)
    series = tl.fma(series, square, 0.13331479)
    series = tl.fma(series, square, -0.33333266)
    near = tl.fma(x * square, series, x)
    # 1 − 2e/(1 + e), with e = exp(−2|x|). A division would spend four more instructions on the range of its divisor.
    twice_e = tl.exp2(tl.fma(tl.abs(x), -2 * LOG2_E, 1.0))
    divisor_squared = tl.fma(tl.fma(twice_e, 0.25, 1.0), twice_e, 1.0)
    far = tl.fma(-twice_e, tl.rsqrt(divisor_squared), 1.0)
    # Masking both sides makes this one instruction.
    signed = (far.to(tl.uint32, bitcast=True) & 0x7FFFFFFF) | (x.to(tl.uint32, bitcast=True) & 0x80000000)
    return tl.where(tl.abs(x) < 0.85, near, signed.to(tl.float32, bitcast=True))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """For x ≥ 0. Near 0 it is 2·atanh(s), with s = x / (2 + x)."""
    s = x / (2.0 + x)
    square = s * s
    series = tl.fma(square, tl.fma(square, tl.fma(square, 2 / 9, 2 / 7), 2 / 5), 2 / 3)
    return tl.where(x < 0.4, s * tl.fma(square, series, 2.0), tl.log(1.0 + x))


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The bits of `dtypes.narrow`, but for a NaN's payload. Only the interpreter needs the rounding spelled out."""
    if _INTERPRETED:
        x = narrow_by_hand(x, dtype)
    return x.to(dtype)
