"""What the per-token ops allocate through torch."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import rlkernels as rk
from tests.support.tokens import make_batch

SHAPE = (16, 4096)
ONE_FLOAT_A_TOKEN = 4 * SHAPE[0] * SHAPE[1]


def allocated(action):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    return sum(event.cpu_memory_usage for event in profiler.events() if event.name.startswith("aten::empty"))


@pytest.mark.parametrize("objective", [rk.DPPO(), rk.GSPO()], ids=repr)
def test_the_loss_allocates_its_gradient_once(objective):
    new, *rest = make_batch(SHAPE)
    new.requires_grad_()

    def loss():
        return rk.policy_loss(new, *rest, objective=objective, backend="cpu").loss

    assert 0 <= allocated(lambda: loss().backward()) - ONE_FLOAT_A_TOKEN < 1024
    assert allocated(torch.no_grad()(loss)) < 1024


def test_the_statistics_allocate_one_float_a_token():
    batch = make_batch(SHAPE)
    assert 0 <= allocated(lambda: rk.drift_stats(*batch, backend="cpu")) - ONE_FLOAT_A_TOKEN < 1024
