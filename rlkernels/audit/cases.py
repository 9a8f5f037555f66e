"""The calls that the audit makes of the per-token ops, and of those around the loss."""

from typing import Any

import torch
from torch import Tensor

from rlkernels.audit.calls import Call, leaf
from rlkernels.audit.promises import AsAccurateAs
from rlkernels.audit.registry import Calls, audited
from rlkernels.objectives import (
    CISPO,
    DPPO,
    DRO,
    DRPO,
    GMPO,
    GSPO,
    IPO,
    PPO,
    SAPO,
    ImportanceSampling,
    KLPenalty,
    Objective,
    RatioBand,
    Reinforce,
    Term,
    Token,
    custom_objective,
)
from rlkernels.ops.rollouts.gae import gae
from rlkernels.ops.rollouts.group_advantages import group_advantages
from rlkernels.ops.rollouts.rollout_correction import rollout_correction
from rlkernels.ops.rollouts.value_loss import value_loss
from rlkernels.ops.tokens.dppo_mask import dppo_mask
from rlkernels.ops.tokens.drift_accumulator import DriftAccumulator
from rlkernels.ops.tokens.drift_stats import drift_stats
from rlkernels.ops.tokens.global_normalizer import global_normalizer
from rlkernels.ops.tokens.merge_loss_stats import merge_loss_stats
from rlkernels.ops.tokens.policy_loss import policy_loss
from rlkernels.recording.batches import Batch
from rlkernels.results import DriftStats, LossStats, PolicyLoss

# Every objective, reduction and estimator occurs.
_LOSSES: dict[str, dict[str, Any]] = {
    "DPPO tv": {"objective": DPPO(), "reduction": "token-sum"},
    "DPPO kl": {"objective": DPPO("kl"), "reduction": "none"},
    "PPO": {"objective": PPO(dual_clip=3.0), "kl_penalty": KLPenalty(0.04)},
    "GSPO": {"objective": GSPO(0.01), "reduction": "seq-mean-token-mean"},
    "CISPO": {"objective": CISPO(1.3, 0.8), "reduction": "seq-mean-token-sum", "kl_penalty": KLPenalty(0.04, "k1")},
    "SAPO": {"objective": SAPO(), "kl_penalty": KLPenalty(0.04, "k3_ratio")},
    "DRO": {"objective": DRO(), "kl_penalty": KLPenalty(0.04, "k2")},
    "ImportanceSampling": {"objective": ImportanceSampling(), "reduction": "none"},
    "Reinforce": {"objective": Reinforce(), "normalizer": 1000},
    "GMPO": {"objective": GMPO(0.2), "reduction": "seq-mean-token-mean"},
    "IPO": {"objective": IPO(0.1)},
    "DRPO": {"objective": DRPO(0.2)},
    "RatioBand": {"objective": RatioBand(0.8, 1.3)},
}


def packed(batch: Batch) -> tuple[Batch, Tensor]:
    """The batch as one row, and offsets that cut it into four sequences, one of them empty."""
    size = batch.logprobs.numel()
    return Batch(*(x.flatten() for x in batch)), torch.tensor([0, size // 7, size // 7, size // 2, size])


@audited(policy_loss)
def _(batch: Batch) -> Calls:
    for name, options in _LOSSES.items():
        reference = batch.old_logprobs if "kl_penalty" in options else None
        yield Call(name, leaf(batch.logprobs), *batch[1:], ref_logprobs=reference, **options)

    # The remaining paths of a kernel: packing, one value a sequence, and the optional inputs.
    (new, old, _, mask), cu_seqlens = packed(batch)
    old = old.to(new.dtype)
    options = {
        "objective": DPPO(),
        "reduction": "seq-mean-token-mean",
        "normalizer": torch.tensor(3),
        "weights": old.flip(0),
        "divergence": (new - old).abs(),
        # Penalties of very different sizes, whose float64 sum shows the order in which it was taken.
        "ref_logprobs": 8 * old.flip(0) + 20,
        "kl_penalty": KLPenalty(2.0**-30),
        "cu_seqlens": cu_seqlens,
    }
    yield Call("packed", leaf(new), old, torch.tensor([0.7, 1.0, -1.3, 0.4]), mask, **options)


def objective_calls(objective: Objective, batch: Batch) -> Calls:
    """Each token's result, and then every option of the driver. A made-up input is a log-prob and then positive."""
    name, names = type(objective).__name__, [name for name, _ in objective._inputs()]

    def inputs(like: Tensor) -> dict[str, Tensor]:
        return {name: like.roll(shift, -1) for shift, name in enumerate(names, 1)}

    options = {"objective": objective, "reduction": "none", "inputs": inputs(batch.old_logprobs)}
    yield Call(name, leaf(batch.logprobs), *batch[1:], **options)

    (new, old, advantages, mask), cu_seqlens = packed(batch)
    options = {"objective": objective, "reduction": "seq-mean-token-mean", "inputs": inputs(1 - old)}
    options |= {"weights": old.flip(0), "ref_logprobs": old, "kl_penalty": KLPenalty(0.04), "cu_seqlens": cu_seqlens}
    yield Call(f"{name} packed", leaf(new), old, advantages, mask, **options)


def every_primitive(token: Token, width: Any = 0.3) -> Term:
    """It means nothing, and has every kind of step that a program can have."""
    gap = token.inputs["teacher"] - token.logprob
    spread = token.sequence_mean((gap - token.sequence_mean(gap)) ** 2).sqrt() + token.sequence_max(token.ratio)
    soft = torch.minimum(token.ratio, 1 + width).log() + torch.maximum(token.log_ratio, -width).sigmoid()
    loss = (token.prob + gap.abs() + 1).sqrt() * token.inputs["scale"] - token.advantage * soft / (spread + 1)
    inside = (gap.abs() <= width) | (token.advantage == 0)
    return Term(loss, clipped=~inside, capped=inside & (token.sequence_sum(token.prob) != 0))


def _traced(logprobs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor, inputs: dict[str, Tensor]) -> PolicyLoss:
    objective = custom_objective(every_primitive)()
    return policy_loss(logprobs, old, advantages, mask, objective=objective, reduction="none", inputs=inputs)


@audited(custom_objective, through=_traced)
def _(batch: Batch) -> Calls:
    inputs = {"teacher": batch.old_logprobs.clamp(min=-9), "scale": batch.advantages.flip(-1)}
    yield Call("custom_objective", leaf(batch.logprobs), *batch[1:], inputs)


@audited(dppo_mask)
def _(batch: Batch) -> Calls:
    for metric in ("tv", "kl"):
        yield Call(f"dppo_mask {metric}", *batch, objective=DPPO(metric))


@audited(drift_stats)
def _(batch: Batch) -> Calls:
    yield Call("drift_stats", *batch)


def _micro_batches(*tensors: Tensor) -> list[Batch]:
    return [Batch(*parts) for parts in zip(*(x.tensor_split(2) for x in tensors), strict=True)]


def _accumulated(new: Tensor, old: Tensor, advantages: Tensor, mask: Tensor) -> DriftStats:
    accumulator = DriftAccumulator()
    for part in _micro_batches(new, old, advantages, mask):
        accumulator.update(*part)
    return accumulator.compute()


@audited(DriftAccumulator, through=_accumulated)
def _(batch: Batch) -> Calls:
    yield Call("DriftAccumulator", *batch)


def _merged(new: Tensor, old: Tensor, advantages: Tensor, mask: Tensor) -> LossStats:
    parts = _micro_batches(new, old, advantages, mask)
    return merge_loss_stats(policy_loss(*part, objective=DPPO()).stats for part in parts)


@audited(merge_loss_stats, through=_merged)
def _(batch: Batch) -> Calls:
    yield Call("merge_loss_stats", *batch)


def _normalized(new: Tensor, old: Tensor, advantages: Tensor, mask: Tensor) -> PolicyLoss:
    return policy_loss(new, old, advantages, mask, objective=DPPO(), normalizer=global_normalizer([mask, mask[:1]]))


@audited(global_normalizer, through=_normalized)
def _(batch: Batch) -> Calls:
    yield Call("global_normalizer", leaf(batch.logprobs), *batch[1:])


@audited(rollout_correction)
def _(batch: Batch) -> Calls:
    new, old, _, mask = batch
    yield Call("token correction", new, old, mask, low=0.8, high=1.2)
    yield Call("k3 rejection", new, old, mask, level="any-token", measure="k3", high=1.0, action="reject")
    (new, old, _, mask), cu_seqlens = packed(batch)
    yield Call("packed correction", new, old, mask, level="geometric", low=0.99, action="zero", cu_seqlens=cu_seqlens)


@audited(gae)
def _(batch: Batch) -> Calls:
    # Triton's interpreter takes long over each position, so the tokens become many short sequences.
    values, _, rewards, mask = packed(batch)[0]
    cu_seqlens = torch.arange(32) * len(values) // 31
    yield Call("gae", rewards, values, mask, gamma=0.99, lam=0.95, cu_seqlens=cu_seqlens)


@audited(value_loss)
def _(batch: Batch) -> Calls:
    yield Call("value_loss", leaf(batch.logprobs), *batch[1:], clip=0.2)


def _plain_group_advantages(rewards: Tensor, group_ids: Tensor) -> Tensor:
    """For groups of four that lie side by side."""
    groups = rewards.view(-1, 4)
    return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)).flatten()


@audited(group_advantages, AsAccurateAs(_plain_group_advantages))
def _(batch: Batch) -> Calls:
    rewards = torch.rand(64, generator=torch.Generator().manual_seed(0)).to(batch.logprobs.dtype)
    yield Call("group_advantages", rewards, torch.arange(64) // 4)
