"""Each op once more, in a process where our kernels and every rival are limited to AVX2."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch

from benchmarks.harness import contest, machine
from benchmarks.test_dppo_mask import mask_case
from benchmarks.test_drift_stats import drift_case
from benchmarks.test_linear_logprobs import head_case
from benchmarks.test_policy_loss import loss_case
from benchmarks.test_token_logprobs import logprobs_case
from benchmarks.test_topk_divergence import topk_case

LIMITS = {
    "RLKERNELS_CPU_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",  # also sets the vector width of torch.compile
    "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    # The names differ between versions of NumPy, which passes over those that it lacks.
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512F AVX512CD AVX512_SKX AVX512_CLX AVX512_CNL AVX512_ICL AVX512_SPR",
}
CASES = {
    "DPPO": partial(loss_case, "DPPO", "large"),
    "PPO": partial(loss_case, "PPO", "large"),
    "mask": partial(mask_case, "large"),
    "drift": partial(drift_case, "large"),
    "logprobs": partial(logprobs_case, "bfloat16", "usual"),
    # AVX2 has no bfloat16 products.
    "head": partial(head_case, "float32", "ragged", 64),
    "topk": partial(topk_case, "tv", "usual"),
}


def run_limited(name, quick):
    assert torch.backends.cpu.get_cpu_capability() == "AVX2"
    return contest.run(CASES[name](quick), quick=quick)


@pytest.fixture(scope="module")
def limited_process(tmp_path_factory):
    if machine.ON_GPU or not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("for runs on a CPU with AVX2")
    machine.release_free_memory()
    # torch 2.11 would take code that was generated for AVX-512 from its cache, and compile it for AVX2.
    own_cache = str(tmp_path_factory.mktemp("inductor"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, LIMITS, TORCHINDUCTOR_CACHE_DIR=own_cache):
            process.submit(machine.prepare, torch.get_num_threads()).result()
        yield process


@pytest.mark.parametrize("name", CASES)
def test_limited_to_avx2(keep, quick, limited_process, name):
    result = limited_process.submit(run_limited, name, quick).result()
    result.machine = machine.describe()  # the table's heading names the limit
    keep(f"avx2/{name}", result)
