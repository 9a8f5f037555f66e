"""Memory stays flat over 10,000 training steps."""

import gc
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import psutil
import torch

import rlkernels as rk
from tests.support.tokens import make_batch
from tests.support.vocab import make_head

WINDOWS, STEPS_A_WINDOW = 10, 1000


def usage_between_windows():
    """Resident bytes, and blocks of Python's allocator, of which every object takes one or more."""
    torch.set_num_threads(1)
    (hidden, weight, _), token_ids = make_head((2, 8), 8, 64)
    new, old, advantages, mask = make_batch((2, 8))
    new.requires_grad_(), weight.requires_grad_()
    drift = rk.DriftAccumulator()

    def step(index):
        """The loss, and the other ops in turn. Settings change as under a schedule, to fill any cache of them."""
        objective, options = rk.DPPO(delta=0.1 + index * 1e-6), {"temperature": 1 + index * 1e-6, "entropy": True}
        logprobs = new
        if index % 5 == 0:
            logprobs = rk.linear_logprobs(hidden, weight, token_ids, mask, **options).logprobs
        elif index % 5 == 1:
            logprobs = rk.token_logprobs(hidden @ weight.T, token_ids, mask, **options).logprobs
        elif index % 5 == 2:
            rk.dppo_mask(new, old, advantages, mask, objective=objective)
            rk.topk_divergence(new, old)
        elif index % 5 == 3:
            drift.update(new, old, advantages, mask)
        else:
            drift.compute().to_dict()
            drift.reset()
        loss, stats = rk.policy_loss(logprobs, old, advantages, mask, objective=objective)
        loss.backward()
        stats.to_dict()

    gc.freeze()  # what the imports made would be scanned in every window
    usage = []
    for window in range(1 + WINDOWS):  # the first warms up
        for index in range(STEPS_A_WINDOW):
            step(window * STEPS_A_WINDOW + index)
        gc.collect()
        usage.append((psutil.Process().memory_info().rss, sys.getallocatedblocks()))
    return np.array(usage)


def test_memory_stays_flat():
    # A new process has no memory freed by other tests for a leak to hide in.
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        resident_bytes, python_blocks = np.diff(pool.submit(usage_between_windows).result().T)
    # A leak shows in every window; an allocator that takes another arena, in one.
    assert np.median(resident_bytes) < 16 * 1024 and resident_bytes.sum() < 4 * 2**20
    assert np.median(python_blocks) < STEPS_A_WINDOW / 10
