"""A whole optimiser step without generation, beside stock TRL's.

RLKERNELS_BENCH_SEQUENCES changes the batch from 8 sequences. On a CPU without bf16 instructions the bf16 case takes
minutes a step, so there it times one step of each trainer.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from statistics import median

import pytest
import torch

from benchmarks.trl_step import Step
from rlkernels.ops.head_products import has_matrix_instructions

HOSTS = ("trl", "rlkernels")
N_SEQUENCES = int(os.environ.get("RLKERNELS_BENCH_SEQUENCES", 8))
ROUNDS = 3

_step = cache(Step)


def load(host, dtype, threads):
    torch.set_num_threads(threads)
    _step(host, dtype, N_SEQUENCES)


def take_step(host, dtype):
    return _step(host, dtype, N_SEQUENCES)()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_optimiser_step(benchmark, dtype, capsys):
    emulated = dtype == "bfloat16" and not has_matrix_instructions(torch.device("cpu"), torch.bfloat16)
    warmup, rounds = (0, 1) if emulated else (1, ROUNDS)
    timings = {host: [] for host in HOSTS}
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {host: stack.enter_context(ProcessPoolExecutor(1, context)) for host in HOSTS}

        def step(host):
            timings[host].append(workers[host].submit(take_step, host, dtype).result())

        for host in HOSTS:
            workers[host].submit(load, host, dtype, torch.get_num_threads()).result()
        # The two take turns, so that a slow spell of the machine hits both. The table's own row is our step.
        benchmark.pedantic(lambda: step("rlkernels"), setup=lambda: step("trl"), rounds=rounds, warmup_rounds=warmup)

    stock, ours = (timings[host][0].gradient_norm for host in HOSTS)
    assert ours == pytest.approx(stock, rel=1e-4 if dtype == "float32" else 2e-2)
    figures = {host: summary(timings[host][-rounds:]) for host in HOSTS}
    speedup = figures["trl"]["step_s"] / figures["rlkernels"]["step_s"]
    ceiling = 1 / (1 - figures["trl"]["head_share"] - figures["trl"]["loss_share"])
    benchmark.extra_info.update(figures, speedup=speedup, ceiling=ceiling)
    with capsys.disabled():
        print(f"\n{dtype}, {N_SEQUENCES} sequences, median of {rounds}: {speedup:.2f}× TRL, at most {ceiling:.2f}×")
        for host, row in figures.items():
            print(
                f"  {host:<9} step {row['step_s']:7.2f} s   head {row['head_s']:6.2f} s ({row['head_share']:5.1%})   "
                f"loss {1e3 * row['loss_s']:4.1f} ms ({row['loss_share']:.3%})   peak {row['peak_gb']:.2f} GB"
            )


def summary(timings):
    step, head, loss = (median(getattr(timing, part) for timing in timings) for part in ("step", "head", "loss"))
    return {
        "step_s": step,
        "head_s": head,
        "loss_s": loss,
        "head_share": head / step,
        "loss_share": loss / step,
        "peak_gb": timings[-1].peak_bytes / 1e9,
    }
