"""Says when TRL's loss can be handed to the head, which then takes the loss's gradient while it has the logits.

The head then needs three matrix products instead of four. That is possible when no weight of a token depends on
log-probs or entropies that the same forward pass has yet to give. It is not under `top_entropy_quantile`,
`off_policy_mask_threshold`, a router loss or a sampler's candidates. Nor is it for some uses of `vespo`, of
`importance_sampling_level="sequence"`, of the entropy bonus, and of a KL penalty beside vLLM's correction.
"""

from typing import Any

import torch

from rlkernels.integrations.trl import entropy_bonus, loss, top_k
from rlkernels.integrations.trl.batch import Batch
from rlkernels.integrations.trl.config import CLIPPED_LOSSES, anchors_on_sampler, corrects_sampler, own_objective
from rlkernels.integrations.trl.metrics import PendingMetrics
from rlkernels.integrations.trl.sampler_correction import corrected_reinforce
from rlkernels.objectives import DPPO, GSPO, Objective, Reinforce, ScoreCentering


def arguments(trainer: Any, batch: Batch, scale: loss.Normalization) -> dict[str, Any] | None:
    """Those for which `model_policy_loss` has the gradient of `loss.policy_term`, or None. `batch` is unscored."""
    if (
        trainer.top_entropy_quantile < 1
        or trainer.off_policy_mask_threshold is not None
        or trainer.aux_loss_enabled
        or "sampling_mask" in batch.inputs
        or (trainer._entropy_bonus_enabled and (scale.reduction == "seq-mean-token-mean" or trainer.entropy_coef < 0))
    ):
        return None
    if anchors_on_sampler(trainer) or batch.has_old_logprobs:
        found = _against_known_logprobs(trainer, batch)
    else:
        found = _on_policy(trainer, batch)
    if found is None:
        return None
    if "top_ids" in batch.inputs:
        if not isinstance(found["objective"], DPPO | ScoreCentering):  # they are for the drift statistics alone
            return None
        found |= {name: batch.column(name) for name in top_k.KEYS}
    if trainer._entropy_bonus_enabled:
        found["entropy_coef"] = _entropy_coef(trainer, batch, scale)
    shared = {"advantages": batch.advantages, "reduction": scale.reduction, "normalizer": scale.normalizer}
    return found | shared | loss.kl_penalty(trainer, batch)


def _entropy_coef(trainer: Any, batch: Batch, scale: loss.Normalization) -> float:
    """The head divides the entropies' sum as it does the loss's; TRL divides it by the micro-batch's tokens."""
    n_tokens = batch.mask.count_nonzero().clamp(min=1)
    share = 1.0 if scale.normalizer is None else float(scale.normalizer / n_tokens)
    return entropy_bonus.coefficient(trainer) * share * scale.micro_batches / scale.accumulation


def _on_policy(trainer: Any, batch: Batch) -> dict[str, Any] | None:
    """At a ratio of exactly 1, each of TRL's losses has REINFORCE's gradient, unless a cap of 1 or less holds it."""
    cap = trainer.epsilon_high if trainer.loss_type == "cispo" else trainer.args.delta
    is_per_token = trainer.importance_sampling_level == "token"
    if trainer.objective is not None or (cap is not None and cap <= 1):
        return None
    if not is_per_token and batch.advantages.shape[1] > 1:
        return None
    if not corrects_sampler(trainer):
        return {"objective": Reinforce(), "old_logprobs": None}
    sampler = batch.sampler_logprobs
    # The penalty would take its ratio against the sampler, and a sequence's ratio would even its tokens' weights out.
    has_weights_per_token = trainer.vllm_importance_sampling_mode.startswith("token")
    if (
        sampler is None
        or trainer.beta != 0
        or trainer.loss_type == "vespo"
        or (has_weights_per_token and not is_per_token)
    ):
        return None
    is_known = ~sampler.isnan()
    old, inputs = sampler.where(is_known, 0), {"is_known": is_known.float()}
    return {"objective": corrected_reinforce(trainer), "old_logprobs": old, "inputs": inputs}


def _against_known_logprobs(trainer: Any, batch: Batch) -> dict[str, Any] | None:
    old = loss.anchor(trainer, batch)
    if trainer.loss_type == "vespo" or (not batch.has_old_logprobs and bool(old[batch.mask != 0].isnan().any())):
        return None
    weights = loss.correction(trainer, batch, PendingMetrics(batch.mask))
    objective: Objective = own_objective(trainer) or loss.stock_objective(trainer)
    if trainer.importance_sampling_level == "sequence":
        # GSPO spreads a sequence's gradient evenly over its tokens, and would lend its ratio to the penalty.
        is_uniform = all(each is None or each.shape[1] == 1 for each in (batch.advantages, weights))
        if trainer.loss_type not in CLIPPED_LOSSES or not is_uniform or trainer.beta != 0:
            return None
        objective = GSPO(trainer.epsilon_low, trainer.epsilon_high, ratio_cap=trainer.args.delta)
    return {"objective": objective, "old_logprobs": old, "weights": weights, **loss.own_inputs(trainer, batch)}


def on_every_rank(accelerator: Any, is_possible: bool) -> bool:
    """A sharded model needs all ranks to make the same calls."""
    if accelerator.num_processes == 1:
        return is_possible
    return bool(accelerator.gather(torch.tensor([int(is_possible)], device=accelerator.device)).all())
