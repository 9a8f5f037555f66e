"""Pure torch: the definition that the kernels are held to."""

from rlkernels.backends.reference.divergence import divergence_gradient, divergence_sums
from rlkernels.backends.reference.drift import dppo_mask, drift_scan, order_statistics
from rlkernels.backends.reference.gathered import gathered_products, weighted_sums
from rlkernels.backends.reference.loss import policy_loss, scale_gradient
from rlkernels.backends.reference.rollouts import gae, rollout_correction
from rlkernels.backends.reference.topk import topk_divergence
from rlkernels.backends.reference.tree import tree_attention, tree_attention_backward
from rlkernels.backends.reference.vocab import logits_gradient, merge_partials, scan_logits
from rlkernels.backends.vocab_interface import empty

__all__ = [
    "divergence_gradient",
    "divergence_sums",
    "dppo_mask",
    "drift_scan",
    "empty",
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
