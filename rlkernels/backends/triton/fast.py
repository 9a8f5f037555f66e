"""exp and tanh to a few units in the last place, for loops over a whole vocabulary."""

import math

import triton
import triton.language as tl

from rlkernels.backends.triton.exact import at_least

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))


@triton.jit
def exponent(below_peak: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """The argument for tl.exp2. It is finite for −inf, so that its product with a weight of 0 is 0."""
    return at_least(below_peak * rate, -200.0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The fit of csrc/simd/fast.h. The hardware's own tanh is good to 11 bits, which a softcap of 30 would magnify."""
    magnitude = tl.abs(x)
    square = x * x
    series = tl.fma(square, -0.00035840503, 0.00230126)
    series = tl.fma(series, square, -0.007946055)
    series = tl.fma(series, square, 0.021486698)
    series = tl.fma(series, square, -0.05387985)
    series = tl.fma(series, square, 0.13332346)
    series = tl.fma(series, square, -0.33333296)
    near = tl.fma(magnitude * square, series, magnitude)
    e = tl.exp2(magnitude * (-2 * LOG2_E))
    far = 1.0 - (e + e) / (1.0 + e)
    result = tl.where(magnitude < 1.0, near, far)
    return tl.where(x < 0, -result, result)
