"""The work that the trainer leaves out, counted in the model. Other tests show that its results stay stock TRL's."""

from types import SimpleNamespace

import pytest
import torch
import trl
from torch.utils.flop_counter import FlopCounterMode

from rlkernels.integrations.trl.savings import _by_prompt
from tests.integrations.trl.support import (
    EOS,
    HOSTS,
    STOCK_LOSSES,
    VOCAB,
    assert_close,
    assert_same_history,
    make_trainer,
    micro_batch,
    ours,
    run_loss,
    saved_model,
    scores,
    scripted_rollouts,
)

PROMPT, COMPLETION = 6, 4
GROUPS = {"gradient_accumulation_steps": 4, "num_generations": 4, "rollout_func": scripted_rollouts}


def four_groups(prompts, trainer):
    """No two prompts, and no two completions of a prompt, start alike."""
    return {
        "prompt_ids": [[2 + row // 4] * PROMPT for row in range(16)],
        "completion_ids": [[2 + row % 4, 7, 8, EOS] for row in range(16)],
        "logprobs": None,
    }


def tokens_run(**config):
    """The tokens of one step without a graph and with one, where the first group has no advantage."""
    rewards = [0.0] * 4 + [0.0, 0.25, 1.0, 2.0] * 3
    settings = GROUPS | {"rollout_func": four_groups, "reward_funcs": lambda **_: rewards, "max_steps": 1}
    trainer = make_trainer(ours, **settings | config)
    counts = [0, 0]

    def count(_, inputs):
        counts[torch.is_grad_enabled()] += inputs[0].numel()

    for model in filter(None, (trainer.model, trainer.ref_model)):
        # A model's first batch also pays for its checks.
        model.train(model is trainer.model)
        with torch.no_grad():
            trainer._get_per_token_logps_and_entropies(model, torch.full((2, 3), 2), torch.ones(2, 3), 1)
        model.get_input_embeddings().register_forward_pre_hook(count)
    trainer.train()
    return counts


def test_each_distinct_token_runs_once_and_zero_advantages_get_no_graph():
    group, idle = PROMPT + 4 * (COMPLETION - 1), 2  # a micro-batch with no gradient still needs a backward
    assert tokens_run() == [group, 3 * group + idle]
    assert tokens_run(off_policy_mask_threshold=1.0) == [group, 3 * group + idle]


def test_the_old_and_the_reference_logprobs_share_prompts_too():
    step = 4 * (PROMPT + 4 * (COMPLETION - 1))
    assert tokens_run(beta=0.1, num_iterations=2) == [2 * step, step]


def test_one_setting_turns_the_savings_off():
    step = 16 * (PROMPT + COMPLETION)
    assert tokens_run(savings=False, num_iterations=2) == [step, step]


def products(trainer, work):
    """With the whole vocabulary, in units of one product of one row. Two heads differ in nothing else."""
    flops = []
    for vocab_size in (VOCAB, 1000 * VOCAB):
        each = trainer(saved_model(vocab_size=vocab_size))
        work(each)  # the model's checks
        with FlopCounterMode(display=False) as counter:
            work(each)
        flops.append(counter.get_total_flops())
    return (flops[1] - flops[0]) / (2 * 16 * 999 * VOCAB)


@pytest.mark.parametrize(
    ("config", "has_old"),
    [
        *(({"loss_type": name, "epsilon_high": 1.5}, False) for name in STOCK_LOSSES),
        *(({"loss_type": name}, True) for name in ("grpo", "cispo", "sapo")),
        ({"loss_type": "dppo_tv"}, False),
        ({"importance_sampling_level": "sequence"}, True),
        ({"beta": 0.1, "entropy_coef": 0.1}, False),
        ({"vllm_importance_sampling_mode": "sequence_mask"}, False),
        ({"vllm_importance_sampling_mode": "token_truncate"}, True),
    ],
    ids=str,
)
def test_the_loss_is_handed_to_the_head(config, has_old, monkeypatch):
    trainer = make_trainer(ours, **config)
    trainer.use_vllm = "vllm_importance_sampling_mode" in config
    inputs = micro_batch(trainer)
    inputs["sampling_per_token_logps"].nan_to_num_(-1.0)
    if not has_old:
        del inputs["old_per_token_logps"]
    trainer.args.savings = False
    expected = run_loss(trainer, inputs)
    trainer.args.savings = True
    monkeypatch.delattr("rlkernels.integrations.trl.micro_batch.score")
    assert_close(run_loss(trainer, inputs), expected)


def test_a_row_costs_the_head_three_products_and_candidates_cost_it_none():
    inputs = micro_batch(make_trainer(ours), support=True)
    plain = {name: value for name, value in inputs.items() if name != "sampling_mask" and "logps" not in name}
    live = inputs["completion_mask"].sum(1)

    def old_logprobs(trainer):
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        arguments = ids, torch.ones_like(ids), inputs["completion_ids"].shape[1]
        trainer._get_per_token_logps_and_entropies(trainer.model, *arguments, sampling_mask=inputs["sampling_mask"])

    def trainer(model):
        return make_trainer(ours, model)

    assert products(trainer, lambda each: run_loss(each, plain)) == live.sum() + 2 * live[[0, 1, 4, 5]].sum()
    assert products(trainer, old_logprobs) == 0


def test_candidates_give_stock_logprobs_with_and_without_the_entropy():
    stock, trainer = (make_trainer(host, temperature=0.8) for host in HOSTS)
    inputs = micro_batch(stock, support=True)
    expected = scores(stock, inputs)
    assert_close(scores(trainer, inputs), expected)
    assert_close(scores(trainer, inputs, compute_entropy=False)[0], expected[0])


@pytest.mark.parametrize(
    ("config", "is_regrouped"),
    [
        ({"num_iterations": 2, "beta": 0.1}, True),
        ({"loss_type": "grpo", "steps_per_generation": 6, "num_iterations": 2, "pad_to_multiple_of": 4}, True),
        ({"loss_type": "vespo", "steps_per_generation": 3, "max_steps": -1, "num_train_epochs": 2}, True),
        ({"loss_type": "bnpo"}, False),
        ({"entropy_coef": 0.1}, False),
        ({"top_entropy_quantile": 0.5}, False),
        ({"savings": False}, False),
    ],
    ids=str,
)
def test_regrouping_keeps_stock_weights_and_logs(config, is_regrouped, monkeypatch):
    def watched(trainer, model, inputs, **keywords):
        seen.append(len(inputs["prompt_ids"].unique(dim=0)))
        return compute_loss(trainer, model, inputs, **keywords)

    compute_loss = trl.GRPOTrainer.compute_loss
    monkeypatch.setattr(trl.GRPOTrainer, "compute_loss", watched)
    prompts = [f"w{2 + index} w{3 + index}" for index in range(9)]
    runs = []
    for host in HOSTS:
        settings = {name: value for name, value in config.items() if host is ours or name != "savings"}
        trainer, seen = make_trainer(host, prompts=prompts, **GROUPS | {"max_steps": 3} | settings), []
        trainer.train()
        runs.append(SimpleNamespace(weights=trainer.model.state_dict(), log=trainer.state.log_history, prompts=seen))
    stock, run = runs
    assert_close(run.weights, stock.weights)
    assert_same_history(run.log, stock.log)
    assert sum(run.prompts) < sum(stock.prompts) if is_regrouped else run.prompts == stock.prompts


def test_the_micro_batch_with_the_most_to_differentiate_comes_first(monkeypatch):
    def watched(trainer, model, inputs, **keywords):
        seen.append(int(inputs["advantages"].count_nonzero()))
        return compute_loss(trainer, model, inputs, **keywords)

    seen, compute_loss = [], trl.GRPOTrainer.compute_loss
    monkeypatch.setattr(trl.GRPOTrainer, "compute_loss", watched)
    rewards = [0.0] * 4 + [0.0, 1.0, 1.0, 2.0] + [0.0] * 4 + [0.0, 0.25, 1.0, 2.0]
    tokens_run(reward_funcs=lambda **_: rewards)
    assert seen == [4, 2, 0, 0]


def test_groups_are_packed_whole_where_they_fit():
    prompts = torch.tensor([0, 1, 2, 3, 4, 0, 1, 2, 0, 1, 2, 4])[:, None]
    order = _by_prompt(prompts, torch.arange(12)[:, None], 6)
    assert sorted(order.tolist()) == list(range(12))
    first, second = (set(prompts[part].flatten().tolist()) for part in order.split(6))
    assert not first & second
