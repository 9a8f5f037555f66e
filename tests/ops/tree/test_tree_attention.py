"""`tree_attention` on every backend, against autograd in float64 on one node at a time."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import rlkernels as rk
from tests.support.tokens import assert_same_bits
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
    if target.interpreted and tree_name in ("one sequence", "short branches", "random"):
        pytest.skip("tests/backends/triton has such trees, on smaller tiles")
    check(target, *case(tree_name, with_options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits(target, dtype):
    check(target, *case("on ancestors", True, dtype=dtype, width=40, value_width=72))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "value_width"), [(1, 1, 1, 1), (6, 2, 7, 33), (2, 1, 512, 512), (70, 1, 24, 16)]
)
def test_heads_of_any_number_and_width(target, heads, kv_heads, width, value_width):
    if target.interpreted and heads * width > 1000:
        pytest.skip("too large for the interpreter")
    check(target, *case("forest", False, heads=heads, kv_heads=kv_heads, width=width, value_width=value_width))


@pytest.mark.parametrize("window", [1, 2, 10**12])
def test_the_narrowest_and_the_widest_windows(target, window):
    tree = row_of((20, 6), (23, 4), (5, 3), (0, 2))
    states = make_states(tree, heads=2, kv_heads=1)
    check(target, tree, states, {"window": window}, exactly(tree, states, window=window))


def test_a_batch_gets_what_torch_gives_each_sequence(target):
    ids = torch.tensor([[1, 2, 3, 4, 0], [0, 0, 1, 2, 5], [6, 2, 3, 0, 0], [1, 2, 3, 4, 0]])
    tree = rk.prefix_tree(ids, ids != 0)
    states = make_states(tree)
    output = run_tree(target, tree, states)["output"]
    for nodes in (row[row >= 0] for row in tree.nodes):
        sequence = (states[name][nodes].transpose(0, 1) for name in ("query", "key", "value"))
        alone = F.scaled_dot_product_attention(*sequence, is_causal=True, enable_gqa=True)
        torch.testing.assert_close(output[nodes], alone.transpose(0, 1))


def test_logits_far_from_zero_and_sinks_far_from_the_logits(target):
    tree = row_of((0, 12), (4, 6))
    states = make_states(tree)
    query, key = states["query"].clone(), states["key"].clone()
    query[..., 0], key[..., 0] = torch.tensor([400.0, -400.0, -400.0, 0.0]), 2.0  # each logit moves by 200, or none
    states = states | {"query": query, "key": key, "sinks": torch.tensor([0.0, -math.inf, 0.0, -1e4])}
    results, expected = run_tree(target, tree, states), exactly(tree, states)
    for name, exact in expected.items():
        assert (results[name] - exact).abs().max() <= 2e-4 * exact.abs().max().clamp(min=1), name


def test_no_nodes(target):
    tree = rk.prefix_tree(torch.zeros(2, 0, dtype=torch.int64))
    results = run_tree(target, tree, make_states(tree, sinks=True))
    assert results["output"].shape == results["query"].shape == (0, 4, 16)
    assert results["sinks"].tolist() == [0] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "fault"), [("query", math.inf), ("key", math.nan), ("value", -math.inf), ("upstream", math.nan)]
)
def test_a_fault_reaches_only_what_sees_it(target, name, fault, dtype):
    # The nodes 0 to 4 are a trunk, with the branches 5 to 9, 10 to 14 and 15 to 19. The rest is another tree.
    tree, node, heads = row_of((0, 10), (5, 5), (5, 5), (0, 4)), 12, {"heads": 1, "kv_heads": 1}
    states = make_states(tree, dtype=dtype, **heads)
    clean = run_tree(target, tree, states)
    states[name][node, 0, 3] = fault
    results = run_tree(target, tree, states)

    queries = [node] if name in ("query", "upstream") else [12, 13, 14]
    keys = [*range(5), *range(10, queries[-1] + 1)]
    reached = {"output": [] if name == "upstream" else queries, "query": queries, "key": keys, "value": keys}
    for result, nodes in reached.items():
        others = [other for other in range(24) if other not in nodes]
        assert_same_bits(results[result][others], clean[result][others])
    shown_in = "query" if name == "upstream" else "output"
    assert not results[shown_in][queries].isfinite().all(2).any()
    assert not results["key"].isfinite().all()


def test_a_fault_outside_the_window_is_not_seen(target):
    tree = row_of((30, 4))
    states = make_states(tree)
    clean = run_tree(target, tree, states, window=5)
    states["ancestor_key"][:26], states["ancestor_value"][:26] = math.nan, math.inf
    results = run_tree(target, tree, states, window=5)
    for name in clean:
        assert_same_bits(results[name], clean[name])
    assert not results["ancestor_key"][:26].any()


def test_any_strides_give_the_bits_of_a_contiguous_copy(target):
    tree = row_of((9, 6), (4, 3))
    states = make_states(tree)
    strided = {
        "query": states["query"].transpose(0, 1).contiguous().transpose(0, 1),
        "key": F.pad(states["key"], (1, 2), value=math.nan)[..., 1:-2],
        "value": states["value"].mT.contiguous().mT,
        "ancestor_key": states["ancestor_key"][:, :1].expand(-1, 2, -1),
        "ancestor_value": states["ancestor_value"].repeat_interleave(2, 0)[::2],
        "upstream": torch.tensor(0.5).expand_as(states["upstream"]),
    }
    results = run_tree(target, tree, strided)
    for name, expected in run_tree(target, tree, {name: x.contiguous() for name, x in strided.items()}).items():
        assert_same_bits(results[name], expected)


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("tree_name", ["one sequence", "short branches", "on ancestors"])
def test_threads_that_share_a_key_head_give_the_same_bits_in_every_run(kernel, set_threads, tree_name, threads):
    if kernel.interpreted:
        pytest.skip("the interpreter has one thread")
    tree, states, options, expected = case(tree_name, threads == 5, heads=6, kv_heads=1)
    set_threads(threads)
    first, second = (run_tree(kernel, tree, states, **options) for _ in range(2))
    assert_near(first, expected)
    for name in first:
        assert_same_bits(second[name], first[name])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(6))
def test_trees_of_many_blocks_agree_with_the_reference(kernel, seed, dtype):
    if kernel.interpreted:
        pytest.skip("too large for the interpreter")
    tree = random_row(seed, n_chains=(4, 30, 200)[seed % 3], longest=(300, 40, 4)[seed % 3], n_ancestors=seed * 50)
    states = make_states(tree, heads=1 + seed, kv_heads=1, width=8 + 13 * seed, value_width=70 - seed, dtype=dtype)
    window = (None, 45)[seed % 2]
    expected = differentiate(rk.tree_attention, tree, {name: x.double() for name, x in states.items()}, window=window)
    check(kernel, tree, states, {"window": window}, expected)
