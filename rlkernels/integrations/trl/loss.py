"""Turns TRL's `loss_type` and options into calls of `policy_loss`.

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
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkernels.integrations.trl import top_k
from rlkernels.integrations.trl.batch import Batch
from rlkernels.integrations.trl.config import anchors_on_sampler, corrects_sampler, input_names, own_objective
from rlkernels.integrations.trl.metrics import PendingMetrics
from rlkernels.integrations.trl.sampler_correction import correction_weights, sampler_gap
from rlkernels.objectives import CISPO, DPPO, PPO, SAPO, KLPenalty, Objective, Reinforce, ScoreCentering
from rlkernels.ops.head.loss import LossOptions, loss_of_scores
from rlkernels.ops.tokens.dppo_mask import dppo_mask
from rlkernels.ops.tokens.policy_loss import policy_loss
from rlkernels.results import TokenScores


class Normalization(NamedTuple):
    reduction: str
    normalizer: float | Tensor | None
    micro_batches: int  # how many such means are averaged into one optimiser step
    accumulation: int  # the micro-batches of that step


def normalization(trainer: Any, inputs: dict[str, Any]) -> Normalization:
    n_sequences = len(inputs["completion_ids"])
    steps = trainer.current_gradient_accumulation_steps if trainer.model.training else 1
    match trainer.loss_type:
        case "grpo" | "sapo":
            return Normalization("seq-mean-token-mean", n_sequences, steps, steps)
        case "luspo":
            return Normalization("seq-mean-token-sum", n_sequences, steps, steps)
        case "bnpo":
            return Normalization("token-mean", None, steps, steps)
        case "dr_grpo":
            return Normalization("token-mean", n_sequences * trainer.max_completion_length, steps, steps)
    # The count covers every rank and every micro-batch of one generation; gradients are averaged over the ranks.
    share = steps / trainer.args.steps_per_generation if trainer.model.training else 1.0
    n_tokens = inputs["num_items_in_batch"].clamp(min=1)
    return Normalization("token-mean", n_tokens * (share / trainer.accelerator.num_processes), 1, steps)


def policy_term(
    trainer: Any, batch: Batch, high_entropy: Tensor | None, scale: Normalization, metrics: PendingMetrics
) -> Tensor:
    """The policy loss with its KL penalty, not yet divided by `scale.micro_batches`."""
    with torch.no_grad():
        objective, weights = _objective(trainer, batch, correction(trainer, batch, metrics), metrics)
        weights = _product(weights, high_entropy, _off_policy_mask(trainer, batch))
    penalty = kl_penalty(trainer, batch)
    reduce = functools.partial(policy_loss, mask=batch.mask, reduction=scale.reduction, normalizer=scale.normalizer)
    old = anchor(trainer, batch)

    if trainer.importance_sampling_level == "sequence" and isinstance(objective, PPO | SAPO):
        # These two see only the ratio, so the sequence's can stand in for every token's. Unlike GSPO's per-token form
        # this stays TRL's gradient when weights or advantages vary within a sequence. The penalty keeps its own ratio.
        log_ratio = batch.log_ratio("sequence").expand_as(old)
        zeros = torch.zeros_like(old)
        loss, stats = reduce(log_ratio, zeros, batch.advantages, objective=objective, weights=weights)
        if penalty:
            kl_term, stats = reduce(batch.logprobs, old, zeros, objective=Reinforce(), **penalty)
            loss = loss + kl_term
    elif isinstance(objective, ScoreCentering):
        scores, token_ids = TokenScores(batch.logprobs, None, batch.of_top), batch.inputs["completion_ids"]
        options: dict[str, Any] = {name: batch.column(name) for name in top_k.KEYS} | penalty
        options |= {"old_logprobs": old, "advantages": batch.advantages, "weights": weights, "entropy_coef": 0.0}
        options |= {"objective": objective, "reduction": scale.reduction, "normalizer": scale.normalizer}
        loss, stats = loss_of_scores(scores, token_ids, batch.mask, LossOptions(**options))
    else:
        options = {"objective": objective, "weights": weights, **penalty, **own_inputs(trainer, batch)}
        loss, stats = reduce(batch.logprobs, old, batch.advantages, **options)
    if trainer.objective is not None and not isinstance(objective, DPPO):
        low, high = stats.n_clipped_neg_adv, stats.n_clipped_pos_adv
        for name, count in (("low", low), ("high", high), ("region", low + high)):
            metrics.fraction(f"clip_ratio/{name}_mean", count, stats.n_loss_tokens)
    if penalty:
        n_finite = stats.n_loss_tokens - stats.n_nonfinite
        metrics.fraction("kl", (stats.kl_penalty * n_finite).where(n_finite > 0, 0), metrics.counted(old).sum())
    return loss


def anchor(trainer: Any, batch: Batch) -> Tensor:
    return batch.anchor if anchors_on_sampler(trainer) else batch.old_logprobs


def kl_penalty(trainer: Any, batch: Batch) -> dict[str, Any]:
    if trainer.beta == 0:
        return {}
    estimator = "k3_ratio" if trainer.args.use_bias_correction_kl else "k3"
    return {"kl_penalty": KLPenalty(trainer.beta, estimator), "ref_logprobs": batch.inputs["ref_per_token_logps"]}


def own_inputs(trainer: Any, batch: Batch) -> dict[str, Any]:
    """The keywords of `policy_loss` that only our objectives read."""
    if isinstance(own_objective(trainer), DPPO):
        return {} if batch.divergence is None else {"divergence": batch.divergence}
    names = input_names(trainer)
    return {"inputs": {name: batch.column(name) for name in names}} if names else {}


def stock_objective(trainer: Any) -> Objective:
    """That of any `loss_type` of TRL's but `vespo`, at the level of tokens."""
    args = trainer.args
    if trainer.loss_type == "sapo":
        return SAPO(args.sapo_temperature_pos, args.sapo_temperature_neg)
    if trainer.loss_type == "cispo":
        return CISPO(trainer.epsilon_high)
    return PPO(trainer.epsilon_low, trainer.epsilon_high, ratio_cap=args.delta)


def _objective(
    trainer: Any, batch: Batch, weights: Tensor | None, metrics: PendingMetrics
) -> tuple[Objective, Tensor | None]:
    """The objective, and its own weights times the correction's. Also adds the metrics that TRL logs for it."""
    args, level = trainer.args, trainer.importance_sampling_level
    if (own := own_objective(trainer)) is not None:
        if isinstance(own, DPPO):
            tokens = batch.logprobs, batch.anchor, batch.advantages, batch.mask
            kept = dppo_mask(*tokens, objective=own, divergence=batch.divergence)
            metrics.clip_ratios(~kept & (batch.mask != 0), batch.advantages)
        return own, weights
    if trainer.loss_type == "vespo":
        # The correction enters through the sequence's weight; a token that it zeroes leaves the loss.
        kept = batch.mask if weights is None else batch.mask * (weights > 0)
        shape = args.vespo_k_pos, args.vespo_lambda_pos, args.vespo_k_neg, args.vespo_lambda_neg
        gamma = trainer.get_gamma_weights(batch.advantages, batch.log_ratio("token"), kept, weights, *shape)
        metrics.mean("vespo/phi_seq_mean", gamma)
        return Reinforce(), gamma * kept
    if trainer.loss_type == "cispo":
        ratio, cap = batch.log_ratio(level).exp(), trainer.epsilon_high
        metrics.mean("cispo_clip_ratio", (ratio > cap) & (batch.advantages > 0))
        if level == "sequence":
            return Reinforce(), _product(ratio.clamp(max=cap), weights)
    elif trainer.loss_type != "sapo":
        metrics.clip_ratios(_ppo_clips(trainer, batch), batch.advantages)
    return stock_objective(trainer), weights


def _ppo_clips(trainer: Any, batch: Batch) -> Tensor:
    ratio = batch.log_ratio(trainer.importance_sampling_level).exp()
    if trainer.args.delta is not None:
        ratio = ratio.clamp(max=trainer.args.delta)
    return torch.where(batch.advantages < 0, ratio < 1 - trainer.epsilon_low, ratio > 1 + trainer.epsilon_high)


def correction(trainer: Any, batch: Batch, metrics: PendingMetrics) -> Tensor | None:
    if not corrects_sampler(trainer):
        return None
    gap = sampler_gap(batch, metrics)
    return None if anchors_on_sampler(trainer) else correction_weights(trainer, gap, batch.mask, metrics)


def _off_policy_mask(trainer: Any, batch: Batch) -> Tensor | None:
    if (threshold := trainer.off_policy_mask_threshold) is None:
        return None
    behaviour = batch.old_logprobs if batch.sampler_logprobs is None else batch.sampler_logprobs
    return trainer.get_off_policy_mask(batch.advantages, batch.logprobs, behaviour, batch.mask, threshold)


def _product(*factors: Tensor | None) -> Tensor | None:
    given = [factor for factor in factors if factor is not None]
    return functools.reduce(torch.mul, given) if given else None
