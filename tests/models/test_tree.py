import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkernels.models.tree import cheaper_with_a_graph, plan_tree

# Ids that differ in a high byte alone, or that look like padding in a low one.
SEQUENCES = st.lists(st.lists(st.sampled_from([0, 255, 256]), min_size=1, max_size=7), min_size=1, max_size=8)


@settings(max_examples=150)
@given(SEQUENCES, st.booleans(), st.sampled_from([None, 1, 2, 3]))
def test_each_distinct_prefix_is_one_node_that_sees_its_path(sequences, share, window):
    ids = np.array([sequence + [0] * (8 - len(sequence)) for sequence in sequences], np.int32)
    tree = plan_tree(ids, np.array([*map(len, sequences)]), share)
    paths = {}
    for index, sequence in enumerate(sequences):
        path = tree.nodes[index, : len(sequence)].tolist()
        assert tree.token_ids[path].tolist() == sequence
        assert tree.positions[path].tolist() == list(range(len(sequence)))
        for end, node in enumerate(path, 1):
            assert paths.setdefault(node, path[:end]) == path[:end]
    prefixes = [tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))]
    assert len(tree.token_ids) == len(paths) == len(set(prefixes) if share else prefixes)

    runs, keys = tree.attention(window)
    keys, node = iter(range(len(paths)) if keys is None else keys.tolist()), 0
    for span in (span for span, count in runs for _ in range(count)):
        offered = [next(keys) for _ in range(span.first_key, span.end)]
        for position in range(span.start, span.end):
            assert offered[: position + 1 - span.first_key][-(window or 8) :] == paths[node][-(window or 8) :]
            assert (tree.positions[node] - position) % (window or 8) == 0
            node += 1
    assert node == len(paths)


def test_a_sequence_joins_the_graph_where_its_backward_costs_less_than_its_prefix():
    system, task, other_task = [1] * 6, [2] * 20, [3] * 20
    sequences, has_graph, joins = zip(
        (system + task + [5] * 4, True, None),
        (system + task + [4] * 4, False, True),
        (system + other_task + [4] * 4, False, False),
        (system + task + [6] * 4, False, True),
        (system + other_task + [5] * 4, False, False),
        ([0] * 30, False, False),
        strict=True,
    )
    cheaper = cheaper_with_a_graph(np.array(sequences, np.int32), np.full(6, 30), np.array(has_graph))
    assert cheaper[1:].tolist() == list(joins[1:])
