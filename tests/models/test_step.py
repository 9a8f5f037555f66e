"""`model_policy_backward`, against the loss of each sequence alone."""

import gc
import itertools
import weakref

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import rlkernels as rk
from rlkernels.integrations.transformers import model_logprobs, model_policy_backward, model_policy_loss
from rlkernels.models import dispatch, readout
from rlkernels.models.api import backward_of_batch
from tests.models.support import (
    EXPERTS,
    UNKNOWN_RECURRENCE,
    accumulated,
    assert_near,
    change_states,
    embedded,
    gradient,
    own_log_softmax,
    own_logprobs,
    padded,
    random_tree,
    tiny_model,
    upstream,
)

PROMPT = list(range(2, 22))
# Two levels of forks. The first turn of the first three is scored, and lies in a trunk.
GROUP = padded(
    [
        (PROMPT, [22, 23, 24, 25, 26, 27, 28, 29, 30, 31]),
        (PROMPT, [22, 23, 24, 25, 26, 32, 33, 34, 35]),
        (PROMPT, [22, 23, 24, 25, 26, 36, 37, 38, 2, 3]),
        (PROMPT, [4, 5, 6, 7, 8, 9, 10]),
        (PROMPT, [11, 12, 13, 14, 15, 16]),
        (PROMPT[:9], PROMPT[9:]),
    ]
)
ADVANTAGES = torch.tensor([1.0, -0.5, 0.0, 2.0, 0.0, -1.0])


@pytest.fixture(autouse=True)
def _short_trunks_are_held(monkeypatch):
    monkeypatch.setattr(dispatch, "_CPU_CALL_COST", 1)


def with_own_logits(model):
    model.lm_head.forward = lambda hidden: torch.nn.functional.linear(hidden, model.lm_head.weight) / 2
    return model


def step_of(model, batch, old, advantages, **options):
    model.zero_grad()
    options = {"objective": rk.DPPO(), "max_tokens": 1} | options
    return model_policy_backward(model, batch.input_ids, batch.attention_mask, old, advantages, batch.mask, **options)


def assert_as_each_alone(model, batch=GROUP, advantages=ADVANTAGES, tolerance=2e-5, step=None, **loss):
    loss = {"objective": rk.DPPO()} | loss
    own = own_logprobs(model, batch)
    old = own.detach() + 0.2 * upstream(batch)
    expected = rk.policy_loss(own, old, advantages, batch.mask, **loss)
    expected_gradient = gradient(model, expected.loss.sum())
    result = step_of(model, batch, old, advantages, **loss, **step or {})
    assert_near(accumulated(model), expected_gradient, tolerance)
    assert_near(result.scores.logprobs, own, tolerance)
    again = rk.policy_loss(result.scores.logprobs, old, advantages, batch.mask, **loss)
    assert torch.equal(result.loss, again.loss)
    assert result.stats.to_dict() == again.stats.to_dict()
    assert not result.loss.requires_grad
    return result


@pytest.fixture(scope="module", params=["fused head", "own logits"])
def model(request):
    model = tiny_model("mistral", sliding_window=6, tie_word_embeddings=True)
    return with_own_logits(model) if request.param == "own logits" else model


@pytest.mark.parametrize("seed", range(12))
def test_random_trees_and_budgets(model, seed):
    batch = random_tree(seed)
    advantages = torch.randn(len(batch.mask)) * (torch.rand(len(batch.mask)) < 0.7)
    max_tokens = int(batch.attention_mask.sum(1).max()) + seed % 4 * 3
    assert_as_each_alone(model, batch, advantages, step={"max_tokens": max_tokens})
    with torch.no_grad():
        assert_near(model_logprobs(model, *batch, max_tokens=max_tokens).logprobs, own_logprobs(model, batch))


@pytest.mark.parametrize(
    "options",
    [
        {"objective": rk.PPO(), "reduction": "seq-mean-token-mean"},
        {"objective": rk.GSPO(0.3), "reduction": "seq-mean-token-sum", "normalizer": 10},
        {"reduction": "none", "weights": torch.linspace(0.5, 2, 6)},
        {"reduction": "token-sum", "divergence": upstream(GROUP).abs() / 5},
        {"kl_penalty": rk.KLPenalty(0.5), "ref_logprobs": upstream(GROUP) - 4},
    ],
    ids=lambda options: "+".join(options),
)
def test_objectives_and_reductions(model, options):
    assert_as_each_alone(model, **options)


@pytest.mark.parametrize("objective", [rk.DPPO(delta=0.2), rk.ScoreCentering(0.8, 1.25)])
def test_an_entropy_bonus_the_samplers_top_tokens_and_temperatures(model, objective):
    temperature = torch.linspace(0.7, 1.3, 6)[:, None]
    own = own_log_softmax(model, GROUP, temperature[..., None])
    top_logprobs, top_ids = (own.detach() + torch.randn_like(own)).log_softmax(2).topk(3)
    old = own.detach().gather(2, GROUP.input_ids[..., None])[..., 0] + 0.2 * upstream(GROUP)
    options = {"top_ids": top_ids, "top_logprobs": top_logprobs, "objective": objective, "entropy_coef": 0.1}
    identity = torch.eye(own.shape[2])
    expected = rk.linear_policy_loss(own, identity, GROUP.input_ids, old, ADVANTAGES, GROUP.mask, **options)
    expected_gradient = gradient(model, expected.loss)
    result = step_of(model, GROUP, old, ADVANTAGES, temperature=temperature, **options)
    assert_near(accumulated(model), expected_gradient)
    for actual, wanted in zip((result.loss, *result.scores), (expected.loss, *expected.scores), strict=True):
        assert_near(actual, wanted)


def test_each_distinct_token_runs_once_within_the_budget():
    model, awaiting = tiny_model(), [0]
    step_of(model, GROUP, None, ADVANTAGES, objective=rk.Reinforce())

    def count(_module, inputs, embeddings):
        if embeddings.requires_grad:
            awaiting.append(awaiting[-1] + inputs[0].numel())
            embeddings.register_hook(lambda _: awaiting.append(awaiting[-1] - inputs[0].numel()))

    model.get_input_embeddings().register_forward_hook(count)
    with embedded(model) as calls:
        work = step_of(model, GROUP, None, ADVANTAGES, objective=rk.Reinforce(), max_tokens=30).work
    assert max(awaiting) <= 30
    assert awaiting[-1] == 0
    distinct, without_gradient = 20 + 5 + 4 + 3 + 4 + 6 + 5, 4 + 5
    assert work == (GROUP.attention_mask.sum(), distinct, distinct - without_gradient, len(calls))
    assert sum(width for _, width, _ in calls) == distinct


def test_rollouts_without_a_gradient_need_not_be_scored(model):
    old = own_logprobs(model, GROUP).detach() + 0.2 * upstream(GROUP)
    whole = step_of(model, GROUP, old, ADVANTAGES)
    expected = accumulated(model)
    loss, stats, scores, work = step_of(model, GROUP, old, ADVANTAGES, score_all=False)
    assert_near(accumulated(model), expected)
    assert_near(loss, whole.loss)
    assert_near(scores.logprobs, whole.scores.logprobs * (ADVANTAGES != 0)[:, None])
    assert stats.to_dict()["n_loss_tokens"] == GROUP.mask[ADVANTAGES != 0].sum()
    assert work.tokens_run == work.tokens_with_gradient == whole.work.tokens_with_gradient


@pytest.mark.parametrize("score_all", [True, False])
@pytest.mark.parametrize("rows", [slice(None), slice(0)])
def test_a_step_without_any_gradient_leaves_zeros(model, score_all, rows):
    batch = GROUP._make(each[rows] for each in GROUP)
    result = step_of(model, batch, None, 0 * ADVANTAGES[rows], objective=rk.Reinforce(), score_all=score_all)
    assert result.loss == 0
    assert all(weight.grad is not None and not weight.grad.any() for weight in model.parameters())


def test_the_gradient_is_added_and_may_be_scaled(model):
    arguments = GROUP.input_ids, GROUP.attention_mask, None, ADVANTAGES, GROUP.mask
    expected = gradient(model, model_policy_loss(model, *arguments, objective=rk.Reinforce()).loss)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    options = {"objective": rk.Reinforce(), "max_tokens": 1, "backward": lambda loss: scaler.scale(loss).backward()}
    model_policy_backward(model, *arguments, **options)
    assert_near(accumulated(model), 1025 * expected)


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "torch"])
@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_checkpointing(kind, with_lora):
    model = inner = tiny_model()
    if kind == "torch":
        apply_activation_checkpointing(model, check_fn=lambda module: module in model.model.layers)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
    if with_lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(inner, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    assert assert_as_each_alone(model).work.tokens_run == 47


def test_autocast():
    model = tiny_model(initializer_range=0.1)
    step_of(model, GROUP, None, ADVANTAGES, objective=rk.Reinforce())
    expected = accumulated(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert step_of(model, GROUP, None, ADVANTAGES, objective=rk.Reinforce()).work.tokens_run == 47
    assert_near(accumulated(model), expected, 4 * torch.finfo(torch.bfloat16).eps)


def test_a_compiled_model():
    torch.compiler.reset()
    compiled = torch.compile(tiny_model(num_hidden_layers=1), backend="eager", dynamic=True)
    assert assert_as_each_alone(compiled).work.tokens_run == 47


def test_a_layer_that_runs_twice_shares_within_a_call_alone(said):
    model = tiny_model()
    model.model.layers[1] = model.model.layers[0]
    assert_as_each_alone(model)
    assert "only within one call: it runs a layer more than once" in said()


@pytest.mark.parametrize("kind", ["padded", "alone", "no savings"])
def test_models_that_cannot_be_packed_keep_the_budget(kind):
    model = tiny_model(**UNKNOWN_RECURRENCE) if kind == "padded" else tiny_model()
    if kind == "alone":
        change_states(model, lambda states: states + states.mean(1, keepdim=True))
    options = {"max_tokens": 60, "savings": kind != "no savings"}
    assert_as_each_alone(model, step=options)
    with embedded(model) as calls:
        step_of(model, GROUP, None, ADVANTAGES, objective=rk.Reinforce(), **options)
    assert max(rows * width for rows, width, _ in calls) <= 60


def test_the_routers_loss_is_the_mean_of_each_sequences_own():
    model = tiny_model("qwen3_moe", **EXPERTS)
    old, rows = own_logprobs(model, GROUP).detach(), zip(GROUP.input_ids, GROUP.attention_mask.bool(), strict=True)
    routers = torch.stack([model(ids[real][None], output_router_logits=True).aux_loss for ids, real in rows]).mean()
    expected = rk.policy_loss(own_logprobs(model, GROUP), old, ADVANTAGES, GROUP.mask, objective=rk.DPPO()).loss
    expected_gradient = gradient(model, expected + 0.5 * routers)
    result = step_of(model, GROUP, old, ADVANTAGES, router_loss_coef=0.5)
    assert_near(accumulated(model), expected_gradient)
    assert_near(result.loss, expected + 0.5 * routers)
    assert result.work.tokens_run < result.work.tokens_given / 2


def test_only_a_call_whose_backward_comes_next_takes_the_heads_gradient_in_its_forward(monkeypatch):
    fused, own = [], readout.linear_policy_loss

    def counting(hidden, **options):
        fused.extend([len(hidden)] * hidden.requires_grad)
        return own(hidden, **options)

    monkeypatch.setattr(readout, "linear_policy_loss", counting)
    batch = padded([([5], [6] * count) for count in (200, 3)])
    arguments = batch.input_ids, batch.attention_mask, None, torch.ones(2), batch.mask
    model_policy_loss(tiny_model(**UNKNOWN_RECURRENCE), *arguments, objective=rk.Reinforce())
    assert not fused
    turns = padded([(PROMPT[:9], PROMPT[9:]), (PROMPT, [22] * 5), (PROMPT, [23] * 5)])
    step_of(tiny_model(), turns, None, torch.ones(3), objective=rk.Reinforce())
    assert fused == [5, 5]


def test_a_scored_shared_turn_meets_the_head_once(monkeypatch):
    rows, own = [], readout.linear_logprobs
    monkeypatch.setattr(
        readout, "linear_logprobs", lambda hidden, **rest: rows.append(len(hidden)) or own(hidden, **rest)
    )
    model, batch = tiny_model(), padded([([1], [*PROMPT, last]) for last in range(30, 38)])
    for temperature in (torch.full((8, 1), 0.7), torch.linspace(0.5, 2, 8)[:, None]):
        expected = own_logprobs(model, batch, temperature=temperature[..., None])
        assert_near(model_logprobs(model, *batch, temperature=temperature).logprobs, expected)
    assert rows == [20 + 8, 8 * 21]


def test_cudnn_is_kept_from_a_step_and_its_backward():
    model, seen = tiny_model(**UNKNOWN_RECURRENCE), set()
    model.lm_head.weight.register_hook(lambda _: seen.add(torch.backends.cuda.cudnn_sdp_enabled()))
    step_of(model, GROUP, None, ADVANTAGES, objective=rk.Reinforce())
    assert seen == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_hosts_own_loss(model):
    weights, wanted = upstream(GROUP), ADVANTAGES != 0
    own = own_logprobs(model, GROUP)
    expected = gradient(model, (own * weights).sum(1).square()[wanted].sum())
    model.zero_grad()

    def loss_of(sequences, scores, _routers):
        return (scores.logprobs * weights[sequences]).sum(1).square().sum()

    scores, _ = backward_of_batch(model, *GROUP, {}, loss_of, max_tokens=1, needs_gradient=wanted)
    assert_near(accumulated(model), expected)
    assert_near(scores.logprobs, own)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_error_in_the_middle_leaves_the_model_usable_and_holds_no_memory(where):
    model, states, count = tiny_model(), [], itertools.count()
    assert_as_each_alone(model)

    def fail(*_):
        if model.lm_head.weight.grad is not None and next(count):
            raise torch.OutOfMemoryError("no room")

    def watch(_module, _inputs, output):
        states.append(weakref.ref(output.untyped_storage()))
        if where == "forward":
            fail()
        elif output.requires_grad:
            output.register_hook(fail)

    hook = model.model.layers[0].mlp.up_proj.register_forward_hook(watch)
    gc.disable()
    try:
        with pytest.raises(torch.OutOfMemoryError, match=r"\.grad is partial"):
            step_of(model, GROUP, None, ADVANTAGES, objective=rk.Reinforce())
        assert not any(state() for state in states)
    finally:
        gc.enable()
    hook.remove()
    assert_as_each_alone(model)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_tokens": 0}, ValueError, "max_tokens must be at least 1"),
        ({"max_tokens": 8.5}, TypeError, "max_tokens must be an integer"),
        ({"max_tokens": True}, TypeError, "max_tokens must be an integer"),
        ({"max_tokens": None}, TypeError, "max_tokens must be an integer"),
        ({"score_all": None}, TypeError, "score_all must be True or False"),
        ({"backward": 3}, TypeError, "backward must be a function"),
        ({"reduction": "mean"}, ValueError, "reduction must be one of"),
        ({"extra_ids": GROUP.input_ids[..., None] + 2}, ValueError, r"extra_ids must lie in \[0, 40\)"),
    ],
)
def test_bad_input_is_refused_before_the_model_runs(options, error, message):
    model = tiny_model(num_hidden_layers=1)
    with embedded(model) as calls, pytest.raises(error, match=message):
        step_of(model, GROUP, None, ADVANTAGES, objective=rk.Reinforce(), **options)
    assert not calls


def test_a_step_needs_gradients():
    with torch.no_grad(), pytest.raises(RuntimeError, match="a step needs gradients"):
        step_of(tiny_model(), GROUP, None, ADVANTAGES, objective=rk.Reinforce())
