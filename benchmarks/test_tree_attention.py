"""`tree_attention`, forward and backward, beside torch's fused attention.

SDPA gets each sequence alone, with a mask only where there is a window. Below ancestors, it gets the mask of the whole
row, which is far cheaper there. The plain product multiplies square matrices, and does as many multiplications as the
seven products of a flash attention need for the visible pairs.
"""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rlkernels as rk
from benchmarks.harness.contest import Case, assert_near, ours, rival
from benchmarks.harness.machine import DEVICE
from benchmarks.harness.section import Section
from rlkernels.ops.tree.prefix_tree import tree_of_row

HEADS, KV_HEADS, WIDTH = 8, 2, 128

SECTION = Section(
    "Tree attention",
    """
    These are the forward and backward of `tree_attention`, with 8 heads of 128 and 2 key heads. The plain product is
    torch's matrix product, given as much arithmetic as the visible pairs need, so its ratio is our share of its rate.
    """,
    order=40,
)


def branches(prompt, count, length):
    """Chains of nodes, each as its first position and its length."""
    return [(0, prompt), *[(prompt, length)] * count]


SPEED = {
    "One sequence of 4,096": ([(0, 4096)], None),
    "Prompt of 2,048, 8 branches of 256": (branches(2048, 8, 256), None),
    "Window of 512 on 8,192": ([(0, 8192)], 512),
    "8 branches of 32 below 8,192 ancestors": ([(8192, 32)] * 8, None),
}
MEMORY = {
    "Prompt of 1,984, 16 branches of 16": branches(1984, 16, 16),
    "Prompt of 1,984, 160 branches of 16": branches(1984, 160, 16),
    "4 sequences of up to 10,000": [(0, 10000), (0, 2000), (0, 1000), (0, 500)],
    "The same with one start token": [(0, 10000), (1, 1999), (1, 999), (1, 499)],
}


def make_inputs(chains, dtype, shrink):
    """The ancestors come first in the keys and values."""
    torch.manual_seed(0)
    positions = np.concatenate([first // shrink + np.arange(max(length // shrink, 1)) for first, length in chains])
    n_nodes, n_keys = len(positions), positions[0] + len(positions)
    shapes = (n_nodes, HEADS, WIDTH), (n_keys, KV_HEADS, WIDTH), (n_keys, KV_HEADS, WIDTH), (n_nodes, HEADS, WIDTH)
    *states, upstream = (torch.randn(shape, dtype=dtype, device=DEVICE) for shape in shapes)
    return tree_of_row(np.zeros_like(positions), positions, DEVICE), upstream, *(x.requires_grad_() for x in states)


def on_the_tree(tree, upstream, query, key, value, window=None):
    first = len(tree.ancestor_ends)
    leaves = [x.detach().requires_grad_() for x in (query, key[first:], value[first:], key[:first], value[:first])]
    output = rk.tree_attention(*leaves[:3], tree, window=window, ancestors=leaves[3:])
    return output.detach(), torch.autograd.grad(output, leaves, upstream)[0]


def sdpa(query, key, value, mask):
    states = (x.transpose(0, 1)[None] for x in (query, key, value))
    return F.scaled_dot_product_attention(*states, mask, is_causal=mask is None, enable_gqa=True)[0].transpose(0, 1)


def with_a_mask(tree, window):
    ends, first = torch.cat([tree.ancestor_ends, tree.subtree_ends]), len(tree.ancestor_ends)
    keys = torch.arange(-first, len(tree.positions), device=DEVICE)
    mask = (keys <= keys[first:, None]) & (keys[first:, None] < ends)
    if window:
        mask &= tree.positions[:, None] - torch.cat([keys[:first] + first, tree.positions]) < window

    def step(tree, upstream, *states):
        output = sdpa(*states, mask)
        return output.detach(), torch.autograd.grad(output, states, upstream)[0]

    return step


def each_sequence(tree):
    """A shared node takes its output, and gives its gradient, in the first sequence that has it."""
    nodes = torch.arange(len(tree.positions), device=DEVICE)
    leaves = nodes[tree.subtree_ends == nodes + 1].tolist()
    paths = [nodes[(nodes <= leaf) & (leaf < tree.subtree_ends)] for leaf in leaves]
    new_nodes = [slice(before + 1, leaf + 1) for before, leaf in zip([-1, *leaves], leaves, strict=False)]

    def step(tree, upstream, *states):
        outputs, gradients = [], []
        for path, new in zip(paths, new_nodes, strict=True):
            own = states if len(paths) == 1 else [x[path] for x in states]
            output = sdpa(*own, None)[new.start - new.stop :]
            outputs.append(output.detach())
            gradients.append(torch.autograd.grad(output, own, upstream[new])[0][new.start - new.stop :])
        return torch.cat(outputs), torch.cat(gradients)

    return step


def plain_product(tree, window, dtype, side):
    pairs = (tree.positions + 1).clamp(max=window or 2**31).sum().item()
    whole, rest = divmod(7 * pairs * HEADS * WIDTH // side**2, side)
    left, right, out = torch.randn(3, side, side, dtype=dtype, device=DEVICE)

    def step(*_):
        for rows in [side] * whole + [rest]:
            torch.mm(left[:rows], right, out=out[:rows])
        return ()

    return step


@pytest.mark.parametrize("dtype_name", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", SPEED)
def test_speed(bench, quick, name, dtype_name):
    label, dtype, (chains, window) = f"{name}, {dtype_name}", getattr(torch, dtype_name), SPEED[name]
    bench.skip_emulated(label, dtype_name)
    shrink = 128 if quick else 1
    inputs, window = make_inputs(chains, dtype, shrink), window and window // shrink
    tree = inputs[0]
    contenders = [
        ours(partial(on_the_tree, window=window)),
        rival("SDPA", with_a_mask(tree, window) if window or len(tree.ancestor_ends) else each_sequence(tree)),
        rival("plain product", plain_product(tree, window, dtype, 2048 // shrink)),
    ]

    def check(theirs, expected):
        for actual, wanted in zip(theirs, expected, strict=False):  # the plain product has nothing to compare
            assert_near(actual, wanted, 1e-4 if dtype is torch.float32 else 2e-2)

    bench(label, Case(inputs, contenders, check))


@pytest.mark.parametrize("name", MEMORY)
def test_memory(bench, quick, name):
    inputs, small_inputs = (make_inputs(MEMORY[name], torch.float32, shrink) for shrink in (128 if quick else 1, 128))
    label = f"{name}: {len(inputs[0].positions):,} distinct tokens"
    bench(label, Case(inputs, [ours(on_the_tree)], None, small_inputs=small_inputs, fresh_memory=True))
