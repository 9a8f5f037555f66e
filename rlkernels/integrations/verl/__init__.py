"""rlkernels in verl. The losses need no import: verl loads `plugin` by itself. See docs/verl.md."""

from rlkernels.integrations.verl._losses import register_objective
from rlkernels.integrations.verl._patches import use_fused_engine, use_fused_gae, use_fused_logprobs

__all__ = ["register_objective", "use_fused_engine", "use_fused_gae", "use_fused_logprobs"]
