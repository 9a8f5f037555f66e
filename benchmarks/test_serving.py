"""One Score request, beside a plain handler that takes the same scores from the model's full logits.

RLKERNELS_BENCH_TOKENS changes the length from 2,048. Memory is measured on Linux with glibc only.
"""

import ctypes
import os
import platform
import re
import time
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from statistics import median

import pytest
import torch

from rlkernels.serving import EndpointHandler

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
N_TOKENS = int(os.environ.get("RLKERNELS_BENCH_TOKENS", 2048))
ROUNDS = 4


class PlainHandler:
    """Spared what is easy to spare: no cache, no logits of the prompt, and the entropy's product in place."""

    def __init__(self):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    @torch.inference_mode()
    def __call__(self, request):
        ids, n_scored = (
            torch.tensor([request["prompt_ids"] + request["completion_ids"]]),
            len(request["completion_ids"]),
        )
        logprobs = self.model(ids[:, :-1], use_cache=False, logits_to_keep=n_scored).logits[0].log_softmax(-1)
        picked = logprobs.gather(1, ids[0, -n_scored:, None])[:, 0]
        return {"logprobs": picked.tolist(), "entropy": (-logprobs.exp().mul_(logprobs).sum(1)).tolist()}


def resident_bytes(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def with_extra_memory(call):
    """The result, and how far the resident memory rose above what the loaded model takes."""
    if platform.libc_ver()[0] != "glibc":
        return call(), float("nan")
    ctypes.CDLL(None).malloc_trim(0)  # or the call could hide in memory that an earlier one freed
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = resident_bytes("VmRSS")
    return call(), resident_bytes("VmHWM") - before


@cache
def handlers():
    loaded = {"rlkernels": EndpointHandler(MODEL, device="cpu"), "plain": PlainHandler()}
    for handler in loaded.values():
        handler({"prompt_ids": [5] * 8, "completion_ids": [6] * 8})
    return loaded


def test_score(benchmark, capsys):
    ids = torch.randint(49_152, (N_TOKENS,), generator=torch.Generator().manual_seed(0)).tolist()
    request = {"prompt_ids": ids[: N_TOKENS // 8], "completion_ids": ids[N_TOKENS // 8 :]}
    replies, seconds, peaks = {}, defaultdict(list), defaultdict(list)

    def timed(name):
        start = time.perf_counter()
        replies[name] = handlers()[name](request)
        return time.perf_counter() - start

    def take_turn(name):
        elapsed, peak = with_extra_memory(partial(timed, name))
        seconds[name].append(elapsed)
        peaks[name].append(peak)

    handlers()
    # The two take turns, so that a slow spell of the machine hits both. The table's own row is ours.
    benchmark.pedantic(partial(take_turn, "rlkernels"), setup=partial(take_turn, "plain"), rounds=ROUNDS)

    for key in ("logprobs", "entropy"):
        assert replies["rlkernels"][key] == pytest.approx(replies["plain"][key], abs=1e-3)
    figures = {name: {"seconds": median(seconds[name]), "extra_mb": max(peaks[name]) / 1e6} for name in replies}
    benchmark.extra_info.update(figures)
    ours, plain = figures["rlkernels"], figures["plain"]
    with capsys.disabled():
        print(
            f"\nScore, {N_TOKENS:,} tokens: {plain['seconds'] / ours['seconds']:.2f}× as fast as the plain handler, "
            f"in {ours['extra_mb'] / plain['extra_mb']:.1%} of its extra memory"
        )
        for name, row in figures.items():
            rounds = " ".join(f"{value:.2f}" for value in seconds[name])
            print(f"  {name:<9} median {row['seconds']:.2f} s ({rounds})   extra memory {row['extra_mb']:.0f} MB")
