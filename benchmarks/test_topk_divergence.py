"""The divergence over the sampler's top 20 tokens and the sampled one, beside the formula in torch."""

from functools import partial

import pytest
import torch

import rlkernels as rk
from benchmarks.harness.contest import Case, assert_near, floor, ours, rival
from benchmarks.harness.machine import DEVICE, LARGEST_REUSED_BLOCK

N_TOKENS = {"usual": 64 * 4096, "tenfold": 640 * 4096}
K = 21


def plain(logprobs, old_logprobs, metric):
    p, q = logprobs.exp(), old_logprobs.exp()
    p_rest, q_rest = ((1 - probabilities.sum(-1)).clamp(min=1e-12) for probabilities in (p, q))
    if metric == "tv":
        return 0.5 * ((p - q).abs().sum(-1) + (p_rest - q_rest).abs())
    return (q * (old_logprobs - logprobs)).sum(-1) + q_rest * (q_rest / p_rest).log()


def topk_case(metric, size, quick):
    torch.manual_seed(0)
    logits = torch.randn(64 if quick else N_TOKENS[size], K + 1, device=DEVICE)
    new, old = (x.log_softmax(-1)[:, :K].contiguous() for x in (logits + 0.3 * torch.randn_like(logits), logits))
    formula = partial(plain, metric=metric)
    contenders = [
        ours(partial(rk.topk_divergence, metric=metric)),
        rival("eager", formula),
        rival("compiled", torch.compile(formula, fullgraph=True, dynamic=False)),
        floor("floor: one pass", lambda new, old: new.sum() + old.sum()),
    ]
    label, check = f"Top-K {metric.upper()}, {len(new):,}×{K}", partial(assert_near, tolerance=1e-4)
    return Case(label, (new, old), contenders, check, seconds=0.5, fresh_memory=new.nbytes > LARGEST_REUSED_BLOCK)


@pytest.mark.parametrize("size", N_TOKENS)
@pytest.mark.parametrize("metric", ["tv", "kl"])
def test_topk_divergence(bench, quick, metric, size):
    bench(f"topk/{metric} {size}", topk_case(metric, size, quick))
