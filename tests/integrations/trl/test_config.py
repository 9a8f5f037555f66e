"""What construction refuses, and what it warns of."""

import dataclasses
import importlib
import inspect
import json
import math
import pickle
import sys
import warnings
from types import SimpleNamespace

import pytest
import trl
from transformers import HfArgumentParser

from rlkernels.integrations.trl.scoring import SCORING_INPUTS
from tests.integrations.trl.support import assert_close, make_trainer, micro_batch, ours, run_loss

STOCK_CONFIG = SimpleNamespace(GRPOConfig=trl.GRPOConfig, GRPOTrainer=ours.GRPOTrainer)
STOCK_TRAINER = SimpleNamespace(GRPOConfig=ours.GRPOConfig, GRPOTrainer=trl.GRPOTrainer)
DPPO = {"loss_type": "dppo_tv", "num_iterations": 2}


@pytest.mark.parametrize("host", [ours, STOCK_CONFIG], ids=["our config", "stock config"])
@pytest.mark.parametrize(
    ("name", "value", "others"),
    [
        ("loss_type", "dppo", {}),
        ("importance_sampling_level", "word", {}),
        ("vllm_importance_sampling_mode", "token", {}),
        ("temperature", 0.0, {}),
        ("beta", -0.1, {}),
        ("epsilon", math.nan, {}),
        ("epsilon_high", 0.0, {"loss_type": "cispo"}),
        ("delta", 0.0, {}),
        ("sapo_temperature_neg", 0.0, {"loss_type": "sapo"}),
        ("max_completion_length", None, {"loss_type": "dr_grpo"}),
        ("delta", 0.15, DPPO),
        ("importance_sampling_level", "sequence", DPPO),
        ("vllm_importance_sampling_mode", "token_mask", DPPO),
        ("vllm_importance_sampling_clip_max", 2.0, DPPO),
    ],
)
def test_refused_by_name(host, name, value, others):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        make_trainer(host, **{name: value}, **others)


@pytest.mark.parametrize("name", ["dppo_delta", "dppo_delta_high", "dppo_ratio_cap"])
@pytest.mark.parametrize("value", [0.0, -1.0, math.nan])
def test_dppo_bounds_must_be_positive(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be greater than 0"):
        make_trainer(ours, **{name: value})


@pytest.mark.parametrize(
    ("name", "loss_type"), [("delta", "cispo"), ("sapo_temperature_pos", "dapo"), ("vespo_k_neg", "sapo")]
)
def test_an_option_of_another_loss_warns(name, loss_type):
    with pytest.warns(UserWarning, match=f"{name} has no effect with loss_type='{loss_type}'"):
        make_trainer(ours, loss_type=loss_type, **{name: 1.7})


def test_only_an_untested_trl_version_warns(monkeypatch):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*rlkernels")
        make_trainer(ours)
    monkeypatch.setattr(trl, "__version__", "1.200.0")
    with pytest.warns(UserWarning, match=r"tested against TRL 1\.20, not 1\.200\.0"):
        make_trainer(ours)


def test_a_stock_config_stands_for_our_defaults():
    trainers = [make_trainer(host, **DPPO) for host in (STOCK_CONFIG, ours)]
    inputs = micro_batch(trainers[0])
    assert_close(*(run_loss(trainer, inputs) for trainer in trainers), tolerance=0)


@pytest.mark.parametrize(
    "setting",
    [
        {"record_dir": "run"},
        {"dppo_delta": 0.1},
        {"dppo_delta_high": 0.1},
        {"dppo_ratio_cap": None},
        {"dppo_top_k": 4},
        {"loss_type": "dppo_kl"},
    ],
    ids=str,
)
def test_the_stock_trainer_refuses_our_settings(setting):
    [name] = setting
    with pytest.raises(ValueError, match=f"^trl.*GRPOTrainer does not know {name}.*from rlkernels.integrations.trl"):
        make_trainer(STOCK_TRAINER, **setting)


def test_the_stock_trainer_takes_our_config_without_them():
    assert type(make_trainer(STOCK_TRAINER).args) is ours.GRPOConfig


def test_the_stock_trainer_refuses_a_config_that_ours_has_read():
    ours_first = make_trainer(ours, dppo_delta=0.1)
    reused = SimpleNamespace(GRPOConfig=lambda **_: ours_first.args, GRPOTrainer=trl.GRPOTrainer)
    with pytest.raises(ValueError, match="does not know dppo_delta"):
        make_trainer(reused)


def test_every_input_that_trl_scores_with_is_passed_on():
    parameters = inspect.signature(trl.GRPOTrainer._get_per_token_logps_and_entropies).parameters
    optional = {name for name, parameter in parameters.items() if parameter.default is None}
    assert optional - {"batch_size"} == set(SCORING_INPUTS)


def test_a_script_may_ask_for_the_log_level(tmp_path):
    configs = (host.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, loss_type="dppo_tv") for host in (trl, ours))
    assert len({config.get_process_log_level() for config in configs}) == 1


@pytest.mark.parametrize(
    "setting",
    [{"record_dir": True}, {"savings": "no"}, {"dppo_top_k": 0}, {"dppo_delta": "0.1"}, {"dppo_ratio_cap": 1e39}],
    ids=str,
)
def test_absurd_settings_are_named(setting):
    [name] = setting
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        make_trainer(ours, **setting)


def test_a_users_subclass_of_the_stock_config_can_hold_our_settings():
    @dataclasses.dataclass
    class Config(trl.GRPOConfig):
        dppo_delta: float = 0.01

    own_config = SimpleNamespace(GRPOConfig=Config, GRPOTrainer=ours.GRPOTrainer)
    trainers = make_trainer(own_config, **DPPO), make_trainer(ours, dppo_delta=0.01, **DPPO), make_trainer(ours, **DPPO)
    inputs = micro_batch(trainers[0])
    actual, expected, with_default = (run_loss(trainer, inputs)[0] for trainer in trainers)
    assert actual == expected != with_default


def test_the_command_line_sets_our_options(tmp_path):
    line = f"--output_dir {tmp_path} --use_cpu --bf16 false --loss_type dppo_kl --dppo_delta 0.1 --record_dir run"
    (args,) = HfArgumentParser(ours.GRPOConfig).parse_args_into_dataclasses(line.split())
    assert (args.loss_type, args.dppo_delta, args.dppo_ratio_cap, args.record_dir) == ("dppo_kl", 0.1, 10.0, "run")


def test_settings_with_a_path_can_be_written_as_json(tmp_path):
    args = ours.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, record_dir=tmp_path)
    assert json.loads(args.to_json_string())["record_dir"] == str(tmp_path)


@pytest.mark.parametrize(
    ("module", "name"), [("config", "GRPOConfig"), ("rloo", "RLOOConfig"), ("async_config", "AsyncGRPOConfig")]
)
def test_a_saved_config_loads_from_its_module(module, name, tmp_path):
    saved = pickle.dumps(getattr(ours, name)(str(tmp_path), use_cpu=True, bf16=False, record_dir="run"), protocol=2)
    assert f"rlkernels.integrations.trl.{module}\n{name}\n".encode() in saved
    assert pickle.loads(saved).record_dir == "run"


def test_the_trainer_shows_trls_signature():
    assert inspect.signature(ours.GRPOTrainer) == inspect.signature(trl.GRPOTrainer)


@pytest.mark.parametrize("fault", ["missing", "too old"])
def test_an_unusable_trl_names_the_extra(monkeypatch, fault):
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "trl", None)
    else:
        monkeypatch.setattr(trl, "__version__", "1.9.2")
    monkeypatch.delitem(sys.modules, "rlkernels.integrations.trl")
    with pytest.raises(ImportError, match=r"^[^\n]*pip install '\.\[trl\]' in a clone of rlkernels$"):
        importlib.import_module("rlkernels.integrations.trl")
