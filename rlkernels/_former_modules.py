"""A pickle names a class or a function by its module, so a public one that moves stays importable where it was."""

import sys

_MOVED_TO = {
    "diagnostics.batches": "recording.batches",
    "diagnostics.errors": "_files.errors",
    "diagnostics.recorder": "recording.recorder",
    "ops.dppo_mask": "ops.tokens.dppo_mask",
    "ops.drift_accumulator": "ops.tokens.drift_accumulator",
    "ops.drift_stats": "ops.tokens.drift_stats",
    "ops.global_normalizer": "ops.tokens.global_normalizer",
    "ops.linear_logprobs": "ops.head.linear_logprobs",
    "ops.merge_loss_stats": "ops.tokens.merge_loss_stats",
    "ops.policy_loss": "ops.tokens.policy_loss",
    "ops.token_logprobs": "ops.head.token_logprobs",
    "ops.topk_divergence": "ops.head.topk_divergence",
    "serving.fields": "serving.request",
}


def keep_former_names() -> None:
    """For the modules that are loaded by now. A package that loads more of them calls this again."""
    for former, present in _MOVED_TO.items():
        if module := sys.modules.get(f"rlkernels.{present}"):
            sys.modules[f"rlkernels.{former}"] = module
