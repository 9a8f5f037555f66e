"""The arguments and results of `model_logprobs`."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from rlkernels.integrations.transformers import model_logprobs
from tests.models.support import (
    UNKNOWN_RECURRENCE,
    VOCAB,
    Batch,
    assert_as_own_forward,
    assert_near,
    calls_made,
    gradient,
    own_log_softmax,
    own_logprobs,
    padded,
    tiny_model,
    upstream,
)


@pytest.fixture(scope="module", params=["tree", "padded", "own logits"])
def model(request):
    model = tiny_model(**UNKNOWN_RECURRENCE) if request.param == "padded" else tiny_model()
    if request.param == "own logits":
        model.lm_head.forward = lambda hidden: torch.nn.functional.linear(hidden, model.lm_head.weight) / 2
    return model


@pytest.mark.parametrize("shape", [(), (7, 1), (7, 11)])
def test_temperature_entropy_and_extra_ids(model, shape):
    batch, temperature, extra_ids = padded(), 0.5 + torch.rand(shape), torch.randint(VOCAB, (7, 11, 2))
    own, live = own_log_softmax(model, batch, temperature[..., None]), batch.mask[..., None]
    ids = torch.cat([batch.input_ids[..., None], extra_ids], 2)
    expected = torch.cat([own.gather(2, ids), -(own.exp() * own).sum(2, keepdim=True)], 2) * live
    scores = model_logprobs(model, *batch, temperature=temperature, entropy=True, extra_ids=extra_ids)
    actual = torch.cat([scores.logprobs[..., None], scores.extra_logprobs, scores.entropy[..., None]], 2)
    assert_near(actual, expected)
    assert not actual[batch.mask == 0].any()
    assert_near(gradient(model, actual.square().sum()), gradient(model, expected.square().sum()))


def test_the_samplers_support(model):
    batch, support = padded(), torch.tensor([9, 16, 2, -100]).expand(7, 11, 4)
    allowed = torch.nn.functional.one_hot(batch.input_ids, VOCAB).index_fill(2, torch.tensor([9, 16, 2]), 1)
    own = own_log_softmax(model, batch).masked_fill(allowed == 0, -torch.inf).log_softmax(2)
    expected = own.gather(2, batch.input_ids[..., None])[..., 0] * batch.mask
    assert_near(model_logprobs(model, *batch, support_ids=support).logprobs, expected)


def test_by_default_every_real_token_but_the_first_is_scored(model):
    ids, real, _ = padded()
    expected = own_logprobs(model, Batch(ids, real, real * (real.cumsum(1) > 1)))
    assert_near(model_logprobs(model, ids, real).logprobs, expected)
    assert_near(model_logprobs(model, ids[:1]).logprobs, expected[:1])


def test_holes_in_both_masks_other_dtypes_and_any_ids_under_the_padding(model):
    batch = padded()
    batch.attention_mask[0, 2] = batch.mask[0, 6:8] = batch.mask[2] = batch.attention_mask[5] = batch.mask[5] = 0
    assert_as_own_forward(model, Batch(*(x[[0, 1, 2, 3, 4, 6]] for x in batch)))
    ids = batch.input_ids.masked_fill(batch.attention_mask == 0, -100).int()
    actual = model_logprobs(model, ids.T.contiguous().T, batch.attention_mask.bool(), batch.mask.float()).logprobs
    assert torch.equal(actual, model_logprobs(model, *batch).logprobs)


@pytest.mark.parametrize("shape", [(3, 4), (1, 4), (3, 1), (0, 4), (3, 0)])
def test_nothing_to_score(model, shape):
    ids = torch.ones(shape, dtype=torch.long)
    logprobs = model_logprobs(model, ids, ids, 0 * ids, needs_gradient=torch.ones(len(ids))).logprobs
    assert torch.equal(logprobs, torch.zeros(shape))
    assert not gradient(model, logprobs.sum()).any()


def test_two_backwards(model):
    batch = padded()
    loss = (model_logprobs(model, *batch).logprobs * upstream(batch)).sum()
    first, second = (torch.autograd.grad(loss, model.lm_head.weight, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


def test_what_follows_the_last_scored_token_is_not_run():
    batch = padded([([5, 6], [7, 8, 9]), ([5, 6], [10, 11, 12])])
    batch.mask[:, 3:] = 0
    assert calls_made(tiny_model(), batch) == [(1, 2, True)]


def with_one(tensor, row, column, value=1):
    return tensor.index_put((torch.tensor(row), torch.tensor(column)), torch.tensor(value))


IDS, REAL, MASK = padded()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mask": with_one(MASK, 1, 3)}, ValueError, "first token, which nothing predicts; it is not in sequence 1"),
        ({"mask": with_one(MASK, 4, 9)}, ValueError, "it scores padding in sequence 4"),
        ({"mask": MASK[:, 1:]}, ValueError, r"mask must have the shape of input_ids, \[7, 11\]; got \[7, 10\]"),
        ({"attention_mask": REAL[:3]}, ValueError, "attention_mask must have the shape of input_ids"),
        ({"attention_mask": REAL.to("meta")}, ValueError, "attention_mask must be on cpu"),
        ({"input_ids": IDS[0]}, ValueError, r"input_ids must have the shape \[B, T\]"),
        ({"input_ids": IDS.float()}, TypeError, "input_ids must have one of the dtypes"),
        ({"input_ids": IDS.tolist()}, TypeError, "input_ids must be a torch.Tensor"),
        ({"input_ids": with_one(IDS, 2, 1, VOCAB)}, ValueError, r"input_ids must lie in \[0, 40\).* sequence 2"),
        ({"input_ids": with_one(IDS, 2, 1, 2**32 + 5)}, ValueError, "input_ids must lie in"),
        ({"input_ids": with_one(IDS, 2, 4, -100)}, ValueError, "input_ids must lie in"),
        ({"needs_gradient": MASK}, ValueError, r"needs_gradient must have the shape \[7\]"),
        ({"temperature": torch.ones(11)}, ValueError, "temperature must have the shape of input_ids"),
        ({"temperature": 0.0}, ValueError, "temperature must be"),
        ({"extra_ids": IDS}, ValueError, "extra_ids must have the shape of input_ids"),
        ({"savings": "no"}, TypeError, "savings must be True or False"),
        ({"temprature": 0.5}, TypeError, "temprature is neither an option of this function nor an input of Llama"),
        ({"attention_mask": None, "position_ids": torch.arange(11)[None] % 6}, ValueError, "position_ids start again"),
        ({"position_ids": torch.arange(11)[None] % 6}, ValueError, "position_ids start again in sequence 0"),
        ({"max_tokens": 16}, ValueError, "max_tokens cannot bound scores that await your backward"),
        ({"labels": IDS}, TypeError, "labels cannot be passed on"),
        ({"model": torch.nn.Linear(1, 1)}, TypeError, "model must be a Transformers model"),
    ],
)
def test_bad_input(change, error, message):
    model = tiny_model(num_hidden_layers=1)
    with pytest.raises(error, match=message):
        model_logprobs(**{"model": model, "input_ids": IDS, "attention_mask": REAL, "mask": MASK} | change)
    assert model(IDS).logits.shape == (7, 11, VOCAB)


def test_models_that_are_not_causal_language_models(said):
    with pytest.raises(TypeError, match="LlamaForSequenceClassification has no head over a vocabulary"):
        model_logprobs(AutoModelForSequenceClassification.from_config(tiny_model().config), IDS)
    with pytest.raises(TypeError, match="LlamaModel has no head"):
        model_logprobs(AutoModel.from_config(tiny_model().config), IDS)
    config = AutoConfig.for_model("t5", vocab_size=VOCAB, d_model=8, d_ff=8, num_layers=1)
    with pytest.raises(TypeError, match="is an encoder-decoder"):
        model_logprobs(AutoModelForSeq2SeqLM.from_config(config), IDS)
