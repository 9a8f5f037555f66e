from datetime import timedelta

import torch
import torch.distributed as dist

import rlkernels as rk

SHORT_TIMEOUT = timedelta(seconds=2)


def world():
    return dist.group.WORLD


def assert_same_on_all_ranks(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, repr(value), group)
    assert len(set(values)) == 1, values


def assert_close(actual, expected, tolerance=2e-6):
    """Relative to the largest expected value, since sums in another order differ by a rounding of their terms."""
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)


def assert_same_metrics(actual, expected, sums):
    """Only the metrics named in `sums` depend on the order of an addition in float64."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        slack = 1e-13 * abs(value) if name in sums and value is not None else 0
        assert actual[name] == value or abs(actual[name] - value) <= slack, (name, actual[name], value)


def calls_with_a_group():
    """A small call of each function that takes a group."""
    ones, ids = torch.ones(2, 4), torch.zeros(2, dtype=torch.int64)
    return {
        "DriftAccumulator": lambda group: rk.DriftAccumulator().compute(group),
        "merge_loss_stats": lambda group: rk.merge_loss_stats([], group=group),
        "CorrectionStats": lambda group: rk.CorrectionStats.merge([], group=group),
        "global_normalizer": lambda group: rk.global_normalizer(ones, group=group),
        "token_logprobs": lambda group: rk.token_logprobs(ones, ids, group=group),
        "linear_logprobs": lambda group: rk.linear_logprobs(ones, ones, ids, group=group),
        "linear_divergence": lambda group: rk.linear_divergence(ones, ones, ones, ones, metric="kl", group=group),
    }
