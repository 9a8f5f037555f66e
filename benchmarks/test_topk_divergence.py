"""The divergence over the sampler's top 20 tokens and the sampled one, beside the formula in torch.

The inputs are float32, and the floor sums each of them.
"""

from functools import partial

import pytest
import torch

import rlkernels as rk
from benchmarks.harness.contest import Case, assert_near, floor, ours, rival
from benchmarks.harness.machine import DEVICE, LARGEST_REUSED_BLOCK
from benchmarks.harness.section import Section

N_TOKENS, K = 64 * 4096, 21


def label(metric, n_tokens):
    return f"Top-K {metric.upper()}, {n_tokens:,}×{K}"


SECTION = Section(
    "Masks and statistics",
    """
    Top-K is `topk_divergence` over 21 log-probs a token.
    """,
    order=61,
    is_in_manual=False,
)


def plain(logprobs, old_logprobs, metric):
    p, q = logprobs.exp(), old_logprobs.exp()
    p_rest, q_rest = ((1 - probabilities.sum(-1)).clamp(min=1e-12) for probabilities in (p, q))
    if metric == "tv":
        return 0.5 * ((p - q).abs().sum(-1) + (p_rest - q_rest).abs())
    return (q * (old_logprobs - logprobs)).sum(-1) + q_rest * (q_rest / p_rest).log()


@pytest.mark.parametrize("n_tokens", [N_TOKENS, pytest.param(10 * N_TOKENS, marks=pytest.mark.large)])
@pytest.mark.parametrize("metric", ["tv", "kl"])
def test_topk_divergence(bench, quick, metric, n_tokens):
    torch.manual_seed(0)
    logits = torch.randn(64 if quick else n_tokens, K + 1, device=DEVICE)
    new, old = (x.log_softmax(-1)[:, :K].contiguous() for x in (logits + 0.3 * torch.randn_like(logits), logits))
    formula = partial(plain, metric=metric)
    contenders = [
        ours(partial(rk.topk_divergence, metric=metric)),
        rival("eager", formula),
        rival("compiled", torch.compile(formula, fullgraph=True, dynamic=False)),
        floor("floor: one pass", lambda new, old: new.sum() + old.sum()),
    ]
    check, is_large = partial(assert_near, tolerance=1e-4), new.nbytes > LARGEST_REUSED_BLOCK
    bench(label(metric, n_tokens), Case((new, old), contenders, check, fresh_memory=is_large))
