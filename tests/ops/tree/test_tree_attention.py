"""`tree_attention` on every backend, against autograd in float64 on one node at a time."""

import functools

import pytest
import torch

from tests.support.trees import differentiate, make_states, node_by_node, random_row, row_of, run_tree

TREES = {
    "one node": row_of((0, 1)),
    "one sequence": row_of((0, 150)),
    "forest": row_of((0, 30), (0, 1), (0, 45), (0, 7)),
    "short branches": row_of((0, 110), *[(110, 2)] * 20),
    "random": random_row(0, 12, 25),
    "on ancestors": random_row(1, 6, 12, n_ancestors=120),
}
EVERY_OPTION = {"scale": 0.4, "window": 37, "softcap": 1.5}
# Errors as a share of a tensor's largest value. In 16 bits that is a few roundings.
TOLERANCES = {torch.float32: 5e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def assert_near(results, expected, dtype=torch.float32):
    assert results.keys() == expected.keys()
    for name, exact in expected.items():
        assert (results[name].shape, results[name].dtype) == (exact.shape, dtype), name
        assert (results[name] - exact).abs().max() <= TOLERANCES[dtype] * exact.abs().max().clamp(min=1), name


def exactly(tree, states, **options):
    return differentiate(node_by_node, tree, {name: x.double() for name, x in states.items()}, **options)


@functools.cache
def case(tree_name, with_options, **sizes):
    """A tree, its states, the options and the right results, which every backend shares."""
    tree, options = TREES[tree_name], EVERY_OPTION if with_options else {}
    states = make_states(tree, sinks=with_options, **sizes)
    return tree, states, options, exactly(tree, states, **options)


def check(target, tree, states, options, expected):
    assert_near(run_tree(target, tree, states, **options), expected, states["query"].dtype)


@pytest.mark.parametrize("with_options", [False, True])
@pytest.mark.parametrize("tree_name", TREES)
def test_each_node_attends_to_its_own_sequence(target, tree_name, with_options):
    check(target, *case(tree_name, with_options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits(target, dtype):
    check(target, *case("on ancestors", True, dtype=dtype, width=40, value_width=72))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "value_width"), [(1, 1, 1, 1), (6, 2, 7, 33), (2, 1, 512, 512), (70, 1, 24, 16)]
)
def test_heads_of_any_number_and_width(target, heads, kv_heads, width, value_width):
    check(target, *case("forest", False, heads=heads, kv_heads=kv_heads, width=width, value_width=value_width))
