import math

import pytest
import torch
import torch.nn.functional as F

import rlkernels as rk
from rlkernels.ops.head import products
from tests.support.heads import CPU, Work, peak_bytes, set_limits
from tests.support.tokens import assert_same_bits, call
from tests.support.vocab import (
    DTYPES,
    assert_near,
    leaf,
    make_head,
    plain_scores,
    run_linear,
    run_plain_linear,
    with_gradients,
)

MASK = torch.tensor([[1, 1, 0], [0, 1, 1]])


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles of 2 × 64, and room for the sums of two hidden states of width 8."""
    set_limits(monkeypatch, rows=2, columns=64, hidden_sums=16)


@pytest.fixture(params=[False, True], ids=["widened", "native"])
def either_product(request, monkeypatch):
    monkeypatch.setattr(products, "has_matrix_instructions", lambda *_: request.param)
    return request.param


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("n_inputs", "softcap", "sync_free"), [(2, None, False), (3, 4.0, False), (3, None, True)])
def test_scores_and_gradients(target, dtype, n_inputs, softcap, sync_free, small_tiles):
    head, ids = make_head((2, 3), 8, 100, dtype)
    extra = torch.stack([ids, ids * 0 + 63, ids * 0 + 64, ids * 0 + 99], -1)
    temperature = 1.3 if n_inputs == 2 else 1 + ids / 128
    options = {"temperature": temperature, "logit_scale": 0.5, "softcap": softcap, "entropy": True, "extra_ids": extra}
    results = run_linear(target, head[:n_inputs], ids, MASK, sync_free=sync_free, **options)
    assert [result.dtype for result in results] == [torch.float32] * 3 + [dtype] * n_inputs
    assert_near(results, run_plain_linear(head[:n_inputs], ids, MASK, **options))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_half_precision_products_are_native_only_where_the_hardware_has_them(dtype, either_product, small_tiles):
    head, ids = make_head((2, 3), 8, 200, dtype)
    with Work() as work:
        results = run_linear(CPU, head, ids, MASK, entropy=True)
    assert work.dtypes == {dtype if either_product else torch.float32}
    assert_near(results, run_plain_linear(head, ids, MASK, entropy=True))


def test_one_tile_of_rows_writes_the_parameters_gradients_directly(either_product, monkeypatch):
    set_limits(monkeypatch, columns=64)
    head, ids = make_head((2, 3), 8, 200, torch.bfloat16)
    assert_near(run_linear(CPU, head, ids, MASK), run_plain_linear(head, ids, MASK))


@pytest.mark.parametrize("logits_dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("recent", [True, False], ids=["torch 2.10", "torch 2.9"])
def test_products_with_a_float32_output_as_on_a_gpu(logits_dtype, recent, small_tiles, request, monkeypatch):
    monkeypatch.setattr(products, "FULL_OUT_DTYPE", recent)
    head, ids = make_head((2, 3), 8, 200, torch.bfloat16)
    expected = run_linear(CPU, head, ids, MASK, logits_dtype=logits_dtype)
    request.getfixturevalue("float32_output")
    assert_near(run_linear(CPU, head, ids, MASK, logits_dtype=logits_dtype), expected)


def test_rocm_is_asked_for_a_float32_output_only_from_torch_2_10(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    for recent in (True, False):
        monkeypatch.setattr(products, "FULL_OUT_DTYPE", recent)
        assert products.has_float32_output(torch.device("cuda")) is recent


def test_float64_passes_gradcheck(small_tiles):
    head, ids = make_head((3,), 2, 66, torch.float64)

    def scores(hidden, weight, bias):
        return tuple(rk.linear_logprobs(hidden, weight, ids, bias=bias, entropy=True, extra_ids=ids[:, None] // 2))

    assert torch.autograd.gradcheck(scores, [leaf(x) for x in head], fast_mode=True)


def test_logits_are_rounded_as_by_f_linear_unless_float32_is_asked_for(target, either_product):
    head, ids = make_head((4,), 64, 50, torch.bfloat16)
    rounded, unrounded = run_plain_linear(head, ids), run_plain_linear([x.float() for x in head], ids)
    assert (rounded[0] - unrounded[0]).abs().max() > 1e-3
    assert_near(run_linear(target, head, ids), rounded)
    assert_near(run_linear(target, head, ids, logits_dtype=torch.float32), unrounded)
    assert_near(run_linear(target, [head[0], head[1].float(), head[2]], ids, logits_dtype=torch.float32), unrounded)


@pytest.mark.parametrize("hidden_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_rounds_the_operands_and_leaves_gradients_their_dtype(target, hidden_dtype, either_product):
    head, ids = make_head((4,), 64, 50)
    rounded = [x.bfloat16() for x in head]
    head = [(head[0] * 1.001).to(hidden_dtype), head[1] * 1.001, head[2] * 1.001]
    with torch.autocast(target.device, torch.bfloat16):
        results = run_linear(target, head, ids)
        unrounded = run_linear(target, head, ids, logits_dtype=torch.float32)
    assert [gradient.dtype for gradient in results[1:]] == [x.dtype for x in head]
    assert_near([results[0], *(x.bfloat16() for x in results[1:])], run_plain_linear(rounded, ids))
    assert_near(unrounded[:1], run_plain_linear([x.float() for x in rounded], ids)[:1])


def test_the_backward_keeps_the_precision_of_its_forward():
    head, ids = make_head((4,), 64, 50)
    leaves = [leaf(x * 1.001) for x in head[:2]]
    expected = with_gradients(rk.linear_logprobs(*leaves, ids), leaves)
    scores = rk.linear_logprobs(*leaves, ids)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(with_gradients(scores, leaves), expected)


@pytest.mark.parametrize("layout", [lambda x: x[:, :-1], lambda x: x.transpose(0, 1), lambda x: x.mT.contiguous().mT])
def test_strides_change_nothing(target, layout):
    (hidden, weight, bias), ids = make_head((2, 3), 8, 40)
    head = layout(hidden), weight.T.contiguous().T, bias.repeat_interleave(2)[::2]
    ids = layout(ids[..., None])[..., 0]
    upstream = [torch.tensor(0.5).expand(ids.shape)]
    expected = run_linear(target, [x.contiguous() for x in head], ids.contiguous(), upstream=upstream)
    assert_near(run_linear(target, head, ids, upstream=upstream), expected)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_the_last_tile_and_tiles_of_minus_infinity_take_no_mass(target, softcap, small_tiles):
    hidden, weight, bias = torch.ones(1, 8), torch.zeros(131, 8), torch.full((131,), -20.0)
    if softcap is None:
        bias[:128] = -math.inf
    results = run_linear(target, (hidden, weight, bias), torch.tensor([130]), entropy=True, softcap=softcap)
    expected = math.log(131 if softcap else 3)
    assert (results[0].item(), results[1].item()) == pytest.approx((-expected, expected))
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("sync_free", [False, True])
def test_masked_rows_have_no_effect(target, sync_free):
    head, ids = make_head((2, 3), 8, 40)
    expected = run_linear(target, head, ids, MASK, entropy=True, sync_free=sync_free)
    head[0][MASK == 0], ids[0, 2], ids[1, 0] = math.nan, -100, 10**9
    results = run_linear(target, head, ids, MASK | (ids == -100), entropy=True, sync_free=sync_free)
    assert_same_bits(results, expected)
    assert not any(result[MASK == 0].any() for result in results[:3])


@pytest.mark.parametrize("sync_free", [False, True])
@pytest.mark.parametrize("shape", [(3,), (0,), (2, 0)], ids=str)
def test_no_live_row_gives_zeros(target, shape, sync_free):
    head, ids = make_head(shape, 8, 40)
    results = run_linear(target, head, ids, torch.zeros(shape), entropy=True, sync_free=sync_free)
    assert [x.shape for x in results] == [shape, shape, *(x.shape for x in head)]
    assert not any(result.any() for result in results)


def test_only_live_rows_are_scored_and_only_rows_with_a_gradient_are_multiplied_again(target):
    head, ids = make_head((6,), 8, 40)
    mask, leaves = torch.tensor([1, 1, 1, 1, 1, 0]), [leaf(x, target.device) for x in head[:2]]
    # The smallest float32 counts: there is no threshold.
    upstream = [torch.tensor([1, 0, -0.0, 1e-45, 0, 1]), torch.tensor([0, 0, 0, 0, 1.0, 1])]
    with Work() as forward:
        scores = call(rk.linear_logprobs, target, *leaves, ids, mask, entropy=True)
    with Work() as backward:
        results = with_gradients(scores, leaves, upstream)
    assert (forward.multiplications, backward.multiplications) == (5 * 8 * 40, 3 * 3 * 8 * 40)
    assert_near(results, run_plain_linear(head[:2], ids, mask, entropy=True, upstream=upstream))


def test_blocked_tokens_and_zero_advantages_cost_no_backward():
    head, ids = make_head((4, 8), 8, 5)
    hidden, weight = (leaf(x) for x in head[:2])
    logprobs = rk.linear_logprobs(hidden, weight, ids).logprobs
    old, advantages = logprobs.detach() - 3, torch.tensor([1.0, 0.0, -1.0, 1.0])
    n_rows = int((rk.dppo_mask(logprobs, old, advantages) & (advantages[:, None] != 0)).sum())
    with Work() as work:
        rk.policy_loss(logprobs, old, advantages, objective=rk.DPPO()).loss.backward()
    assert 0 < n_rows < 24 and work.multiplications == 3 * n_rows * 8 * 5


@pytest.mark.parametrize("trained", range(3))
def test_a_frozen_input_costs_no_product_and_no_buffer(trained, monkeypatch):
    set_limits(monkeypatch, columns=64)
    head, ids = make_head((4,), 8, 1000, torch.bfloat16)
    expected = run_linear(CPU, head, ids)
    head[trained].requires_grad_()
    with Work() as work:
        results = with_gradients(rk.linear_logprobs(*head[:2], ids, bias=head[2]), [head[trained]])
    assert_same_bits(results, [expected[0], expected[1 + trained]])
    assert work.multiplications == (2 if trained == 2 else 3) * 4 * 8 * 1000
    assert work.largest <= max(64 * 8, head[trained].numel())


def test_a_tied_head_gets_both_gradients(target):
    (_, weight, _), ids = make_head((5,), 8, 40)
    ours, plain = leaf(weight, target.device), leaf(weight.double())
    inputs = ids.roll(1)
    scores = call(rk.linear_logprobs, target, F.embedding(inputs.to(target.device), ours), ours, ids)
    expected = plain_scores(F.linear(F.embedding(inputs, plain), plain), ids)
    assert_near(with_gradients(scores, [ours]), with_gradients(expected, [plain]))


def test_equal_rows_add_up_in_float32(target, either_product, monkeypatch):
    """A bfloat16 sum stops growing at 256 times its term."""
    n_rows = 32 if target.interpreted else 1024
    set_limits(monkeypatch, rows=2)
    (hidden, weight, bias), ids = make_head((1,), 8, 40, torch.bfloat16)
    one = run_linear(target, (hidden, weight, bias), ids, upstream=[torch.ones(1)])
    many = run_linear(
        target, (hidden.expand(n_rows, 8), weight, bias), ids.expand(n_rows), upstream=[torch.ones(n_rows)]
    )
    for total, single in zip(many[2:], one[2:], strict=True):
        torch.testing.assert_close(total, n_rows * single, rtol=2**-7, atol=0)


def test_a_recomputed_logit_that_rounds_differently_does_not_reach_the_sampled_token(target):
    """The backward multiplies other rows than the forward did, which can flip the rounding of a logit."""
    hidden, weight = leaf(torch.ones(1, 1), target.device), leaf(torch.tensor([[20.0], [13.0]]), target.device)
    scores = call(rk.linear_logprobs, target, hidden, weight, torch.tensor([0]))
    weight.data[0] += 0.125
    _, gradient = with_gradients(scores, [weight], [torch.ones(1)])
    assert gradient[:, 0].tolist() == pytest.approx([9.11e-4, -9.11e-4], rel=1e-3)


def test_sync_free_reads_no_value_on_the_host(small_tiles, monkeypatch):
    """Meta tensors have no values, so any sync with them is an error."""
    kernels = pytest.importorskip("rlkernels.backends.triton")
    monkeypatch.setattr(rk.backends, "select", lambda *_: kernels)
    for module in ("vocab_forward", "vocab_backward"):
        monkeypatch.setattr(f"rlkernels.backends.triton.{module}.launch", lambda *_, **__: None)
    head, ids = make_head((2, 3), 8, 100, torch.bfloat16)
    hidden, weight, bias = (x.to("meta").requires_grad_() for x in head)
    arguments = hidden, weight, ids.to("meta"), MASK.to("meta")
    rk.linear_logprobs(*arguments, bias=bias, sync_free=True).logprobs.sum().backward()
    rk.token_logprobs(F.linear(hidden, weight), *arguments[2:]).logprobs.sum().backward()
    assert bias.grad.shape == bias.shape
    with pytest.raises(NotImplementedError, match="nonzero"):
        rk.linear_logprobs(*arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.zeros(4, 5)}, r"weight must have the shape \[V, H\].*got \[4, 5\] and \[2, 4\]"),
        ({"weight": torch.zeros(0, 4)}, "weight must have the shape"),
        ({"weight": torch.nn.Linear(4, 5)}, "weight must be a torch.Tensor; got Linear"),
        ({"weight": torch.zeros(5, 4, dtype=torch.int8)}, "weight must have one of the dtypes"),
        ({"weight": torch.zeros(5, 4, device="meta")}, "weight must be on cpu"),
        ({"weight": torch.zeros(5, 4).bfloat16()}, "must have one dtype, unless autocast"),
        ({"weight": torch.zeros(5, 4).double()}, "must all be float64"),
        ({"bias": torch.zeros(4)}, r"bias must have the shape \[V\]"),
        ({"logits_dtype": "float32"}, "logits_dtype must be"),
        ({"token_ids": torch.tensor([0, 5])}, r"token_ids must lie in \[0, 5\)"),
        ({"token_ids": torch.tensor([0])}, "token_ids must have the shape of hidden"),
        ({"temperature": 0}, "temperature"),
        ({"sync_free": None}, "sync_free must be True or False"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"hidden": torch.zeros(2, 4), "weight": torch.zeros(5, 4), "token_ids": torch.tensor([0, 1])}
    with pytest.raises((TypeError, ValueError), match=message):
        rk.linear_logprobs(**{**arguments, **change})


def scratch_bytes(n_rows, dtype, width=896):
    """The peak of torch's allocations in a step, less the gradients. At 2,048 tokens a tile is full."""
    hidden, weight = (torch.zeros(size, width, dtype=dtype, requires_grad=True) for size in (n_rows, 4096))
    ids = torch.zeros(n_rows, dtype=torch.int64)
    peak = peak_bytes(lambda: rk.linear_logprobs(hidden, weight, ids).logprobs.sum().backward())
    return peak - hidden.nbytes - weight.nbytes


def test_scratch_stays_flat_and_under_256_mb(monkeypatch):
    # The products' values do not matter here, and would take a minute.
    for name in ("mm", "addmm"):
        monkeypatch.setattr(torch, name, lambda *_, out, **__: out.zero_())
    one, ten, twenty, forty = (scratch_bytes(2048 * factor, torch.bfloat16) for factor in (1, 10, 20, 40))
    assert 16e6 < one < ten < 256e6 and forty < 256e6
    assert (forty - twenty) / (20 * 2048) < 200, "bytes a token: its ids, totals and scores, but nothing of size H"
