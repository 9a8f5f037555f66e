"""Objectives that are written in Python, beside the same formulas in torch and beside a hand-written kernel.

The batch, the work and the rivals are those of test_policy_loss.py. The first call is that of a function which no
earlier call has seen: it is traced, laid out and run, and on a GPU also compiled.
"""

import itertools
from functools import partial

import pytest
import torch

import rlkernels as rk
from benchmarks.batches import label, make_batch, one_pass
from benchmarks.harness.contest import Case, ours, rival
from benchmarks.harness.section import Section
from benchmarks.loss_formulas import ratio_of
from benchmarks.test_policy_loss import Loss, check, fused, in_torch

FIRST_CALL, AS_FUNCTION = label("First call of a new objective", "big"), label("DPPO as a function", "big")


def ipo(logprobs, old_logprobs, advantages, mask):
    log_ratio = (logprobs - old_logprobs).clamp(-20, 20)
    outside = (logprobs.detach().exp() - old_logprobs.exp()).abs() > 0.3
    return 1e-3 * log_ratio**2 - torch.where(outside, 0, advantages * log_ratio.exp()), outside


def drpo(logprobs, old_logprobs, advantages, mask):
    ratio = ratio_of(logprobs, old_logprobs)
    return (advantages.abs() * old_logprobs.exp() * (ratio - 1) ** 2 / 25 - advantages * ratio,)


LOSSES = {"IPO": Loss(rk.IPO(0.3, 1e-3), ipo, None), "DRPO": Loss(rk.DRPO(12.5), drpo, None)}

SECTION = Section(
    "Custom objectives",
    """
    IPO and DRPO are [written as Python functions](objectives.md#writing-your-own). The last case sets DPPO, written
    that way, beside our hand-written kernel.
    """,
    order=52,
    is_in_manual=False,
)


@pytest.fixture
def batch(quick):
    batch = make_batch("big", quick)
    batch.logprobs.requires_grad_()
    return batch


@pytest.mark.parametrize("name", LOSSES)
def test_loss(bench, batch, name):
    loss = LOSSES[name]
    contenders = [
        ours(fused(loss, batch)),
        rival("eager", in_torch(loss)),
        rival("compiled", in_torch(loss, partial(torch.compile, fullgraph=True, dynamic=False))),
        one_pass(batch),
    ]
    bench(label(f"{name} loss", "big"), Case(batch, contenders, check, fresh_memory=batch.needs_fresh_memory))


def test_first_call(bench, batch):
    counter = itertools.count(1)

    def step(*inputs):
        kappa = 1e-3 * next(counter)  # a constant of the program, so no cache knows this one

        @rk.custom_objective
        def unseen(token, delta=0.3):
            outside = (token.prob - token.old_prob).abs() > delta
            gain = torch.where(outside, 0.0, token.advantage * token.ratio)
            return rk.Term(kappa * token.log_ratio**2 - gain, clipped=outside)

        return fused(Loss(unseen(), ipo, None), batch)(*inputs)

    bench(FIRST_CALL, Case(batch, [ours(step)], None))


@rk.custom_objective
def dppo(token, delta=0.15, delta_high=0.15, ratio_cap=10.0):
    change = token.prob - token.old_prob
    blocked = torch.where(token.advantage > 0, change > delta_high, change < -delta)
    capped = token.ratio > ratio_cap
    loss = -token.advantage * torch.where(capped, ratio_cap, token.ratio.detach()) * token.logprob
    return rk.Term(torch.where(blocked, 0.0, loss), clipped=blocked, capped=capped & ~blocked)


def test_dppo_as_a_function(bench, batch):
    def check_bits(theirs, expected):
        assert theirs[0].equal(expected[0]) and theirs[1].equal(expected[1]) and theirs[2] == expected[2]

    function, kernel = (fused(Loss(objective, None, None), batch) for objective in (dppo(), rk.DPPO()))
    bench(AS_FUNCTION, Case(batch, [ours(function), rival("hand-written", kernel)], check_bits))
