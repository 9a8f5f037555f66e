"""TRL's trainers on rlkernels' head and losses, with DPPO and drift statistics.

Manual: docs/trl.md.
"""

import importlib as _importlib
import typing as _typing

from rlkernels._files import extras as _extras

_version = _extras.require("trl").__version__
if [int(part) for part in _version.split(".")[:2]] < [1, 20]:
    raise _extras.missing("trl", f"1.20 or later is needed, not {_version}")

from rlkernels.integrations.trl.collapse_guard import RewardCollapseGuard  # noqa: E402
from rlkernels.integrations.trl.config import GRPOConfig  # noqa: E402
from rlkernels.integrations.trl.distillation import DistillationConfig, DistillationTrainer  # noqa: E402
from rlkernels.integrations.trl.grpo import GRPOTrainer  # noqa: E402
from rlkernels.integrations.trl.rloo import RLOOConfig, RLOOTrainer  # noqa: E402

if _typing.TYPE_CHECKING:
    from rlkernels.integrations.trl.async_config import AsyncGRPOConfig
    from rlkernels.integrations.trl.async_grpo import AsyncGRPOTrainer

__all__ = [
    "AsyncGRPOConfig",
    "AsyncGRPOTrainer",
    "DistillationConfig",
    "DistillationTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardCollapseGuard",
]

# Loaded on first use, so that the other trainers never need what TRL's asynchronous one imports.
_MODULE_OF = {"AsyncGRPOConfig": "async_config", "AsyncGRPOTrainer": "async_grpo"}


def __getattr__(name: str) -> _typing.Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
