"""What each op asks of a GPU, seen through Triton's real launcher: meta tensors stand for its memory.

A new kernel joins by a step in tests/support/steps.py. `make test-oldest-triton` runs this on the oldest Triton.
"""

import ctypes
import functools
import importlib.util
import multiprocessing
import os
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rlkernels as rk
from rlkernels import backends
from rlkernels.backends.interface import REDUCTIONS, LossSpec, Tokens
from rlkernels.backends.tree_interface import AttentionInputs, AttentionSpec
from tests.support import steps
from tests.support.stand_in_gpu import StandInGpu
from tests.support.targets import HAS_GPU

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(HAS_GPU, reason="the real driver is loaded, and tests/gpu launches on it")


class NoTransfers(TorchDispatchMode):
    """A copy from the host waits for the stream or, if it does not, is replayed by a CUDA graph from freed memory."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [value for value in tree_leaves((args, kwargs, result)) if isinstance(value, torch.Tensor)]
        assert len({tensor.device for tensor in tensors}) <= 1, f"{function} mixes the host and the device"
        assert function is not torch.ops.aten.lift_fresh.default or result.is_cpu, "torch.tensor() copies its values"
        return result


@functools.cache
def _gpu():
    return StandInGpu()


def _run(scenario, *arguments):
    """Each scenario starts on a device of its own, for which no binary is loaded yet."""
    _gpu().device += 2
    with triton.knobs.runtime.scope(), triton.knobs.compilation.scope():
        return scenario(_gpu(), *arguments)


@pytest.fixture(scope="module")
def on_stand_in():
    """`on_stand_in(scenario, ...)` calls `scenario(gpu, ...)` in a process without the interpreter."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()
        yield lambda *call: pool.submit(_run, *call).result()


def exact_math(x, value):
    backends.load("triton").exact_math("exp", x.logprobs.flatten())


def numbers_on_the_device(x, value):
    """As under torch.compile. Reading a meta tensor on the host is an error."""
    kernels, tokens = backends.load("triton"), Tokens(x.logprobs, x.old, x.advantages, x.mask)
    numbers = x.old.new_empty(4, dtype=torch.float64)
    dppo, ppo, reinforce, penalty = (
        rule._replace(parameters=numbers[: len(rule.parameters)])
        for rule in (rk.DPPO()._rule(), rk.PPO()._rule(), rk.Reinforce()._rule(), rk.KLPenalty(value)._rule())
    )
    spec = LossSpec(reinforce, penalty, REDUCTIONS["token-mean"], numbers[0])
    kernels.policy_loss(tokens._replace(ref_logprobs=x.old), spec, False)
    kernels.dppo_mask(tokens, dppo)
    packed = Tokens(*[x.old.view(1, -1)] * 3, cu_seqlens=x.cu_seqlens)
    totals, magnitudes = kernels.drift_scan(packed, dppo, ppo)
    kernels.order_statistics([magnitudes], totals, numbers)


def attention_numbers_on_the_device(x, value):
    kernels, number = backends.load("triton"), x.old.new_empty((), dtype=torch.float64)
    inputs = AttentionInputs._make(getattr(x, name) for name in AttentionInputs._fields)
    kernels.tree_attention(inputs, AttentionSpec(number, number, None))


LAUNCHES = steps.LAUNCHES | {
    attention_numbers_on_the_device: Counter(_attention_kernel=1),
    exact_math: Counter(_map_kernel=1),
    numbers_on_the_device: steps.LAUNCHES[steps.drift_stats]
    + Counter(_loss_kernel=1, _loss_totals_kernel=1, _mask_kernel=1),
}


def test_every_kernel_has_a_step():
    sources = Path(rk.__file__).parent.glob("backends/triton/**/*.py")
    kernels = {name for path in sources for name in re.findall(r"\blaunch\(\s*(\w+),", path.read_text("utf-8"))}
    assert kernels == set(sum(LAUNCHES.values(), Counter()))


def at_every_shape(gpu, step, hooked):
    """For each shape, the kernels that reached the driver, that the launch hook saw, and that were compiled."""
    announced, compiled, hooked_into, results = [], [], [], []
    triton.knobs.compilation.listener = lambda *, src, **_: compiled.append(src.name)
    triton.knobs.runtime.launch_enter_hook = lambda launch: announced.append(launch.get()["name"])
    if hooked:
        # vLLM sets such a hook, and TRL runs vLLM in the trainer's process.
        triton.knobs.runtime.jit_post_compile_hook = lambda *, fn, **_: hooked_into.append(fn.name)
    for shape, value in steps.SHAPES_AND_VALUES:
        inputs = steps.make_inputs("meta", shape)
        with gpu.watch() as launches, NoTransfers():
            step(inputs, value)
        assert hooked_into == (compiled if hooked else [])
        results.append((Counter(launch.name for launch in launches), Counter(announced), set(compiled)))
        for names in (announced, compiled, hooked_into):
            names.clear()
    return results


@pytest.mark.parametrize("hooked", [False, True], ids=["plain", "compile_hook"])
@pytest.mark.parametrize("step", LAUNCHES)
def test_an_op_launches_the_same_few_binaries_at_any_shape_with_no_transfer(on_stand_in, step, hooked):
    first, *later = on_stand_in(at_every_shape, step, hooked)
    expected = LAUNCHES[step]
    assert first == (expected, expected, set(expected))
    assert later == [(expected, expected, set())] * len(later)


def at_the_limits(gpu):
    with gpu.watch() as launches:
        for shape in [(0, 5), (5, 0), (70_000, 3), (1, 2**31 + 5), (2**15 + 1, 2**16)]:
            x = torch.empty(shape, device="meta", requires_grad=True)
            rk.policy_loss(x, x.detach(), x.detach(), x.bool(), objective=rk.DPPO()).loss.backward()
    return [launch.grid for launch in launches if launch.name == "_loss_kernel"]


def test_empty_and_huge_batches_stay_within_a_grids_limits(on_stand_in):
    assert on_stand_in(at_the_limits) == [(70_000, 1, 1), (1, 65_535, 1), (2**15 + 1, 64, 1)]


def _mask(x, delta=0.25):
    backends.load("triton").dppo_mask(Tokens(x, x, x), rk.DPPO(delta=delta, ratio_cap=None)._rule())


def two_sets_of_arguments(gpu):
    """The first set is one on which Triton would specialize: aligned, with a stride of 1 and a size of 16."""
    memory, received, sent = torch.empty(200), [], []
    column = (ctypes.c_uint64, *[ctypes.c_int64] * 3)
    for x, delta in ((memory[:16].view(1, 16), 0.25), (memory[1:].as_strided((3, 7), (50, 5)), 0.5)):
        with gpu.watch(*column * 3, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint64, *[ctypes.c_float] * 3) as launches:
            _mask(x, delta)
        received.append(launches[0].arguments[:14] + launches[0].arguments[15:])
        opaque = [2**62 + 1 + 2 * number for number in (x.storage_offset(), *x.stride())]
        sent.append((*(memory.data_ptr(), *opaque) * 3, *x.shape, delta, delta, float("inf")))
    return received, sent


def test_every_value_reaches_the_driver_in_its_place(on_stand_in):
    received, sent = on_stand_in(two_sets_of_arguments)
    assert received == sent


def changing_circumstances(gpu):
    compiled, x, outcomes = [], torch.empty(2, 3), {}
    triton.knobs.compilation.listener = lambda *, metadata, **_: compiled.append(metadata["hash"])

    def note(change, values=x):
        compiled.clear()
        with gpu.watch() as launches:
            _mask(values)
        outcomes[change] = (len(compiled), [launch.stream - 100 * first_device for launch in launches])

    first_device, gpu.stream = gpu.device, 1
    triton.knobs.runtime.jit_cache_hook = lambda **_: True
    note("declined by a hook")
    triton.knobs.runtime.jit_cache_hook = None
    note("first")
    gpu.stream = 7
    note("stream")
    note("dtype", x.half())
    gpu.device += 1
    note("device")
    triton.knobs.runtime.debug = True
    note("debug")
    return outcomes


def test_a_launch_follows_the_stream_the_dtypes_the_device_and_tritons_settings(on_stand_in):
    assert on_stand_in(changing_circumstances) == {
        "declined by a hook": (0, []),
        "first": (1, [1]),
        "stream": (0, [7]),
        "dtype": (1, [7]),
        "device": (1, [107]),
        "debug": (1, [107]),
    }


def functions_of_one_name(gpu, folder):
    from rlkernels.backends.triton.exact import _map_kernel
    from rlkernels.backends.triton.launch import launch

    binaries, x = [], torch.empty(3)
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: None
    triton.knobs.compilation.listener = lambda *, metadata, **_: binaries.append(metadata["hash"])
    for index, factor in enumerate((2, 3, 2)):
        path = folder / f"{index}.py"
        path.write_text(f"import triton\n@triton.jit\ndef scaled(x):\n    return {factor} * x\n")
        spec = importlib.util.spec_from_file_location("generated", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        launch(_map_kernel, (1,), x.device, x, x, 3, module.scaled)
    return binaries


def test_a_function_made_at_run_time_is_cached_by_its_source(on_stand_in, tmp_path):
    assert len(set(on_stand_in(functions_of_one_name, tmp_path))) == 2
