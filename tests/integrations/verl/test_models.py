"""Every input reaches the model, and no sequence sees another, whatever the model and verl's layout."""

import pytest
import torch

from rlkernels.integrations.verl import _engine, _patches
from tests.integrations.verl import pictures
from tests.integrations.verl.updates import (
    PROMPT_WIDTH,
    SGD,
    actor,
    assert_same_update,
    groups,
    infer,
    pair,
    rollouts,
    update,
    weights,
)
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
REWRITES = pytest.mark.skipif(not pictures.HAS_REWRITES, reason="`make test-verl-pins` has verl's Transformers")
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


@pytest.fixture(autouse=True)
def own_forwards():
    """verl rewrites classes for the whole process."""
    yield
    for kind, forward in _patches._own_forwards.items():
        if kind.forward.__module__.startswith("verl.models."):
            kind.forward = forward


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


def test_qwen3_5_shares_prefixes_on_text_and_images(tmp_path):
    model, fields = vision.MODELS["qwen3_5"](), rollouts()
    model.save_pretrained(tmp_path)
    fields["input_ids"] %= IMAGE
    fields["input_ids"][1], fields["attention_mask"][1] = fields["input_ids"][0], fields["attention_mask"][0]
    fields["response_mask"][1], fields["position_ids"][1] = fields["response_mask"][0], fields["position_ids"][0]
    fields["position_ids"] = fields["position_ids"][:, None].repeat(1, 4, 1)
    mask = torch.nn.functional.pad(fields["response_mask"], (PROMPT_WIDTH, 0))
    expected = own_logprobs(model, Batch(fields["input_ids"], fields["attention_mask"], mask))[:, PROMPT_WIDTH:]
    same = vision.Pictures("qwen3_5", pictures.ROLLOUTS)
    with_images = own_logprobs(model, same.batch, inputs_of=same.of_row)[:, -3:]
    fused = actor(tmp_path, True, model=PACKED, strategy="fsdp")
    torch.testing.assert_close(infer(fused, fields, as_legacy_sends, temperature=1.0)[0], expected)

    metrics = update(fused, fields, as_legacy_sends)
    assert metrics["grad_norm"] > 0
    assert metrics["work/tokens_run"] <= metrics["work/tokens_given"] - fields["attention_mask"][1].sum()

    fields, images = pictures.with_images("qwen3_5", model)
    fused = actor(tmp_path, True, model=PACKED, micro_batch_size=1)
    options = {"send": as_legacy_sends, "multi_modal_inputs": images, "temperature": 1.0}
    torch.testing.assert_close(infer(fused, fields, **options)[0], with_images)
    assert update(fused, fields, **options)["work/tokens_run"] <= 1.1 * pictures.DISTINCT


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


@pytest.mark.parametrize(
    ("family", "strategy"),
    [
        ("llava", "fsdp"),
        *(pytest.param(family, "fsdp", marks=REWRITES) for family in ("qwen2_5_vl", "qwen3_vl", "qwen3_5")),
        *(pytest.param(family, "fsdp2", marks=REWRITES) for family in ("qwen3_vl", "qwen3_5")),
    ],
)
def test_a_group_shares_its_image_across_micro_batches(family, strategy, tmp_path):
    (model := vision.MODELS[family]()).save_pretrained(tmp_path)
    fields, images = pictures.with_images(family, model)
    fused = actor(tmp_path, True, model=PADDED, strategy=strategy, micro_batch_size=1)
    # verl's rewrite of Qwen2.5-VL fails on a micro-batch without images.
    stock = actor(tmp_path, False, "dppo_tv", model=PADDED, strategy=strategy, micro_batch_size=1)
    fields, images = (fields[:6], images[:6]) if family == "qwen2_5_vl" else (fields, images)
    assert pictures.assert_as_verl(stock, fused, fields, images)["work/tokens_run"] <= 1.1 * pictures.DISTINCT
    assert bool(_patches.rewritten_classes(fused.engine.module)) == (family != "llava")


def test_a_rewritten_forward_is_left_out_of_a_plan_and_then_put_back(tmp_path, monkeypatch):
    def forward(*_, **__):
        raise AssertionError("verl's rewrite ran")

    forward.__module__ = "verl.models.transformers.llama"
    (model := tiny_model()).save_pretrained(tmp_path)
    stock, fused = pair(tmp_path)
    expected = update(stock, groups())
    monkeypatch.setattr(type(model), "forward", forward)
    assert update(fused, groups())["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)
    assert type(model).forward is forward


@REWRITES
@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
def test_a_vision_tower_that_sees_no_image_decays_as_under_verls_rewrite(strategy, tmp_path):
    (model := vision.MODELS["qwen3_vl"]()).save_pretrained(tmp_path)
    text = pictures.with_images("qwen3_vl", model)[0][6:]
    text["advantages"] *= 1e-30
    decaying = {"optimizer": SGD | {"weight_decay": 1.0}, "wrap_policy": {"min_num_params": 50}}
    fused = actor(tmp_path, True, strategy=strategy, micro_batch_size=2, **decaying)
    before = weights(fused)
    update(fused, text, as_legacy_sends, mini_batch_size=2)
    torch.testing.assert_close(weights(fused), 0.9 * before)


def test_images_that_verl_cannot_join_run_in_its_micro_batches(tmp_path):
    (model := tiny_llava()).save_pretrained(tmp_path)
    fields, images = pictures.with_images("llava", model)
    for row, image in enumerate(images[:6]):
        image["unread"] = torch.zeros(1, 1 + row)
    workers = pair(tmp_path, model=PADDED, strategy="fsdp", micro_batch_size=1)
    assert pictures.assert_as_verl(*workers, fields, images)["work/calls"] >= len(fields)


@LAYOUTS
def test_a_rewrite_that_we_cannot_take_back_keeps_verls_layout(layout, tmp_path, monkeypatch):
    """Llama stands in, since verl's rewrites need an older Transformers."""
    monkeypatch.setattr(_patches, "rewritten_classes", lambda model: {object})
    monkeypatch.delattr(_engine, "score_batch")
    monkeypatch.delattr(_engine, "WholeStep")
    tiny_model().save_pretrained(tmp_path)
    assert_same_update(*pair(tmp_path, model=layout), rollouts().set("temperature", torch.linspace(0.5, 1.5, 8)))
