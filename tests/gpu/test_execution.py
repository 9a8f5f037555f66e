"""Syncs, launches, streams, devices and graphs, which only a GPU has."""

import warnings
from collections import Counter
from functools import partial

import pytest
import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from tests.support import steps
from tests.support.steps import LAUNCHES, SHAPES_AND_VALUES, STEPS, make_inputs, on_host
from tests.support.tokens import assert_same_bits

VALUE = 0.15
every_step = pytest.mark.parametrize("step", STEPS)


def overwrite(inputs, source):
    for name, tensor in vars(inputs).items():
        tensor.copy_(getattr(source, name))


def count_syncs(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            action()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@every_step
def test_the_host_never_waits(gpu, step):
    assert count_syncs(partial(step, make_inputs(gpu), VALUE)) == 0


def test_a_head_that_leaves_rows_out_waits_once_each_way(gpu):
    assert count_syncs(partial(steps.linear_logprobs, make_inputs(gpu), VALUE, sync_free=False)) == 2


def test_statistics_come_in_one_transfer(gpu):
    inputs = make_inputs(gpu)
    for stats in (steps.policy_loss(inputs, VALUE)[1], steps.drift_stats(inputs, VALUE)[0]):
        assert count_syncs(stats.to_dict) == 1


@every_step
def test_launches(gpu, step):
    inputs = make_inputs(gpu)
    step(inputs, VALUE)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        step(inputs, VALUE)
        torch.cuda.synchronize()
    names = [event.name for event in trace.events() if event.device_type == DeviceType.CUDA]
    ours = Counter(name for name in names if name.startswith("_") and name.endswith("_kernel"))
    assert ours == LAUNCHES[step]
    if step in (steps.policy_loss, steps.dppo_mask):
        assert len(names) == ours.total(), names


@every_step
def test_a_new_length_or_hyperparameter_compiles_nothing(gpu, step, monkeypatch):
    step(make_inputs(gpu), VALUE)
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for shape, value in SHAPES_AND_VALUES:
        step(make_inputs(gpu, shape), value)
    assert compiled == []


@every_step
def test_kernels_queue_on_the_current_stream(gpu, step):
    """The right inputs arrive late on that stream, so a kernel on any other would read the old ones."""
    inputs, late = make_inputs(gpu), make_inputs(gpu, seed=1)
    expected = on_host(step(late, VALUE))
    with torch.cuda.stream(torch.cuda.Stream()):
        # A stream's first allocations may wait for the whole device.
        step(inputs, VALUE)
        torch.cuda._sleep(10**8)
        overwrite(inputs, late)
        assert_same_bits(on_host(step(inputs, VALUE)), expected)


@every_step
def test_kernels_run_on_the_device_of_their_tensors(gpu, step):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = make_inputs("cuda:1")
    with torch.cuda.device(0):
        results = on_host(step(inputs, VALUE))
        assert torch.cuda.current_device() == 0
    with torch.cuda.device(1):
        assert_same_bits(results, on_host(step(inputs, VALUE)))


@every_step
def test_a_cuda_graph_replays_on_new_values(gpu, step):
    inputs, graph, stream = make_inputs(gpu), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        step(inputs, VALUE)
    with torch.cuda.graph(graph, stream=stream):
        results = step(inputs, VALUE)
    for seed in (1, 2):
        overwrite(inputs, make_inputs(gpu, seed=seed))
        # Whatever the capture left in host memory has been reused after this.
        step(inputs, 2 * VALUE)
        graph.replay()
        assert_same_bits(on_host(results), on_host(step(inputs, VALUE)))
