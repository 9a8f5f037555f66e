"""DDP, FSDP and DeepSpeed on two ranks, on gloo and loopback. The cases are in ranks.py."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.models.ranks import CASES, DEEPSPEED_CASES, SLOW_CASES

TORCHRUN = "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"


@functools.cache
def launch(*cases):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        command = [*TORCHRUN.split(), "--nproc-per-node", "2", "-m", "tests.models.ranks", folder, *cases]
        run = subprocess.run(
            [sys.executable, *command], cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
        )
        reports = [Path(folder, f"{rank}.json") for rank in range(2)]
        return [json.loads(path.read_text()) if path.exists() else {} for path in reports], run.stderr


def assert_passes(case, launched_with):
    reports, output = launch(*launched_with)
    if failures := [report.get(case, output[-2000:]) for report in reports if report.get(case, True)]:
        pytest.fail("\n".join(failures), pytrace=False)


@pytest.mark.parametrize("case", CASES)
def test_two_ranks(case):
    assert_passes(case, CASES)


@pytest.mark.slow
@pytest.mark.parametrize("case", SLOW_CASES)
def test_two_ranks_with_the_compiler(case):
    assert_passes(case, SLOW_CASES)


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs deepspeed")
@pytest.mark.parametrize("case", DEEPSPEED_CASES)
def test_two_ranks_under_deepspeed(case):
    assert_passes(case, DEEPSPEED_CASES)
