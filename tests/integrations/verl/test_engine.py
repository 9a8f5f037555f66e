"""Our engine beside verl's own, each inside verl's `TrainingWorker`."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from verl.utils import tensordict_utils
from verl.workers.config import QATEngineConfig
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl.workers.utils.losses import sft_loss

import rlkernels as rk
from rlkernels.diagnostics import analyze_drift
from rlkernels.integrations.verl import use_fused_engine
from tests.integrations.verl.updates import DPPO, actor, assert_same_update, drift_tokens, infer, pair, rollouts, update
from tests.integrations.verl.worker import PACKED, PADDED, as_legacy_sends, as_v1_sends, on_the_cpu

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module", autouse=True)
def cpu():
    with on_the_cpu():
        yield


def with_temperatures():
    return rollouts().set("temperature", torch.linspace(0.5, 1.5, 8))


@pytest.mark.parametrize("send", [as_v1_sends, as_legacy_sends])
@pytest.mark.parametrize(
    "settings",
    [
        {"model": PACKED},
        {"model": PADDED, "strategy": "fsdp"},
        {"model": PACKED, "pad_to_length": True, "pad_to_length_bucket": 16, "strategy": "fsdp"},
        {"model": PADDED, "pad_to_length": True},
    ],
    ids=["padding-free", "padded, FSDP1", "verl's packed row, FSDP1", "verl's padded batch"],
)
def test_scores_and_updates_are_verls_with_a_temperature_a_sample(llama, settings, send):
    workers, fields = pair(llama, **settings), with_temperatures()
    live = fields["response_mask"].bool()
    for expected, got in zip(*(infer(worker, fields, send) for worker in workers), strict=True):
        torch.testing.assert_close(got, expected.where(live, 0))
    assert_same_update(*workers, fields, send=send)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"loss": {"entropy_coeff": 0.1}}, {"calculate_entropy": True, "temperature": 0.7}),
        ({"loss": {"use_kl_loss": True, "kl_loss_coef": 0.5, "loss_agg_mode": "seq-mean-token-mean"}}, {}),
        ({"loss_mode": "dro"}, {}),
        ({"loss_mode": "gspo", "use_dynamic_bsz": True, "max_token_len_per_gpu": 24}, {}),
        ({"model": {"lora_rank": 2}, "strategy": "fsdp"}, {"epochs": 2}),
        ({"loss_mode": "gpg", "dtype": "bf16"}, {"tolerance": 0.05}),
    ],
    ids=["entropy bonus", "KL loss", "DRO", "dynamic batches", "LoRA", "bfloat16"],
)
def test_updates_are_verls_under_other_settings(llama, settings, options):
    assert_same_update(*pair(llama, **settings), rollouts(), **options)


@pytest.mark.parametrize(
    ("settings", "options"),
    [({"forward_only": True}, {}), ({"model": {"lora_rank": 2}, "strategy": "fsdp2"}, {"no_lora_adapter": True})],
    ids=["its own model", "without the adapter"],
)
def test_the_reference_policy_gets_verls_scores(llama, settings, options):
    fields, workers = rollouts(), pair(llama, **{"strategy": "fsdp"} | settings)
    if options:
        assert_same_update(*workers, fields)  # a new adapter changes nothing
    expected, got = (infer(worker, fields, temperature=0.7, **options)[0] for worker in workers)
    torch.testing.assert_close(got, expected * fields["response_mask"])


def test_a_batch_without_responses_is_scored_whole(llama):
    fields, outputs = rollouts(), []
    for worker in pair(llama):
        data = as_v1_sends(fields, temperature=1.0).exclude("prompts", "responses", "response_mask")
        data["loss_mask"] = data["position_ids"].clamp(max=1)
        worker.set_loss_fn(lambda **arguments: sft_loss(None, **arguments))
        outputs.append(tensordict_utils.get(worker.train_batch(data), "metrics"))
    assert not any(name.startswith("drift/") for name in outputs[1])
    for name in ("loss", "grad_norm"):
        assert outputs[1][name] == pytest.approx(outputs[0][name], rel=1e-5)


def test_drift_is_pooled_over_micro_batches_mini_batches_and_epochs(llama):
    worker, fields = actor(llama, True, "dppo_tv", micro_batch_size=2, lr=0.0), rollouts()
    tokens = drift_tokens(worker, fields)
    expected = rk.drift_stats(*(torch.cat([values, values]) for values in tokens), dppo=DPPO).to_dict()
    assert expected["dppo_masked"] > 0
    for _ in range(2):
        metrics = update(worker, fields, mini_batch_size=4, epochs=2)
        assert {name: metrics[f"drift/{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_the_recording_is_read_by_the_report_and_goes_on_after_a_checkpoint(llama, tmp_path):
    def step(worker):
        with use_fused_engine():
            return update(worker, rollouts(), mini_batch_size=4, epochs=2, dataloader_kwargs={"shuffle": True})

    first = actor(llama, True, ours={"record_dir": tmp_path / "run"})
    masked = step(first)["drift/dppo_masked"]
    first.save_checkpoint(str(tmp_path / "checkpoint"))
    step(first)
    resumed = actor(llama, True, ours={"record_dir": tmp_path / "run"})
    resumed.load_checkpoint(str(tmp_path / "checkpoint"))
    masked += step(resumed)["drift/dppo_masked"]
    report = analyze_drift(tmp_path / "run")
    pooled, n_tokens = report["pooled"], rollouts()["response_mask"].sum()
    assert not report["count_mismatches"] and pooled["epoch1_n_calls"] == pooled["epoch2_n_calls"] == 4
    assert pooled["epoch1_n_loss_tokens"] == pooled["epoch2_n_loss_tokens"] == 2 * n_tokens
    assert pooled["epoch1_dppo_masked"] + pooled["epoch2_dppo_masked"] == masked


def test_two_ranks(llama, tmp_path):
    command = [sys.executable, "-m", "tests.integrations.verl.ranks", llama, tmp_path]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    report = analyze_drift(tmp_path / "run")
    assert not report["count_mismatches"]
    assert report["pooled"]["epoch1_n_loss_tokens"] == rollouts()["response_mask"].sum()


def test_external_lib_and_a_variable_are_enough(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("RLKERNELS_RECORD_DIR", str(tmp_path))
    monkeypatch.setattr(EngineRegistry, "new", vars(EngineRegistry)["new"])
    monkeypatch.setattr(tensordict_utils, "make_iterator", tensordict_utils.make_iterator)
    worker = actor(llama, False, model={"external_lib": "rlkernels.integrations.verl.engine"})
    del sys.modules["rlkernels.integrations.verl.engine"]
    assert update(worker, rollouts())["drift/n_loss_tokens"] == rollouts()["response_mask"].sum()
    assert list(tmp_path.rglob("*.npz"))


def test_undo_restores_verls_engine(llama):
    use_fused_engine().undo()
    assert type(actor(llama, False).engine) is FSDPEngineWithLMHead


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"model": {"use_fused_kernels": True}}, "model.use_fused_kernels"),
        ({"model": {"enable_activation_offload": True}}, "model.enable_activation_offload"),
        ({"qat": QATEngineConfig(enable=True)}, "qat.enable"),
    ],
)
def test_settings_that_are_not_covered_are_refused_by_name(llama, settings, name):
    with pytest.raises(ValueError, match=f"does not cover {name}"):
        actor(llama, True, **settings)


def test_what_reads_the_whole_logits_is_refused_by_name(llama):
    worker = actor(llama, True)
    for key, name in [("calculate_sum_pi_squared",) * 2, ("distillation_use_topk", "only under verl's distillation")]:
        with pytest.raises(ValueError, match=name):
            update(worker, rollouts(), **{key: True})


def test_other_engines_are_refused_by_name_and_a_critic_keeps_its_own():
    with mock.patch.object(EngineRegistry, "get_engine_cls", return_value=SimpleNamespace), use_fused_engine():
        assert EngineRegistry.new("value_model", "fsdp", option=1) == SimpleNamespace(option=1)
        with pytest.raises(ValueError, match="not strategy=megatron"):
            EngineRegistry.new("language_model", "megatron")
