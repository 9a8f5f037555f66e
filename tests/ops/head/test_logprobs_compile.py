"""The vocabulary ops under torch.compile."""

import pytest
import torch

import rlkernels as rk
from tests.support.tokens import assert_same_bits
from tests.support.vocab import assert_near, leaf, make_head, make_logits, with_gradients


@pytest.fixture(autouse=True)
def no_recompiles():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def from_logits(logits, ids, mask, temperature, inplace):
    options = {"entropy": True, "extra_ids": ids[..., None] // 2, "softcap": 9.0, "inplace_backward": inplace}
    return rk.token_logprobs((logits * 2)[:, :-1], ids, mask, temperature=temperature, **options)


def top_k_dppo(hidden, weight, bias, ids, mask, temperature):
    top = torch.arange(3).expand(*ids.shape, 3)
    with torch.autocast("cpu", torch.bfloat16):
        scores = rk.linear_logprobs(hidden, weight, ids, mask, bias=bias, temperature=temperature, extra_ids=top)
    divergence = rk.topk_divergence(scores.extra_logprobs, torch.full_like(scores.extra_logprobs, -3))
    old, advantages = torch.full_like(scores.logprobs, -4), torch.ones_like(scores.logprobs)
    loss, _ = rk.policy_loss(scores.logprobs, old, advantages, mask, objective=rk.DPPO(), divergence=divergence)
    return loss, divergence


STEPS = ((5, 0.7), (11, 1.0), (6, 1.3))


@pytest.mark.parametrize("inplace", [False, True])
def test_token_logprobs_compiles_once_for_all_lengths_and_temperatures(inplace):
    compiled = torch.compile(from_logits, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, temperature in STEPS:
        values, ids = make_logits((2, length, 40), torch.bfloat16)
        logits, ids = leaf(values), ids[:, 1:].clone()
        results = (
            with_gradients(f(logits, ids, ids > 5, temperature, inplace), [logits]) for f in (compiled, from_logits)
        )
        assert_same_bits(*results)


@pytest.mark.parametrize("frozen", [False, True])
def test_top_k_dppo_compiles_once_from_hidden_states(frozen):
    compiled = torch.compile(top_k_dppo, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, temperature in STEPS:
        head, ids = make_head((2, length), 8, 40)
        leaves = [x.requires_grad_() for x in head[: 1 if frozen else 3]]
        (loss, divergence), expected = (f(*head, ids, ids > 5, temperature) for f in (compiled, top_k_dppo))
        assert_same_bits([divergence], expected[1:])
        assert_same_bits(with_gradients([loss], leaves), with_gradients(expected[:1], leaves))


def test_inductor():
    def both(hidden, weight, ids):
        plain = rk.token_logprobs((hidden @ weight.T)[:, :-1], ids[:, 1:], inplace_backward=True, entropy=True)
        return plain.logprobs, plain.entropy, rk.linear_logprobs(hidden[:, :-1], weight, ids[:, 1:]).logprobs

    head, ids = make_head((2, 5), 8, 40)
    leaves = [leaf(x) for x in head[:2]]
    assert_near(*(with_gradients(f(*leaves, ids), leaves) for f in (torch.compile(both, fullgraph=True), both)))


@pytest.mark.parametrize("sliced", [False, True])
def test_in_place_backward_of_logits_from_outside_the_graph(sliced):
    def score(logits, ids):
        return rk.token_logprobs(logits[:, :-1] if sliced else logits, ids, inplace_backward=True)

    values, ids = make_logits((2, 3, 40))
    source, ids = leaf(values), ids[:, :-1] if sliced else ids
    compiled = torch.compile(score, backend="aot_eager", fullgraph=True)
    assert_same_bits(*(with_gradients(f(source * 1, ids), [source]) for f in (compiled, score)))


def test_errors_are_still_raised():
    compiled = torch.compile(rk.token_logprobs, backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match="token_ids must lie in"):
        compiled(torch.zeros(2, 5), torch.tensor([0, 5]))
