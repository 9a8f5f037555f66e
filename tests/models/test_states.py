"""`model_hidden_states` against each sequence alone through the model's own forward."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from rlkernels.integrations.transformers import model_hidden_states
from tests.models.support import (
    SEQUENCES,
    SIZES,
    assert_near,
    change_states,
    embedded,
    gradient,
    own_states,
    padded,
    random_tree,
    tiny_model,
)

TREE = [(1, len({tuple(ids[: end + 1]) for ids in SEQUENCES for end in range(len(ids))}), True)]


def built(kind, family="llama", **config):
    torch.manual_seed(0)
    return kind.from_config(AutoConfig.for_model(family, **SIZES | config)).eval()


def assert_as_own(model, batch, mask=None):
    """Returns the calls of a second run."""
    expected = own_states(model, batch) * (batch.attention_mask if mask is None else mask)[..., None]
    upstream = torch.randn(expected.shape, generator=torch.manual_seed(1))
    expected_gradient = gradient(model, (expected * upstream).sum())
    assert_near(model_hidden_states(model, *batch[:2], mask), expected)
    with embedded(model) as calls:
        states = model_hidden_states(model, *batch[:2], mask)
    assert_near(gradient(model, (states * upstream).sum()), expected_gradient)
    return calls


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (AutoModelForCausalLM, {}),
        (AutoModel, {}),
        (AutoModelForSequenceClassification, {"num_labels": 1}),
        (AutoModelForCausalLM, {"family": "opt", "ffn_dim": 8}),  # it calls past its base model, into the decoder
    ],
)
def test_each_distinct_token_runs_once(kind, config):
    model = built(kind, **config)
    assert assert_as_own(model, padded()) == TREE
    assert kind is not AutoModelForCausalLM or config or model.lm_head.weight.grad is None


def test_the_states_come_before_what_a_model_does_for_its_head():
    sizes = {"q_lora_rank": 4, "kv_lora_rank": 4, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4}
    assert_as_own(tiny_model("minicpm3", **sizes, dim_model_base=2, num_key_value_heads=4), padded())


def test_an_encoder_sees_what_follows_the_last_wanted_position():
    batch = padded()
    assert_as_own(built(AutoModelForSequenceClassification, "bert"), batch, batch.attention_mask - batch.mask)


def test_a_backbone_that_reads_the_whole_row_is_found_out_by_its_states(said):
    model = tiny_model()
    change_states(model, lambda states: states * torch.linspace(1, 2, states.shape[1])[:, None])
    assert len(assert_as_own(model.model, padded())) == len(SEQUENCES)
    assert "one sequence at a time" in said()


@pytest.mark.parametrize("seed", range(3))
def test_a_budget_changes_nothing(seed):
    model, batch = built(AutoModel), random_tree(seed)
    mask = batch.attention_mask * (torch.rand(batch.mask.shape) < 0.7)
    with torch.no_grad():
        states = model_hidden_states(model, *batch[:2], mask, max_tokens=1)
        assert_near(states, own_states(model, batch) * mask[..., None])


def test_with_nothing_wanted_the_backward_gives_zeros():
    model, batch = built(AutoModel), padded()
    states = model_hidden_states(model, *batch[:2], 0 * batch.mask)
    assert states.shape == (*batch.mask.shape, 16) and not states.any()
    assert not gradient(model, states.sum()).any()


def test_refusals():
    model, batch = built(AutoModel), padded()
    with pytest.raises(ValueError, match="max_tokens cannot bound"):
        model_hidden_states(model, *batch, max_tokens=20)
    with pytest.raises(ValueError, match="mask must be 0 where attention_mask is 0"):
        model_hidden_states(model, *batch[:2], torch.ones_like(batch.mask))
    with pytest.raises(TypeError, match="temperature is neither an option"):
        model_hidden_states(model, *batch, temperature=2.0)
