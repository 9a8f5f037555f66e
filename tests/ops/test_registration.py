"""What every op gets from being registered: a valid custom op, right results under tracers, and no transfers."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import rlkernels as rk
from rlkernels.ops import torch_private
from tests.support.steps import STEPS, make_inputs
from tests.support.tokens import assert_same_bits, make_batch


def tensors_of(results):
    return [
        tensor
        for result in results
        for tensor in ([result] if isinstance(result, torch.Tensor) else vars(result).values())
        if isinstance(tensor, torch.Tensor)
    ]


def of_tensors(step, value=0.15):
    """The step as a function of tensors alone, which is what a tracer takes."""
    kind = type(make_inputs("cpu"))
    return lambda named: tensors_of(step(kind(**named), value))


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "rlkernels":
            self.calls.append((op, tree_map_only(torch.Tensor, torch.clone, args), [requires_grad(x) for x in args]))
        return op(*args, **(kwargs or {}))


def requires_grad(value):
    return isinstance(value, torch.Tensor) and value.requires_grad


@pytest.fixture(scope="module")
def one_call_of_each_op():
    with pytest.MonkeyPatch.context() as patch, OurCalls() as seen:
        patch.setattr(torch_private, "is_traced", lambda: torch._C._len_torch_dispatch_stack() > 0)
        for step in STEPS:
            step(make_inputs("cpu"), 0.15)
    return {
        op.name(): (op, [x.detach().requires_grad_() if flag else x for x, flag in zip(args, flags, strict=True)])
        for op, args, flags in seen.calls
    }


OPS = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("rlkernels::")}


@pytest.mark.parametrize("name", sorted(OPS - {"rlkernels::unchanged_constants"}))  # which takes no tensor
def test_opcheck(name, one_call_of_each_op):
    op, arguments = one_call_of_each_op[name]
    torch.library.opcheck(op, tuple(arguments))


@pytest.mark.parametrize("step", STEPS)
def test_make_fx_records_the_kernels(step):
    function, other = of_tensors(step), vars(make_inputs("cpu", seed=1))
    graph = make_fx(function)(vars(make_inputs("cpu")))
    assert_same_bits(graph(other), function(other))


@pytest.mark.parametrize("options", [{"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}])
def test_the_other_modes_of_make_fx(options):
    def loss(*batch):
        return rk.policy_loss(*batch, objective=rk.DPPO(), normalizer=batch[3].sum()).loss

    graph, other = make_fx(loss, **options)(*make_batch((3, 5))), make_batch((3, 5), seed=1)
    assert_same_bits([graph(*other)], [loss(*other)])


def test_an_exported_loss_has_its_gradient():
    class Loss(torch.nn.Module):
        def forward(self, new, old, advantages, mask):
            return rk.policy_loss(new, old, advantages, mask, objective=rk.PPO()).loss

    exported = torch.export.export(Loss(), make_batch((3, 5))).module()
    new, *rest = make_batch((3, 5), seed=1)
    new.requires_grad_()
    assert_same_bits(*(torch.autograd.grad(loss(new, *rest), new) for loss in (exported, Loss())))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", [rk.dppo_mask, lambda *batch: rk.policy_loss(*batch, objective=rk.PPO()).loss])
def test_jit_trace_is_refused(op):
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(lambda *batch: op(*batch), make_batch((3, 5)))


def test_fake_tensors_give_shapes():
    with FakeTensorMode():
        x = torch.zeros(3, 5, requires_grad=True)
        rk.policy_loss(x, x, x.detach(), objective=rk.PPO()).loss.backward()
    assert x.grad.shape == (3, 5)


def test_a_mode_that_only_watches_sees_the_products():
    hidden, weight = torch.ones(3, 8), torch.ones(40, 8)
    with FlopCounterMode(display=False) as counter:
        scores = rk.linear_logprobs(hidden, weight, torch.zeros(3, dtype=torch.int64))
    assert counter.get_total_flops() == 2 * 3 * 8 * 40
    assert scores.logprobs.tolist() == pytest.approx([-3.688879] * 3)


def test_a_gradient_that_is_zero_without_memory(target):
    x = make_inputs(target.device)
    new, logits, hidden = leaves = [value.requires_grad_() for value in (x.logprobs, x.logits, x.hidden)]
    results = (
        rk.policy_loss(new, x.old, x.advantages, objective=rk.PPO(), backend=target.backend).loss,
        rk.token_logprobs(logits, x.ids, backend=target.backend).logprobs,
        rk.linear_logprobs(hidden, x.weight, x.ids, backend=target.backend).logprobs,
    )
    for result, leaf in zip(results, leaves, strict=True):
        result.sgn().sum().backward()
        assert not leaf.grad.any()


@pytest.mark.parametrize("step", STEPS)
def test_a_graph_holds_no_tensor_on_the_host(step):
    """Inductor would move one to the GPU, under the op's feet or behind a sync. Meta tensors stand for the card's."""
    named = vars(make_inputs("meta"))
    graph = make_fx(of_tensors(step), tracing_mode="fake")(named).graph
    values = tree_leaves([node.meta.get("val") for node in graph.nodes])
    assert {value.device.type for value in values if isinstance(value, torch.Tensor)} == {"meta"}
    for node in graph.nodes:
        if getattr(node.target, "namespace", None) == "rlkernels":
            assert (torch.Tag.cudagraph_unsafe in node.target.tags) == node.target.name().startswith(
                "rlkernels::linear"
            )
