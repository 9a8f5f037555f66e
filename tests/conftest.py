import gc
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

# Without a GPU the Triton kernels run in the interpreter, which must be chosen before they are defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tests.support import interpreter
from tests.support.targets import DATA, KERNELS, TARGETS

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on the GPU if there is one; `make gpu-report` selects these")
    interpreter.patch_the_language_once_a_launch()


@pytest.fixture(scope="module", autouse=True)
def _freeze_what_is_loaded():
    """Every trainer asks for full collections of garbage, which would scan all the imported libraries each time."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report their frozen objects as leaks


def _marked(target):
    for_gpu = target.backend == "triton" or target.device == "cuda"
    return pytest.param(target, marks=pytest.mark.gpu if for_gpu else (), id=str(target))


def _activate(request, monkeypatch):
    if request.param.isa:
        monkeypatch.setenv("RLKERNELS_CPU_ISA", request.param.isa)
    return request.param


@pytest.fixture(params=list(map(_marked, TARGETS)))
def target(request, monkeypatch):
    """Every backend and instruction set of this machine, the reference included."""
    return _activate(request, monkeypatch)


@pytest.fixture(params=list(map(_marked, KERNELS)))
def kernel(request, monkeypatch):
    """Every backend and instruction set of this machine but the reference."""
    return _activate(request, monkeypatch)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def compile_ahead():
    """`compile_ahead(scenario, gpu)` runs `support.aot.compile_launches` in a process without the interpreter."""
    pytest.importorskip("triton")
    from tests.support.aot import compile_launches

    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()
        yield lambda scenario, gpu: pool.submit(compile_launches, scenario, gpu).result()


@pytest.fixture
def run(tmp_path):
    """A copy of the sample run."""
    return shutil.copytree(DATA / "run", tmp_path / "run")


@pytest.fixture
def trajectories(tmp_path):
    """A copy of the sample episodes."""
    return shutil.copytree(DATA / "trajectories", tmp_path / "trajectories")
