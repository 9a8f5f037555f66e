"""What the hosts call."""

import torch
from torch import Tensor, nn

from rlkernels.models.layouts import find_verdict
from rlkernels.models.loss import model_policy_loss
from rlkernels.models.scoring import model_logprobs, score_batch, score_outputs
from rlkernels.objectives import KLPenalty, Objective

__all__ = [
    "model_logprobs",
    "model_policy_loss",
    "needs_backward",
    "reason_against_packing",
    "score_batch",
    "score_outputs",
]


def needs_backward(
    objective: Objective,
    advantages: Tensor,
    mask: Tensor,
    *,
    kl_penalty: KLPenalty | None = None,
    entropy_coef: float = 0.0,
) -> Tensor | None:
    """`[B]`: which rollouts can have a gradient. None if any can, whatever its advantages."""
    if not objective._needs_advantage() or kl_penalty is not None or entropy_coef:
        return None
    has_advantage = (advantages if advantages.dim() == 2 else advantages[:, None]) != 0
    return (has_advantage & mask.bool()).any(1)


def reason_against_packing(model: nn.Module, device: torch.device) -> str | None:
    """Why several sequences in one row would not each get their own result, or None if they would."""
    return find_verdict(model, device, try_packing=True).against_packing
