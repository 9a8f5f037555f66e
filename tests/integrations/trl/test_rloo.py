"""`RLOOTrainer` beside TRL's."""

import json
from types import SimpleNamespace

import pytest
import torch
import trl
from peft import LoraConfig

import rlkernels as rk
from rlkernels.diagnostics.drift import analyze_drift
from tests.integrations.trl import support
from tests.integrations.trl.support import HOSTS, MIXTURE, assert_close, assert_same_history, ours, saved_model


def make_trainer(host, model=None, *, kind=None, **config):
    host = host if kind is None else SimpleNamespace(RLOOConfig=host.RLOOConfig, RLOOTrainer=kind)
    return support.make_trainer(host, model, algorithm="RLOO", **{"beta": 0.0} | config)


def trained(host, *model, **config):
    trainer = make_trainer(host, *model, **config)
    trainer.train()
    return trainer


def drift(trainer):
    lines = trainer.state.log_history
    return [{name: value for name, value in line.items() if "drift/" in name} for line in lines]


def micro_batch(trainer, log_ratios):
    inputs = support.micro_batch(support.make_trainer(ours))
    sums = (support.logit_scores(trainer.model, inputs)[0].detach() * inputs["completion_mask"]).sum(1)
    return inputs | {"old_logps": sums - torch.tensor(log_ratios)}


@pytest.mark.parametrize("log_ratios", [[0.5, -0.5, 0.1, 0.0, 0.1, -0.1], [-30.0, 25.0, 0.0, 0.0, -1.0, 30.0]])
def test_a_micro_batch_has_stock_loss_gradients_and_metrics(log_ratios):
    trainers = [make_trainer(host, epsilon_high=0.3) for host in HOSTS]
    inputs = micro_batch(trainers[0], log_ratios)
    (stock_loss, stock_gradients, stock_metrics), (loss, gradients, metrics) = (
        support.run_loss(trainer, inputs) for trainer in trainers
    )
    assert stock_metrics["clip_ratio/low_mean"] > 0 and stock_metrics["clip_ratio/high_mean"] > 0
    assert_close((loss, metrics), (stock_loss, stock_metrics), 1e-4)
    scale = max(each.abs().max() for each in stock_gradients.values())
    assert_close(*({name: each / scale for name, each in found.items()} for found in (gradients, stock_gradients)))


@pytest.mark.parametrize(
    "config",
    [
        {"gradient_accumulation_steps": 2, "num_iterations": 2, "eval_strategy": "steps", "eval_steps": 4},
        {"steps_per_generation": 2, "beta": 0.1, "temperature": 0.7, "normalize_advantages": True},
        {"num_iterations": 2, "mask_truncated_completions": True, "activation_checkpointing": True},
        {"gradient_accumulation_steps": 2, "pad_to_multiple_of": 4, "beta": 0.1, "lora": True},
        {"gradient_accumulation_steps": 2, "max_steps": 2, "mixture": True},
    ],
    ids=["accumulated", "penalty", "truncated", "adapter", "mixture"],
)
def test_a_run_ends_at_stock_weights_with_stock_logs(config):
    config = dict(config)
    model = saved_model("mixtral", **MIXTURE) if config.pop("mixture", False) else None
    if config.pop("lora", False):
        config["peft_config"] = LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    stock, run = (trained(host, model, **config) for host in HOSTS)
    assert_close(run.model.state_dict(), stock.model.state_dict(), 1e-4)
    assert_same_history(run.state.log_history, stock.state.log_history)


def test_drift_is_against_the_weights_that_sampled():
    trainer = make_trainer(ours, num_iterations=2, max_steps=2, epsilon=0.05)
    trainer.train()
    first, second = drift(trainer)[:2]
    inputs, moved = trainer._buffered_inputs[0], trained(trl, num_iterations=2, max_steps=1, epsilon=0.05).model
    with torch.no_grad():
        new, old = (support.logit_scores(model, inputs)[0] for model in (moved, support.tiny_model()))
    expected = rk.drift_stats(new, old, inputs["advantages"], inputs["completion_mask"], ppo=rk.PPO(0.05))
    assert first["drift/ppo_clipped"] == 0 < second["drift/ppo_clipped"]
    expected = {"drift/" + name: value for name, value in expected.to_dict(drop_none=True).items()}
    assert second == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_a_recording_agrees_with_the_log(tmp_path):
    trainer = trained(ours, record_dir=tmp_path, num_iterations=2, gradient_accumulation_steps=2)
    lines, analysis = trainer.state.log_history[:4], analyze_drift(tmp_path)
    events = [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    assert [event["epoch"] for event in events] == [1, 2, 1, 2] and analysis["count_mismatches"] == []
    assert [event["n_loss_tokens"] for event in events] == [line["drift/n_loss_tokens"] for line in lines]
    rewards = [json.loads(path.read_text())["total_reward"] for path in (tmp_path / "step_3" / "train").iterdir()]
    assert len(rewards) == 8 and sum(rewards) / 8 == pytest.approx(lines[2]["reward"])


class OwnLoss(trl.RLOOTrainer):
    def _compute_loss(self, model, inputs):
        return trl.RLOOTrainer._compute_loss(self, model, inputs) / 2


class OwnScores(trl.RLOOTrainer):
    def _get_per_token_logps_and_entropies(self, *arguments, **keywords):
        return trl.RLOOTrainer._get_per_token_logps_and_entropies(self, *arguments, **keywords)


@pytest.mark.parametrize(
    ("bases", "learning_rate"),
    [((OwnLoss, ours.RLOOTrainer), 0.6), ((ours.RLOOTrainer, OwnLoss), 0.6), ((OwnScores, ours.RLOOTrainer), 0.3)],
)
def test_a_subclass_keeps_its_method_and_drift(bases, learning_rate):
    config = {"num_iterations": 2, "max_steps": 2, "max_grad_norm": 0}
    run = trained(ours, kind=type("Both", bases, {}), learning_rate=learning_rate, **config)
    plain = trained(ours, **config)
    assert_close(run.model.state_dict(), plain.model.state_dict(), 1e-4)
    assert drift(run)[1] == pytest.approx(drift(plain)[1], rel=1e-3, abs=1e-5) != {}


def test_a_truncated_sampler_shows_no_drift_because_it_is_not_the_anchor():
    line = trained(ours, top_k=2, top_p=0.9, min_p=0.1, max_steps=1).state.log_history[0]
    assert line["drift/policy_drift_abs_p_max"] < 1e-5 and line["drift/dppo_masked"] == 0


def test_a_batch_that_a_subclass_made_without_old_logprobs_gets_no_false_drift():
    trainer = make_trainer(ours)
    inputs = micro_batch(trainer, [0.0] * 6)
    del inputs["old_per_token_logps"]
    with pytest.warns(UserWarning, match="drift/ is left out"):
        support.run_loss(trainer, inputs)
    assert not trainer._drift


@pytest.mark.parametrize("host", HOSTS)
def test_the_guard_stops_a_run_whose_clipped_rewards_are_equal(host):
    trainer = make_trainer(host, reward_funcs=lambda **_: [2.0, 3.0, 0.0, 0.0], reward_clip_range=(0.0, 1.0))
    trainer.add_callback(ours.RewardCollapseGuard(trainer, warmup=0, patience=2))
    with pytest.warns(UserWarning, match="collapsed at step 2"):
        trainer.train()
    assert trainer.state.global_step == 2


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"trl\.RLOOTrainer does not know record_dir"):
        make_trainer(ours, kind=trl.RLOOTrainer, record_dir=tmp_path)
    for name, value in {"record_dir": 3, "savings": "no", "loss_type": "dppo_tv"}.items():
        with pytest.raises(TypeError, match=name):
            make_trainer(ours, **{name: value})
