"""Families built tiny. Those that the manual names take the path that it gives, and no other is silently wrong."""

import re
from pathlib import Path

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

import rlkernels as rk
from rlkernels.integrations.transformers import model_policy_backward
from rlkernels.models import dispatch
from tests.models.support import (
    ROLLOUTS,
    accumulated,
    assert_as_own_forward,
    assert_near,
    gradient,
    own_logprobs,
    padded,
    upstream,
    with_long_memory,
)

FAMILIES = [
    pytest.param(auto, family, id=f"{kind}-{family}")
    for kind, auto, families in (
        ("causal", AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        ("vision", AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    )
    for family in families
]
VOCAB, LAYERS, MOST_PARAMETERS = 128, 4, 20_000_000
# Each family's own names for its sizes, by the value that they get.
NAMES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    LAYERS: "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_experts n_routed_experts "
    "num_local_experts moe_num_experts num_attention_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_key_value_heads mamba_n_heads mamba_num_heads linear_num_key_heads "
    "linear_num_value_heads linear_num_heads",
    64: "hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size out_hidden_size lru_width "
    "attention_hidden_size",
    32: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff dff d_inner dim_ff "
    "intermediate_size_mlp moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size dense_intermediate_size mamba_d_head mamba_head_dim",
    16: "head_dim global_head_dim kv_channels v_head_dim q_lora_rank kv_lora_rank linear_key_head_dim "
    "linear_value_head_dim linear_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size "
    "mamba_chunk_size chunk_size",
    5: "sliding_window attention_chunk_size window_size attention_window_size",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts depth",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SIZES = {name: size for size, names in NAMES.items() for name in names.split()}
# What the defaults leave open, or tie to another size.
SPECIAL = {
    "chameleon": {"vocabulary_map": {"<image>": 127, "IMGIMGAZ": 126}, "vq_config": {"channel_multiplier": [1]}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 32},
}
NEED_SECTIONS = ("glm46v", "glm4v", "glm4v_moe", "glm_ocr", "glmga", "paddleocr_vl", "qwen2_5_vl", "qwen2_vl")
# The last sequence is longer than the sample on which the layouts are tried.
BATCH = padded([*ROLLOUTS[:4], ([5, 6, 7, 8], list(range(40, 64)))])
# How a row of the manual's table starts, and what is logged for its families.
PATHS = {"Every saving": "scores each distinct token once, in a prefix tree", "Padded": "scores a padded batch"}
MANUAL = (Path(__file__).parents[2] / "docs/models.md").read_text()
DOCUMENTED = [
    (family, message)
    for start, message in PATHS.items()
    for row in re.findall(rf"^\| {start}.*", MANUAL, re.MULTILINE)
    for family in re.findall(r"`(\w+)`", row)
]
compared = []


def shrunk(settings):
    """A config's dict, with small sizes, and with each kind of layer that it had."""
    depth = settings.get("num_hidden_layers")
    small = {}
    for name, value in settings.items():
        if name == "mrope_section":
            value = [2, 3, 3]
        elif name == "per_layer_config":
            continue
        elif isinstance(value, dict):
            value = shrunk(value)
        elif isinstance(value, list) and len(value) == depth:
            kinds = [item for index, item in enumerate(value) if item not in value[:index]]
            value = (kinds * LAYERS)[:LAYERS]
        elif name in SIZES and (type(value) is int or (value is None and name in ("head_dim", "num_key_value_heads"))):
            value = SIZES[name]
        elif str(name).endswith(("token_id", "token_index")) and type(value) is int and value >= VOCAB:
            value = VOCAB - 1 - value % 16
        small[name] = value
    if "qk_rope_head_dim" in small:
        small |= {name: size for name, size in (("head_dim", 8), ("qk_head_dim", 16)) if name in small}
    return small


def build(auto, family):
    kind = CONFIG_MAPPING[family]
    settings = shrunk(kind().to_dict()) | SPECIAL.get(family, {})
    if family in NEED_SECTIONS:
        settings["text_config"]["rope_parameters"] |= {"mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    config = kind.from_dict(settings)
    if config.is_encoder_decoder and auto is AutoModelForImageTextToText:
        pytest.skip("an encoder-decoder")
    config.is_decoder = True
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > MOST_PARAMETERS:
            pytest.skip("it stays too large")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    # Many gates and biases start at 0, where a layer that mixes tokens would hide.
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return with_long_memory(model)


@pytest.fixture(autouse=True)
def _short_trunks_are_held(monkeypatch):
    monkeypatch.setattr(dispatch, "_CPU_CALL_COST", 1)


def assert_step_as_each_alone(model, own_gradient):
    model.zero_grad()
    arguments = BATCH.input_ids, BATCH.attention_mask, None, -upstream(BATCH), BATCH.mask
    step = model_policy_backward(model, *arguments, objective=rk.Reinforce(), reduction="token-sum", max_tokens=1)
    assert_near(accumulated(model), own_gradient, 2e-4)
    return step.work


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "message"), DOCUMENTED, ids=[family for family, _ in DOCUMENTED])
def test_the_path_that_the_manual_gives(family, message, said):
    is_vision = family in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    model = build(AutoModelForImageTextToText if is_vision else AutoModelForCausalLM, family)
    work = assert_step_as_each_alone(model, gradient(model, (own_logprobs(model, BATCH) * upstream(BATCH)).sum()))
    assert said().startswith(f"{type(model).__name__} {message}")
    assert "own logits" not in said()
    assert (work.tokens_run == 4 + 6 + 1 + 23 + 3) == ("tree" in message)


def test_the_manual_names_enough_families():
    assert len(DOCUMENTED) >= 20


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("auto", "family"), FAMILIES)
def test_as_its_own_forward(auto, family, said, record_property):
    try:
        model = build(auto, family)
        own = gradient(model, (own_logprobs(model, BATCH) * upstream(BATCH)).sum())
    except Exception as error:
        pytest.skip(f"its own forward does not run at this size: {error!r:.100}")
    if not own.isfinite().all():
        pytest.skip("its own gradient is not finite at this size")
    assert_as_own_forward(model, BATCH, tolerance=2e-4)
    assert_step_as_each_alone(model, own)
    record_property("path", said())
    compared.append(family)


@pytest.mark.slow
def test_most_families_could_be_built(request):
    selected = sum(item.originalname == "test_as_its_own_forward" for item in request.session.items)
    assert len(compared) >= 2 * selected // 3
