"""The loss forward, backward and statistics, beside its formula in torch, the same compiled, and verl's.

The settings are verl's defaults, and batches.py defines the batch and the floor. The eager rival is the ordinary
formula with `torch.exp` and verl's metrics, read back in one transfer. The compiled rival is the same as one graph for
one shape, with selects where they are faster than masks. It is the hardest rival, since it takes fast exponentials and
float32 sums. verl runs its own function for each loss.

TRL's loss is a part of its trainer, and Liger's losses start from logits or hidden states, so they are measured in the
files of those.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

import rlkernels as rk
from benchmarks import loss_formulas as formulas
from benchmarks.batches import assert_almost_all, label, make_batch, one_pass
from benchmarks.harness.contest import Case, Contender, ours, rival
from benchmarks.harness.section import Headline, Section

SECTION = Section(
    "The loss",
    """
    Each contender computes the loss, its gradient and its statistics on a ragged float32 batch.
    """,
    order=50,
    headlines=[
        Headline(
            [label("DPPO loss", "big")],
            "The DPPO loss of a large batch",
            {"verl": "verl", "compiled": "`torch.compile`"},
        )
    ],
)


class Loss(NamedTuple):
    objective: rk.Objective
    formula: Callable
    verl_name: str | None
    reduction: str = "token-mean"
    kl_penalty: rk.KLPenalty | None = None


LOSSES = {
    "DPPO": Loss(rk.DPPO(delta=0.2, ratio_cap=3.0), formulas.dppo(formulas.blocked_by_tv), "dppo_tv"),
    "PPO": Loss(rk.PPO(dual_clip=3.0), formulas.ppo, "vanilla"),
    "DPPO-KL": Loss(rk.DPPO("kl", 0.2, ratio_cap=3.0), formulas.dppo(formulas.blocked_by_kl), "dppo_kl"),
    "PPO+k3": Loss(rk.PPO(dual_clip=3.0), formulas.ppo_with_kl_penalty, "vanilla", kl_penalty=rk.KLPenalty(0.04)),
    "GSPO": Loss(rk.GSPO(0.2), formulas.gspo, "gspo", "seq-mean-token-mean"),
    "CISPO": Loss(rk.CISPO(1.2, 0.8), formulas.cispo, "cispo"),
    "SAPO": Loss(rk.SAPO(), formulas.sapo, "sapo", "seq-mean-token-mean"),
    "DRO": Loss(rk.DRO(0.05), formulas.dro, "dro"),
    "ImportanceSampling": Loss(rk.ImportanceSampling(), formulas.importance_sampling, None),
    "Reinforce": Loss(rk.Reinforce(), formulas.reinforce, "gpg"),
}
CASES = [
    *((name, size) for name in ("DPPO", "PPO") for size in ("small", "medium", "big")),
    *((name, "medium") for name in ("DPPO-KL", "GSPO", "CISPO")),
    *(pytest.param(name, "tenfold", marks=pytest.mark.large) for name in ("DPPO", "PPO")),
    *(
        pytest.param(name, "medium", marks=pytest.mark.large)
        for name in ("PPO+k3", "SAPO", "DRO", "ImportanceSampling", "Reinforce")
    ),
]


def fused(loss, batch):
    options = {"objective": loss.objective, "reduction": loss.reduction}
    if loss.kl_penalty:
        options |= {"kl_penalty": loss.kl_penalty, "ref_logprobs": batch.old_logprobs}

    def step(logprobs, *others):
        value, stats = rk.policy_loss(logprobs, *others, **options)
        return value, *torch.autograd.grad(value, logprobs), stats.to_dict()

    return step


def in_torch(loss, transform=lambda graph: graph):
    """The loss and verl's metrics, which come back in one transfer."""

    def graph(logprobs, old_logprobs, advantages, mask):
        terms, *logged = loss.formula(logprobs, old_logprobs, advantages, mask)
        logged = [*logged, -(logprobs - old_logprobs).clamp(-20, 20)]
        live = mask.float()
        count = live.sum()
        if loss.reduction == "token-mean":
            value = (terms * live).sum() / count
        else:
            value = ((terms * live).sum(1) / live.sum(1)).mean()
        return value, torch.stack([(values.detach() * live).sum() / count for values in logged])

    forward = transform(graph)

    def step(logprobs, *others):
        value, metrics = forward(logprobs, *others)
        return value, *torch.autograd.grad(value, logprobs), metrics.tolist()

    return step


def load_verl(loss):
    from verl.trainer.ppo.core_algos import agg_loss, get_policy_loss_fn, kl_penalty
    from verl.workers.config import ActorConfig, PolicyLossConfig

    settings = PolicyLossConfig(dro_beta=0.05)
    config = ActorConfig(strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1, policy_loss=settings)
    function = get_policy_loss_fn(loss.verl_name)

    def step(logprobs, old_logprobs, advantages, mask):
        value, metrics = function(old_logprobs, logprobs, advantages, mask, loss.reduction, config)
        if loss.kl_penalty:
            penalty = agg_loss(kl_penalty(logprobs, old_logprobs, "k3"), mask, loss.reduction)
            value = value + loss.kl_penalty.coef * penalty
        return value, *torch.autograd.grad(value, logprobs), metrics

    return step


def check(theirs, expected):
    # The loss is a mean of terms near ±1 that almost cancel, so its own size is no scale for its error.
    assert abs(theirs[0] - expected[0]) <= 1e-5, f"loss {theirs[0]:.6g} for {expected[0]:.6g}"
    assert_almost_all(theirs[1].isclose(expected[1], rtol=1e-5, atol=1e-6 * expected[1].abs().max().item()))


@pytest.mark.parametrize(("name", "size"), CASES)
def test_loss(bench, quick, name, size):
    loss, batch = LOSSES[name], make_batch(size, quick)
    batch.logprobs.requires_grad_()
    contenders = [
        ours(fused(loss, batch)),
        rival("eager", in_torch(loss)),
        rival("compiled", in_torch(loss, partial(torch.compile, fullgraph=True, dynamic=False))),
        Contender("verl", partial(load_verl, loss), skip="" if loss.verl_name else "has no such loss"),
        one_pass(batch),
    ]
    bench(label(f"{name} loss", size), Case(batch, contenders, check, fresh_memory=batch.needs_fresh_memory))
