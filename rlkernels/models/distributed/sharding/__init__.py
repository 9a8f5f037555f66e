"""What each way of sharding a model needs from a step whose forwards and backwards do not simply alternate.

None of these wrappers has a public way to finish a forward that raised, or to keep a graph through the backward of a
later one. So their private state is used, here alone.
"""

import sys

import torch.distributed as dist
from torch import nn

from rlkernels.models.distributed.sharding.base import Sharding
from rlkernels.models.distributed.sharding.deepspeed import DeepSpeed
from rlkernels.models.distributed.sharding.fsdp import FSDP1, FSDP2

__all__ = ["Sharding", "sharding_of"]


def sharding_of(model: nn.Module) -> Sharding:
    if not dist.is_available() or not dist.is_initialized():
        return Sharding(model)
    engines = _instances(model, "deepspeed", "DeepSpeedEngine")
    if engines or any(hasattr(weight, "ds_process_group") for weight in model.parameters()):
        return DeepSpeed(model, engines[0] if engines else None)
    if units := _instances(model, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        return FSDP1(model, units)
    return FSDP2(model, _instances(model, "torch.distributed.fsdp", "FSDPModule"))


def _instances(model: nn.Module, package: str, name: str) -> list[nn.Module]:
    """A package that nobody has imported has wrapped nothing."""
    return [module for module in model.modules() if isinstance(module, getattr(sys.modules.get(package), name, ()))]
