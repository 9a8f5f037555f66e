"""Images, and other inputs that go to the model."""

import pytest
import torch

from tests.models.support import (
    IMAGE,
    NO_DROPOUT,
    SIZES,
    assert_as_own_forward,
    calls_made,
    padded,
    tiny_llava,
    tiny_model,
    tiny_vision_model,
)

WITH_IMAGES = padded(
    [([5, *[IMAGE] * 4, 6, 7], [8, 9]), ([5, *[IMAGE] * 4], [10, 11, 12]), ([3, *[IMAGE] * 4, 6], [8])]
)


@pytest.mark.parametrize("text", ["llama", "cohere", "granite", "gemma2"])
def test_images_keep_the_batch_padded(text, said):
    model = tiny_llava(text, logit_scale=0.25, logits_scaling=3.0, final_logit_softcapping=2.0)
    batch, pixels = WITH_IMAGES, torch.randn(3, 3, 8, 8)
    assert_as_own_forward(model, batch, pixel_values=pixels, inputs_of=lambda row, _: {"pixel_values": pixels[[row]]})
    assert "padded batch: the batch has further inputs (pixel_values)" in said()
    assert "own logits" not in said()
    assert calls_made(model)[0][0] == 1


@pytest.mark.parametrize("name", ["token_type_ids", "position_ids"])
def test_inputs_with_an_entry_for_each_token_move_with_the_tokens(name):
    model, batch = tiny_model("gpt2", **NO_DROPOUT), padded()
    values = torch.randint(1, 4, batch.mask.shape).cumsum(1)
    assert_as_own_forward(model, batch, inputs_of=lambda row, real: {name: values[row, real][None]}, **{name: values})


def test_multimodal_positions():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 2]}
    text = SIZES | {"num_attention_heads": 2, "head_dim": 8, "rope_parameters": rope}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 1, "patch_size": 2}
    model = tiny_vision_model("qwen2_vl", text_config=text, vision_config=vision, image_token_id=IMAGE)
    patches, grids, kinds = (
        torch.randn(3, 16, 24),
        torch.tensor([[1, 4, 4]] * 3),
        (WITH_IMAGES.input_ids == IMAGE).int(),
    )

    def inputs_of(row, real):
        return {
            "pixel_values": patches[row],
            "image_grid_thw": grids[[row]],
            "mm_token_type_ids": kinds[row, real][None],
        }

    inputs = {"pixel_values": patches.flatten(0, 1), "image_grid_thw": grids, "mm_token_type_ids": kinds}
    assert_as_own_forward(model, WITH_IMAGES, inputs_of=inputs_of, **inputs)
    assert_as_own_forward(model)
    assert calls_made(model)[0][0] == 1


def test_a_model_that_bans_its_image_tokens(said):
    codes = {"embed_dim": 4, "num_embeddings": 4, "base_channels": 32, "channel_multiplier": [1], "latent_channels": 4}
    vocabulary = {"<image>": IMAGE, "IMGIMGAZ": 37, "IMGIMGBZ": 38}
    model = tiny_vision_model("chameleon", vq_config=codes, vocabulary_map=vocabulary, **SIZES)
    assert_as_own_forward(model)
    assert "it changes its logits by more than a fixed scale" in said()
    assert calls_made(model)[0][0] == 1
