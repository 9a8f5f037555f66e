"""Two processes under torchrun, on gloo and loopback."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import rlkernels as rk
from rlkernels.diagnostics.drift import analyze_drift
from tests.integrations.trl import test_random_runs
from tests.integrations.trl.support import assert_close, assert_same_history
from tests.integrations.trl.two_ranks import SHARDINGS

SEEDS = range(200, 206)


def run_on_two_ranks(module, folder, *arguments):
    command = f"-m {__package__}.loopback_torchrun --nproc-per-node 2 -m {__package__}.{module}"
    subprocess.run(
        [sys.executable, *command.split(), folder, *arguments],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_TELEMETRY": "1"},
        timeout=600,
        check=True,
    )
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    return run_on_two_ranks("two_ranks", folder, *map(str, SEEDS))


def assert_same_run(stock, run):
    assert_close(run["weights"], stock["weights"])
    assert_same_history(run["history"], stock["history"])
    assert stock["history"][0]["grad_norm"] > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["fsdp2", "zero 3"])
def test_a_sharded_run_ends_at_stock_weights_with_stock_logs(sharding, tmp_path):
    if sharding == "zero 3" and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs deepspeed")
    for results in run_on_two_ranks("sharded_runs", tmp_path, sharding):
        for runs in results.values():
            assert_same_run(*runs)


@pytest.mark.parametrize("name", ["runs", "idle", "spread"])
def test_two_processes_end_at_stock_weights_with_stock_logs(ranks, name):
    for results in ranks:
        assert_same_run(*results[name])
    assert_close(*(results[name][1]["weights"] for results in ranks), tolerance=0)


def test_sampler_metrics_pool_as_stock_trls_do(ranks):
    for results in ranks:
        assert_close(*results["corrected"])


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_fsdp2_gives_the_mean_of_the_ranks_gradients(ranks, sharding):
    for results in ranks:
        assert_close(*results["sharded"][sharding])


@pytest.mark.parametrize("seed", SEEDS)
def test_random_settings(ranks, seed):
    for results in ranks:
        test_random_runs.assert_same_run(*results[seed])


@pytest.mark.slow
def test_many_random_settings(tmp_path):
    seeds = range(SEEDS.stop, SEEDS.stop + 36)
    for results in run_on_two_ranks("two_ranks", tmp_path, *map(str, seeds)):
        for seed in seeds:
            test_random_runs.assert_same_run(*results[seed])


def test_a_prompt_that_both_ranks_have_runs_once_in_each_pass(ranks):
    line = ranks[0]["spread"][1]["history"][0]
    distinct = 2 * (200 + 4)
    assert line["work/tokens_given"] == 2 * 8 * 202 and 2 * distinct <= line["work/tokens_run"] < 2.05 * distinct


@pytest.mark.parametrize("step", [2, 4])
def test_logged_drift_is_that_of_both_ranks_tokens(ranks, folder, step):
    """After step 1 rank 0 alone logs Trainer's own keys, which must neither hang nor cut its window short."""
    files = [np.load(path) for update in (step - 1, step) for path in folder.rglob(f"call-u{update:02}.npz")]
    assert len(files) == 4
    keys = "current_lp", "sampler_lp", "adv", "mask"
    tokens = (torch.from_numpy(np.concatenate([arrays[key].ravel() for arrays in files])) for key in keys)
    expected = {"drift/" + name: value for name, value in rk.drift_stats(*tokens).to_dict().items()}
    assert expected["drift/dppo_masked"] > 0
    for results in ranks:
        (line,) = (line for line in results["recorded"]["history"] if line["step"] == step and "loss" in line)
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-12)


def test_evaluation_and_the_summary_of_a_run_have_pooled_drift(ranks):
    evaluations = [next(line for line in each["runs"][1]["history"] if "eval_loss" in line) for each in ranks]
    summaries = [each["unlogged"]["history"][-1] for each in ranks]
    assert evaluations[0]["eval_drift/n_loss_tokens"] == evaluations[1]["eval_drift/n_loss_tokens"] > 0
    assert {line["drift/n_loss_tokens"] for line in summaries} == {8 * summaries[0]["completions/mean_length"]}


def test_the_ranks_records_do_not_collide(ranks, folder):
    analysis, history = analyze_drift(folder / "run"), ranks[1]["recorded"]["history"]
    assert analysis["count_mismatches"] == analysis["warnings"] == [] and analysis["updates_executed"] == 4
    assert analysis["pooled"]["epoch1_n_loss_tokens"] == sum(line["drift/n_loss_tokens"] for line in history[:2]) / 2
    episodes = [json.loads(path.read_text()) for path in (folder / "run" / "step_3" / "train").iterdir()]
    assert len(episodes) == 8
    assert np.mean([episode["total_reward"] for episode in episodes]) == pytest.approx(history[1]["reward"])
