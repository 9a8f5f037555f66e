"""Every input reaches the model, and no sequence sees another, whatever the model and verl's layout."""

import inspect
import re

import pytest
import torch
from verl.models.transformers import monkey_patch

from rlkernels.integrations.verl import _engine
from tests.integrations.verl.updates import PROMPT_WIDTH, actor, assert_same_update, infer, pair, rollouts, update
from tests.integrations.verl.worker import PACKED, PADDED, as_legacy_sends, on_the_cpu, padded_fields
from tests.models import vision
from tests.models.support import (
    CONVOLUTIONAL,
    EXPERTS,
    IMAGE,
    UNKNOWN_RECURRENCE,
    Batch,
    own_logprobs,
    padded,
    tiny_llava,
    tiny_model,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
LAYOUTS = pytest.mark.parametrize("layout", [PADDED, PACKED], ids=["padded", "padding-free"])
DELTA_RULE = {
    "family": "qwen3_next",
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 8,
    "partial_rotary_factor": 0.5,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 4),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **EXPERTS,
}
UNPACKABLE = {
    "LFM2": lambda: tiny_model(**CONVOLUTIONAL),
    "Jamba": lambda: tiny_model(**UNKNOWN_RECURRENCE),
    "Qwen3-Next": lambda: tiny_model(**DELTA_RULE),
    "Llava on LFM2": lambda: tiny_llava("lfm2", layer_types=CONVOLUTIONAL["layer_types"]),
}


@pytest.fixture(scope="module", autouse=True)
def cpu():
    with on_the_cpu():
        yield


def tiny_phi4():
    """Multimodal without a `text_config`. An image is five tokens."""
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision = {"num_hidden_layers": 2, "image_size": 8, "crop_size": 8, "patch_size": 4, "image_token_id": IMAGE}
    channels = ("ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels")
    audio = {"num_blocks": 1, "audio_token_id": IMAGE - 1} | dict.fromkeys(channels, 8)
    return tiny_model("phi4_multimodal", vision_config=tower | vision, audio_config=tower | audio)


def with_an_image(n_tokens):
    input_ids, attention_mask, mask = padded([([2, *[IMAGE] * n_tokens], [4, 7, 9]), ([3, 5], [4, 7]), ([3, 5], [8])])
    live = mask[:, 1 + n_tokens :]
    responses = {"old_log_probs": -3.0 * live, "advantages": torch.tensor([[1.0], [0.0], [-1.0]]) * live}
    return padded_fields(input_ids, attention_mask, 1 + n_tokens, response_mask=live, **responses)


@pytest.mark.parametrize("name", UNPACKABLE)
def test_a_model_that_verl_cannot_pack_gives_each_sequence_its_own_result(name, tmp_path):
    model, fields = UNPACKABLE[name](), rollouts()
    model.save_pretrained(tmp_path)
    mask = torch.nn.functional.pad(fields["response_mask"], (PROMPT_WIDTH, 0))
    expected = own_logprobs(model, Batch(fields["input_ids"], fields["attention_mask"], mask))[:, PROMPT_WIDTH:]
    fused = actor(tmp_path, True, model=PACKED, strategy="fsdp")
    torch.testing.assert_close(infer(fused, fields, temperature=1.0)[0], expected)
    # verl's own padding-free row leaks on these models, so the update is compared with that of its padded batch.
    assert_same_update(actor(tmp_path, False, "dppo_tv", model=PADDED, strategy="fsdp"), fused, fields)


def test_qwen3_5_shares_prefixes_on_text_and_still_sees_images(tmp_path):
    model, fields = vision.MODELS["qwen3_5"](), rollouts()
    model.save_pretrained(tmp_path)
    fields["input_ids"] %= IMAGE
    fields["input_ids"][1], fields["attention_mask"][1] = fields["input_ids"][0], fields["attention_mask"][0]
    fields["response_mask"][1], fields["position_ids"][1] = fields["response_mask"][0], fields["position_ids"][0]
    fields["position_ids"] = fields["position_ids"][:, None].repeat(1, 4, 1)
    mask = torch.nn.functional.pad(fields["response_mask"], (PROMPT_WIDTH, 0))
    expected = own_logprobs(model, Batch(fields["input_ids"], fields["attention_mask"], mask))[:, PROMPT_WIDTH:]
    fused = actor(tmp_path, True, model=PACKED, strategy="fsdp")
    torch.testing.assert_close(infer(fused, fields, as_legacy_sends, temperature=1.0)[0], expected)

    pictures = vision.Pictures("qwen3_5", [([2, "a"], [4, 7, 9]), ([3, 5], [4, 7]), ([3, 5], [8])])
    with_image, image = with_an_image(4), pictures.of_row(0, slice(None))
    positions, _ = model.model.get_rope_index(
        pictures.batch.input_ids,
        attention_mask=pictures.batch.attention_mask,
        mm_token_type_ids=pictures.inputs["mm_token_type_ids"],
        image_grid_thw=image["image_grid_thw"],
    )
    with_image["position_ids"] = torch.cat([with_image["position_ids"][None], positions]).transpose(0, 1)
    images = [{name: image[name] for name in ("pixel_values", "image_grid_thw")}, {}, None]
    expected = own_logprobs(model, pictures.batch, inputs_of=pictures.of_row)[:, 5:]
    of_three = actor(tmp_path, True, model=PACKED, strategy="fsdp", micro_batch_size=3)
    actual = infer(of_three, with_image, as_legacy_sends, temperature=1.0, multi_modal_inputs=images)[0]
    torch.testing.assert_close(actual, expected)

    metrics = update(fused, fields, as_legacy_sends)
    assert metrics["grad_norm"] > 0
    assert metrics["work/tokens_run"] <= metrics["work/tokens_given"] - fields["attention_mask"][1].sum()


def test_a_setting_that_needs_a_packed_row_is_refused_on_such_a_model(tmp_path):
    UNPACKABLE["LFM2"]().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"pad_to_length needs several sequences in one row, where lfm2 .* result: \w"):
        infer(actor(tmp_path, True, model=PACKED, pad_to_length=True), rollouts(), temperature=1.0)


@LAYOUTS
@pytest.mark.parametrize(
    ("model", "n_tokens", "image"),
    [
        (tiny_llava, 4, {"pixel_values": (1, 3, 8, 8)}),
        (tiny_phi4, 5, {"image_pixel_values": (1, 2, 3, 8, 8)}),
    ],
    ids=["Llava", "Phi-4"],
)
def test_images_reach_the_model(model, n_tokens, image, layout, tmp_path):
    model().save_pretrained(tmp_path)
    image = {name: torch.randn(shape) for name, shape in image.items()}
    if model is tiny_phi4:
        image |= {"image_sizes": torch.tensor([[8, 8]]), "image_attention_mask": torch.ones(1, 2, 2, 2)}
    fields, images = with_an_image(n_tokens), [image, {}, None]
    stock, fused = pair(tmp_path, model=layout, strategy="fsdp", micro_batch_size=3)
    expected, got = (infer(worker, fields, temperature=1.0, multi_modal_inputs=images)[0] for worker in (stock, fused))
    torch.testing.assert_close(got, expected * fields["response_mask"])
    assert not torch.allclose(got[0], infer(fused, fields, temperature=1.0)[0][0], atol=1e-3)
    assert_same_update(stock, fused, fields, mini_batch_size=3, multi_modal_inputs=images)


def test_positions_reach_the_model_and_its_head_may_be_tied(tmp_path):
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    workers, fields = pair(tmp_path, model=PADDED), rollouts()
    assert_same_update(*workers, fields)
    assert_same_update(*workers, fields.set("position_ids", 2 * fields["position_ids"]))


@LAYOUTS
def test_a_family_that_verl_rewrites_keeps_verls_layout(layout, tmp_path, monkeypatch):
    """Llama stands in, since verl's rewrites need an older Transformers."""
    monkeypatch.setattr(_engine, "REWRITTEN_FAMILIES", {"llama"})
    monkeypatch.delattr(_engine, "score_batch")
    tiny_model().save_pretrained(tmp_path)
    assert_same_update(*pair(tmp_path, model=layout), rollouts().set("temperature", torch.linspace(0.5, 1.5, 8)))


def test_the_families_that_verl_rewrites_are_those_of_its_source():
    branches = re.findall(r"if model\.config\.model_type (.*):", inspect.getsource(monkey_patch.apply_monkey_patch))
    assert {name for branch in branches for name in re.findall(r'"([a-z]\w+)"', branch)} == _engine.REWRITTEN_FAMILIES
