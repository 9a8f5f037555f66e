"""A real model's log-probs and parameter gradients, through its tied head."""

import pytest
import torch

import rlkernels as rk
from tests.support.vocab import error, plain_scores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The capital of France is Paris, and 2 + 2 is 4.", "def add(a, b): return a + b"]
OPTIONS = {"temperature": 0.9, "entropy": True}


@pytest.fixture(scope="module")
def step():
    """`step(score)` gives log-probs, entropies and all gradients, for `score(hidden, weight, ids, mask)`."""
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    batch = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXTS, padding=True, return_tensors="pt")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    hidden = model.model(**batch).last_hidden_state[:, :-1]
    ids, mask = batch.input_ids[:, 1:], batch.attention_mask[:, 1:]
    assert not mask.all()

    def run(score):
        logprobs, entropy, _ = score(hidden, model.lm_head.weight, ids, mask)
        loss = (logprobs * torch.tensor([[1.0], [-0.5]])).sum() + 0.01 * entropy.sum()
        return logprobs.detach(), entropy.detach(), *torch.autograd.grad(loss, model.parameters(), retain_graph=True)

    return run


def errors(results, oracle):
    """Of the log-probs, of the entropies, and the worst of any parameter's gradient relative to its size."""
    distances = [torch.dist(mine, exact) / exact.norm() for mine, exact in zip(results[2:], oracle[2:], strict=True)]
    return error(results[0], oracle[0]), error(results[1], oracle[1]), max(distances).item()


def test_both_ops_are_as_close_to_a_float64_head_as_torch(step):
    oracle = step(lambda hidden, weight, *rest: plain_scores(hidden.double() @ weight.double().T, *rest, **OPTIONS))
    plain = errors(step(lambda hidden, weight, *rest: plain_scores(hidden @ weight.T, *rest, **OPTIONS)), oracle)
    for score in (
        lambda hidden, weight, *rest: rk.token_logprobs(hidden @ weight.T, *rest, inplace_backward=True, **OPTIONS),
        lambda *inputs: rk.linear_logprobs(*inputs, **OPTIONS),
    ):
        ours = errors(step(score), oracle)
        assert all(mine <= theirs for mine, theirs in zip(ours, plain, strict=True)), (ours, plain)
