"""Log-probs and policy losses of a whole Transformers model, each distinct token once. Manual: docs/models.md."""

from rlkernels._files import extras as _extras

_extras.require("transformers")

from rlkernels.models.loss import model_policy_loss  # noqa: E402
from rlkernels.models.scoring import model_logprobs  # noqa: E402

__all__ = ["model_logprobs", "model_policy_loss"]
