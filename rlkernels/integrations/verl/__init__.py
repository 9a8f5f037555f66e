"""rlkernels in verl. The losses need no import: verl loads `plugin` by itself. See docs/verl.md."""

from rlkernels.integrations.verl._logprobs import use_fused_logprobs

__all__ = ["use_fused_logprobs"]
