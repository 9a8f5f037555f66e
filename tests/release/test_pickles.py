"""What a release has saved, as in a trainer's checkpoint, loads whole and goes on working."""

import dataclasses
import inspect
import itertools
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import rlkernels as rk
from rlkernels import diagnostics, serving
from rlkernels.diagnostics.collapse import Finding
from tests.release import pickles
from tests.support.tokens import assert_same_bits

PUBLIC = vars(rk) | vars(diagnostics) | vars(serving)


class Unpickler(pickle.Unpickler):
    """The samples also hold functions and errors, which may move. Every other class must be where it was saved."""

    def find_class(self, module, name):
        value = PUBLIC.get(name) if module.startswith("rlkernels.") else None
        may_move = inspect.isfunction(value) or value in (diagnostics.InputError, serving.BadRequest)
        return value if may_move else super().find_class(module, name)


@pytest.fixture(params=["9734dc6", "560dcef"])
def saved(request):
    module = SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
    return torch.load(pickles.DATA / "pickles" / f"{request.param}.pt", weights_only=False, pickle_module=module)


def test_each_public_class_is_found(saved):
    assert saved["names"] == {name: PUBLIC[name] for name in saved["names"]}


def test_an_accumulator_goes_on_with_its_tokens_and_its_trust_regions(saved):
    cases = zip(saved["accumulators"], pickles.TRUST_REGIONS, saved["after a second update"], strict=True)
    for accumulator, settings, expected in cases:
        accumulator.update(*saved["batch"])
        assert pickle.loads(pickle.dumps(accumulator)).compute().to_dict() == expected
        # Ranks compare these, and one of them may hold a new accumulator.
        new = rk.DriftAccumulator(**settings)
        assert (accumulator._dppo._rule(), accumulator._ppo._rule()) == (new._dppo._rule(), new._ppo._rule())


def test_an_accumulator_that_kept_rules_gets_objectives_with_exactly_those():
    ranges = [0, 1e-3, 0.2, 0.7, 3.3, torch.inf]
    for settings in itertools.product(ranges, ranges, [None, 1.1, 3.0], [None, 0.5, 1.1, 2.0, 10.0]):
        accumulator, rule = rk.DriftAccumulator(), rk.PPO(*settings)._rule()
        accumulator.__setstate__({"_dppo": rk.DPPO()._rule(), "_ppo": rule})
        assert accumulator._ppo._rule() == rule


def test_a_recorder_finishes_its_open_update(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    new = rk.RunRecorder("new")
    new.add(*saved["batch"])
    for recorder in (saved["recorder"], new):
        recorder.add(*saved["batch"])
        recorder.finish_update(1)
    assert Path("run/events.jsonl").read_text() == Path("new/events.jsonl").read_text()


def test_a_report_keeps_its_figures_and_can_be_written_and_drawn(saved, tmp_path):
    report, new = saved["report"], diagnostics.analyze_trajectories(pickles.DATA / "trajectories")
    assert dataclasses.asdict(report).keys() == dataclasses.asdict(new).keys()
    assert report.collapsed and all(finding in new.findings for finding in report.findings)
    assert report.late.percentages().items() <= new.late.percentages().items()
    report.write_csv(tmp_path / "saved.csv")
    new.write_csv(tmp_path / "new.csv")
    assert (tmp_path / "saved.csv").read_text() == (tmp_path / "new.csv").read_text()
    diagnostics.plot_trajectories(report, tmp_path / "plot.svg")
    assert "Tool calls in the final message" in (tmp_path / "plot.svg").read_text(encoding="utf-8")


def test_a_finding_that_was_saved_without_its_start_takes_the_early_share():
    report = diagnostics.analyze_trajectories(pickles.DATA / "trajectories")
    early = dataclasses.replace(report.early, tool_call_pct=4.0)
    report.__setstate__({"early": early, "findings": [Finding("tool_call", "critical", 12.0)]})
    assert report.findings == [Finding("tool_call", "critical", 12.0, before=4.0)]


def test_settings_losses_and_results_keep_their_values(saved):
    assert saved["settings"] == pickles.settings()
    assert_same_bits([loss(*saved["batch"]).loss for loss in saved["losses"]], saved["their values"])
    assert list(map(type, saved["results"])) == [rk.PolicyLoss, rk.TokenScores]
    for stats, figures in saved["statistics"]:
        assert stats.to_dict() == figures and stats.approx_kl == figures["approx_kl"]
