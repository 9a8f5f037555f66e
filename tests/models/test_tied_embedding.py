"""A tied embedding adds its rows to the head's gradient, and that is the model's own gradient."""

import contextlib
import functools

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import rlkernels as rk
from rlkernels.integrations.transformers import model_logprobs, model_policy_loss
from rlkernels.models import tied_embedding
from rlkernels.models.scoring import score_batch
from tests.models.support import (
    EXPERTS,
    VOCAB,
    assert_as_own_forward,
    assert_near,
    gradient,
    own_logprobs,
    padded,
    tiny_model,
)

tied_model = functools.partial(tiny_model, tie_word_embeddings=True, num_hidden_layers=1)
ADVANTAGES = torch.tensor([1.0, 0.0, -1.0, 2.0, 0.0, 0.5, -2.0])


def policy_loss(model):
    ids, real, mask = padded()
    return model_policy_loss(model, ids, real, None, ADVANTAGES, mask, objective=rk.Reinforce()).loss


def test_no_second_matrix_is_filled():
    loss = policy_loss(tied_model())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        loss.backward()
    (lookup,) = (event for event in profile.events() if event.name == "aten::embedding_dense_backward")
    assert lookup.concrete_inputs[2] == lookup.input_shapes[1][1] < VOCAB


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_keeps_its_bits(dtype, monkeypatch):
    model = tied_model().to(dtype)
    shared = gradient(model, policy_loss(model))
    monkeypatch.setattr(tied_embedding, "sharing_gradient", lambda *_: contextlib.nullcontext({}))
    assert torch.equal(shared, gradient(model, policy_loss(model)))


@pytest.mark.parametrize("savings", [True, False])
@pytest.mark.parametrize("config", [{}, {"pad_token_id": 9}, {"family": "gemma3_text"}], ids=str)
def test_the_gradient_is_the_models_own(config, savings):
    assert_as_own_forward(tied_model(**config), savings=savings)


def test_a_retained_graph_gives_the_same_gradient_again():
    model = tied_model()
    loss, weight = policy_loss(model), model.lm_head.weight
    first, second = (torch.autograd.grad(loss, weight, retain_graph=again)[0] for again in (True, False))
    assert torch.equal(first, second)


def test_a_backward_that_passes_the_head_by():
    model, batch = tied_model("mixtral", **EXPERTS), padded()
    positions = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
    expected = model(batch.input_ids, batch.attention_mask, positions, output_router_logits=True).aux_loss
    _, actual = score_batch(model, *batch, {}, router_loss=True)
    assert_near(gradient(model, actual), gradient(model, expected), 1e-4)


def test_a_model_that_looks_tokens_up_twice():
    model = tied_model()
    model.model.norm.register_forward_hook(lambda *call: call[-1] + model.model.embed_tokens(torch.tensor(7)))
    assert_as_own_forward(model)


def test_a_checkpoint_around_the_embedding():
    model, batch = tied_model(), padded()
    expected = gradient(model, own_logprobs(model, batch).sum())
    model.model = checkpoint_wrapper(model.model)
    assert_near(gradient(model, model_logprobs(model, *batch, savings=False).logprobs.sum()), expected)


@pytest.mark.slow
def test_a_compiled_model_settles():
    torch.compiler.reset()
    model, graphs, counts = tied_model(), [], []
    expected = gradient(model, policy_loss(model))
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(2):
        assert_near(gradient(model, policy_loss(compiled)), expected)
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[1]
