"""`linear_policy_loss` against float64 autograd, and what it promises of its products and its memory."""

import math

import pytest
import torch
import torch.nn.functional as F

import rlkernels as rk
from rlkernels.ops.head import products
from tests.support.heads import CPU, Work, peak_bytes, set_limits
from tests.support.tokens import OBJECTIVES, REDUCTIONS, assert_same_bits, call
from tests.support.vocab import DTYPES, assert_near, leaf, make_head, plain_scores

MASK = torch.tensor([[1, 1, 1, 1], [0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 0, 0]])
ADVANTAGES = torch.tensor([1.0, -2.0, 3.0, 0.0])
HEAD_OPTIONS = ("temperature", "logit_scale", "softcap", "entropy")
HOW_TO_RUN = ("sync_free", "scratch_bytes")


@pytest.fixture
def small_tiles(monkeypatch):
    """The first sequence of MASK is longer than a chunk, and the other two share one."""
    set_limits(monkeypatch, rows=3, columns=64)


def make_case(dtype=torch.float32, shape=(4, 4), vocab_size=100, width=8):
    """The head, then the ids and old log-probs."""
    head, ids = make_head(shape, width, vocab_size, dtype)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    return head, ids, plain_scores(F.linear(*(x.float() for x in head)), ids).logprobs + 0.3 * noise


def gradients(loss, leaves, scale=1.0):
    return [gradient.cpu() for gradient in torch.autograd.grad(loss, leaves, torch.full_like(loss, scale))]


def run(target, head, *tensors, scale=1.0, **options):
    """The loss and its gradients; and the whole result."""
    leaves = [leaf(x, target.device) for x in head]
    result = call(rk.linear_policy_loss, target, *leaves[:2], *tensors, bias=leaves[2] if head[2:] else None, **options)
    return [result.loss.detach().cpu(), *gradients(result.loss, leaves, scale)], result


def run_plain(head, ids, old, advantages, mask=None, *, entropy_coef=0.0, scale=1.0, **options):
    """In float64, from logits that are rounded as F.linear rounds them."""
    leaves = [leaf(x.double()) for x in head]
    logits = F.linear(*leaves)
    logits = logits + (logits.to(head[0].dtype) - logits).detach()
    of_head = {name: options.pop(name) for name in HEAD_OPTIONS if name in options}
    options = {name: value for name, value in options.items() if name not in HOW_TO_RUN}
    logprobs, entropy, _ = plain_scores(logits, ids, mask, **of_head | {"entropy": True})
    loss = rk.policy_loss(logprobs, old, advantages, mask, **options).loss
    shared = {name: options[name] for name in ("reduction", "normalizer", "cu_seqlens") if name in options}
    bonus = rk.policy_loss(entropy, None, -torch.ones_like(entropy), mask, objective=rk.Reinforce(), **shared).loss
    loss = loss - entropy_coef * bonus
    return [loss.detach(), *gradients(loss, leaves, scale)]


def check(target, head, ids, *tensors, **options):
    results, whole = run(target, head, ids, *tensors, **options)
    expected = run_plain(head, ids, *tensors, **options)
    assert [x.dtype for x in results] == [torch.float32, *(x.dtype for x in head)]
    torch.testing.assert_close(results[0].double(), expected[0], rtol=1e-5, atol=1e-5)
    assert_near(results[1:], expected[1:])
    return whole


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_loss_and_gradients_with_every_option_at_once(target, dtype, small_tiles):
    head, ids, old = make_case(dtype)
    options = {
        "objective": rk.GSPO(0.5),
        "reduction": "seq-mean-token-mean",
        "normalizer": torch.tensor(5),
        "weights": old.abs(),
        "ref_logprobs": old - 0.25,
        "kl_penalty": rk.KLPenalty(0.1),
        "entropy_coef": 0.05,
        "temperature": torch.tensor([[0.9], [1.0], [1.1], [1.2]]),
        "logit_scale": 0.9,
        "softcap": 30.0,
    }
    check(target, head, ids, old, ADVANTAGES, MASK, scale=3.0, **options)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("objective", OBJECTIVES, ids=repr)
def test_loss_and_statistics_have_the_bits_of_policy_loss_on_the_scores(objective, reduction, small_tiles):
    head, ids, old = make_case()
    options = {"objective": objective, "reduction": reduction}
    loss, stats, scores = check(CPU, head, ids, old, ADVANTAGES, MASK, entropy=True, **options)
    expected = rk.policy_loss(scores.logprobs, old, ADVANTAGES, MASK, **options)
    assert_same_bits([loss, stats.to_dict()], [expected.loss, expected.stats.to_dict()])
    assert not scores.logprobs.requires_grad and not scores.entropy.requires_grad
    assert_near(scores[:2], plain_scores(F.linear(*head), ids, MASK, entropy=True)[:2])


@pytest.mark.parametrize("sync_free", [False, True])
@pytest.mark.parametrize("shape", [(16,), (1, 16)], ids=str)
def test_packed_sequences(shape, sync_free, small_tiles):
    head, ids, old = make_case(shape=shape)
    options = {"objective": rk.GSPO(0.5), "reduction": "seq-mean-token-sum", "sync_free": sync_free}
    offsets = torch.tensor([0, 2, 2, 9, 16], dtype=torch.int32)
    check(CPU, head, ids, old, ADVANTAGES, MASK.view(shape), cu_seqlens=offsets, entropy_coef=0.1, **options)


@pytest.mark.parametrize("shape", [(16,), (1, 16)], ids=str)
def test_packed_sequences_take_a_temperature_each(shape):
    head, ids, old = make_case(shape=shape)
    offsets, each = torch.tensor([0, 2, 2, 9, 16], dtype=torch.int32), torch.tensor([[0.5], [0.0], [1.0], [2.0]])
    options = {"objective": rk.PPO(), "cu_seqlens": offsets}
    per_token = each.repeat_interleave(offsets.diff(), 0).view(shape)
    results, _ = run(CPU, head, ids, old, ADVANTAGES, temperature=each, **options)
    assert_near(results, run_plain(head, ids, old, ADVANTAGES, temperature=per_token, **options))

    def loss(temperature):
        tensors = *head[:2], ids, old, ADVANTAGES
        return rk.linear_policy_loss(*tensors, bias=head[2], temperature=temperature, **options).loss

    assert torch.compile(loss, backend="eager", fullgraph=True, dynamic=True)(each) == results[0]


@pytest.mark.parametrize("reduction", ["token-mean", "none"])
def test_reinforce_needs_no_old_logprobs_and_dppo_takes_a_divergence(reduction, small_tiles):
    head, ids, old = make_case()
    check(CPU, head, ids, None, ADVANTAGES, MASK, objective=rk.Reinforce(), reduction=reduction, entropy_coef=0.1)
    stats = check(
        CPU, head, ids, old, ADVANTAGES, MASK, objective=rk.DPPO(), reduction=reduction, divergence=-old
    ).stats
    assert stats.clip_fraction > 0


@pytest.mark.parametrize("metric", ["tv", "kl"])
def test_top_k_dppo_is_one_call(target, metric, small_tiles):
    head, ids, _ = make_case(vocab_size=20)
    noise = torch.randn(4, 4, 20, generator=torch.Generator().manual_seed(2))
    policy, sampler = (logits.double().log_softmax(-1) for logits in (F.linear(*head), F.linear(*head) + 0.6 * noise))
    top, top_ids = sampler.float().topk(8)
    top_ids[..., 6:], top[..., 6:] = -100, math.nan
    listed = F.one_hot(torch.cat([top_ids[..., :6], ids[..., None]], -1), 20).any(-2)
    assert 0 < (top_ids == ids[..., None]).sum() < 16
    p, q = (torch.cat([x.exp() * listed, (x.exp() * ~listed).sum(-1, keepdim=True)], -1) for x in (policy, sampler))
    divergence = 0.5 * (p - q).abs().sum(-1) if metric == "tv" else (q * (q / p).log()).nansum(-1)

    old = sampler.gather(-1, ids[..., None])[..., 0].float()
    tensors, objective = (ids, old, torch.randn(4, 4, generator=torch.Generator().manual_seed(3))), rk.DPPO(metric)
    results, (_, stats, scores) = run(target, head, *tensors, objective=objective, top_ids=top_ids, top_logprobs=top)
    assert_near(results, run_plain(head, *tensors, objective=objective, divergence=divergence))
    assert (
        stats.clip_fraction
        > rk.policy_loss(scores.logprobs.cpu(), *tensors[1:], objective=objective).stats.clip_fraction
    )
    assert_near([scores.extra_logprobs[..., :6].cpu()], [policy.gather(-1, top_ids[..., :6])])


@pytest.mark.parametrize("sync_free", [False, True])
@pytest.mark.parametrize("objective", [rk.PPO(), rk.GSPO(0.5)], ids=repr)
def test_what_is_masked_has_no_effect(objective, sync_free, small_tiles):
    head, ids, old = make_case()
    temperature, options = torch.ones(4, 4), {"objective": objective, "entropy_coef": 0.1, "sync_free": sync_free}
    check(CPU, head, ids, old, ADVANTAGES, MASK, temperature=temperature, **options)
    expected = run(CPU, head, ids, old, ADVANTAGES, MASK, temperature=temperature, **options)[0]
    for values in (head[0], old, temperature):
        values[MASK == 0] = math.nan
    ids[1, 0], ids[1, 3] = 10**9, -100
    results, _ = run(CPU, head, ids, old, ADVANTAGES, MASK | (ids == -100), temperature=temperature, **options)
    assert_same_bits(results, expected)


def test_a_nan_in_a_live_token_is_never_hidden():
    head, ids, old = make_case()
    head[0][3, 0, 0] = math.nan  # whose advantage is 0
    (loss, of_hidden, of_weight, _), whole = run(CPU, head, ids, old, ADVANTAGES, MASK, objective=rk.PPO())
    assert loss.isnan() and of_weight.isnan().any() and whole.stats.n_nonfinite == 1 and of_hidden[:3].isfinite().all()


@pytest.mark.parametrize(("shape", "live"), [((4, 4), 0), ((4, 4), 1), ((4, 0), 1)], ids=str)
@pytest.mark.parametrize("objective", [rk.PPO(), rk.GSPO()], ids=repr)
def test_a_batch_without_a_gradient_gives_zeros(shape, live, objective):
    head, ids, old = make_case(shape=shape)
    results, whole = run(CPU, head, ids, old, ADVANTAGES * 0, torch.full(shape, live), objective=objective)
    assert [x.shape for x in results[1:]] == [x.shape for x in head] and not any(x.any() for x in results)
    assert whole.stats.n_loss_tokens == live * ids.numel()


def products_of(head, trained, *tensors, **options):
    """In units of one row times the head: those of the forward, and those of the backward."""
    hidden, weight = (x.detach().requires_grad_(index in trained) for index, x in enumerate(head[:2]))
    with Work() as forward:
        loss = rk.linear_policy_loss(hidden, weight, *tensors, **options).loss
    with Work() as backward:
        if loss.requires_grad:
            loss.sum().backward()
    return forward.multiplications / weight.numel(), backward.multiplications / weight.numel()


def test_a_live_row_costs_one_product_and_a_row_with_a_gradient_two_more(small_tiles):
    head, *tensors = make_case()
    tensors += ADVANTAGES, MASK
    every = {"objective": rk.Reinforce()}  # seven live rows, of which six have an advantage
    assert products_of(head, (0, 1), *tensors, **every) == (7 + 2 * 6, 0)
    assert products_of(head, (0,), *tensors, **every) == products_of(head, (1,), *tensors, **every) == (7 + 6, 0)
    assert products_of(head, (), *tensors, **every) == (7, 0)
    assert torch.no_grad()(products_of)(head, (0, 1), *tensors, **every) == (7, 0)
    assert products_of(head, (0, 1), *tensors, **every, reduction="seq-mean-token-mean") == (7 + 2 * 6, 0)
    assert products_of(head, (0, 1), *tensors, **every, entropy_coef=0.1) == (3 * 7, 0)
    # What the docs say is recomputed: half of the one sequence that is too long, and terms that are not reduced.
    assert products_of(head, (0, 1), *tensors, objective=rk.GSPO(math.inf)) == (7 + 2 + 2 * 6, 0)
    assert products_of(head, (0, 1), *tensors, **every, reduction="none") == (7, 3 * 6)


@pytest.mark.parametrize("rows", [5, 64])
def test_clipped_rows_are_left_out_wherever_they_lie(rows, monkeypatch):
    set_limits(monkeypatch, rows=rows, columns=64)
    head, ids, old = make_case(shape=(4, 16))
    objective = rk.PPO(0.1)
    stats = check(CPU, head[:2], ids, old, ADVANTAGES, objective=objective).stats
    n_clipped = int(stats.n_clipped_pos_adv + stats.n_clipped_neg_adv)
    assert n_clipped > 8
    assert products_of(head, (0, 1), ids, old, ADVANTAGES, objective=objective) == (64 + 2 * (48 - n_clipped), 0)


def test_scaling_and_a_retained_graph():
    head, ids, old = make_case(torch.bfloat16)
    leaves = [leaf(x) for x in head[:2]]
    loss = rk.linear_policy_loss(*leaves, ids, old, ADVANTAGES, MASK, objective=rk.PPO()).loss
    loss -= 1
    first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
    assert_same_bits(first, second)
    assert_same_bits(torch.autograd.grad(loss * 1024, leaves), [1024 * gradient for gradient in first])


@pytest.mark.parametrize("form", ["widened", "native", "as on a GPU", "as on a GPU with torch 2.9"])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("rows", [3, 16])
def test_a_loss_scale_that_arrives_in_the_backward_saves_tiny_gradients(rows, dtype, form, monkeypatch, request):
    set_limits(monkeypatch, rows=rows, columns=64)
    monkeypatch.setattr(products, "has_matrix_instructions", lambda *_: form != "widened")
    monkeypatch.setattr(products, "FULL_OUT_DTYPE", "2.9" not in form)
    if "GPU" in form:
        request.getfixturevalue("float32_output")
    head, ids, old = make_case(dtype)
    options = {"objective": rk.PPO(), "entropy_coef": 0.01, "normalizer": 2.0**28}
    check(CPU, head, ids, old, ADVANTAGES, MASK, scale=2.0**28, **options)
    check(CPU, head, ids, old, ADVANTAGES * 2.0**24, MASK, objective=rk.PPO(), scale=2.0**-24)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_autocast(dtype, small_tiles):
    head, ids, old = make_case()
    with torch.autocast("cpu", dtype):
        results, _ = run(CPU, [x * 1.0001 for x in head], ids, old, ADVANTAGES, MASK, objective=rk.PPO())
    expected = run_plain([x.to(dtype) for x in head], ids, old, ADVANTAGES, MASK, objective=rk.PPO())
    assert {x.dtype for x in results} == {torch.float32}
    assert_near([x.to(dtype) for x in results], expected)


def test_float64_strides_a_tied_head_and_checkpointing(small_tiles):
    (_, weight, _), ids, old = make_case(torch.float64)
    weight, inputs = leaf(weight), torch.cat([ids.roll(1), ids[:, :1]], 1)

    def ours(weight):
        hidden = F.embedding(inputs, weight)[:, :-1]
        return rk.linear_policy_loss(hidden, weight, ids, old, ADVANTAGES, MASK, objective=rk.SAPO()).loss

    logprobs = plain_scores(F.linear(F.embedding(inputs, weight)[:, :-1], weight), ids, MASK).logprobs
    expected = gradients(rk.policy_loss(logprobs, old, ADVANTAGES, MASK, objective=rk.SAPO()).loss, [weight])
    assert_near(gradients(ours(weight), [weight]), expected)
    assert_near(gradients(torch.utils.checkpoint.checkpoint(ours, weight, use_reentrant=False), [weight]), expected)


@pytest.mark.parametrize(("dtype", "reduction"), [(torch.float16, "token-mean"), (torch.float32, "none")], ids=str)
def test_it_compiles_once_for_all_lengths_and_schedules(dtype, reduction):
    def step(hidden, weight, ids, old, advantages, value):
        top = {"top_ids": ids[..., None] // 2, "top_logprobs": old[..., None]}
        options = {"objective": rk.DPPO(delta=value), "entropy_coef": value, "temperature": 1 + value}
        return rk.linear_policy_loss(
            hidden, weight, ids, old, advantages, ids > 5, reduction=reduction, **top, **options
        )

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, value in ((5, 0.03), (11, 0.2), (6, 0.01)):
        head, ids, old = make_case(dtype, (4, length))
        leaves = [leaf(x) for x in head[:2]]
        with torch._dynamo.config.patch(error_on_recompile=True):
            results = [function(*leaves, ids, old, ADVANTAGES, value) for function in (compiled, step)]
        assert_same_bits(
            *([loss, stats.to_dict(), *scores, *gradients(loss, leaves)] for loss, stats, scores in results)
        )


@pytest.mark.parametrize("op", ["linear_policy_loss", "linear_logprobs"])
@pytest.mark.parametrize(
    ("dtype", "autocast", "native"),
    [
        (torch.float32, False, False),
        (torch.bfloat16, False, False),
        (torch.bfloat16, False, True),
        (torch.float32, True, True),
    ],
    ids=["float32", "widened", "native", "autocast"],
)
def test_scratch_keeps_to_its_budget_whatever_the_number_of_tokens(op, dtype, autocast, native, monkeypatch):
    monkeypatch.setattr(products, "has_matrix_instructions", lambda *_: native)
    for name in ("mm", "addmm"):  # their values do not matter here, and emulated ones would take a minute
        monkeypatch.setattr(torch, name, lambda *_, out, **__: out.zero_())
    budget, n_rows = 6 * 10**6, 3000
    hidden, weight, bias = (
        torch.zeros(size, dtype=dtype, requires_grad=True) for size in ((n_rows, 256), (3000, 256), 3000)
    )
    ids, advantages = torch.zeros(n_rows, dtype=torch.int64), (torch.arange(n_rows) % 3).float()

    def step():
        options = {"bias": bias, "scratch_bytes": budget}
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            if op == "linear_logprobs":
                return rk.linear_logprobs(hidden, weight, ids, **options).logprobs.backward(advantages)
            loss = rk.linear_policy_loss(
                hidden, weight, ids, None, advantages, objective=rk.Reinforce(), **options
            ).loss
            return loss.backward()

    weight_sum = weight.nbytes if op == "linear_logprobs" else 4 * weight.numel()
    per_token = 128 * n_rows  # ids, scores and totals: nothing of the size H
    assert budget / 3 < peak_bytes(step) - hidden.nbytes - weight_sum - per_token < budget


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"old_logprobs": torch.zeros(3)}, r"old_logprobs must have the shape of token_ids, \[2\]"),
        ({"old_logprobs": None}, r"old_logprobs must be a torch\.Tensor"),
        ({"token_ids": torch.tensor([0, 5])}, r"token_ids must lie in \[0, 5\)"),
        ({"entropy_coef": -1}, "entropy_coef must be finite and at least 0"),
        ({"scratch_bytes": 100}, r"scratch_bytes must be at least [\d,]+ for this head; got 100"),
        ({"scratch_bytes": 1e9}, "scratch_bytes must be an integer"),
        ({"temperature": torch.tensor([1.0, 0.0])}, "must be positive.*token 1"),
        ({"temperature": torch.ones(3)}, "temperature must be a number, or have the shape"),
        ({"top_ids": torch.zeros(2, 1, dtype=torch.int64)}, "top_ids and top_logprobs must be given together"),
        ({"top_ids": torch.full((2, 1), 5), "top_logprobs": torch.zeros(2, 1)}, r"top_ids must lie in \[0, 5\)"),
        (
            {"top_ids": torch.full((2, 1), 5), "top_logprobs": torch.zeros(2, 1), "reduction": "none"},
            "top_ids must lie",
        ),
        ({"top_ids": torch.full((2, 1), 1), "top_logprobs": torch.zeros(2, 2)}, "top_logprobs must have the shape"),
        ({"top_ids": 0, "top_logprobs": 0, "objective": rk.PPO()}, "top_ids is used by DPPO"),
        ({"top_ids": 0, "top_logprobs": 0, "divergence": torch.zeros(2)}, "takes the place of divergence"),
        ({"cu_seqlens": torch.tensor([0, 3])}, "cu_seqlens must start at 0"),
        ({"reduction": "mean"}, "reduction must be one of"),
    ],
)
def test_bad_arguments_are_named(change, message):
    head = {"hidden": torch.zeros(2, 4, requires_grad=True), "weight": torch.zeros(5, 4)}
    tokens = {"token_ids": torch.tensor([0, 1]), "old_logprobs": torch.zeros(2), "advantages": torch.ones(2)}
    with pytest.raises((TypeError, ValueError), match=message):
        rk.linear_policy_loss(**head | tokens | {"objective": rk.DPPO()} | change)


@rk.custom_objective
def tempered(token, scale=0.5):
    return -token.advantage * token.ratio * (scale * token.sequence_mean(token.log_ratio) * token.inputs["heat"]).exp()


def test_a_custom_objective_with_inputs_and_a_mean_over_the_sequence(target, small_tiles):
    (head, ids, old), heat = make_case(), torch.arange(4.0)
    tensors = head, ids, old, ADVANTAGES.abs(), MASK  # terms that do not cancel
    results, _ = run(target, *tensors, objective=tempered(), inputs={"heat": heat.to(target.device)})
    assert_near(results, run_plain(*tensors, objective=tempered(), inputs={"heat": heat}))
