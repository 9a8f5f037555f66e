"""Checkpointing, autocast, PEFT and compilation."""

import functools

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from rlkernels.integrations.transformers import model_logprobs
from rlkernels.models.api import balancing_loss, score_batch
from tests.models.support import (
    CONVOLUTIONAL,
    EXPERTS,
    ROLLOUTS,
    assert_as_own_forward,
    assert_near,
    calls_made,
    gradient,
    own_logprobs,
    padded,
    tiny_model,
    upstream,
)

WANTED = torch.tensor([1, 0, 1, 1, 0, 1, 1])


def checkpoint(model, kind):
    if kind == "torch":
        apply_activation_checkpointing(model, check_fn=lambda module: module in model.model.layers)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "torch"])
def test_checkpointing_with_other_calls_before_the_backward(kind):
    model, batches = tiny_model("mistral", sliding_window=4), [padded(), padded(ROLLOUTS[2:5])]

    def total(score):
        losses = [(score(batch) * upstream(batch)).sum() for batch in batches]
        ordinary = model(batches[0].input_ids, batches[0].attention_mask, use_cache=False).logits.mean()
        with torch.no_grad():
            score(padded(ROLLOUTS[:2]))
        return gradient(model, sum(losses) + ordinary)

    expected = total(functools.partial(own_logprobs, model))
    checkpoint(model, kind)
    runs = []
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: runs.append(1))
    assert_near(total(lambda batch: model_logprobs(model, *batch).logprobs), expected)
    runs.clear()
    model_logprobs(model, *batches[0]).logprobs.sum().backward()
    assert len(runs) == 2
    assert calls_made(model)[0][0] == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_autocast", [True, False])
def test_half_precision(dtype, is_autocast):
    model, batch = tiny_model(initializer_range=0.1), padded()
    weights = upstream(batch) * WANTED[:, None]
    expected = gradient(model, (own_logprobs(model, batch) * weights).sum())
    model = model if is_autocast else model.to(dtype)
    with torch.autocast("cpu", dtype, enabled=is_autocast):
        logprobs = model_logprobs(model, *batch, needs_gradient=WANTED).logprobs
        assert calls_made(model)[0][0] == 1
    assert logprobs.dtype == torch.float32
    assert_near(gradient(model, (logprobs * weights).sum()), expected, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({}, True),
        ({"modules_to_save": ["lm_head"]}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"trainable_token_indices": [6, 9]}, False),
    ],
    ids=["lora", "saved head", "adapted head", "trainable tokens"],
)
def test_lora(options, is_fused, said):
    peft = pytest.importorskip("peft")
    base = tiny_model(tie_word_embeddings="trainable_token_indices" in options)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    assert_as_own_forward(model)
    with model.disable_adapter():
        assert_near(model_logprobs(model, *padded()).logprobs, own_logprobs(model, padded()))
    assert "prefix tree" in said()
    assert ("own logits" not in said()) == is_fused


def test_lora_dropout_stops_the_sharing_although_the_reference_was_scored_first(said):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
    with model.disable_adapter():
        shared = calls_made(model)
    assert calls_made(model) > shared
    assert "shares no prefix" in said()


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
@pytest.mark.filterwarnings("ignore:Position ids")
def test_tuned_prompts(kind):
    peft = pytest.importorskip("peft")
    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    assert_as_own_forward(peft.get_peft_model(tiny_model(), config))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_compiled_model_runs_compiled_and_settles(backend, said):
    torch.compiler.reset()
    model, graphs = tiny_model(num_hidden_layers=1), []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    compiled = torch.compile(model, backend=counting, dynamic=True)
    counts = []
    for rollouts in (ROLLOUTS, ROLLOUTS[1:], ROLLOUTS[:4]):
        batch = padded(rollouts)
        expected = gradient(model, (own_logprobs(model, batch) * upstream(batch)).sum())
        assert_near(gradient(model, (model_logprobs(compiled, *batch).logprobs * upstream(batch)).sum()), expected)
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[-1]
    assert_near(compiled(batch.input_ids, use_cache=False).logits, model(batch.input_ids).logits)
    assert said().endswith("in a prefix tree")
    assert "own logits" not in said()


def test_a_compiled_caller():
    model, batch = tiny_model(num_hidden_layers=1), padded()
    step = torch.compile(lambda: 2 * model_logprobs(model, *batch).logprobs, backend="eager")
    assert_near(step(), 2 * own_logprobs(model, batch))


def test_the_ordinary_forward_still_compiles_whole():
    torch.compiler.reset()
    model, batch = tiny_model(num_hidden_layers=1), padded()
    model_logprobs(model, *batch)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_near(compiled(batch.input_ids, use_cache=False).logits, model(batch.input_ids).logits)


@pytest.mark.parametrize("savings", [True, False])
def test_the_routers_loss_counts_every_real_token(savings):
    model, batch = tiny_model("mixtral", **EXPERTS), padded()
    positions = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
    expected = model(batch.input_ids, batch.attention_mask, positions, output_router_logits=True).aux_loss
    _, use, _ = score_batch(model, *batch, {}, expert_use=True, needs_gradient=WANTED, savings=savings)
    actual = balancing_loss(use.sum(0))
    assert_near(balancing_loss(use, use.sum(0)).sum(), expected)
    assert_near(actual, expected)
    assert_near(gradient(model, actual), gradient(model, expected), 1e-4)


def test_a_dense_model_has_no_routers_loss():
    assert not balancing_loss(score_batch(tiny_model(**CONVOLUTIONAL), *padded(), {}, expert_use=True)[1]).any()
