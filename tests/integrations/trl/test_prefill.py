"""Generation runs each prompt once, and gives what it gives without that."""

import pytest
import torch
from peft import LoraConfig

from rlkernels.integrations.trl.prefill import shared_prefill
from tests.integrations.trl.support import HOSTS, make_trainer, ours, saved_model, tiny_model
from tests.models import test_families
from tests.models.support import IMAGE, tiny_llava

PROMPTS = torch.tensor([[0, 0, 5, 6, 7, 8, 9], [11, 12, 13, 14, 15, 16, 17]])[[0, 1, 0, 1, 1]]
SAMPLING = {"do_sample": True, "max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0, "use_cache": True}
DELTA_RULE = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}


def logits(model, prompts, **options):
    torch.manual_seed(0)
    options = SAMPLING | {"output_logits": True, "return_dict_in_generate": True} | options
    return torch.stack(model.generate(input_ids=prompts, attention_mask=(prompts != 0).long(), **options).logits)


def rows_of_prefill(model, prompts=PROMPTS, **options):
    expected, rows = logits(model, prompts, **options), []
    counting = model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: rows.append(len(ids[0])))
    with counting, shared_prefill(model):
        torch.testing.assert_close(logits(model, prompts, **options), expected, rtol=1e-4, atol=1e-4)
    return rows[0]


@pytest.mark.parametrize(
    ("family", "config", "options", "rows"),
    [
        ("llama", {}, {}, 2),
        ("llama", {}, {"prefill_chunk_size": 4}, 2),
        ("llama", {}, {"num_beams": 2}, 2),
        ("mistral", {"sliding_window": 3}, {}, 2),
        ("qwen3_5_text", DELTA_RULE, {}, 2),
        ("llama", {}, {"cache_implementation": "static", "disable_compile": True}, 5),
        ("llama", {}, {"use_cache": False}, 5),
        ("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 16}, {}, 5),
    ],
    ids=str,
)
def test_a_prompt_runs_once_if_its_cache_can_be_repeated(family, config, options, rows):
    assert rows_of_prefill(tiny_model(family, **config).eval(), **options) == rows


def test_equal_tokens_with_different_images_are_not_shared():
    model, prompts = tiny_llava().eval(), torch.tensor([[5, *[IMAGE] * 4, 6]] * 2)
    assert rows_of_prefill(model, prompts, pixel_values=torch.randn(2, 3, 8, 8), suppress_tokens=[IMAGE]) == 2
    assert rows_of_prefill(model, prompts[:, [0, 5]], suppress_tokens=[IMAGE]) == 1


def test_an_error_leaves_no_hook():
    model = tiny_model()
    with pytest.raises(IndexError), shared_prefill(model):
        logits(model, PROMPTS + 99)
    assert not model._forward_hooks and not model._forward_pre_hooks


def generated(host, model=None, **config):
    """The completions of two groups of two, and the rows of the prefill."""
    trainer, rows = make_trainer(host, model, **config), []
    trainer.model.train()
    for _ in range(2):  # the first time, the model is checked
        torch.manual_seed(0)
        rows.clear()
        with trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: rows.append(len(ids[0]))):
            completions = trainer._generate(["w2 w3 w4"] * 2 + ["w5"] * 2)[1]
    return completions, rows[0]


def test_the_trainer_samples_stock_trls_tokens():
    (expected, stock_rows), (completions, rows) = (generated(host) for host in HOSTS)
    assert completions == expected and len(set(map(tuple, completions))) == 4
    assert (stock_rows, rows, generated(ours, savings=False)[1]) == (4, 2, 4)


def test_rollouts_share_neither_noise_nor_an_adapter_that_reads_whole_rows():
    assert generated(ours, saved_model(attention_dropout=0.5))[1] == 4
    activated = LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", alora_invocation_tokens=[3])
    assert generated(ours, peft_config=activated)[1] == 4
    assert generated(ours, peft_config=LoraConfig(r=2, target_modules=["q_proj"]))[1] == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("auto", "family"), test_families.FAMILIES)
def test_every_family_generates_as_it_does_by_itself(auto, family):
    try:
        model = test_families.build(auto, family)
        logits(model, PROMPTS)  # BigBird builds new layers in its first forward, which draws random numbers
    except Exception as error:
        pytest.skip(f"it does not generate at this size: {error!r:.100}")
    rows_of_prefill(model)
