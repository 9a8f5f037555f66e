"""DPPO's mask on its own, beside the formula in torch."""

import pytest
import torch

import rlkernels as rk
from benchmarks.batches import assert_almost_all, make_batch, one_pass
from benchmarks.harness.contest import Case, Contender, ours, rival
from benchmarks.loss_formulas import blocked_by_tv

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


def mask_case(size, quick):
    batch = make_batch(size, quick)
    contenders = [
        ours(lambda *inputs: rk.dppo_mask(*inputs, objective=OBJECTIVE)),
        rival("eager", plain),
        Contender("compiled", load_compiled),
        one_pass(batch),
    ]
    return Case(f"Mask, {batch.label}", batch, contenders, check, seconds=0.5, fresh_memory=batch.needs_fresh_memory)


@pytest.mark.parametrize("size", ["large", "tenfold"])
def test_mask(bench, quick, size):
    bench(f"mask/{size}", mask_case(size, quick))
