"""DDP and FSDP2 on two ranks, on gloo and loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models.ranks import CASES

TORCHRUN = "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [*TORCHRUN.split(), "--nproc-per-node", "2", "-m", "tests.models.ranks", folder]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    run = subprocess.run(
        [sys.executable, *command], cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    reports = [folder / f"{rank}.json" for rank in range(2)]
    return [json.loads(path.read_text()) if path.exists() else {} for path in reports], run.stderr


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_the_mean_over_the_ranks(launch, case):
    reports, output = launch
    if failures := [report.get(case, output[-2000:]) for report in reports if report.get(case, True)]:
        pytest.fail("\n".join(failures), pytrace=False)
