"""Log-probs and entropy from logits, forward and backward, beside three ways to write them in torch."""

import functools

import pytest
import torch

import rlkernels as rk
from benchmarks.memory import DEVICE, peak_memory, synchronize

SHAPE = 1024, 151_936


def log_softmax(logits, ids):
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    return logprobs.gather(-1, ids[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


def logsumexp(logits, ids):
    wide = logits.float()
    normalizer = wide.logsumexp(-1)
    return wide.gather(-1, ids[:, None])[:, 0] - normalizer, normalizer - (wide.softmax(-1) * wide).sum(-1)


def one_exp(logits, ids):
    """One exponential a logit, and a select in place of the gather, whose backward would need a pass of its own."""
    shifted = logits.float() - logits.detach().amax(-1, keepdim=True).float()
    weights = shifted.exp()
    mass = weights.sum(-1)
    picked = torch.where(torch.arange(logits.shape[1], device=ids.device) == ids[:, None], shifted, 0).sum(-1)
    return picked - mass.log(), mass.log() - (weights * shifted).sum(-1) / mass


def ours(**options):
    return lambda logits, ids: rk.token_logprobs(logits, ids, entropy=True, **options)[:2]


CONTENDERS = {
    "rlkernels": ours(),
    "rlkernels in place": ours(inplace_backward=True),
    "eager": log_softmax,
    **{
        f"compiled {form.__name__}": torch.compile(form, fullgraph=True, dynamic=False)
        for form in (log_softmax, logsumexp, one_exp)
    },
}


def step(score, logits, ids):
    logits = logits.detach().requires_grad_()
    logprobs, entropy = score(logits, ids)
    (gradient,) = torch.autograd.grad(logprobs.sum() + 0.01 * entropy.sum(), logits)
    synchronize()
    return logprobs.detach(), entropy.detach(), gradient


@functools.lru_cache(1)
def inputs(dtype):
    torch.manual_seed(0)
    logits, ids = torch.randn(SHAPE, device=DEVICE).mul_(3).to(dtype), torch.randint(SHAPE[1], SHAPE[:1], device=DEVICE)
    return logits, ids, logits.clone()


@pytest.mark.parametrize("contender", [*CONTENDERS, "copy"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_token_logprobs(benchmark, dtype, contender):
    benchmark.group = f"log-probs and entropy, {dtype} {SHAPE[0]}×{SHAPE[1]}"
    source, ids, logits = inputs(getattr(torch, dtype))

    def refill():
        logits.copy_(source)
        synchronize()

    if contender == "copy":
        benchmark.pedantic(refill, rounds=9)
        return

    refill()
    results = [result[::64].float() for result in step(CONTENDERS[contender], logits, ids)]
    for result, expected in zip(results, step(ours(), source[::64], ids[::64]), strict=True):
        assert (result - expected).norm() <= 1e-3 * expected.float().norm()
    timed = functools.partial(step, CONTENDERS[contender], logits, ids)
    with peak_memory(benchmark, gradient_bytes=0):
        rounds = 9 if contender.startswith("rlkernels") else 3
        benchmark.pedantic(lambda: timed() and None, setup=refill, rounds=rounds)
