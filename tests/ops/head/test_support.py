"""`support_ids`, against a float64 softmax over the whole vocabulary in which every other id is −inf."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import rlkernels as rk
from rlkernels import backends
from rlkernels.backends.vocab_interface import Transform
from rlkernels.ops.head import support
from tests.support.heads import peak_bytes
from tests.support.tokens import assert_same_bits, call
from tests.support.vocab import (
    DTYPES,
    assert_near,
    error,
    leaf,
    make_head,
    make_logits,
    run_linear,
    run_token,
    with_gradients,
)

V = 23


def oracle(logits, ids, support_ids, mask=None, *, temperature=1.0, logit_scale=1.0, softcap=None, **more):
    listed = torch.cat([support_ids, ids[..., None]], -1)
    inside = (listed[..., None] == torch.arange(logits.shape[-1])).any(-2)
    z = logits * logit_scale if softcap is None else softcap * torch.tanh(logits * logit_scale / softcap)
    z = z / (temperature[..., None] if isinstance(temperature, torch.Tensor) else temperature)
    logprobs = z.masked_fill(~inside, -math.inf).log_softmax(-1)
    live, extra = ids >= 0 if mask is None else mask, more.get("extra_ids")
    return rk.TokenScores(
        logprobs.gather(-1, ids[..., None])[..., 0] * live,
        -(logprobs.exp() * logprobs.where(inside, 0)).sum(-1) * live if more.get("entropy") else None,
        None if extra is None else logprobs.gather(-1, extra.clamp(min=0)).where((extra >= 0) & live[..., None], 0),
    )


def run_oracle(tensors, ids, mask=None, *, support_ids, upstream=None, dtype=torch.float64, **options):
    leaves = [leaf(tensor.to(dtype)) for tensor in tensors]
    logits = F.linear(*leaves) if len(leaves) > 1 else leaves[0]
    return with_gradients(oracle(logits, ids, support_ids, mask, **options), leaves, upstream)


def make_support(ids, k=9, vocab_size=V):
    """With pads anywhere, repeats, rows that list their own token, and a row of pads alone."""
    generator = torch.Generator().manual_seed(3)
    listed = torch.randint(vocab_size, (*ids.shape, k), generator=generator)
    listed[..., 1] = listed[..., 0]
    listed[..., ::2, 2] = ids[..., ::2]
    listed.masked_fill_(torch.rand(listed.shape, generator=generator) < 0.2, -100).view(-1, k)[0] = -100
    return listed


def every_option(ids):
    listed, temperature = make_support(ids), torch.linspace(0.5, 1.5, ids.numel()).view(ids.shape)
    extra = torch.cat([listed[..., :3], ids[..., None]], -1)
    transform = {"temperature": temperature, "logit_scale": 1.5, "softcap": 4.0}
    return {"support_ids": listed, "extra_ids": extra, "entropy": True, **transform}


def some_masked(ids):
    return torch.arange(ids.numel()).view(ids.shape) % 4 != 2


def test_a_repeat_counts_once_and_a_pad_never(target):
    logits, ids = torch.tensor([[0.0, 1, 50, 2]]).expand(4, 4), torch.tensor([1, 1, 1, 1])
    listed = torch.tensor([[0, -100, -100], [0, 1, 0], [1, 1, 1], [-100, -100, -100]], dtype=torch.int32)
    scores = call(rk.token_logprobs, target, logits, ids, support_ids=listed, temperature=0.5, entropy=True)
    assert scores.logprobs.tolist() == pytest.approx([-0.126928, -0.126928, 0, 0], abs=1e-6)
    assert scores.entropy.tolist() == pytest.approx([0.365334, 0.365334, 0, 0], abs=1e-6)

    low = torch.full((1, 9), -200.0)
    capped = call(rk.token_logprobs, target, low, ids[:1], support_ids=listed[:1], softcap=30.0)
    assert capped.logprobs.item() == pytest.approx(-math.log(2))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("inplace", [False, True])
def test_logits_with_every_option(target, dtype, inplace):
    logits, ids = make_logits((2, 3, V), dtype)
    options, mask = every_option(ids), some_masked(ids)
    expected = run_oracle([logits], ids, mask, **options)
    logits[~mask], options["support_ids"][~mask], options["temperature"][~mask] = math.nan, 10**9, math.nan
    assert_near(run_token(target, logits, ids, mask, inplace_backward=inplace, **options), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_head_with_every_option(target, dtype):
    """It is wider than a block of any backend, and no register's width divides it."""
    (hidden, weight, bias), ids = make_head((2, 3), 1061, V, dtype)
    head, options, mask = (hidden / 16, weight, bias), every_option(ids), some_masked(ids)
    expected = run_oracle(head, ids, mask, **options)
    head[0][~mask] = math.nan
    assert_near(run_linear(target, head, ids, mask, logits_dtype=torch.float32, **options), expected)


def test_float64():
    head, ids = make_head((2, 3), 8, V, torch.float64)
    leaves, options = [leaf(x) for x in head], every_option(ids) | {"temperature": 0.7}
    expected = run_oracle(head, ids, some_masked(ids), **options)
    scores = rk.linear_logprobs(*leaves[:2], ids, some_masked(ids), bias=leaves[2], **options)
    assert_near(with_gradients(scores, leaves), expected)


def test_the_error_is_no_more_than_that_of_torch(target):
    generator = torch.Generator().manual_seed(0)
    head = [torch.randn(size, generator=generator) / 3 for size in ((24, 600), (V, 600), (V,))]
    ids = torch.randint(V, (24,), generator=generator)
    options = {"support_ids": make_support(ids), "entropy": True}
    exact, plain = (run_oracle(head, ids, dtype=dtype, **options) for dtype in (torch.float64, torch.float32))
    for ours, theirs, wanted in zip(run_linear(target, head, ids, **options), plain, exact, strict=True):
        assert error(ours, wanted) <= 1.05 * error(theirs, wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_as_linear_does(target, dtype):
    exact, ids = make_head((4,), 40, V)
    head, listed = [x * (1 + 2**-13) for x in exact], make_support(ids)
    with torch.autocast(target.device, dtype):
        logprobs, *gradients = run_linear(target, head, ids, support_ids=listed)
    logits = leaf(F.linear(*exact).to(dtype).double())
    expected, of_logits = with_gradients(oracle(logits, ids, listed), [logits])
    hidden, weight, _ = (x.double() for x in exact)
    assert [gradient.dtype for gradient in gradients] == [torch.float32] * 3
    assert_near([logprobs, *gradients], [expected, of_logits @ weight, of_logits.T @ hidden, of_logits.sum(0)])


def test_an_extra_id_outside_the_support_scores_minus_infinity_and_has_no_gradient(target):
    logits, ids = torch.zeros(2, 5), torch.tensor([0, -100])
    options = {"support_ids": torch.tensor([[2], [2]]), "extra_ids": torch.tensor([[2, 1, 4, -100]] * 2)}
    upstream = [torch.zeros(2), torch.tensor([[1, 7, math.nan, 7]] * 2)]
    _, extra, gradient = run_token(target, logits, ids, upstream=upstream, **options)
    assert extra.tolist() == [[pytest.approx(-math.log(2)), -math.inf, -math.inf, 0], [0] * 4]
    assert gradient.tolist() == [[-0.5, 0, 0.5, 0, 0], [0] * 5]


def test_minus_infinity_takes_no_mass_and_nan_counts_only_inside_the_support(target):
    logits = torch.tensor([[1, 1, 1, -math.inf, math.nan], [1, 1, 1, math.nan, 0]])
    options = {"support_ids": torch.tensor([[1, 2, 3]] * 2), "entropy": True}
    upstream = [None, torch.tensor([1.0, 0])]
    logprobs, entropy, gradient = run_token(target, logits, torch.tensor([0, 0]), upstream=upstream, **options)
    assert entropy[0].item() == pytest.approx(math.log(3)) and logprobs[1].isnan()
    assert not gradient.any()


def test_a_row_without_a_gradient_and_a_row_of_the_weight_outside_every_support_are_not_read(target):
    (hidden, weight, _), ids = make_head((3,), 8, V)
    ids, listed = ids % 5 + 1, torch.tensor([[1, 2, -100]] * 3)
    options = {"support_ids": listed, "softcap": 5.0, "upstream": [torch.tensor([1.0, 0, -2])]}
    expected = run_linear(target, (hidden, weight), ids, **options)[1:]
    hidden[1] = weight[0] = weight[6:] = math.nan
    assert_same_bits(run_linear(target, (hidden, weight), ids, **options)[1:], expected)


def test_strides_and_the_order_of_the_support_do_not_matter(target):
    (hidden, weight, bias), ids = make_head((2, 4), 40, V)
    hidden, ids, listed = hidden[:, :-1], ids[:, 1:], make_support(ids)[:, 1:]
    upstream = [torch.ones(()).expand(2, 3)]
    expected = run_linear(target, (hidden.contiguous(), weight, bias), ids, support_ids=listed, upstream=upstream)
    for head in ((hidden, weight.T.contiguous().T, bias), (hidden.mT.contiguous().mT, torch._neg_view(-weight), bias)):
        assert_near(run_linear(target, head, ids, support_ids=listed, upstream=upstream), expected)
    logits = make_logits((2, 4, V))[0][:, :-1]
    expected = run_token(target, logits.contiguous(), ids, support_ids=listed)
    assert_same_bits(run_token(target, logits, ids, support_ids=listed.flip(-1), inplace_backward=True), expected)


@pytest.mark.parametrize("scratch_bytes", [None, 10**5])
def test_equal_bfloat16_rows_add_up_in_float32(target, scratch_bytes):
    n_rows, (head, ids) = 1024, make_head((1,), 8, 4, torch.bfloat16)
    if target.interpreted:
        n_rows, scratch_bytes = 12, scratch_bytes and 3000

    def gradients(count):
        options = {"support_ids": torch.arange(3).expand(count, 3), "upstream": [torch.ones(count)]}
        rows = head[0].expand(count, 8), *head[1:]
        return run_linear(target, rows, ids.expand(count), scratch_bytes=scratch_bytes, **options)[2:]

    for many, one in zip(gradients(n_rows), gradients(1), strict=True):
        torch.testing.assert_close(many.float(), n_rows * one.float(), rtol=2**-7, atol=0)


def test_a_small_budget_gives_the_same_result(target):
    head, ids = make_head((2, 3), 8, V)
    options = every_option(ids)
    assert_near(run_linear(target, head, ids, scratch_bytes=4000, **options), run_oracle(head, ids, **options))
    with pytest.raises(ValueError, match="scratch_bytes must be at least 1,920 for this head; got 1,919"):
        run_linear(target, head, ids, scratch_bytes=1919, **options)


@pytest.mark.parametrize("n_extra", [0, 500])
def test_scratch_stays_within_its_budget(n_extra):
    (hidden, weight, bias), ids = make_head((400,), 4, 1000)
    leaves, listed, budget = [leaf(x) for x in (hidden, weight, bias)], make_support(ids, 500, 1000), 4 * 10**6
    options = {"support_ids": listed, "extra_ids": listed[:, :n_extra], "softcap": 5.0, "scratch_bytes": budget}
    peak = peak_bytes(lambda: rk.linear_logprobs(*leaves[:2], ids, bias=leaves[2], **options).logprobs.sum().backward())
    # Outside the budget are the candidates' logits, and for an extra id its copy, its y and its score twice.
    assert budget / 8 < peak - 400 * (4 * 500 + 24 * n_extra) < budget


def test_the_gradients_repeat_on_any_number_of_threads():
    generator = torch.Generator().manual_seed(0)
    head = [torch.randn(size, generator=generator).requires_grad_() for size in ((600, 128), (40, 128))]
    ids, results, threads = torch.randint(40, (600,), generator=generator), [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(with_gradients(rk.linear_logprobs(*head, ids, support_ids=make_support(ids)), head))
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(*results)


def test_a_frozen_head_of_any_size_costs_no_product_and_no_memory(target):
    """Its rows share their memory, and a copy or a gradient of them would take 16 GB."""
    hidden, weight = leaf(torch.ones(2, 1024), target.device), torch.ones(1, 1024, device=target.device)
    ids = torch.tensor([0, 2**22 - 1])
    with FlopCounterMode(display=False) as counter:
        scores = call(rk.linear_logprobs, target, hidden, weight.expand(2**22, 1024), ids, support_ids=ids.expand(2, 2))
        scores.logprobs.sum().backward()
    assert counter.get_total_flops() == 0
    assert scores.logprobs.tolist() == pytest.approx([-math.log(2)] * 2) and not hidden.grad.any()


def test_the_logits_are_kept_and_overwritten_only_for_inplace_backward():
    logits, ids = make_logits((3, V))
    for inplace in (False, True):
        copy = leaf(logits) * 1
        scores = rk.token_logprobs(copy, ids, support_ids=make_support(ids), inplace_backward=inplace)
        kept = [x.data_ptr() for x in scores.logprobs.grad_fn.next_functions[0][0].next_functions[0][0].saved_tensors]
        (gradient,) = torch.autograd.grad(scores.logprobs.sum(), copy)
        assert (copy.data_ptr() in kept) == inplace
        assert torch.equal(copy, gradient if inplace else logits)
    with pytest.raises(ValueError, match="do not share memory"):
        rk.token_logprobs(logits[:1].expand(3, V), ids, support_ids=ids[:, None], inplace_backward=True)


@pytest.mark.parametrize(("n_rows", "k", "token"), [(0, 3, 0), (2, 0, 1), (2, 3, -100)])
def test_nothing_to_score(target, n_rows, k, token):
    (hidden, weight, bias), _ = make_head((n_rows,), 4, 3)
    ids, options = torch.full((n_rows,), token), {"support_ids": torch.zeros(n_rows, k, dtype=torch.int64)}
    results = run_linear(target, (hidden, weight, bias), ids, **options) + run_token(target, hidden, ids, **options)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize(
    ("support_ids", "kind", "message"),
    [
        (torch.tensor([[0], [3]]), ValueError, r"support_ids must lie in \[0, 3\) or be -100; got 3 for token 1"),
        (torch.tensor([[-1], [0]]), ValueError, "got -1 for token 0"),
        (torch.tensor([0, 1]), ValueError, r"support_ids must have the shape of token_ids, \[2\], and one more"),
        (torch.zeros(2, 1), TypeError, "support_ids must have one of the dtypes"),
        (torch.zeros(2, 1, dtype=torch.int64, device="meta"), ValueError, "support_ids must be on cpu"),
    ],
)
def test_bad_support_ids(support_ids, kind, message):
    ones, ids = torch.ones(2, 3), torch.tensor([0, 1])
    with pytest.raises(kind, match=message):
        rk.token_logprobs(ones, ids, support_ids=support_ids)
    with pytest.raises(kind, match=message):
        rk.linear_logprobs(ones, torch.ones(3, 3), ids, support_ids=support_ids, scratch_bytes=500)


def test_where_ids_cannot_be_checked_a_stray_one_makes_its_row_nan(target, monkeypatch):
    kernels = backends.load(target.backend)
    ids = torch.tensor([[0, 1], [0, 1], [0, 9], [9, 1], [0, 1]], device=target.device)
    listed = torch.tensor([[2**40], [-7], [1], [1], [1]], device=target.device)
    slots = support.Slots(ids, listed, Transform(1.0, 0.5), 3, None)
    out = support.empty_support_scored(ids, listed, ids.float(), True)
    out.slot_logits.zero_()
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        slots.score(kernels, out)
    assert slots.columns.max() < 3
    for scores in out[:3]:
        assert scores.isnan().flatten().tolist() == [True] * 4 + [False]


@pytest.mark.parametrize("top_k", [False, True])
def test_the_loss_is_that_of_the_scores(target, top_k):
    (hidden, weight, bias), ids = make_head((2, 3), 8, V)
    listed, mask, advantages = make_support(ids), some_masked(ids), torch.tensor([1.0, -1])
    old, options = torch.full((2, 3), -1.5), {"support_ids": listed, "temperature": 3.0}
    top = {"top_ids": (ids[..., None] + 1) % V, "top_logprobs": old[..., None] - 1} if top_k else {}
    leaves = [leaf(x, target.device) for x in (hidden, weight, bias)]
    inputs, more = (*leaves[:2], ids, old, advantages, mask), {"objective": rk.DPPO(), "entropy_coef": 0.1, **top}
    loss, _, scores = call(rk.linear_policy_loss, target, *inputs, bias=leaves[2], **options, **more)
    actual = [loss, scores.logprobs, *torch.autograd.grad(loss, leaves)]

    leaves = [leaf(x.double()) for x in (hidden, weight, bias)]
    exact = oracle(F.linear(*leaves), ids, listed, mask, temperature=3.0, entropy=True, extra_ids=top.get("top_ids"))
    divergence = None
    if top_k:
        new = torch.stack([exact.extra_logprobs[..., 0], exact.logprobs], -1)
        divergence = rk.topk_divergence(new, torch.stack([old - 1, old], -1).double())
    policy = rk.policy_loss(exact.logprobs, old, advantages, mask, objective=rk.DPPO(), divergence=divergence).loss
    total = policy - 0.1 * exact.entropy.sum() / mask.sum()
    assert_near([x.cpu() for x in actual], [total, exact.logprobs, *torch.autograd.grad(total, leaves)])


def test_one_graph_serves_every_length_and_k():
    def loss(hidden, weight, ids, listed):
        old = torch.full(ids.shape, -1.0)
        options = {"support_ids": listed, "softcap": 9.0}
        fused = rk.linear_policy_loss(hidden, weight, ids, old, old, objective=rk.PPO(), **options).loss
        alone = rk.token_logprobs(hidden * 2, ids % 8, support_ids=listed % 8, inplace_backward=True).logprobs
        return fused + alone.sum() + rk.linear_logprobs(hidden, weight, ids, entropy=True, **options).entropy.sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, k, stance in ((5, 4, "default"), (7, 6, "fail_on_recompile")):
        (hidden, weight, _), ids = make_head((2, length), 8, V)
        leaves, listed = [leaf(hidden), leaf(weight)], make_support(ids, k)
        with torch.compiler.set_stance(stance):
            assert_near(*(with_gradients([f(*leaves, ids, listed)], leaves) for f in (compiled, loss)))


def test_candidates_from_a_sampler_in_inference_mode():
    (hidden, weight, _), ids = make_head((2, 3), 8, V)
    listed, leaves = make_support(ids, 4), [leaf(hidden), leaf(weight)]
    with torch.inference_mode():
        sampled = listed.clone()
    expected = with_gradients([oracle(F.linear(*leaves), ids, listed).logprobs], leaves)
    for scores in (
        rk.linear_logprobs(*leaves, ids, support_ids=sampled),
        rk.token_logprobs(F.linear(*leaves), ids, support_ids=sampled),
    ):
        assert_near(with_gradients([scores.logprobs], leaves), expected)
