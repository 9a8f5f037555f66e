import io
import json
import math
import os
import re
import subprocess
import sys

import pytest

import rlkernels as rk
from rlkernels.cli import main
from rlkernels.diagnostics import analyze_drift, analyze_trajectories, plot_drift, plot_trajectories
from tests.support.reports import (
    ANSWER,
    DATA,
    change_arrays,
    random_batch,
    read_events,
    record_masked,
    write_events,
    write_step,
)


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command in 80 columns and returns its status, stdout and stderr."""
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture
def no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


@pytest.fixture
def figures(monkeypatch):
    """The figures that would have been saved."""
    saved = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: saved.append(figure))
    return saved


def rows(output):
    return [" ".join(line.split()) for line in output.splitlines()]


def is_png(path):
    return path.read_bytes().startswith(b"\x89PNG")


def test_drift(command, tmp_path):
    target = tmp_path / "new" / "folder"
    status, output, errors = command("drift", DATA / "run", "--output-dir", target, "--strict", "--delta", 0.05, 0.1)
    assert (status, errors) == (0, "")
    assert json.loads((target / "analysis.json").read_text()) == analyze_drift(DATA / "run", deltas=[0.05, 0.1])
    assert is_png(target / "drift.png")
    assert {
        "2 8 3,690 8.24% 23.66% 149 155 0.1674 0.678",
        "2 0.05 842 22.82% 26.12% 372 470",
        "The trust region acted.",
    } <= set(rows(output))


def test_trajectories(command, trajectories):
    status, output, errors = command("trajectories", trajectories)
    assert (status, errors) == (0, "")
    assert is_png(trajectories / "trajectory_analysis.png")
    assert {
        "20 6 0.231 4888 6.2 16.7 0.0 33.3 50.0 33.3 50.0",
        "Truncated thinking 16.7% at 30 30, 100",
        "Tool calls, % 0.0 16.7 +16.7",
        "WARNING: end-of-text leaks rose by 16.7 points (the limit is 2).",
        "The run shows collapse. What to try:",
        "- Restart from a checkpoint before step 20.",
    } <= set(rows(output))


@pytest.mark.parametrize(("n_steps", "verdict"), [(1, "One step only"), (4, "Onset: none.")])
def test_healthy_trajectories_without_a_graph(command, tmp_path, n_steps, verdict):
    for step in range(n_steps):
        write_step(tmp_path / "in", step, [ANSWER])
    status, output, _ = command(
        "trajectories", "--trajectories-dir", tmp_path / "in", "--output-dir", tmp_path / "out", "--no-graph"
    )
    assert status == 0
    assert verdict in output and "shows collapse" not in output
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["trajectory_analysis.csv"]


def test_a_late_onset_is_shown_though_the_comparison_dilutes_it(command, tmp_path):
    for step in range(100):
        write_step(tmp_path, 2 * step, ["Yes." + "tool_call" * (step >= 96)] * 2)
    output = command("trajectories", tmp_path, "--no-graph")[1]
    assert "Onset: step 192, with a rise in tool calls." in output and "shows collapse" not in output
    assert "100 of 100, from 0 to 198" in output


def test_a_model_that_learns_a_habit_and_one_that_collapses(command, tmp_path):
    for step in range(8):
        late = {"raw_final_message": ANSWER + "<tool_call>", "total_reward": 0.9}
        write_step(tmp_path / "learns", step, [late if step >= 4 else {"total_reward": 0.03}] * 8)
        late = {"raw_final_message": "the " * 400, "total_reward": 0}
        write_step(tmp_path / "loops", step, [late if step >= 6 else {"total_reward": 0.8}] * 8)
    output = command("trajectories", tmp_path / "learns", "--no-graph")[1]
    assert "CHANGE: tool calls went from 0.0% to 100.0% of the episodes." in output
    assert not re.search("CRITICAL|Restart|collapse", output)
    assert {
        "CRITICAL: repetitive messages rose by 100.0 points (the limit is 10).",
        "CRITICAL: the mean reward fell from 0.8 to 0.",
        "WARNING: the mean length went from 69 to 1,600 characters.",
        "- Restart from a checkpoint before step 6.",
    } <= set(rows(command("trajectories", tmp_path / "loops", "--no-graph")[1]))


def test_a_marker_stays_text(command, tmp_path):
    marker = "$\\x$[/b]\x1b"
    for step in range(2):
        write_step(tmp_path, step, [ANSWER + marker * step] * 4)
    status, output, _ = command("trajectories", tmp_path, "--marker", marker)
    assert status == 0 and f"CRITICAL: messages with {marker!r} rose" in output
    assert is_png(tmp_path / "trajectory_analysis.png")


@pytest.mark.usefixtures("no_matplotlib")
class TestWithoutMatplotlib:
    @pytest.mark.parametrize(
        ("name", "folder", "written"),
        [("drift", "run", "analysis.json"), ("trajectories", "trajectories", "trajectory_analysis.csv")],
    )
    def test_one_line_names_the_extra(self, command, tmp_path, name, folder, written):
        status, output, errors = command(name, DATA / folder, "--output-dir", tmp_path)
        assert status == 0 and "───" in output
        assert len(errors.splitlines()) == 1 and "pip install '.[plot]'" in errors
        assert [path.name for path in tmp_path.iterdir()] == [written]

    @pytest.mark.parametrize(
        "flag",
        [
            "--min-masked-fraction=0.1",
            "--max-masked-fraction=0.05",
            "--min-clip-fraction=0.5",
            "--min-drift-q90=0.5",
            "--expected-calls=9",
        ],
    )
    def test_strict(self, command, run, flag):
        assert command("drift", run, flag)[0] == 0
        status, output, _ = command("drift", run, flag, "--strict")
        assert status == 1 and re.search("1 of [56] checks failed.", output)

    def test_strict_passes_checks_that_do_not_apply(self, command, run):
        write_events(run, read_events(run)[:8])
        status, output, _ = command("drift", run, "--strict")
        assert status == 0 and "Skipped: no update is in epoch 2" in output

    def test_the_number_of_calls_counts_only_if_it_is_given(self, command, tmp_path):
        record_masked(tmp_path, [0.0, 0.1] * 10, n_epochs=2)
        status, output, _ = command("drift", tmp_path, "--strict")
        analysis = json.loads((tmp_path / "analysis.json").read_text())
        assert (status, analysis["passed"], "FAIL" in output) == (0, True, False)
        assert analysis["revised_checks"]["all_8_second_epoch_calls"] is None
        assert [command("drift", tmp_path, "--strict", "--expected-calls", calls)[0] for calls in (8, 10)] == [1, 0]

    def test_a_one_pass_run_that_explodes_late(self, command, tmp_path):
        record_masked(tmp_path, [0.02] * 16 + [0.2, 0.4, 0.4, 0.4])
        status, output, _ = command("drift", tmp_path, "--strict")
        assert status == 1 and "Epoch 1: the mismatch began at update 17, and passed 30% at update 18." in output

    def test_the_settings_of_a_run_that_logged_none(self, command, run):
        _, output, _ = command("drift", run, "--run-delta", 0.05, "--run-ratio-cap", 2, "--run-epsilon", 0.1)
        expected = analyze_drift(run, dppo=rk.DPPO(delta=0.05, ratio_cap=2), ppo=rk.PPO(0.1))
        assert json.loads((run / "analysis.json").read_text()) == expected
        assert expected["pooled"]["epoch2_dppo_masked"] == 842
        assert "Logged counts that disagree" in output

    def test_users_text_stays_text(self, command, run, trajectories):
        log = read_events(run)
        log[0]["dppo_masked"] = "[/b]:smile:"
        log[8]["mean_logprob"] = "\x1b[2J[red]"
        write_events(run, log)
        _, output, _ = command("drift", run)
        assert "[/b]:smile:" in output and r"\x1b[2J[red]" in output
        (trajectories / "step_1/train/[bold]=1+1\n.json").touch()
        assert r"[bold]=1+1\n.json: empty; left out" in command("trajectories", trajectories)[2]

    def test_an_ascii_terminal(self, run, trajectories, monkeypatch):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
        assert main(["drift", str(run), "--delta", "0.1", "--output-dir", str(run / "é")]) == 0
        assert main(["trajectories", str(trajectories)]) == 0
        assert rb"\xe9" in sys.stdout.buffer.getvalue()

    def test_a_terminal_gets_a_progress_bar(self, command, run, trajectories, monkeypatch):
        monkeypatch.setenv("FORCE_COLOR", "1")
        monkeypatch.setenv("TERM", "xterm")
        assert "16/16" in command("drift", run)[2]
        assert "48/48" in command("trajectories", trajectories)[2]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], r"call-u05.npz: adv must have the shape"),
        (["--delta", "0"], "--delta must be finite and greater than 0"),
        (["--min-drift-q90", "nan"], "min_drift_q90 must be at least 0"),
        (["--max-masked-fraction", "30"], "max_masked_fraction must be at most 1"),
        (["--min-masked-fraction", "0.5"], "must not exceed max_masked_fraction"),
        (["--expected-calls", "0"], "expected_calls must be at least 1"),
        (["--run-epsilon", "-1"], "epsilon must be at least 0"),
    ],
)
def test_bad_input_is_one_line(command, run, flags, cause):
    change_arrays(run / "call-u05.npz", adv=lambda advantages: advantages[:3])
    status, output, errors = command("drift", run, *flags)
    assert (status, output) == (2, "")
    assert re.fullmatch(f"rlkernels drift: .*{cause}.*\n", errors)


@pytest.mark.usefixtures("no_matplotlib")
@pytest.mark.parametrize(("name", "sample"), [("drift", "run"), ("trajectories", "trajectories")])
def test_a_place_that_cannot_be_written_is_refused_first(command, request, monkeypatch, tmp_path, name, sample):
    folder = request.getfixturevalue(sample)
    # Permission bits do not bind root, who may be running the tests.
    monkeypatch.setattr(os, "access", lambda path, _: path != folder)
    assert command(name, folder, "--output-dir", tmp_path / "report")[0] == 0

    monkeypatch.setattr(f"rlkernels.cli.{name}.analyze_{name}", lambda *_, **__: pytest.fail("the work began"))
    advice = "give another place for the report with --output-dir\n"
    assert command(name, folder) == (2, "", f"rlkernels {name}: {folder}: read-only; {advice}")
    (file := tmp_path / "file").touch()
    errors = command(name, folder, "--output-dir", file / "report")[2]
    assert errors == f"rlkernels {name}: {file}: not a folder; {advice}"


@pytest.mark.parametrize("arguments", [["drift"], ["trajectories"], ["audit", "--losses"]], ids=lambda words: words[0])
@pytest.mark.parametrize(("path", "shown"), [("~no-such-user/run", "~no-such-user/run"), ("a\x1b[2J", r"a\x1b[2J")])
def test_an_odd_path_is_named_as_text(command, arguments, path, shown):
    status, _, errors = command(*arguments, path)
    assert status == 2 and f"{shown}: no such".lower() in errors.lower()


@pytest.mark.parametrize("name", ["drift", "trajectories"])
def test_a_trainers_output_folder_points_to_the_recording_inside(command, tmp_path, name):
    rk.RunRecorder(tmp_path / "run")
    status, _, errors = command(name, tmp_path)
    assert status == 2 and errors.endswith(f"; did you mean {tmp_path / 'run'}?\n")


def test_version(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command("--version")
    assert capsys.readouterr().out == f"rlkernels {rk.__version__}\n"


def test_the_drift_plot_shows_the_analysis(figures):
    analysis = analyze_drift(DATA / "run")
    plot_drift(analysis, "unused.png")
    keys = ("policy_drift_abs_p_q90", "policy_drift_abs_p_max", "dppo_masked_token_fraction", "ppo_clip_fraction")
    for axes, key in zip(figures[0].axes, keys, strict=True):
        assert axes.lines[1].get_xydata().tolist() == [[row["update"], row[key]] for row in analysis["updates"][8:]]


def test_the_trajectory_plot_shows_the_report(figures):
    report = analyze_trajectories(DATA / "trajectories")
    plot_trajectories(report, "unused.png")
    keys = ("tool_call_pct", "truncated_think_pct", "endoftext_pct", "avg_reward", "avg_tokens")
    for axes, key in zip(figures[0].axes, keys, strict=True):
        assert axes.lines[0].get_xydata().tolist() == [[row.step, getattr(row, key)] for row in report.steps]


def test_panels_that_are_flat_at_zero_are_left_out(figures, tmp_path):
    record_masked(tmp_path, [0.0, 0.0])
    for step in (1, 2):
        write_step(tmp_path, step, [ANSWER + "<|endoftext|>"])
    plot_drift(analyze_drift(tmp_path), "unused.png")
    plot_trajectories(analyze_trajectories(tmp_path), "unused.png")
    assert [[axes.get_title("left") for axes in figure.axes] for figure in figures] == [
        ["Drift, 90th percentile", "Drift, maximum"],
        ["End-of-text leaks", "Reward and length", ""],
    ]


@pytest.mark.filterwarnings("error")
def test_plots_of_odd_runs(tmp_path):
    empty, varied = rk.RunRecorder(tmp_path / "empty"), rk.RunRecorder(tmp_path / "varied")
    empty.finish_update(1, dppo=rk.DPPO("kl"))
    empty.record_episodes(1, [ANSWER], [None])
    empty.record_episodes(10**20, [ANSWER], [None])  # a step past 64 bits
    for update in range(1, 10):
        varied.add(*random_batch(update))
        varied.finish_update(update, epoch=update, dppo=rk.DPPO(delta=1 / update if update > 1 else math.inf))
    plot_drift(analyze_drift(tmp_path / "empty"), tmp_path / "empty.png")
    plot_drift(analyze_drift(tmp_path / "varied"), tmp_path / "varied.png")
    plot_trajectories(analyze_trajectories(tmp_path / "empty"), tmp_path / "episodes.png")
    assert [is_png(path) for path in tmp_path.glob("*.png")] == [True] * 3


def test_the_python_functions_load_neither_rich_nor_matplotlib():
    script = "import sys, rlkernels.diagnostics; sys.exit(bool({'rich', 'matplotlib'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
