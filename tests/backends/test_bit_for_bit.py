"""Every kernel gives the reference's bits."""

import itertools
import math

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import rlkernels as rk
from rlkernels.objectives import KL_ESTIMATORS
from tests.support.targets import REFERENCE
from tests.support.tokens import OBJECTIVES, REDUCTIONS, assert_same_bits, make_batch, run_drift, run_loss, run_mask

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)
MASKS = (torch.bool, torch.uint8, torch.float64, *INTEGERS, *FLOATS)
EXTREMES = (math.nan, math.inf, -math.inf, -9999.0, -3e38, 0.0, -0.0, 1e-42, -20.0, -88.0, -104.0, 0.5, 89.0)
# Either side of each register width and of a block.
LENGTHS = st.sampled_from([19, 1025, 0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 64, 100, 511, 1023, 1024, 2048, 2500])
TRUST_REGIONS = [objective for objective in OBJECTIVES if isinstance(objective, rk.DPPO)]


def _with_gaps(x):
    padded = torch.zeros((*x.shape[:-1], 2 * x.shape[-1] + 1), dtype=x.dtype)[..., 1::2]
    return padded.copy_(x)


def _sliced(x):
    return torch.zeros((*x.shape[:-1], x.shape[-1] + 3), dtype=x.dtype)[..., 1:-2].copy_(x)


LAYOUTS = (lambda x: x, lambda x: x.t().contiguous().t(), _with_gaps, _sliced)


def dressed(draw, values, dtypes):
    return draw(st.sampled_from(LAYOUTS))(values.to(draw(st.sampled_from(dtypes))))


def with_extremes(draw, values):
    if values.numel() and draw(st.integers(0, 5)) == 0:
        for _ in range(3):
            values.view(-1)[draw(st.integers(0, values.numel() - 1))] = draw(st.sampled_from(EXTREMES))
    return values


@st.composite
def batches(draw, packed=False):
    """The four tensors, and the offsets if they are packed."""
    cu_seqlens = None
    if packed:
        offsets = [0, *itertools.accumulate(draw(st.lists(LENGTHS, min_size=1, max_size=4)))]
        cu_seqlens = torch.tensor(offsets, dtype=draw(st.sampled_from(INTEGERS[:2])))
        shape, n_sequences = (offsets[-1],), len(offsets) - 1
    else:
        shape = draw(st.one_of(st.tuples(st.sampled_from([2, 1, 3, 0]), LENGTHS), st.tuples(LENGTHS)))
        n_sequences = shape[0] if len(shape) == 2 else 1
    values_seed = draw(st.integers(0, 2**31))
    new, old, advantages, mask = make_batch(shape, values_seed)
    advantage_shape = draw(st.sampled_from([shape, (n_sequences,), (n_sequences, 1)]))
    advantages = 2 * make_batch(advantage_shape, values_seed)[2]
    if draw(st.booleans()):
        advantages = dressed(draw, advantages, INTEGERS)
    else:
        advantages = dressed(draw, with_extremes(draw, advantages), (*FLOATS, torch.float64))
    padded = torch.arange(shape[-1]).expand(shape) < draw(LENGTHS)
    mask = draw(st.sampled_from([mask, padded, mask & padded, None]))
    return (
        dressed(draw, with_extremes(draw, new), FLOATS),
        dressed(draw, with_extremes(draw, old), (*FLOATS, torch.float64)),
        advantages,
        None if mask is None else dressed(draw, 3 * mask, MASKS),
    ), cu_seqlens


@st.composite
def loss_calls(draw, objective):
    tensors, cu_seqlens = draw(batches(packed=draw(st.booleans())))
    shape, extra = tensors[0].shape, make_batch(tensors[0].shape, seed=1)
    reduction = draw(st.sampled_from(REDUCTIONS))
    options = {"objective": objective, "reduction": reduction, "cu_seqlens": cu_seqlens}
    options["upstream"] = dressed(draw, extra[2], FLOATS[:1]) if reduction == "none" else torch.tensor(-0.37)
    if draw(st.booleans()):
        weights = make_batch(draw(st.sampled_from([shape, tensors[2].shape])), seed=2)[2]
        options["weights"] = dressed(draw, with_extremes(draw, weights), (*FLOATS, torch.bool))
    if isinstance(objective, rk.DPPO) and draw(st.booleans()):
        options["divergence"] = dressed(draw, with_extremes(draw, -extra[0] / 4), FLOATS)
    if draw(st.booleans()):
        options["ref_logprobs"] = dressed(draw, with_extremes(draw, extra[1]), FLOATS)
        options["kl_penalty"] = rk.KLPenalty(0.04, draw(st.sampled_from(KL_ESTIMATORS)))
    if "mean" in reduction:
        options["normalizer"] = draw(st.sampled_from([None, None, 0, 7, 1234.567, torch.tensor(2**24 + 1)]))
    return tensors, options


def examples(kernel, compiled, interpreted):
    return settings(max_examples=interpreted if kernel.backend == "triton" else compiled)


@pytest.mark.parametrize("objective", OBJECTIVES, ids=repr)
def test_loss(kernel, objective):
    @examples(kernel, 40, 6)
    @seed(OBJECTIVES.index(objective))
    @given(loss_calls(objective))
    def check(call):
        tensors, options = call
        assert_same_bits(run_loss(kernel, *tensors, **options), run_loss(REFERENCE, *tensors, **options))

    check()


def test_mask(kernel):
    @examples(kernel, 100, 30)
    @given(batches(), st.sampled_from(TRUST_REGIONS), st.booleans())
    def check(batch, objective, given_divergence):
        tensors, _ = batch
        options = {"objective": objective}
        if given_divergence:
            options["divergence"] = -make_batch(tensors[0].shape, seed=1)[0] / 4
        assert torch.equal(run_mask(kernel, *tensors, **options), run_mask(REFERENCE, *tensors, **options))

    check()


def test_drift(kernel):
    @examples(kernel, 150, 25)
    @given(batches(), st.sampled_from(TRUST_REGIONS), st.lists(st.floats(0, 1), max_size=2))
    def check(batch, dppo, quantiles):
        tensors, _ = batch
        options = {"dppo": dppo, "ppo": rk.PPO(0.1, 0.3), "quantiles": quantiles}
        assert_same_bits([run_drift(kernel, *tensors, **options)], [run_drift(REFERENCE, *tensors, **options)])

    check()


@pytest.mark.parametrize("objective", OBJECTIVES, ids=repr)
def test_every_objective_on_every_pair_of_extreme_inputs(kernel, objective):
    values = torch.tensor([*EXTREMES, -0.7, -1.3])
    new, old, advantages = torch.cartesian_prod(values, values, torch.tensor([1.5, -0.5, 0.0, 3e38])).unbind(1)
    estimator = KL_ESTIMATORS[OBJECTIVES.index(objective) % len(KL_ESTIMATORS)]
    for penalty in ({}, {"kl_penalty": rk.KLPenalty(0.1, estimator), "ref_logprobs": old.roll(12)}):
        options = {"objective": objective, "reduction": "none", **penalty}
        assert_same_bits(*(run_loss(where, new, old, advantages, **options) for where in (kernel, REFERENCE)))


def test_the_list_of_objectives_is_complete():
    public = {kind for kind in vars(rk).values() if isinstance(kind, type) and issubclass(kind, rk.Objective)}
    assert {type(objective) for objective in OBJECTIVES} == public - {rk.Objective, rk.ScoreCentering}  # a head's


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("shape", [(37, 3000), (1, 100_001), (2500, 40)], ids=str)
def test_thread_count_changes_nothing(kernel, set_threads, threads, shape):
    if kernel.interpreted:
        pytest.skip("the interpreter has one thread")
    tensors = make_batch(shape)
    settings_ = [
        {"objective": rk.DPPO("kl")},
        {"objective": rk.GSPO(0.01), "reduction": "seq-mean-token-mean"},
        {"objective": rk.PPO(), "reduction": "none"},
    ]

    def results(where):
        losses = [part for options in settings_ for part in run_loss(where, *tensors, **options)]
        return [*losses, run_mask(where, *tensors), run_drift(where, *tensors)]

    expected = results(REFERENCE)
    set_threads(threads)
    assert_same_bits(results(kernel), expected)


@pytest.mark.parametrize("lengths", [[3000], [700, 0, 9300], [1030, *[0] * 1100, 5, 3]], ids=len)
def test_sums_follow_the_reference_order(kernel, lengths):
    """Terms of very different sizes that cancel: the loss is all rounding error, which another order would change."""
    size, losses = sum(lengths), set()
    options = {"objective": rk.Reinforce(), "cu_seqlens": torch.tensor([0, *itertools.accumulate(lengths)])}
    terms = make_batch((size // 2,))[2] * 2 ** torch.linspace(0, 60, size // 2)
    for order in range(2 if kernel.interpreted else 8):
        shuffle = torch.randperm(size, generator=torch.Generator().manual_seed(order))
        tensors = (-torch.ones(size), -torch.ones(size), torch.cat([terms, -terms])[shuffle])
        expected = run_loss(REFERENCE, *tensors, **options)
        assert_same_bits(run_loss(kernel, *tensors, **options), expected)
        losses.add(expected[0].item())
    assert len(losses) > 1


@pytest.mark.parametrize("objective", [rk.DPPO(), rk.GSPO(0.01)], ids=repr)
def test_a_sequence_does_not_depend_on_padding_packing_or_neighbours(target, objective):
    lengths = [1500, 7, 0, 1024]
    new, old, advantages, _ = make_batch((4, 2100))
    live = torch.arange(2100) < torch.tensor(lengths)[:, None]
    cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)])
    for reduction in ("seq-mean-token-mean", "token-sum"):
        options = {"objective": objective, "reduction": reduction}
        loss, gradient, stats = run_loss(target, new, old, advantages, live, **options)
        packed = run_loss(target, new[live], old[live], advantages[live], cu_seqlens=cu_seqlens, **options)
        assert_same_bits(packed, (loss, gradient[live], stats))

    alone = run_loss(target, new[0, :1500], old[0, :1500], advantages[0, :1500], **options)
    padded = run_loss(target, new[:1], old[:1], advantages[:1], live[:1], **options)
    assert_same_bits(alone, (padded[0], gradient[0, :1500], padded[2]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_value_is_widened_and_every_tie_rounded_as_torch_does(kernel, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    every = every[:: 7 if kernel.interpreted else 1]
    options = {"objective": rk.Reinforce(), "reduction": "none"}
    ones = torch.ones(every.shape, dtype=dtype)
    step = 1 + torch.finfo(dtype).eps / 2
    for upstream in (torch.ones(every.shape), torch.full(every.shape, 1.5), torch.full(every.shape, step)):
        results = (run_loss(where, -ones, -ones, every, upstream=upstream, **options) for where in (kernel, REFERENCE))
        assert_same_bits(*results)


@pytest.mark.parametrize("delta", [1e-7, 0.15, 0.6])
def test_tokens_within_a_few_roundings_of_delta(kernel, delta):
    """Where an estimate of p − q would decide otherwise than the exact one."""
    size, generator = 2048 if kernel.interpreted else 2**16, torch.Generator().manual_seed(0)
    lower = torch.rand(size, generator=generator, dtype=torch.float64) ** 4 * (1.2 - delta)
    offsets = torch.randn(size, generator=generator) * 10 ** torch.linspace(-8, -4, size)
    low, high = lower.log().float(), (lower + delta + offsets).abs().log().float()
    tensors = torch.stack([high, low]), torch.stack([low, high]), torch.tensor([1, -1])
    for objective in (rk.DPPO(delta=delta, delta_high=0.9), rk.DPPO(delta=0.9, delta_high=delta)):
        expected = run_mask(REFERENCE, *tensors, objective=objective)
        assert 0.6 < expected.float().mean() < 0.9
        assert torch.equal(run_mask(kernel, *tensors, objective=objective), expected)
