"""`record_dir`."""

import csv
import json

import numpy as np
import pytest

from rlkernels.cli import main
from tests.integrations.trl.support import (
    EOS,
    assert_close,
    make_trainer,
    ours,
)

DPPO = {"loss_type": "dppo_tv", "dppo_delta": 0.01, "num_iterations": 2}


def record(folder, resume=None, **config):
    trainer = make_trainer(ours, record_dir=str(folder), **config)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def events(folder):
    return [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]


def episodes(folder, step):
    return [json.loads(path.read_text()) for path in sorted((folder / f"step_{step}" / "train").iterdir())]


def steps(folder):
    return sorted(int(path.name.removeprefix("step_")) for path in folder.glob("step_*"))


def test_an_update_is_an_optimiser_step_and_agrees_with_the_log(tmp_path):
    config = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 1, **DPPO}
    trainer = record(tmp_path, **config)
    logged = [line for line in trainer.state.log_history if "loss" in line]
    assert [(event["update"], event["epoch"]) for event in events(tmp_path)] == [(1, 1), (2, 2), (3, 1), (4, 2)]
    for event, line in zip(events(tmp_path), logged, strict=True):
        for name in ("n_loss_tokens", "dppo_masked", "ppo_clipped"):
            assert event[name] == line["drift/" + name]
    with np.load(tmp_path / "call-u02.npz") as arrays:
        assert len(arrays["mask"]) == 8 and arrays["mask"].sum() == logged[1]["drift/n_loss_tokens"]
    assert steps(tmp_path) == [1, 3]
    assert np.mean([episode["total_reward"] for episode in episodes(tmp_path, 3)]) == pytest.approx(logged[2]["reward"])

    unrecorded = make_trainer(ours, **config)
    unrecorded.train()
    assert_close(trainer.model.state_dict(), unrecorded.model.state_dict(), tolerance=0)


def test_the_epoch_is_the_pass_over_the_same_rollouts(tmp_path):
    record(tmp_path, steps_per_generation=2, num_iterations=3, max_steps=7)
    assert [event["epoch"] for event in events(tmp_path)] == [1, 1, 2, 2, 3, 3, 1]


@pytest.mark.parametrize(("checkpoint", "epochs"), [(2, [1, 2, 1, 2, 1, 2]), (3, [1, 2, 1, 1, 1, 2])])
def test_resuming_appends(tmp_path, checkpoint, epochs):
    """After step 3 TRL samples afresh for step 4, and the step 4 of the first run is set aside."""
    run = tmp_path / "run"
    record(run, output_dir=str(tmp_path), save_strategy="steps", save_steps=1, max_steps=2 * checkpoint - 2, **DPPO)
    kept = events(run)[:checkpoint]
    record(run, resume=str(tmp_path / f"checkpoint-{checkpoint}"), max_steps=6, **DPPO)
    assert events(run)[:checkpoint] == kept
    assert [(event["update"], event["epoch"]) for event in events(run)] == list(enumerate(epochs, 1))
    assert steps(run) == [step for step, epoch in enumerate(epochs, 1) if epoch == 1]


@pytest.mark.parametrize("conversational", [False, True], ids=["text", "messages"])
def test_trajectories_hold_the_final_turn_and_the_weighted_reward(tmp_path, conversational):
    def rollouts(prompts, trainer):
        return {
            "prompt_ids": [[2, 3]] * 4,
            "completion_ids": [[4, 5, EOS], [4, 5, 6, 7, EOS], [8, 9], [10, EOS]],
            "env_mask": [[1, 1, 1], [1, 0, 0, 1, 1], [1, 1], [1, 1]],
            "logprobs": None,
        }

    record(
        tmp_path,
        prompts=[[{"role": "user", "content": "w2 w3"}] if conversational else "w2 w3"] * 2,
        rollout_func=rollouts,
        reward_funcs=[lambda **_: [1.0, 0.0, None, None], lambda **_: [0.5, 1.0, 2.0, None]],
        reward_weights=[1.0, 0.5],
        mask_truncated_completions=True,
        max_steps=1,
    )
    assert [tuple(episode.values()) for episode in episodes(tmp_path, 1)] == [
        ("w4 w5 <|im_end|>", "w4 w5", 1.25, {"tokens": 3, "steps": 1}),
        ("w7 <|im_end|>", "w4 w5 w6 w7", 0.5, {"tokens": 3, "steps": 2}),
        ("w8 w9", "w8 w9", 1.0, {"tokens": 2, "steps": 1}),
        ("w10 <|im_end|>", "w10", None, {"tokens": 2, "steps": 1}),
    ]


def test_a_credential_in_a_completion_is_not_written(tmp_path, monkeypatch):
    def rollouts(prompts, trainer):
        return {"prompt_ids": [[2]] * 4, "completion_ids": [[10, 11, 12, 13, 14, 15, EOS]] * 4, "logprobs": None}

    monkeypatch.setenv("MADE_UP_API_KEY", "w10 w11 w12 w13 w14 w15")
    record(tmp_path, rollout_func=rollouts, max_steps=1)
    assert episodes(tmp_path, 1)[0]["raw_final_message"] == "<REDACTED> <|im_end|>"
    assert episodes(tmp_path, 1)[0]["parsed_final_message"] == "<REDACTED>"


def test_a_folder_that_cannot_be_used_fails_at_construction(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        make_trainer(ours, record_dir=str(tmp_path / "file"))


def test_the_reports_read_the_result(tmp_path):
    history = record(tmp_path, **DPPO).state.log_history
    assert main(["drift", str(tmp_path)]) == 0
    analysis = json.loads((tmp_path / "analysis.json").read_text())
    assert analysis["count_mismatches"] == [] and analysis["pooled"]["epoch2_n_calls"] == 2
    assert analysis["pooled"]["epoch2_dppo_masked"] == sum(history[i]["drift/dppo_masked"] for i in (1, 3)) > 0

    assert main(["trajectories", str(tmp_path), "--output-dir", str(tmp_path), "--no-graph"]) == 0
    with (tmp_path / "trajectory_analysis.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    assert [row["step"] for row in rows] == ["1", "3"]
    assert float(rows[1]["avg_reward"]) == pytest.approx(history[2]["reward"])
    assert float(rows[1]["avg_tokens"]) == pytest.approx(history[2]["completions/mean_length"])
