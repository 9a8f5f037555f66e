"""Peak memory, as the operating system or the GPU's allocator saw it."""

import ctypes
import gc
import re
from contextlib import contextmanager
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def synchronize():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def peak_memory(benchmark, gradient_bytes):
    """Records the peak above what was held on entry, less the gradients that any method must return. Needs glibc."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmRSS")
    yield
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else _resident("VmHWM")
    benchmark.extra_info["memory_mb"] = round((peak - before - gradient_bytes) / 1e6)
