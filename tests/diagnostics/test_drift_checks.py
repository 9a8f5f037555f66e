import numpy as np
import pytest
import torch

import rlkernels as rk
from rlkernels.cli import main
from rlkernels.diagnostics import DriftThresholds, analyze_drift
from rlkernels.diagnostics.drift_checks import check_epochs
from tests.support.reports import DATA, change_arrays, record_masked


def checked(shares, n_tokens=1000, epoch=1, **columns):
    """`columns` give other keys of the updates, with a value for each."""
    counts = {"epoch": epoch, "n_loss_tokens": n_tokens, "n_nonfinite": 0, "n_nonzero_adv_tokens": n_tokens}
    counts |= {"capped_kl": 0.01, "policy_drift_abs_p_q90": 0.05}
    rows = [
        {"update": update, "dppo_masked": round(share * n_tokens), **counts} for update, share in enumerate(shares, 1)
    ]
    for key, values in columns.items():
        rows = [row | {key: value} for row, value in zip(rows, values, strict=True)]
    (check,) = check_epochs(rows, DriftThresholds())
    return check.passed, check.began_at_update, check.over_limit_at_update


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ([0.02] * 70 + [0.4] * 10, (False, 71, 71)),
        ([0.02] * 79 + [0.4], (False, 80, 80)),
        ([0.02] * 30 + [0.4] * 3 + [0.02] * 30, (False, 31, 31)),
        ([0.0, 0.02] * 30 + [0.0, 0.4] * 5 + [0.0], (False, 62, 62)),
        ([0.02] * 59 + list(np.linspace(0.02, 0.42, 21)), (False, 63, 75)),
        ([0.4] * 5, (False, 1, 1)),
        ([0.9, 0.0], (False, 1, 1)),
        ([0.02] * 30 + [0.4] + [0.02] * 30, (True, None, None)),
        ([0.3] * 80, (True, None, None)),
        ([0.0] * 80, (True, None, None)),
    ],
    ids=["late", "last", "recovers", "sawtooth", "ramp", "always", "pooled", "spike", "at the limit", "on-policy"],
)
def test_shapes(shares, expected):
    assert checked(shares) == expected


def test_a_few_tokens_decide_nothing():
    assert checked([0.0] * 30 + [0.5] * 4, n_tokens=2)[0] is True
    assert checked([0.0], n_tokens=0)[0] is None


@pytest.mark.parametrize("epoch", [0, 1, 2, 3])
def test_every_epoch_is_checked(tmp_path, epoch):
    record_masked(tmp_path, [0.02] * 9 + [0.4] * 3)
    log = tmp_path / "events.jsonl"
    log.write_text(log.read_text().replace('"epoch": 1', f'"epoch": {epoch}'))
    analysis = analyze_drift(tmp_path)
    (check,) = analysis["epoch_checks"]
    assert (analysis["passed"], check["epoch"], check["began_at_update"]) == (False, epoch, 10)
    assert analyze_drift(tmp_path, thresholds=DriftThresholds(max_masked_fraction=0.4))["passed"]


def test_a_run_that_ends_in_nan_fails(tmp_path):
    record_masked(tmp_path, [0.02] * 5)
    change_arrays(tmp_path / "call-u05.npz", current_lp=lambda values: values * np.nan)
    assert analyze_drift(tmp_path)["epoch_checks"][0]["began_at_update"] == 5


def test_a_destroyed_run_fails(tmp_path, capsys):
    assert main(["drift", str(DATA / "destroyed"), "--strict", "--output-dir", str(tmp_path)]) == 1
    assert "the mismatch began at update 2, and passed a KL of 1 at update 2" in capsys.readouterr().out
    assert analyze_drift(DATA / "destroyed")["epoch_checks"][1]["worst_kl"] == pytest.approx(12.6, abs=0.1)
    assert not analyze_drift(DATA / "destroyed", thresholds=DriftThresholds(max_kl=100))["passed"], "it never recovers"


@pytest.mark.parametrize("key", ["n_nonzero_adv_tokens", "policy_drift_abs_p_q90"])
@pytest.mark.parametrize(("last_alive", "passed"), [(6, False), (9, False), (15, True)])
def test_a_spike_is_forgiven_only_if_the_run_goes_on_learning(key, last_alive, passed):
    alive = [1] * last_alive + [0] * (30 - last_alive)
    assert checked([0.02] * 5 + [0.4] + [0.0] * 24, epoch=2, **{key: alive})[0] is passed


@pytest.mark.parametrize(
    ("epoch", "kls", "expected"),
    [
        (2, [0.1] * 9 + [1.5] + [0.1] * 20, (False, 10, 10)),
        (2, [0.3] * 30, (True, None, None)),
        (1, [0.3] * 30, (False, 1, 1)),
        (0, [0.3] * 30, (False, 1, 1)),
        (1, [0.01] * 26 + [0.1, 0.3, 0.3, 0.3], (False, 27, 28)),
        (1, [0.01] * 9 + [0.5] + [0.01] * 20, (True, None, None)),
    ],
)
def test_the_kl_counts_where_nothing_is_masked(epoch, kls, expected):
    assert checked([0.0] * 30, epoch=epoch, capped_kl=kls) == expected


@pytest.mark.parametrize(("n_moved", "log_ratio", "passed"), [(400, -1.0, False), (400, 1.0, False), (1, 11.0, True)])
@pytest.mark.parametrize("advantage", [0.0, 1.0])
def test_fresh_rollouts_far_from_their_anchor_fail_and_one_wild_token_does_not(
    tmp_path, advantage, n_moved, log_ratio, passed
):
    anchor, recorder = torch.full((1, 400), -12.0), rk.RunRecorder(tmp_path)  # too unlikely for DPPO to mask
    recorder.add(anchor + log_ratio * (torch.arange(400) < n_moved), anchor, torch.tensor([advantage]))
    recorder.finish_update(1)
    assert analyze_drift(tmp_path)["passed"] is passed
