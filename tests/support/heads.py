"""Ways to shrink a head's tiles, and to count its work and its memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlkernels.ops.head import tiling
from tests.support.targets import Target

CPU = Target("cpu")


def set_limits(monkeypatch, **limits):
    for name in ("CPU_LIMITS", "GPU_LIMITS"):
        monkeypatch.setattr(tiling, name, getattr(tiling, name)._replace(**limits))


class Work(TorchDispatchMode):
    """Records matrix products, and the largest tensor that any op allocates."""

    def __init__(self):
        super().__init__()
        self.multiplications, self.dtypes, self.largest = 0, set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            left = args[function.overloadpacket is torch.ops.aten.addmm]
            self.multiplications += result.numel() * left.shape[1]
            self.dtypes.add(left.dtype)
        if isinstance(result, torch.Tensor) and function._schema.returns[0].alias_info is None:
            self.largest = max(self.largest, result.numel())
        return result


def peak_bytes(action):
    """Of torch's allocations on the CPU."""
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return changes.cumsum(0).max().item()
