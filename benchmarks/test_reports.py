"""The two reports against merely loading their files, and the recording of those files, which take up to 2 GB.

Starting Python and importing torch are in neither the time nor the memory. The updates alternate between two epochs.

Both reports hold one file at a time. For exact quantiles, `drift` also keeps 4 bytes for each position of the epoch in
hand. float64 arrays take 8, and run on the slower reference.
"""

import contextlib
import io
import itertools
import json
import math
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import rlkernels as rk
from benchmarks.harness.contest import Case, floor, ours
from benchmarks.harness.machine import ON_GPU
from benchmarks.harness.section import Section
from rlkernels.cli import main

SECTION = Section(
    "Reports",
    """
    Each command makes its tables and its plot from files in the page cache. Python's start is not counted.
    """,
    order=80,
    is_in_manual=False,
)
SCALES = [1, pytest.param(10, marks=pytest.mark.large)]
N_UPDATES, UPDATE_SHAPE = 20, (250, 2000)
N_STEPS, EPISODES_A_STEP = 100, 100
ANSWER = "The fault is in the function that reads the menu. " * 10
THINKING = "<think>" + "Search, then read. " * 80
LOADING = "floor: loading the files"

pytestmark = pytest.mark.skipif(ON_GPU, reason="the reports run on the CPU")


@pytest.fixture
def folder():
    """Unlike `tmp_path`, it is removed at once."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def make_update(seed):
    generator = torch.Generator().manual_seed(seed)
    old = (1 - torch.rand(UPDATE_SHAPE, generator=generator)).log()
    new = (old + 0.2 * torch.randn(UPDATE_SHAPE, generator=generator)).clamp(max=0)
    return new, old, torch.randn(UPDATE_SHAPE[0], generator=generator)


def write_tokens(folder, n_updates):
    recorder = rk.RunRecorder(folder)
    for update in range(n_updates):
        recorder.add(*make_update(update))
        recorder.finish_update(update + 1, epoch=1 + update % 2)
    return folder


def write_episodes(folder, n_steps):
    recorder, generator = rk.RunRecorder(folder), np.random.default_rng(0)
    for step in range(n_steps):
        cut = generator.random(EPISODES_A_STEP) < np.interp(step / n_steps, [0.6, 0.9], [0.02, 0.5])
        recorder.record_episodes(
            step,
            [THINKING if is_cut else f"{THINKING}</think>{ANSWER}<|im_end|>" for is_cut in cut],
            generator.random(EPISODES_A_STEP) * ~cut,
            parsed=["" if is_cut else ANSWER for is_cut in cut],
            n_tokens=generator.integers(300, 900, EPISODES_A_STEP) + 400 * cut,
        )
    return folder


def command(name, folder):
    with contextlib.redirect_stdout(io.StringIO()):
        assert main([name, str(folder)]) == 0


def load_arrays(folder):
    for path in folder.glob("*.npz"):
        with np.load(path) as arrays:
            dict(arrays)


def load_episodes(folder):
    for path in folder.glob("step_*/train/*.json"):
        json.loads(path.read_bytes())


def report_case(name, write, count, load, folder):
    full, small = write(folder / "full", count), write(folder / "small", 2)
    contenders = [ours(partial(command, name)), floor(LOADING, load)]
    return Case((full,), contenders, None, small_inputs=(small,), fresh_memory=True)


@pytest.mark.parametrize("scale", SCALES)
def test_drift_report(bench, quick, scale, folder):
    n_updates = 2 if quick else N_UPDATES * scale
    label = f"`drift`, {n_updates * math.prod(UPDATE_SHAPE):,} tokens in {n_updates} updates"
    bench(label, report_case("drift", write_tokens, n_updates, load_arrays, folder))


@pytest.mark.parametrize("scale", SCALES)
def test_trajectory_report(bench, quick, scale, folder):
    n_steps = 2 if quick else N_STEPS * scale
    label = f"`trajectories`, {n_steps * EPISODES_A_STEP:,} episodes in {n_steps:,} steps"
    bench(label, report_case("trajectories", write_episodes, n_steps, load_episodes, folder))


def test_recording_an_update(bench, folder):
    recorder, numbers = rk.RunRecorder(folder), itertools.count()

    def record(*update):
        recorder.add(*update)
        recorder.finish_update(next(numbers))

    label = f"Recording an update of {math.prod(UPDATE_SHAPE):,} tokens"
    bench(label, Case(make_update(0), [ours(record)], None))


def test_recording_episodes(bench, folder):
    recorder, numbers = rk.RunRecorder(folder), itertools.count()
    episodes = [THINKING + ANSWER] * EPISODES_A_STEP, [1.0] * EPISODES_A_STEP
    contender = ours(lambda *columns: recorder.record_episodes(next(numbers), *columns))
    bench(f"Recording {EPISODES_A_STEP} episodes", Case(episodes, [contender], None))
