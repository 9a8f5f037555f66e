"""A custom objective means what its function means on plain tensors, with grad modes, aliases and mutation."""

import contextlib
import math
import random

import pytest
import torch
from torch.nn.functional import logsigmoid

import rlkernels as rk
from rlkernels.audit.user_objective import eager_terms
from tests.support.targets import REFERENCE
from tests.support.tokens import assert_same_bits, make_batch, run_loss

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct from a tensor")

COPIES = [
    torch.clone,
    torch.detach,
    torch.tensor,
    torch.as_tensor,
    lambda x: +x,
    lambda x: x**1,
    lambda x: x * 1,
    lambda x: x.float(),
    lambda x: x.to(x.dtype),
]
# Each keeps its results small, and has no tie but those that come of aliases.
FORMULAS = [
    *(lambda x, y, copy=copy: copy(x) for copy in COPIES),
    lambda x, y: (x * y).tanh(),
    lambda x, y: 0.5 * x - y.sigmoid(),
    lambda x, y: x / (1 + y.square()),
    lambda x, y: logsigmoid(x) + y.square().log1p(),
    lambda x, y: x.clamp(-0.71, 0.93).expm1(),
    lambda x, y: torch.minimum(x, y + 0.37),
    lambda x, y: torch.where(x > 0.13, x, y),
    lambda x, y: x.masked_fill((y < -0.29).detach() | (x > 1.7), 0.25),
]
WRITES = [
    lambda x, y: x.add_(y),
    lambda x, y: x.__isub__(0.43),
    lambda x, y: x.mul_(y.sigmoid()),
    lambda x, y: x.neg_(),
    lambda x, y: x.tanh_(),
    lambda x, y: x.clamp_(max=0.57),
    lambda x, y: x.masked_fill_(y > 0.11, 0.75),
    lambda x, y: x.gt_(0.19),
    lambda x, y: x.detach_(),
]
MODES = [[], [], [], [torch.no_grad], [torch.no_grad, torch.enable_grad], [lambda: torch.set_grad_enabled(False)]]


def random_function(seed):
    def function(token):
        draw = random.Random(seed)
        values = [token.logprob, token.prob, token.log_ratio, token.ratio, token.advantage, -token.inputs["teacher"]]
        loss = token.ratio * token.advantage
        for _ in range(10):
            x, y = draw.choice(values[-3:] if draw.random() < 0.5 else values), draw.choice(values)
            with contextlib.ExitStack() as modes:
                for mode in draw.choice(MODES):
                    modes.enter_context(mode())
                operations = draw.choice([FORMULAS, FORMULAS, WRITES, [lambda x, y: token.sequence_mean(x) + y]])
                values.append(draw.choice(operations)(x, y))
            loss = loss + draw.choice(values) * draw.choice(values)
        return loss + sum(values)

    return function


def check_against_eager(seed):
    objective = rk.custom_objective(random_function(seed))()
    new, *others = (x.double() if x.is_floating_point() else x for x in make_batch((2, 40), seed))
    new, mask, inputs = (new - 0.01).requires_grad_(), others[-1], {"teacher": others[0].flip(-1)}
    expected = eager_terms(new, *others, objective, inputs).loss.where(mask, 0)
    actual = run_loss(REFERENCE, new, *others, objective=objective, inputs=inputs, reduction="none")[:2]
    gradient = torch.autograd.grad(expected.sum(), new)[0]
    torch.testing.assert_close(actual, (expected, gradient), rtol=1e-9, atol=1e-9, msg=lambda text: f"{seed}: {text}")


def test_random_programs_against_eager_torch():
    for seed in range(40):
        check_against_eager(seed)


@pytest.mark.slow
def test_many_random_programs_against_eager_torch():
    for seed in range(40, 1500):
        check_against_eager(seed)


def test_the_kernels_give_those_programs_the_references_bits(kernel):
    batch = make_batch((2, 40))
    for seed in range(2 if kernel.interpreted else 8):
        options = {"objective": rk.custom_objective(random_function(seed))(), "inputs": {"teacher": batch[1] - 1}}
        options["reduction"] = "none"
        assert_same_bits(run_loss(kernel, *batch, **options), run_loss(REFERENCE, *batch, **options))


def under(mode, copy):
    def weight(ratio):
        with mode():
            return copy(ratio)

    return weight


def leaves_gradients_off(ratio):
    torch.set_grad_enabled(False)
    return ratio


def halved_through_an_alias(ratio):
    ratio.detach().mul_(0.5)
    return ratio


R = math.exp(0.5)


@pytest.mark.parametrize(
    ("weight", "gradient"),
    [
        (under(torch.no_grad, torch.clone), -R),
        (under(torch.inference_mode, torch.clone), -R),
        (under(torch.inference_mode, torch.enable_grad()(torch.abs)), -R),
        (under(torch.no_grad, lambda r: r**1), -R),
        (under(torch.no_grad, lambda r: r.float()), -R / 2),  # the same tensor
        (under(torch.no_grad, lambda r: r.mul_(2)), -1.5 * R),  # a new value, and the old history
        (halved_through_an_alias, 0.0),
        (torch.tensor, -R),
    ],
)
def test_the_gradient_of_a_weighted_log_prob(target, weight, gradient):
    objective = rk.custom_objective(lambda token: -weight(token.ratio) * token.logprob)()
    actual = run_loss(target, torch.tensor([-0.5]), torch.tensor([-1.0]), torch.ones(1), objective=objective)[1]
    assert actual.item() == pytest.approx(gradient, abs=1e-6)


@pytest.mark.parametrize("write", [lambda x: x.float().mul_(0), lambda x: x.bool().logical_not_()])
def test_a_write_that_reaches_an_input_of_one_dtype_only_is_refused_once_it_matters(write):
    @rk.custom_objective
    def function(token, reads_again=False):
        written = write(token.inputs["x"])
        return token.logprob * (token.inputs["x"] if reads_again else 1 + written)

    batch, inputs = [-torch.ones(1)] * 3, {"x": torch.ones(1)}
    assert rk.policy_loss(*batch, objective=function(), inputs=inputs).loss == -1
    with pytest.raises(TypeError, match="depends on its dtype; write into a `clone`"):
        rk.policy_loss(*batch, objective=function(reads_again=True), inputs=inputs)


def test_a_grad_mode_that_the_function_sets_ends_with_it(target):
    objective = rk.custom_objective(lambda token: leaves_gradients_off(2 * token.logprob))()
    assert run_loss(target, -torch.ones(1), -torch.ones(1), torch.ones(1), objective=objective)[1] == 2


@pytest.mark.parametrize("function", [torch.tanh, torch.log1p, torch.expm1, logsigmoid])
def test_a_composed_function_is_accurate_everywhere_and_has_equal_bits(target, function):
    sizes = torch.cat([torch.logspace(-44, 38, 200), torch.linspace(0, 3, 200), torch.linspace(3, 104, 100)])
    x = torch.cat([sizes, -sizes, torch.tensor([1, -1, math.inf, -math.inf])])
    # The log-prob is 0, so the argument is x and has a slope of 1.
    objective = rk.custom_objective(lambda token: function(token.inputs["x"] + token.logprob))()
    batch, options = [torch.zeros_like(x)] * 3, {"objective": objective, "inputs": {"x": x}, "reduction": "none"}
    terms, gradient, _ = actual = run_loss(target, *batch, **options)
    assert_same_bits(actual, run_loss(REFERENCE, *batch, **options))

    exact = function(wide := x.double().requires_grad_())
    slope = torch.autograd.grad(exact.sum(), wide)[0]
    torch.testing.assert_close(terms, exact.float(), rtol=4e-7, atol=3e-45, equal_nan=True)
    torch.testing.assert_close(gradient, slope.float(), rtol=4e-7, atol=4e-7)
