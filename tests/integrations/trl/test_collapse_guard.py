import os

import pytest

import rlkernels.integrations.trl as ours
from tests.integrations.trl.support import HOSTS, make_trainer

VARIED = [0.0, 1.0, 0.0, 1.0]
FLAT = [0.0, 0.0, 1.0, 1.0]  # the two groups differ, which gives no gradient


def scripted(*batches):
    """A reward function that gives these batches in turn, and then the last one for ever."""
    waiting = list(batches)

    def reward(**_):
        return waiting.pop(0) if len(waiting) > 1 else waiting[0]

    return reward


def guarded(reward_funcs, host=ours, config=None, **settings):
    config = {"max_steps": 14, "max_completion_length": 2, **(config or {})}
    trainer = make_trainer(host, reward_funcs=reward_funcs, **config)
    guard = ours.RewardCollapseGuard(trainer, **settings)
    trainer.add_callback(guard)
    return trainer, guard


@pytest.mark.parametrize("host", HOSTS)
def test_stops_after_the_warm_up_though_the_groups_differ_from_each_other(host):
    trainer, guard = guarded(scripted(FLAT), host)
    with pytest.warns(UserWarning, match=r"collapsed at step 11.*under 0\.003 for 3 batches.*Stopping"):
        trainer.train()
    assert (trainer.state.global_step, guard.collapsed_at, guard.variance) == (11, 11, 0)


def test_a_varied_batch_restarts_the_count():
    trainer, guard = guarded(scripted(FLAT, VARIED, FLAT, VARIED), config={"max_steps": 5}, warmup=0, patience=2)
    trainer.train()
    assert (trainer.state.global_step, guard.collapsed_at, guard.variance) == (5, None, 0.5)


def test_warns_once_for_each_collapse_and_goes_on():
    rewards = scripted(FLAT, FLAT, VARIED, FLAT)
    trainer, guard = guarded(rewards, config={"max_steps": 5}, warmup=0, patience=1, action="warn")
    with pytest.warns(UserWarning, match="collapsed") as caught:
        trainer.train()
    assert len([warning for warning in caught if "collapsed" in str(warning.message)]) == 2
    assert (trainer.state.global_step, guard.collapsed_at) == (5, 4)


@pytest.mark.parametrize(
    ("config", "step"),
    [({"num_iterations": 2}, 5), ({"gradient_accumulation_steps": 2, "steps_per_generation": 1}, 2)],
)
def test_counts_generations_and_not_steps(config, step):
    trainer, _ = guarded(scripted(FLAT), config=config, warmup=1, patience=2)
    with pytest.warns(UserWarning, match="collapsed"):
        trainer.train()
    assert trainer.state.global_step == step


def test_evaluation_is_not_counted():
    config = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    trainer, guard = guarded(scripted(VARIED, FLAT, FLAT, VARIED, FLAT), config=config, warmup=0, patience=1)
    trainer.train()
    assert (guard.collapsed_at, guard.variance) == (None, 0.5)


def test_weighs_the_functions_and_leaves_out_unscored_rollouts():
    functions = [scripted([1.0, 2.0, None, 5.0]), scripted([None, 2.0, None, 5.0])]
    trainer, guard = guarded(functions, config={"max_steps": 1, "reward_weights": [1.0, 0.5]})
    trainer.train()
    assert guard.variance == (2.0 + 0.0) / 2


def test_saves_a_checkpoint_when_it_stops_and_warms_up_again_on_resuming():
    trainer, guard = guarded(scripted(FLAT), config={"save_strategy": "steps"}, warmup=1, patience=1)
    with pytest.warns(UserWarning, match="step 2"):
        trainer.train()
    assert "checkpoint-2" in os.listdir(trainer.args.output_dir)
    with pytest.warns(UserWarning, match="step 4"):
        trainer.train(resume_from_checkpoint=True)
    assert guard.collapsed_at == 4


def test_bad_settings_are_named():
    trainer = make_trainer(ours)
    for name, value in (("threshold", 0), ("warmup", -1), ("warmup", 0.5), ("patience", 0), ("action", "raise")):
        with pytest.raises((TypeError, ValueError), match=name):
            ours.RewardCollapseGuard(trainer, **{name: value})
    with pytest.raises(TypeError, match="GRPOTrainer; got float"):
        ours.RewardCollapseGuard(0.003)
