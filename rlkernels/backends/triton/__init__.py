"""Triton kernels for CUDA and ROCm."""

from rlkernels.backends.triton.advantages import gae
from rlkernels.backends.triton.correction import rollout_correction
from rlkernels.backends.triton.divergence import divergence_gradient, divergence_sums
from rlkernels.backends.triton.drift import dppo_mask, drift_scan
from rlkernels.backends.triton.exact import exact_math
from rlkernels.backends.triton.gathered import gathered_products, weighted_sums
from rlkernels.backends.triton.loss import policy_loss, scale_gradient
from rlkernels.backends.triton.selection import order_statistics
from rlkernels.backends.triton.topk import topk_divergence
from rlkernels.backends.triton.tree import tree_attention, tree_attention_backward
from rlkernels.backends.triton.vocab_backward import logits_gradient
from rlkernels.backends.triton.vocab_forward import merge_partials, scan_logits
from rlkernels.backends.vocab_interface import empty

__all__ = [
    "divergence_gradient",
    "divergence_sums",
    "dppo_mask",
    "drift_scan",
    "empty",
    "exact_math",
    "gae",
    "gathered_products",
    "logits_gradient",
    "merge_partials",
    "order_statistics",
    "policy_loss",
    "rollout_correction",
    "scale_gradient",
    "scan_logits",
    "topk_divergence",
    "tree_attention",
    "tree_attention_backward",
    "weighted_sums",
]
