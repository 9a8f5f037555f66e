"""Properties of the planner on random forests."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlkernels.models.distributed.lockstep import Outline, in_step, merge
from rlkernels.models.plan import Forest, plan_padded, plan_rows
from rlkernels.ops.tree.prefix_tree import sort_sequences

RUNS = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 12)), min_size=1, max_size=5)
SEQUENCE = RUNS.map(lambda runs: tuple(token for token, count in runs for _ in range(count)))
ROLLOUTS = st.lists(st.tuples(SEQUENCE, st.booleans()), max_size=14)


def forest_of(rollouts):
    order, shared = sort_sequences([np.array(ids) for ids, _ in rollouts])
    lengths = np.array([len(rollouts[index][0]) for index in order], np.int64)
    return Forest(order, lengths, shared, np.array([rollouts[index][1] for index in order], bool))


def longest(rollouts):
    return max((len(ids) for ids, _ in rollouts), default=1)


def distinct(rollouts):
    return len({ids[:end] for ids, _ in rollouts for end in range(1, len(ids) + 1)})


def assert_each_is_finished_once_on_its_own_path(rollouts, calls, budget):
    trunks, finished = [], []
    for call in calls:
        del trunks[call.depth :]
        assert len(trunks) == call.depth
        assert 0 < call.n_tokens <= budget - sum(trunk.n_tokens for trunk in trunks)
        path = rollouts[trunks[-1].spans[0, 0]][0][: trunks[-1].spans[0, 2]] if trunks else ()
        # A span that starts no later than all before it hangs off the held path, where a state must have been left.
        entries = np.minimum.accumulate([start for _, start, end in call.spans if end > start])
        assert set(entries) <= set(trunks[-1].exits if trunks else [0])
        for index, (sequence, start, end) in enumerate(call.spans.tolist()):
            ids, needs_graph = rollouts[sequence]
            assert path[:start] == ids[:start]
            path = ids[:end] if end > start else path
            if not (call.is_trunk and index == 0):
                assert end == len(ids)
                assert not needs_graph or all(each.with_graph for each in (*trunks, call))
                assert all(sequence in trunk.continued for trunk in trunks)
                finished.append(sequence)
        if call.is_trunk:
            # It extends the held path, and so overwrites nothing that a later call reads.
            assert call.spans[0, 1] == (trunks[-1].spans[0, 2] if trunks else 0)
            trunks.append(call)
    assert sorted(finished) == list(range(len(rollouts)))


@given(ROLLOUTS, st.integers(0, 40), st.sampled_from([0, 4, 64]), st.booleans(), st.booleans())
def test_a_plan_keeps_the_budget_and_repeats_little(rollouts, slack, call_cost, may_hold, is_in_step):
    budget = longest(rollouts) + slack
    calls = plan_rows(forest_of(rollouts), budget, call_cost, may_hold, is_in_step)
    assert_each_is_finished_once_on_its_own_path(rollouts, calls, budget)
    if may_hold:
        assert sum(call.n_tokens for call in calls) <= 1.1 * distinct(rollouts)
        with_gradient = [rollout for rollout in rollouts if rollout[1]]
        n_with_graph = sum(call.n_tokens for call in calls if call.with_graph)
        assert n_with_graph <= distinct(with_gradient) + 0.1 * distinct(rollouts)


@given(ROLLOUTS, st.integers(0, 200))
def test_padded_calls_cover_the_sequences_within_the_budget(rollouts, slack):
    budget = longest(rollouts) + slack
    calls = plan_padded(forest_of(rollouts), budget, call_cost=16)
    assert sorted(sequence for call in calls for sequence in call.spans[:, 0]) == list(range(len(rollouts)))
    for call in calls:
        assert len(call.spans) * call.spans[:, 2].max() <= budget
        assert {rollouts[sequence][1] for sequence in call.spans[:, 0]} == {call.with_graph}


@given(st.lists(ROLLOUTS, min_size=2, max_size=4), st.booleans())
def test_ranks_stay_in_step_and_keep_their_work(by_rank, may_cut):
    plans = [plan_rows(forest_of(rollouts), longest(rollouts), 0, may_hold=True) for rollouts in by_rank]
    slots = merge([[Outline.of(call) for call in plan] for plan in plans])
    merged = [in_step(plan, slots, may_cut) for plan in plans]
    assert len({tuple((call.with_graph, call.depth) for call in calls) for calls in merged}) == 1
    assert all(any(len(call.spans) for call in together) for together in zip(*merged, strict=True))
    for rollouts, plan, calls in zip(by_rank, plans, merged, strict=True):
        working = [call for call in calls if len(call.spans)]
        assert_each_is_finished_once_on_its_own_path(rollouts, working, longest(rollouts))
        assert sum(call.n_tokens for call in calls) == sum(call.n_tokens for call in plan)


def test_a_call_that_meets_a_trunk_is_cut_to_fill_the_time_of_its_branches():
    by_rank = [[((0,) * 100 + (branch,) * 10, True) for branch in range(1, 1 + count)] for count in (8, 4)]
    plans = [plan_rows(forest_of(rollouts), 140, 0, may_hold=True) for rollouts in by_rank]
    slots = merge([[Outline.of(call) for call in plan] for plan in plans])
    assert [call.n_tokens for call in in_step(plans[1], slots)] == [140, 0, 0]
    assert [call.n_tokens for call in in_step(plans[1], slots, may_cut=True)] == [100, 0, 40]


@pytest.mark.parametrize(("budget", "n_calls"), [(100 + 80, 1), (100 + 40, 3), (100 + 10, 9)])
def test_calls_are_as_full_as_the_budget_allows(budget, n_calls):
    rollouts = [((0,) * 100 + (branch,) * 10, True) for branch in range(1, 9)]
    assert len(plan_rows(forest_of(rollouts), budget, call_cost=16, may_hold=True)) == n_calls


def test_a_tree_deeper_than_pythons_stack():
    count = 3000
    forest = Forest(np.arange(count), 2 * np.arange(count) + 4, 2 * np.arange(count), np.arange(count) % 2 == 0)
    calls = plan_rows(forest, 2 * count + 2, call_cost=0, may_hold=True)
    assert sum(call.n_tokens for call in calls) == 4 * count


def test_on_a_gpu_only_a_tree_that_saves_little_is_taken_apart():
    maths, long_prompt = [200] * 7, [16_000] * 7
    shared, lengths = np.array([0, *maths, 0, *long_prompt]), np.array([8000] * 8 + [32_000] * 8)
    forest = Forest(np.arange(16), lengths, shared, np.ones(16, bool))
    assert forest.without_slight_sharing(2.0).shared.tolist() == [0] * 9 + long_prompt
    assert forest.without_slight_sharing(1.0).shared.tolist() == shared.tolist()
    assert not len(Forest._make(each[:0] for each in forest).without_slight_sharing(2.0).shared)
