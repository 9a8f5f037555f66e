"""The trainers besides GRPO's in two processes. In every run, rank 0 alone logs a line of its own."""

import pytest

from rlkernels.diagnostics.drift import analyze_drift
from tests.integrations.trl.support import assert_close
from tests.integrations.trl.test_distributed import assert_same_run, folder, run_on_two_ranks  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(folder):  # noqa: F811
    return run_on_two_ranks("other_trainers_ranks", folder)


@pytest.mark.parametrize("trainer", ["rloo", "async", "distillation", "several teachers"])
def test_two_processes_end_at_stock_weights_with_stock_logs(ranks, trainer):
    for results in ranks:
        assert_same_run(*results[trainer])


@pytest.mark.parametrize("trainer", ["rloo", "async"])
def test_fsdp2_gives_stock_results(ranks, trainer):
    for results in ranks:
        assert_close(*results["sharded " + trainer], tolerance=1e-4)


def test_dppos_metrics_and_recording_cover_both_ranks(ranks, folder):  # noqa: F811
    lines = [line for line in ranks[1]["dppo"]["history"] if "grad_norm" in line]
    for line in lines:
        assert line["drift/n_loss_tokens"] == line["batch/trained_tokens_per_step"]
        assert line["clip_ratio/region_mean"] == pytest.approx(line["drift/dppo_masked"] / line["drift/n_loss_tokens"])
    analysis = analyze_drift(folder / "run")
    assert analysis["count_mismatches"] == [] and analysis["updates_executed"] == len(lines) == 3
    assert analysis["pooled"]["epoch1_n_loss_tokens"] == sum(line["drift/n_loss_tokens"] for line in lines)
