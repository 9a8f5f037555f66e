"""Fused kernels for reinforcement learning on language models."""

from rlkernels.diagnostics.recorder import RunRecorder
from rlkernels.objectives import CISPO, DPPO, DRO, GSPO, PPO, SAPO, ImportanceSampling, KLPenalty, Objective, Reinforce
from rlkernels.ops.dppo_mask import dppo_mask
from rlkernels.ops.drift_accumulator import DriftAccumulator
from rlkernels.ops.drift_stats import drift_stats
from rlkernels.ops.global_normalizer import global_normalizer
from rlkernels.ops.linear_logprobs import linear_logprobs
from rlkernels.ops.merge_loss_stats import merge_loss_stats
from rlkernels.ops.policy_loss import policy_loss
from rlkernels.ops.token_logprobs import token_logprobs
from rlkernels.ops.topk_divergence import topk_divergence
from rlkernels.results import DriftStats, LossStats, PolicyLoss, TokenScores

__version__ = "0.1.0"

__all__ = [
    "CISPO",
    "DPPO",
    "DRO",
    "GSPO",
    "PPO",
    "SAPO",
    "DriftAccumulator",
    "DriftStats",
    "ImportanceSampling",
    "KLPenalty",
    "LossStats",
    "Objective",
    "PolicyLoss",
    "Reinforce",
    "RunRecorder",
    "TokenScores",
    "dppo_mask",
    "drift_stats",
    "global_normalizer",
    "linear_logprobs",
    "merge_loss_stats",
    "policy_loss",
    "token_logprobs",
    "topk_divergence",
]
