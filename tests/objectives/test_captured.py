"""What a function reads from outside itself has its present value, or a compiled graph raises."""

import itertools
import random
import sys
import types

import pytest
import torch

import rlkernels as rk
from rlkernels.objectives import tracer
from tests.support.tokens import run_loss

BATCH = -torch.ones(2), -torch.ones(2), torch.ones(2)
BETA = 1.0


def through_a_helper():
    return BETA


def set_global(value):
    global BETA
    BETA = value


def a_global():
    return lambda token: BETA * token.logprob, set_global


def a_helpers_global():
    return lambda token: sum(through_a_helper() * x for x in [token.logprob]), set_global


def a_modules_attribute():
    return lambda token: sys.modules[__name__].BETA * token.logprob, set_global


def an_enclosing_variable():
    beta = None

    def assign(value):
        nonlocal beta
        beta = value

    return lambda token: beta * token.logprob, assign


def an_attribute():
    config = types.SimpleNamespace()
    return lambda token: config.beta * token.logprob, lambda value: setattr(config, "beta", value)


def a_functions_attribute():
    def holder():
        pass

    return lambda token: holder.beta * token.logprob, lambda value: setattr(holder, "beta", value)


def a_tensor():
    beta = torch.zeros(())
    return lambda token: (2 * beta) * token.logprob / 2, beta.fill_


def a_branch():
    config = {}
    return lambda token: token.logprob * config["beta"] if config["beta"] != 1 else token.logprob, (
        lambda value: config.update(beta=value)
    )


PLACES = [
    a_global,
    a_helpers_global,
    a_modules_attribute,
    an_enclosing_variable,
    an_attribute,
    a_functions_attribute,
    a_tensor,
    a_branch,
]


@pytest.mark.parametrize("place", PLACES)
def test_a_change_takes_effect(target, place):
    function, assign = place()
    objective = rk.custom_objective(function)()
    for beta in (1.0, 0.25, 0.0):
        assign(beta)
        loss, gradient, _ = run_loss(target, *BATCH, objective=objective)
        assert (loss, gradient.sum()) == (-beta, beta)


@pytest.mark.parametrize(
    ("place", "compiler"),
    [
        pytest.param(a_global, "inductor", marks=pytest.mark.slow),
        (a_global, "eager"),
        (a_tensor, "aot_eager"),
        (a_branch, "aot_eager"),
    ],
)
def test_a_compiled_graph_runs_until_a_change_and_then_raises(place, compiler):
    function, assign = place()
    objective = rk.custom_objective(function)()
    torch._dynamo.reset()
    loss = torch.compile(lambda: rk.policy_loss(*BATCH, objective=objective).loss, backend=compiler, fullgraph=True)
    assign(1.0 if place is a_branch else 0.5)
    assert loss() == loss() == (-1.0 if place is a_branch else -0.5)
    assign(0.25)
    with pytest.raises(RuntimeError, match="has changed since it was compiled"):
        loss()


def test_a_schedule_has_one_program_and_an_unchanged_value_is_not_traced_again(monkeypatch):
    function, assign = an_enclosing_variable()
    objective, texts = rk.custom_objective(function)(), set()
    for beta in (0.9, 0.8, 0.7):
        assign(beta)
        texts.add(objective._rule().name)
    monkeypatch.delattr(tracer, "_trace")
    assert texts == {objective._rule().name}


def test_a_variable_may_hold_another_of_torchs_functions(target):
    objective = rk.custom_objective(lambda token: gate(token.logprob))()
    gate = torch.abs
    assert run_loss(target, *BATCH, objective=objective)[0] == 1
    gate = torch.clone
    assert run_loss(target, *BATCH, objective=objective)[0] == -1


def test_two_functions_that_differ_in_a_captured_value_stay_apart(target):
    def scaled(beta):
        return rk.custom_objective(lambda token: beta * token.logprob)()

    objectives = [scaled(2.0), scaled(3.0)]
    assert [run_loss(target, *BATCH, objective=objective)[0] for objective in objectives * 2] == [-2, -3, -2, -3]


def test_whether_it_needs_an_advantage_follows_the_value():
    objective = rk.custom_objective(lambda token: BETA * token.log_ratio**2 - token.advantage * token.ratio)()
    for beta in (0.0, 0.1):
        set_global(beta)
        assert objective._needs_advantage() == (beta == 0)


@pytest.mark.parametrize("source", [random.random, itertools.count(2).__next__])
def test_a_function_that_differs_from_run_to_run_is_refused(source):
    with pytest.raises(ValueError, match="computes something else each time"):
        rk.policy_loss(*BATCH, objective=rk.custom_objective(lambda token: source() * token.ratio)())
