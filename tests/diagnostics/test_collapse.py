import inspect
import json
import random
import string

import numpy as np
import pytest

from rlkernels.diagnostics import InputError, analyze_trajectories
from rlkernels.diagnostics.collapse import judge
from rlkernels.diagnostics.symptoms import find_marks
from rlkernels.diagnostics.tally import Tally
from rlkernels.recording.episodes import Episode
from tests.support.reports import ANSWER, DATA, write_step

LOOP = "the " * 400


def run_of(n_steps, episode, size=16):
    """`episode(progress, draw)` gives a message and a reward, from two numbers in [0, 1)."""
    steps = [Tally(step, ()) for step in range(n_steps)]
    for step in steps:
        for index in range(size):
            message, reward = episode(step.step / n_steps, (index * 7 + step.step * 3) % size / size)
            step.add(Episode(message, ANSWER, reward, None, None))
    return steps


def named(findings):
    return [finding.symptom for finding in findings]


@pytest.mark.parametrize("learned_by", [0.1, 0.5, 1.0])
@pytest.mark.parametrize(
    ("habit", "symptom"), [("<tool_call>", "tool_call"), ("<|endoftext|>", "endoftext"), ("<think>", "truncated_think")]
)
def test_what_comes_with_a_better_reward_is_a_change(habit, symptom, learned_by):
    def episode(progress, draw):
        has_learned = draw < np.interp(progress, [0, learned_by], [0.03, 0.9])
        return ANSWER + habit * bool(has_learned), float(has_learned)

    findings, changes, onset = judge(run_of(30, episode), ())
    assert (findings, named(changes), onset) == ([], [symptom], None)


@pytest.mark.parametrize("start", [0.25, 0.5, 0.95])
@pytest.mark.parametrize(
    ("message", "expected"),
    [(LOOP, ["repetitive", "reward", "length"]), (ANSWER, ["reward"]), ("Yes.", ["reward", "length"])],
    ids=["loop", "reward alone", "short"],
)
def test_a_fall_in_reward_is_a_collapse_however_late(message, expected, start):
    steps = run_of(40, lambda progress, draw: (message, 0.0) if progress >= start else (ANSWER, float(draw < 0.8)))
    findings, _, onset = judge(steps, ())
    assert (named(findings), onset.step) == (expected, 40 * start)


def test_a_collapse_after_learning_starts_at_the_fall_and_not_at_the_habit():
    def episode(progress, draw):
        has_learned = draw < np.interp(progress, [0, 0.4], [0.03, 0.9])
        return ANSWER + "<tool_call>" * bool(has_learned), float(has_learned and progress < 0.9)

    findings, changes, onset = judge(run_of(50, episode), ())
    assert (named(findings), named(changes), onset.step, onset.signal) == (["reward"], ["tool_call"], 45, "reward")


@pytest.mark.parametrize("fall", [0.3, 0.8])
def test_a_habit_that_is_lost_in_the_collapse_is_not_its_onset(fall):
    def episode(progress, draw):
        if progress >= fall:
            return LOOP * 9, 0.0
        has_learned = draw < np.interp(progress, [0, fall / 2], [0.2, 0.9])
        return ANSWER + ("<tool_call>" + ANSWER) * bool(has_learned), float(has_learned)

    findings, _, onset = judge(run_of(60, episode, size=32), ())
    assert (named(findings)[:2], onset.step) == (["repetitive", "reward"], 60 * fall)


@pytest.mark.parametrize("late_reward", [None, 0.5, 1.0])
def test_loops_are_a_collapse_whatever_they_earn(late_reward):
    early = ANSWER, None if late_reward is None else 0.5
    findings, _, onset = judge(run_of(10, lambda progress, _: (LOOP, late_reward) if progress >= 0.8 else early), ())
    assert (findings[0].symptom, onset.step) == ("repetitive", 8)


@pytest.mark.parametrize(("reward", "severity"), [(1.0, "change"), (None, "warning")])
def test_length_alone_counts_only_without_a_reward(reward, severity):
    findings, changes, _ = judge(run_of(10, lambda progress, _: (ANSWER if progress < 0.5 else "42", reward)), ())
    ((symptom, found),) = [(finding.symptom, finding.severity) for finding in findings + changes]
    assert (symptom, found) == ("length", severity)


def test_one_stray_symptom_under_a_steady_reward_is_no_collapse():
    steps = run_of(4, lambda progress, draw: (ANSWER + "<|endoftext|>" * (progress == 0.5 and draw == 0), draw))
    findings, changes, onset = judge(steps, ())
    assert (findings, named(changes), onset) == ([], ["endoftext"], None)


@pytest.mark.parametrize(
    ("before", "after", "collapsed"), [(0.9, 0.88, False), (101, 100, False), (-1, -5, True), (0.2, 0, True)]
)
def test_a_fall_must_be_large_on_the_rewards_own_scale(before, after, collapsed):
    steps = run_of(20, lambda progress, draw: (ANSWER, (before if progress < 0.5 else after) + draw / 1000))
    assert bool(judge(steps, ()).findings) == collapsed


def test_an_outlier_does_not_hide_a_fall():
    steps = run_of(20, lambda progress, draw: (ANSWER, float(draw < 0.8 and progress < 0.5)))
    steps[3].rewards[0] = -1000.0
    assert named(judge(steps, ()).findings) == ["reward"]


@pytest.mark.parametrize(
    ("curve", "expected"),
    [([0.5, 0.5], 0), ([0.03, 0.9, 0.9], 0), ([0.8] * 9 + [0] * 6, 40), ([0.03, 0.9, 0.9, 0.9, 0, 0], 40)],
    ids=["flat", "learns", "falls", "learns, then falls"],
)
def test_runs_whose_steps_scatter(curve, expected):
    generator, n_collapsed = np.random.default_rng(0), 0
    means = np.interp(np.linspace(0, 1, 30), np.linspace(0, 1, len(curve)), curve)
    for _ in range(40):
        rewards = generator.random((30, 64)) < (means + 0.12 * generator.standard_normal(30))[:, None]
        steps = [Tally(step, (), 64, rewards=list(1.0 * row), characters=[70]) for step, row in enumerate(rewards)]
        n_collapsed += bool(judge(steps, ()).findings)
    assert n_collapsed == expected


@pytest.mark.parametrize(
    ("message", "loops"),
    [
        (LOOP, True),
        ("好" * 400, True),
        ("\ud800" * 400, True),
        (inspect.getsource(json.decoder) + ANSWER * 15, True),
        (inspect.getsource(json.decoder), False),
        (json.__doc__, False),
        (" ".join(f"Step {index}: add {index} to the total." for index in range(40)), False),
        ("ha " * 20, True),
        ("!" * 16, True),
        (ANSWER + " the" * 20, True),
        (ANSWER, False),
        ("<answer>1000</answer>", False),
        ("The answer is 0.33333333333333", False),
        ("", False),
    ],
    ids=range(14),
)
def test_loops(message, loops):
    assert ("repetitive" in find_marks(Episode(message, message, None, None, None), ())) == loops


def test_a_users_markers(tmp_path):
    for step in range(8):
        write_step(tmp_path, step, [ANSWER + "=[INST]\n" * (step >= 6)] * 8)
    assert not analyze_trajectories(tmp_path).collapsed
    report = analyze_trajectories(tmp_path, markers=["=[INST]\n", "reward"])
    assert (named(report.findings), report.onset.step) == ([r"marker_=[INST]\n"], 6)
    report.write_csv(tmp_path / "table.csv")
    header, *_, last = (tmp_path / "table.csv").read_text().splitlines()
    assert header.endswith(r"very_short_pct,marker_=[INST]\n_pct,marker_reward_pct") and last.endswith(",100.0,0.0")
    with pytest.raises(TypeError, match="markers must be a list of strings"):
        analyze_trajectories(tmp_path, markers="[INST]")
    with pytest.raises(InputError, match="a marker must not be empty"):
        analyze_trajectories(tmp_path, markers=[""])


def test_a_destroyed_run_collapses_where_its_garbage_starts():
    report = analyze_trajectories(DATA / "destroyed")
    assert report.collapsed and report.onset.step == 2


PROSE = " ".join(inspect.getdoc(module) for module in (inspect, json, random, np.random)).split()


def prose(draw, n_words=40):
    start = draw.randrange(len(PROSE) - n_words)
    return " ".join(PROSE[start : start + n_words])


def garbage(draw, n_words):
    return " ".join("".join(draw.choices(string.ascii_lowercase, k=draw.randint(3, 8))) for _ in range(n_words))


def judged(episode, n_steps=20, size=16, seed=0):
    """`episode(step, draw)` gives a message, its parsed answer and a reward."""
    draw, steps = random.Random(seed), [Tally(step, ()) for step in range(n_steps)]
    for step in steps:
        for _ in range(size):
            step.add(Episode(*episode(step.step, draw), None, None))
    return judge(steps, ())


DEGENERATE = {
    "a short loop": lambda draw: draw.choice(["the ", "and ", "of "]) * draw.randint(6, 12),
    "a long loop": lambda draw: prose(draw, 5) + " so" * 900,
    "garbage": lambda draw: garbage(draw, 40),
    "short garbage": lambda draw: garbage(draw, 2),
    "nothing": lambda draw: "",
    "one number": lambda draw: "42",
    "one paragraph": lambda draw: " ".join(PROSE[:40]),
}


@pytest.mark.parametrize("start", [1, 8, 17])
@pytest.mark.parametrize("success", [0.0, 0.05])
@pytest.mark.parametrize("kind", DEGENERATE)
def test_a_degenerate_policy_is_found_although_its_reward_was_never_high(kind, success, start):
    def episode(step, draw):
        message = prose(draw) if step < start else DEGENERATE[kind](draw)
        return message, message, float(step < start and draw.random() < success)

    findings, _, onset = judged(episode)
    assert findings and onset.step == start


@pytest.mark.parametrize("kind", [kind for kind in DEGENERATE if kind != "short garbage"])
def test_a_recording_that_starts_after_the_collapse(kind):
    findings, _, onset = judged(lambda _, draw: (DEGENERATE[kind](draw), "", 0.0))
    assert findings and onset.step == 0


@pytest.mark.parametrize("reward", [lambda draw: 0.1, lambda draw: float(draw.random() < 0.5), lambda draw: None])
def test_one_answer_after_any_reasoning_is_a_collapse_even_if_it_earns_more(reward):
    def episode(step, draw):
        if step < 10:
            return prose(draw), draw.choice(["yes", "no"]), reward(draw) and 0.1 * (draw.random() < 0.5)
        return prose(draw), "yes", reward(draw)

    findings, _, onset = judged(episode)
    assert (named(findings), onset.step) == (["same_answer"], 10)


HEALTHY = {
    "never rewarded": lambda step, draw: (prose(draw), str(draw.randrange(99)), 0.0),
    "seldom rewarded": lambda step, draw: (prose(draw), str(draw.randrange(9)), float(draw.random() < 0.05)),
    "gets brief": lambda step, draw: (prose(draw, 50 - 2 * step), str(draw.randrange(99)), draw.random()),
    "learns the one right answer": lambda step, draw: (
        ("Paris", "Paris", 1.0) if draw.random() < step / 10 else (prose(draw, 2), prose(draw, 1), 0.0)
    ),
    "answers one question a step": lambda step, draw: (
        (label := "yes" if step % 7 % 2 or step > 16 else "no"),
        label,
        float(step % 4 > 0),
    ),
}


@pytest.mark.parametrize("kind", HEALTHY)
def test_healthy_runs_have_no_findings(kind):
    assert [judged(HEALTHY[kind], size=8, seed=seed).findings for seed in range(10)] == [[]] * 10
