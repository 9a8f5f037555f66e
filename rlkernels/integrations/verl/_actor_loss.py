"""What the engine knows of a worker's loss function, and what that function needs from it."""

from typing import Any

import torch
from torch import Tensor
from verl.trainer.distillation import distillation_ppo_loss
from verl.trainer.distillation import losses as distillation_losses
from verl.workers.utils.losses import ppo_loss

from rlkernels.integrations.verl._batches import Scores, padded
from rlkernels.integrations.verl._losses import counterpart
from rlkernels.models.api import (
    needs_backward,
)
from rlkernels.objectives import KLPenalty


class ActorLoss:
    """What we know of a worker's loss function. Of one that is not verl's, we know nothing."""

    def __init__(self, function: Any) -> None:
        is_verls = getattr(function, "func", None) in (ppo_loss, distillation_ppo_loss)
        settings = function.keywords if is_verls else {}
        self.function = function
        config: Any = settings.get("config")
        self._config = config
        self._policy_loss = None if config is None else counterpart(config.policy_loss.loss_mode)
        self.objective = None if self._policy_loss is None else self._policy_loss.objective(config)
        self.is_anchored_on_sampler = self._policy_loss is not None and self._policy_loss.anchored_on_sampler
        self.distillation = getattr(settings.get("distillation_config"), "distillation_loss", None)

    @property
    def is_sum_over_rollouts(self) -> bool:
        """If so, its gradient does not depend on how a mini-batch is cut."""
        if self.distillation is not None:
            function = distillation_losses.get_distillation_loss_fn(self.distillation.loss_mode)
            if function.__module__ != distillation_losses.__name__:
                return False
        return self._policy_loss is not None and self._policy_loss.is_sum_over_rollouts(self._config)

    def needs_gradient(self, data: Any, device: torch.device) -> Tensor | None:
        if self.objective is None or self.distillation is not None:
            return None
        config, advantages, mask = self._config, padded(data["advantages"]), padded(data["response_mask"])
        kl_penalty = KLPenalty(abs(config.kl_loss_coef)) if config.use_kl_loss else None  # verl computes the term
        needed = needs_backward(
            self.objective, advantages, mask, kl_penalty=kl_penalty, entropy_coef=config.entropy_coeff
        )
        return None if needed is None else needed.to(device)


def top_k_divergence(of_teacher_ids: Any, data: Any, settings: Any) -> Scores:
    """What verl's distillation takes from the logits, except for its two figures on the student's own top K."""
    student, teacher = of_teacher_ids.values(), data["teacher_logprobs"].values().float()
    terms = {"student_mass": student.exp(), "teacher_mass": teacher.exp()}
    if (least := settings.log_prob_min_clamp) is not None:
        student, teacher = student.clamp(min=least), teacher.clamp(min=least)
    terms["distillation_losses"] = teacher.exp() * (teacher - student)
    offsets = of_teacher_ids.offsets()
    return {name: torch.nested.nested_tensor_from_jagged(each.sum(1), offsets) for name, each in terms.items()}
