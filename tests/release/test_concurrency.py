"""The ops give the same bits from several Python threads at once, and after a fork."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.release.every_op import make_inputs, run_every_op
from tests.support.tokens import assert_same_bits

N_THREADS = 4


def test_python_threads(kernel, set_threads):
    if kernel.interpreted:
        pytest.skip("Triton's interpreter keeps its state in globals")
    set_threads(2)
    inputs = [make_inputs(seed) for seed in range(N_THREADS)]
    expected = [run_every_op(kernel, own) for own in inputs]
    start = threading.Barrier(N_THREADS, timeout=120)

    def work(index):
        torch.set_num_threads(2)  # the last bits of torch's matrix products depend on it
        start.wait()
        for _ in range(3):
            assert_same_bits(run_every_op(kernel, inputs[index]), expected[index])

    with ThreadPoolExecutor(N_THREADS) as pool:
        list(pool.map(work, range(N_THREADS)))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forks():
    """In a new process, where rlkernels has not run yet. CUDA does not survive a fork, so it stays hidden."""
    command = [sys.executable, "-m", "tests.release.forks"]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
