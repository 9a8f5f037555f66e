"""The loss forward, backward and statistics, on ragged masks, beside verl's loss and the same under torch.compile."""

import pytest
import torch
from verl.trainer.ppo.core_algos import get_policy_loss_fn
from verl.workers.config import ActorConfig

import rlkernels as rk
from rlkernels.diagnostics.audit.cases import generated_batch

SHAPES = [(8, 512), (64, 4096), (512, 8192)]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OBJECTIVES = {"DPPO": rk.DPPO(delta=0.2, ratio_cap=3.0), "PPO": rk.PPO(0.2, dual_clip=3.0)}  # verl's defaults
VERL_NAMES = {"DPPO": "dppo_tv", "PPO": "vanilla"}


def dppo_terms(logprobs, old_logprobs, advantages, ratio):
    drift = logprobs.exp() - old_logprobs.exp()
    blocked = torch.where(advantages > 0, drift > 0.2, drift < -0.2)
    return -advantages * ratio.detach().clamp(max=3) * logprobs * ~blocked, blocked, (ratio > 3) & ~blocked


def ppo_terms(logprobs, old_logprobs, advantages, ratio):
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)
    terms = plain.maximum(clipped)
    capped = (advantages < 0) & (ratio > 3)
    return torch.where(capped, -3 * advantages, terms), clipped > plain, capped


def rlkernels(name):
    def loss(*batch):
        value, stats = rk.policy_loss(*batch, objective=OBJECTIVES[name])
        return value, stats.to_dict()

    return loss


def verl(name):
    config = ActorConfig(strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1)
    function = get_policy_loss_fn(VERL_NAMES[name])
    return lambda new, old, advantages, mask: function(old, new, advantages, mask, "token-mean", config)


def compiled(name):
    """verl's loss and three metrics as one graph for one shape, read back in one transfer."""
    formula = {"DPPO": dppo_terms, "PPO": ppo_terms}[name]

    def graph(logprobs, old_logprobs, advantages, mask):
        log_ratio = (logprobs - old_logprobs).clamp(-20, 20)
        terms, clipped, capped = formula(logprobs, old_logprobs, advantages, log_ratio.exp())
        live = mask.float()
        means = [(values * live).sum() / live.sum() for values in (terms, clipped, capped, -log_ratio)]
        return means[0], torch.stack(means[1:]).detach()

    torch.compiler.reset()
    graph = torch.compile(graph, fullgraph=True, dynamic=False)

    def loss(*batch):
        value, metrics = graph(*batch)
        return value, metrics.tolist()

    return loss


CONTENDERS = {"rlkernels": rlkernels, "verl": verl, "compiled": compiled}


@pytest.mark.benchmark(max_time=1, warmup=True, warmup_iterations=5)
@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_policy_loss(benchmark, shape, name, contender):
    batch = [tensor.to(DEVICE) for tensor in generated_batch(*shape)]
    logprobs = batch[0].requires_grad_()

    def step(loss):
        value, _ = loss(*batch)
        (gradient,) = torch.autograd.grad(value, logprobs)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return value, gradient

    loss = CONTENDERS[contender](name)
    (value, gradient), (our_value, our_gradient) = step(loss), step(rlkernels(name))
    torch.testing.assert_close(value, our_value, rtol=1e-3, atol=0)
    # A rival's inexact exp may put a token in a million on the other side of a threshold.
    assert (~gradient.isclose(our_gradient, rtol=1e-5, atol=0)).float().mean() < 1e-5

    benchmark.group = f"{name} loss {shape[0]}×{shape[1]}"
    benchmark(step, loss)
