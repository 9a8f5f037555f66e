"""A head of 151,936 × 896 and the PPO loss, forward and backward, beside torch, TRL and Liger.

Without bfloat16 matrix instructions a rival's bfloat16 step takes minutes; `--head-length` shortens the sequences.
"""

import functools
from typing import NamedTuple

import pytest
import torch
from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss
from torch import Tensor
from trl.kernels import ChunkedLogProbFunction
from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

import rlkernels as rk
from benchmarks.memory import DEVICE, peak_memory, synchronize
from rlkernels.ops.head_products import Precision, Products

N_SEQUENCES, WIDTH, VOCAB_SIZE = 8, 896, 151_936


class Batch(NamedTuple):
    ids: Tensor
    mask: Tensor
    old_logprobs: Tensor
    advantages: Tensor


def ours(hidden, weight, batch):
    logprobs = rk.linear_logprobs(hidden, weight, batch.ids, batch.mask).logprobs
    return rk.policy_loss(logprobs, batch.old_logprobs, batch.advantages, batch.mask, objective=rk.PPO()).loss


def ppo(logprobs, old_logprobs, advantages):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def plain(hidden, weight, ids):
    return -torch.nn.functional.cross_entropy((hidden @ weight.T).float(), ids, reduction="none")


def widened(hidden, weight, ids):
    """What a CPU without bfloat16 instructions does best, at the price of a float32 weight and gradient."""
    return plain(hidden.float(), weight.float(), ids)


def trl(hidden, weight, ids):
    options = 1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, (), None, None
    return ChunkedLogProbFunction.apply(hidden, weight, None, ids, *options)[0]


def on_all_rows(head):
    def loss(hidden, weight, batch):
        logprobs = head(hidden.flatten(0, 1), weight, batch.ids.flatten()).view_as(batch.ids)
        return (ppo(logprobs, batch.old_logprobs, batch.advantages[:, None]) * batch.mask).sum() / batch.mask.sum()

    return loss


def on_live_rows(head):
    def loss(hidden, weight, batch):
        live, advantages = batch.mask, batch.advantages[:, None].expand_as(batch.mask)
        return ppo(head(hidden[live], weight, batch.ids[live]), batch.old_logprobs[live], advantages[live]).mean()

    return loss


def liger(hidden, weight, batch):
    """One chunk for the whole batch: its default of one a sequence passes over the weight's gradient eight times.

    `compiled` would cover only the arithmetic on one number a token.
    """
    loss = LigerFusedLinearGRPOLoss(0.0, compiled=False, use_ref_model=False, chunk_size=N_SEQUENCES, loss_type="bnpo")
    return loss(hidden, weight, batch.ids, batch.mask, batch.advantages, old_per_token_logps=batch.old_logprobs)[0]


# A rival that can be is handed the live rows alone, which spares it the padding as well.
CONTENDERS = {
    "rlkernels": ours,
    "eager": on_live_rows(plain),
    "compiled": on_live_rows(torch.compile(plain, fullgraph=True, dynamic=True)),
    "trl": on_live_rows(trl),
    "liger": liger,
    "padded": on_all_rows(plain),
    "widened": on_live_rows(widened),
}


@functools.lru_cache(1)
def make_weight(dtype):
    generator = torch.Generator(DEVICE).manual_seed(0)
    return torch.empty(VOCAB_SIZE, WIDTH, dtype=dtype, device=DEVICE).uniform_(-0.1, 0.1, generator=generator)


def make_inputs(dtype, length, ragged):
    """Ragged: lengths from a quarter to the whole, and a quarter of the sequences with zero advantage."""
    torch.manual_seed(1)
    with torch.device(DEVICE):
        hidden, ids = (
            torch.randn(N_SEQUENCES, length, WIDTH).to(dtype),
            torch.randint(VOCAB_SIZE, (N_SEQUENCES, length)),
        )
        lengths = torch.linspace(length / 4 if ragged else length, length, N_SEQUENCES).round()
        advantages = torch.tensor([1, -1, 0, 0.5, -0.5, 0, 2, -2] if ragged else [1, -1, 3, 0.5, -0.5, -3, 2, -2])
        mask = torch.arange(length) < lengths[:, None]
    weight = make_weight(dtype)
    # Close enough to the true log-probs that PPO clips no token: the normalizer of such logits is known.
    normalizer = torch.tensor(VOCAB_SIZE).log() + hidden.float().square().sum(-1) * 0.1**2 / 6
    old_logprobs = (hidden.float() * weight[ids].float()).sum(-1) - normalizer
    return hidden, weight, Batch(ids, mask, old_logprobs, advantages)


def step(loss, hidden, weight, batch):
    """The loss and a sample of each gradient."""
    leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    value = loss(*leaves, batch)
    of_hidden, of_weight = torch.autograd.grad(value, leaves)
    synchronize()
    return value.detach(), of_hidden[..., :64].clone(), of_weight[batch.ids[:, 0]], of_weight[::97].clone()


def bare_products(hidden, weight):
    """Logits and both gradients for every row, in the fastest dtype, on one tile that is already in memory."""
    dtype = Products(Precision(weight.dtype, weight.dtype), weight.device).dtype
    n_tiles = 64
    rows, tile = hidden.flatten(0, 1).to(dtype), weight[: VOCAB_SIZE // n_tiles].to(dtype)
    logits, of_rows, of_tile = rows @ tile.T, torch.empty_like(rows), torch.empty_like(tile)
    for _ in range(n_tiles):
        torch.mm(rows, tile.T, out=logits)
        torch.mm(logits, tile, out=of_rows)
        torch.mm(logits.T, rows, out=of_tile)
    synchronize()


_our_results = {}


@pytest.mark.parametrize("contender", [*CONTENDERS, "products"])
@pytest.mark.parametrize("workload", ["ragged", "dense"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_head_and_loss(benchmark, pytestconfig, dtype, workload, contender):
    if (workload, contender) == ("dense", "padded") or (dtype, contender) == ("float32", "widened"):
        pytest.skip("the same as eager")
    length, rounds = pytestconfig.getoption("--head-length"), pytestconfig.getoption("--head-rounds")
    benchmark.group = f"head and loss, {dtype} {N_SEQUENCES}×{length}, {workload}"
    inputs = hidden, weight, batch = make_inputs(getattr(torch, dtype), length, workload == "ragged")
    if contender == "products":
        benchmark.pedantic(bare_products, (hidden, weight), rounds=rounds)
        return

    # Compiles and loads libraries, on two tokens a sequence and a small vocabulary.
    short = Batch(batch.ids[:, :2] % 4999, batch.mask[:, :2], batch.old_logprobs[:, :2], batch.advantages)
    step(CONTENDERS[contender], hidden[:, :2], weight[:4999].clone(), short)
    with peak_memory(benchmark, hidden.nbytes + weight.nbytes), torch.compiler.set_stance("fail_on_recompile"):
        results = benchmark.pedantic(step, (CONTENDERS[contender], *inputs), rounds=rounds)

    if benchmark.group not in _our_results:
        _our_results[benchmark.group] = results if contender == "rlkernels" else step(ours, *inputs)
    tolerance = 2e-2 if dtype == "bfloat16" else 1e-3
    our_loss, *our_gradients = _our_results[benchmark.group]
    # The loss is a mean of terms near ±1 that almost cancel, so its own size is no scale for its error.
    assert abs(results[0] - our_loss) <= tolerance / 4
    for result, expected in zip(results[1:], our_gradients, strict=True):
        assert (result.float() - expected).norm() <= tolerance * expected.float().norm()
    assert torch.equal(results[1].any(-1), batch.mask & (batch.advantages[:, None] != 0))


def test_scratch_at_ten_times_the_tokens(benchmark, pytestconfig):
    hidden, weight, batch = make_inputs(torch.bfloat16, 10 * pytestconfig.getoption("--head-length"), ragged=True)
    benchmark.group = f"head and loss, bfloat16 {N_SEQUENCES}×{hidden.shape[1]}, ragged"
    with peak_memory(benchmark, hidden.nbytes + weight.nbytes):
        benchmark.pedantic(step, (ours, hidden, weight, batch))
    assert benchmark.extra_info["memory_mb"] < 256
