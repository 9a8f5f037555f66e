"""Score centering against its definition. TRL's own loss is the standard in the tests of the asynchronous trainer."""

import math

import pytest
import torch
import torch.nn.functional as F

import rlkernels as rk
from tests.support.heads import set_limits
from tests.support.tokens import call
from tests.support.vocab import assert_near, leaf, make_head

VOCAB_SIZE, LOW, HIGH = 12, 0.6, 1.8
MASK, ADVANTAGES = torch.tensor([[1, 1, 1, 0], [1, 1, 1, 1]]), torch.tensor([1.5, -1.0])


def make_case():
    (hidden, weight, _), ids = make_head((2, 4), 4, VOCAB_SIZE)
    noise = torch.randn(2, 4, VOCAB_SIZE, generator=torch.Generator().manual_seed(1))
    return hidden, weight, ids, (hidden @ weight.T + 0.5 * noise).log_softmax(-1)


def definition(hidden, weight, ids, sampler, top_ids):
    """The gradient: the weighted score less its expectation, with all tokens beyond the top K as one more token."""
    policy, listed = F.linear(hidden, weight).softmax(-1), F.one_hot(top_ids, VOCAB_SIZE).any(-2)

    def weighted_score(p, q):
        ratio = (p / q).detach()
        return torch.where((ratio >= LOW) & (ratio <= HIGH), ratio, 0) * p.log()

    p, q = (
        torch.cat([x.gather(-1, top_ids), (x * ~listed).sum(-1, keepdim=True)], -1) for x in (policy, sampler.exp())
    )
    sampled = weighted_score(policy, sampler.exp()).gather(-1, ids[..., None])[..., 0]
    terms = -ADVANTAGES[:, None] * (sampled - (q * weighted_score(p, q)).sum(-1))
    return torch.autograd.grad((terms * MASK).sum() / MASK.sum(), (hidden, weight))


@pytest.mark.parametrize("reduction", ["token-mean", "none"])
def test_the_gradient(target, reduction, monkeypatch):
    set_limits(monkeypatch, rows=4)
    hidden, weight, ids, sampler = make_case()
    top, top_ids = sampler.topk(5)
    expected = definition(leaf(hidden.double()), leaf(weight.double()), ids, sampler.double(), top_ids[..., :4])
    top_ids[..., 4], top[..., 4], top[MASK == 0] = -100, 0, math.nan

    leaves, old = [leaf(x, target.device) for x in (hidden, weight)], sampler.gather(-1, ids[..., None])[..., 0]
    options = {"objective": rk.ScoreCentering(LOW, HIGH), "top_ids": top_ids, "top_logprobs": top}
    loss, stats, _ = call(
        rk.linear_policy_loss, target, *leaves, ids, old, ADVANTAGES, MASK, reduction=reduction, **options
    )
    gradients = torch.autograd.grad(loss.sum() / (MASK.sum() if reduction == "none" else 1), leaves)
    assert_near([gradient.cpu() for gradient in gradients], expected)
    assert 0 < stats.clip_fraction < 1


def test_it_compiles_with_a_scheduled_band():
    def step(hidden, weight, ids, sampler, high):
        top, top_ids = sampler.topk(3)
        options = {"objective": rk.ScoreCentering(0.5, high), "top_ids": top_ids, "top_logprobs": top}
        return rk.linear_policy_loss(hidden, weight, ids, top[..., 0], ADVANTAGES, MASK, **options).loss

    torch.compiler.reset()
    hidden, *others = make_case()
    hidden, compiled = leaf(hidden), torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for high in (1.5, 2.5):
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_near(*(torch.autograd.grad(f(hidden, *others, high), hidden) for f in (compiled, step)))


def test_it_is_refused_without_the_top_k():
    hidden, weight, ids, sampler = make_case()
    old, objective = sampler[..., 0], rk.ScoreCentering()
    with pytest.raises(ValueError, match="ScoreCentering needs the sampler's top K"):
        rk.policy_loss(old, old, ADVANTAGES, objective=objective)
    with pytest.raises(ValueError, match="ScoreCentering needs the sampler's top K"):
        rk.linear_policy_loss(hidden, weight, ids, old, ADVANTAGES, objective=objective)
    with pytest.raises(ValueError, match="low must be at most 2"):
        rk.ScoreCentering(3, 2)
