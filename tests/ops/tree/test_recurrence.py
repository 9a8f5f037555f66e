"""Convolutions and scans on a row, against each node's own path."""

import numpy as np
import pytest
import torch

from rlkernels.ops.tree.recurrence import TreeConvolution, TreeScan
from rlkernels.ops.tree.segments import chains_of, entry, of_similar_length, segments_by_depth

CPU, WIDTH = torch.device("cpu"), 2


def row(*spans):
    return np.concatenate([np.arange(start, end) for start, end in spans])


def random_row(seed):
    """With an odd seed it hangs off a path, at several positions. Many forks are one token apart."""
    draw, spans, end = np.random.default_rng(seed), [], seed % 2 * 6
    for _ in range(12):
        start = max(0, end - draw.choice([1, 2, 5, 30])) if spans else end
        spans.append((start, end := start + draw.choice([1, 2, 3, 45])))
    return row(*spans)


def scan_alone(inputs, state):
    outputs = [state := (state * token).roll(1, -1).sin() + token for token in inputs.unbind(-2)]
    return torch.stack(outputs, -2), state


def scan(inputs, initial, returns_final, offsets):
    (tokens,) = inputs
    sequences = tokens.unbind() if offsets is None else tokens[0].split(offsets.on_host.diff().tolist())
    initial = tokens.new_zeros(len(sequences), WIDTH) if initial is None else initial
    outputs, finals = zip(*(scan_alone(*each) for each in zip(sequences, initial, strict=True)), strict=True)
    return torch.cat(outputs).view(tokens.shape), torch.stack(finals) if returns_final else None


def assert_same_with_gradients(actual, expected, leaves):
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    gradients = (torch.autograd.grad(each, leaves, upstream, materialize_grads=True) for each in (actual, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("packs", "longest"), [(True, 1000), (False, 1000), (False, 7)])
def test_a_scan_follows_each_path(seed, packs, longest):
    positions = random_row(seed)
    inputs, above = (torch.randn(n, WIDTH, dtype=torch.float64, requires_grad=True) for n in (len(positions), 6))
    path, expected = [above.new_zeros(WIDTH), *above], []
    entries = {entry(position): path[position] for position in range(1, 7)}
    for position, token in zip(positions, inputs, strict=True):
        path[position + 1 :] = [scan_alone(token[None], path[position])[1]]
        expected.append(path[-1])
    exits = [1, 2, len(positions) // 2]
    output, states = TreeScan(chains_of(positions), exits, packs, longest, CPU)(scan, [inputs], entries)
    expected = torch.stack([*expected, *(expected[node] for node in exits)])
    assert_same_with_gradients(torch.cat([output, torch.stack(states)]), expected, [inputs, above])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("reach", [0, 1, 3])
def test_a_convolution_follows_each_path(seed, reach):
    positions, weight = random_row(seed), torch.randn(reach + 1, WIDTH)
    inputs, above = (torch.randn(n, WIDTH, requires_grad=True) for n in (len(positions), 6))
    before = torch.cat([torch.zeros(reach, WIDTH), above])
    path, windows = [*before], []
    for position, token in zip(positions, inputs, strict=True):
        path[reach + position :] = [token]
        windows.append(torch.stack(path[position:]))

    def convolve(tokens):
        return (torch.nn.functional.pad(tokens, (0, 0, reach, 0)).unfold(0, reach + 1, 1) * weight.T).sum(2)

    entries = {entry(position): before[position : position + reach] for position in range(1, 7)}
    exits = [0, 1, len(positions) - 1]
    output, states = TreeConvolution(chains_of(positions), exits, reach, CPU)(convolve, inputs, entries)
    expected = torch.cat([(torch.stack(windows) * weight).sum(1), *(windows[node][1:] for node in exits)])
    assert_same_with_gradients(torch.cat([output, *states]), expected, [inputs, above])


def test_rollouts_that_part_in_their_first_tokens_take_one_call():
    chains = chains_of(row((0, 300), (103, 200), (102, 250), (101, 130), (100, 400)))
    prompt, answers = segments_by_depth(chains, [], 1000)
    assert [len(segment.nodes) for segment in prompt] == [100]
    assert [segment.n_replayed for segment in answers] == [0, 3, 2, 1, 0]


def test_segments_of_very_different_lengths_are_not_padded_to_one_width():
    (segments,) = segments_by_depth(chains_of(row(*((0, end) for end in (5, 900, 1000, 20, 300, 990)))), [], 1000)
    batches = of_similar_length(segments, needed=[segments[-1].final])
    assert [[len(each.nodes) for each in batch] for batch in batches] == [[1000], [990, 900], [300], [20, 5]]
