"""Runs every benchmark on two threads, and closes with each rival's time as a multiple of ours."""

from collections import defaultdict

import pytest
import torch

OURS = "rlkernels"


def pytest_addoption(parser):
    parser.addoption("--threads", type=int, default=2, help="torch threads for every contender")
    parser.addoption("--head-length", type=int, default=256, help="tokens a sequence in the benchmarks of the head")
    parser.addoption("--head-rounds", type=int, default=3, help="timed steps of each contender there")


@pytest.fixture(scope="session", autouse=True)
def _threads(request):
    torch.set_num_threads(request.config.getoption("--threads"))


def pytest_terminal_summary(terminalreporter, config):
    """A benchmark takes part through its group and a parameter called `contender`."""
    groups = defaultdict(dict)
    for result in config._benchmarksession.benchmarks:
        if result and "contender" in (result.params or {}):
            groups[result.group][result.params["contender"]] = result.stats.median
    groups = {group: medians for group, medians in groups.items() if OURS in medians}
    if groups:
        terminalreporter.section(f"median times, and multiples of {OURS}")
    for group, medians in groups.items():
        ours = medians.pop(OURS)
        rivals = (f"{name} {1e3 * time:.4g} ms ({time / ours:.2f}×)" for name, time in medians.items())
        terminalreporter.line(f"{group}: {OURS} {1e3 * ours:.4g} ms; " + "; ".join(rivals))

    for result in config._benchmarksession.benchmarks:
        if result and "memory_mb" in result.extra_info:
            terminalreporter.line(f"{result.name}: {result.extra_info['memory_mb']} MB of memory")
