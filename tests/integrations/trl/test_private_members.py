"""The private members of TRL and Transformers that we read, write or override. Check each when TRL changes."""

import ast
import inspect
from pathlib import Path

import pytest
import transformers
import trl

from tests.integrations.trl.support import ours

OF_BOTH = {
    *("_buffered_inputs", "_calculate_rewards", "_compute_loss", "_generate", "_generate_and_score_completions"),
    *("_get_per_token_logps_and_entropies", "_metrics", "_prepare_inputs", "_step", "_tokenizer"),
    *("_current_train_step_time", "_generate_single_turn"),
}
RELIED_ON = {
    transformers.Trainer: {"_defer_fsdp_gradient_reduction", "_maybe_log_save_evaluate", "_prepare_inputs"},
    trl.GRPOTrainer: {*OF_BOTH, "_entropy_bonus_enabled", "_entropy_window_stats", "_last_world_entropy"},
    trl.RLOOTrainer: OF_BOTH,
    trl.DistillationTrainer: {
        *("_current_train_step_time", "_generate_single_turn", "_metrics", "_multi_teacher", "_prepare_inputs", "_step")
    },
    trl.AsyncGRPOTrainer: {"_metrics", "_rollout_dataset", "_step_forward_s"},
    trl.trainer.async_grpo_trainer.AsyncRolloutWorker: {"_loop_kwargs"},
}


def private_members(source):
    """Its methods, and the attributes that it touches on anything."""
    nodes = list(ast.walk(ast.parse(source)))
    methods = {each.name for node in nodes if isinstance(node, ast.ClassDef) for each in node.body if is_method(each)}
    names = methods | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def is_method(node):
    return isinstance(node, ast.FunctionDef)


@pytest.fixture(scope="module")
def theirs():
    return {owner: private_members(inspect.getsource(owner)) for owner in RELIED_ON}


def test_each_is_still_there(theirs):
    assert {owner: names - theirs[owner] for owner, names in RELIED_ON.items() if names - theirs[owner]} == {}


def test_we_touch_no_other(theirs):
    """This also finds a member of ours that has the name of one of theirs by accident."""
    touched = set().union(*(private_members(path.read_text()) for path in Path(ours.__file__).parent.glob("*.py")))
    assert touched & set().union(*theirs.values()) == set().union(*RELIED_ON.values())


@pytest.mark.parametrize("trainer", [trl.GRPOTrainer, trl.RLOOTrainer, trl.AsyncGRPOTrainer])
def test_the_constructor_looks_up_the_names_that_we_replace_while_it_runs(trainer):
    assert {"add_fused_lm_head"} <= set(inspect.unwrap(trainer.__init__).__code__.co_names)
    assert trainer is trl.AsyncGRPOTrainer or "BaseTunerLayer" in inspect.unwrap(trainer.__init__).__code__.co_names
