"""The shortcuts of the C++ interpreter are taken where they are exact, and nowhere else."""

import math

import pytest
import torch

import rlkernels as rk
from rlkernels.backends.cpu_program import assemble
from rlkernels.objectives.program import parse
from tests.support.targets import REFERENCE
from tests.support.tokens import assert_same_bits, run_loss

LOW, HIGH = 0.15, 0.28

# A condition and a number that goes into the loss, and with how many thresholds fast probabilities will do.
USES = {
    "magnitude": (lambda t, change, a, b: (change.abs() > a, 0.0), 1),
    "both sides": (lambda t, change, a, b: ((change >= b) | (change < -a), 0.0), 2),
    "reversed": (lambda t, change, a, b: ((t.old_prob - t.prob <= a) & (-change > -b), 0.0), 2),
    "sign": (lambda t, change, a, b: (change > 0, 0.0), 1),
    "beside a NaN": (lambda t, change, a, b: ((change > a * math.nan) | (change > b), 0.0), 2),
    "before a NaN": (lambda t, change, a, b: ((change > b) | (change > a * math.nan), 0.0), 2),
    "of the sequence": (lambda t, change, a, b: (change > a + 0 * t.sequence_mean(t.advantage), 0.0), 1),
    "three thresholds": (lambda t, change, a, b: ((change > b) | (change < -a) | (change.abs() < 0.01), 0.0), 0),
    "of the token": (lambda t, change, a, b: (change > a * t.advantage, 0.0), 0),
    "also a number": (lambda t, change, a, b: (change > a, change), 0),
    "also a probability": (lambda t, change, a, b: (change > a, t.old_prob), 0),
    "a probability compared": (lambda t, change, a, b: ((change > a) & (t.prob > b), 0.0), 0),
    "shifted": (lambda t, change, a, b: (change - a > 0, 0.0), 0),
}


def objective_of(use):
    def function(token, a, b):
        outside, number = use(token, token.prob - token.old_prob, a, b)
        return rk.Term(torch.where(outside, 0.0, token.ratio) + number, clipped=outside)

    return rk.custom_objective(function)(LOW, HIGH)


def last_routine(objective):
    return assemble(parse(objective._rule().name))[-1][-1]


def batch_at_the_thresholds():
    """Each row is within a few units in the last place of one threshold, so that no other sends it the exact way."""
    torch.manual_seed(0)
    changes = torch.tensor([LOW, -LOW, HIGH, -HIGH, 0.0, 0.01], dtype=torch.float64)[:, None]
    old = torch.empty(len(changes), 1030).uniform_(0.3, 0.7).log()
    new = (old.double().exp() + changes + 3e-8 * torch.randn(old.shape)).log().float()
    return new, old, torch.ones_like(old)


@pytest.mark.parametrize("name", USES)
def test_probabilities_that_are_only_compared(kernel, name):
    if kernel.backend != "cpu":
        pytest.skip("only the C++ interpreter has this shortcut")
    use, n_thresholds = USES[name]
    batch, options = batch_at_the_thresholds(), {"objective": objective_of(use), "reduction": "none"}
    assert len(last_routine(options["objective"]).thresholds) == n_thresholds
    assert_same_bits(run_loss(kernel, *batch, **options), run_loss(REFERENCE, *batch, **options))


def test_a_published_objective_takes_the_shortcuts():
    routine = last_routine(rk.IPO())
    ops = {instruction.op for instruction in routine.body}
    assert routine.thresholds and {"and_not", "product_times"} <= ops and not {"exp", "eq", "where"} & ops
