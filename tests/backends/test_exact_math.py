"""The kernels' exp and log equal the float64 functions rounded to float32."""

import math

import pytest
import torch

from rlkernels import backends
from rlkernels.backends.reference import exact
from tests.support.tokens import assert_same_bits

# The inputs whose float64 result lies closest to a float32 tie, from the full sweep. The last three of exp
# are those that float32 pairs get wrong first as their error bound is tightened.
# Eight inputs of log land exactly on a tie, and every backend rounds those to even.
HARDEST = {
    "exp": """-0x1.d2259ap+3 -0x1.e1dbe2p-8 0x1.fdff02p-17 -0x1.c1c4b8p-10 -0x1p-25 0x1.cd3982p-14 0x1.8d7cb6p-12
        0x1.747de2p-15 0x1.344e9cp-5 0x1.036492p+1 0x1.62b666p+1 0x1.84fdfcp-3 0x1.3a95ccp+1 -0x1.9b4d02p-2""",
    "log": """0x1.22d57p-65 0x1.827a74p-7 0x1.2f1fd6p+3 0x1.bacb4ap+25 0x1.c09d7cp+27 0x1.b121a6p+76 0x1.5190cp+78
        0x1.6351d8p+95 0x1.917748p-100 0x1.390ffp-93 0x1.98496ep-39 0x1.b97c7p-14 0x1.f0ddep-8 0x1.cb534cp+13""",
}
EDGES = [0.0, -0.0, 1.0, math.inf, -math.inf, math.nan, 1e-45, 3.4028234e38, 88.72283, 88.72284, -87.33655, -103.97208]


def check(kernel, function, x):
    actual = backends.load(kernel.backend).exact_math(function, x.to(kernel.device)).cpu()
    expected = getattr(exact, function)(x)
    if not torch.equal(actual.view(torch.int32), expected.view(torch.int32)):
        assert_same_bits([actual], [expected])


@pytest.mark.parametrize("function", HARDEST)
def test_hardest_inputs_and_a_sample_of_all(kernel, function):
    hardest = torch.tensor([*map(float.fromhex, HARDEST[function].split()), *EDGES])
    sample = torch.arange(-(2**31), 2**31, 2**17 + 1).int().view(torch.float32)
    check(kernel, function, torch.cat([hardest, sample]))


@pytest.mark.parametrize("length", [1, 8, 24, 504, 512, 520, 528, 1016, 1024])
def test_exp_redoes_a_hard_input_wherever_it_lies(kernel, length):
    """The C++ kernels note the hard inputs of a run, and then redo them two at a time."""
    if kernel.interpreted:
        pytest.skip("Triton has one way for every input")
    alone = torch.full((length, length), -1.0).fill_diagonal_(float.fromhex("-0x1.d2259ap+3"))
    up_to_the_end = torch.full((length, length), -1.0).where(torch.ones(length, length).tril(-1).bool(), -90.0)
    for row in torch.cat([alone, up_to_the_end])[::7]:
        check(kernel, "exp", row)


@pytest.mark.slow
@pytest.mark.parametrize("function", HARDEST)
def test_every_float32(kernel, function):
    # The interpreter would need hours; there the sweep takes every 1,021st input.
    step = 1021 if kernel.interpreted else 1
    chunk = 2**18 * step
    for start in range(-(2**31), 2**31, chunk):
        check(kernel, function, torch.arange(start, min(start + chunk, 2**31), step).int().view(torch.float32))
