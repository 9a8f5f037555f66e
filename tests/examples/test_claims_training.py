import json
import runpy
import subprocess
import sys
from functools import partial
from itertools import product

import policy
import pytest
import server
import train
import trl
from answers import CONFIDENCES, DECISIONS
from client import Environment
from options import parse_options
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlkernels.cli import main as rlkernels
from tests.examples import case_files
from tests.integrations.trl.conftest import _fresh_accelerate  # noqa: F401

BRIEF = ["--smoke", "--steps", "2", "--eval-claims", "3"]


def read_summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_the_smoke_command_runs_everything(tmp_path):
    subprocess.run([sys.executable, train.__file__, "--smoke", "--output-dir", tmp_path], check=True, timeout=300)

    summary = read_summary(tmp_path)
    assert (summary["completed"], summary["global_step"], summary["collapsed_at"]) == (True, 8, None)
    assert 0 < summary["generation_seconds_per_step"] < summary["seconds_per_step"]
    for stage in ("before", "after"):
        assert summary[stage]["parsed_fraction"] > 0.5
        assert set(summary[stage]["components"]) == {"decision_accuracy", "calibration", "evidence_quality"}
    for chart in ("curve.png", "components.png"):
        assert (tmp_path / chart).read_bytes().startswith(b"\x89PNG")
    saved = [kind.from_pretrained(tmp_path / "checkpoint") for kind in (AutoModelForCausalLM, AutoTokenizer)]
    assert policy.answer_greedily(*saved, ["Claim: Fire, $12k. Photo false and forged.\n"], 32)[0].startswith(
        "DECISION: "
    )

    for command in ("drift", "trajectories"):
        assert rlkernels([command, str(tmp_path / "run"), "--output-dir", str(tmp_path / command)]) == 0
    pooled = json.loads((tmp_path / "drift" / "analysis.json").read_text())["pooled"]
    assert pooled["epoch1_dppo_masked"] == 0 < pooled["epoch2_dppo_masked"]


def test_a_server_killed_mid_run_stops_the_training_and_keeps_its_work(tmp_path, monkeypatch, capsys):
    make_reward, given = train.make_reward, []

    def make_fatal_reward(env):
        def reward(**batch):
            if len(given) == 2:
                process.kill()
                process.wait()
            given.append(make_reward(env)(**batch))
            return given[-1]

        return reward

    monkeypatch.setattr(train, "make_reward", make_fatal_reward)
    monkeypatch.setattr(train, "Environment", partial(Environment, pause=0))
    with subprocess.Popen(
        [sys.executable, server.__file__, "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stdout.readline().strip()
            status = train.main(["--smoke", "--env-url", url, "--output-dir", str(tmp_path)])
        finally:
            process.kill()

    summary = read_summary(tmp_path)
    assert (status, summary["completed"], summary["global_step"], len(given)) == (1, False, 4, 2)
    assert f"Stopped at step 4: the environment at {url} failed to score" in capsys.readouterr().err
    assert "after" not in summary
    assert (tmp_path / "checkpoint" / "model.safetensors").exists()
    episodes = [json.loads(path.read_text()) for path in tmp_path.glob("run/step_*/train/*.json")]
    assert sorted(episode["total_reward"] for episode in episodes) == pytest.approx(sorted(given[0] + given[1]))


def test_stock_trl_and_ours_take_the_same_grpo_steps(tmp_path, monkeypatch):
    make_trainer, trainers = train.make_trainer, []
    monkeypatch.setattr(train, "make_trainer", lambda *args: trainers.append(make_trainer(*args)) or trainers[-1])
    for name, flags in (("stock", ["--stock"]), ("ours", ["--loss", "grpo"])):
        assert train.main([*BRIEF, *flags, "--format-steps", "80", "--output-dir", str(tmp_path / name)]) == 0
    assert [type(trainer) is trl.GRPOTrainer for trainer in trainers] == [True, False]
    stock, ours = (trainer.state.log_history[0] for trainer in trainers)
    assert stock["grad_norm"] > 0
    assert (ours["reward"], ours["grad_norm"]) == pytest.approx((stock["reward"], stock["grad_norm"]), rel=1e-4)


@pytest.mark.parametrize("flags", [[], ["--lora-rank", "2"]], ids=["weights", "adapters"])
def test_the_reference_policy_has_had_the_format_steps(flags, tmp_path):
    for part in policy.load("tiny", ["Fire, $4k. Photo false and forged."]):
        part.save_pretrained(tmp_path / "untaught")
    flags = [*flags, "--model", str(tmp_path / "untaught"), "--format-steps", "80", "--max-tokens", "64"]
    assert train.main([*BRIEF, *flags, "--output-dir", str(tmp_path / "out")]) == 0
    first, second, _ = json.loads((tmp_path / "out" / "trainer_state.json").read_text())["log_history"]
    assert first["kl"] < 1e-9 < second["kl"]


def test_a_model_that_never_parses_collapses_and_fails(tmp_path):
    flags = ["--format-steps", "0", "--max-tokens", "2", "--steps", "30"]
    with pytest.warns(UserWarning, match="collapsed"):
        assert train.main([*BRIEF, *flags, "--output-dir", str(tmp_path)]) == 1
    summary = read_summary(tmp_path)
    assert (summary["completed"], summary["graded_rollouts"]) == (False, 0)
    assert "no reward of the server reached training" in summary["error"]
    assert summary["global_step"] == summary["collapsed_at"] == 21
    assert (summary["after"]["reward"], summary["after"]["reward_when_parsed"]) == (0, None)


def test_lora_changes_only_its_targets_and_is_merged_into_the_checkpoint(tmp_path, monkeypatch):
    train_only, before = policy.train_only, {}

    def remember_weights(model, *args):
        before.update({name: value.clone() for name, value in model.state_dict().items()})
        return train_only(model, *args)

    monkeypatch.setattr(policy, "train_only", remember_weights)
    flags = ["--lora-rank", "2", "--modules", "v_proj", "--format-steps", "80"]
    assert train.main([*BRIEF, *flags, "--output-dir", str(tmp_path)]) == 0
    saved = load_file(tmp_path / "checkpoint" / "model.safetensors")
    assert [name for name in before if not before[name].equal(saved[name])] == [
        f"model.layers.{index}.self_attn.v_proj.weight" for index in (0, 1)
    ]


def test_only_the_top_layers_are_targets():
    model, _ = policy.load("tiny", ["a claim"])
    policy.freeze_lower_layers(model, 1)
    assert policy.find_targets(model, ["q_proj"]) == ["model.layers.1.self_attn.q_proj"]


def test_unknown_modules_are_named_before_any_training(tmp_path):
    with pytest.raises(SystemExit, match=r"no c_attn; use all, or any of.*q_proj"):
        train.main([*BRIEF, "--modules", "c_attn", "--output-dir", str(tmp_path)])


def test_the_format_steps_favour_no_answer():
    answers = policy.format_examples("Fire, $4k. Photo false and forged.")
    assert sorted(answer[:2] for answer in answers) == sorted(product(DECISIONS, CONFIDENCES))
    assert {answer.reason for answer in answers} == {"false and forged"}


def test_a_prompt_that_does_not_fit_is_refused():
    model, tokenizer = policy.load("tiny", ["a claim"])
    with pytest.raises(SystemExit, match="exceed the model's 2048"):
        policy.check_fit(model, tokenizer, ["short", "z " * 2048], 32)


def test_smoke_trains_on_the_rewards_of_a_server_with_few_claims(tmp_path, capsys):
    with case_files.serve() as url:
        assert train.main(["--smoke", "--env-url", url, "--output-dir", str(tmp_path)]) == 0
    summary = read_summary(tmp_path)
    episodes = [path.read_text() for path in tmp_path.glob("run/step_*/train/*.json")]
    rewards = [json.loads(episode)["total_reward"] for episode in episodes]
    assert case_files.RIGHT in rewards
    assert summary["graded_rollouts"] == sum(reward >= 0 for reward in rewards) > len(rewards) / 2
    # The clean task has one text. The others have five, of which evaluation takes four.
    assert summary["claims"]["evaluation_reuses_training"] == 4
    assert "Held-out" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stock", "--loss", "dppo"], "no DPPO"),
        (["--env-url", "localhost:8000"], "must start with http"),
        (["--generations", "1"], "at least 2"),
        (["--lr", "0"], "must be positive"),
        (["--output-dir", __file__], "is in use"),
    ],
)
def test_bad_options_are_refused(flags, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        parse_options(["--output-dir", str(tmp_path), *flags])
    assert message in capsys.readouterr().err


def test_a_missing_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub.constants", None)
    with pytest.raises(SystemExit, match=r"^.*huggingface_hub.*pip install '\.\[trl,plot\]' httpx.*$"):
        runpy.run_path(train.__file__)
