"""A head of 151,936 × 896 and the PPO loss, forward and backward, beside torch, TRL, verl and Liger."""

import math
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import rlkernels as rk
from benchmarks.bare_products import BareProducts
from benchmarks.harness.contest import NEEDS_GPU, Case, Contender, assert_near, floor, ours, rival
from benchmarks.harness.machine import DEVICE, ON_GPU, has_bfloat16_products
from benchmarks.harness.targets import FOUR_PRODUCTS, THREE_PRODUCTS
from benchmarks.logprob_formulas import cross_entropy, one_exp_logprobs
from benchmarks.loss_formulas import clipped

N_SEQUENCES, LENGTH, WIDTH, VOCAB_SIZE = 8, 256, 896, 151_936
WEIGHT_BOUND = 0.1


class Batch(NamedTuple):
    ids: Tensor
    mask: Tensor
    old_logprobs: Tensor
    advantages: Tensor


def fused(hidden, weight, batch):
    logprobs = rk.linear_logprobs(hidden, weight, batch.ids, batch.mask).logprobs
    return rk.policy_loss(logprobs, batch.old_logprobs, batch.advantages, batch.mask, objective=rk.PPO()).loss


def with_backward(loss):
    def step(hidden, weight, batch):
        leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
        value = loss(*leaves, batch)
        return value, *torch.autograd.grad(value, leaves)

    return step


def on_live_rows(head):
    """A rival that can be is handed the live rows alone, which spares it the padding as well."""

    def loss(hidden, weight, batch):
        live = batch.mask.nonzero(as_tuple=True)
        logprobs = head(hidden[live], weight, batch.ids[live])
        return clipped((logprobs - batch.old_logprobs[live]).exp(), batch.advantages[live[0]])[0].mean()

    return with_backward(loss)


def plain(hidden, weight, ids):
    return cross_entropy(hidden @ weight.T, ids)


def load_compiled():
    graph = torch.compile(lambda hidden, weight, ids: one_exp_logprobs(hidden @ weight.T, ids), fullgraph=True)

    def head(hidden, weight, ids):
        for tensor in (hidden, ids):
            torch._dynamo.mark_dynamic(tensor, 0)
        return graph(hidden, weight, ids)

    return on_live_rows(head)


def load_trl():
    """On a GPU its tiles go through Triton kernels."""
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

    options = 1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, (), None, None
    return on_live_rows(
        lambda hidden, weight, ids: ChunkedLogProbFunction.apply(hidden, weight, None, ids, *options)[0]
    )


def load_verl():
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    head = FusedLinearForPPO()
    return on_live_rows(lambda *inputs: head(*inputs)[0])


def load_verl_triton():
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    return on_live_rows(lambda *inputs: linear_cross_entropy(*inputs, 1.0, "none", None)[0])


def load_liger():
    """One chunk for the whole batch: its default of one a sequence passes over the weight's gradient eight times.

    `compiled` would cover only the arithmetic on one number a token.
    """
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    grpo = LigerFusedLinearGRPOLoss(0.0, compiled=False, use_ref_model=False, chunk_size=N_SEQUENCES, loss_type="bnpo")

    def loss(hidden, weight, batch):
        return grpo(hidden, weight, batch.ids, batch.mask, batch.advantages, old_per_token_logps=batch.old_logprobs)[0]

    return with_backward(loss)


def make_inputs(dtype, length, ragged, vocab_size):
    """Ragged: lengths from a quarter to the whole, and a quarter of the sequences with zero advantage."""
    torch.manual_seed(1)
    with DEVICE:
        weight = torch.empty(vocab_size, WIDTH).uniform_(-WEIGHT_BOUND, WEIGHT_BOUND).to(dtype)
        hidden, ids = (
            torch.randn(N_SEQUENCES, length, WIDTH).to(dtype),
            torch.randint(vocab_size, (N_SEQUENCES, length)),
        )
        lengths = torch.linspace(length / 4 if ragged else length, length, N_SEQUENCES).round()
        advantages = torch.tensor([1, -1, 0, 0.5, -0.5, 0, 2, -2] if ragged else [1, -1, 3, 0.5, -0.5, -3, 2, -2])
        mask = torch.arange(length) < lengths[:, None]
    # Close enough to the true log-probs that PPO clips no token: the normalizer of such logits is known.
    normalizer = math.log(vocab_size) + hidden.float().square().sum(-1) * WEIGHT_BOUND**2 / 6
    old_logprobs = (hidden.float() * weight[ids].float()).sum(-1) - normalizer
    return hidden, weight, Batch(ids, mask, old_logprobs, advantages)


def head_case(dtype_name, workload, length, quick):
    dtype = getattr(torch, dtype_name)
    too_slow = "left out: takes minutes" if length > LENGTH and not ON_GPU else ""
    length, vocab_size = (8, 16_384) if quick else (length, VOCAB_SIZE)
    hidden, weight, batch = make_inputs(dtype, length, workload == "ragged", vocab_size)
    has_gradient = batch.mask & (batch.advantages[:, None] != 0)
    products = BareProducts(hidden[batch.mask], int(has_gradient.sum()), weight)
    n_logits = int(batch.mask.sum()) * vocab_size

    def digest(outputs):
        loss, of_hidden, of_weight = outputs
        return loss.detach(), of_hidden, of_weight[batch.ids[:, 0]], of_weight[::97].clone()

    def check(theirs, expected):
        # On a GPU, Triton multiplies float32 in TF32.
        tolerance = 2e-2 if dtype is torch.bfloat16 or ON_GPU else 1e-3
        # The loss is a mean of terms near ±1 that almost cancel, so its own size is no scale for its error.
        assert abs(theirs[0] - expected[0]) <= tolerance / 4, f"loss {theirs[0]:.4g} for {expected[0]:.4g}"
        for gradient, our_gradient in zip(theirs[1:], expected[1:], strict=True):
            assert_near(gradient, our_gradient, tolerance)
        assert torch.equal(theirs[1].any(-1), has_gradient), "other rows have a gradient than the floor assumes"

    def bare(recompute):
        return lambda rows, *_: products(recompute=recompute) if rows is hidden else None  # they need no warm-up

    chunked = {"skip": too_slow, "needs_bytes": 14 * weight.numel()}
    contenders = [
        ours(with_backward(fused)),
        rival("eager", on_live_rows(plain), needs_bytes=12 * n_logits),
        Contender("compiled", load_compiled, needs_bytes=dtype.itemsize * n_logits),
        Contender("TRL", load_trl, **chunked),
        Contender("verl", load_verl, **chunked),
        Contender("verl, Triton", load_verl_triton, skip=NEEDS_GPU),
        Contender("Liger", load_liger, **chunked),
        floor(THREE_PRODUCTS, bare(recompute=False)),
        floor(FOUR_PRODUCTS, bare(recompute=True)),
    ]
    return Case(
        f"Head, {dtype_name} {N_SEQUENCES}×{length:,}, {workload}",
        (hidden, weight, batch),
        contenders,
        check,
        digest,
        small_inputs=(hidden[:, :2], weight, Batch(*(part[:, :2] for part in batch[:3]), batch.advantages)),
        seconds=1.0 if ON_GPU else 8.0 if dtype is torch.bfloat16 else 4.0,
        fresh_memory=True,
        output_bytes=hidden.nbytes + weight.nbytes,
    )


@pytest.mark.parametrize(
    ("dtype", "workload", "size"),
    [
        ("bfloat16", "ragged", "usual"),
        ("bfloat16", "dense", "usual"),
        ("bfloat16", "ragged", "tenfold"),
        ("float32", "ragged", "usual"),
        ("float32", "dense", "usual"),
    ],
)
def test_head_and_loss(bench, quick, dtype, workload, size):
    if dtype == "bfloat16" and not (quick or has_bfloat16_products()):
        pytest.skip("without bfloat16 instructions the rivals take hours")
    length = {"usual": LENGTH, "tenfold": 10 * LENGTH}[size]
    bench(f"head/{dtype} {workload} {size}", head_case(dtype, workload, length, quick))
