import csv

import pytest

from rlkernels.diagnostics import analyze_trajectories
from tests.support.reports import ANSWER, DATA, write_step


@pytest.fixture(scope="module")
def clean():
    return analyze_trajectories(DATA / "trajectories")


def read_csv(path):
    with path.open(newline="") as stream:
        return list(csv.reader(stream))


def test_sample_table(clean, tmp_path):
    clean.write_csv(tmp_path / "table.csv")
    actual, expected = read_csv(tmp_path / "table.csv"), read_csv(DATA / "trajectories.expected.csv")
    assert actual[0] == expected[0]
    for row, expected_row in zip(actual[1:], expected[1:], strict=True):
        assert row[:2] == expected_row[:2]
        assert list(map(float, row)) == pytest.approx(list(map(float, expected_row)), rel=1e-15)


def test_sample_diagnosis(clean):
    assert (clean.early.total_files, clean.late.total_files, clean.late.step) == (24, 24, 10)
    assert [(finding.symptom, finding.severity, finding.rise) for finding in clean.findings] == [
        ("tool_call", "critical", 100 / 6),
        ("truncated_think", "critical", 100 / 12),
        ("endoftext", "warning", 100 / 6),
    ]
    assert clean.collapsed
    assert clean.onset.step == 20
    assert clean.warnings == []


@pytest.mark.parametrize(
    ("episode", "marks"),
    [
        (ANSWER, []),
        (ANSWER + "<TOOL_call>", ["tool_call"]),
        ("<think>" + ANSWER, ["truncated_think"]),
        ("<think></think>" + ANSWER, []),
        (ANSWER + "<|endoftext|>", ["endoftext"]),
        (ANSWER + "<|im_end|>", ["im_end"]),
        ("é" * 49, ["very_short", "repetitive"]),
        ("e\u0301" * 49, ["very_short", "repetitive"]),
        (ANSWER[:45].ljust(50), []),
        ({"parsed_final_message": " 123456789\n"}, ["empty_parsed"]),
        ({"parsed_final_message": "1234567890"}, []),
        ({"raw_final_message": None, "parsed_final_message": None}, ["empty_parsed", "very_short"]),
    ],
)
def test_symptoms(tmp_path, episode, marks):
    write_step(tmp_path, 1, [episode])
    (step,) = analyze_trajectories(tmp_path).steps
    rates = {key: value for key, value in vars(step).items() if key.endswith("_pct") and value}
    assert rates == {f"{mark}_pct": 100.0 for mark in marks}


def test_missing_numbers_stay_out_of_the_averages(tmp_path):
    first = {"total_reward": "0.5", "metrics_dict": {"tokens": 10, "steps": None}}
    second = {"total_reward": None, "metrics_dict": {"tokens": 0, "steps": 3}}
    write_step(tmp_path, 1, [first, second, {"metrics_dict": None}, {"metrics_dict": {}}])
    write_step(tmp_path, 2, [{"total_reward": float("nan")}])
    report = analyze_trajectories(tmp_path)
    report.write_csv(tmp_path / "table.csv")
    assert [row[:7] for row in read_csv(tmp_path / "table.csv")[1:]] == [
        ["1", "4", str(2.5 / 3), "0.5", "1.0", "5.0", "3.0"],
        ["2", "1", "", "", "", "", ""],
    ]
    assert report.warnings == ["step 1-2: no finite total_reward in 2 episodes; left out of the reward columns"]


@pytest.mark.parametrize(
    ("marker", "limit", "severity"),
    [("tool_call", 10, "critical"), ("<think>", 5, "critical"), ("<|endoftext|>", 2, "warning")],
)
@pytest.mark.parametrize("excess", [0, 1])
def test_a_rise_must_exceed_its_limit(tmp_path, marker, limit, severity, excess):
    write_step(tmp_path, 1, [ANSWER + marker] * 3 + [ANSWER] * 7)
    write_step(tmp_path, 2, [ANSWER + marker * (index < 30 + limit + excess) for index in range(100)])
    report = analyze_trajectories(tmp_path)
    assert [finding.severity for finding in report.findings] == [severity] * excess
    assert report.collapsed == bool(excess)


def test_the_middle_step_is_late_and_halves_pool_episodes(tmp_path):
    for step, messages in ((1, [ANSWER]), (2, [ANSWER] * 19), (3, ["tool_call"])):
        write_step(tmp_path, step, messages)
    report = analyze_trajectories(tmp_path)
    assert (report.late.step, report.late.tool_call_pct, report.collapsed) == (2, 5.0, False)


def test_one_step(tmp_path):
    write_step(tmp_path, 0, ["tool_call"])
    report = analyze_trajectories(tmp_path)
    assert (len(report.steps), report.early, report.late, report.onset, report.collapsed) == (
        1,
        None,
        None,
        None,
        False,
    )


@pytest.mark.parametrize(
    ("healthy", "collapsed", "signal"),
    [
        (ANSWER, ANSWER + "tool_call", "tool_call"),
        (ANSWER + "<|endoftext|>", "<think>" + ANSWER + "<|endoftext|>", "truncated_think"),
        (ANSWER, "Yes.", "very_short"),
        (ANSWER, {"total_reward": -3.0}, "reward"),
    ],
)
def test_onset_of_each_kind_and_none_for_a_recovery(tmp_path, healthy, collapsed, signal):
    for step in range(1, 9):
        write_step(tmp_path / "worse", 10 * step, [collapsed if step >= 7 else healthy] * 4)
        write_step(tmp_path / "better", 10 * step, [healthy if step >= 7 else collapsed] * 4)
    onset = analyze_trajectories(tmp_path / "worse").onset
    assert (onset.step, onset.signal) == (70, signal)
    assert analyze_trajectories(tmp_path / "better").onset is None


def test_no_onset_for_scattered_problems(tmp_path):
    for step, n_bad in enumerate([0, 1, 0, 0, 1, 2, 0, 1]):
        write_step(tmp_path, step, ["tool_call"] * n_bad + [ANSWER] * (6 - n_bad))
    assert analyze_trajectories(tmp_path).onset is None
