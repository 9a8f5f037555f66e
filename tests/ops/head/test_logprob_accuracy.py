"""The numerical promise of the vocabulary ops: against float64, no worse than torch."""

import functools

import pytest
import torch

import rlkernels as rk
from rlkernels.ops.head import products, tiling
from tests.support.divergence import METRICS, run_divergence, run_plain_divergence
from tests.support.heads import CPU
from tests.support.vocab import error, leaf, make_logits, run_linear, run_plain_linear, run_plain_token, run_token

SETTINGS = {"plain": {}, "temperature": {"temperature": 0.7}, "softcap": {"softcap": 30.0, "logit_scale": 2.0}}


def ratios(ours, plain, oracle):
    return [error(mine, exact) / error(theirs, exact) for mine, theirs, exact in zip(ours, plain, oracle, strict=True)]


@functools.lru_cache(1)
def token_case(shape, spread, setting, device):
    logits, ids = make_logits(shape, spread=spread)
    options = {**SETTINGS[setting], "entropy": True, "extra_ids": logits.topk(20).indices}
    plain = run_plain_token(logits, ids, device=device, **options)
    return logits, ids, options, plain, run_plain_token(logits.double(), ids, **options)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(("vocab_size", "spread"), [(151_936, 3.0), (32_000, 1.0), (32_000, 8.0), (200, 3.0)])
def test_token_logprobs(target, vocab_size, spread, setting):
    n_rows = (4 if vocab_size > 1000 else 16) if target.interpreted else (16 if vocab_size > 1000 else 256)
    logits, ids, options, plain, oracle = token_case((n_rows, vocab_size), spread, setting, target.device)
    results = run_token(target, logits, ids, **options), plain, oracle
    # A row's own log-prob counts among its other twenty: the interpreter has too few rows to judge it alone.
    pooled = ((torch.cat([own[:, None], extra], 1), entropy, gradient) for own, entropy, extra, gradient in results)
    assert max(ratios(*pooled)) <= 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_token_logprobs_of_half_precision(target, dtype):
    logits, ids = make_logits((4 if target.interpreted else 32, 32_000), dtype)
    plain, oracle = (run_plain_token(x, ids, entropy=True) for x in (logits, logits.double()))
    *of_scores, of_gradient = ratios(run_token(target, logits, ids, entropy=True), plain, oracle)
    assert max(of_scores) <= 1 and of_gradient <= 1.01


@functools.cache
def linear_case(n_rows, dtype, device):
    generator = torch.Generator().manual_seed(0)
    hidden, weight, bias = (torch.randn(size, generator=generator) for size in ((n_rows, 64), (6000, 64), (6000,)))
    head = [x.to(dtype) for x in (hidden, 0.4 * weight, bias)]
    ids = torch.multinomial((hidden @ head[1].float().T + bias).softmax(-1), 1, generator=generator)[:, 0]
    plain = run_plain_linear(head, ids, entropy=True, device=device)
    return head, ids, plain, run_plain_linear([x.double() for x in head], ids, entropy=True)


@pytest.fixture
def several_tiles(monkeypatch):
    for name in ("CPU_LIMITS", "GPU_LIMITS"):
        monkeypatch.setattr(tiling, name, getattr(tiling, name)._replace(rows=64, columns=2048))


def test_linear_logprobs_in_float32(target, several_tiles):
    head, ids, plain, oracle = linear_case(6 if target.interpreted else 256, torch.float32, target.device)
    # Both make the same error in the logits themselves, so that a tie can fall either way.
    assert max(ratios(run_linear(target, head, ids, entropy=True), plain, oracle)) <= 1.05


@pytest.mark.parametrize("native", [False, True], ids=["widened", "native"])
def test_linear_logprobs_in_bf16(target, native, several_tiles, monkeypatch):
    monkeypatch.setattr(products, "has_matrix_instructions", lambda *_: native)
    head, ids, plain, oracle = linear_case(6 if target.interpreted else 256, torch.bfloat16, target.device)
    results = ratios(run_linear(target, head, ids, entropy=True), plain, oracle)
    assert max(results[:2]) <= 1.01 and max(results[2:]) <= 1.5

    unrounded = ratios(run_linear(target, head, ids, entropy=True, logits_dtype=torch.float32), plain, oracle)
    assert max(unrounded[:2]) <= 1e-3 and max(unrounded[2:]) <= 0.5


@pytest.mark.parametrize("rows", [64, 256])
@pytest.mark.parametrize(
    ("dtype", "native", "bound"),
    [(torch.float32, False, 1.05), (torch.bfloat16, False, 1.5), (torch.bfloat16, True, 1.5)],
    ids=["float32", "widened", "native"],
)
def test_linear_policy_loss(dtype, native, bound, rows, monkeypatch):
    """Natively a CPU rounds each tile's product, and there are as many tiles here as in a real vocabulary."""
    monkeypatch.setattr(products, "has_matrix_instructions", lambda *_: native)
    monkeypatch.setattr(tiling, "CPU_LIMITS", tiling.CPU_LIMITS._replace(rows=rows, columns=64))
    head, ids, _, _ = linear_case(256, dtype, "cpu")
    advantages = torch.randn(256, generator=torch.Generator().manual_seed(1))
    # A third is no power of two, so the backward's scaling rounds as well.
    plain, oracle = (run_plain_linear(x, ids, upstream=[-advantages / 3]) for x in (head, [x.double() for x in head]))
    leaves = [leaf(x) for x in head]
    options = {"bias": leaves[2], "objective": rk.Reinforce(), "reduction": "token-sum"}
    loss, _, scores = rk.linear_policy_loss(*leaves[:2], ids, None, advantages, **options)
    assert max(ratios([scores.logprobs, *torch.autograd.grad(loss / 3, leaves)], plain, oracle)) <= bound


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1.05), (torch.bfloat16, 1.5)], ids=str)
@pytest.mark.parametrize("noise", [1e-2, 1.0], ids=["near", "far"])
def test_linear_divergence(metric, dtype, bound, noise, several_tiles):
    head, *_ = linear_case(1024, dtype, "cpu")  # with a hundred rows, the ratio moves by a tenth from CPU to CPU
    other = [head[0] + noise * head[0].roll(1, 0), *head[1:]]
    plain, oracle = (run_plain_divergence(head, other, metric=metric, dtype=x) for x in (dtype, torch.float64))
    assert max(ratios(run_divergence(CPU, head, other, metric=metric), plain, oracle)) <= bound
