"""TRL's `GRPOTrainer` on rlkernels' head and losses, with DPPO and drift statistics. Manual: docs/trl.md."""

from importlib import import_module, util

_HINT = "rlkernels.integrations.trl needs TRL 1.20 or later: pip install 'rlkernels[trl]'"
if util.find_spec("trl") is None:
    raise ModuleNotFoundError(_HINT, name="trl")
if [int(part) for part in import_module("trl").__version__.split(".")[:2]] < [1, 20]:
    raise ImportError(_HINT, name="trl")

from rlkernels.integrations.trl.collapse_guard import RewardCollapseGuard  # noqa: E402
from rlkernels.integrations.trl.config import GRPOConfig  # noqa: E402
from rlkernels.integrations.trl.trainer import GRPOTrainer  # noqa: E402

__all__ = ["GRPOConfig", "GRPOTrainer", "RewardCollapseGuard"]
