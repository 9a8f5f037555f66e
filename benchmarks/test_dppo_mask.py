"""DPPO's mask on its own, beside the formula in torch.

The batches and the floor are those of batches.py. The compiled form writes bytes and views them as bools, which is
faster.
"""

import pytest
import torch

import rlkernels as rk
from benchmarks.batches import TENFOLD, assert_almost_all, label, make_batch, one_pass
from benchmarks.harness.contest import Case, Contender, ours, rival
from benchmarks.harness.section import Section
from benchmarks.loss_formulas import blocked_by_tv

SECTION = Section(
    "Masks and statistics",
    """
    The mask is `dppo_mask` with the binary total variation.
    """,
    order=60,
    is_in_manual=False,
)
OBJECTIVE = rk.DPPO(delta=0.2)


def plain(logprobs, old_logprobs, advantages, mask):
    return mask & ~blocked_by_tv(logprobs, old_logprobs, advantages)


def load_compiled():
    """The compiler stores bytes several times as fast as bools."""

    @torch.compile(fullgraph=True, dynamic=False)
    def as_bytes(logprobs, old_logprobs, advantages, mask):
        return torch.where(blocked_by_tv(logprobs, old_logprobs, advantages), 0, mask.float()).to(torch.uint8)

    return lambda *inputs: as_bytes(*inputs).view(torch.bool)


def check(theirs, expected):
    assert_almost_all(theirs == expected)


@pytest.mark.parametrize("size", ["big", TENFOLD])
def test_mask(bench, quick, size):
    batch = make_batch(size, quick)
    contenders = [
        ours(lambda *inputs: rk.dppo_mask(*inputs, objective=OBJECTIVE)),
        rival("eager", plain),
        Contender("compiled", load_compiled),
        one_pass(batch),
    ]
    bench(label("Mask", size), Case(batch, contenders, check, fresh_memory=batch.needs_fresh_memory))
