"""Whole runs on random settings and on rollouts with an `env_mask`: stock TRL's weights, and every key that it logs."""

import random
from unittest import mock

import pytest
import torch

from tests.integrations.trl.support import (
    EOS,
    HOSTS,
    STOCK_LOSSES,
    VOCAB,
    assert_close,
    assert_same_history,
    make_trainer,
)

CHOICES = {
    "loss_type": STOCK_LOSSES,
    "importance_sampling_level": ("token", "token", "sequence"),
    "epsilon": (0.02, 0.2),
    "epsilon_high": (0.05, 1.05),
    "beta": (0.0, 0.1),
    "use_bias_correction_kl": (True, False),
    "temperature": (1.0, 0.8),
    "entropy_coef": (0.0, 0.0, 0.0, 0.05),
    "top_entropy_quantile": (1.0, 1.0, 1.0, 0.63),
    "off_policy_mask_threshold": (None, None, 0.1),
    "mask_truncated_completions": (False, False, True),
    "pad_to_multiple_of": (None, None, None, 2),
    "per_device_train_batch_size": (2, 4),
    "gradient_accumulation_steps": (1, 2, 3),
    "num_iterations": (1, 2, 2),
    "vllm_importance_sampling_mode": ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
}
RUN = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 3}


def random_rollouts(seed, lengths, with_candidates):
    def rollout_func(prompts, trainer):
        draw = random.Random(f"{seed} {trainer.state.global_step}")
        tokens = [[draw.randrange(2, VOCAB) for _ in range(draw.choice(lengths))] for _ in prompts]
        tokens = [ids if draw.random() < 0.3 else [*ids[:-1], EOS] for ids in tokens]
        rollouts = {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": tokens,
            "logprobs": [[draw.choice([None, -2.0, -3.0, -4.0]) for _ in ids] for ids in tokens],
            "env_mask": [[int(draw.random() < 0.65) for _ in ids] for ids in tokens],
        }
        candidates = [[list({token, *draw.sample(range(VOCAB), 6)}) for token in ids] for ids in tokens]
        return rollouts | ({"sampling_mask": candidates} if with_candidates else {})

    return rollout_func


def assert_same_run(as_vllm=False, **config):
    def reward(prompts, **_):
        return [index * 7 % 5 / 4 for index in range(len(prompts))]

    trainers = [make_trainer(host, reward_funcs=reward, **RUN | config) for host in HOSTS]
    if "sampling_mask" in config["rollout_func"](["w2"] * 4, trainers[0]):
        pass_on_candidates(trainers[0])
    for trainer in trainers:
        trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = as_vllm, mock.Mock(), -1
        torch.manual_seed(0)  # for TRL's shuffle
        trainer.train()
    stock, run = trainers
    assert_same_history(run.state.log_history, stock.state.log_history)
    assert_close(run.model.state_dict(), stock.model.state_dict(), 1e-4)
    return run.state.log_history


def pass_on_candidates(stock):
    """Stock TRL takes them only from vLLM."""
    generate = stock._generate

    def with_candidates(prompts):
        *before, _, fields, images, tool_images = generate(prompts)
        return *before, fields["sampling_mask"], fields, images, tool_images

    stock._generate = with_candidates


@pytest.mark.filterwarnings("ignore:Before the first update")
@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 120))])
def test_random_settings(seed):
    draw = random.Random(seed)
    config = {name: draw.choice(values) for name, values in CHOICES.items()}
    # With the second, TRL cuts some micro-batches to one column, and regrouping mixes them with wider ones.
    lengths = draw.choice([(1,), (1, 1, 1, 3), (1, 2, 3, 5)])
    rollout_func = random_rollouts(seed, lengths, with_candidates=draw.random() < 0.25)
    assert_same_run(as_vllm=draw.random() < 0.4, rollout_func=rollout_func, **config)


@pytest.mark.filterwarnings("ignore:Before the first update")
def test_completions_of_one_token_count_in_the_metrics_whoever_wrote_them():
    def rollout_func(prompts, trainer):
        ids = trainer.processing_class(prompts)["input_ids"]
        tokens, env_mask = [[3], [4], [5], [6]], [[1], [1], [0], [0]]
        return {"prompt_ids": ids, "completion_ids": tokens, "logprobs": None, "env_mask": env_mask}

    second = assert_same_run(rollout_func=rollout_func, beta=0.1, num_iterations=2, epsilon=0.001)[1]
    assert second["kl"] > 0 and second["clip_ratio/region_mean"] > 0.5
