"""The Triton tree kernels, compiled for GPUs ahead of time. Each takes seconds, so most cases are slow tests."""

import itertools
import re
from functools import partial

import pytest
import torch

import rlkernels as rk
from tests.support.trees import make_states, row_of

KERNELS = ["_attention_kernel", "_query_gradient_kernel", "_key_gradient_kernel"]
# The most that one program may use. sm_89 stands for the GeForce cards and the L40, which have the least.
SHARED_KILOBYTES = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "gfx942": 64}
TENSOR_CORES = {"sm_90": r"wgmma\.mma_async|mma\.sync", "sm_100": r"tcgen05\.mma|mma\.sync", "gfx942": "v_mfma"}
MOST_SPILLED_BYTES = 512


def attend(dtype, width, value_width, every_option, chains=((0, 300),), by_head=False):
    tree = row_of(*chains)
    states = make_states(tree, 8, 2, width, value_width, dtype, sinks=every_option)
    states = {name: x.to("meta").requires_grad_() for name, x in states.items()}
    if by_head:  # as in a model
        states["query"] = states["query"].transpose(0, 1).contiguous().transpose(0, 1)
    options = {"window": 100, "softcap": 30.0, "sinks": states["sinks"]} if every_option else {}
    if "ancestor_key" in states:
        options["ancestors"] = states["ancestor_key"], states["ancestor_value"]
    tree = rk.PrefixTree._make(x.to("meta") for x in tree)
    rk.tree_attention(states["query"], states["key"], states["value"], tree, **options).backward(states["upstream"])


def cases():
    """The widest head of each set of tiles, and widths that fill no tile."""
    widths = {
        torch.bfloat16: [(128, 128), (64, 64), (256, 256), (512, 512), (192, 128), (512, 256)],
        torch.float16: [(72, 1)],
        torch.float32: [(64, 64), (128, 128), (512, 512)],
    }
    heads = [(dtype, *pair) for dtype, pairs in widths.items() for pair in pairs]
    for gpu, head, every_option in itertools.product(SHARED_KILOBYTES, heads, (False, True)):
        is_usual = gpu != "sm_89" and head == heads[0] and not every_option
        if every_option or head == heads[0]:
            name = "-".join(map(str, (gpu, *head, "every option" if every_option else "plain")))
            yield pytest.param(gpu, *head, every_option, id=name, marks=() if is_usual else pytest.mark.slow)


@pytest.mark.parametrize(("gpu", "dtype", "width", "value_width", "every_option"), list(cases()))
def test_the_kernels_fit_the_card_and_use_its_tensor_cores(compile_ahead, gpu, dtype, width, value_width, every_option):
    launches = compile_ahead(partial(attend, dtype, width, value_width, every_option), gpu)
    assert [launch.name for launch in launches] == KERNELS
    for launch in launches:
        assert launch.shared_bytes <= 1024 * SHARED_KILOBYTES[gpu], launch.name
        assert launch.spilled <= MOST_SPILLED_BYTES, launch.name
        assert re.search(TENSOR_CORES.get(gpu, r"mma\.sync"), launch.assembly), launch.name
        assert "tt.atomic" not in launch.triton_ir, launch.name


def test_hopper_copies_tiles_ahead_16_bytes_at_a_time_for_its_own_products(compile_ahead):
    for launch in compile_ahead(partial(attend, torch.bfloat16, 128, 128, False), "sm_90"):
        assert re.search(r"cp\.async\.cg\.shared\.global .*0x10", launch.assembly), launch.name
        assert "wgmma.mma_async" in launch.assembly and "mma.sync" not in launch.assembly, launch.name


def many_trees():
    """Triton would specialize on a count of 1 and on multiples of 16."""
    for chains, by_head in [([(0, 300)], False), ([(0, 1)], False), ([(1, 16)], True), ([(32, 7), (5, 90)], True)]:
        attend(torch.bfloat16, 128, 128, False, chains, by_head=by_head)


def test_a_new_tree_with_or_without_ancestors_compiles_nothing(compile_ahead):
    binaries = [launch.binary for launch in compile_ahead(many_trees, "sm_90")]
    assert binaries == binaries[:3] * 4
