"""A custom objective with inputs and sequence values, from hidden states."""

import pytest
import torch

import rlkernels as rk
from tests.ops.head.test_linear_policy_loss import ADVANTAGES, MASK, check, make_case, small_tiles  # noqa: F401
from tests.support.programs import every_primitive, users_inputs


@pytest.mark.usefixtures("small_tiles")
def test_linear_policy_loss(target):
    head, ids, old = make_case()
    check(
        target,
        head,
        ids,
        old,
        ADVANTAGES,
        MASK,
        objective=every_primitive(),
        inputs=users_inputs(old),
        entropy_coef=0.1,
    )


def test_linear_policy_loss_compiled():
    (hidden, weight, _), ids, old = make_case()

    def loss(hidden, width):
        options = {"objective": every_primitive(width), "inputs": users_inputs(old)}
        return rk.linear_policy_loss(hidden, weight, ids, old, ADVANTAGES, MASK, **options).loss

    torch._dynamo.reset()
    hidden.requires_grad_()
    compiled, eager = torch.compile(loss, backend="aot_eager", fullgraph=True)(hidden, 0.2), loss(hidden, 0.2)
    assert compiled == eager and torch.equal(*(torch.autograd.grad(x, hidden)[0] for x in (compiled, eager)))
