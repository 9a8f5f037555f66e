"""What each rank runs under torchrun: every `check_*` function, then the death of the last rank.

Starting a rank costs seconds, so one launch serves all checks. test_ranks.py reports each as a test.
"""

import json
import os
import signal
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rlkernels as rk
from tests.ops.distributed import divergences, heads, statistics, traffic, training
from tests.ops.distributed.common import SHORT_TIMEOUT, calls_with_a_group

CHECKS = {
    name.removeprefix("check_"): function
    for module in (statistics, training, heads, divergences, traffic)
    for name, function in vars(module).items()
    if name.startswith("check_")
}


def join(store, generation):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    own_keys = dist.PrefixStore(f"generation {generation}", store)
    dist.init_process_group("gloo", store=own_keys, rank=rank, world_size=size, timeout=timedelta(seconds=60))


def run_checks(names, report):
    store, rank, size = next(dist.rendezvous("env://"))
    join(store, "first")
    for name in names:
        torch.manual_seed(0)
        failure = ""
        try:
            CHECKS[name](rank, size)
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
        report(name, failure)
        store.set(f"{name} {rank}", failure)
        # After a failure the ranks may be out of step, so the next check gets a new group.
        if any(store.multi_get([f"{name} {other}" for other in range(size)])):
            dist.destroy_process_group()
            join(store, name)


def outlive_the_last_rank(report):
    calls = calls_with_a_group()
    dist.barrier()
    groups = {name: dist.new_group(timeout=SHORT_TIMEOUT) for name in (*calls, "backward")}
    hidden, ids = torch.ones(2, 4, requires_grad=True), torch.zeros(2, dtype=torch.int64)
    scores = rk.linear_logprobs(hidden, torch.ones(3, 4), ids, group=groups["backward"])
    calls["backward"] = lambda _: scores.logprobs.sum().backward()

    # torchrun answers a death with SIGTERM, which would hide whether the others notice by themselves.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        time.sleep(0.2)  # so that the others have left the barrier
        os.kill(os.getpid(), signal.SIGKILL)
    for name, call in calls.items():
        start = time.monotonic()
        try:
            call(groups[name])
        except RuntimeError as error:
            report(f"dead rank: {name}", {"error": str(error), "seconds": time.monotonic() - start})


def main(folder, *names):
    results = {}

    def report(name, result):
        results[name] = result
        Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(results))

    run_checks(names, report)
    outlive_the_last_rank(report)


if __name__ == "__main__":
    main(*sys.argv[1:])
