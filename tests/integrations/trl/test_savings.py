"""The work that the trainers leave out, counted in the model. Other tests show that their results stay stock TRL's."""

import logging
from types import SimpleNamespace

import pytest
import torch
import trl
from torch.utils.flop_counter import FlopCounterMode
from transformers import TrainerCallback

from tests.integrations.trl.support import (
    EOS,
    HOSTS,
    MIXTURE,
    VOCAB,
    assert_close,
    assert_same_history,
    make_trainer,
    micro_batch,
    ours,
    saved_model,
    scores,
)

PROMPT, COMPLETION = 12, 4
GROUP = PROMPT + 4 * (COMPLETION - 1)  # its distinct tokens; nothing reads a rollout's last
STEP = 16 * (PROMPT + COMPLETION)
REWARDS = [0.0] * 4 + [0.0, 0.25, 1.0, 2.0] * 3


def four_groups(host=ours, model=None, size=1, **config):
    """No two prompts, and no two completions of a prompt, start alike. The first group has no advantage."""
    settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 16 // size, "max_steps": 1}
    settings |= {"num_generations": 4, "pad_to_multiple_of": None, "beta": 0.0, "shuffle_dataset": False}
    prompts = [f"w{2 + group} " * PROMPT for group in range(4)]
    trainer = make_trainer(host, model, prompts=prompts, reward_funcs=lambda **_: REWARDS, **settings | config)
    completions = [[2 + row % 4, 7, 8, EOS] for row in range(16)]
    is_rloo = isinstance(trainer, trl.RLOOTrainer)
    trainer._generate_single_turn = lambda *_, **__: completions if is_rloo else (completions, None, None)
    return trainer


def work(*arguments, **config):
    """Each step's tokens without a graph and with one."""
    trainer = four_groups(*arguments, **config)
    trainer.train()
    lines = [line for line in trainer.state.log_history if "grad_norm" in line]
    return [
        (line["work/tokens_run"] - line["work/tokens_with_gradient"], line["work/tokens_with_gradient"])
        for line in lines
    ]


@pytest.mark.parametrize("size", [1, 2, 8])
@pytest.mark.parametrize("algorithm", ["GRPO", "RLOO"])
def test_each_distinct_token_runs_once_and_zero_advantages_get_no_graph(algorithm, size):
    assert work(algorithm=algorithm, size=size) == [(GROUP, 3 * GROUP)]


def test_so_it_is_in_a_hybrid_model():
    heads = {f"linear_{name}": 4 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
    model = saved_model("qwen3_5_text", num_hidden_layers=2, full_attention_interval=2, **heads)
    assert work(model=model, size=2, gradient_checkpointing=True) == [(GROUP, 3 * GROUP)]


@pytest.mark.parametrize("config", [{"loss_type": "bnpo"}, {"off_policy_mask_threshold": 1.0}, {"loss_type": "vespo"}])
def test_so_it_is_with_any_loss(config):
    assert work(size=2, **config) == [(GROUP, 3 * GROUP)]


@pytest.mark.parametrize(("config", "budget"), [({}, 16), ({"size": 2}, 32), ({"token_budget": 50}, 50)])
def test_the_log_counts_what_the_model_ran_and_no_call_exceeds_the_budget(config, budget):
    class Watches(TrainerCallback):
        def on_step_begin(self, *_, **__):
            calls.clear()  # the first step also checks the model

    trainer, calls = four_groups(max_steps=2, **config), []
    trainer.add_callback(Watches())
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: calls.append(ids[0].numel()))
    trainer.train()
    line = trainer.state.log_history[1]
    assert (line["work/tokens_given"], line["work/tokens_run"], line["work/calls"]) == (STEP, sum(calls), len(calls))
    assert budget / 2 < max(calls) <= budget


def test_the_reference_shares_prompts_too():
    assert work(beta=0.1) == [(4 * GROUP, 4 * GROUP)]


@pytest.mark.parametrize("algorithm", ["GRPO", "RLOO"])
def test_the_first_update_gives_the_old_logprobs(algorithm):
    assert work(algorithm=algorithm, num_iterations=2, max_steps=2) == [(GROUP, 3 * GROUP)] * 2


def test_only_the_rollouts_of_later_steps_get_a_pass_for_the_old_logprobs():
    trainer = four_groups(gradient_accumulation_steps=4, steps_per_generation=16, max_steps=2)
    trainer.train()
    assert [line["work/tokens_given"] for line in trainer.state.log_history[:2]] == [STEP, STEP / 4]


def test_rloos_penalty_needs_the_old_logprobs_before_the_update():
    ((without_graph, with_graph),) = work(algorithm="RLOO", beta=0.1)
    assert without_graph + with_graph == 3 * 4 * GROUP


def test_two_passes_over_a_generation_in_one_step_run_once():
    assert work(steps_per_generation=16, num_iterations=2, gradient_accumulation_steps=32) == [(GROUP, 3 * GROUP)]


@pytest.mark.parametrize("algorithm", ["GRPO", "RLOO"])
def test_score_all_false_keeps_the_gradient_and_leaves_idle_rollouts_out_of_the_metrics(algorithm):
    config = {"algorithm": algorithm, "size": 2, "num_iterations": 2, "max_steps": 2, "epsilon": 0.01}
    runs = []
    for host, own in zip(HOSTS, ({}, {"score_all": False}), strict=True):
        runs.append(four_groups(host, **config, **own))
        runs[-1].train()
    stock, run = runs
    assert_close(run.model.state_dict(), stock.model.state_dict())
    for line, expected in zip(run.state.log_history[:2], stock.state.log_history, strict=False):
        assert line["loss"] == pytest.approx(expected["loss"], abs=1e-5)
        assert (line["work/tokens_run"], line["drift/n_loss_tokens"]) == (3 * GROUP, 12 * COMPLETION)
        assert line["entropy"] == pytest.approx(expected["entropy"], rel=0.1)
    assert line["clip_ratio/region_mean"] > expected["clip_ratio/region_mean"] > 0


@pytest.mark.parametrize(
    ("size", "config", "expected"),
    [
        (1, {"router_aux_loss_coef": 0.5}, (0, 4 * (GROUP + 4))),  # the routers see a rollout's last token too
        (2, {"router_aux_loss_coef": 0.5}, (4 * (GROUP + 4), 4 * (GROUP + 4))),
        (2, {"router_aux_loss_coef": 0.5, "algorithm": "RLOO"}, (4 * (GROUP + 4), 4 * (GROUP + 4))),
        (2, {"router_aux_loss_coef": 0.0, "top_entropy_quantile": 0.45}, (5 * GROUP, 3 * GROUP)),
    ],
    ids=str,
)
def test_a_loss_over_a_whole_micro_batch_stays_stock_trls_and_still_shares(size, config, expected):
    runs = []
    for host in HOSTS:
        runs.append(four_groups(host, saved_model("mixtral", **MIXTURE), size, **config))
        runs[-1].train()
    stock, run = runs
    assert_close(run.model.state_dict(), stock.model.state_dict())
    assert_same_history(run.state.log_history, stock.state.log_history)
    line = run.state.log_history[0]
    assert (line["work/tokens_run"], line["work/tokens_with_gradient"]) == (sum(expected), expected[1])


def test_a_pass_ahead_of_the_update_is_made_only_if_it_pays(caplog):
    with caplog.at_level(logging.WARNING, "rlkernels.integrations.trl"):
        ((without_graph, with_graph),) = work(size=16, top_entropy_quantile=0.5)
    assert without_graph + with_graph == 4 * GROUP and "top_entropy_quantile would need a forward" in caplog.text


def test_a_model_that_stays_padded_runs_no_more_tokens_than_in_stock_trl():
    ((without_graph, with_graph),) = work(ours, saved_model("bloom"), size=2)
    assert without_graph + with_graph <= STEP and with_graph <= 3 * STEP / 4


def test_one_setting_turns_the_savings_off():
    assert work(size=4, savings=False, num_iterations=2) == [(STEP, STEP)]


class OwnLoss(ours.GRPOTrainer):
    def compute_loss(self, *arguments, **keywords):
        return super().compute_loss(*arguments, **keywords)


class ReadsOldLogprobs(ours.GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        assert (batch["old_per_token_logps"] < 0).all()
        return batch


def test_a_subclass_gets_what_it_may_rely_on(caplog):
    def host(trainer_class):
        return SimpleNamespace(GRPOConfig=ours.GRPOConfig, GRPOTrainer=trainer_class)

    assert work(host(ReadsOldLogprobs), num_iterations=2) == [(5 * GROUP, 3 * GROUP)]
    with caplog.at_level(logging.WARNING, "rlkernels.integrations.trl"):
        assert work(host(OwnLoss))[0][1] >= 12 * (PROMPT + COMPLETION - 1)
    assert caplog.text.count("run one by one") == 1 and "OwnLoss overrides compute_loss" in caplog.text


def test_a_callback_that_generates_and_scores_gets_real_logprobs():
    trainer = four_groups(num_iterations=2)
    trainer.model.train()
    trainer._generate(["w2"] * 16)
    assert scores(trainer, micro_batch(make_trainer(trl)))[0].min() < 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"token_budget": 0}, "token_budget must be"),
        ({"token_budget": 64, "savings": False}, "token_budget does not apply with savings=False"),
        ({"score_all": False, "savings": False, "algorithm": "RLOO"}, "score_all does not apply with savings=False"),
        ({"score_all": False, "top_entropy_quantile": 0.5}, "because top_entropy_quantile reads every"),
        ({"score_all": False, "use_adaptive_entropy": True}, "because use_adaptive_entropy reads every"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(ours, **config)


def test_trls_own_trainer_refuses_these_settings():
    with pytest.raises(ValueError, match="does not know token_budget, score_all"):
        make_trainer(
            SimpleNamespace(GRPOConfig=ours.GRPOConfig, GRPOTrainer=trl.GRPOTrainer), token_budget=9, score_all=False
        )


def test_candidates_cost_the_head_no_product_with_the_whole_vocabulary():
    inputs, flops = micro_batch(make_trainer(ours), support=True), []
    for vocab_size in (VOCAB, 100 * VOCAB):
        trainer = make_trainer(ours, saved_model(vocab_size=vocab_size))
        scores(trainer, inputs, compute_entropy=False)  # the model's checks
        with FlopCounterMode(display=False) as counter:
            scores(trainer, inputs, compute_entropy=False)
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1] > 0


def test_candidates_give_stock_logprobs_with_and_without_the_entropy():
    stock, trainer = (make_trainer(host, temperature=0.8) for host in HOSTS)
    inputs = micro_batch(stock, support=True)
    expected = scores(stock, inputs)
    assert_close(scores(trainer, inputs), expected)
    with torch.no_grad():
        assert_close(scores(trainer, inputs, compute_entropy=False)[0], expected[0])
