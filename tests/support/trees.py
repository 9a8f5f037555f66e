"""Random prefix trees, and attention on them by autograd, one node at a time."""

import numpy as np
import torch

import rlkernels as rk
from rlkernels.ops.tree.prefix_tree import tree_of_row


def row_of(*chains):
    """The tree of chains, each given as its first position and its length."""
    positions = np.concatenate([np.arange(first, first + length) for first, length in chains])
    return tree_of_row(np.zeros_like(positions), positions, "cpu")


def random_row(seed, n_chains, longest, n_ancestors=0):
    random, chains, end = np.random.default_rng(seed), [], n_ancestors
    for index in range(n_chains):
        first = int(random.integers(0, end)) if index else n_ancestors
        chains.append((first, int(random.integers(1, longest + 1))))
        end = sum(chains[-1])
    return row_of(*chains)


def make_states(tree, heads=4, kv_heads=2, width=16, value_width=None, dtype=torch.float32, sinks=False, seed=0):
    """The differentiable inputs by name, and `upstream`, the output's gradient."""
    n_nodes, n_ancestors, value_width = len(tree.positions), len(tree.ancestor_ends), value_width or width
    shapes = {
        "query": (n_nodes, heads, width),
        "key": (n_nodes, kv_heads, width),
        "value": (n_nodes, kv_heads, value_width),
        "upstream": (n_nodes, heads, value_width),
    }
    if n_ancestors:
        shapes |= {
            "ancestor_key": (n_ancestors, kv_heads, width),
            "ancestor_value": (n_ancestors, kv_heads, value_width),
        }
    if sinks:
        shapes["sinks"] = (heads,)
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()}


def differentiate(attend, tree, states, **options):
    """The output and every gradient, by name and on the CPU."""
    leaves = {name: x.detach().requires_grad_() for name, x in states.items() if name != "upstream"}
    ancestors = (leaves["ancestor_key"], leaves["ancestor_value"]) if "ancestor_key" in leaves else None
    query, key, value, sinks = (leaves.get(name) for name in ("query", "key", "value", "sinks"))
    output = attend(query, key, value, tree, sinks=sinks, ancestors=ancestors, **options)
    gradients = torch.autograd.grad(output, list(leaves.values()), states["upstream"])
    return {name: x.detach().cpu() for name, x in zip(["output", *leaves], [output, *gradients], strict=True)}


def run_tree(target, tree, states, **options):
    tree = rk.PrefixTree._make(x.to(target.device) for x in tree)
    states = {name: x.to(target.device) for name, x in states.items()}
    return differentiate(rk.tree_attention, tree, states, backend=target.backend, **options)


def node_by_node(query, key, value, tree, *, sinks, ancestors, scale=None, window=None, softcap=None):
    """Follows the positions alone, so it shares nothing with the op."""
    path = list(range(len(tree.ancestor_ends)))
    first, groups, outputs = len(path), query.shape[1] // key.shape[1], []
    if ancestors is not None:
        key, value = torch.cat([ancestors[0], key]), torch.cat([ancestors[1], value])
    key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    for node, position in enumerate(tree.positions.tolist()):
        path[position:] = [first + node]
        seen = path[-window:] if window else list(path)
        logits = (key[seen] * query[node]).sum(2) * (scale or query.shape[2] ** -0.5)
        logits = softcap * (logits / softcap).tanh() if softcap else logits
        weights = logits.softmax(0) if sinks is None else torch.cat([logits, sinks[None]]).softmax(0)[:-1]
        outputs.append((weights[..., None] * value[seen]).sum(0))
    return torch.stack(outputs)
