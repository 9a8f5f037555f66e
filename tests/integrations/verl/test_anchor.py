"""Anchoring on the sampler, from the config of a run through the steps of both of verl's trainers."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import verl
from omegaconf import OmegaConf
from verl import DataProto
from verl.trainer.ppo import core_algos, ray_trainer
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.trainer.ppo.rollout_corr_helper import apply_bypass_mode
from verl.utils import device, tensordict_utils
from verl.utils.metric import reduce_metrics

import rlkernels as rk
from tests.integrations.verl.inputs import actor_config, drifted_batch, evaluate, trainer_config
from tests.integrations.verl.updates import actor, drift_tokens, rollouts, update
from tests.integrations.verl.worker import as_v1_sends, on_the_cpu

TRAINER = Path(verl.__file__).parent / "trainer"
PAGE = Path(__file__).parents[3] / "docs" / "verl.md"


BYPASS = "algorithm.rollout_correction.bypass_mode=true"
VERLS_CLIPS = {"clip_ratio_low": 0.2, "clip_ratio_high": 0.2}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def launched(loss_mode, *overrides, **rollout):
    """The config of a run, after what each of verl's launchers does first."""
    config = trainer_config([f"actor_rollout_ref.actor.policy_loss.loss_mode={loss_mode}", *overrides])
    for name, value in ({"name": "vllm"} | rollout).items():
        OmegaConf.update(config, f"actor_rollout_ref.rollout.{name}", value, force_add=True)
    device.auto_set_device(config)
    return config


def documented_config():
    loss_mode = re.search(r"loss_mode=(\w+)", PAGE.read_text(encoding="utf-8"))[1]
    return launched(loss_mode, "actor_rollout_ref.actor.ppo_mini_batch_size=8", calculate_log_probs=False)


def v1_step(config, worker, fields):
    """Its module cannot be imported without TransferQueue, so two of its methods run alone, on a stand-in for that."""
    data = as_v1_sends(fields)
    queue = SimpleNamespace(
        kv_batch_get=lambda select_fields, **_: data.select(*select_fields),
        kv_batch_put=lambda fields, **_: data.update(fields),
    )

    def update_actor(batch):
        tensordict_utils.assign_non_tensor(data, **batch.extra_info)
        return worker.train_mini_batch(data)

    trainer = SimpleNamespace(config=config, actor_rollout_wg=SimpleNamespace(update_actor=update_actor))
    namespace = vars(ray_trainer) | {"tq": queue, "KVBatchMeta": object}
    module = ast.parse((TRAINER / "ppo" / "v1" / "trainer_base.py").read_text(encoding="utf-8"))
    batch, metrics = SimpleNamespace(keys=None, partition_id=None, extra_info={}), {}
    for name in ("_compute_old_log_prob", "_update_actor"):
        (method,) = (node for node in ast.walk(module) if getattr(node, "name", None) == name)
        exec("from __future__ import annotations\n" + ast.unparse(method), namespace)
        namespace[name](trainer, batch, metrics)
    return metrics


def legacy_step(config, worker, fields):
    """`fit` overwrites `loss_mode` here, but in the driver's config: the workers were built from copies of it."""
    batch = DataProto(fields)
    assert config.algorithm.rollout_correction.bypass_mode
    apply_bypass_mode(batch, config.algorithm.rollout_correction, config.actor_rollout_ref.actor.policy_loss)
    trainer = SimpleNamespace(config=config, actor_rollout_wg=SimpleNamespace(update_actor=worker.train_mini_batch))
    return reduce_metrics(RayPPOTrainer._update_actor(trainer, batch).meta_info["metrics"])


def own_loop_step(config, worker, fields):
    metrics = update(worker, fields.set("old_log_probs", torch.zeros_like(fields["rollout_log_probs"])))
    return {name if name.startswith("actor/") else f"actor/{name}": value for name, value in metrics.items()}


@pytest.mark.parametrize("step", [v1_step, legacy_step, own_loop_step])
def test_the_pages_first_loss_mode_alone_gives_dppo_anchored_on_the_sampler(step, llama):
    config, fields = documented_config(), rollouts()
    assert config.actor_rollout_ref.rollout.calculate_log_probs
    with on_the_cpu():
        worker = actor(llama, True, config.actor_rollout_ref.actor.policy_loss.loss_mode, loss=VERLS_CLIPS)
        fields["old_log_probs"][2] = -0.5  # beyond δ, under a negative advantage
        loss, stats = rk.policy_loss(*drift_tokens(worker, fields), objective=rk.DPPO())
        metrics = step(config, worker, fields.rename_key_("old_log_probs", "rollout_log_probs"))
    assert metrics["actor/pg_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert metrics["actor/drift/dppo_masked"] == stats.n_clipped_pos_adv + stats.n_clipped_neg_adv > 0


def test_rlkernels_dppo_is_verls_dppo_with_the_papers_thresholds():
    papers = actor_config(clip_ratio_low=0.15, clip_ratio_high=0.15, clip_ratio_c=10.0)
    expected = evaluate(core_algos.get_policy_loss_fn("dppo_tv"), drifted_batch(), papers)
    for config in (actor_config(), papers):
        got = evaluate(core_algos.get_policy_loss_fn("rlkernels_dppo"), drifted_batch(), config)
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-9)


def test_the_pages_other_overrides_give_dppo_kl_anchored_on_the_sampler():
    overrides = re.search(r"## Anchor DPPO.*?```text\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
    config, batch = trainer_config(overrides.split()), drifted_batch()
    settings = config.actor_rollout_ref.actor
    clips = actor_config(**{name: settings[name] for name in settings if name.startswith("clip_ratio")})
    loss = evaluate(core_algos.get_policy_loss_fn(settings.policy_loss.loss_mode), batch, clips)[0]
    assert torch.equal(loss, rk.policy_loss(*batch.values(), objective=rk.DPPO("kl")).loss)
    assert config.algorithm.rollout_correction.bypass_mode and config.actor_rollout_ref.rollout.calculate_log_probs


def test_every_launcher_shows_its_config_before_it_starts_the_run():
    sources = [path.read_text(encoding="utf-8") for path in TRAINER.parent.rglob("*main*.py")]
    launchers = [source.partition("@hydra.main")[2] for source in sources if "run_ppo(config" in source]
    assert len(launchers) >= 3
    for main in launchers:
        assert main.index("auto_set_device(config)") < main.index("run_ppo(config")


def test_a_launcher_that_only_validates_is_checked_too():
    config = trainer_config(["actor_rollout_ref.actor.policy_loss.loss_mode=rlkernels_dppo"])
    config.actor_rollout_ref.rollout.top_k = 50
    with pytest.raises(ValueError, match="top_k=50"):
        verl.utils.config.validate_config(config=config, use_reference_policy=False, use_critic=False)


@pytest.mark.parametrize(
    "override",
    [
        "actor_rollout_ref.actor.clip_ratio=0.1",
        "actor_rollout_ref.actor.clip_ratio_low=0.1",
        "actor_rollout_ref.actor.clip_ratio_high=0.28",
        "actor_rollout_ref.actor.clip_ratio_c=5",
        "algorithm.rollout_correction.rollout_is=token",
        "algorithm.rollout_correction.rollout_rs=token_k1",
    ],
)
def test_a_setting_that_rlkernels_dppo_would_ignore_is_refused(override):
    with pytest.raises(ValueError, match=re.search(r"\w+=.*", override)[0]):
        launched("rlkernels_dppo", override)


@pytest.mark.parametrize(
    "sampler",
    [
        {"top_k": 50},
        {"top_p": 0.95},
        {"min_p": 0.05},
        {"engine_kwargs.vllm.override_generation_config.min_p": 0.05},
        {"logprobs_mode": "raw_logprobs", "temperature": 0.7},
        {"logprobs_mode": "processed_logits"},
    ],
    ids=str,
)
def test_a_sampler_of_another_distribution_is_refused_as_an_anchor(sampler):
    for run in (["rlkernels_dppo"], ["rlkernels_dppo_tv", BYPASS], ["rlkernels_bypass_mode", BYPASS]):
        with pytest.raises(ValueError, match=f"anchored on the sampler.*rollout.{next(iter(sampler))}="):
            launched(*run, **sampler)


def test_a_registered_objective_is_checked_before_any_worker_has_imported_it(tmp_path, monkeypatch):
    source = "import rlkernels.integrations.verl as v, rlkernels as rk; v.register_objective('ipo', rk.IPO())"
    (tmp_path / "registers_ipo.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(core_algos.POLICY_LOSS_REGISTRY), pytest.raises(ValueError, match="ipo is anchored"):
        launched("ipo", BYPASS, "actor_rollout_ref.model.external_lib=[registers_ipo]", top_k=50)


@pytest.mark.parametrize(
    ("run", "sampler"),
    [
        (["rlkernels_dppo_tv"], {"top_k": 50}),
        (["rlkernels_gpg", BYPASS], {"top_k": 50}),
        (["dppo_tv", BYPASS], {"top_k": 50}),
        (["rlkernels_dppo_tv", BYPASS], {"val_kwargs.top_p": 0.7, "temperature": 0.7}),
        (["rlkernels_dppo_tv", BYPASS], {"logprobs_mode": "raw_logprobs", "top_k": 0}),
    ],
    ids=["recomputed anchor", "no anchor", "verl's own loss", "validation", "raw at a temperature of 1"],
)
def test_other_runs_keep_their_anchor(run, sampler):
    assert launched(*run, **sampler).algorithm.rollout_correction.bypass_mode == (BYPASS in run)
