"""The device under test: its name, its clock and its memory.

A run takes the GPU if torch sees one, and `CUDA_VISIBLE_DEVICES=` hides it. On a GPU, each call starts on an idle
device and ends when the device has finished, so launches count.

Memory is the peak of a call above what was held before it: resident memory on Linux, and torch's allocator on a GPU.
Where every call starts with no free pages, the figure is the largest of all calls.

Page faults can cost more than the work, so a run fixes glibc's thresholds where a long process ends up. Blocks of up to
32 MiB are then reused without faults, and larger ones are fresh on every call. In cases with such large tensors, and in
whole steps, every call starts with no free pages to reuse. A page that a virtual machine has handed to its host is far
dearer still. So before a contender that is known to need much memory, as much is touched and freed, as the last step of
a training loop would have done.

To hold a CPU with AVX-512 to AVX2, limit the rivals as well as our kernels. Set `RLKERNELS_CPU_ISA` and
`ATEN_CPU_CAPABILITY` to `avx2`, `ONEDNN_MAX_CPU_ISA` and `MKL_ENABLE_INSTRUCTIONS` to `AVX2`, and
`TORCHINDUCTOR_CPP_MARCH` to `x86-64-v3`. Name NumPy's AVX-512 features in `NPY_DISABLE_CPU_FEATURES`, point
`TORCHINDUCTOR_CACHE_DIR` at an empty folder, and leave out the bfloat16 heads and steps.
"""

import ctypes
import functools
import mmap
import os
import platform
import re
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import cpuinfo
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
LARGEST_REUSED_BLOCK = 32 << 20  # where glibc's own threshold ends up in a long run

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not ON_GPU else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PACKAGES = ("torch", "triton", "numpy", "verl", "trl", "liger-kernel", "flash-attn")
_cpu = functools.cache(cpuinfo.get_cpu_info)
synchronize = torch.cuda.synchronize if ON_GPU else lambda: None


def prepare(threads: int) -> None:
    """Left alone, glibc moves both thresholds with what was freed before, so one contender could slow the next."""
    torch.set_num_threads(threads)
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, LARGEST_REUSED_BLOCK)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def has_bfloat16_products() -> bool:
    if ON_GPU:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(_cpu().get("flags", ()))


def describe() -> str:
    features = torch.backends.cpu.get_cpu_capability() + (", bfloat16" if has_bfloat16_products() else "")
    cpu = f"a {torch.get_num_threads()}-thread {_cpu().get('brand_raw', platform.machine())} CPU ({features})"
    installed = [f"{name} {found.version}" for name in _PACKAGES for found in [*metadata.distributions(name=name)][:1]]
    overrides = [f"{key}={os.environ[key]}" for key in ("RLKERNELS_BACKEND", "RLKERNELS_CPU_ISA") if os.getenv(key)]
    return "; ".join([torch.cuda.get_device_name() if ON_GPU else cpu, ", ".join(installed), *overrides])


def seconds_of(call: Callable[[], object]) -> float:
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def free_bytes() -> int:
    if ON_GPU:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
    if _GLIBC:
        _GLIBC.malloc_trim(0)
        return _proc_bytes("meminfo", "MemAvailable")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def wake_free_pages(n_bytes: float) -> None:
    """A virtual machine may hand idle pages to its host. In training, a step gets those that the last one freed."""
    if _GLIBC and n_bytes > LARGEST_REUSED_BLOCK:
        with mmap.mmap(-1, int(n_bytes), flags=mmap.MAP_PRIVATE) as pages:
            with suppress(OSError):  # a kernel without huge pages
                pages.madvise(mmap.MADV_HUGEPAGE)
            pages[:: mmap.PAGESIZE] = bytes(len(range(0, len(pages), mmap.PAGESIZE)))


def watch_peak() -> Callable[[], int] | None:
    """Gives a function that tells the peak in bytes above what is held now, or None where the system does not tell."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - allocated
    if _GLIBC:
        _GLIBC.malloc_trim(0)  # or a call could hide in pages that an earlier one freed
        with suppress(OSError):  # some sandboxes lack the file
            Path("/proc/self/clear_refs").write_text("5")
            resident = _proc_bytes("self/status", "VmRSS")
            return lambda: _proc_bytes("self/status", "VmHWM") - resident
    return None


def _proc_bytes(file: str, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc", file).read_text())[0])
