import ctypes
import math
import mmap

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rlkernels as rk
from rlkernels.ops.head import scoring
from tests.support.targets import Target
from tests.support.tokens import assert_same_bits, call
from tests.support.vocab import DTYPES, assert_near, leaf, make_logits, run_plain_token, run_token, with_gradients

INF, NAN = math.inf, math.nan
FIRST = torch.tensor([0])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocab_size", [2, 33, 1024, 4133])
@pytest.mark.parametrize("softcap", [None, 4.0])
def test_scores_and_gradient(target, dtype, vocab_size, softcap):
    logits, ids = make_logits((2, 2, vocab_size), dtype)
    extra = torch.stack([ids, ids * 0, ids * 0, ids * 0 + vocab_size - 1], -1)
    mask = torch.tensor([[1, 0], [1, 1]])
    options = {"temperature": 0.7, "logit_scale": 0.5, "softcap": softcap, "entropy": True, "extra_ids": extra}
    results = run_token(target, logits, ids, mask, **options)
    assert [result.dtype for result in results] == [torch.float32] * 3 + [dtype]
    assert_near(results, run_plain_token(logits.double(), ids, mask, **options))


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_repeats_of_an_id_add_up_however_many_and_wherever_they_lie(target, softcap):
    logits, ids = make_logits((2, 40))
    extra_ids = torch.randint(40, (2, 150), generator=torch.Generator().manual_seed(0))
    extra_ids[1, ::2] = ids[1]
    options = {"extra_ids": extra_ids, "softcap": softcap}
    assert_near(run_token(target, logits, ids, **options), run_plain_token(logits, ids, **options))


def test_a_million_extra_ids_have_their_gradient():
    """A backward that compared every two of them would take hours."""
    logits, ids = make_logits((1, 500_000))
    extra_ids = torch.arange(10**6)[None] % 500_000
    expected = run_plain_token(logits.double(), ids, extra_ids=extra_ids)
    assert_near(run_token(Target("cpu"), logits, ids, extra_ids=extra_ids), expected)


@pytest.mark.parametrize("used", range(3))
def test_each_output_is_differentiable_alone(target, used):
    logits, ids = make_logits((2, 70))
    options = {"entropy": True, "extra_ids": torch.arange(80).view(2, 40) % 70}
    upstream = [torch.ones(shape) if index == used else None for index, shape in enumerate([2, 2, (2, 40)])]
    expected = run_plain_token(logits.double(), ids, upstream=upstream, **options)
    assert_near(run_token(target, logits, ids, upstream=upstream, **options), expected)


def test_float64_runs_on_the_reference_and_passes_gradcheck():
    logits, ids = make_logits((3, 7), torch.float64)
    options = {"entropy": True, "extra_ids": ids[:, None], "softcap": 3.0, "temperature": 0.6}
    assert rk.token_logprobs(logits, ids).logprobs.dtype is torch.float64
    assert torch.autograd.gradcheck(lambda x: tuple(rk.token_logprobs(x, ids, **options)), leaf(logits))


@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 2), (0,), (2, 0)], ids=str)
def test_any_leading_shape(target, shape):
    logits, ids = make_logits((*shape, 9))
    options = {"entropy": True, "extra_ids": ids[..., None]}
    assert_near(run_token(target, logits, ids.int(), **options), run_plain_token(logits.double(), ids, **options))


def test_results_that_were_not_asked_for_are_none_and_the_rest_can_change_in_place():
    logits, ids = make_logits((2, 3, 9))
    scores = rk.token_logprobs(leaf(logits), ids)
    assert scores.entropy is None and scores.extra_logprobs is None
    scores.logprobs.mul_(2).sum().backward()
    assert rk.token_logprobs(logits, ids, extra_ids=ids.new_empty(2, 3, 0)).extra_logprobs.shape == (2, 3, 0)


@pytest.mark.parametrize("field", rk.TokenScores._fields)
def test_a_hook_on_a_result_survives_an_edit_in_place(field):
    logits, ids = make_logits((2, 3, 9))
    scores = getattr(rk.token_logprobs(leaf(logits), ids, entropy=True, extra_ids=ids[..., None]), field)
    seen = []
    scores.register_hook(seen.append)
    scores.mul_(2).sum().backward()
    assert [gradient.unique().item() for gradient in seen] == [2]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("n_banned", [0, 9000])
def test_minus_infinity_takes_no_mass(target, dtype, n_banned):
    logits = torch.tensor([[-INF] * n_banned + [1, 1, 1, -INF]], dtype=dtype)
    ids = FIRST + n_banned
    logprob, entropy, gradient = run_token(target, logits, ids, entropy=True, upstream=[None, torch.ones(1)])
    assert (logprob.item(), entropy.item()) == pytest.approx((-math.log(3), math.log(3)), abs=1e-7)
    assert not gradient.any()

    logprob, _, gradient = run_token(target, logits, ids + 3, entropy=True, upstream=[torch.ones(1)] * 2)
    assert logprob.item() == -INF
    assert_near([gradient], [torch.tensor([[0] * n_banned + [-1 / 3] * 3 + [1]])])


def test_the_lowest_finite_logit_is_like_minus_infinity(target):
    logits = torch.tensor([[torch.finfo(torch.float32).min, 1, 2]])
    options = {"entropy": True, "temperature": 0.01}
    expected = run_token(target, logits.nan_to_num().masked_fill(logits < 0, -INF), FIRST + 1, **options)
    assert_same_bits(run_token(target, logits, FIRST + 1, **options), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("row", [[0, NAN, 1], [0, INF, 1], [-INF] * 3, [NAN] + [-INF] * 5000 + [0]], ids=len)
def test_a_live_row_without_a_distribution_is_nan(target, dtype, row):
    logits = torch.tensor([row, [0] * len(row)], dtype=dtype)
    for result in run_token(target, logits, torch.tensor([2, 2]), entropy=True):
        assert result[0].isnan().all() and result[1].isfinite().all()


@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize(("vocab_size", "expected"), [(129_920, -11.774674), (50_257, -10.824905), (1, 0.0)])
def test_the_filler_of_the_last_block_takes_no_mass(target, vocab_size, expected, softcap):
    logits = torch.full((1, vocab_size), -20.0)
    scores = call(rk.token_logprobs, target, logits, FIRST + vocab_size - 1, softcap=softcap, entropy=True)
    assert (scores.logprobs.item(), -scores.entropy.item()) == pytest.approx((expected, expected), abs=1e-6)


def test_known_values(target):
    def scores(row, token, dtype=torch.float32, **options):
        return call(rk.token_logprobs, target, torch.tensor([row], dtype=dtype), FIRST + token, **options)

    assert scores([0] * 151_936, 5, torch.bfloat16).logprobs.item() == pytest.approx(-11.931215, abs=1e-6)
    cooled = scores([0, 1], 1, temperature=0.5, entropy=True)
    assert (cooled.logprobs.item(), cooled.entropy.item()) == pytest.approx((-0.126928, 0.365334), abs=1e-6)
    assert scores([120, 0], 1, softcap=30).logprobs.item() == pytest.approx(-29.979879, abs=4e-6)
    in_order = scores([240, 0], 1, logit_scale=0.5, softcap=30, temperature=2)
    assert in_order.logprobs.item() == pytest.approx(-29.979879 / 2, abs=4e-6)


def test_a_confident_bf16_token_keeps_its_gradient(target):
    _, gradient = run_token(target, torch.tensor([[7.0, 0.0]]).bfloat16(), FIRST, upstream=[torch.ones(1)])
    assert gradient[0].tolist() == pytest.approx([9.11e-4, -9.11e-4], rel=0.01)


LAYOUTS = {
    "without the last token": lambda x: x[:, :-1],
    "without the padded vocabulary": lambda x: x[..., 1:-2],
    "time first": lambda x: x.transpose(0, 1),
    "vocabulary first": lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
    "expanded": lambda x: x[:1].expand(2, -1, -1),
    "negated lazily": lambda x: torch._neg_view(x)[:, :-1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_change_no_bit(target, layout):
    logits = LAYOUTS[layout](make_logits((2, 3, 50), torch.bfloat16)[0])
    ids = torch.arange(logits[..., 0].numel()).view(logits.shape[1], -1).T
    upstream = torch.tensor(0.5).expand(ids.shape)
    expected = run_token(target, logits.resolve_neg().contiguous(), ids.contiguous(), upstream=[upstream.contiguous()])
    assert_same_bits(run_token(target, logits, ids, upstream=[upstream]), expected)


def test_lazily_negated_logits_get_their_gradient_in_place_too(target):
    logits, ids = make_logits((2, 50))
    expected = run_token(target, -logits, ids)
    assert_same_bits(run_token(target, torch._neg_view(logits), ids, inplace_backward=True), expected)


@pytest.mark.parametrize("layout", list(LAYOUTS)[:3])
def test_contiguous_rows_are_not_copied(kernel, layout):
    logits = LAYOUTS[layout](leaf(make_logits((2, 3, 5000))[0], kernel.device))
    ids = torch.zeros(logits.shape[:2], dtype=torch.int64)
    with torch.profiler.profile(profile_memory=True) as profile:
        call(rk.token_logprobs, kernel, logits, ids)
    assert max(max(event.cpu_memory_usage, event.device_memory_usage) for event in profile.events()) < 5000


def test_each_row_is_scaled_by_its_own_incoming_gradient(target):
    logits, ids = make_logits((4, 40))
    scales = torch.tensor([0, 1, -2, 0.5])
    unscaled = run_token(target, logits, ids, upstream=[torch.ones(4)])[1]
    assert torch.equal(run_token(target, logits, ids, upstream=[scales])[1], scales[:, None] * unscaled)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_has_the_same_bits_alone_and_on_any_threads(kernel, dtype, set_threads):
    n_rows = 3 if kernel.interpreted else 67
    logits, ids = make_logits((n_rows, 4999), dtype)
    upstream = [torch.ones(n_rows)] * 2
    set_threads(1)
    batch = run_token(kernel, logits, ids, entropy=True, upstream=upstream)
    alone = run_token(kernel, logits[-1:].clone(), ids[-1:], entropy=True, upstream=[torch.ones(1)] * 2)
    assert_same_bits(alone, [result[-1:] for result in batch])
    set_threads(3)
    assert_same_bits(run_token(kernel, logits, ids, entropy=True, upstream=upstream), batch)
    assert_same_bits([call(rk.token_logprobs, kernel, logits, ids).logprobs.cpu()], batch[:1])


def test_more_than_two_to_the_31_logits(target):
    """The memory of the masked rows is never touched, so it costs nothing on a CPU."""
    row, token = make_logits((1, 2**16), torch.bfloat16)
    logits = torch.empty(2**15 + 2, 2**16, dtype=torch.bfloat16, device=target.device)
    logits[-1] = row[0]
    expected = run_token(target, row, token, entropy=True, upstream=[torch.ones(1)] * 2)
    if not target.interpreted:
        ids = torch.cat([torch.full((len(logits) - 1,), -100), token])
        scores = call(rk.token_logprobs, target, logits, ids, entropy=True)
        assert_same_bits([scores.logprobs[-1:].cpu(), scores.entropy[-1:].cpu()], expected[:2])

    # Each stride fits in 32 bits and the last row's offset does not.
    sparse, ids = logits[1 :: 2**14], torch.tensor([-100, -100, token.item()])
    results = run_token(target, sparse, ids, entropy=True, inplace_backward=True, upstream=[torch.ones(3)] * 2)
    assert_same_bits([result[-1:] for result in results], expected)
    assert torch.equal(logits[-1:].cpu(), expected[2])


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, torch.bfloat16], ids=str)
def test_masked_rows_score_zero_whatever_they_hold(target, mask_dtype):
    logits, ids = make_logits((4, 20))
    logits[1:3], ids[1], ids[2] = NAN, -100, 10**9
    extra = torch.tensor([[3, -100], [77, 1], [-5, 1], [3, 4]])
    upstream = [torch.tensor([1, NAN, INF, 1]), torch.tensor([1, NAN, 1, 1]), torch.ones(4, 2)]
    upstream[2][0, 1] = NAN
    mask = torch.tensor([1, 1, 0, 3]).to(mask_dtype)
    results = run_token(target, logits, ids, mask, entropy=True, extra_ids=extra, upstream=upstream)
    assert all(result.isfinite().all() and not result[1:3].any() for result in results)
    assert results[2][0, 1] == 0
    alone = [torch.ones(1), torch.ones(1), torch.ones(1, 1)]
    expected = run_token(target, logits[:1], ids[:1], entropy=True, extra_ids=extra[:1, :1], upstream=alone)
    assert_same_bits([results[3][:1]], expected[3:])


def test_masked_rows_and_the_memory_past_a_row_are_never_read(target):
    """Reading the protected page would end the process."""
    if target.device != "cpu":
        pytest.skip("protects host memory")
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    values = torch.frombuffer(memory, dtype=torch.bfloat16)
    second_page = ctypes.c_void_p(values.data_ptr() + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(second_page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    logits = values[mmap.PAGESIZE // 2 - 37 :][: 2 * 37].view(2, 37)
    logprobs, gradient = run_token(target, logits, torch.tensor([36, 0]), torch.tensor([1, 0]))
    assert logprobs.tolist() == pytest.approx([-math.log(37), 0]) and not gradient[1].any()


def test_logits_survive_unless_the_backward_is_in_place(target):
    values, ids = make_logits((2, 3, 40), torch.bfloat16)
    mask = torch.tensor([[1, 0], [1, 1]])
    logits = values.clone()
    expected = run_token(target, logits[:, :-1], ids[:, :-1], mask, entropy=True)
    assert torch.equal(logits, values)

    logits = logits.to(target.device)
    results = run_token(target, logits[:, :-1], ids[:, :-1], mask, entropy=True, inplace_backward=True)
    assert_same_bits(results, expected)
    assert torch.equal(logits[:, :-1].cpu(), expected[2]) and torch.equal(logits[:, -1].cpu(), values[:, -1])


def test_autograd_refuses_to_use_overwritten_logits(target):
    values, ids = make_logits((2, 3, 40))
    logits = leaf(values, target.device) * 1
    second_loss = logits.square().sum()
    loss = call(rk.token_logprobs, target, logits[:, :-1], ids[:, :-1], inplace_backward=True).logprobs.sum()
    loss.backward(retain_graph=True)
    for stale in (second_loss, loss):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


def under_checkpointing(function, *inputs):
    return checkpoint(function, *inputs, use_reentrant=False)


def under_offloading(function, *inputs):
    with torch.autograd.graph.save_on_cpu():
        return function(*inputs)


@pytest.mark.parametrize("under_hooks", [under_checkpointing, under_offloading])
def test_logits_are_not_overwritten_where_autograd_could_not_refuse_them(under_hooks):
    def score(source, inplace):
        # The backward of tanh reads its result, the logits.
        return rk.token_logprobs(source.tanh(), ids, inplace_backward=inplace).logprobs

    values, ids = make_logits((2, 3, 40))
    source = leaf(values)
    expected = with_gradients([score(source, False)], [source])
    assert_same_bits(with_gradients([under_hooks(score, source, True)], [source]), expected)


def test_two_backwards_agree_and_a_second_derivative_is_refused():
    values, ids = make_logits((2, 9))
    logits = leaf(values)
    loss = rk.token_logprobs(logits, ids).logprobs.sum()
    assert_same_bits(*(torch.autograd.grad(loss, logits, retain_graph=True) for _ in range(2)))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, logits, create_graph=True)


@pytest.mark.parametrize("bad", [-1, 9, 2**40, -(2**63)])
def test_an_id_out_of_range_is_an_error_on_a_cpu_and_nan_on_a_gpu(target, bad, monkeypatch):
    logits, _ = make_logits((3, 9))
    ids, extra = torch.tensor([1, bad, 1]), torch.tensor([[2], [2], [bad]])
    if target.device == "cpu":
        with pytest.raises(ValueError, match=rf"token_ids must lie in \[0, 9\) or be -100; got {bad} for token 1"):
            run_token(target, logits, ids)
        with pytest.raises(ValueError, match="extra_ids must lie in"):
            run_token(target, logits, ids * 0, extra_ids=extra)
        monkeypatch.setattr(scoring, "check_id_range", lambda *_: None)
    for result in run_token(target, logits, ids, extra_ids=extra, entropy=True):
        assert result[0].isfinite().all() and result[1:].isnan().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({name: bad}, name) for name in ("temperature", "logit_scale", "softcap") for bad in (0, -1, NAN, INF, "1")),
        ({"temperature": 1e-30}, "within a factor of 1e15"),
        ({"logits": torch.zeros(2, 5, dtype=torch.int64)}, "logits must have one of the dtypes"),
        ({"logits": torch.zeros(2, 0)}, "logits must have a last dimension"),
        ({"logits": torch.zeros(1, 5).expand(2, 5), "inplace_backward": True}, "do not share memory"),
        ({"token_ids": torch.zeros(2)}, "token_ids must have one of the dtypes"),
        ({"token_ids": torch.tensor([[0], [1]])}, r"token_ids must have the shape .*\[2\]; got \[2, 1\]"),
        ({"token_ids": torch.tensor([0, 1], device="meta")}, "token_ids must be on cpu"),
        ({"mask": torch.ones(3)}, "mask must have the shape"),
        ({"extra_ids": torch.tensor([0, 1])}, "extra_ids must have the shape"),
        ({"entropy": 0.01}, "entropy must be True or False"),
        ({"backend": "cuda"}, "backend must be one of"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rk.token_logprobs(**{"logits": torch.zeros(2, 5), "token_ids": torch.tensor([0, 1]), **change})


def test_neighbouring_logits_under_a_softcap_at_a_tiny_temperature(target):
    """A fast tanh may order two neighbours the wrong way round; the peak must still be the largest of its results."""
    first = torch.tensor([float.fromhex("0x1.38ae02p+5"), float.fromhex("0x1.2e6b56p+5")])  # on AVX-512 and AVX2
    logits = torch.zeros(len(first), 128)
    logits[:, 0], logits[:, 64] = first, first.nextafter(torch.tensor(math.inf))
    ids = torch.zeros(len(first), dtype=torch.long)
    own, extra, _ = run_token(target, logits, ids, softcap=30.0, temperature=1e-8, extra_ids=ids[:, None] + 64)
    torch.testing.assert_close(own.exp() + extra[:, 0].exp(), torch.ones_like(own))


@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize("shape", [(2, 3), (2, 1), ()], ids=str)
def test_a_tensor_of_temperatures_gives_each_row_the_bits_of_its_own(target, shape, softcap):
    logits, ids = make_logits((2, 3, 70))
    temperature = 0.5 + torch.rand(shape, generator=torch.Generator().manual_seed(0))
    options, upstream = {"softcap": softcap, "entropy": True}, [torch.ones(2, 3)] * 2
    results = run_token(target, logits, ids, temperature=temperature, upstream=upstream, **options)
    assert_near(results, run_plain_token(logits.double(), ids, temperature=temperature, upstream=upstream, **options))
    last = temperature.flatten()[-1].item()
    alone = run_token(target, logits, ids, temperature=last, upstream=upstream, **options)
    assert_same_bits([x[-1, -1] for x in results], [x[-1, -1] for x in alone])


@pytest.mark.parametrize("bad", [0.0, -1.0, NAN, INF])
def test_a_bad_temperature_counts_only_at_a_live_token(target, bad, monkeypatch):
    logits, ids = make_logits((3, 9))
    temperature, mask = torch.tensor([1.0, bad, 1.0]), torch.tensor([1, 0, 1])
    assert_same_bits(*(run_token(target, logits, ids, mask, temperature=value) for value in (temperature, 1.0)))
    if target.device == "cpu":
        with pytest.raises(ValueError, match=r"must be positive.*not for token 1"):
            run_token(target, logits, ids, temperature=temperature)
        monkeypatch.setattr(scoring, "check_rows", lambda *_: None)
    for result in run_token(target, logits, ids, temperature=temperature, entropy=True):
        assert result[::2].isfinite().all() and result[1].isnan().all()
