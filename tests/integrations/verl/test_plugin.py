"""The entry point, in processes that import verl and nothing of ours."""

import ipaddress
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rlkernels.diagnostics import analyze_drift

MODES = ("vanilla", "dppo_tv", "dppo_kl", "gspo", "cispo", "sapo", "dro", "gpg")
MODES += ("clip_cov", "kl_cov", "geo_mean", "bypass_mode")
OUR_MODES = [f"rlkernels_{mode}" for mode in ("dppo", *MODES)]
PRINT_OUR_MODES = """
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY
print(*(name for name in POLICY_LOSS_REGISTRY if name.startswith("rlkernels")))
"""
PRINT_HOME_OF_GAE = """
from verl.trainer.ppo.core_algos import compute_gae_advantage_return
print(compute_gae_advantage_return.__module__)
"""
PRINT_BYPASS_MODE = """
from verl.utils.device import auto_set_device
from tests.integrations.verl.inputs import trainer_config
auto_set_device(config := trainer_config(["actor_rollout_ref.actor.policy_loss.loss_mode=rlkernels_dppo"]))
print(config.algorithm.rollout_correction.bypass_mode)
"""


def python(*arguments, **environment):
    root = Path(__file__).parents[3]
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_importing_verl_registers_the_losses_settles_the_anchor_and_loads_the_module_for_gae():
    program = PRINT_OUR_MODES + PRINT_HOME_OF_GAE + PRINT_BYPASS_MODE
    result = python("-c", program, VERL_USE_EXTERNAL_MODULES="rlkernels.integrations.verl.fused_gae")
    assert result.stdout.split() == [*OUR_MODES, "rlkernels.integrations.verl._patches", "True"]
    assert "rlkernels" not in result.stderr


def test_a_failure_to_register_is_shown_though_verl_swallows_it():
    result = python("-c", "from rlkernels.integrations.verl import _losses; del _losses.LOSSES" + PRINT_OUR_MODES)
    assert result.stdout.split() == []
    assert "could not be registered with verl" in result.stderr and "ImportError" in result.stderr


@pytest.mark.slow
def test_external_modules_can_load_the_losses_and_the_swap_while_verl_starts(tmp_path):
    (tmp_path / "swap.py").write_text("from rlkernels.integrations.verl import *; use_fused_logprobs()")
    script = f"""import sys; sys.path.append({str(tmp_path)!r}){PRINT_OUR_MODES}
from verl.workers.engine.fsdp.transformer_impl import logprobs_from_logits
print(logprobs_from_logits.__module__)
"""
    modules = "rlkernels.integrations.verl.plugin,swap"
    result = python("-c", script, VERL_USE_EXTERNAL_MODULES=modules, VERL_USE_EXTERNAL_PLUGINS="none")
    *modes, owner = result.stdout.split()
    assert modes == OUR_MODES and owner.startswith("rlkernels.")


def test_the_integrations_do_not_import_their_hosts():
    imports = "import sys, rlkernels.integrations.tinker, rlkernels.integrations.verl"
    assert python("-c", imports + "; print(*{'ray', 'tinker', 'verl'} & set(sys.modules))").stdout.split() == []


def in_a_ray_worker(task, folder):
    python("-m", "tests.integrations.verl.ray_cluster", task, folder / "report.json")
    report = json.loads((folder / "report.json").read_text())
    assert report["pid"] != report["driver_pid"] and not report["preloaded"]
    assert report["nodes"] == ["127.0.0.1"] and report["addresses"]
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in report["addresses"])
    return report


def test_the_losses_resolve_and_run_in_a_ray_worker(tmp_path):
    losses = in_a_ray_worker("compare_losses", tmp_path)["losses"]
    assert tuple(losses) == MODES
    for results in losses.values():
        assert results["ours"] == pytest.approx(results["verl"], rel=1e-5)


@pytest.mark.slow
def test_settings_alone_bring_the_engine_and_its_recording_into_a_ray_worker(tmp_path):
    report = in_a_ray_worker("compare_engines", tmp_path)
    assert report["metrics"]["drift/n_loss_tokens"] == analyze_drift(tmp_path / "run")["pooled"]["epoch1_n_loss_tokens"]
