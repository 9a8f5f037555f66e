"""The load-balancing loss, by each family's own formula."""

import pytest
import torch

import rlkernels as rk
from rlkernels.integrations.transformers import model_logprobs, model_policy_loss
from tests.models.support import EXPERTS, GEMMA_4, assert_near, gradient, padded, tiny_model

BATCH = padded()
POSITIONS = (BATCH.attention_mask.cumsum(1) - 1).clamp(min=0)
DBRX = {
    "d_model": 16,
    "n_heads": 4,
    "n_layers": 2,
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 100.0},
    "ffn_config": {"hidden_size": 16, "ffn_hidden_size": 16, "moe_num_experts": 4, "moe_top_k": 3},
}
GEMMA_4_EXPERTS = GEMMA_4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")


def routers_loss(model):
    arguments = BATCH.input_ids, BATCH.attention_mask, None, torch.zeros(7), BATCH.mask
    return model_policy_loss(model, *arguments, objective=rk.Reinforce(), router_loss_coef=1.0).loss


@pytest.mark.parametrize(("family", "config"), [("dbrx", DBRX), ("granitemoe", EXPERTS), ("gpt_oss", EXPERTS)])
def test_as_the_models_own(family, config):
    model = tiny_model(family, **config).eval()
    expected = model(BATCH.input_ids, BATCH.attention_mask, POSITIONS, output_router_logits=True).aux_loss
    actual = routers_loss(model)
    assert_near(actual, expected)
    assert_near(gradient(model, actual), gradient(model, expected), 1e-4)


def test_routers_that_give_probabilities():
    model = tiny_model(**GEMMA_4_EXPERTS)
    output = model(BATCH.input_ids, BATCH.attention_mask, POSITIONS, output_router_logits=True)
    probabilities = torch.cat([each[BATCH.attention_mask.flatten().bool()] for each in output.router_logits])
    chosen = probabilities.topk(2).indices.flatten().bincount(minlength=4) / len(probabilities)
    expected, actual = 4 * chosen @ probabilities.mean(0), routers_loss(model)
    assert_near(actual, expected)
    assert_near(gradient(model, actual), gradient(model, expected), 1e-4)


def test_reentrant_checkpointing_is_refused_where_it_would_lose_a_gradient():
    experts, shared_keys = tiny_model("mixtral", **EXPERTS), tiny_model(**GEMMA_4)
    for model in (experts, shared_keys):
        model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(ValueError, match="routers' loss without a gradient; checkpoint with use_reentrant=False"):
        routers_loss(experts)
    with pytest.raises(ValueError, match="share; checkpoint with use_reentrant=False"):
        model_logprobs(shared_keys, *BATCH)
