"""`AsyncGRPOTrainer` beside TRL's, on fixed rollouts."""

import dataclasses
import json
import pickle
import subprocess
import sys
import warnings
from functools import cache

import numpy as np
import pytest
import torch
import trl
from peft import LoraConfig

import rlkernels as rk
from rlkernels.diagnostics.drift import analyze_drift
from tests.integrations.trl import async_support, support
from tests.integrations.trl.async_support import history, make_trainer, micro_batch, trained
from tests.integrations.trl.support import HOSTS, assert_close, assert_same_history, ours, run_loss, saved_model

pytestmark = pytest.mark.filterwarnings("ignore:Before the first update")
rollouts = cache(async_support.rollouts)
MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}


@pytest.fixture(autouse=True)
def _no_vllm():
    with async_support.without_vllm():
        yield


def own_logits(trainer):
    """Makes the head more than one matrix, without changing what it computes."""
    head = trainer.model.lm_head
    head.forward = lambda hidden: torch.nn.functional.linear(hidden, head.weight)


@pytest.mark.parametrize("from_logits", [False, True], ids=["head", "logits"])
@pytest.mark.parametrize(
    ("config", "sampler"),
    [
        ({}, {}),
        ({"temperature": 0.7, "vllm_importance_sampling_clip_min": 0.8}, {"temperature": 0.7}),
        ({"top_k": 4}, {"top_k": 4}),
        ({}, {"top": 0}),
        ({"score_centering": False, "epsilon_high": 0.3, "vllm_importance_sampling_clip_max": 2.0}, {"top": 0}),
        ({"score_centering": False, "top_k": 4}, {"top": 0, "top_k": 4}),
    ],
)
def test_a_micro_batch_has_stock_loss_gradients_and_metrics(config, sampler, from_logits, caplog):
    inputs = micro_batch(rollouts(groups=4, **sampler))
    assert len(inputs["token_index"].unique()) < inputs["token_index"].numel()
    stock, trainer = (make_trainer(host, **config) for host in HOSTS)
    if from_logits:
        own_logits(trainer)
    expected = run_loss(stock, inputs)
    assert 0 < expected[2]["sampling/masked_mean"] < 1
    assert_close(run_loss(trainer, inputs), expected)
    assert ("from its own logits" in caplog.text) == from_logits


@pytest.mark.parametrize("variant", ["plain", "adapter", "mixture"])
def test_a_run_ends_at_stock_weights_with_stock_logs(variant):
    config = {"gradient_accumulation_steps": 2, "activation_checkpointing": variant == "plain"}
    if variant == "adapter":
        config["peft_config"] = LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    model = saved_model("mixtral", **MIXTURE) if variant == "mixture" else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trl.AsyncGRPOTrainer, "_init_lora_sync", lambda *_: False)
        stock, run = (trained(host, rollouts(), model, **config) for host in HOSTS)
    assert_close(run.model.state_dict(), stock.model.state_dict())
    assert_same_history(history(run), history(stock))
    assert {name for name in run.state.log_history[1] if "perf/" in name} >= {"perf/fwd_s", "perf/step_s"}


def unpacked(model, samples):
    """The log-probs of the whole vocabulary at each trained token, from each sample's own forward, and its facts."""
    masks = [sample.completion_mask != 0 for sample in samples]
    tables = [model(torch.tensor(sample.input_ids)[None]).logits[0].log_softmax(-1).roll(1, 0) for sample in samples]

    def joined(values):
        return torch.cat([torch.as_tensor(each)[mask] for each, mask in zip(values, masks, strict=True)])

    names = "input_ids", "old_log_probs", "sampler_ids", "sampler_log_probs"
    advantages = joined(torch.full(mask.shape, sample.advantage) for sample, mask in zip(samples, masks, strict=True))
    return joined(tables), advantages, *(joined(getattr(sample, name) for sample in samples) for name in names)


@pytest.mark.parametrize("top_k", [None, 3])
@pytest.mark.parametrize("metric", ["tv", "kl"])
def test_dppo_is_the_public_loss_on_the_unpacked_samples(metric, top_k):
    samples, model = rollouts(groups=4), support.tiny_model()
    table, advantages, ids, old, top_ids, top_old = unpacked(model, samples)
    logprobs, objective, divergence = table.gather(1, ids[:, None])[:, 0], rk.DPPO(metric, 0.1, 0.2, 2.0), None
    if top_k:
        unlisted = (top_ids != ids[:, None]).all(1)
        assert unlisted.any() and not unlisted.all()
        pairs = (table.gather(1, top_ids), logprobs), (top_old, old)
        lists = (torch.column_stack([top, own.where(unlisted, -torch.inf)]) for top, own in pairs)
        divergence = rk.topk_divergence(*lists, metric=metric)
    loss, stats = rk.policy_loss(logprobs, old, advantages, objective=objective, divergence=divergence)

    deltas = {"dppo_delta": 0.1, "dppo_delta_high": 0.2, "dppo_ratio_cap": 2.0}
    trainer = make_trainer(ours, loss_type="dppo_" + metric, dppo_top_k=top_k, **deltas)
    found, gradients, metrics = run_loss(trainer, micro_batch(samples))
    assert_close((found, gradients), (loss.detach(), support.gradients(model, loss)))

    blocked = ~rk.dppo_mask(logprobs, old, advantages, objective=objective, divergence=divergence) & (advantages != 0)
    by_sample = (blocked & (advantages > 0)).split([int(sample.completion_mask.sum()) for sample in samples])
    expected = {
        "clip_ratio/low_mean": float(stats.n_clipped_neg_adv / len(ids)),
        "clip_ratio/high_mean": float(stats.n_clipped_pos_adv / len(ids)),
        "clip_ratio/region_mean": float(blocked.float().mean()),
        "sampling/masked_mean": float(blocked.float().mean()),
        "clip_ratio/high_max": max(float(flags.float().mean()) for flags in by_sample),
        "clip_ratio/low_min": 0.0,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected) and blocked.any()
    trainer.log({})
    drift = rk.drift_stats(logprobs, old, advantages, dppo=objective, divergence=divergence).to_dict(drop_none=True)
    logged = trainer.state.log_history[0]
    assert {name: logged["drift/" + name] for name in drift} == pytest.approx(drift, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(("top_k", "asked"), [(None, 0), (20, 20)])
def test_under_dppo_the_worker_asks_for_the_top_tokens_that_it_needs(top_k, asked):
    trainer = make_trainer(ours, loss_type="dppo_tv", dppo_top_k=top_k)
    config = pickle.loads(pickle.dumps(trainer.rollout_worker._loop_kwargs["config"]))
    assert (config.num_sampler_logprobs if config.score_centering else 0) == asked
    assert not trainer.args.score_centering


@pytest.mark.parametrize("loss_type", ["dppo_tv", "dppo_kl"])
def test_a_truncated_sampler_with_the_same_weights_shows_no_drift(loss_type):
    config = {"loss_type": loss_type, "dppo_top_k": 3, "dppo_delta": 1e-4, "top_k": 2, "max_steps": 1}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*sampler")
        line = trained(ours, rollouts(groups=4, noise=0, top_k=2), **config).state.log_history[0]
    assert line["drift/dppo_masked"] == 0 and line["sampling/sampling_logp_difference/max"] < 1e-5
    assert 0 < line["grad_norm"] < float("inf")


@pytest.mark.parametrize("loss_type", ["dppo_tv", None])
def test_a_truncated_sampler_without_candidates_is_refused(loss_type):
    bare = {"sampling_mask": np.zeros(0, dtype=np.int64)}
    samples = [
        dataclasses.replace(sample, **bare, sampling_mask_counts=0 * sample.sampling_mask_counts)
        for sample in rollouts(groups=4, noise=0, top_k=2)
    ]
    with pytest.raises(ValueError, match=r"reshaped by top_k=2, top_p=0\.9.*The loss is anchored on it"):
        trained(ours, samples, loss_type=loss_type, top_k=2, top_p=0.9)
    with pytest.warns(UserWarning, match="Before the first update"):
        trained(ours, samples, loss_type=loss_type, max_steps=1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"old_log_probs": np.zeros(1)}, "group 0 has 4 tokens in input_ids but 1 in old_log_probs"),
        ({"old_log_probs": np.full(4, 0.5)}, "0.5 in old_log_probs"),
        ({"sampling_mask": np.array([-1, -1])}, "at token 3, which is not among"),
        ({"sampling_mask_counts": np.zeros(4, int)}, "2 ids in sampling_mask but 0 by sampling_mask_counts"),
        ({"sampling_mask_counts": np.zeros(4, int), "sampling_mask": np.zeros(0)}, "with all rollouts or with none"),
        ({"sampler_ids": np.zeros((4, 0))}, "dppo_top_k needs the sampler's top log-probs"),
    ],
)
def test_a_rollout_that_does_not_line_up_is_refused(fields, message):
    samples = list(rollouts(groups=4, noise=0, top_k=2))
    samples[2] = dataclasses.replace(samples[2], **fields)
    with pytest.raises(ValueError, match=message):
        trained(ours, samples, loss_type="dppo_tv", dppo_top_k=3, top_k=2)


def test_a_recording_agrees_with_the_log(tmp_path):
    trainer = trained(ours, rollouts(), loss_type="dppo_tv", record_dir=tmp_path, gradient_accumulation_steps=2)
    events = [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    assert analyze_drift(tmp_path)["count_mismatches"] == []
    for event, line in zip(events, trainer.state.log_history[:3], strict=True):
        assert (event["epoch"], event["n_loss_tokens"]) == (1, line["batch/trained_tokens_per_step"])
        assert event["dppo_masked"] == line["drift/dppo_masked"] > 0
    episodes = [json.loads(path.read_text()) for path in (tmp_path / "step_1" / "train").iterdir()]
    assert sorted(episode["total_reward"] for episode in episodes if '"reply 0"' in json.dumps(episode)) == [0.4, 1, 2]


class OwnLoss(trl.AsyncGRPOTrainer):
    def compute_loss(self, *arguments, **keywords):
        return trl.AsyncGRPOTrainer.compute_loss(self, *arguments, **keywords)


def test_a_subclass_with_its_own_loss_keeps_drift():
    class Both(OwnLoss, ours.AsyncGRPOTrainer):
        pass

    run, plain = (history(trained(ours, rollouts(), kind=kind))[2] for kind in (Both, None))
    plain["work/tokens_with_gradient"] = 0  # we see only our own pass, for the drift
    assert run == pytest.approx(plain, rel=1e-3, abs=1e-5) and run["drift/dppo_masked"] > 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"loss_type": "dapo"}, "loss_type"),
        ({"dppo_top_k": 4}, "dppo_top_k needs loss_type"),
        ({"loss_type": "dppo_tv", "dppo_top_k": 0}, "dppo_top_k"),
        ({"dppo_delta": -1}, "dppo_delta"),
        ({"loss_type": "dppo_kl", "vllm_importance_sampling_clip_max": 3.0}, "clip_max does not apply"),
        ({"loss_type": "dppo_kl", "num_sampler_logprobs": 4}, "set dppo_top_k instead"),
        ({"loss_type": "dppo_tv", "kind": trl.AsyncGRPOTrainer}, r"trl\.AsyncGRPOTrainer does not know loss_type"),
        ({"kind": type("Late", (ours.AsyncGRPOTrainer, OwnLoss), {})}, r"OwnLoss\.compute_loss would be ignored"),
        ({"peft_config": LoraConfig(target_modules=["lm_head"])}, "adapter on `lm_head`"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_trainer(ours, **config)


def test_the_guard_is_refused():
    with pytest.raises(TypeError, match="got AsyncGRPOTrainer"):
        ours.RewardCollapseGuard(make_trainer(ours))


def test_trls_own_config_is_accepted():
    inputs = micro_batch(rollouts(groups=4))
    assert_close(run_loss(make_trainer(trl, kind=ours.AsyncGRPOTrainer), inputs), run_loss(make_trainer(trl), inputs))


@pytest.mark.slow
def test_the_other_trainers_do_not_load_the_asynchronous_one():
    program = """
import sys
from rlkernels.integrations.trl import GRPOTrainer, RLOOTrainer
print([name for name in sys.modules if "async_grpo" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_the_log_counts_the_tokens_of_trls_trees():
    line = trained(ours, rollouts(groups=4), max_steps=1, token_budget=24).state.log_history[0]
    assert line["work/tokens_run"] == line["batch/forwarded_tokens_per_step"] and line["work/calls"] == 1
    assert line["work/tokens_given"] > line["work/tokens_run"]
