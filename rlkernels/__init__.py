"""Fused kernels for reinforcement learning on language models.

A token is live if its mask is not zero. In formulas, A is its advantage, p is exp(logprobs), q is exp(old_logprobs),
and the ratio r is p / q, with its logarithm clamped to ±20. sg stops the gradient.

Backends:
    `cpu` is C++ on torch's threads. It chooses AVX-512, AVX2 or a baseline (SSE2 or NEON) at run time, unless the
    variable RLKERNELS_CPU_ISA names `avx512`, `avx2` or `baseline`. `triton` takes CUDA and ROCm tensors, and with
    TRITON_INTERPRET=1 also CPU tensors. `reference` is pure torch, and runs on any device that has float64.

    A backend that is named, as `backend=` or in RLKERNELS_BACKEND, either runs or raises. If the default one cannot
    be loaded, there is one warning and the reference runs.

Compilation:
    The ops work under `torch.compile(fullgraph=True, dynamic=True)`, `torch.export` and `make_fx`, but not under
    `torch.jit.trace`. They can be part of the compiler's CUDA graphs, except for the ops on a head, which count rows
    on the CPU. A call with `group=` or a DTensor breaks the graph.

Threads and processes:
    Several Python threads may call the ops at once, except in Triton's interpreter. Import rlkernels before you fork.
    The C++ kernels then run on one thread in the child. The head uses torch's matrix products, which hang in a child
    unless it calls `torch.set_num_threads(1)`, as DataLoader workers do.

Ranks:
    A call with `group=` is a collective, so all ranks must make such calls in the same order. On a GPU, each makes the
    CPU wait for its first all-gather. With NCCL, set each rank's device first. Arguments must be local tensors, except
    where an op says that it takes a DTensor. The result of an asynchronous collective counts as local, and is awaited.
"""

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
from rlkernels.ops.head.linear_divergence import linear_divergence
from rlkernels.ops.head.linear_logprobs import linear_logprobs
from rlkernels.ops.head.linear_policy_loss import linear_policy_loss
from rlkernels.ops.head.token_logprobs import token_logprobs
from rlkernels.ops.head.topk_divergence import topk_divergence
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
from rlkernels.ops.tree.prefix_tree import PrefixTree, prefix_tree
from rlkernels.ops.tree.tree_attention import tree_attention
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
    "PrefixTree",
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
    "linear_divergence",
    "linear_logprobs",
    "linear_policy_loss",
    "merge_loss_stats",
    "policy_loss",
    "prefix_tree",
    "rollout_correction",
    "token_logprobs",
    "topk_divergence",
    "tree_attention",
    "value_loss",
]
