"""The page's overrides for anchoring DPPO on the sampler, through the steps of both of verl's trainers."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import verl
from verl import DataProto
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.trainer.ppo.rollout_corr_helper import apply_bypass_mode
from verl.utils import tensordict_utils
from verl.utils.metric import reduce_metrics

import rlkernels as rk
from tests.integrations.verl.inputs import trainer_config
from tests.integrations.verl.updates import DPPO, actor, drift_tokens, rollouts
from tests.integrations.verl.worker import as_v1_sends, on_the_cpu
from tests.models.support import tiny_model

TRAINER = Path(verl.__file__).parent / "trainer"
PAGE = Path(__file__).parents[3] / "docs" / "verl.md"


def documented_config():
    overrides = re.search(r"## Anchor DPPO.*?```text\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
    return trainer_config([*overrides.split(), "actor_rollout_ref.actor.ppo_mini_batch_size=8"])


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
    namespace = vars(verl.trainer.ppo.ray_trainer) | {"tq": queue, "KVBatchMeta": object}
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


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("step", [v1_step, legacy_step])
def test_the_documented_overrides_anchor_dppo_on_the_sampler(step, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    config, fields = documented_config(), rollouts()
    with on_the_cpu():
        worker = actor(tmp_path, True, config.actor_rollout_ref.actor.policy_loss.loss_mode)
        loss, stats = rk.policy_loss(*drift_tokens(worker, fields), objective=DPPO)
        metrics = step(config, worker, fields.rename_key_("old_log_probs", "rollout_log_probs"))
    assert metrics["actor/pg_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert metrics["actor/drift/dppo_masked"] == stats.n_clipped_pos_adv + stats.n_clipped_neg_adv > 0
