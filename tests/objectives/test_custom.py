"""What a user may write in a custom objective, what they are told otherwise, and the objectives that come of it."""

import contextlib
import dataclasses
import functools
import inspect
import math
import pickle
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode

import rlkernels as rk
from rlkernels.objectives import tracer
from tests.support.programs import dppo, every_primitive, users_inputs
from tests.support.tokens import assert_same_bits, make_batch

BATCH = NEW, OLD, ADVANTAGES, MASK = make_batch((3, 30))


def run(objective, **options):
    leaf = NEW.clone().requires_grad_()
    terms = rk.policy_loss(leaf, OLD, ADVANTAGES, objective=objective, reduction="none", **options).loss
    return terms.detach(), torch.autograd.grad(terms.sum(), leaf)[0]


def in_place(x, y):
    alias = total = x * 2
    total += y
    total.mul_(y).clamp_(max=0.5)
    return alias


def without_gradient(x, y):
    with torch.no_grad():
        weight = x * y
    return weight * x


SPELLINGS = [
    lambda x, y: 1 - x + (2 / y) * (0.5 + x) - (+x) / 3,
    lambda x, y: torch.add(x, y).sub(1).mul(x).div(y).neg() + torch.true_divide(input=x, other=y),
    lambda x, y: x**0 + x**1 + x**2.0 + torch.pow(x, 7) + y.pow(-3) + x.square() + torch.reciprocal(y),
    lambda x, y: abs(x) + x.sign() * y.sqrt() + torch.exp(x) * torch.log(y) + torch.nn.functional.sigmoid(x),
    lambda x, y: x.clamp(-0.5, 0.3) + torch.clip(x, max=y) + x.clamp_min(0.1) + torch.clamp_max(x, 0.2),
    lambda x, y: torch.min(x, y) + 2 * x.max(-y) + torch.maximum(x, torch.tensor(0.1, dtype=x.dtype, device=x.device)),
    lambda x, y: torch.minimum(x * 2, x + x) + 3 * torch.maximum(x, x.detach()),  # ties share the gradient
    lambda x, y: x.where(x > 0, y) + torch.where(x.le(0.2), 2.0, x) + x.masked_fill(y >= 1, 3),
    lambda x, y: x * ((x > 0) & ~(y < 1) | torch.eq(x, y)) + y * torch.logical_not(x.ne(0)).float(),
    lambda x, y: x * ((x > 0) + (y > 0.5)) + y * ((x > 0) * (y > 1.1)).to(x.dtype) + x * x.sign().bool(),
    lambda x, y: x * torch.ones_like(x) + torch.zeros_like(x) + torch.full_like(x, 2.5) * y.clone(),
    lambda x, y: x * (torch.maximum(x > 0, y > 0.5) + torch.tensor(True)) + y * (x > 0).masked_fill(y > 1, 2),
    lambda x, y: x.tanh() + torch.log1p(y) * torch.special.expm1(x) + torch.nn.functional.logsigmoid(3 * x),
    lambda x, y: x * y.clone().lt_(1).add(x.clone().gt_(-0.2)) + torch.as_tensor(y),
    in_place,
    without_gradient,
]


@pytest.mark.parametrize("formula", SPELLINGS)
def test_an_op_means_what_it_means_in_torch(formula):
    x = NEW.double().requires_grad_()
    expected = formula(x - OLD, (x - OLD).exp())
    terms, gradient = run(rk.custom_objective(lambda token: formula(token.log_ratio, token.ratio))())
    torch.testing.assert_close(terms, expected.float())
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), x)[0].float())


@pytest.mark.parametrize(
    ("kind", "formula"),
    [
        ("sum", lambda x: (x * MASK).sum(1)),
        ("mean", lambda x: (x * MASK).sum(1) / MASK.sum(1)),
        ("max", lambda x: x.where(MASK, -math.inf).amax(1)),
    ],
)
def test_a_sequences_value_covers_its_live_tokens_and_has_no_gradient(kind, formula):
    objective = rk.custom_objective(lambda token: getattr(token, f"sequence_{kind}")(token.logprob) * token.logprob)()
    torch.testing.assert_close(run(objective, mask=MASK)[1], formula(NEW)[:, None] * MASK)
    assert objective._rule().reads_sequence and not dppo()._rule().reads_sequence


def test_float64_runs_in_float64():
    terms = rk.policy_loss(NEW.double(), OLD, ADVANTAGES, objective=rk.DRPO(0.1), reduction="none").loss
    ratio = (NEW.double() - OLD).exp()
    expected = ADVANTAGES.abs() * OLD.double().exp() * (ratio - 1) ** 2 / 0.2 - ADVANTAGES * ratio
    torch.testing.assert_close(terms, expected, rtol=1e-13, atol=1e-14)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, upstream: -upstream)


REFUSED = [
    (lambda token, a=1.0: torch.cos(token.ratio), "`cos` is not supported"),
    (lambda token, a=1.0: Reversed.apply(token.ratio), "a torch.autograd.Function is not supported"),
    (lambda token, a=1.0: token.ratio * torch.rand(()), "`rand` is not supported; pass random numbers"),
    (lambda token, a=1.0: token.ratio * torch.tensor([token.ratio]), "is not supported"),
    (lambda token, a=1.0: token.ratio * torch.full((), a), "`full` is not supported"),
    (lambda token, a=1.0: token.ratio * token.ratio.as_subclass(torch.Tensor), "copied by a route"),
    (lambda token, a=1.0: token.ratio * torch.ones(()).new_tensor(token.ratio), "`new_tensor` is not supported"),
    (lambda token, a=1.0: token.ratio * token.ratio.data, "`data` is not supported"),
    (lambda token, a=1.0: token.ratio * token.ratio.numpy(), "`numpy` is not supported"),
    (lambda token, a=1.0: token.ratio.register_hook(torch.neg), "`register_hook` is not supported"),
    (lambda token, a=1.0: token.ratio.requires_grad_(False), "`requires_grad_` is not supported"),
    (lambda token, a=1.0: torch.nn.functional.relu(token.ratio), "`relu` is not supported"),
    (lambda token, a=1.0: torch.stack([token.ratio]), "`stack` is not supported"),
    (lambda token, a=1.0: token.ratio // 2, "`__floordiv__` is not supported"),
    (lambda token, a=1.0: token.ratio[0], "`__getitem__` is not supported"),
    (lambda token, a=1.0: token.ratio / token.ratio.shape[1], "`shape` is not supported"),
    (lambda token, a=1.0: token.ratio.mean(), "use token.sequence_mean"),
    (lambda token, a=1.0: token.ratio.max(-1), "use token.sequence_max"),
    (lambda token, a=1.0: torch.add(token.ratio, 1, alpha=2), "`add` is not supported with these arguments.*alpha"),
    (lambda token, a=1.0: token.ratio**0.5, "`pow` needs a whole exponent"),
    (lambda token, a=1.0: token.ratio**a, "`pow` needs a whole exponent"),
    (lambda token, a=1.0: token.ratio.to(torch.float16), "`to` is supported for"),
    (lambda token, a=1.0: token.ratio if token.advantage > 0 else token.prob, "a Python `if`"),
    (lambda token, a=1.0: token.ratio * max(a, 2), "a Python `if`"),
    (lambda token, a=1.0: token.ratio * math.log(a), "has no Python value"),
    (lambda token, a=1.0: token.ratio * OLD, "pass it in policy_loss's `inputs`"),
    (lambda token, a=1.0: torch.where(token.advantage, token.ratio, 0.0), "must be the result of a comparison"),
    (lambda token, a=1.0: token.ratio * ("x" in token.inputs), "can only be read by name"),
    (lambda token, a=1.0: [token.inputs[name] for name in "abcdefghi"], "at most 8 inputs"),
]


@pytest.mark.parametrize(("function", "cause"), REFUSED)
def test_what_cannot_be_traced_is_named_with_its_line(function, cause):
    with pytest.raises(TypeError, match=cause) as error:
        run(rk.custom_objective(function)())
    assert f"{__file__}, line {function.__code__.co_firstlineno}: (lambda token" in str(error.value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda token: None, "must return a loss"),
        (lambda token: (token.ratio, token.ratio > 1), "alone or in a rlkernels.Term; got tuple"),
        (lambda token: rk.Term(token.ratio, token.ratio), "must be the result of a comparison"),
        (lambda token: token.sequence_mean(token.ratio) * token.advantage, "has no gradient"),
        (lambda token: sum(token.ratio * n for n in range(300)), "the limit is 512"),
        (lambda: None, "must take the token"),
        (lambda token, **rest: None, r"by its name; got \*\*rest"),
        (lambda token, _rule=1: None, "must not start with an underscore"),
        (3, "function must be a Python function"),
    ],
)
def test_a_function_that_is_no_objective(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(rk.custom_objective(function)())


@pytest.mark.parametrize("value", [math.nan, 1e39, -1e39, [0.2], torch.tensor(0.2), 1j], ids=str)
def test_a_bad_parameter_is_named(value):
    with pytest.raises((TypeError, ValueError), match=r"^delta must"):
        dppo(delta=value)


def test_a_refusal_is_not_lost_in_the_functions_own_handler():
    def careful(token):
        with contextlib.suppress(Exception):
            return token.ratio.cos()
        return token.ratio

    with pytest.raises(TypeError, match="`cos` is not supported"):
        run(rk.custom_objective(careful)())


def test_an_unknown_member_of_the_token_lists_the_known_ones():
    with pytest.raises(AttributeError, match=r"no member 'logprobs'; it has advantage, inputs, log_ratio, .*_sum$"):
        run(rk.custom_objective(lambda token: token.logprobs)())


def test_inputs_must_be_those_that_the_function_reads():
    inputs, lines = users_inputs(OLD), inspect.getsourcelines(every_primitive._function)
    line = lines[1] + next(n for n, text in enumerate(lines[0]) if 'inputs["teacher"]' in text)
    for objective, given, message in [
        (every_primitive(), None, rf"inputs must hold 'teacher'.*cases.py, line {line}: gap = "),
        (every_primitive(), inputs | {"extra": OLD}, "inputs holds 'extra', which .* does not read"),
        (rk.PPO(), inputs, "inputs holds 'teacher', which .*PPO does not read"),
        (every_primitive(), inputs | {"teacher": OLD[:, 1:]}, r"inputs\['teacher'\] must have the shape"),
        (every_primitive(), inputs | {"scale": 2.0}, r"inputs\['scale'\] must be a torch.Tensor"),
        (every_primitive(), [OLD], "inputs must be a dict"),
        (every_primitive, inputs, "objective must be an instance.*Call it, as in objective=every_primitive"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            run(objective, inputs=given)


def test_a_number_is_never_traced_again_and_an_option_once_for_each_value(monkeypatch):
    calls, trace = [], tracer._trace
    monkeypatch.setattr(tracer, "_trace", lambda variant, captures: calls.append(variant) or trace(variant, captures))

    @rk.custom_objective
    def power(token, scale, n: int = 2, *, cap=None, side="new"):
        value = scale * (token.ratio if side == "new" else 1 / token.ratio) ** n
        return value if cap is None else value.clamp(max=cap)

    ratio = (NEW - OLD).exp()
    for scale in (1, 0.5, -2.0, 0):
        torch.testing.assert_close(run(power(scale))[0], scale * ratio**2)
        torch.testing.assert_close(run(power(1, 3, cap=scale, side="old"))[0], (ratio**-3).clamp(max=scale))
    assert [dict(variant.options)["side"] for variant in calls] == ["new", "old"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta"), FakeTensorMode])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_mode_of_the_first_call_leaves_no_mark(mode, backend):
    expected = run(dppo(), backend=backend)
    tracer._LATEST.clear()
    with mode():
        dppo()._rule()
    assert_same_bits(run(dppo(), backend=backend), expected)


def test_an_objective_is_a_frozen_dataclass():
    objective = dppo(0.1)
    assert repr(objective) == "dppo(delta=0.1, delta_high=0.15, ratio_cap=10.0)"
    assert {objective, dataclasses.replace(dppo(), delta=0.1)} == {objective}
    with pytest.raises(dataclasses.FrozenInstanceError):
        objective.delta = 0.2
    with pytest.raises(TypeError, match="detla"):
        dppo(detla=0.1)


def undecorated(token, scale=2.0):
    return scale * token.ratio


def test_it_pickles_to_a_worker_that_has_never_seen_it():
    cloudpickle = pytest.importorskip("cloudpickle")
    by_name = [dppo(0.1), rk.GMPO(0.1), rk.custom_objective(undecorated)(3.0)]
    assert pickle.loads(pickle.dumps(by_name)) == by_name
    objectives = [*by_name, rk.custom_objective(lambda token, a: a * token.prob)(0.5)]
    worker = """
import pickle, sys, rlkernels as rk
batch, objectives = pickle.load(sys.stdin.buffer)
print([rk.policy_loss(*batch, objective=o, backend=b).loss.item() for o in objectives for b in ("reference", "cpu")])
"""
    output = subprocess.check_output([sys.executable, "-c", worker], input=cloudpickle.dumps((BATCH, objectives)))
    losses = [rk.policy_loss(*BATCH, objective=objective).loss.item() for objective in objectives for _ in range(2)]
    assert output.decode().strip() == str(losses)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda token: torch.minimum(token.advantage * token.ratio, token.advantage * token.ratio.clamp(0.8)), True),
        (lambda token: token.advantage.abs() * token.ratio**2 / token.old_prob - token.advantage * token.prob, True),
        (lambda token: token.advantage * token.ratio + token.log_ratio**2, False),
        (lambda token: torch.where(token.advantage > 0, token.advantage, 1.0) * token.ratio, False),
        (lambda token: token.ratio / token.advantage, False),
        (lambda token: token.sequence_mean(token.advantage) * token.ratio, False),
    ],
)
def test_whether_it_needs_an_advantage(function, expected):
    objective = rk.custom_objective(function)()
    assert objective._needs_advantage() == expected == (not run(objective)[1][ADVANTAGES == 0].any())


def test_an_autograd_function_is_refused_when_c_calls_it():
    objective = rk.custom_objective(lambda token: functools.partial(Reversed.apply, token.ratio)())
    with pytest.raises(TypeError, match=r"a torch\.autograd\.Function is not supported"):
        rk.policy_loss(*torch.zeros(3, 4), objective=objective())
