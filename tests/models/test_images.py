"""Images, and other inputs that go to the model."""

import pytest
import torch

import rlkernels as rk
from rlkernels.integrations.transformers import model_logprobs, model_policy_backward, model_policy_loss
from rlkernels.models import dispatch
from tests.models.support import (
    IMAGE,
    NO_DROPOUT,
    SIZES,
    TREE,
    accumulated,
    assert_as_own_forward,
    assert_near,
    calls_made,
    gradient,
    own_logprobs,
    padded,
    tiny_llava,
    tiny_model,
    tiny_vision_model,
)
from tests.models.vision import ADVANTAGES, DISTINCT, MODELS, ROLLOUTS, Pictures, tower_of


@pytest.mark.parametrize("family", ["llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_equal_images_are_shared_and_seen_once(family, said):
    model, pictures, seen = MODELS[family](), Pictures(family), []
    assert_as_own_forward(model, pictures.batch, inputs_of=pictures.of_row, **pictures.inputs)
    assert said().endswith("in a prefix tree")
    with tower_of(model).register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0]))):
        assert calls_made(model, pictures.batch, **pictures.inputs) == [(1, DISTINCT, True)]
    assert seen[-1] == len(torch.cat(pictures.pixels))


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_a_step_under_a_budget(family, checkpointing, monkeypatch):
    monkeypatch.setattr(dispatch, "_CPU_CALL_COST", 1)
    model, pictures = MODELS[family](), Pictures(family)
    ids, real, mask = batch = pictures.batch
    own = own_logprobs(model, batch, inputs_of=pictures.of_row)
    expected = gradient(model, -(own * ADVANTAGES[:, None]).sum())
    if checkpointing:
        model.gradient_checkpointing_enable()
    model.zero_grad()
    options = {"objective": rk.Reinforce(), "reduction": "token-sum", "max_tokens": 1}
    _, _, scores, work = model_policy_backward(model, ids, real, None, ADVANTAGES, mask, **options, **pictures.inputs)
    assert_near(scores.logprobs, own)
    assert_near(accumulated(model), expected, 1e-4)
    assert work.tokens_with_gradient < work.tokens_run
    # The tokens of an image of Gemma 3 see each other in both directions.
    assert (work.tokens_run <= 1.1 * DISTINCT) == (family != "gemma3")


@pytest.mark.parametrize(
    ("family", "trained"), [("llava", "projector"), ("qwen2_5_vl", "visual"), ("qwen3_5", "visual")]
)
def test_text_passes_a_gradient_to_a_trunks_image_through_frozen_layers(family, trained, monkeypatch):
    monkeypatch.setattr(dispatch, "_CPU_CALL_COST", 1)
    model, pictures = MODELS[family](), Pictures(family)
    for name, weight in model.named_parameters():
        weight.requires_grad_(trained in name)
    ids, real, mask = pictures.batch
    expected = gradient(model, -(own_logprobs(model, pictures.batch, inputs_of=pictures.of_row).T @ ADVANTAGES).sum())
    options = {"objective": rk.Reinforce(), "reduction": "token-sum"} | pictures.inputs
    assert not gradient(model, model_policy_loss(model, ids, real, None, 0 * ADVANTAGES, mask, **options).loss).any()
    model_policy_backward(model, ids, real, None, ADVANTAGES, mask, max_tokens=1, **options)
    assert_near(accumulated(model), expected, 1e-4)


def test_a_lora_and_an_image_that_ends_a_sequence():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_llava(), config)
    pictures = Pictures("llava", [([5], [6, "a"]), ([5], [6, "b"]), *ROLLOUTS[:2]])
    assert_as_own_forward(model, pictures.batch, inputs_of=pictures.of_row, **pictures.inputs)


def test_images_that_differ_in_one_bit_or_only_in_order_are_not_shared():
    model, batch = tiny_llava(), padded([([5, *[IMAGE] * 4], [8, 9])] * 3)
    pixels = torch.randint(9, (1, 3, 8, 8)).float().repeat(3, 1, 1, 1)
    pixels[1] = pixels[1].flip(2)
    pixels[2, 0, 0, 0] = pixels[2, 0, 0, 0].nextafter(torch.tensor(10.0))
    assert calls_made(model, batch, pixel_values=pixels) == [(1, 1 + 3 * 5, True)]


def test_token_types_without_an_image_lose_no_saving():
    model = MODELS["gemma3"]()
    pictures = Pictures("gemma3")
    model_logprobs(model, *pictures.batch, **pictures.inputs)
    zeros = torch.zeros_like(padded().input_ids)
    assert_as_own_forward(
        model, inputs_of=lambda row, real: {"token_type_ids": zeros[row, real][None]}, token_type_ids=zeros
    )
    assert calls_made(model, token_type_ids=zeros) == TREE


@pytest.mark.parametrize("text", ["cohere", "granite", "gemma2"])
def test_a_wrapper_that_ignores_its_text_models_scale(text, said):
    model = tiny_llava(text, logit_scale=0.25, logits_scaling=3.0, final_logit_softcapping=2.0)
    pictures = Pictures("llava")
    assert_as_own_forward(model, pictures.batch, inputs_of=pictures.of_row, **pictures.inputs)
    assert "own logits" not in said()


def test_inputs_that_cannot_be_divided_need_one_padded_call(said):
    model, pictures = tiny_llava(), Pictures("llava")
    layer = {"vision_feature_layer": -2}
    inputs = pictures.inputs | layer
    assert_as_own_forward(model, pictures.batch, inputs_of=lambda *row: pictures.of_row(*row) | layer, **inputs)
    assert "padded batch: the batch has further inputs (pixel_values, vision_feature_layer)" in said()
    with torch.no_grad(), pytest.raises(ValueError, match=r"max_tokens must be at least \d+ for this batch"):
        model_logprobs(model, *pictures.batch, max_tokens=20, **inputs)


@pytest.mark.parametrize("name", ["token_type_ids", "position_ids"])
@pytest.mark.parametrize("savings", [True, False])
def test_inputs_with_an_entry_for_each_token_move_with_the_tokens(name, savings):
    model, batch = tiny_model("gpt2", **NO_DROPOUT), padded()
    values = (torch.rand(batch.mask.shape) < 0.2).cumsum(1) + torch.arange(11)
    options = {name: values, "savings": savings}
    assert_as_own_forward(model, batch, inputs_of=lambda row, real: {name: values[row, real][None]}, **options)
    assert calls_made(model, **options)[0][0] == (1 if savings else 7)


def test_a_model_that_bans_its_image_tokens(said):
    codes = {"embed_dim": 4, "num_embeddings": 4, "base_channels": 32, "channel_multiplier": [1], "latent_channels": 4}
    vocabulary = {"<image>": IMAGE, "IMGIMGAZ": 37, "IMGIMGBZ": 38}
    model = tiny_vision_model("chameleon", vq_config=codes, vocabulary_map=vocabulary, **SIZES)
    assert_as_own_forward(model)
    assert "it changes its logits by more than a fixed scale" in said()
    assert calls_made(model)[0][0] == 1
