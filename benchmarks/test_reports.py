"""The reports at two sizes, a factor of ten apart, against merely loading the same files.

Each measurement has its own process, so that the peak memory is its own. Starting that process is not timed.
The inputs take 2 GB; set RLKERNELS_BENCH_DATA to a folder to keep them between runs.
"""

import contextlib
import io
import json
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import rlkernels as rk
from rlkernels.cli import main

STATUS = Path("/proc/self/status")
UPDATE_SHAPE = (250, 2000)
EPISODES_A_STEP = 100
ANSWER = "The fault is in the function that reads the menu. " * 10
THINKING = "<think>" + "Search, then read. " * 80

pytestmark = pytest.mark.skipif(not STATUS.exists(), reason="reads the peak memory from /proc")


def make_update(seed):
    generator = torch.Generator().manual_seed(seed)
    old = (1 - torch.rand(UPDATE_SHAPE, generator=generator)).log()
    new = (old + 0.2 * torch.randn(UPDATE_SHAPE, generator=generator)).clamp(max=0)
    return new, old, torch.randn(UPDATE_SHAPE[0], generator=generator)


def write_tokens(folder, n_tokens):
    recorder = rk.RunRecorder(folder)
    for update in range(n_tokens // np.prod(UPDATE_SHAPE)):
        recorder.add(*make_update(update))
        recorder.finish_update(update + 1, epoch=1 + update % 2)


def write_episodes(folder, n_episodes):
    recorder, generator = rk.RunRecorder(folder), np.random.default_rng(0)
    n_steps = n_episodes // EPISODES_A_STEP
    for step in range(n_steps):
        cut = generator.random(EPISODES_A_STEP) < np.interp(step / n_steps, [0.6, 0.9], [0.02, 0.5])
        recorder.record_episodes(
            step,
            [THINKING if is_cut else f"{THINKING}</think>{ANSWER}<|im_end|>" for is_cut in cut],
            generator.random(EPISODES_A_STEP) * ~cut,
            parsed=["" if is_cut else ANSWER for is_cut in cut],
            n_tokens=generator.integers(300, 900, EPISODES_A_STEP) + 400 * cut,
        )


@pytest.fixture(scope="module")
def data():
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(os.environ.get("RLKERNELS_BENCH_DATA") or scratch)


def prepared(data, write, size):
    folder = data / f"{write.__name__.removeprefix('write_')}_{size}"
    if not (folder / "complete").exists():
        write(folder, size)
        (folder / "complete").touch()
    return folder


@pytest.fixture(params=[10_000_000, 100_000_000])
def run(request, data):
    return prepared(data, write_tokens, request.param)


@pytest.fixture(params=[10_000, 100_000])
def episodes(request, data):
    return prepared(data, write_episodes, request.param)


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        assert main([str(argument) for argument in arguments]) == 0


def load_arrays(folder):
    for path in folder.glob("*.npz"):
        with np.load(path) as arrays:
            dict(arrays)


def load_episodes(folder):
    for path in folder.glob("step_*/train/*.json"):
        json.loads(path.read_bytes())


def peak_megabytes():
    return round(int(re.search(r"VmHWM:\s*(\d+)", STATUS.read_text())[1]) * 1024 / 1e6)


def measure(benchmark, capsys, folder, function, *arguments):
    benchmark.group = folder.name
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        start = process.submit(peak_megabytes).result()
        benchmark.pedantic(lambda: process.submit(function, *arguments).result(), rounds=1)
        peak = process.submit(peak_megabytes).result()
    benchmark.extra_info.update(start_mb=start, peak_mb=peak)
    with capsys.disabled():
        print(f"\n{benchmark.name}: peak {peak} MB, of which {start} MB are the imports")


@pytest.mark.parametrize("options", [(), ("--delta", 0.05, 0.1, 0.2)], ids=["plain", "three_deltas"])
def test_drift(benchmark, capsys, run, options):
    measure(benchmark, capsys, run, command, "drift", run, *options)


def test_only_loading_arrays(benchmark, capsys, run):
    measure(benchmark, capsys, run, load_arrays, run)


def test_trajectories(benchmark, capsys, episodes):
    measure(benchmark, capsys, episodes, command, "trajectories", episodes)


def test_only_loading_episodes(benchmark, capsys, episodes):
    measure(benchmark, capsys, episodes, load_episodes, episodes)


@pytest.mark.benchmark(group="recording")
def test_recording_an_update(benchmark, tmp_path):
    recorder, update, numbers = rk.RunRecorder(tmp_path), make_update(0), iter(range(10))
    benchmark.pedantic(lambda: (recorder.add(*update), recorder.finish_update(next(numbers))), rounds=10)


@pytest.mark.benchmark(group="recording")
def test_recording_a_step(benchmark, tmp_path):
    recorder, numbers = rk.RunRecorder(tmp_path), iter(range(10))
    episodes = [THINKING + ANSWER] * EPISODES_A_STEP, [1.0] * EPISODES_A_STEP
    benchmark.pedantic(lambda: recorder.record_episodes(next(numbers), *episodes), rounds=10)
