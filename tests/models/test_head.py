"""Whatever a model does to its logits, the scores are those of its own forward."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from rlkernels.integrations.transformers import model_logprobs
from rlkernels.models.api import score_outputs
from tests.models.support import (
    VOCAB,
    assert_as_own_forward,
    assert_near,
    own_logprobs,
    padded,
    tiny_model,
)


def change_logits(model, change):
    """As a family of its own would. `change` gets the logits, and the ids if it takes them."""

    class Changed(type(model)):
        def forward(self, input_ids, **keywords):
            output = super().forward(input_ids, **keywords)
            output.logits = change(*(output.logits, input_ids)[: change.__code__.co_argcount])
            return output

    model.__class__ = Changed


@pytest.mark.parametrize(
    "config",
    [
        {"family": "cohere", "logit_scale": 0.3},
        {"family": "granite", "logits_scaling": 6.0},
        {"family": "gemma2", "final_logit_softcapping": 1.5},
        {"family": "mpt", "logit_scale": 0.5},
        {"family": "minicpm3", "dim_model_base": 4, "num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8},
        {"family": "bert", "is_decoder": True},
    ],
    ids=lambda config: config["family"],
)
def test_scales_and_caps_are_measured(config, said):
    assert_as_own_forward(tiny_model(**config).eval())
    assert "own logits" not in said()


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (lambda x: x / 2, True),
        (lambda x: 3 * torch.tanh(0.7 * x / 3), True),
        (lambda x: x[..., : VOCAB - 3], True),
        (lambda x: x.clamp(-2, 2), False),
        (lambda x: x.clamp(max=1000), False),
        (lambda x: -x, False),
        (lambda x: x + 1e-3 * torch.arange(VOCAB), False),
        (lambda x: x.index_fill(2, torch.tensor([3]), -torch.inf), False),
        (lambda x: x.flip(2), False),
        (lambda x: x / x.std(2, keepdim=True), False),
    ],
)
@pytest.mark.parametrize("when", ["before", "after the check"])
def test_changed_logits(change, is_fused, when, said):
    model = tiny_model(num_hidden_layers=1)
    if when != "before":
        model_logprobs(model, *padded())
    change_logits(model, change)
    assert_as_own_forward(model)
    assert ("own logits" not in said()) == is_fused


def test_a_head_whose_forward_was_replaced(said):
    model = tiny_model()
    model_logprobs(model, *padded())
    model.lm_head.forward = lambda hidden: nn.functional.linear(hidden, model.lm_head.weight) / 2
    assert_as_own_forward(model)
    assert "own logits, which takes more memory: its head is not a plain nn.Linear" in said()


def test_a_hook_that_changes_the_logits_gets_the_real_ones(said):
    model = tiny_model()
    model.lm_head.register_forward_pre_hook(lambda _layer, inputs: inputs[0].tanh())
    assert_as_own_forward(model)
    assert "own logits" not in said()
    model.lm_head.register_forward_hook(lambda _layer, _inputs, logits: logits * (0.3 if logits.shape[1] < 5 else 2))
    assert_as_own_forward(model)
    assert "a hook changes its logits" in said()


def test_a_trainable_scale_that_starts_at_one_gets_its_gradient():
    model = tiny_model()
    model.sharpness = nn.Parameter(torch.ones(()))
    change_logits(model, lambda logits: logits * model.sharpness)
    with torch.inference_mode():
        model_logprobs(model, *padded())
    assert_as_own_forward(model)
    assert model.sharpness.grad != 0


def test_a_change_that_only_a_real_batch_shows(said):
    model = tiny_model()
    change_logits(model, lambda logits, ids: logits.clamp(-1, 1) if (ids == 38).any() else logits)
    assert_as_own_forward(model, padded([([38, 5], [6, 7]), ([38, 5], [8])]))
    assert "depends on its input" in said()


def test_logits_that_a_wrapper_rounds_to_half_precision_keep_the_fused_head(said):
    model, batch = tiny_model("granite", logits_scaling=6.0), padded()
    expected = own_logprobs(model, batch)
    change_logits(model, lambda logits: logits.bfloat16().float())
    assert_near(model_logprobs(model, *batch).logprobs, expected, 1e-3)
    assert "own logits" not in said()


def test_a_quantised_head():
    class Int8Linear(nn.Linear):
        def forward(self, hidden):
            return nn.functional.linear(hidden, self.weight.to(hidden.dtype)) / 100

    model, head = tiny_model(), Int8Linear(16, VOCAB, bias=False)
    head.weight = nn.Parameter((model.lm_head.weight * 100).to(torch.int8), requires_grad=False)
    model.lm_head = head
    assert_as_own_forward(model)


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_float32_head_under_autocast(is_fused):
    model, batch = tiny_model(), padded([([5, 6, 7], [8, 9, 10])])
    if not is_fused:
        model.lm_head.forward = lambda hidden: nn.functional.linear(hidden, model.lm_head.weight)
    with torch.autocast("cpu", torch.bfloat16):
        hidden = model.model(batch.input_ids).last_hidden_state
        exact, rounded = (model_logprobs(model, *batch, float32_head=flag).logprobs[0, 3:] for flag in (True, False))
    expected = model.lm_head(hidden)[0, 2:-1].log_softmax(1).gather(1, batch.input_ids[0, 3:, None])[:, 0]
    assert_near(exact, expected, 1e-6)
    assert (rounded - expected).abs().max() > 1e-4


def test_the_model_is_left_as_it_was(tmp_path):
    model, batch = tiny_model(), padded()

    def behaviour(folder):
        model.save_pretrained(tmp_path / folder)
        logits = model(batch.input_ids, batch.attention_mask).logits
        generated = model.generate(batch.input_ids[:1], max_new_tokens=3, do_sample=False)
        files = {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}
        return logits.tolist(), generated.tolist(), files, [set(vars(module)) for module in model.modules()]

    before = behaviour("before")
    model_logprobs(model, *batch).logprobs.sum().backward()
    assert behaviour("after") == before
    assert b"rlkernels" not in pickle.dumps(model)


def test_a_copy_runs_its_own_weights():
    model = tiny_model()
    model_logprobs(model, *padded())
    twin = copy.deepcopy(model)
    nn.init.normal_(twin.lm_head.weight)
    assert_as_own_forward(twin)
    assert model.lm_head.weight.grad is None


def test_another_thread_gets_the_ordinary_forward_meanwhile():
    model, batch, seen = tiny_model(), padded(), []
    expected = model(batch.input_ids).logits
    model_logprobs(model, *batch)

    def interrupt(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(model, batch.input_ids).result().logits)

    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    assert_near(model_logprobs(model, *batch).logprobs, own_logprobs(model, batch))
    assert torch.equal(seen[0], expected)


def test_an_offloaded_model(tmp_path, said):
    accelerate = pytest.importorskip("accelerate")
    model, batch = tiny_model().eval(), padded()
    expected = own_logprobs(model, batch)
    accelerate.disk_offload(model, tmp_path, execution_device="cpu")
    with torch.no_grad():
        assert_near(model_logprobs(model, *batch).logprobs, expected)
    assert said().endswith("in a prefix tree")
    assert "own logits" not in said()


def test_the_head_alone_serves_a_row_that_the_host_packed():
    model, batch = tiny_model("gemma2", final_logit_softcapping=1.5), padded()
    real, ids = batch.attention_mask.bool(), batch.input_ids
    inputs = {"input_ids": ids[real][None], "position_ids": (real.cumsum(1) - 1)[real][None]}
    scores = score_outputs(model, inputs, ids.where(batch.mask.bool(), -100)[real].roll(-1)[None])
    assert_near(scores.logprobs[0].roll(1), own_logprobs(model, batch)[real])
