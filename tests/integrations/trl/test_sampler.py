"""Rollouts that do not line up, and samplers that reshape the model's distribution."""

import re
import warnings
from types import SimpleNamespace

import pytest
import torch
import trl

import rlkernels as rk
from tests.integrations.trl.support import EOS, make_trainer, ours

DPPO = {"loss_type": "dppo_tv", "max_steps": 1}


@torch.no_grad()
def sample(model, prompt_ids, top_k):
    """Four tokens for each prompt, with the log-probs and the candidates of a top-k sampler."""
    names, rollouts = ("completion_ids", "logprobs", "sampling_mask", "tables"), []
    for prompt in prompt_ids:
        steps = []
        for _ in range(4):
            logits, ids = model(torch.tensor([prompt + [step[0] for step in steps]])).logits[0, -1].topk(top_k)
            token = ids[logits.softmax(0).multinomial(1)].item()
            table = dict(zip(ids.tolist(), logits.log_softmax(0).tolist(), strict=True))
            steps.append((token, table[token], list(table), table))
        rollouts.append([list(column) for column in zip(*steps, strict=True)])
    return {"prompt_ids": prompt_ids, **dict(zip(names, map(list, zip(*rollouts, strict=True)), strict=True))}


def top_k_rollouts(top_k=2, **replaced):
    def rollout_func(prompts, trainer):
        return sample(trainer.model, trainer.processing_class(prompts)["input_ids"], top_k) | replaced

    return rollout_func


@pytest.fixture
def vllm(monkeypatch):
    """Stands in for TRL's client of vLLM, and as that one does gives candidates only if it was built to."""
    server = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}

    class Engine:
        vllm_client = SimpleNamespace(get_server_info=lambda: {"model_config": server})

        def __init__(self, model, top_k, logprobs, return_sampling_mask, **_):
            self.logprobs = logprobs
            self.model, self.top_k, self.return_sampling_mask = model, top_k or 24, return_sampling_mask

        def sync_weights(self):
            pass

        def generate(self, prompts, **_):
            """As in vLLM, the most likely tokens and the sampled one come in the order of their ranks."""
            _, tokens, _, candidates, tables = sample(self.model, prompts, self.top_k).values()
            ids = [
                [
                    [x for x in ranked if x == token or x in ranked[: self.logprobs]]
                    for token, ranked in zip(*row, strict=True)
                ]
                for row in zip(tokens, candidates, strict=True)
            ]
            logprobs = [
                [[table[x] for x in kept] for kept, table in zip(*row, strict=True)]
                for row in zip(ids, tables, strict=True)
            ]
            return prompts, tokens, logprobs, ids, candidates if self.return_sampling_mask else None

    monkeypatch.setattr(trl.trainer.grpo_trainer, "VLLMGeneration", Engine)
    monkeypatch.setattr(trl.trainer.grpo_trainer, "is_vllm_available", lambda **_: True)
    return server


def train(**config):
    """The first line of the log, and the warnings about the sampler."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = make_trainer(ours, **DPPO | config)
        trainer.train()
    return trainer.state.log_history[0], [str(each.message) for each in caught if "drift/" in str(each.message)]


def assert_no_drift(line, messages):
    assert line["drift/policy_drift_abs_p_max"] < 1e-5 and line["drift/dppo_masked"] == 0 and messages == []


def test_a_rollout_func_can_give_its_candidates():
    assert_no_drift(*train(top_k=2, rollout_func=top_k_rollouts()))


def test_an_environments_token_needs_no_candidates():
    def rollout_func(*given):
        rollouts = top_k_rollouts(env_mask=[[0, 1, 1, 1]] * 4)(*given)
        for candidates in rollouts["sampling_mask"]:
            candidates[0] = []
        return rollouts

    assert_no_drift(*train(top_k=2, rollout_func=rollout_func))


@pytest.mark.parametrize("mode", ["colocate", "server"])
@pytest.mark.parametrize("correction", [False, True])
def test_dppo_asks_vllm_for_candidates(vllm, mode, correction):
    line, messages = train(use_vllm=True, vllm_mode=mode, top_k=2, vllm_importance_sampling_correction=correction)
    assert_no_drift(line, messages)
    assert ("sampling/sampling_logp_difference/max" in line) == correction


@pytest.mark.parametrize(
    ("config", "got"),
    [
        ({"top_p": 0.9}, "top_k=0"),
        ({"min_p": 0.1, "vllm_mode": "server"}, "top_k=0"),
        ({"top_p": 0.9, "top_k": -1}, "top_k=-1"),
        ({"top_k": 2, "generation_kwargs": {"top_k": 0}}, "generation_kwargs['top_k']=0"),
    ],
    ids=str,
)
def test_candidates_without_a_top_k_are_refused_before_vllm_rejects_them(vllm, config, got):
    with pytest.raises(ValueError, match=f"needs a top_k above 0.*got {re.escape(got)}"):
        make_trainer(ours, **DPPO, use_vllm=True, vllm_importance_sampling_correction=False, **config)


def test_a_top_k_in_generation_kwargs_bounds_the_candidates(vllm):
    config = {"top_p": 0.9, "generation_kwargs": {"top_k": 2}, "vllm_importance_sampling_correction": False}
    assert make_trainer(ours, **DPPO, use_vllm=True, **config).vllm_generation.return_sampling_mask


@pytest.mark.parametrize("top_k", [0, 5])
def test_top_k_dppo_gets_its_tokens_from_vllm(vllm, top_k):
    """At a bound near 0 any fault in a rival's log-prob would mask tokens; after an update most that may be are."""
    trainer = make_trainer(
        ours,
        loss_type="dppo_tv",
        dppo_delta=1e-4,
        dppo_top_k=3,
        use_vllm=True,
        top_k=top_k,
        num_iterations=2,
        max_steps=2,
    )
    trainer.train()
    first, second = trainer.state.log_history[:2]
    assert (
        first["drift/policy_drift_abs_p_max"] < 1e-5 and first["drift/dppo_masked"] == 0 < second["drift/dppo_masked"]
    )
    top_ids = trainer._buffered_inputs[0]["top_ids"]
    assert top_ids.shape[-1] == 3 and (top_ids >= 0).all()


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"top_k": 2}, "top_k=2"),
        ({"top_p": 0.9, "min_p": 0.1}, "top_p=0.9, min_p=0.1"),
        ({"repetition_penalty": 1.2}, "repetition_penalty=1.2"),
        ({"top_k": 2, "generation_kwargs": {"top_k": 0, "temperature": 0.5}}, "generation_kwargs['temperature']"),
        ({"generation_kwargs": {"suppress_tokens": [3], "num_beams": 1}}, "generation_kwargs['suppress_tokens']"),
    ],
    ids=str,
)
def test_without_candidates_dppo_is_refused_and_trls_loss_gets_one_warning(config, named):
    config = {"rollout_func": top_k_rollouts(sampling_mask=None), "max_steps": 2, **config}
    with pytest.raises(ValueError, match=f"reshaped by {re.escape(named)}, which.*The loss is anchored on it"):
        train(**config)
    (message,) = train(loss_type="dapo", **config)[1]
    assert f"reshaped by {named}, which" in message


def test_an_objective_is_refused_where_the_sampler_is_its_anchor(vllm):
    vllm["return_sampling_mask"] = False
    config = {"loss_type": "dapo", "objective": rk.IPO(), "use_vllm": True, "vllm_mode": "server", "top_k": 2}
    with pytest.raises(ValueError, match="reshaped by top_k=2"):
        train(vllm_importance_sampling_correction=False, **config)
    assert len(train(**config)[1]) == 1


def test_candidates_that_stop_coming_are_refused():
    def rollout_func(prompts, trainer):
        return top_k_rollouts(**{"sampling_mask": None} if trainer.state.global_step else {})(prompts, trainer)

    with pytest.raises(ValueError, match="reshaped by top_k=2"):
        train(top_k=2, rollout_func=rollout_func, max_steps=2)


@pytest.mark.parametrize(
    ("config", "server", "named"),
    [
        ({"generation_kwargs": {"top_k": 2}}, {}, "generation_kwargs['top_k']"),
        ({"top_k": 2}, {"return_sampling_mask": False}, "top_k=2"),
        ({"top_p": 0.9}, {"return_sampling_mask": False}, "top_p=0.9"),
        ({"top_k": 2, "generation_kwargs": {"presence_penalty": 1.0}}, {}, "generation_kwargs['presence_penalty']"),
        ({"vllm_structured_outputs_regex": "w3"}, {}, "vllm_structured_outputs_regex='w3'"),
        ({"temperature": 0.5}, {"logprobs_mode": "raw_logprobs"}, "temperature=0.5 with a vLLM server in"),
    ],
    ids=str,
)
def test_what_vllm_cannot_replay_is_refused_by_name(vllm, config, server, named):
    vllm.update(server)
    with pytest.raises(ValueError, match=f"reshaped by {re.escape(named)}"):
        train(use_vllm=True, vllm_mode="server", vllm_importance_sampling_correction=False, **config)


def test_a_server_that_reports_raw_logprobs_may_truncate(vllm):
    vllm.update(logprobs_mode="raw_logprobs", return_sampling_mask=False)
    raw = top_k_rollouts(24, sampling_mask=None)
    assert_no_drift(*train(use_vllm=True, vllm_mode="server", top_k=2, rollout_func=raw))


def test_a_sampler_that_no_setting_describes_is_noticed_before_the_first_update():
    (message,) = train(rollout_func=top_k_rollouts(sampling_mask=None), max_steps=2)[1]
    assert message.startswith("Before the first update") and "the loss will mask" in message


@pytest.mark.parametrize(
    "config", [{"rollout_func": top_k_rollouts(24, sampling_mask=None)}, {"top_k": 2}], ids=["whole", "no log-probs"]
)
def test_a_faithful_sampler_gives_no_warning(config):
    assert_no_drift(*train(**config))


@pytest.mark.parametrize(
    ("name", "rollout", "message"),
    [
        ("logprobs", [-1.0], "rollout 2 has 4 tokens in completion_ids but 1 in logprobs"),
        ("logprobs", [-1.0] * 6, "rollout 2 has 4 tokens in completion_ids but 6 in logprobs"),
        ("logprobs", None, "rollout 2 has 4 tokens in completion_ids but 0 in logprobs"),
        ("logprobs", [None, 0.4, 0.1, 0.9], "rollout 2 has 0.4 in logprobs at token 1"),
        ("env_mask", [1, 0], "rollout 2 has 4 tokens in completion_ids but 2 in env_mask"),
        ("sampling_mask", [[4]], "rollout 2 has 4 tokens in completion_ids but 1 in sampling_mask"),
        ("sampling_mask", [[4], [6], [EOS], [4]], "rollout 2 has id 5 at token 1, which is not among"),
        ("prompt_ids", [], "rollout 2 has no prompt_ids"),
        ("logprobs", ..., "logprobs must hold one rollout for each of the 4 prompts; got 3"),
        ("prompt_ids", ..., "prompt_ids must hold one rollout for each of the 4 prompts; got 3"),
    ],
)
def test_a_rollout_that_does_not_line_up_is_named(name, rollout, message):
    tokens = [4, 5, 6, EOS]
    one = {"prompt_ids": [2], "completion_ids": tokens, "logprobs": [-1.0] * 4, "env_mask": [1] * 4}
    rollouts = {key: [value] * 4 for key, value in (one | {"sampling_mask": [tokens] * 4}).items()}
    rollouts[name][2:3] = [] if rollout is ... else [rollout]
    with pytest.raises(ValueError, match=re.escape(message)):
        make_trainer(ours, rollout_func=lambda *_: rollouts).train()


def test_candidates_that_are_too_many_for_one_plan_keep_trls_micro_batches(monkeypatch, caplog):
    def weights():
        trainer = make_trainer(ours, rollout_func=top_k_rollouts(), top_k=2, beta=0.1, **DPPO)
        trainer.train()
        return trainer.model.state_dict()

    planned = weights()
    monkeypatch.setattr("rlkernels.integrations.trl.scoring.MOST_CANDIDATES", 10)
    torch.testing.assert_close(weights(), planned)
    assert "candidates of a whole step would take gigabytes" in caplog.text
