"""Log-probs, hidden states and losses of a Transformers model, each distinct token once. Manual: docs/models.md."""

from rlkernels._files import extras as _extras

_extras.require("transformers")

from rlkernels.models.api import (  # noqa: E402
    Step,
    Work,
    model_divergence,
    model_hidden_states,
    model_logprobs,
    model_policy_backward,
    model_policy_loss,
)

__all__ = [
    "Step",
    "Work",
    "model_divergence",
    "model_hidden_states",
    "model_logprobs",
    "model_policy_backward",
    "model_policy_loss",
]
