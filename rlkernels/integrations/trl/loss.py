"""Turns TRL's `loss_type` and options into the options of our loss.

    loss_type   objective                               reduction             divided by
    grpo        PPO                                     seq-mean-token-mean   B × G
    bnpo        PPO                                     token-mean            the micro-batch's live tokens × G
    dr_grpo     PPO                                     token-mean            B × max_completion_length × G
    dapo        PPO                                     token-mean            N
    luspo       PPO                                     seq-mean-token-sum    B × G
    cispo       CISPO(ratio_cap=epsilon_high)           token-mean            N
    sapo        SAPO                                    seq-mean-token-mean   B × G
    vespo       Reinforce, with TRL's gamma weights     token-mean            N
    dppo_*      DPPO                                    token-mean            N

PPO is `PPO(epsilon, epsilon_high, ratio_cap=delta)`. B is the number of sequences in a micro-batch, and G the number of
micro-batches in an optimiser step. N is the generation's live tokens on all ranks, times G / (steps_per_generation ×
ranks). In evaluation, G and `steps_per_generation` count as 1.

- `importance_sampling_level="sequence"` applies the objective to each sequence's mean log-ratio. For PPO that is GSPO,
  as long as weights and advantages are constant within a sequence.
- `beta` becomes `KLPenalty(beta, "k3_ratio")`, or `"k3"` without `use_bias_correction_kl`.
- `top_entropy_quantile`, `off_policy_mask_threshold` and `vllm_importance_sampling_*` are factors of `weights`.
- `tool_mask`, `env_mask` and `mask_truncated_completions` make up `mask`.

Settings are read from the trainer on each call, as TRL reads them, so a callback can schedule them.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkernels.integrations.trl import config
from rlkernels.integrations.trl.base import Inputs
from rlkernels.integrations.trl.metrics import Metrics
from rlkernels.integrations.trl.micro_batch import MicroBatch
from rlkernels.models.api import needs_backward
from rlkernels.objectives import CISPO, DPPO, PPO, SAPO, KLPenalty, Objective, Reinforce, ScoreCentering
from rlkernels.ops.head.loss import LossOptions, loss_of_scores
from rlkernels.ops.tokens.dppo_mask import dppo_mask
from rlkernels.results import PolicyLoss

_MEANS_OF_A_MICRO_BATCH = ("grpo", "bnpo", "dr_grpo", "luspo", "sapo")


def own_objective(trainer: Any) -> Objective | None:
    """The objective, unless it is one of TRL's."""
    is_dppo = trainer.loss_type in config.DPPO_LOSSES
    return config.dppo(trainer.args, trainer.loss_type) if is_dppo else trainer.objective


def objective(trainer: Any) -> Objective:
    if (own := own_objective(trainer)) is not None:
        return own
    match trainer.loss_type:
        case "sapo":
            return SAPO(trainer.args.sapo_temperature_pos, trainer.args.sapo_temperature_neg)
        case "cispo" if trainer.importance_sampling_level == "token":
            return CISPO(trainer.epsilon_high)
        case "cispo" | "vespo":  # their ratio of a whole rollout is a factor of the weights
            return Reinforce()
    return PPO(trainer.epsilon_low, trainer.epsilon_high, ratio_cap=trainer.args.delta)


def trust_regions(trainer: Any) -> tuple[DPPO, PPO]:
    """The two that the drift statistics compare. CISPO's `epsilon_high` is a cap, not the end of a range."""
    given, high = trainer.objective, None if trainer.loss_type == "cispo" else trainer.epsilon_high
    dppo = given if isinstance(given, DPPO) else config.dppo(trainer.args, trainer.loss_type)
    return dppo, given if isinstance(given, PPO) else PPO(trainer.epsilon_low, high)


def input_names(trainer: Any) -> list[str]:
    """What a custom objective reads as `token.inputs[name]`."""
    return [] if trainer.objective is None else [name for name, _ in trainer.objective._inputs()]


def corrects_sampler(trainer: Any) -> bool:
    return trainer.use_vllm and trainer.vllm_importance_sampling_correction


def anchors_on_sampler(trainer: Any) -> bool:
    """Whether the loss's ratio is against the sampler, and so already holds what TRL's correction would add."""
    own = own_objective(trainer)
    return isinstance(own, DPPO | ScoreCentering) or (own is not None and not corrects_sampler(trainer))


def needs_gradient(trainer: Any, batch: MicroBatch) -> Tensor | None:
    penalty, bonus = _kl_penalty(trainer), _entropy_coef(trainer)
    return needs_backward(objective(trainer), batch.advantages, batch.mask, kl_penalty=penalty, entropy_coef=bonus)


def shares(trainer: Any, batch: MicroBatch) -> Inputs:
    """All that a rollout's loss takes from the rest of its micro-batch. Only `top_entropy_quantile` reads scores."""
    counted = batch.mask != 0
    found = {"loss_share": _token_share(trainer, batch.inputs, counted.sum(1)) / _n_means(trainer)}
    if trainer.top_entropy_quantile < 1:
        assert batch.entropy is not None
        quantile = 1 - trainer.top_entropy_quantile
        counted = found["high_entropy"] = trainer.get_high_entropy_mask(batch.entropy.detach(), batch.mask, quantile)
    if trainer._entropy_bonus_enabled:
        share = _entropy_coef(trainer) / trainer._n_micro_batches / counted.sum().clamp(min=1)
        found["entropy_share"] = share.expand(len(counted))
    return found


def _token_share(trainer: Any, inputs: Inputs, lengths: Tensor) -> Tensor:
    """`[B]`: the weight of each of a rollout's tokens in the table's mean."""
    divisor: Tensor | int
    match trainer.loss_type:
        case "grpo" | "sapo":
            divisor = len(lengths) * lengths.clamp(min=1)
        case "luspo":
            divisor = len(lengths)
        case "bnpo":
            divisor = lengths.sum().clamp(min=1)
        case "dr_grpo":
            divisor = len(lengths) * trainer.max_completion_length
        case _:
            # The count covers every rank and every micro-batch of a generation; gradients are averaged over the ranks.
            part = trainer._n_micro_batches / trainer.args.steps_per_generation if trainer.model.training else 1.0
            divisor = inputs["num_items_in_batch"].clamp(min=1) * (part / trainer.accelerator.num_processes)
    return torch.ones_like(lengths) / divisor


def _n_means(trainer: Any) -> int:
    """How many such means an optimiser step averages."""
    return trainer._n_micro_batches if trainer.loss_type in _MEANS_OF_A_MICRO_BATCH else 1


class Terms(NamedTuple):
    """The loss of some rollouts, which need not be of one micro-batch."""

    policy: PolicyLoss  # with the KL penalty
    bonus: Tensor | float

    @property
    def loss(self) -> Tensor:
        return self.policy.loss - self.bonus


def terms(trainer: Any, batch: MicroBatch, metrics: Metrics) -> Terms:
    """From scored rollouts that have their `shares`. The metrics of the weights are added on the way."""
    weights = _product(
        _importance_weights(trainer, batch, metrics), batch.inputs.get("high_entropy"), _off_policy_mask(trainer, batch)
    )
    mapped = _options(trainer, batch)._replace(weights=weights)
    per_token, stats = _policy_loss(batch, mapped, trainer.importance_sampling_level)
    policy = PolicyLoss((per_token * batch.column("loss_share")).sum(), stats)
    if not trainer._entropy_bonus_enabled:
        return Terms(policy, 0.0)
    return Terms(policy, (_rewarded_entropy(batch)[0] * batch.column("entropy_share")).sum())


def of_micro_batch(trainer: Any, batch: MicroBatch, ends_step: bool) -> tuple[Tensor, Metrics]:
    """TRL's loss and its metrics, but for the routers'. It also moves the controller of the entropy bonus."""
    assert batch.entropy is not None
    metrics = Metrics()
    found = terms(trainer, batch, metrics)
    metrics.mean("entropy", batch.entropy, batch.counted(batch.entropy))
    _add_clip_metrics(trainer, batch, found.policy, metrics)
    if trainer.beta != 0:
        counted = batch.mask != 0 if anchors_on_sampler(trainer) else batch.counted(batch.logprobs)
        _add_kl_metric(batch, _options(trainer, batch), counted, metrics)
    if trainer._entropy_bonus_enabled:
        metrics.per_rank("policy_loss", found.policy.loss * _n_means(trainer))
        if trainer.model.training and trainer.use_adaptive_entropy:
            entropy, counted = _rewarded_entropy(batch)
            _control_entropy(trainer, torch.stack([entropy.detach().sum(), counted.sum()]), ends_step)
        if trainer.model.training and ends_step:
            trainer._metrics["train"]["entropy_coef"].append(trainer.entropy_coef)
    return found.loss, metrics


def _options(trainer: Any, batch: MicroBatch) -> LossOptions:
    chosen, penalty = objective(trainer), _kl_penalty(trainer)
    has_top = "top_ids" in batch.inputs and isinstance(chosen, DPPO | ScoreCentering)
    return LossOptions(
        old_logprobs=batch.anchor if anchors_on_sampler(trainer) else batch.old_logprobs,
        advantages=batch.advantages,
        objective=chosen,
        top_ids=batch.column("top_ids") if has_top else None,
        top_logprobs=batch.column("top_logprobs") if has_top else None,
        reduction="none",
        ref_logprobs=None if penalty is None else batch.inputs["ref_per_token_logps"],
        kl_penalty=penalty,
        inputs={name: batch.column(name) for name in input_names(trainer)} or None,
    )


def _policy_loss(batch: MicroBatch, mapped: LossOptions, level: str) -> PolicyLoss:
    token_ids, mask = batch.inputs["completion_ids"], batch.mask
    if level == "token" or not isinstance(mapped.objective, PPO | SAPO):
        return loss_of_scores(batch.scores, token_ids, mask, mapped)
    # These two see only the ratio, so the rollout's can stand in for every token's. Unlike GSPO's per-token form this
    # stays TRL's gradient when weights or advantages vary within a rollout. The penalty keeps its own ratio.
    log_ratios = batch.scores._replace(logprobs=batch.log_ratio("sequence").expand_as(mask))
    of_ratio = mapped._replace(old_logprobs=torch.zeros_like(batch.logprobs), kl_penalty=None, ref_logprobs=None)
    loss, stats = loss_of_scores(log_ratios, token_ids, mask, of_ratio)
    return PolicyLoss(loss if mapped.kl_penalty is None else loss + _kl_term(batch, mapped, mask).loss, stats)


def _kl_penalty(trainer: Any) -> KLPenalty | None:
    estimator = "k3_ratio" if trainer.args.use_bias_correction_kl else "k3"
    return None if trainer.beta == 0 else KLPenalty(trainer.beta, estimator)


def _kl_term(batch: MicroBatch, mapped: LossOptions, mask: Tensor) -> PolicyLoss:
    alone = mapped._replace(objective=Reinforce(), advantages=torch.zeros_like(batch.logprobs))
    alone = alone._replace(inputs=None, weights=None, top_ids=None, top_logprobs=None)
    return loss_of_scores(batch.scores, batch.inputs["completion_ids"], mask, alone)


@torch.no_grad()
def _add_kl_metric(batch: MicroBatch, mapped: LossOptions, counted: Tensor, metrics: Metrics) -> None:
    stats = _kl_term(batch, mapped, counted).stats
    n_finite = stats.n_loss_tokens - stats.n_nonfinite
    metrics.fraction("kl", (stats.kl_penalty * n_finite).where(n_finite > 0, 0), stats.n_loss_tokens)


@torch.no_grad()
def _add_clip_metrics(trainer: Any, batch: MicroBatch, policy: PolicyLoss, metrics: Metrics) -> None:
    own, advantages, level = own_objective(trainer), batch.advantages, trainer.importance_sampling_level
    if isinstance(own, DPPO):
        tokens = batch.logprobs, batch.anchor, advantages, batch.mask
        kept = dppo_mask(*tokens, objective=own, divergence=batch.top_k_divergence(own.metric))
        metrics.clip_ratios(~kept, advantages, batch.mask != 0)
    elif own is not None:
        low, high = policy.stats.n_clipped_neg_adv, policy.stats.n_clipped_pos_adv
        for name, count in (("low", low), ("high", high), ("region", low + high)):
            metrics.fraction(f"clip_ratio/{name}_mean", count, policy.stats.n_loss_tokens)
    elif trainer.loss_type == "cispo":
        capped = (batch.log_ratio(level).exp() > trainer.epsilon_high) & (advantages > 0)
        metrics.mean("cispo_clip_ratio", capped, batch.counted(capped))
    elif trainer.loss_type in config.CLIPPED_LOSSES:
        ratio = batch.log_ratio(level).exp()
        ratio = ratio if trainer.args.delta is None else ratio.clamp(max=trainer.args.delta)
        clipped = torch.where(advantages < 0, ratio < 1 - trainer.epsilon_low, ratio > 1 + trainer.epsilon_high)
        metrics.clip_ratios(clipped, advantages, batch.counted(clipped))


@torch.no_grad()
def _importance_weights(trainer: Any, batch: MicroBatch, metrics: Metrics) -> Tensor | None:
    """The correction for the sampler, and the weight that VESPO or CISPO gives a whole rollout."""
    args, correction = trainer.args, _sampler_correction(trainer, batch, metrics)
    if trainer.loss_type == "vespo":
        # The correction enters through the rollout's weight; a token that it zeroes leaves the loss.
        kept = batch.mask if correction is None else batch.mask * (correction > 0)
        shape = args.vespo_k_pos, args.vespo_lambda_pos, args.vespo_k_neg, args.vespo_lambda_neg
        gamma = trainer.get_gamma_weights(batch.advantages, batch.log_ratio("token"), kept, correction, *shape)
        metrics.mean("vespo/phi_seq_mean", gamma, batch.counted(gamma))
        return gamma * kept
    if trainer.loss_type == "cispo" and trainer.importance_sampling_level == "sequence":
        return _product(batch.log_ratio("sequence").exp().clamp(max=trainer.epsilon_high), correction)
    return correction


def _sampler_correction(trainer: Any, batch: MicroBatch, metrics: Metrics) -> Tensor | None:
    """`[B, T]` in the `token_*` modes and `[B, 1]` in the `sequence_*` modes."""
    if not corrects_sampler(trainer):
        return None
    if batch.sampler_logprobs is None:
        raise ValueError("vllm_importance_sampling_correction needs the sampler's log-probs, and the rollouts had none")
    gap = batch.old_logprobs - batch.sampler_logprobs
    is_known = (batch.mask != 0) & ~gap.isnan()
    gap = gap.where(is_known, 0)
    metrics.mean_of_ranks("sampling/sampling_logp_difference/mean", gap.abs(), is_known)
    metrics.extreme("sampling/sampling_logp_difference/max", gap.abs(), is_known, max)
    if anchors_on_sampler(trainer):
        return None

    level, action = trainer.vllm_importance_sampling_mode.split("_")
    low, high = trainer.vllm_importance_sampling_clip_min, trainer.vllm_importance_sampling_clip_max
    ratio = (gap if level == "token" else gap.sum(-1, keepdim=True)).exp()
    held = ratio.clamp(-math.inf if low is None else low, math.inf if high is None else high)
    is_outside = held != ratio
    weights = held if action == "truncate" else ratio.where(~is_outside, 0)
    counted = batch.mask != 0 if level == "token" else batch.was_run
    for name, values in (("importance_sampling_ratio", weights), ("raw_importance_sampling_ratio", ratio)):
        metrics.extreme(f"sampling/{name}/min", values, counted, min)
        metrics.mean_of_ranks(f"sampling/{name}/mean", values, counted)
        metrics.extreme(f"sampling/{name}/max", values, counted, max)
    metrics.mean("sampling/frac_modified_importance_sampling_ratio", is_outside, counted)
    return weights


def _off_policy_mask(trainer: Any, batch: MicroBatch) -> Tensor | None:
    if (threshold := trainer.off_policy_mask_threshold) is None:
        return None
    behaviour = batch.old_logprobs if batch.sampler_logprobs is None else batch.sampler_logprobs
    return trainer.get_off_policy_mask(batch.advantages, batch.logprobs, behaviour, batch.mask, threshold)


def _product(*factors: Tensor | None) -> Tensor | None:
    given = [factor for factor in factors if factor is not None]
    return functools.reduce(torch.mul, given) if given else None


def _entropy_coef(trainer: Any) -> float:
    """What this step's bonus has. The controller's state lives in TRL's attributes, which TRL saves and restores."""
    is_off = trainer.use_adaptive_entropy and not trainer._last_world_entropy <= trainer.args.entropy_target
    return trainer.entropy_coef if trainer._entropy_bonus_enabled and not is_off else 0.0


def _rewarded_entropy(batch: MicroBatch) -> tuple[Tensor, Tensor]:
    """The entropy where the bonus counts it and 0 elsewhere, and those places."""
    assert batch.entropy is not None
    counted = batch.inputs.get("high_entropy", batch.mask != 0)
    return batch.entropy.where(counted, 0), counted


def _control_entropy(trainer: Any, sums: Tensor, ends_step: bool) -> None:
    if trainer._entropy_window_stats is not None:
        sums = sums + trainer._entropy_window_stats
    if not ends_step:
        trainer._entropy_window_stats = sums
        return
    args = trainer.args
    total, count = trainer.accelerator.reduce(sums, "sum").tolist()
    trainer._entropy_window_stats, trainer._last_world_entropy = None, total / max(count, 1.0)
    if trainer._last_world_entropy <= args.entropy_target:
        trainer.entropy_coef = min(args.entropy_coef_max, trainer.entropy_coef + args.entropy_coef_delta)
    else:
        trainer.entropy_coef = max(args.entropy_coef_min, trainer.entropy_coef - args.entropy_coef_delta)
