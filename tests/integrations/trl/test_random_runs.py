"""Whole runs on random settings and on rollouts with an `env_mask`: stock TRL's weights, and every key that it logs."""

import pytest

from tests.integrations.trl.random_runs import random_runs, trained
from tests.integrations.trl.support import HOSTS, assert_close, assert_same_history

pytestmark = pytest.mark.filterwarnings("ignore:Before the first update")


def assert_same_run(stock, run):
    assert_same_history(run["history"], stock["history"])
    assert_close(run["weights"], stock["weights"], 1e-4)


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 120))])
def test_random_settings(seed):
    assert_same_run(*random_runs(seed))


def test_completions_of_one_token_count_in_the_metrics_whoever_wrote_them():
    def rollout_func(prompts, trainer):
        ids = trainer.processing_class(prompts)["input_ids"]
        tokens, env_mask = [[3], [4], [5], [6]], [[1], [1], [0], [0]]
        return {"prompt_ids": ids, "completion_ids": tokens, "logprobs": None, "env_mask": env_mask}

    stock, run = (trained(host, rollout_func=rollout_func, beta=0.1, num_iterations=2, epsilon=0.001) for host in HOSTS)
    assert_same_run(stock, run)
    assert run["history"][1]["kl"] > 0 and run["history"][1]["clip_ratio/region_mean"] > 0
