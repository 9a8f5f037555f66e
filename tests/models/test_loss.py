"""`model_policy_loss`, against the loss of the model's own log-probs."""

import pytest
import torch

import rlkernels as rk
from rlkernels.integrations.transformers import model_logprobs, model_policy_loss
from tests.models.support import (
    EXPERTS,
    assert_near,
    embedded,
    gradient,
    own_log_softmax,
    own_logprobs,
    padded,
    tiny_model,
    upstream,
)
from tests.support.programs import every_primitive, users_inputs

BATCH = padded()
ADVANTAGES = torch.tensor([1.0, 0.0, -1.0, 0.0, 0.0, 0.5, -2.0])


@pytest.fixture(scope="module", params=["fused head", "own logits"])
def model(request):
    model = tiny_model("gemma2", final_logit_softcapping=3.0)
    if request.param == "own logits":
        model.lm_head.forward = lambda hidden: torch.nn.functional.linear(hidden, model.lm_head.weight) / 2
    return model


@pytest.fixture(scope="module")
def old(model):
    return own_logprobs(model, BATCH).detach() + 0.3 * upstream(BATCH)


def loss_of(model, old, advantages=ADVANTAGES, **options):
    """Also whether some sequences ran without a graph."""
    arguments = BATCH.input_ids, BATCH.attention_mask, old, advantages, BATCH.mask
    with embedded(model) as calls:
        result = model_policy_loss(model, *arguments, **{"objective": rk.DPPO()} | options)
    return result, (1, 3, False) in calls


@pytest.mark.parametrize(
    ("options", "skips"),
    [
        ({}, True),
        ({"objective": rk.PPO(), "reduction": "seq-mean-token-mean"}, True),
        ({"objective": rk.GSPO(0.3), "reduction": "seq-mean-token-sum", "normalizer": 10}, True),
        ({"reduction": "none", "weights": torch.linspace(0.5, 2, 7)}, True),
        ({"kl_penalty": rk.KLPenalty(0.5), "ref_logprobs": upstream(BATCH) - 4}, False),
        ({"objective": rk.GMPO(0.2), "reduction": "seq-mean-token-mean"}, True),
        ({"objective": every_primitive(), "inputs": users_inputs(upstream(BATCH) - 4)}, False),
    ],
)
@pytest.mark.parametrize("savings", [True, False])
def test_the_loss_and_its_gradient(model, old, options, skips, savings):
    options = {"objective": rk.DPPO()} | options
    expected = rk.policy_loss(own_logprobs(model, BATCH), old, ADVANTAGES, BATCH.mask, **options).loss
    (loss, stats, scores), skipped = loss_of(model, old, savings=savings, **options)
    assert skipped == (skips and savings)
    assert_near(gradient(model, loss.sum()), gradient(model, expected.sum()))
    assert_near(scores.logprobs, own_logprobs(model, BATCH))
    assert not scores.logprobs.requires_grad
    again = rk.policy_loss(scores.logprobs, old, ADVANTAGES, BATCH.mask, **options)
    assert torch.equal(loss, again.loss)
    assert stats.to_dict() == again.stats.to_dict()
    assert stats.to_dict()["n_loss_tokens"] == BATCH.mask.sum()


def test_an_entropy_bonus_gives_every_sequence_a_gradient(model, old):
    own = own_log_softmax(model, BATCH, 0.7)
    entropy = -((own.exp() * own).sum(2) * BATCH.mask).sum() / BATCH.mask.sum()
    logprobs = own_logprobs(model, BATCH, temperature=0.7)
    expected = rk.policy_loss(logprobs, old, ADVANTAGES, BATCH.mask, objective=rk.DPPO()).loss - 0.3 * entropy
    (loss, _, scores), skipped = loss_of(model, old, entropy_coef=0.3, temperature=0.7)
    assert not skipped
    assert_near(loss, expected)
    assert_near(scores.entropy.sum() / BATCH.mask.sum(), entropy)
    assert_near(gradient(model, loss), gradient(model, expected))


@pytest.mark.parametrize("objective", [rk.DPPO(delta=0.2), rk.ScoreCentering(0.8, 1.25)])
def test_the_samplers_top_tokens(model, old, objective):
    own = own_log_softmax(model, BATCH)
    top_logprobs, top_ids = (own.detach() + torch.randn_like(own)).log_softmax(2).topk(3)
    top = {"top_ids": top_ids, "top_logprobs": top_logprobs, "objective": objective, "extra_ids": None}
    expected = rk.linear_policy_loss(own, torch.eye(own.shape[2]), BATCH.input_ids, old, ADVANTAGES, BATCH.mask, **top)
    (loss, stats, scores), _ = loss_of(model, old, **top)
    assert 0 < stats.to_dict()["clip_fraction"] == expected.stats.to_dict()["clip_fraction"]
    assert_near(scores.extra_logprobs, expected.scores.extra_logprobs)
    assert_near(gradient(model, loss), gradient(model, expected.loss))


def test_inputs_of_both_shapes_and_a_temperature_a_sequence_around_holes_in_the_attention_mask(model, old):
    @rk.custom_objective
    def distilled(token):
        return (token.logprob.detach() - token.inputs["teacher"]) * token.ratio * token.inputs["share"]

    real = BATCH.attention_mask.clone()
    real[[0, 6, 6], [5, 2, 7]] = 0
    batch = BATCH._replace(attention_mask=real, mask=BATCH.mask * real)
    temperature = torch.linspace(0.5, 2, 7)[:, None]
    inputs = {"teacher": (old - 1).masked_fill(batch.mask == 0, torch.nan), "share": torch.arange(7.0)}
    rest, options = (old, ADVANTAGES, batch.mask), {"objective": distilled(), "inputs": inputs}
    expected = rk.policy_loss(own_logprobs(model, batch, temperature=temperature[..., None]), *rest, **options).loss
    loss = model_policy_loss(model, batch.input_ids, real, *rest, temperature=temperature, **options).loss
    assert_near(loss, expected)
    assert_near(gradient(model, loss), gradient(model, expected))


def test_reinforce_needs_no_old_logprobs(model):
    own = own_logprobs(model, BATCH)
    expected = -(own * ADVANTAGES[:, None]).sum() / BATCH.mask.sum()
    (loss, _, _), skipped = loss_of(model, None, objective=rk.Reinforce())
    assert skipped
    assert_near(gradient(model, loss), gradient(model, expected))


def test_advantages_by_token_count_only_where_they_are_scored(model, old):
    advantages = (ADVANTAGES[:, None] * upstream(BATCH)).masked_fill(BATCH.mask == 0, torch.nan)
    expected = rk.policy_loss(own_logprobs(model, BATCH), old, advantages, BATCH.mask, objective=rk.DPPO()).loss
    (loss, _, _), skipped = loss_of(model, old, advantages)
    assert skipped
    assert_near(gradient(model, loss), gradient(model, expected))


def test_a_batch_without_any_advantage_gives_each_parameter_a_zero_gradient(model, old):
    (loss, stats, _), _ = loss_of(model, old, torch.zeros(7))
    assert not gradient(model, loss).any()
    assert all(weight.grad is not None for weight in model.parameters())
    assert stats.to_dict()["n_loss_tokens"] == BATCH.mask.sum()


def test_the_routers_loss():
    model = tiny_model("qwen3_moe", **EXPERTS)
    old, positions = own_logprobs(model, BATCH).detach(), (BATCH.attention_mask.cumsum(1) - 1).clamp(min=0)
    routers = model(BATCH.input_ids, BATCH.attention_mask, positions, output_router_logits=True).aux_loss
    expected = rk.policy_loss(own_logprobs(model, BATCH), old, ADVANTAGES, BATCH.mask, objective=rk.DPPO()).loss
    (loss, _, _), skipped = loss_of(model, old, router_loss_coef=0.5)
    assert not skipped
    assert_near(gradient(model, loss), gradient(model, expected + 0.5 * routers))
    with pytest.raises(ValueError, match="router_loss_coef adds one number"):
        loss_of(model, old, router_loss_coef=0.5, reduction="none")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"old": torch.zeros(7, 10)}, ValueError, r"old_logprobs must have the shape of input_ids, \[7, 11\]"),
        ({"advantages": torch.zeros(6)}, ValueError, "advantages must have the shape of input_ids"),
        ({"objective": "dppo"}, TypeError, "objective must be an instance"),
        ({"entropy_coef": -1.0}, ValueError, "entropy_coef must be"),
        ({"softcap": 30.0}, TypeError, "softcap is neither an option"),
        ({"normaliser": 3}, TypeError, "normaliser is neither an option"),
        ({"num_items_in_batch": 3}, TypeError, "num_items_in_batch cannot be passed on .* takes normalizer"),
        ({"output_router_logits": True}, TypeError, "output_router_logits cannot be passed on"),
        ({"cu_seq_lens_q": torch.tensor([0, 4, 11])}, TypeError, "each row of input_ids must hold one sequence"),
        ({"position_ids": torch.arange(10)[None]}, ValueError, "position_ids must have the shape of input_ids"),
        ({"router_loss_coef": 0.1}, ValueError, "router_loss_coef must be 0 for Gemma2ForCausalLM"),
        ({"top_ids": BATCH.input_ids[:, 1:, None]}, ValueError, "top_ids must have the shape of input_ids"),
        ({"reduction": "mean"}, ValueError, "reduction must be one of"),
        ({"top_ids": BATCH.input_ids[..., None]}, ValueError, "top_ids and top_logprobs must be given together"),
    ],
)
def test_bad_input(model, old, options, error, message):
    with pytest.raises(error, match=message):
        loss_of(model, **{"old": old} | options)


IDS = BATCH.input_ids[..., None]
OF_SCORING = [
    ({"temperature": None}, TypeError, "temperature must be a number; got NoneType"),
    ({"temperature": 0}, ValueError, "temperature must be finite and greater than 0"),
    ({"temperature": torch.zeros(7, 1)}, ValueError, "temperature must be positive"),
    ({"scratch_bytes": 0}, ValueError, "scratch_bytes must be at least 1"),
    ({"scratch_bytes": 2**63}, ValueError, "scratch_bytes must be at most"),
    ({"scratch_bytes": "1 GB"}, TypeError, "scratch_bytes must be an integer"),
    ({"entropy": None}, TypeError, "entropy must be True or False"),
    ({"entropy": "yes"}, TypeError, "entropy must be True or False"),
    ({"float32_head": None}, TypeError, "float32_head must be True or False"),
    ({"savings": None}, TypeError, "savings must be True or False"),
    ({"backend": "cuda"}, ValueError, "backend must be one of"),
    ({"extra_ids": IDS + 40}, ValueError, r"extra_ids must lie in \[0, 40\)"),
    ({"support_ids": IDS + 40}, ValueError, r"support_ids must lie in \[0, 40\)"),
    ({"support_ids": IDS.float()}, TypeError, "support_ids must have one of the dtypes"),
    ({"softcap": None}, TypeError, "softcap is neither an option"),
]
OF_THE_LOSS = [
    ({"entropy": "yes", "entropy_coef": 0.1}, TypeError, "entropy must be True or False"),
    ({"top_ids": IDS + 40, "top_logprobs": -IDS.float()}, ValueError, "top_ids must lie in .* got 49 for token 4"),
    ({"top_ids": IDS, "top_logprobs": -IDS.float(), "extra_ids": IDS}, ValueError, "top_ids takes the place of"),
    ({"reduction": None}, ValueError, "reduction must be one of"),
    ({"normalizer": -1}, ValueError, "normalizer must be"),
    ({"kl_penalty": 0.1, "ref_logprobs": -upstream(BATCH)}, TypeError, "kl_penalty must be"),
    ({"old": None}, TypeError, "old_logprobs must be"),
    ({"objective": rk.ScoreCentering()}, ValueError, "top_ids"),
]


@pytest.mark.parametrize(("options", "error", "message"), OF_SCORING + OF_THE_LOSS)
def test_the_loss_refuses_an_option_whatever_the_head(model, old, options, error, message):
    with pytest.raises(error, match=message):
        loss_of(model, **{"old": old} | options)


@pytest.mark.parametrize(("options", "error", "message"), OF_SCORING)
def test_scoring_refuses_an_option_whatever_the_head(model, options, error, message):
    with pytest.raises(error, match=message):
        model_logprobs(model, *BATCH, **options)
