"""A mini-batch as one plan: verl's results, from the distinct tokens alone, within verl's budget."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from verl.trainer.ppo import core_algos
from verl.utils import tensordict_utils

from rlkernels.integrations.verl import use_fused_engine
from tests.integrations.verl.updates import (
    actor,
    assert_as_verl_under_random_settings,
    assert_same_distillation,
    assert_same_update,
    distinct_tokens,
    groups,
    pair,
    rollouts,
    update,
    weights,
)
from tests.integrations.verl.worker import PACKED, PADDED, as_legacy_sends, as_v1_sends, on_the_cpu
from tests.models.support import UNKNOWN_RECURRENCE, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
DYNAMIC = {"use_dynamic_bsz": True, "max_token_len_per_gpu": 50, "infer_max_token_len_per_gpu": 50}
CUTS = pytest.mark.parametrize("cut", [{"micro_batch_size": 1}, DYNAMIC], ids=["micro-batches of one", "dynamic"])


@pytest.fixture(scope="module", autouse=True)
def cpu():
    with on_the_cpu():
        yield


@contextmanager
def watching(worker):
    """The tokens of each call of the model, and whether it had a graph."""
    calls = []

    def note(_module, inputs):
        calls.append((inputs[0].numel(), torch.is_grad_enabled()))

    with worker.engine.module.get_input_embeddings().register_forward_pre_hook(note):
        yield calls


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 60))])
def test_random_settings_give_verls_results(llama, seed):
    assert_as_verl_under_random_settings(llama, seed)


@CUTS
@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
def test_an_update_runs_each_distinct_token_once_and_logs_it(llama, cut, strategy):
    fields, (stock, fused) = groups()[[0, 4, 1, 5, 2, 6, 3, 7]], pair(llama, strategy=strategy, **cut)
    assert_same_update(stock, fused, fields)  # the first call also examines the model
    with watching(fused) as calls:
        metrics = update(fused, fields, epochs=2)
    assert {name: value for name, value in metrics.items() if name.startswith("work/")} == {
        "work/tokens_given": 2 * fields["attention_mask"].sum(),
        "work/tokens_run": sum(size for size, _ in calls),
        "work/tokens_with_gradient": sum(size for size, has_graph in calls if has_graph),
        "work/calls": len(calls),
    }
    assert metrics["work/tokens_with_gradient"] < metrics["work/tokens_run"] <= 2 * 1.15 * distinct_tokens(fields)
    assert max(calls)[0] <= 50


@CUTS
@pytest.mark.parametrize("forward_only", [False, True], ids=["anchor", "reference"])
def test_so_does_a_pass_without_a_gradient(llama, cut, forward_only):
    fields, worker = groups(), actor(llama, True, strategy="fsdp", forward_only=forward_only, **cut)
    output = worker.infer_batch(as_v1_sends(fields, compute_loss=False, temperature=1.0))
    assert tensordict_utils.get(output, "metrics")["work/tokens_run"] == [[distinct_tokens(fields)]]


def test_an_evaluation_gives_verls_loss_and_metrics(llama):
    data = as_v1_sends(groups(), temperature=1.0, global_batch_size=8)
    expected, got = (tensordict_utils.get(worker.infer_batch(data), "metrics") for worker in pair(llama))
    assert got["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert got["actor/ppo_kl"][0].values == pytest.approx(expected["actor/ppo_kl"][0].values, rel=1e-5)


def centred(log_prob, advantages, response_mask, **_):
    """A user's loss that is no sum over the rollouts."""
    return (advantages * (log_prob - log_prob[response_mask].mean()) ** 2)[response_mask].mean(), {}


@pytest.mark.parametrize(
    ("loss_mode", "loss"),
    [
        ("geo_mean", {}),
        ("kl_cov", {"entropy_coeff": 0.1}),
        ("vanilla", {"loss_agg_mode": "seq-mean-token-sum-norm"}),
        ("centred", {}),
    ],
)
def test_a_loss_that_depends_on_its_micro_batch_gets_a_second_pass_where_that_saves_work(llama, loss_mode, loss):
    with mock.patch.dict(core_algos.POLICY_LOSS_REGISTRY, centred=centred):
        workers = [actor(llama, fused, loss_mode, loss, micro_batch_size=2) for fused in (False, True)]
        shared = groups(1, 8)
        work = assert_same_update(*workers, shared, calculate_entropy=True)
        assert work["work/tokens_run"] <= 2 * distinct_tokens(shared) < work["work/tokens_given"]
        work = assert_same_update(*workers, groups(8, 1), calculate_entropy=True)
        assert work["work/tokens_run"] < work["work/tokens_given"]


def test_a_model_with_dropout_gets_no_second_pass_since_its_noise_would_differ(tmp_path):
    tiny_model(attention_dropout=0.5).save_pretrained(tmp_path)
    work = update(actor(tmp_path, True, "geo_mean", micro_batch_size=1), groups()[1:4], mini_batch_size=3)
    assert work["work/tokens_run"] == work["work/tokens_with_gradient"]


@pytest.mark.parametrize("loss_mode", ["dppo_tv", "geo_mean"], ids=["one pass", "two passes"])
def test_a_gradient_scaler_scales_once(llama, loss_mode):
    workers = pair(llama, loss_mode, strategy="fsdp", micro_batch_size=1)
    for worker in workers:
        worker.engine.scaler = ShardedGradScaler("cpu")  # verl's own is off without a GPU
    assert_same_update(*workers, groups())


@pytest.mark.parametrize("defers", [True, False])
def test_gradients_are_reduced_when_verl_is_told_to(llama, defers):
    worker = actor(llama, True, strategy="fsdp", micro_batch_size=1, use_no_sync_for_gradient_accumulation=defers)
    reduces = []

    def backward(loss, stock=worker.engine._backward):
        reduces.append(worker.engine.module._sync_gradients)
        stock(loss)

    with mock.patch.object(worker.engine, "_backward", backward):
        update(worker, groups())
    assert reduces[-1] and set(reduces[:-1]) == {not defers}


LONG_ROPE = {
    "max_position_embeddings": 128,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0, 1.0],
        "long_factor": [3.0, 5.0],
        "factor": 8.0,
        "original_max_position_embeddings": 16,
    },
}


@pytest.mark.parametrize("config", [LONG_ROPE, UNKNOWN_RECURRENCE], ids=["LongRoPE", "Jamba"])
@pytest.mark.parametrize(
    ("loss_mode", "stretch"), [("dppo_tv", 1), ("geo_mean", 1), ("dppo_tv", 2)], ids=["sum", "no sum", "further inputs"]
)
def test_a_model_that_needs_padding_stays_within_the_budget(config, loss_mode, stretch, tmp_path):
    """One long sequence among short ones, which a micro-batch of verl's would pad to several times the budget."""
    tiny_model(**config).save_pretrained(tmp_path)
    fields = groups(8, 1)
    fields["attention_mask"][1:, :38] = 0
    fields["position_ids"] = stretch * (fields["attention_mask"].cumsum(1) - 1).clamp(min=0)
    worker = actor(tmp_path, True, loss_mode, model=PACKED, strategy="fsdp", **DYNAMIC)
    update(worker, fields)
    with watching(worker) as calls:
        assert update(worker, fields)["grad_norm"] > 0
    assert max(calls)[0] <= 50


def test_padding_beyond_the_budget_is_refused_where_the_micro_batches_must_stay(tmp_path):
    tiny_model(**LONG_ROPE, attention_dropout=0.1).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="turn off use_dynamic_bsz"):
        update(actor(tmp_path, True, "geo_mean", **DYNAMIC), groups())


@pytest.mark.parametrize("send", [as_v1_sends, as_legacy_sends])
def test_without_score_all_the_gradient_stays_and_the_metrics_leave_out_what_is_not_run(llama, send, monkeypatch):
    monkeypatch.setenv("RLKERNELS_SCORE_ALL", "false")
    fields, (stock, fused) = groups(8, 1), pair(llama, micro_batch_size=1)
    run = fields[fields["advantages"].any(1)]
    of_run = update(actor(llama, False, micro_batch_size=6), run, send, mini_batch_size=6)
    expected, got = (update(worker, fields, send) for worker in (stock, fused))
    torch.testing.assert_close(weights(fused), weights(stock))
    assert got["actor/pg_loss"] == pytest.approx(expected["actor/pg_loss"], rel=1e-5)
    assert got["actor/ppo_kl"] == pytest.approx(of_run["actor/ppo_kl"], rel=1e-5)
    assert got["work/tokens_run"] < run["attention_mask"].sum()
    assert got["drift/n_loss_tokens"] == run["response_mask"].sum()
    assert update(fused, fields.set("advantages", 0 * fields["advantages"]), send)["grad_norm"] == 0
    with pytest.raises(ValueError, match="calculate_entropy needs every rollout"):
        update(fused, fields, send, calculate_entropy=True)


def test_a_bad_score_all_is_refused(monkeypatch):
    with pytest.raises(TypeError, match="score_all"):
        use_fused_engine(score_all="no")
    monkeypatch.setenv("RLKERNELS_SCORE_ALL", "never")
    with pytest.raises(ValueError, match="RLKERNELS_SCORE_ALL"):
        use_fused_engine()


def test_a_shuffle_draws_whole_groups_anew_each_epoch_and_by_the_seed(llama):
    fields = groups(4, 2).set("row", torch.arange(8))

    def mini_batches(fused, seed, name="prompt"):
        worker, drawn = actor(llama, fused), []

        def note(data, *_, **__):
            drawn.append(data["row"].tolist())
            return {"model_output": {}, "loss": [0.0], "metrics": {"grad_norm": 0.0}}

        uids = [f"{name} {row // 2}" for row in range(8)]
        with use_fused_engine(), mock.patch.object(worker.engine, "train_batch", note):
            update(
                worker, fields, mini_batch_size=2, epochs=2, seed=seed, uid=uids, dataloader_kwargs={"shuffle": True}
            )
        return [sorted(rows) for rows in drawn]

    drawn = mini_batches(True, seed=0)
    assert sorted(drawn[:4]) == sorted(drawn[4:]) == [[0, 1], [2, 3], [4, 5], [6, 7]] and drawn[:4] != drawn[4:]
    assert mini_batches(True, seed=0, name="other") == drawn != mini_batches(True, seed=1)
    assert any(first // 2 != second // 2 for first, second in mini_batches(False, seed=0))  # as a critic's engine


@pytest.mark.parametrize(
    ("distillation", "layout", "send"),
    [
        ({"use_task_rewards": False, "use_policy_gradient": False, "log_prob_min_clamp": -4.0}, PACKED, as_v1_sends),
        ({"log_prob_min_clamp": None, "distillation_loss_coef": 0.5}, PADDED, as_legacy_sends),
        ({"use_policy_gradient": False}, "verl's row", as_v1_sends),
        ({"loss_mode": "k1", "topk": 1}, PACKED, as_v1_sends),
        ({"loss_mode": "k3", "topk": 1, "use_policy_gradient": False}, PACKED, as_legacy_sends),
    ],
    ids=["top K alone", "top K as a reward", "top K in verl's row", "k1", "k3"],
)
def test_distillation_gives_verls_update(llama, distillation, layout, send, monkeypatch):
    if layout == "verl's row":
        monkeypatch.setattr("rlkernels.integrations.verl._patches.rewritten_classes", lambda model: {object})
        layout = PACKED
    workers = pair(llama, model=layout, micro_batch_size=2)
    assert_same_distillation(*workers, rollouts(), send=send, **distillation)
