"""The kernels run a program traced from an objective, and the reference runs its function under autograd."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rlkernels as rk
from rlkernels.objectives.program import SEQUENCE_OPS, parse
from tests.support.programs import dppo, every_primitive, random_objective, users_inputs
from tests.support.targets import REFERENCE
from tests.support.tokens import assert_same_bits, make_batch, run_loss

SEEDS = range(60)


def assert_references_bits(kernel, *batch, **options):
    expected = run_loss(REFERENCE, *batch, **options)
    assert_same_bits(run_loss(kernel, *batch, **options), expected)
    return expected


def awkward_batch(shape, seed):
    """With ties, zeros of both signs, and log-ratios at and past the clamp."""
    new, old, advantages, mask = make_batch(shape, seed)
    new[0, :6] = torch.tensor([0.0, -0.0, -1.0, -20.0, -30.0, -95.0])
    old[0, :6] = torch.tensor([0.0, -20.0, -1.0, 0.0, 0.0, -100.0])
    mask[0, :6] = True
    return new, old, advantages, mask


def check_random_program(kernel, seed):
    batch = awkward_batch((1, 300) if kernel.interpreted else (2, 300), seed)
    options = {"objective": random_objective(seed), "inputs": users_inputs(batch[1]), "reduction": "none"}
    return assert_references_bits(kernel, *batch, **options)


def test_random_programs(kernel):
    gradients = torch.cat(
        [check_random_program(kernel, seed)[1] for seed in SEEDS[: 8 if kernel.interpreted else None]]
    )
    assert (gradients.isfinite() & (gradients != 0)).float().mean() > 0.5, "NaNs and zeros would agree too easily"


@pytest.mark.slow
def test_many_random_programs(kernel):
    for seed in range(200 if kernel.interpreted else 2000):
        check_random_program(kernel, seed)


@pytest.mark.parametrize("objectives", [[every_primitive()], map(random_objective, SEEDS[:8])])
def test_the_programs_hold_every_primitive(objectives):
    printed = pytest.importorskip("rlkernels.backends.triton.program")._EXPRESSIONS
    ops = {step.op for objective in objectives for step in parse(objective._rule().name).steps}
    assert ops >= {*printed, *SEQUENCE_OPS}


@pytest.mark.parametrize("reduction", ["token-mean", "seq-mean-token-mean"])
def test_every_option(kernel, reduction):
    new, old, advantages, mask = make_batch((2, 100 if kernel.interpreted else 2100))
    options = {"weights": old.abs(), "ref_logprobs": old - 0.1, "kl_penalty": rk.KLPenalty(0.1, "k3_ratio")}
    options |= {"objective": every_primitive(), "inputs": users_inputs(old), "reduction": reduction}
    assert assert_references_bits(kernel, new.bfloat16(), old, advantages[:, 0], mask, **options)[1].any()


def test_dppo_as_a_function_has_the_bits_of_its_hand_written_kernel(target):
    batch = awkward_batch((3, 700), 0)
    expected = run_loss(target, *batch, objective=rk.DPPO("tv", 0.1, 0.2, 1.5))
    assert_same_bits(run_loss(target, *batch, objective=dppo(0.1, 0.2, 1.5)), expected)


def test_packing_and_padding_change_no_bit(target):
    lengths = torch.tensor([1030, 0, 1])
    new, old, advantages, mask = make_batch((3, 1100))
    inside, inputs = torch.arange(1100) < lengths[:, None], users_inputs(old)
    options = {"objective": every_primitive(), "reduction": "none"}
    terms, gradient, stats = run_loss(target, new, old, advantages, mask & inside, inputs=inputs, **options)

    options["inputs"] = inputs | {"teacher": inputs["teacher"][inside]}
    options["cu_seqlens"] = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    packed = run_loss(target, *(x[inside] for x in (new, old, advantages, mask)), **options)
    assert_same_bits(packed, (terms[inside], gradient[inside], stats))


def test_the_mask_hides_any_value(target):
    *values, mask = make_batch((2, 60))
    filler = torch.tensor([math.nan, math.inf, -math.inf]).repeat(20)
    mask[1] = False
    inputs = users_inputs(values[1])

    def run(hide):
        hidden = inputs | {"teacher": hide(inputs["teacher"])}
        return run_loss(target, *map(hide, values), mask, objective=every_primitive(), inputs=hidden)

    assert_same_bits(run(lambda x: x.where(mask, filler)), run(lambda x: x.where(mask, 0)))


def test_a_nan_in_a_live_input_shows_in_that_token_alone(target):
    new, old, advantages, _ = make_batch((1, 40))
    inputs = users_inputs(old)
    inputs["teacher"][0, 7] = math.nan
    options = {"objective": every_primitive(), "inputs": inputs, "reduction": "none"}
    terms, gradient, stats = assert_references_bits(target, new, old, advantages, **options)
    assert terms.isnan().nonzero().tolist() == gradient.isnan().nonzero().tolist() == [[0, 7]]
    assert stats["n_nonfinite"] == 1


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (2, 5)])
def test_no_live_token(target, shape):
    x = torch.zeros(shape)
    loss, gradient, stats = run_loss(target, x, x, x, x, objective=every_primitive(), inputs=users_inputs(x))
    assert (loss, gradient.any(), stats["n_loss_tokens"]) == (0, False, 0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.float64])
def test_an_input_of_any_dtype_and_stride_may_be_a_condition(target, dtype):
    objective = rk.custom_objective(lambda token: torch.where(token.inputs["keep"], token.logprob, 0.0))()
    *batch, keep = make_batch((2, 9))
    inputs = {"keep": keep.T.contiguous().to(dtype).T}
    assert run_loss(target, *batch, objective=objective, inputs=inputs, reduction="token-sum")[1].equal(keep.float())


def test_the_threads_change_no_bit(set_threads):
    batch = make_batch((6, 5000))
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(rk.policy_loss(*batch, objective=every_primitive(), inputs=users_inputs(batch[1])))
    assert_same_bits(*([loss, stats.to_dict()] for loss, stats in results))


def test_the_longest_program_fits_the_small_stack_of_a_thread():
    @rk.custom_objective
    def longest(token, a=-0.5):
        for _ in range(495):
            a = a.abs()
        return token.ratio * a

    batch = make_batch((2, 1030))
    usual = threading.stack_size(384 * 1024)
    try:
        with ThreadPoolExecutor(1) as thread:
            ours = thread.submit(rk.policy_loss, *batch, objective=longest(), reduction="none").result()
    finally:
        threading.stack_size(usual)
    assert_same_bits(
        [ours.loss], [rk.policy_loss(*batch, objective=longest(), reduction="none", backend="reference").loss]
    )
