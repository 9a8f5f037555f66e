"""Calls of the C++ module that bypass the Python checks raise; none reads or writes out of bounds."""

import math

import pytest
import torch
from torch.utils.dlpack import to_dlpack

import rlkernels as rk
from rlkernels import _C
from rlkernels.backends import cpu
from rlkernels.backends.interface import REDUCTIONS, LossSpec, Tokens
from rlkernels.backends.vocab_interface import Metric, Operand, Softmax, Terms

X = torch.zeros(2, 3)
SPEC = LossSpec(rk.DPPO()._rule(), None, REDUCTIONS["token-mean"], None)


@pytest.mark.parametrize(
    "tokens",
    [
        Tokens(X, X[:1], X),
        Tokens(X, None, X),
        Tokens(X[0], X[0], X[0]),
        Tokens(X, X, X, X.T),
        Tokens(X, X, X.cfloat()),
        Tokens(X, X, torch.zeros(1, 1, 1, 1, 1)),
        Tokens(X, X, X, cu_seqlens=torch.tensor([0, 6])),
        Tokens(X[:1], X[:1], X[:1], cu_seqlens=torch.tensor([0.0, 3.0])),
        Tokens(X[:1], X[:1], X[:1], cu_seqlens=torch.zeros(0, dtype=torch.int64)),
    ],
)
def test_inputs(tokens):
    with pytest.raises(ValueError, match=r"must|dtype"):
        cpu.policy_loss(tokens, SPEC, True)


@pytest.mark.parametrize("out", [torch.zeros(5), torch.zeros(3, 2).T, X.long(), torch.zeros(1).expand(2, 3)])
def test_outputs(out):
    with pytest.raises(ValueError, match="out must"):
        cpu.scale_gradient(X, torch.tensor(1.0), torch.tensor(1.0).double(), out)


def test_gathered_rows():
    rows, ids = Operand(X[None], torch.float32), torch.tensor
    for first_row, columns in ((0, ids([[2]])), (2, ids([[0]])), (-1, ids([[0]])), (0, ids([[0, 0]]))):
        with pytest.raises(ValueError, match="must"):
            cpu.gathered_products(rows, first_row, rows, columns, torch.zeros(1, 1))
    for starts, row in (([0, 2], 0), ([1, 0], 0), ([-1, 1], 0), ([0], 0), ([0, 1], 2), ([0, 1], -1)):
        with pytest.raises(ValueError, match="must"):
            cpu.weighted_sums(rows, Terms(ids(starts), ids([row]), torch.ones(1)), False, torch.zeros(1, 3))
    for out in (torch.zeros(1, 2), torch.zeros(1, 3).half()):
        with pytest.raises(ValueError, match="out must"):
            cpu.weighted_sums(rows, Terms(ids([0, 1]), ids([0]), torch.ones(1)), True, out)


def test_softmaxes():
    softmax, kl, sums = Softmax(X, torch.ones(2, 4).double(), False), Metric("kl", 0.5), torch.zeros(2, 2).double()
    for other in (softmax._replace(logits=X[:, :2]), softmax._replace(constants=softmax.constants[:1])):
        with pytest.raises(ValueError, match="must"):
            cpu.divergence_sums(softmax, other, kl, sums)
    for metric, out in ((kl, sums[:1]), (Metric("new", 0.5), sums)):
        with pytest.raises(ValueError, match="must"):
            cpu.divergence_sums(softmax, softmax, metric, out)
    for upstream, out in ((torch.ones(1, 2), X), (torch.ones(2, 2), X[:1])):
        with pytest.raises(ValueError, match="must"):
            cpu.divergence_gradient(softmax, softmax, kl, upstream, out)


def test_rules_and_capsules():
    with pytest.raises(ValueError, match="must be DPPO"):
        cpu.dppo_mask(Tokens(X, X, X), rk.PPO()._rule())
    with pytest.raises(ValueError, match="no objective 'new'"):
        cpu.dppo_mask(Tokens(X, X, X), SPEC.objective._replace(name="new"))
    with pytest.raises(ValueError, match="instruction set"):
        _C.exact_exp(to_dlpack(X), to_dlpack(X), "sve", 1)
    with pytest.raises(TypeError):
        _C.exact_exp(X.data_ptr(), to_dlpack(X), "baseline", 1)


def one_routine(uniform=(), body=(), result=0, thresholds=()):
    return _C.Program(0, 0, [1.0], [("terms", uniform, body, [result] * 4, thresholds)])


@pytest.mark.parametrize(
    "fields",
    [
        {"result": 9},
        {"result": -1},
        {"body": [("neg", 0, [1, 1, 1])]},
        {"body": [("neg", 10, [1, 1, 1])]},
        {"body": [("neg", 9, [9, 9, 9])]},
        {"body": [("tan", 9, [1, 1, 1])]},
        {"body": [("neg", 9, [1, 1, 1])] * 513},
        {"uniform": [("neg", 9, [0, 0, 0])]},
        {"thresholds": [7]},
        {"thresholds": [9]},
        {"thresholds": [8, 8, 8]},
    ],
)
def test_a_program_stays_within_its_slots(fields):
    """Slots 0 to 7 are the columns, and 8 is the constant."""
    one_routine(uniform=[("neg", 9, [8, 8, 8])], body=[("neg", 10, [1, 1, 1])], result=10, thresholds=[8, 9])
    with pytest.raises(ValueError, match="must"):
        one_routine(**fields)


def test_a_program_gets_its_own_inputs_and_parameters():
    rule = rk.custom_objective(lambda token, a: a * token.inputs["x"] * token.ratio)(1.0)._rule()
    for inputs, parameters in [((), (1.0,)), ((None,), (1.0,)), ((X.T,), (1.0,)), ((X,), ()), ((X, X), (1.0,))]:
        spec = SPEC._replace(objective=rule._replace(parameters=parameters))
        with pytest.raises(ValueError, match="must"):
            cpu.policy_loss(Tokens(X, X, X, inputs=inputs), spec, True)


def test_ranks_beyond_the_data():
    totals = torch.zeros(16, dtype=torch.float64).index_fill(0, torch.tensor(0), 1e9)
    assert cpu.order_statistics([torch.tensor([-1.0, math.nan])], totals, [1.0]).shape == (2,)


def test_advice_stays_within_the_tensor():
    with pytest.raises(ValueError, match="contiguous"):
        _C.advise_huge_pages(to_dlpack(X[:1, :1].expand(2**20, 2**20)))
