"""`model_divergence` against the formula on both models' own logits, with each sequence alone."""

import copy
import math

import pytest
import torch

from rlkernels.integrations.transformers import model_divergence
from rlkernels.models import dispatch
from tests.models.support import (
    DISTINCT,
    accumulated,
    assert_near,
    change_states,
    embedded,
    gradient,
    own_divergence,
    own_log_softmax,
    padded,
    random_tree,
    tiny_model,
    upstream,
)
from tests.models.vision import MODELS, Pictures

PROMPT, TURN = list(range(2, 14)), [30, 31, 32, 33, 34, 35]
# Under a budget of 24, the prompt and the turn are held, and the turn is scored in three sequences.
AGENT = padded([(PROMPT, [20 + n] * 5) for n in range(3)] + [(PROMPT, [*TURN, *[20 + n] * 2]) for n in range(3)])
STEP = {"max_tokens": 24, "backward": True}


@pytest.fixture(autouse=True)
def cheap_calls(monkeypatch):
    monkeypatch.setattr(dispatch, "_CPU_CALL_COST", 1)


def teacher():
    """It is wider, and caps its logits."""
    return tiny_model("gemma2", hidden_size=24, final_logit_softcapping=2.0)


def with_own_logits(model):
    model.lm_head.forward = lambda hidden: torch.nn.functional.linear(hidden, model.lm_head.weight).sin() * 3
    return model


def assert_as_formula(model, other, batch=AGENT, oracle=None, **options):
    """Per token with a graph, reduced with a graph, and reduced under a budget."""
    options = {"metric": "reverse_kl"} | options
    factors = upstream(batch)
    expected = own_divergence(model, oracle or other, batch, **options)
    expected_loss = (expected * factors).sum() / batch.mask.sum()
    expected_gradient = gradient(model, expected_loss)

    per_token = model_divergence(model, other, *batch, **options)
    assert_near(per_token, expected)
    assert_near(gradient(model, (per_token * factors).sum() / batch.mask.sum()), expected_gradient)
    options |= {"reduction": "token-mean", "weights": factors}
    assert_near(gradient(model, loss := model_divergence(model, other, *batch, **options)), expected_gradient)
    model.zero_grad()
    stepped = model_divergence(model, other, *batch, **options, **STEP)
    assert_near(accumulated(model), expected_gradient)
    torch.testing.assert_close((loss, stepped), (expected_loss.float(),) * 2)
    assert not stepped.requires_grad
    assert other is None or all(weight.grad is None for weight in other.parameters())


@pytest.mark.parametrize(
    "options", [{"metric": "kl"}, {"temperature": 0.7}, {"metric": "jsd", "beta": 0.3}, {"metric": "tv"}]
)
@pytest.mark.parametrize("change", [lambda model: model, with_own_logits], ids=["plain", "own logits"])
def test_each_metric(options, change):
    assert_as_formula(change(tiny_model()), teacher(), **options)


def test_an_other_that_is_scored_from_its_own_logits():
    assert_as_formula(tiny_model("cohere", logit_scale=0.5), with_own_logits(teacher()))


@pytest.mark.parametrize("change", [lambda model: model, with_own_logits], ids=["plain", "own logits"])
def test_a_turn_that_several_sequences_score_counts_for_each(change):
    batch = padded([(PROMPT, [*TURN, 20 + n]) for n in range(4)])
    assert_as_formula(change(tiny_model()), teacher(), batch)
    assert_as_formula(change(tiny_model()), teacher(), batch, temperature=torch.tensor([[0.5], [1.0], [1.5], [2.0]]))


def test_both_models_run_each_distinct_token_once_and_take_turns():
    model, other = tiny_model(), teacher()
    for batch, options in ((padded(), {}), (AGENT, STEP)):
        model_divergence(model, other, *batch, metric="kl", **options)
        order = []
        with (
            embedded(model) as calls,
            embedded(other) as others_calls,
            other.model.register_forward_pre_hook(lambda *_, order=order: order.append(len(calls))),
        ):
            model_divergence(model, other, *batch, metric="kl", **options)
        assert others_calls == [(rows, width, False) for rows, width, _ in calls]
        assert order == list(range(len(calls)))
        assert sum(width for _, width, _ in calls) == (12 + 3 * 4 + 6 + 3 if options else DISTINCT)
    assert len(calls) > 2


@pytest.mark.parametrize("seed", range(3))
def test_any_tree_under_the_least_budget(seed):
    model, other, batch = tiny_model(), teacher(), random_tree(seed)
    each = own_divergence(model, other, batch, "kl")
    counts = batch.mask.sum(1)
    expected = gradient(model, (each.sum(1) / counts.clamp(min=1)).sum() / 5)
    model.zero_grad()
    options = {"reduction": "seq-mean-token-mean", "normalizer": 5.0, "backward": lambda loss: (8 * loss).backward()}
    model_divergence(model, other, *batch, metric="kl", max_tokens=1, **options)
    assert_near(accumulated(model), 8 * expected)
    with torch.no_grad():
        assert_near(model_divergence(model, other, *batch, metric="kl", max_tokens=1), each)


def test_both_models_see_the_images():
    model, other, pictures = MODELS["qwen2_vl"](), MODELS["qwen2_vl"](), Pictures("qwen2_vl")
    for weight in other.parameters():
        weight.data *= 1.1
    log_p, log_q = (own_log_softmax(each, pictures.batch, inputs_of=pictures.of_row) for each in (model, other))
    expected = (log_p.exp() * (log_p - log_q)).sum(-1) * pictures.batch.mask
    expected_gradient = gradient(model, expected.sum())
    model.zero_grad()
    options = {"metric": "reverse_kl", "max_tokens": 1, "backward": True} | pictures.inputs
    assert_near(model_divergence(model, other, *pictures.batch, **options), expected, 1e-4)
    assert_near(accumulated(model), expected_gradient, 1e-4)


@pytest.mark.parametrize("change", [lambda model: model, with_own_logits], ids=["plain", "own logits"])
@pytest.mark.parametrize("float32_head", [False, True])
def test_under_autocast_with_a_teacher_in_half_precision(change, float32_head):
    model, other = change(tiny_model(initializer_range=0.1)), tiny_model(hidden_size=24, initializer_range=0.1)
    expected = gradient(model, own_divergence(model, other, AGENT, "kl").sum())
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        model_divergence(model, other.bfloat16(), *AGENT, metric="kl", float32_head=float32_head, **STEP)
    assert_near(accumulated(model), expected, 0.05)


def test_a_saving_must_be_exact_for_both(said):
    other = teacher()
    change_states(other, lambda states: states * torch.linspace(1, 2, states.shape[1])[:, None])
    assert_as_formula(tiny_model(), other)
    assert "LlamaForCausalLM scores one sequence at a time: the other model allows no more" in said()


def test_a_change_in_the_other_is_learnt_for_the_other(said):
    model, other = tiny_model(), teacher()
    model_divergence(model, other, *AGENT, metric="kl")
    other.config.final_logit_softcapping = 4.0
    assert_as_formula(model, other)
    assert "own logits" not in said()


@pytest.mark.parametrize("head", [{}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["v_proj", "lm_head"]}])
def test_none_turns_the_adapter_off(head):
    peft = pytest.importorskip("peft")
    base = tiny_model()
    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": ["v_proj"]} | head)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    trainable[-1].data *= 1.5
    trainable[0].requires_grad_(False)
    assert_as_formula(model, None, oracle=base)
    assert [weight.requires_grad for weight in trainable] == [False] + [True] * (len(trainable) - 1)
    with pytest.raises(ValueError, match="pass None to turn the adapter off"):
        model_divergence(model, model.get_base_model(), *AGENT, metric="kl")


def test_none_turns_off_an_adapter_that_transformers_loaded():
    peft = pytest.importorskip("peft")
    (model := tiny_model()).add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["v_proj"]))
    assert_as_formula(model, None, oracle=tiny_model())


@pytest.mark.parametrize("change", [lambda model: model, with_own_logits], ids=["plain", "own logits"])
def test_models_that_nearly_agree(change):
    model, other = change(tiny_model()), change(tiny_model())
    other.lm_head.weight.data *= 1.001
    expected = own_divergence(model, other, AGENT, "kl")
    assert expected.max() < 1e-4
    torch.testing.assert_close(model_divergence(model, other, *AGENT, metric="kl"), expected.float(), rtol=0.02, atol=0)


def test_tokens_that_both_models_ban_have_no_part():
    def banning(model):
        ban = torch.zeros(40).index_fill(0, torch.tensor([0, 39]), -math.inf)
        model.lm_head.forward = lambda hidden: torch.nn.functional.linear(hidden, model.lm_head.weight, ban)
        return model

    model = banning(tiny_model())
    loss = model_divergence(model, banning(tiny_model(hidden_size=8)), *AGENT, metric="reverse_kl").sum()
    assert 0 < loss < math.inf and gradient(model, loss).isfinite().all()


@pytest.mark.parametrize("change", [lambda model: model, with_own_logits], ids=["plain", "own logits"])
def test_without_a_scored_token_the_gradient_is_zero(change):
    model = change(tiny_model())
    loss = model_divergence(model, teacher(), *AGENT[:2], 0 * AGENT.mask, metric="kl", reduction="token-mean", **STEP)
    assert loss == 0 and all(not weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"other": None}, ValueError, "this LlamaForCausalLM has none"),
        ({"other": "teacher"}, TypeError, "other must be a Transformers model"),
        ({"vocab_size": 48}, ValueError, "model has 40 logits and other has 48"),
        ({"vocab_size": 32}, ValueError, r"input_ids must lie in \[0, 32\)"),
        ({"metric": "mse"}, ValueError, "metric must be"),
        ({"reduction": "mean"}, ValueError, "reduction must be"),
        ({"weights": torch.ones(2)}, ValueError, "weights must have the shape of input_ids"),
        ({"temperature": torch.arange(6.0).flip(0)[:, None]}, ValueError, "temperature must be positive"),
        ({"backward": False}, ValueError, "or pass backward=True"),
        ({"max_tokens": None}, ValueError, "needs max_tokens"),
        ({"backward": "yes"}, TypeError, "backward must be a function"),
    ],
)
def test_a_refusal_leaves_the_gradient_alone(options, error, message):
    model, options = tiny_model(), {"metric": "kl"} | STEP | options
    other = options.pop("other", tiny_model(vocab_size=options.pop("vocab_size", 40)))
    with pytest.raises(error, match=message):
        model_divergence(model, other, *AGENT, **options)
    assert not accumulated(model).any()
