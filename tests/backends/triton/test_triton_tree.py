"""The walk of the Triton tree kernels. With the smallest tiles, a short row meets each kind of tile."""

from collections import Counter

import pytest
import torch

import rlkernels as rk
from tests.support.targets import REFERENCE, TRITON
from tests.support.tokens import assert_same_bits
from tests.support.trees import differentiate, make_states, random_row, row_of, run_tree

pytest.importorskip("triton")
from rlkernels.backends.triton import tree as kernels
from rlkernels.backends.triton.tree_tiles import KernelTiles, Tiles

pytestmark = pytest.mark.gpu
TILE = 16


@pytest.fixture
def use_tiles(monkeypatch):
    def use(queries=TILE, keys=TILE):
        tiles = Tiles(queries, keys, columns=16, warps=4, stages=1)
        monkeypatch.setattr(kernels, "choose_tiles", lambda *_: KernelTiles(tiles, tiles, tiles))

    return use


def assert_as_the_reference(tree, states, **options):
    expected = run_tree(REFERENCE, tree, {name: x.double() for name, x in states.items()}, **options)
    results = run_tree(TRITON, tree, states, **options)
    torch.testing.assert_close(results, expected, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 120))])
def test_random_trees_windows_and_tiles(use_tiles, seed):
    use_tiles(*[(16, 16), (32, 16), (16, 32), (16, 16)][seed % 4])
    n_chains, longest = [(4, 60), (12, 20), (40, 4)][seed % 3]
    tree = random_row(seed, n_chains, longest, n_ancestors=[70, 0, 33, 1, 0][seed % 5])
    window = [50, None, 3, 1, 17, 35, 16][seed % 7]
    assert_as_the_reference(tree, make_states(tree, heads=1, kv_heads=1), window=window)


@pytest.mark.parametrize(("width", "value_width"), [(40, 16), (16, 40)])
def test_heads_in_slices(use_tiles, width, value_width):
    use_tiles()
    tree = row_of((5, 12), (3, 7))
    assert_as_the_reference(tree, make_states(tree, 2, 1, width, value_width, sinks=True), softcap=2.0)


def test_the_widest_heads():
    tree = row_of((2, 4), (3, 3))
    assert_as_the_reference(tree, make_states(tree, heads=1, kv_heads=1, width=512))


@pytest.mark.skipif(not TRITON.interpreted, reason="only the interpreter's steps can be counted")
@pytest.mark.parametrize(
    ("chains", "window", "masked", "unmasked"),
    [
        ([(0, 32), (32, 32), (32, 32)], None, 6, 11),
        ([(0, 32), (0, 16), (0, 32)], None, 5, 2),
        ([(0, 96)], 33, 10, 5),
        ([(0, 32), (32, 48), (32, 16)], 16, 11, 0),
        ([(64, 16), (16, 16)], None, 2, 5),
    ],
    ids=["shared prompt", "forest", "window", "window and branches", "ancestors"],
)
def test_only_tiles_with_a_visible_pair_are_computed_and_full_ones_have_no_mask(
    use_tiles, monkeypatch, chains, window, masked, unmasked
):
    use_tiles()
    steps, tree = Counter(), row_of(*chains)
    names = "_forward_step", "_query_gradient_step", "_key_gradient_step"
    for name in names:
        step = getattr(kernels, name)

        def counted(*arguments, name=name, step=step):
            *_, visible, _ = arguments
            steps[name, visible is None] += 1
            return step(*arguments)

        monkeypatch.setattr(kernels, name, counted)
    run_tree(TRITON, tree, make_states(tree, heads=1, kv_heads=1), window=window)
    assert [(steps[name, False], steps[name, True]) for name in names] == [(masked, unmasked)] * 3


@pytest.mark.parametrize("window", [None, 9])
def test_wrong_links_neither_hang_the_walk_nor_lead_it_out_of_the_row(use_tiles, window):
    """The host cannot check them without waiting. NaN lies on either side of each tensor."""
    use_tiles()
    tree, generator = random_row(0, 3, 20, n_ancestors=5), torch.Generator().manual_seed(0)
    links = "positions", "parents", "subtree_ends", "chain_starts", "ancestor_ends"
    wrong = {name: torch.randint(-60, 60, getattr(tree, name).shape, generator=generator) for name in links}
    states = {
        name: torch.nn.functional.pad(x.to(TRITON.device), (0, 0, 0, 0, 200, 200), value=torch.nan)[200:-200]
        for name, x in make_states(tree, heads=1, kv_heads=1, sinks=False).items()
    }
    states["sinks"] = torch.zeros(1)  # so that a query which sees nothing has an output
    results = run_tree(TRITON, tree._replace(**wrong), states, window=window)
    assert all(x.isfinite().all() for x in results.values())


def test_numbers_on_the_device_give_the_bits_of_floats():
    """As under torch.compile."""
    torch.compiler.reset()
    tree = rk.PrefixTree._make(x.to(TRITON.device) for x in row_of((2, 5), (3, 4)))
    states = {name: x.to(TRITON.device) for name, x in make_states(tree, 1, 1).items()}
    compiled = torch.compile(rk.tree_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    options = {"scale": 0.3, "softcap": 1.7, "backend": "triton"}
    results, expected = (differentiate(attend, tree, states, **options) for attend in (compiled, rk.tree_attention))
    assert_same_bits(list(results.values()), list(expected.values()))
