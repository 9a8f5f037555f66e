"""`linear_divergence` against float64 autograd, and what it promises of its accuracy, products and memory."""

import math

import pytest
import torch

import rlkernels as rk
from rlkernels.ops.head import products
from rlkernels.ops.head.linear_divergence import DivergenceOptions, Policy, scored_divergence
from tests.support.divergence import CAPPED, METRICS, heads_of, make_heads, run_divergence, run_plain_divergence
from tests.support.heads import CPU, Work, peak_bytes, set_limits
from tests.support.tokens import assert_same_bits
from tests.support.vocab import HALVES, assert_near, leaf, make_head, with_gradients

INF, NAN = math.inf, math.nan
MASK = torch.tensor([[1, 0, 1], [1, 1, 1]], dtype=torch.bool)
SUM = {"reduction": "token-sum"}


@pytest.fixture
def small_tiles(monkeypatch):
    set_limits(monkeypatch, rows=3, columns=64)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("reduction", ["none", "token-sum"])
def test_values_and_gradients(target, metric, reduction, small_tiles):
    heads, options = make_heads((2, 3), 70), {"metric": metric, **({"beta": 0.1} if metric == "jsd" else {})}
    options |= {} if reduction == "none" else CAPPED
    expected = run_plain_divergence(*heads, MASK, reduce=torch.clone if reduction == "none" else torch.sum, **options)
    assert_near(run_divergence(target, *heads, MASK, reduction=reduction, **options), expected)


def test_a_row_of_several_blocks_with_one_softcap_and_a_temperature_for_each_token(target):
    heads = make_heads((4,), 4100)
    options = {"metric": "jsd", "other_softcap": 5.0, "temperature": torch.tensor([0.5, 2.0, 1.0, 0.7])}
    assert_near(run_divergence(target, *heads, **options), run_plain_divergence(*heads, **options))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_logits_are_rounded_only_on_request(target, dtype):
    head, other = ([x / 3 for x in head[:2]] for head in make_heads((2,), 70, dtype))
    assert_near(run_divergence(target, head, other, metric="kl"), run_plain_divergence(head, other, metric="kl"))

    rounded = [[torch.eye(2), (hidden.float() @ weight.float().T).to(dtype).T] for hidden, weight in (head, other)]
    results = run_divergence(target, head, other, metric="kl", logits_dtype=dtype)
    assert_near(results[:1], run_plain_divergence(*rounded, metric="kl")[:1])
    assert [x.dtype for x in results] == [torch.float32, dtype, dtype]


@pytest.mark.parametrize("form", ["widened", "as on a GPU"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_late_loss_scale_saves_tiny_gradients_and_a_far_teacher_overflows_nothing(
    dtype, form, small_tiles, monkeypatch, request
):
    monkeypatch.setattr(products, "has_matrix_instructions", lambda *_: False)
    if form == "as on a GPU":
        request.getfixturevalue("float32_output")
    head, other = make_heads((2, 3), 70, dtype)
    other[2][::2] -= 640
    options = {"metric": "reverse_kl", "upstream": [torch.tensor(2.0**20)]}
    actual = run_divergence(CPU, head, other, MASK, normalizer=2.0**28, **SUM, **options)
    assert_near(actual, run_plain_divergence(head, other, MASK, reduce=lambda x: x.sum() / 2**28, **options))


def test_the_heads_may_differ_in_dtype_and_autocast_rounds_both():
    (head, _), (_, other) = make_heads((4,), 70), make_heads((4,), 70, torch.bfloat16)
    assert_near(run_divergence(CPU, head, other, metric="kl"), run_plain_divergence(head, other, metric="kl"))
    head, other = ([x.float() / 3 for x in tensors] for tensors in (head, other))
    with torch.autocast("cpu", torch.bfloat16):
        actual = run_divergence(CPU, head, other, metric="kl")
    assert_near(
        actual, run_plain_divergence(*([x.bfloat16() for x in tensors] for tensors in (head, other)), metric="kl")
    )


@pytest.mark.parametrize("metric", METRICS)
def test_float64_passes_gradcheck(metric):
    head, other = make_heads((2,), 5, torch.float64)

    def divergence(hidden, weight, bias):
        return rk.linear_divergence(hidden, weight, *other[:2], metric=metric, bias=bias, **CAPPED)

    assert torch.autograd.gradcheck(divergence, [leaf(x) for x in head])


@pytest.mark.parametrize("reduction", ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "none"])
def test_reductions_and_weights_are_those_of_policy_loss(reduction, small_tiles):
    heads, weights = make_heads((2, 3), 70), torch.tensor([[0.0, NAN, 2.0], [-1.0, 0.0, 0.5]])

    def reduce(values):
        options = {"objective": rk.Reinforce(), "weights": weights.double(), "reduction": reduction}
        return rk.policy_loss(values, None, -torch.ones(2), MASK, **options).loss

    options = {"metric": "jsd", "reduction": reduction}
    actual = run_divergence(CPU, *heads, MASK, weights=weights, **options)
    assert_near(actual, run_plain_divergence(*heads, MASK, metric="jsd", reduce=reduce))

    packed = [[hidden.flatten(0, 1), *parameters] for hidden, *parameters in heads]
    options |= {"weights": weights.flatten(), "cu_seqlens": torch.tensor([0, 3, 6])}
    assert_same_bits(
        *([x.flatten() for x in xs] for xs in (run_divergence(CPU, *packed, MASK.flatten(), **options), actual))
    )


def test_micro_batches_add_up_with_a_normalizer():
    (head, other), options = make_heads((2, 3), 70), {"metric": "kl", "reduction": "token-mean"}
    rows = torch.eye(2, dtype=torch.bool)[:, :, None]
    parts = [run_divergence(CPU, head, other, MASK & row, normalizer=5, **options) for row in rows]
    assert_near([a + b for a, b in zip(*parts, strict=True)], run_divergence(CPU, head, other, MASK, **options))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("spread", [1.0, 8.0], ids=["flat", "confident"])
def test_policies_that_nearly_agree(target, metric, spread):
    """Their KL is about 1e-6 or far less. The logits lie far from 0, and far from each other."""
    generator, vocab_size = torch.Generator().manual_seed(0), 2000 if target.interpreted else 151_936
    logits = spread * torch.randn(vocab_size, generator=generator) + 20
    heads = heads_of(logits, logits + 1.4e-3 * torch.randn(vocab_size, generator=generator) - 7)
    actual, expected = run_divergence(target, *heads, metric=metric), run_plain_divergence(*heads, metric=metric)
    torch.testing.assert_close(actual[0].double(), expected[0], rtol=5e-3, atol=0)
    if metric != "tv":  # whose gradient jumps where a token's two probabilities cross
        assert (actual[3] - expected[3]).norm() < 5e-3 * expected[3].norm()


@pytest.mark.parametrize("metric", METRICS)
def test_equal_policies_give_exactly_zero_and_equal_softmaxes_nothing_negative(target, metric):
    head, _ = make_heads((2,), 70)
    for result in run_divergence(target, head, head, metric=metric, temperature=0.7):
        assert not result.any()
    values = run_divergence(target, head, [*head[:2], head[2] + 0.1], metric=metric)[0]
    assert ((values >= 0) & (values < (1e-6 if metric == "tv" else 1e-12))).all()


@pytest.mark.parametrize("reduction", ["none", "token-mean"])
@pytest.mark.parametrize(
    ("metric", "narrow_policy", "narrow_other"),
    [
        ("kl", INF, math.log(2)),
        ("reverse_kl", math.log(2), INF),
        ("jsd", 0.75 * math.log(4 / 3), 0.75 * math.log(4 / 3)),
        ("tv", 0.5, 0.5),
    ],
)
def test_logits_of_minus_infinity(target, metric, narrow_policy, narrow_other, reduction, small_tiles):
    """The whole first tile is −inf on both sides."""
    narrow, wide = [-INF] * 64 + [3, 3, -INF, -INF], [-INF] * 64 + [1, 1, 1, 1]
    for logits, expected in (((narrow, wide), narrow_policy), ((wide, narrow), narrow_other)):
        values, *gradients = run_divergence(target, *heads_of(*logits), metric=metric, reduction=reduction)
        torch.testing.assert_close(values, torch.full_like(values, expected))
        if (metric, expected) != ("reverse_kl", INF):
            assert all(x.isfinite().all() for x in gradients) and not gradients[2][:64].any()


@pytest.mark.parametrize("metric", METRICS)
def test_tokens_that_neither_policy_can_give_change_nothing(target, metric):
    logits, other_logits = [0.5, -1.0, 2.0], [1.0, 1.0, 0.0]
    values, _, _, grad_bias = run_divergence(target, *heads_of([*logits, -INF], [*other_logits, -INF]), metric=metric)
    expected = run_plain_divergence(*heads_of(logits, other_logits), metric=metric)
    assert_near([values, grad_bias[:3]], [expected[0], expected[3]])


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("side", [0, 1], ids=["policy", "other"])
def test_a_nan_in_a_live_row_is_never_hidden(target, metric, side):
    heads = make_heads((2,), 9)
    heads[side][0][1, 0] = NAN
    values, grad_hidden, *_ = run_divergence(target, *heads, metric=metric)
    assert values.isnan().tolist() == grad_hidden.isnan().any(1).tolist() == [False, True]


@pytest.mark.parametrize("sync_free", [False, True])
@pytest.mark.parametrize("reduction", ["none", "token-mean"])
def test_masked_rows_have_no_effect(target, reduction, sync_free):
    heads, options = make_heads((2, 3), 9), {"metric": "reverse_kl", "reduction": reduction, "sync_free": sync_free}
    expected = run_divergence(target, *heads, MASK, **options)
    heads[0][0][0, 1], heads[1][0][0, 1] = NAN, INF
    actual = run_divergence(target, *heads, MASK.bfloat16(), temperature=torch.where(MASK, 1, NAN), **options)
    assert_same_bits(actual, expected)
    assert not actual[1][0, 1].any() and (reduction != "none" or actual[0][0, 1] == 0)


@pytest.mark.parametrize("reduction", ["none", "token-mean"])
@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (0,)])
def test_no_live_row(target, shape, reduction):
    results = run_divergence(target, *make_heads(shape, 9), torch.zeros(shape), metric="kl", reduction=reduction)
    assert results[0].shape == (shape if reduction == "none" else ()) and not any(x.any() for x in results)


@pytest.mark.parametrize("vocab_size", [1, 257])
def test_the_filler_of_the_last_block_takes_no_mass_under_a_softcap(target, vocab_size):
    heads, options = (
        heads_of([-20.0] * vocab_size, torch.linspace(-21, -19, vocab_size)),
        {"metric": "kl", "softcap": 30.0},
    )
    assert_near(run_divergence(target, *heads, **options)[:1], run_plain_divergence(*heads, **options)[:1])


def test_equal_rows_add_up_in_float32(monkeypatch):
    set_limits(monkeypatch, rows=16)
    one = make_heads((1,), 70, torch.bfloat16)
    many = [[hidden.expand(1024, -1), *parameters] for hidden, *parameters in one]
    expected = run_divergence(CPU, *one, metric="kl", **SUM)[2] * 1024
    torch.testing.assert_close(run_divergence(CPU, *many, metric="kl", **SUM)[2], expected, rtol=2**-7, atol=0)


def test_slices_transposes_and_an_expanded_gradient_are_as_their_copies():
    heads = [[hidden[:, :-1], weight.T.contiguous().T, bias] for hidden, weight, bias in make_heads((2, 4), 70)]
    copies, upstream = [[x.contiguous() for x in head] for head in heads], torch.tensor(0.5).expand(2, 3)
    actual = run_divergence(CPU, *heads, MASK.T.contiguous().T, metric="kl", upstream=[upstream])
    assert_near(actual, run_divergence(CPU, *copies, MASK, metric="kl", upstream=[upstream.contiguous()]))


@pytest.mark.parametrize("reduction", ["none", "token-mean"])
def test_scaling_a_retained_graph_and_an_edit_in_place(reduction):
    head, other = ([leaf(x) for x in tensors[:2]] for tensors in make_heads((2, 3), 70))
    value = rk.linear_divergence(*head, *other, metric="kl", reduction=reduction)
    value -= 1
    first, second = (torch.autograd.grad(value.sum(), head, retain_graph=True) for _ in range(2))
    assert_same_bits(first, second)
    (value.sum() * 1024).backward()
    assert_same_bits([x.grad for x in head], [1024 * gradient for gradient in first])
    assert [x.grad for x in other] == [None, None]


@pytest.mark.parametrize("reduction", ["none", "token-mean"])
def test_a_teacher_may_run_in_inference_mode(reduction):
    (head, other), options = make_heads((2, 3), 70), {"metric": "kl", "reduction": reduction}
    with torch.inference_mode():
        *inferred, mask = (x.clone() for x in (*other, MASK))
    assert_same_bits(
        run_divergence(CPU, head, inferred, mask, **options), run_divergence(CPU, head, other, MASK, **options)
    )


def test_a_teacher_that_fsdp_has_freed_is_needed_only_without_a_reduction():
    head, other = make_heads((4,), 70)
    inputs = leaf(head[0]), head[1], *other[:2]
    reduced, per_token = (rk.linear_divergence(*inputs, metric="kl", reduction=name) for name in ("token-sum", "none"))
    other[1].untyped_storage().resize_(0)
    reduced.backward()
    with pytest.raises(ValueError, match=r"other_weight, until the backward .* it has been freed"):
        per_token.sum().backward()


def test_one_weight_for_both_policies_gets_the_policys_gradient_alone():
    (hidden, weight, _), _ = make_heads((4,), 70)
    shared = leaf(weight)
    actual = with_gradients([rk.linear_divergence(hidden, shared, hidden / 2, shared, metric="kl")], [shared])
    assert_near(actual, run_plain_divergence([hidden, weight], [hidden / 2, weight], metric="kl")[::2])


@pytest.mark.parametrize(
    ("reduction", "trained", "n_products"), [("token-mean", 2, 4), ("token-mean", 1, 3), ("none", 2, 6), ("none", 0, 2)]
)
def test_the_products_of_each_live_row(reduction, trained, n_products, small_tiles):
    (head, _), (other, _) = make_head((2, 3), 8, 200), make_head((2, 3), 8, 200, seed=1)
    leaves = [x.requires_grad_() for x in head[:trained]]
    with Work() as work:
        value = rk.linear_divergence(*head[:2], *other[:2], MASK, metric="jsd", reduction=reduction)
        if leaves:
            value.sum().backward()
    assert work.multiplications == n_products * 5 * 8 * 200
    assert trained == 2 or work.largest < 8 * 200


def test_the_backward_skips_rows_without_a_gradient():
    heads, upstream = make_heads((4,), 70), [torch.tensor([0, 1, -2, 0.5])]
    with Work() as work:
        actual = run_divergence(CPU, *heads, metric="kl", upstream=upstream)
    assert work.multiplications == (4 * (8 + 5) + 3 * (3 * 8 + 5)) * 70
    assert_near(actual, run_plain_divergence(*heads, metric="kl", upstream=upstream))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_scratch_keeps_to_its_budget(dtype):
    n_rows, budget = 256, 2 * 10**6  # both sets of logits would take 16 MB
    (hidden, weight, _), other = make_heads((n_rows,), 8000, dtype)
    options = {"metric": "kl", "reduction": "token-mean", "scratch_bytes": budget}
    peak = peak_bytes(lambda: rk.linear_divergence(leaf(hidden), leaf(weight), *other[:2], **options).backward())
    assert budget / 2 < peak < budget + 6 * (hidden.numel() + weight.numel()) + 200 * n_rows


@pytest.mark.parametrize("reduction", ["none", "token-mean"])
def test_what_a_trainer_logs(reduction, small_tiles):
    head, other = make_heads((2, 3), 70)
    options = DivergenceOptions("tv", reduction=reduction, weights=torch.tensor([2.0, 0.0]), entropy=True)
    _, per_token, entropy = scored_divergence(Policy(leaf(head[0]), *head[1:]), Policy(*other), MASK, options)
    scores = rk.linear_logprobs(*head[:2], torch.zeros(2, 3, dtype=torch.int64), MASK, bias=head[2], entropy=True)
    assert_near([per_token, entropy], [run_plain_divergence(head, other, MASK, metric="tv")[0], scores.entropy])
    assert not (per_token.requires_grad or entropy.requires_grad)


@pytest.mark.parametrize("reduction", ["none", "seq-mean-token-mean"])
def test_it_compiles_once_for_all_lengths_and_settings(reduction):
    def divergence(head, other, mask, value):
        options = {"beta": value, "temperature": 1 + value, "other_softcap": 9 * value, "reduction": reduction}
        return rk.linear_divergence(*head[:2], *other[:2], mask, metric="jsd", bias=head[2], **options)

    torch.compiler.reset()
    compiled = torch.compile(divergence, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length, value in ((3, 0.3), (11, 0.6)):
            head, other = ([leaf(x) for x in tensors] for tensors in make_heads((2, length), 70))
            inputs = head, other, head[0][..., 0] > -0.5, value
            assert_same_bits(*(with_gradients([f(*inputs)], head) for f in (compiled, divergence)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"other_weight": torch.ones(9, 5)}, "weight has 7 tokens and other_weight has 9"),
        ({"other_weight": torch.ones(7, 4)}, r"other_weight must have the shape \[V, H\].*other_hidden"),
        ({"other_hidden": torch.ones(3, 5)}, r"hidden and other_hidden must have one shape.*\[2, 4\] and \[3, 5\]"),
        ({"other_hidden": torch.ones(2, 5, device="meta")}, "other_hidden must be on cpu"),
        ({"other_hidden": torch.ones(2, 5).double()}, "both be float64"),
        ({"other_bias": torch.ones(6)}, r"other_bias must have the shape \[V\]"),
        ({"other_softcap": 0}, "other_softcap must be"),
        ({"other_logit_scale": NAN}, "other_logit_scale must be"),
        ({"mask": torch.ones(3)}, r"mask must have the shape of hidden without its last dimension, \[2\]"),
        ({"metric": "js"}, "metric must be one of 'kl', 'reverse_kl', 'jsd', 'tv'"),
        ({"beta": 0.5}, "beta is the weight of metric='jsd'"),
        *(({"metric": "jsd", "beta": beta}, "beta must be") for beta in (0, 1, NAN)),
        *(({"temperature": value}, "temperature") for value in (0, -1, NAN, torch.tensor([1.0, 0]), torch.ones(3))),
        ({"reduction": "mean"}, "reduction must be one of"),
        ({"normalizer": 4}, "normalizer divides a sum"),
        ({"scratch_bytes": 100}, "scratch_bytes must be at least"),
    ],
)
def test_bad_input_is_named(changes, message):
    shapes = {"hidden": (2, 4), "weight": (7, 4), "other_hidden": (2, 5), "other_weight": (7, 5)}
    arguments = {name: torch.ones(shape) for name, shape in shapes.items()} | {"metric": "kl"}
    with pytest.raises((ValueError, TypeError), match=message):
        rk.linear_divergence(**arguments | changes)
