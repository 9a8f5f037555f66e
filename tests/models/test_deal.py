"""The deal, against costs that are counted token by token."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkernels.models.distributed.deal import deal, deal_in_rounds
from rlkernels.models.plan import PAIRS_PER_TOKEN, Forest, plan_rows
from rlkernels.ops.tree.prefix_tree import sort_sequences

ROLLOUTS = st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=9), st.booleans()), max_size=24)


def forest_of(rollouts):
    order, shared = sort_sequences([np.array(ids) for ids, _ in rollouts])
    lengths, needs_graph = np.array([len(ids) for ids, _ in rollouts], int), np.array([x for _, x in rollouts], bool)
    return Forest(order, lengths[order], shared, needs_graph[order])


def cost(rollouts):
    weights = {}
    for ids, needs_graph in rollouts:
        for end in range(1, len(ids) + 1):
            prefix = tuple(ids[:end])
            weights[prefix] = max(weights.get(prefix, 0), 3 if needs_graph else 1)
    return sum(weight * (1 + (len(prefix) - 0.5) / PAIRS_PER_TOKEN) for prefix, weight in weights.items())


def hands(rollouts, n_ranks, dealer=deal):
    forest = forest_of(rollouts)
    ranks = dealer(forest, n_ranks)
    assert ranks.shape == forest.sequences.shape and set(ranks) <= set(range(n_ranks))
    return [[rollouts[each] for each in forest.sequences[ranks == rank]] for rank in range(n_ranks)]


def group(prompt, answers, needs_graph=True):
    return [([*prompt, *[100 + index] * length], needs_graph) for index, length in enumerate(answers)]


def in_rounds(budget):
    return functools.partial(deal_in_rounds, plan=lambda part, may_hold: plan_rows(part, budget, 0, may_hold))


@settings(max_examples=150, deadline=None)
@given(ROLLOUTS, st.integers(1, 6))
def test_no_rank_has_more_than_its_share_and_two_sequences(rollouts, n_ranks):
    rollouts = [(ids, True) for ids, _ in rollouts]
    longest = max((cost([rollout]) for rollout in rollouts), default=0)
    assert max(map(cost, hands(rollouts, n_ranks))) <= 1.02 * (cost(rollouts) / n_ranks + 2 * longest)


@settings(max_examples=100, deadline=None)
@given(ROLLOUTS, st.integers(1, 6), st.sampled_from([deal, in_rounds(9)]), st.randoms())
def test_the_deal_does_not_depend_on_who_owned_what(rollouts, n_ranks, dealer, random):
    rollouts = [(ids, sum(ids) % 2 == 0) for ids, _ in rollouts]
    assert hands(random.sample(rollouts, len(rollouts)), n_ranks, dealer) == hands(rollouts, n_ranks, dealer)


@settings(max_examples=100, deadline=None)
@given(ROLLOUTS, st.data())
def test_a_subset_is_the_forest_of_its_sequences(rollouts, data):
    forest = forest_of(rollouts)
    places = np.flatnonzero([data.draw(st.booleans()) for _ in rollouts])
    subset = forest.subset(places)
    assert subset.shared.tolist() == forest_of([rollouts[each] for each in subset.sequences]).shared.tolist()


@pytest.mark.parametrize("system_prompt", [[], [99] * 30])
def test_groups_stay_whole_if_they_divide_evenly(system_prompt):
    rollouts = [each for task in range(8) for each in group(system_prompt + [task] * 20, [5, 9, 2, 7])]
    for hand in hands(rollouts, 4):
        assert len(hand) == 8 and len({ids[len(system_prompt)] for ids, _ in hand}) == 2


def test_a_group_is_not_split_where_another_decides_the_time():
    rollouts = [*group([0] * 100, [1]), *group([1] * 30, [10] * 4), *group([2] * 30, [10] * 4)]
    assert sorted(map(len, hands(rollouts, 3))) == [1, 4, 4]


def test_fewer_groups_than_ranks_are_split_at_their_first_fork():
    turns = [group([0] * 10 + [branch] * 40, [3, 4, 5]) for branch in (1, 2, 3)]
    assert sorted(hands([each for branch in turns for each in branch], 3)) == turns


def test_a_gradient_costs_three_times_as_much():
    rollouts = [each for task in range(4) for each in group([task] * 20, [5, 5], needs_graph=task == 0)]
    assert sorted(map(len, hands(rollouts, 2))) == [2, 6]


def test_attention_makes_a_long_sequence_dearer_than_its_tokens():
    lengths = np.array([48_000, *[1000] * 138])
    ranks = deal(Forest(np.arange(139), lengths, 0 * lengths, lengths > 0), 2)
    assert np.count_nonzero(ranks == ranks[0]) <= 2


def test_ranks_that_wait_for_each_other_get_calls_of_each_kind():
    rollouts = [each for task in range(8) for each in group([task] * 20, [5, 5, 5], needs_graph=task < 2)]
    for hand in hands(rollouts, 2, in_rounds(25)):
        assert sorted(needs_graph for _, needs_graph in hand) == [False] * 9 + [True] * 3


def test_one_held_trunk_among_whole_calls_does_not_keep_the_other_ranks_waiting():
    rollouts = [*group([0] * 4, [20] * 4), *(each for task in range(1, 5) for each in group([task] * 4, [20]))]
    assert list(map(len, hands(rollouts, 4, in_rounds(25)))) == [2] * 4


def test_ten_million_tokens_are_spread_evenly_over_256_ranks():
    lengths = 200 + np.random.default_rng(0).integers(200, 1400, 10_000)
    shared = 200 * (np.arange(10_000) % 8 > 0)
    forest = Forest(np.arange(10_000), lengths, shared, lengths > 0)
    ranks = deal(forest, 256)
    parts = [forest.subset(np.flatnonzero(ranks == rank)) for rank in range(256)]
    assert max((part.lengths - part.shared).sum() for part in parts) < 1.02 * (lengths - shared).sum() / 256


def test_a_deep_tree_needs_no_recursion():
    turns = np.arange(3000)
    ranks = deal(Forest(turns, 10 * turns + 100, 10 * turns, turns >= 0), 4)
    assert set(ranks) == {0, 1, 2, 3}
