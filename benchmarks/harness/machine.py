"""The device under test: its name, its clock and its memory."""

import ctypes
import mmap
import os
import platform
import re
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
LARGEST_REUSED_BLOCK = 32 << 20  # where glibc's own threshold ends up in a long run
_PACKAGES = ("torch", "triton", "numpy", "verl", "trl", "liger-kernel", "flash-attn")


def prepare(threads: int) -> None:
    """Left alone, glibc moves both thresholds with what was freed before, so one contender could slow the next."""
    torch.set_num_threads(threads)
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, LARGEST_REUSED_BLOCK)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def has_bfloat16_products() -> bool:
    if ON_GPU:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


def describe() -> str:
    if ON_GPU:
        hardware = torch.cuda.get_device_name()
    else:
        features = torch.backends.cpu.get_cpu_capability() + (", bfloat16" if has_bfloat16_products() else "")
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        hardware = f"{name} ({features}), threads: {torch.get_num_threads()}"
    installed = [f"{name} {found.version}" for name in _PACKAGES for found in [*metadata.distributions(name=name)][:1]]
    overrides = [f"{key}={os.environ[key]}" for key in ("RLKERNELS_BACKEND", "RLKERNELS_CPU_ISA") if os.getenv(key)]
    return "; ".join([hardware, ", ".join(installed), *overrides])


def now() -> float:
    """Seconds on the host's clock, once the device has caught up."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(call: Callable[[], object]) -> float:
    if not ON_GPU:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    begin.record()
    call()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1e3


def release_free_memory() -> None:
    """Or a call could hide in pages that an earlier one freed. A GPU's allocator keeps its cache, as in training."""
    if _GLIBC and not ON_GPU:
        _GLIBC.malloc_trim(0)


def wake_free_pages(n_bytes: float) -> None:
    """A virtual machine may hand idle free pages to its host, and then a first touch costs many times a page fault.

    In a training loop a step gets the pages that the last one has just freed. This touches and frees as many.
    """
    if ON_GPU or not _GLIBC or n_bytes < LARGEST_REUSED_BLOCK:
        return
    with mmap.mmap(-1, int(n_bytes), flags=mmap.MAP_PRIVATE) as pages:
        with suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        pages[:: mmap.PAGESIZE] = bytes(len(range(0, len(pages), mmap.PAGESIZE)))


def seconds_and_peak_of(call: Callable[[], object]) -> tuple[float, int | None]:
    """The peak is in bytes above what was held before the call, or None where the system does not tell."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return seconds_of(call), torch.cuda.max_memory_allocated() - before
    if not _GLIBC or not _restart_high_water_mark():
        return seconds_of(call), None
    before = _proc_bytes("self/status", "VmRSS")
    return seconds_of(call), _proc_bytes("self/status", "VmHWM") - before


def free_bytes() -> int:
    if ON_GPU:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
    if _GLIBC:
        release_free_memory()
        return _proc_bytes("meminfo", "MemAvailable")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def _restart_high_water_mark() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:  # some sandboxes lack the file
        return False
    return True


def _proc_bytes(file: str, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc", file).read_text())[0])
