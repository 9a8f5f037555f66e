"""`tree_attention` with autograd, autocast and torch.compile, and with bad arguments."""

import math

import pytest
import torch

import rlkernels as rk
from tests.support.tokens import assert_same_bits
from tests.support.trees import differentiate, make_states, random_row, row_of

TREE = row_of((0, 4), (2, 2))
QUERY, KEY, VALUE, UPSTREAM = make_states(TREE).values()


def test_the_backward_keeps_the_inputs_the_output_and_one_number_a_row():
    leaves, saved = [x.clone().requires_grad_() for x in (QUERY, KEY, VALUE)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        output = rk.tree_attention(*leaves, TREE)
    known = {x.data_ptr() for x in (*leaves, output, *TREE)}
    assert [x.shape for x in saved if x.numel() and x.data_ptr() not in known] == [(4, 6)]


def test_two_backwards_give_the_same_gradient_and_frozen_inputs_get_none():
    value = VALUE.clone().requires_grad_()
    output = rk.tree_attention(QUERY, KEY, value, TREE)
    first, second = (torch.autograd.grad(output, value, UPSTREAM * gain, retain_graph=True)[0] for gain in (1, 1024))
    assert_same_bits(second, first * 1024)
    assert not rk.tree_attention(QUERY, KEY, VALUE, TREE).requires_grad


def test_autocast_casts_as_for_torchs_attention():
    query = QUERY.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        output = rk.tree_attention(query, KEY, VALUE.bfloat16(), TREE)
    assert_same_bits(output.detach(), rk.tree_attention(QUERY.bfloat16(), KEY.bfloat16(), VALUE.bfloat16(), TREE))
    assert torch.autograd.grad(output.sum(), query)[0].dtype is torch.float32


def test_one_compiled_graph_serves_every_tree():
    torch.compiler.reset()
    compiled = torch.compile(rk.tree_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    for seed, stance in enumerate(["default", "fail_on_recompile"]):
        tree = random_row(seed, 5, 20, n_ancestors=7 + seed)
        states, options = make_states(tree, sinks=True), {"scale": 0.3 + seed, "softcap": 2.0, "window": 9}
        with torch.compiler.set_stance(stance):
            results = differentiate(compiled, tree, states, **options)
        for name, expected in differentiate(rk.tree_attention, tree, states, **options).items():
            assert_same_bits(results[name], expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": QUERY[None]}, ValueError, r"query must have the shape \[nodes, heads, width\]; got \[1, 6, 4, 16\]"),
        ({"query": QUERY.long()}, TypeError, "query must"),
        ({"query": QUERY[:, :3]}, ValueError, "multiple of those of key; got 3 and 2"),
        ({"key": KEY[..., :8]}, ValueError, r"key must have the shape \[6, 2, 16\]"),
        ({"key": KEY.half()}, TypeError, "key must have the dtype of query"),
        ({"key": KEY.to("meta")}, ValueError, "key must"),
        ({"value": VALUE[:5]}, ValueError, r"value must have the shape \[6, 2, 16\]"),
        ({"value": torch.zeros(6, 2, 513)}, ValueError, "1 to 512 wide"),
        ({"tree": row_of((0, 7))}, ValueError, "7 nodes.*another batch"),
        ({"tree": TREE.positions}, TypeError, "tree must be a PrefixTree"),
        ({"tree": TREE._replace(parents=TREE.parents[1:])}, ValueError, "tree.parents must"),
        ({"tree": TREE._replace(parents=TREE.parents + 3)}, ValueError, "its links disagree"),
        ({"tree": TREE._replace(positions=TREE.positions + 3)}, ValueError, "its links disagree"),
        ({"tree": row_of((3, 6))}, ValueError, "ancestors must be given"),
        ({"ancestors": (KEY, VALUE)}, ValueError, r"ancestors\[0\] must have the shape \[0, 2, 16\]"),
        ({"ancestors": KEY}, TypeError, "ancestors must be a pair"),
        ({"sinks": torch.zeros(2)}, ValueError, r"sinks must have one logit a head, \[4\]"),
        ({"window": 0}, ValueError, "window must"),
        ({"window": 2.5}, TypeError, "window must"),
        ({"scale": math.nan}, ValueError, "scale must"),
        ({"softcap": 0}, ValueError, "softcap must"),
        ({"backend": "flash"}, ValueError, "backend must"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        rk.tree_attention(**{"query": QUERY, "key": KEY, "value": VALUE, "tree": TREE} | changes)
