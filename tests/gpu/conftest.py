import pytest

from tests.support.targets import TRITON


@pytest.fixture(params=[pytest.param(TRITON.device, marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Where Triton runs: the GPU, on which it must be the default, or else the interpreter's CPU."""
    pytest.importorskip("triton")
    if TRITON.interpreted:
        monkeypatch.setenv("RLKERNELS_BACKEND", "triton")
    return request.param


@pytest.fixture
def gpu(device):
    if TRITON.interpreted:
        pytest.skip("needs a GPU")
    return device
