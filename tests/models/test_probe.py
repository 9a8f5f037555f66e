"""What a few made-up tokens cannot show: attached code, long rows, later changes, passing failures and threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import rlkernels as rk
from rlkernels.integrations.transformers import model_logprobs, model_policy_backward, model_policy_loss
from rlkernels.models import trials
from tests.models.support import (
    ALONE,
    IMAGE,
    PACKED,
    SIZES,
    TREE,
    accumulated,
    assert_as_own_forward,
    assert_near,
    calls_made,
    change_states,
    embedded,
    gradient,
    own_logprobs,
    padded,
    tiny_llava,
    tiny_model,
    tiny_vision_model,
)

LONG_ROWS = padded([([first], [5 + index % 30 for index in range(99)]) for first in range(2, 6)])


def by_index(states, start=0):
    return states * (1 + 0.01 * (torch.arange(states.shape[1]) - start).clamp(min=0)[:, None]).to(states.dtype)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_activated_lora(checkpointing, said):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[30, 31], init_lora_weights=False)
    model, batch = (
        peft.get_peft_model(tiny_model(), config),
        padded([([2, 30], [31, 5, 6]), ([3, 30], [31, 7]), ([4], [8])]),
    )
    advantages, own = torch.tensor([1.0, -1.0, 0.0]), own_logprobs(model, batch)
    expected = gradient(model, -(own * advantages[:, None]).sum())
    if checkpointing:
        model.gradient_checkpointing_enable()
    arguments = model, batch.input_ids, batch.attention_mask, None, advantages, batch.mask
    options = {"objective": rk.Reinforce(), "reduction": "token-sum"}
    loss, _, scores = model_policy_loss(*arguments, **options)
    assert_near(scores.logprobs, own)
    assert_near(gradient(model, loss), expected)
    model_policy_backward(*arguments, **options, max_tokens=5)
    assert_near(accumulated(model), 2 * expected)
    assert "activated LoRA" in said()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_changes_a_row_is_not_trusted_for_as_long_as_it_is_attached(dtype, in_place):
    model = tiny_model().to(dtype)
    assert calls_made(model) == TREE

    def hook(_module, _inputs, states):
        return states.copy_(by_index(states)) is None or None if in_place else by_index(states)

    with torch.no_grad(), model.model.norm.register_forward_hook(hook):
        assert_near(
            model_logprobs(model, *LONG_ROWS).logprobs,
            own_logprobs(model, LONG_ROWS),
            1e-5 + 1e-2 * (dtype != torch.float32),
        )
    assert calls_made(model) == TREE


def test_a_hook_that_only_some_tokens_set_off():
    model = tiny_model()
    model.get_input_embeddings().register_forward_hook(
        lambda _module, inputs, states: by_index(states) if (inputs[0] == 32).any() else None
    )
    assert calls_made(model, padded([([5], [6, 7]), ([5], [8])])) == [(1, 2, True)]
    assert_as_own_forward(model)


def test_hooks_that_are_random_or_act_in_the_backward():
    model = tiny_model()
    with model.model.norm.register_forward_hook(
        lambda _, __, states: states + torch.randn_like(states) / states.shape[1]
    ):
        assert calls_made(model) == ALONE
    with model.model.norm.register_full_backward_hook(lambda *_: None):
        assert calls_made(model) == ALONE
    assert calls_made(model) == TREE


def test_a_forward_hook_that_changes_a_gradient_is_refused_once():
    def hook(_module, _inputs, states):
        if states.requires_grad:
            states.register_hook(lambda gradient: gradient / gradient.norm())

    model = tiny_model()
    model.model.norm.register_forward_hook(hook)
    with pytest.raises(RuntimeError, match="the hook hook has changed the gradient of several sequences"):
        assert_as_own_forward(model)
    assert_as_own_forward(model)


def test_an_adapter_of_the_users_own_that_starts_at_zero(said):
    class Adapter(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.zeros(64, 16))

        def forward(self, states):
            return states + self.table[: states.shape[1]]

    model = tiny_model()
    model.model.norm = nn.Sequential(model.model.norm, Adapter())
    assert_as_own_forward(model)
    assert "one sequence at a time: Adapter trains" in said()


def test_the_longest_sequence_is_compared_too(said):
    from transformers import AttentionInterface, AttentionMaskInterface

    def forgetful(module, query, key, value, _mask, **keywords):
        distance = torch.arange(query.shape[2])[:, None] - torch.arange(query.shape[2])
        return AttentionInterface()["sdpa"](module, query, key, value, (distance >= 0) & (distance < 40), **keywords)

    AttentionInterface.register("forgetful", forgetful)
    AttentionMaskInterface.register("forgetful", AttentionMaskInterface()["sdpa"])
    model = tiny_model(attn_implementation="forgetful")
    assert_as_own_forward(model, padded([([2], list(range(5, 35)) * 3), ([3], [4] * 20)]))
    assert "on a real batch" in said()


def test_one_draw_by_another_thread_is_no_verdict():
    model, draws = tiny_model(), []

    def draw(*_):
        if draws:
            torch.rand(draws.pop())

    model.model.norm.register_forward_pre_hook(draw)
    assert calls_made(model) == TREE
    draws.append(1)
    assert calls_made(model) == TREE


def test_random_code_of_the_users_own(said):
    model = tiny_model()
    change_states(model, lambda states: nn.functional.dropout(states, 1 / states.shape[1], model.training))
    assert calls_made(model) == ALONE
    assert "nothing can show that <lambda> treats each token by itself" in said()


@pytest.mark.parametrize(("dtype", "start"), [(torch.float32, 40), (torch.float32, 380), (torch.bfloat16, 0)])
def test_what_only_a_long_row_shows(dtype, start, said):
    model = tiny_model().to(dtype)
    change_states(model, lambda states: by_index(states, start))
    with torch.no_grad():
        model_logprobs(model, *padded([([5], [6, 7]), ([5], [8])]))
        actual, own = model_logprobs(model, *LONG_ROWS).logprobs, own_logprobs(model, LONG_ROWS)
    assert_near(actual, own, 1e-5 if dtype == torch.float32 else 1e-2)
    assert "its logits change in a packed row" in said()


def test_a_real_batch_is_compared_again_only_when_it_is_much_longer():
    model, counts = tiny_model(num_hidden_layers=1), []
    model_logprobs(model, *padded([([5], [6] * 10), ([5], [7] * 10)]))
    for length in (15, 40, 45):
        with embedded(model) as calls:
            model_logprobs(model, *padded([([5], [6] * length), ([5], [7] * length)]))
        counts.append(len(calls))
    assert counts == [1, 3, 1]


def test_a_verdict_in_half_precision_does_not_vouch_for_float32():
    model = tiny_model().bfloat16()
    change_states(model, lambda states: states * (1 + 1e-3 * torch.arange(states.shape[1])[:, None]).to(states.dtype))
    assert calls_made(model) == TREE
    assert_as_own_forward(model.float())


@pytest.mark.parametrize("failing_call", range(6))
def test_a_failure_that_passes_is_no_verdict(failing_call):
    model, calls = tiny_model(num_hidden_layers=1), iter(range(10**6))

    def allocate(*_):
        if next(calls) == failing_call:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    model.model.norm.register_forward_pre_hook(allocate)
    assert_near(model_logprobs(model, *padded()).logprobs, own_logprobs(tiny_model(num_hidden_layers=1), padded()))
    assert calls_made(model) == TREE


def test_tf32_is_seen_without_the_older_setting():
    gpu, before = torch.device("cuda"), torch.backends.cuda.matmul.fp32_precision
    assert not trials.uses_tf32(gpu)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        assert trials.uses_tf32(gpu)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def test_noise_that_is_turned_on_later_in_any_way():
    model = tiny_model("opt", ffn_dim=8, word_embed_proj_dim=16, dropout=0.0)
    model.model.decoder.training = False  # it draws for its layer drop even at a rate of 0
    assert calls_made(model) == TREE
    model.model.decoder.layers[0].dropout = 0.5
    assert calls_made(model) == PACKED

    model, rates = tiny_model(), [0.0]
    change_states(model, lambda states: nn.functional.dropout(states, rates[0]))
    assert calls_made(model) == TREE
    rates[0] = 0.5
    first, second = model_logprobs(model, *padded([([5], [6, 7, 8])] * 2)).logprobs
    assert not torch.allclose(first, second)


def test_another_threads_forward_during_the_first_call():
    model, ids, seen, own_thread = tiny_model(), padded().input_ids, [], threading.get_ident()
    expected = model(ids).logits

    def interrupt(*_):
        if threading.get_ident() == own_thread:
            with ThreadPoolExecutor(1) as pool:
                seen.append(pool.submit(model, ids).result().logits)

    model.model.layers[1].register_forward_pre_hook(interrupt)
    assert calls_made(model)[:1] == TREE
    assert len(seen) > 5
    assert all(torch.equal(logits, expected) for logits in seen)


def test_first_calls_in_two_threads_leave_compilation_on():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda model: model_logprobs(model, *padded()), [tiny_model() for _ in range(4)]))
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    assert graphs


def test_inputs_that_would_have_to_be_padded_against_the_models_nature_are_refused():
    model, batch = tiny_llava(), padded([([5, *[IMAGE] * 4], [8, 9]), ([*[IMAGE] * 4], [8])])
    own = model.model.language_model.norm.forward
    model.model.language_model.norm.forward = lambda states: own(states) + states.mean(1, keepdim=True)
    pixels = torch.randn(2, 3, 8, 8)
    assert_as_own_forward(model, batch, pixel_values=pixels, inputs_of=lambda row, _: {"pixel_values": pixels[[row]]})
    with pytest.raises(ValueError, match="must run one sequence at a time, since padding changes its logits"):
        model_logprobs(model, *batch, pixel_values=pixels, vision_feature_layer=-2)


def test_lora_on_the_head_of_llava_onevision():
    peft = pytest.importorskip("peft")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = SIZES | {"model_type": "qwen2"}
    model = tiny_vision_model("llava_onevision", text_config=text, vision_config=vision, image_token_index=IMAGE)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    assert_as_own_forward(model)


def test_an_attention_kernel_of_any_name_gets_the_tree():
    from transformers import AttentionInterface, AttentionMaskInterface

    name = "kernels-community/stand-in"
    AttentionInterface.register(name, AttentionInterface()["sdpa"])
    AttentionMaskInterface.register(name, AttentionMaskInterface()["sdpa"])
    model = tiny_model()
    model.config._attn_implementation = name
    assert_as_own_forward(model)
    assert calls_made(model) == TREE


@pytest.mark.parametrize("shift", [1, -1])
@pytest.mark.parametrize("budget", [None, 1])
def test_a_shifted_anchor_is_refused_before_any_gradient(shift, budget):
    model = tiny_model()
    with torch.no_grad():
        old = model_logprobs(model, *LONG_ROWS).logprobs + 0.05 * torch.randn(LONG_ROWS.mask.shape)

    def step(anchor):
        arguments = model, LONG_ROWS.input_ids, LONG_ROWS.attention_mask, anchor, torch.ones(4), LONG_ROWS.mask
        if budget is None:
            return model_policy_loss(*arguments, objective=rk.DPPO())
        return model_policy_backward(*arguments, objective=rk.DPPO(), max_tokens=budget)

    for _ in range(2):
        with pytest.raises(ValueError, match=f"shifted: .* token t [{'-' if shift > 0 else '+'}] 1"):
            step(old.roll(shift, 1))
    assert model.lm_head.weight.grad is None
    assert step(old).stats.to_dict()["approx_kl"] < 0.01
