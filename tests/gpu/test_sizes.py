"""Sizes beyond a grid's axis or a 32-bit offset, and those of a real model."""

import pytest
import torch

import rlkernels as rk
from tests.support.divergence import METRICS, run_divergence, run_plain_divergence
from tests.support.targets import REFERENCE, TRITON
from tests.support.tokens import assert_same_bits, make_batch, run_drift, run_loss, run_mask
from tests.support.trees import differentiate, make_states, row_of, run_tree
from tests.support.vocab import error, run_linear, run_plain_linear

BLOCK = 1024


@pytest.fixture
def need_gigabytes(device):
    def need(amount):
        if device == "cuda" and torch.cuda.mem_get_info()[0] < amount * 1e9:
            pytest.skip(f"needs {amount:.0f} GB of free GPU memory")

    yield need
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    "shape",
    [(3, 2 * BLOCK), (2**16 + 1, BLOCK), (1, (2**16 + 1) * BLOCK), (2**15 + 1, 2**16)],
    ids=["small", "sequences beyond a grid", "blocks beyond a grid", "2^31 tokens"],
)
def test_the_last_block_of_a_batch_has_the_bits_that_it_has_alone(device, shape, need_gigabytes):
    if TRITON.interpreted and shape[0] * shape[1] > 10 * BLOCK:
        pytest.skip("needs a GPU")
    need_gigabytes(16e-9 * shape[0] * shape[1])
    *values, live = make_batch((1, BLOCK))
    alone = [*(x.bfloat16() for x in values), live]
    last = (slice(-1, None), slice(-BLOCK, None))
    batch = [torch.zeros(shape, dtype=x.dtype, device=device) for x in alone]
    for whole, part in zip(batch, alone, strict=True):
        whole[last] = part.to(device)

    assert torch.equal(rk.dppo_mask(*batch)[last].cpu(), run_mask(REFERENCE, *alone))
    assert rk.drift_stats(*batch).to_dict() == run_drift(REFERENCE, *alone)
    loss, stats = rk.policy_loss(batch[0].requires_grad_(), *batch[1:], objective=rk.DPPO())
    (gradient,) = torch.autograd.grad(loss, batch[0])
    assert_same_bits([loss, gradient[last], stats.to_dict()], run_loss(REFERENCE, *alone, objective=rk.DPPO()))


def test_rows_that_lie_beyond_a_32_bit_offset(device, need_gigabytes):
    """Each stride fits in 32 bits. On a CPU the memory between the rows is never touched."""
    need_gigabytes(5)
    new, old, advantages, _ = make_batch((3, 20))
    new, old = (new - 3).bfloat16(), old - 3
    apart = torch.empty(2**31 + 20, dtype=new.dtype, device=device).as_strided(new.shape, (2**30, 1)).copy_(new)
    expected = run_loss(REFERENCE, new, old, advantages, objective=rk.PPO())
    assert_same_bits(run_loss(TRITON, apart, old, advantages, objective=rk.PPO()), expected)
    assert_same_bits([rk.topk_divergence(apart, old.to(device))], [rk.topk_divergence(new, old, backend="reference")])


@pytest.mark.parametrize("vocab_size", [151_936, 50_257])
def test_a_real_head_is_as_close_to_float64_as_torch(gpu, vocab_size, need_gigabytes):
    """Several chunks of rows and tiles of columns, through half-precision products with a float32 output."""
    need_gigabytes(24)
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(size, generator=generator) for size in ((2500, 896), (vocab_size, 896)))
    head, ids = [hidden.bfloat16(), (0.1 * weight).bfloat16()], torch.randint(vocab_size, (2500,), generator=generator)
    mask = torch.arange(2500) % 10 > 0
    plain, oracle = (
        run_plain_linear(x, ids, mask, entropy=True, device=gpu) for x in (head, [x.double() for x in head])
    )
    for options in ({}, {"sync_free": True}, {"logits_dtype": torch.float32}):
        ours = run_linear(TRITON, head, ids, mask, entropy=True, **options)
        ratios = [error(mine, exact) / error(its, exact) for mine, its, exact in zip(ours, plain, oracle, strict=True)]
        assert max(ratios[:2]) <= 1.01 and max(ratios[2:]) <= 1.5, (options, ratios)


@pytest.mark.parametrize("metric", METRICS)
def test_a_small_divergence_of_real_heads_keeps_its_digits(gpu, metric, need_gigabytes):
    """A KL near 1e-6, in two chunks of rows, through half-precision products with a float32 output."""
    need_gigabytes(16)
    generator = torch.Generator().manual_seed(0)
    sizes = ((600, 896), (151_936, 896), (151_936,))
    hidden, weight, noise = (torch.randn(size, generator=generator) for size in sizes)
    head = [hidden.bfloat16(), (0.1 * weight).bfloat16()]
    other = [*head, (1.4e-3 * noise).bfloat16()]
    values, *gradients = run_divergence(TRITON, head, other, metric=metric, scratch_bytes=6 * 10**8)
    exact, *exact_gradients = run_plain_divergence(head, other, metric=metric, device=gpu)
    torch.testing.assert_close(values.double(), exact, rtol=1e-2, atol=0)
    # That of the total variation jumps where a token's two probabilities cross.
    for gradient, expected in zip(gradients, exact_gradients, strict=True) if metric != "tv" else ():
        assert (gradient - expected).norm() < 2e-2 * expected.norm()


def test_many_quantiles_of_keys_that_are_spread_out_and_bunched_up(device):
    """Levels go four to a launch, and a block with few matching keys is counted otherwise than one with many."""
    new, old, advantages, mask = make_batch((1, 9000 if TRITON.interpreted else 3_000_000))
    new[:, :3000] = old[:, :3000]
    tensors, levels = (new, old, advantages, mask), (0.0005, 0.3, 1 / 3, 0.9, 0.999, 1)
    assert run_drift(TRITON, *tensors, quantiles=levels) == run_drift(REFERENCE, *tensors, quantiles=levels)


def each_sequence(query, key, value, tree, *, sinks, ancestors):
    """torch's own attention. A shared node takes its output from the first sequence that has it."""
    outputs, n_done = [], 0
    for nodes in (row[row >= 0] for row in tree.nodes):
        states = (x[nodes].transpose(0, 1)[None] for x in (query, key, value))
        output = torch.nn.functional.scaled_dot_product_attention(*states, is_causal=True, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1)[nodes >= n_done])
        n_done += len(outputs[-1])
    return torch.cat(outputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("width", "value_width"), [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)])
def test_a_real_tree_is_as_close_to_float64_as_torch_and_keeps_its_bits(gpu, dtype, width, value_width):
    """Each set of tiles that the kernels are compiled for."""
    ids = torch.arange(4, device=gpu)[:, None] * (torch.arange(1500, device=gpu) >= 1111)
    tree = rk.prefix_tree(ids)
    states = {name: x.to(gpu) for name, x in make_states(tree, 8, 2, width, value_width, dtype).items()}
    exact = differentiate(each_sequence, tree, {name: x.double() for name, x in states.items()})
    plain = differentiate(each_sequence, tree, states)
    ours, again = (differentiate(rk.tree_attention, tree, states) for _ in range(2))
    for name, wanted in exact.items():
        allowed = 2 * (plain[name] - wanted).norm() + 1e-6 * wanted.norm()
        assert (ours[name] - wanted).norm() <= allowed, name
        assert torch.equal(ours[name], again[name]), name


def test_nodes_that_lie_beyond_a_32_bit_offset(device, need_gigabytes):
    need_gigabytes(5)
    tree = row_of((3, 3))
    states = {name: x.to(device) for name, x in make_states(tree, 1, 1, dtype=torch.bfloat16).items()}
    memory = torch.empty(2**31 + 16 * len(states), dtype=torch.bfloat16, device=device)
    apart = {
        name: memory.as_strided(x.shape, (2**30, 16, 1), 16 * index).copy_(x)
        for index, (name, x) in enumerate(states.items())
    }
    assert_same_bits(*(list(run_tree(TRITON, tree, x).values()) for x in (apart, states)))
