"""Fused kernels for reinforcement learning on language models."""

from rlkernels import _former_modules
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
    ScoreCentering,
    Term,
    custom_objective,
)
from rlkernels.ops.rollouts.gae import gae
from rlkernels.ops.rollouts.group_advantages import group_advantages
from rlkernels.ops.rollouts.rollout_correction import Correction, rollout_correction
from rlkernels.ops.rollouts.statistics import CorrectionStats, ValueStats
from rlkernels.ops.rollouts.value_loss import value_loss
from rlkernels.ops.tokens.dppo_mask import dppo_mask
from rlkernels.ops.tokens.drift_accumulator import DriftAccumulator
from rlkernels.ops.tokens.drift_stats import drift_stats
from rlkernels.ops.tokens.global_normalizer import global_normalizer
from rlkernels.ops.tokens.merge_loss_stats import merge_loss_stats
from rlkernels.ops.tokens.policy_loss import policy_loss
from rlkernels.ops.vocab.linear_logprobs import linear_logprobs
from rlkernels.ops.vocab.linear_policy_loss import linear_policy_loss
from rlkernels.ops.vocab.token_logprobs import token_logprobs
from rlkernels.ops.vocab.topk_divergence import topk_divergence
from rlkernels.recording.recorder import RunRecorder
from rlkernels.results import DriftStats, LossStats, PolicyLoss, ScoredLoss, TokenScores

__version__ = "0.1.0"

__all__ = [
    "CISPO",
    "DPPO",
    "DRO",
    "DRPO",
    "GMPO",
    "GSPO",
    "IPO",
    "PPO",
    "SAPO",
    "Correction",
    "CorrectionStats",
    "DriftAccumulator",
    "DriftStats",
    "ImportanceSampling",
    "KLPenalty",
    "LossStats",
    "Objective",
    "PolicyLoss",
    "RatioBand",
    "Reinforce",
    "RunRecorder",
    "ScoreCentering",
    "ScoredLoss",
    "Term",
    "TokenScores",
    "ValueStats",
    "custom_objective",
    "dppo_mask",
    "drift_stats",
    "gae",
    "global_normalizer",
    "group_advantages",
    "linear_logprobs",
    "linear_policy_loss",
    "merge_loss_stats",
    "policy_loss",
    "rollout_correction",
    "token_logprobs",
    "topk_divergence",
    "value_loss",
]

_former_modules.keep_former_names()
