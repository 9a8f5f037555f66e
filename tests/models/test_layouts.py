"""Which layout each kind of model gets, and that each gives the model's own gradient."""

import pytest
import torch

from rlkernels.integrations.transformers import model_logprobs
from tests.models.support import (
    ALONE,
    EXPERTS,
    NO_DROPOUT,
    PACKED,
    PADDED,
    ROLLOUTS,
    TREE,
    UNKNOWN_RECURRENCE,
    assert_as_own_forward,
    assert_near,
    calls_made,
    change_states,
    gradient,
    own_logprobs,
    padded,
    tiny_model,
    upstream,
)

MIXED = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
FAST = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 2.0, **MIXED},
    "gpt2": NO_DROPOUT,
    "gpt_oss": EXPERTS | MIXED,
    "llama4_text": {"attention_chunk_size": 16, "intermediate_size_mlp": 8, **EXPERTS},
}


@pytest.mark.parametrize("family", FAST)
def test_windows_softcaps_and_sinks_run_each_distinct_token_once(family, said):
    model = tiny_model(family, **FAST[family])
    assert_as_own_forward(model)
    assert calls_made(model) == TREE
    assert said() == f"{type(model).__name__} scores each distinct token once, in a prefix tree"


def test_eager_attention_with_a_window():
    model = tiny_model("mistral", sliding_window=4, attn_implementation="eager")
    assert_as_own_forward(model)
    assert calls_made(model) == TREE


def test_attention_in_chunks_is_packed_but_not_shared(said):
    model = tiny_model("llama4_text", **FAST["llama4_text"] | {"attention_chunk_size": 3})
    assert_as_own_forward(model)
    assert calls_made(model) == PACKED
    assert "its attention has chunks of 3 tokens" in said()


def test_a_row_never_reaches_the_index_at_which_llama_4_sharpens_its_attention():
    model = tiny_model("llama4_text", floor_scale=20, no_rope_layers=[0, 1], **FAST["llama4_text"])
    batch = padded([*ROLLOUTS, ([2, 3], [4] * 7)])
    assert_as_own_forward(model, batch)
    assert max(width for _, width, _ in calls_made(model, batch)) <= 19


@pytest.mark.parametrize("config", [{"family": "gpt2"}, {"attention_dropout": 0.1}])
def test_active_dropout_packs_but_does_not_share(config, said):
    model = tiny_model(**config)
    assert calls_made(model) == PACKED
    assert "shares no prefix: it draws random numbers" in said()
    assert calls_made(model.eval()) == TREE


def test_dropout_that_is_turned_on_later_is_seen():
    model = tiny_model("gpt2", **NO_DROPOUT)
    assert calls_made(model) == TREE
    model.transformer.drop.p = 0.1
    assert calls_made(model) == PACKED


def test_the_checks_leave_the_random_state_and_the_modes_alone():
    model, batch = tiny_model("gpt2"), padded()
    model.transformer.h[0].eval()
    modes = [module.training for module in model.modules()]
    results = []
    for _ in range(2):
        torch.manual_seed(3)
        results.append((model_logprobs(model, *batch).logprobs, torch.get_rng_state()))
    assert all(map(torch.equal, *results))
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (UNKNOWN_RECURRENCE, "mixes tokens outside attention"),
        ({"family": "mamba", "state_size": 4}, "does not leave its attention to"),
        ({"family": "bloom"}, "does not leave its attention to"),
        ({"family": "llama4_text", "floor_scale": 4, "no_rope_layers": [0, 1], **FAST["llama4_text"]}, "padded"),
    ],
)
def test_models_that_a_tree_would_change_stay_padded(config, reason, said):
    model = tiny_model(**config)
    assert_as_own_forward(model)
    longer = padded([*ROLLOUTS, ([2, 3], [4] * 7)])
    assert calls_made(model, longer) == [(8, 11, True)]
    assert reason in said()


def test_a_leak_too_small_for_any_tolerance_is_found(said):
    model = tiny_model(**UNKNOWN_RECURRENCE).bfloat16()
    model.model.layers[0].mamba.out_proj.weight.data.zero_()
    assert calls_made(model) == PADDED
    assert "mixes tokens" in said()


@pytest.mark.parametrize("config", [{}, {"family": "gpt2", **NO_DROPOUT}], ids=["rotary", "absolute"])
def test_a_model_that_ignores_its_positions_is_found_in_half_precision(config, said):
    model = tiny_model(initializer_range=0.01, **config).bfloat16()
    own = model.forward
    model.forward = lambda **inputs: own(**inputs | {"position_ids": None})
    assert calls_made(model) == PADDED
    assert "does not read position_ids" in said()


def test_a_model_that_sees_its_padding_runs_one_sequence_at_a_time(said):
    model = tiny_model()
    change_states(model, lambda states: states + states.mean(1, keepdim=True))
    assert_as_own_forward(model)
    assert calls_made(model) == calls_made(model, position_ids=torch.arange(11)[None]) == ALONE
    assert "one sequence at a time: padding changes its logits" in said()


def test_padded_calls_hold_sequences_of_similar_length():
    batch = padded([([5], [6] * count) for count in (200, 3, 199, 5)])
    assert calls_made(tiny_model(**UNKNOWN_RECURRENCE), batch) == [(2, 201, True), (2, 6, True)]


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [3.0, 5.0], "factor": 4.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rotary_embeddings_that_depend_on_the_length(rope):
    longest = 14 if rope["rope_type"] == "dynamic" else 56
    rope = rope | {"rope_theta": 100.0, "original_max_position_embeddings": 14}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=longest)
    assert calls_made(model) == TREE
    # The model's own result depends on its last call, unless the lengths rise.
    rollouts = [([5, 6], list(range(7, 7 + count))) for count in (3, 14, 20)]
    assert_as_own_forward(model, padded(rollouts))
    expected = own_logprobs(model, padded(rollouts)).flip(0)
    assert_near(model_logprobs(model, *padded(rollouts[::-1])).logprobs, expected)
    assert_near(model_logprobs(model, *padded(rollouts[1:2])).logprobs, expected[1:2, :16])


def test_savings_can_be_turned_off():
    model = tiny_model("gpt2", **NO_DROPOUT)
    assert_as_own_forward(model, savings=False)
    assert calls_made(model, savings=False, needs_gradient=torch.arange(7) < 2) == PADDED


@pytest.mark.parametrize("config", [{}, UNKNOWN_RECURRENCE], ids=["tree", "padded"])
@pytest.mark.parametrize("wanted", [[1, 0, 1, 0, 0, 1, 1], [0] * 7])
def test_sequences_without_a_gradient_run_without_a_graph(config, wanted):
    model, batch, wanted = tiny_model(**config), padded(), torch.tensor(wanted)
    expected = own_logprobs(model, batch)
    expected_gradient = gradient(model, (expected * upstream(batch) * wanted[:, None]).sum())
    actual = model_logprobs(model, *batch, needs_gradient=wanted).logprobs
    assert_near(actual, expected)
    torch.testing.assert_close(
        gradient(model, (actual * upstream(batch)).sum()), expected_gradient, rtol=1e-4, atol=1e-4 * wanted.max().item()
    )
    assert all(weight.grad is not None for weight in model.parameters())
    assert [with_graph for *_, with_graph in calls_made(model, needs_gradient=wanted)] == [False, True]
