import pytest
from accelerate.state import AcceleratorState, GradientState

pytest.register_assert_rewrite("tests.integrations.trl.support")


@pytest.fixture(autouse=True)
def _fresh_accelerate(monkeypatch):
    """Accelerate keeps the precision and the accumulation state in singletons that outlive a trainer."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
