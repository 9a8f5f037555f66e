"""Each recipe gives the gradient of the method that it names, written in plain torch on the whole logits."""

from types import SimpleNamespace

import pytest
import torch

from tests.docs.pages import ROOT, code_blocks

SETUP, *RECIPES = code_blocks(ROOT / "docs" / "recipes.md")


def exact_dppo(x):
    distance = (x.policy.exp() - x.sampler.exp()).abs().sum(-1) / 2
    is_outward = (x.ratio - 1) * x.advantages[:, None] > 0
    blocked = (distance > 0.15) & is_outward
    assert 0 < blocked[x.mask].sum() < is_outward[x.mask].sum()
    return -x.advantages[:, None] * x.ratio * ~blocked


def reverse_kl(policy, other):
    return (policy.exp() * (policy - other)).sum(-1)


def exact_penalty(x):
    reference = (x.ref_hidden @ x.ref_head.T).log_softmax(-1)
    return 0.04 * reverse_kl(x.policy, reference) - x.advantages[:, None] * x.own


def exact_distillation(x):
    return reverse_kl(x.policy, (x.teacher_hidden @ x.teacher_head.T).log_softmax(-1))


def with_critic(x):
    last = [row.nonzero().max() for row in x.mask]
    torch.testing.assert_close(x.returns[range(8), last], x.rewards)
    values = x.value_head(x.critic(x.input_ids).last_hidden_state)[:, -17:-1, 0]
    embeddings = x.critic.get_input_embeddings().weight
    (expected,) = torch.autograd.grad(0.25 * ((values - x.returns) ** 2)[x.mask].mean(), embeddings)
    torch.testing.assert_close(embeddings.grad, expected)
    return 0.01 * (x.policy.exp() * x.policy).sum(-1) - x.whitened * x.own


FORMULAS = [exact_dppo, exact_penalty, exact_distillation, with_critic]


@pytest.mark.parametrize("index", range(len(RECIPES)), ids=[block.headings[-1] for block in RECIPES])
def test_recipe(index):
    if "transformers" in RECIPES[index].text:
        pytest.importorskip("transformers")
    torch.manual_seed(0)
    exec(SETUP.text, names := {})
    for block in RECIPES[: index + 1]:
        names["head"].grad = None
        exec(block.text, names)

    x = SimpleNamespace(**names)
    x.policy = (x.hidden @ x.head.T).log_softmax(-1)
    x.own = x.policy.gather(-1, x.token_ids[..., None])[..., 0]
    x.ratio = (x.own - x.sampler_logprobs).exp()
    (expected,) = torch.autograd.grad(FORMULAS[index](x)[x.mask].mean(), x.head)
    torch.testing.assert_close(x.head.grad, expected)
