"""Log-probs and policy losses of a whole Transformers model, each distinct token once. Manual: docs/models.md."""

from rlkernels._files import extras as _extras

_extras.require("transformers")

from rlkernels.models.api import Step, Work, model_logprobs, model_policy_backward, model_policy_loss  # noqa: E402

__all__ = ["Step", "Work", "model_logprobs", "model_policy_backward", "model_policy_loss"]
