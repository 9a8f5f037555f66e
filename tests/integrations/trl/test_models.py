"""The head against each model's own logits: families, adapters, precisions and images."""

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig
from torch import nn
from transformers import LlavaConfig, LlavaForConditionalGeneration

from tests.integrations.trl.support import (
    HOSTS,
    ROWS,
    VOCAB,
    assert_close,
    gradients,
    logit_scores,
    make_trainer,
    micro_batch,
    ours,
    run_loss,
    saved_model,
    scores,
    tiny_model,
)

MAMBA = {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
LATENT_ATTENTION = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8}
INKLING = {"logits_mup_width_multiplier": 2.0, "n_routed_experts": 8, "moe_intermediate_size": 8}
FAMILIES = {
    "untied": ("llama", {"tie_word_embeddings": False}),
    "tied": ("qwen3", {"tie_word_embeddings": True}),
    "bias": ("phi", {}),
    "gpt2": ("gpt2", {}),
    "softcap": ("gemma2", {"final_logit_softcapping": 1.5}),
    "recurrent softcap": ("recurrent_gemma", {"logits_soft_cap": 0.5, "block_types": ["attention"], "lru_width": 16}),
    "xlstm softcap": ("xlstm", {"output_logit_soft_cap": 0.2, "hidden_size": 128, "num_heads": 1}),
    "logit_scale": ("cohere", {"logit_scale": 0.4}),
    "logits_scaling divides": ("granite", {"logits_scaling": 3.0}),
    "logits_scaling multiplies": ("hyperclovax", {"logits_scaling": 0.5}),
    "lm_head_multiplier": ("falcon_h1", {"lm_head_multiplier": 0.3, **MAMBA}),
    "scaled hidden states": ("minicpm3", {"dim_model_base": 4, **LATENT_ATTENTION}),
    "padded vocabulary": ("inkling_text", {"vocab_size": 32, "unpadded_vocab_size": VOCAB, **INKLING}),
    "backbone under another name": ("llama4_text", {"intermediate_size_mlp": 16, "num_local_experts": 2}),
}
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
ADAPTERS = {
    "lora": lambda: LoraConfig(**LORA),
    "saved head": lambda: LoraConfig(**LORA, modules_to_save=["lm_head"]),
    "trainable tokens": lambda: LoraConfig(**LORA, trainable_token_indices=[3, 4]),
    "prompt tuning": lambda: PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def assert_scores_match_logits(trainer, tolerance=1e-5):
    model, inputs = trainer.model.eval(), micro_batch(trainer)
    results = []
    for logprobs, entropy in (scores(trainer, inputs), logit_scores(model, inputs, trainer.temperature)):
        loss = (logprobs * inputs["advantages"][:, None] + entropy).mean()
        results.append((logprobs, entropy, gradients(model, loss)))
    assert_close(*results, tolerance)
    return results[0][2]


@pytest.mark.parametrize(("family", "config"), FAMILIES.values(), ids=FAMILIES)
def test_families(family, config):
    model = tiny_model(family, **config)
    if (bias := model.get_output_embeddings().bias) is not None:
        nn.init.normal_(bias)
    assert_scores_match_logits(make_trainer(ours, model, temperature=0.8))


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("adapter", ADAPTERS.values(), ids=ADAPTERS)
def test_adapters(adapter, tied):
    trainer = make_trainer(ours, tiny_model(tie_word_embeddings=tied), peft_config=adapter())
    trainable = {name: value for name, value in trainer.model.named_parameters() if value.requires_grad}
    with torch.no_grad():
        for value in trainable.values():
            value += 0.1 * torch.randn_like(value)
    assert assert_scores_match_logits(trainer).keys() == trainable.keys()


def test_an_adapter_on_the_head_is_refused():
    with pytest.raises(ValueError, match="lm_head"):
        make_trainer(ours, tiny_model(), peft_config=LoraConfig(target_modules=["q_proj", "lm_head"]))


def test_a_head_with_its_own_forward_is_refused():
    class NormalisedHead(nn.Linear):
        def forward(self, hidden):
            return nn.functional.linear(hidden, nn.functional.normalize(self.weight))

    model = tiny_model()
    model.lm_head = NormalisedHead(16, VOCAB, bias=False)
    with pytest.raises(ValueError, match=r"lm_head .* got NormalisedHead"):
        make_trainer(ours, model)


@pytest.mark.parametrize("family", ["roberta", "modernbert-decoder"])
def test_a_head_of_several_layers_is_refused(family):
    with pytest.raises(ValueError, match="ForCausalLM is not supported: its lm_head"):
        make_trainer(ours, tiny_model(family, is_decoder=True))


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("float32_head", [False, True], ids=["bf16 head", "float32 head"])
@pytest.mark.parametrize("config", [{"model_init_kwargs": {"dtype": "bfloat16"}}, {"bf16": True}], ids=["bf16", "amp"])
def test_low_precision(config, float32_head, tied):
    model = saved_model(tie_word_embeddings=tied)
    stock, trainer = (make_trainer(host, model, cast_lm_head_to_fp32=float32_head, **config) for host in HOSTS)
    inputs = micro_batch(stock)
    # A float32 head gives float32's accuracy, on hidden states that are the same on both sides.
    assert_close(scores(trainer, inputs), scores(stock, inputs), 1e-5 if float32_head else 1e-2)
    actual, expected = (run_loss(each, inputs)[1] for each in (trainer, stock))
    for name, gradient in expected.items():
        assert actual[name].dtype == gradient.dtype
        assert (actual[name] - gradient).float().norm() < 0.03 * gradient.float().norm()


def test_images_reach_the_model():
    def llava():
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        vision |= {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 4}
        config = LlavaConfig(
            vision_config=vision, text_config=tiny_model().config, image_token_index=1, vision_feature_layer=-1
        )
        return LlavaForConditionalGeneration(config)

    stock, trainer = (make_trainer(host, llava()) for host in HOSTS)
    inputs = micro_batch(stock)
    inputs["prompt_ids"][:, -2] = 1
    inputs |= {"pixel_values": torch.randn(ROWS, 3, 4, 4), "num_images": [1] * ROWS}
    actual = run_loss(trainer, inputs)
    assert_close(actual, run_loss(stock, inputs))
    assert any("vision_tower" in name and gradient.any() for name, gradient in actual[1].items())
