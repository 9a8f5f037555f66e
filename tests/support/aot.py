"""Compiles Triton kernels for a GPU that is not there, through the launchers that would run them."""

import functools
import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from rlkernels import backends

GPUS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),
    "gfx942": ("hip", "gfx942", 64),
}
_TARGETS = GPUS | {"sm_89": ("cuda", 89, 32)}  # for kernels that could outgrow its small shared memory


class Launch(NamedTuple):
    name: str
    binary: str  # equal for two launches exactly when the second needs no compilation
    grid: tuple
    assembly: str  # PTX or AMDGCN
    registers: int
    spilled: int
    triton_ir: str
    llvm_ir: str
    shared_bytes: int


def compile_launches(scenario, gpu):
    """Calls `scenario()`, which uses the Triton backend on meta tensors; launches only compile.

    Arguments go through Triton's own binding and specialization, so the binaries are those that `gpu` would run.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    launches = []

    def record(compiled, grid):
        def run(*args, **_):
            tensors = [value for value in tree_leaves(args) if isinstance(value, torch.Tensor)]
            assert all(tensor.is_meta for tensor in tensors), "a tensor is on the host"
            assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:]), grid
            stages = compiled.asm["ttir"], compiled.asm["llir"]
            launches.append(
                Launch(compiled.name, compiled.hash, grid, *_inspect(compiled), *stages, compiled.metadata.shared)
            )

        return run

    def compile_only(kernel, grid):
        return lambda *args, **options: record(kernel.run(*args, grid=grid, warmup=True, **options), grid)(*args)

    driver = SimpleNamespace(
        get_current_device=lambda: gpu,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*_TARGETS[gpu]),
    )
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "__getitem__", compile_only),
        mock.patch.object(torch.version, "hip", "7.0" if _TARGETS[gpu][0] == "hip" else None),
        mock.patch.object(backends, "select", lambda *_: backends.load("triton")),
    ):
        scenario()
    return launches


@functools.cache
def _inspect(compiled):
    import triton

    if "amdgcn" in compiled.asm:
        assembly = compiled.asm["amdgcn"]
        registers, *spills = (
            int(re.search(rf"\.{field}:\s+(\d+)", assembly)[1])
            for field in ("vgpr_count", "vgpr_spill_count", "private_segment_fixed_size")
        )
        return assembly, registers, sum(spills)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, *spills = (int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK", "LOCAL"))
    return compiled.asm["ptx"], registers, sum(spills)
