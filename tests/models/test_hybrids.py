"""Models with recurrent and convolutional layers on the tree, against each sequence alone."""

import itertools
import sys

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from rlkernels.integrations.transformers import model_logprobs
from rlkernels.models import dispatch
from rlkernels.models.api import backward_of_batch, reason_against_packing
from tests.models import vision
from tests.models.support import (
    CONVOLUTIONAL,
    DELTA_RULE,
    MAMBA_2,
    PACKED,
    TREE,
    assert_as_own_forward,
    assert_near,
    calls_made,
    change_states,
    own_logprobs,
    padded,
    random_tree,
    tiny_hybrid,
    upstream,
)

KINDS = {"convolution": CONVOLUTIONAL, "delta rule": DELTA_RULE, "Mamba2": MAMBA_2}
EACH_KIND = pytest.mark.parametrize("kind", KINDS)
STEM = list(range(2, 22))
# Within its budget of 30, a trunk runs through forks that are one token apart, and a second trunk hangs off it.
TEETH = [
    *((STEM[:1], [*STEM[1:fork], 30 + fork, 5, 6]) for fork in (1, 2, 3, 4)),
    (STEM[:3], [33, 5, 7, 8]),
    (STEM[:4], [*range(22, 38), 2, 3]),
    *((STEM[:9], [*STEM[9:], first, *range(2, 11)]) for first in (22, 23)),
    (STEM[:9], [*STEM[9:], 22, 2, 30, 31]),
]
COMB = padded(TEETH)
COMB_TOKENS = len({tuple((prompt + rest)[:end]) for prompt, rest in TEETH for end in range(1, len(prompt + rest))})


@pytest.fixture(autouse=True)
def _short_trunks_are_held(monkeypatch):
    monkeypatch.setattr(dispatch, "_CPU_CALL_COST", 0)


def taken_gradients(model):
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return gradients


def assert_step_as_each_alone(model, batch=COMB, max_tokens=30, wanted=None, tolerance=1e-4):
    """Each parameter by itself, since those of a recurrence are too few to show in the whole gradient."""
    weights = upstream(batch) if wanted is None else upstream(batch) * wanted[:, None]
    own = own_logprobs(model, batch)
    model.zero_grad()
    (own * weights).sum().backward()
    expected = taken_gradients(model)

    def loss_of(sequences, scores, _routers):
        return (scores.logprobs * weights[sequences]).sum()

    scores, work = backward_of_batch(model, *batch, {}, loss_of, max_tokens=max_tokens, needs_gradient=wanted)
    assert_near(scores.logprobs, own, tolerance)
    actual = taken_gradients(model)
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= tolerance * gradient.norm(), name
    return work


@pytest.fixture(scope="module", params=KINDS)
def model(request):
    return tiny_hybrid(**KINDS[request.param])


def test_one_call_runs_each_distinct_token_once(model):
    assert_as_own_forward(model)
    assert calls_made(model) == TREE


def test_branches_leave_held_trunks_at_forks_one_token_apart(model):
    work = assert_step_as_each_alone(model)
    assert work.tokens_run == COMB_TOKENS
    assert work.calls > 3
    with torch.inference_mode():
        assert_near(model_logprobs(model, *COMB, max_tokens=30).logprobs, own_logprobs(model, COMB))


@pytest.mark.parametrize("seed", range(4))
def test_random_trees_and_budgets(model, seed):
    batch = random_tree(seed)
    max_tokens = int(batch.attention_mask.sum(1).max()) + (0, 2, 5, 100)[seed]
    assert_step_as_each_alone(model, batch, max_tokens, wanted=torch.arange(len(batch.mask)) % 4 != seed)


def test_segments_that_are_longer_than_one_scan(model):
    long = torch.randint(2, 30, (600,), generator=torch.manual_seed(0)).tolist()
    batch = padded([(long[:290], long[290:]), (long[:290], [31] * 270), (long[:40], [32, 33])])
    assert assert_step_as_each_alone(model, batch, max_tokens=600).tokens_run == 599 + 269 + 1


def test_a_hosts_own_packed_row_is_refused(model):
    assert "from one sequence into the next" in reason_against_packing(model, torch.device("cpu"))


@EACH_KIND
def test_with_dropout_whole_sequences_are_packed(kind):
    model = tiny_hybrid(**KINDS[kind])
    model.model.layers[1].self_attn.v_proj = torch.nn.Sequential(
        model.model.layers[1].self_attn.v_proj, torch.nn.Dropout(1e-12)
    )
    assert_as_own_forward(model)
    assert calls_made(model) == PACKED


@EACH_KIND
@pytest.mark.parametrize(
    ("checkpointing", "with_lora"), [("reentrant", True), ("non-reentrant", False), ("torch", True)]
)
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_checkpointing(kind, checkpointing, with_lora):
    model = tiny_hybrid(**KINDS[kind] | {"num_hidden_layers": 3, "layer_types": (KINDS[kind]["layer_types"] * 2)[:3]})
    if checkpointing == "torch":
        apply_activation_checkpointing(model, check_fn=lambda module: module in model.model.layers)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    if with_lora:
        peft = pytest.importorskip("peft")
        # Of the delta rule only the decay is trained, so its first convolution needs no backward.
        targets = ["in_proj", "in_proj_a", "v_proj"]
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    assert assert_step_as_each_alone(model).tokens_run == COMB_TOKENS


def test_a_frozen_layer_gets_no_backward():
    model, has_graph = tiny_hybrid(**DELTA_RULE).requires_grad_(False), []
    model.model.layers[1].requires_grad_()
    model.model.layers[0].linear_attn.register_forward_hook(lambda *given: has_graph.append(given[2].requires_grad))
    assert assert_step_as_each_alone(model).tokens_run == COMB_TOKENS
    assert not any(has_graph)


def test_a_state_carries_the_gradient_of_a_decay_that_alone_is_trained():
    model = tiny_hybrid(**MAMBA_2).requires_grad_(False)
    model.model.layers[0].mamba.A_log.requires_grad_()
    assert assert_step_as_each_alone(model).tokens_run == COMB_TOKENS


@EACH_KIND
def test_autocast(kind):
    model = tiny_hybrid(**KINDS[kind], initializer_range=0.1)
    with torch.autocast("cpu", torch.bfloat16):
        assert assert_step_as_each_alone(model, tolerance=0.1).tokens_run == COMB_TOKENS


@pytest.mark.slow
def test_a_compiled_model():
    torch.compiler.reset()
    compiled = torch.compile(tiny_hybrid(**MAMBA_2), backend="eager", dynamic=True)
    assert assert_step_as_each_alone(compiled).tokens_run == COMB_TOKENS


def test_the_multimodal_class_on_text_alone():
    model = vision.MODELS["qwen3_5"]()
    assert assert_step_as_each_alone(model).tokens_run == COMB_TOKENS


def test_a_model_without_attention():
    sizes = {"num_heads": 8, "state_size": 4, "n_groups": 2, "chunk_size": 4, "time_step_limit": (0.05, 5.0)}
    assert assert_step_as_each_alone(tiny_hybrid(family="mamba2", **sizes)).tokens_run == COMB_TOKENS


def test_a_recurrent_layer_that_runs_twice_shares_within_a_call_alone(said):
    model = tiny_hybrid(**DELTA_RULE | {"layer_types": ["linear_attention"] * 2})
    model.model.layers[1] = model.model.layers[0]
    assert_step_as_each_alone(model)
    assert "only within one call: it runs a layer more than once" in said()


@pytest.fixture
def with_delta_rule(monkeypatch):
    """A model whose delta rule is `kernel(plain_torch, *inputs, **keywords)`."""

    def build(kernel):
        model = tiny_hybrid(**DELTA_RULE)
        family = sys.modules[type(model).__module__]
        plain = family.torch_chunk_gated_delta_rule
        monkeypatch.setattr(family, "torch_chunk_gated_delta_rule", lambda *args, **kw: kernel(plain, *args, **kw))
        return model

    return build


def test_a_kernel_for_packed_sequences_takes_each_depth_in_one_call(with_delta_rule):
    n_sequences = []

    def as_flash_linear_attention(plain, query, key, value, g, beta, initial_state=None, cu_seqlens=None, **keywords):
        if cu_seqlens is None:
            return plain(query, key, value, g, beta, initial_state=initial_state, **keywords)
        assert torch.equal(cu_seqlens, keywords.pop("cu_seqlens_cpu"))
        assert (len(query), cu_seqlens[0], cu_seqlens[-1]) == (1, 0, query.shape[1])
        assert initial_state is None or initial_state.dtype == torch.float32
        initial = [None] * (len(cu_seqlens) - 1) if initial_state is None else initial_state.split(1)
        results = [
            plain(*(each[:, start:end] for each in (query, key, value, g, beta)), initial_state=state, **keywords)
            for (start, end), state in zip(itertools.pairwise(cu_seqlens), initial, strict=True)
        ]
        n_sequences.append(len(results))
        outputs, finals = zip(*results, strict=True)
        return torch.cat(outputs, 1), torch.cat(finals) if keywords["output_final_state"] else None

    model = with_delta_rule(as_flash_linear_attention)
    assert assert_step_as_each_alone(model).tokens_run == COMB_TOKENS
    batch = padded([([first] * 9, [20 + answer] * 10**answer) for first in (2, 3) for answer in range(3)])
    calls_made(model, batch)
    assert n_sequences[-2:] == [2, 4]


def test_a_function_that_ignores_the_bounds_of_sequences_is_not_given_packed_ones(with_delta_rule):
    model = with_delta_rule(lambda plain, *inputs, cu_seqlens=None, **keywords: plain(*inputs, **keywords))
    assert assert_step_as_each_alone(model).tokens_run == COMB_TOKENS


def test_a_function_that_ignores_its_initial_state_shares_no_prefix(with_delta_rule, said):
    model = with_delta_rule(lambda plain, *inputs, initial_state=None, **keywords: plain(*inputs, **keywords))
    assert_step_as_each_alone(model)
    assert "its logits change behind a shared prefix" in said()


@EACH_KIND
def test_a_layer_that_drops_the_forwards_keywords_stays_padded(kind, said):
    model = tiny_hybrid(**KINDS[kind])
    layer = next(module for module in model.modules() if torch.nn.Conv1d in map(type, module.children()))
    own = layer.forward
    layer.forward = lambda hidden_states, attention_mask, **_: own(hidden_states, attention_mask=attention_mask)
    assert_as_own_forward(model)
    assert "padded batch: it mixes tokens outside attention" in said()


@pytest.mark.parametrize("keeps_state", [True, False])
def test_amplified_rounding_in_half_precision_is_told_from_a_fault(with_delta_rule, keeps_state):
    def kernel(plain, *inputs, initial_state=None, **keywords):
        return plain(*inputs, initial_state=initial_state if keeps_state else None, **keywords)

    model = with_delta_rule(kernel).bfloat16()
    change_states(model, lambda states: (28 * states.float()).sin().bfloat16())  # as dozens of layers would
    assert (calls_made(model) == TREE) == keeps_state
