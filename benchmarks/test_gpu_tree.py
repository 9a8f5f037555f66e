"""One attention layer of an 8B model on a GPU, forward and backward, in bfloat16.

Varlen FlashAttention is torch's, and runs every sequence in full, packed into one row. `flex_attention` is compiled for
the one length, and runs on the tree. The packed row and the block mask are made ahead of the timing, as is our tree.
"""

from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pad_sequence

import rlkernels as rk
from benchmarks.harness.contest import NEEDS_GPU, Case, Contender, assert_near, ours
from benchmarks.harness.machine import DEVICE, ON_GPU
from benchmarks.harness.section import Section
from rlkernels.ops.tree.varlen import has_varlen_attention, varlen_attention

HEADS, KV_HEADS, WIDTH = 32, 8, 128
# The length of the prompt, those of its completions, and the window.
WORKLOADS = {
    "one sequence of 16,384": (0, [16384], None),
    "prompt of 200, 8 completions of 1,000 to 8,000": (200, range(1000, 8001, 1000), None),
    "prompt of 8,192, 8 answers of 1,000": (8192, [1000] * 8, None),
    "the same with a window of 1,024": (8192, [1000] * 8, 1024),
}
SECTION = Section(
    "Tree attention",
    """
    The cases for a GPU set a layer of an 8B model beside unshared varlen FlashAttention and `flex_attention`.
    """,
    order=41,
)


def make_inputs(prompt, completions):
    torch.manual_seed(0)
    sequences = [torch.tensor([0] * prompt + [index + 1] * length) for index, length in enumerate(completions)]
    ids = pad_sequence(sequences, batch_first=True, padding_value=-1).to(DEVICE)
    tree = rk.prefix_tree(ids, ids >= 0)
    shapes = [(len(tree.positions), heads, WIDTH) for heads in (HEADS, HEADS, KV_HEADS, KV_HEADS)]
    upstream, *states = (torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) for shape in shapes)
    return tree, upstream, *(x.requires_grad_() for x in states)


def differentiate(attend, upstream, states):
    output = attend(*states)
    return output.detach(), *torch.autograd.grad(output, states, upstream)


def on_the_tree(tree, upstream, *states, window):
    return differentiate(partial(rk.tree_attention, tree=tree, window=window), upstream, states)


def load_varlen(tree, upstream, *states, window):
    """A shared node gives its gradient in the first sequence that has it."""
    is_real = tree.nodes >= 0
    nodes, lengths = tree.nodes[is_real], is_real.sum(1)
    is_first = torch.cat([is_real[0, :1], nodes[1:] > nodes.cummax(0).values[:-1]])
    packed, packed_upstream = [x.detach()[nodes].requires_grad_() for x in states], upstream[nodes]
    packed_upstream[~is_first] = 0
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
    attend = partial(varlen_attention, offsets=offsets, longest=is_real.shape[1], scale=None, window=window)
    return lambda *_: (*differentiate(attend, packed_upstream, packed), nodes, is_first)


def load_flex(tree, window):
    n_nodes, ends, positions = len(tree.positions), tree.subtree_ends.int(), tree.positions.int()

    def sees(batch, head, query, key):
        on_path = (key <= query) & (query < ends[key])
        return on_path if window is None else on_path & (positions[query] - positions[key] < window)

    mask = torch.compile(create_block_mask)(sees, None, None, n_nodes, n_nodes, device=DEVICE)
    compiled = torch.compile(flex_attention, dynamic=False)

    def attend(*states):
        by_head = (x.transpose(0, 1)[None] for x in states)
        return compiled(*by_head, block_mask=mask, enable_gqa=True)[0].transpose(0, 1)

    return lambda tree, upstream, *states: differentiate(attend, upstream, states)


def by_node(results):
    """Adds up the gradients of the packed row, outside the timing."""
    if len(results) == 4:
        return results
    output, *gradients, nodes, is_first = results
    output = output[is_first]
    return output, *(x.new_zeros(len(output), *x.shape[1:]).float().index_add_(0, nodes, x.float()) for x in gradients)


def check(theirs, expected):
    for actual, wanted in zip(theirs, expected, strict=True):
        assert_near(actual, wanted, 2e-2)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_gpu_tree(bench, quick, workload):
    label, (prompt, completions, window) = f"On a GPU, {workload}", WORKLOADS[workload]
    if not (ON_GPU or quick):
        bench.skip(label, "they need a GPU")
    bench.skip_emulated(label, "bfloat16")
    shrink = 500 if quick else 1
    inputs = make_inputs(prompt // shrink, [length // shrink for length in completions])
    window = window and window // shrink
    no_flash = "" if has_varlen_attention(*inputs[2:], window=window) else "torch has no such kernel for this device"
    contenders = [
        ours(partial(on_the_tree, window=window)),
        Contender("varlen FlashAttention", partial(load_varlen, *inputs, window=window), skip=NEEDS_GPU or no_flash),
        Contender("flex_attention", partial(load_flex, inputs[0], window), skip=NEEDS_GPU, static=True),
    ]
    bench(label, Case(inputs, contenders, check, digest=by_node))
