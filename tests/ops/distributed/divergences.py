"""Checks of `linear_divergence` on a sharded vocabulary, and on DTensors."""

import itertools
import math

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import rlkernels as rk
from tests.ops.distributed.common import assert_close, assert_same_on_all_ranks, world
from tests.ops.distributed.heads import shard_sizes
from tests.support.divergence import METRICS, make_heads, run_divergence
from tests.support.heads import CPU

MASK = torch.arange(12).view(2, 6) % 5 != 3


def check_a_sharded_divergence_gives_the_unsharded_result(rank, size):
    metrics = itertools.cycle(METRICS)
    for sizes, reduction, other_is_whole in itertools.product(shard_sizes(size), ("none", "token-mean"), (False, True)):
        heads = make_heads((2, 6), sum(sizes))
        heads[0][2][:2] = heads[1][2][:2] = -math.inf
        own, own_other = ([hidden, *(x.split(sizes)[rank] for x in parameters)] for hidden, *parameters in heads)
        # The budget cuts the widest shard's rows into several chunks, and so those of every rank.
        options = {"metric": next(metrics), "reduction": reduction, "weights": torch.tensor([0.0, 2.0])}
        sharding = {"group": world(), "scratch_bytes": 100_000}
        actual = run_divergence(CPU, own, heads[1] if other_is_whole else own_other, MASK, **sharding, **options)
        expected = run_divergence(CPU, *heads, MASK, **options)
        assert_same_on_all_ranks([x.tolist() for x in actual[:2]])
        for got, wanted in zip(actual[:2], expected[:2], strict=True):
            assert_close(got, wanted, 1e-5)
        for got, wanted in zip(actual[2:], expected[2:], strict=True):
            torch.testing.assert_close(got, wanted.split(sizes)[rank], rtol=0, atol=1e-5 * wanted.abs().max().item())


def check_a_divergence_of_dtensors_gives_the_unsharded_result(rank, size):
    mesh, heads = init_device_mesh("cpu", (size,)), make_heads((2, 6), 37)
    options = {"metric": "reverse_kl", "reduction": "token-mean"}
    expected = run_divergence(CPU, *heads, MASK, **options)
    plain, as_by_fsdp2, tensor_parallel = [None] * 3, [None, Shard(0), Shard(0)], [Replicate(), Shard(0), Shard(0)]
    for layouts in itertools.product((plain, as_by_fsdp2, tensor_parallel), repeat=2):
        placed = (
            [x if p is None else distribute_tensor(x, mesh, [p]) for x, p in zip(head, layout, strict=True)]
            for head, layout in zip(heads, layouts, strict=True)
        )
        actual = run_divergence(CPU, *placed, MASK, **options)
        for got, wanted, placement in zip(actual, expected, (None, *layouts[0]), strict=True):
            assert_close(got if placement is None else got.full_tensor(), wanted, 1e-5)


def check_shards_of_a_divergence_that_disagree_are_an_error_on_every_rank(rank, size):
    hidden, weight = torch.ones(3, 4), torch.ones(2, 4)
    shared = {"hidden": hidden, "weight": weight, "other_hidden": hidden, "other_weight": weight, "metric": "kl"}
    mistakes = {
        "metric.* must be the same": {"metric": "tv"},
        "mask.* must be the same": {"mask": torch.tensor([1, 0, 1])},
        "weights.* must be the same": {"weights": torch.tensor([1.0, 0, 1])},
        "logit_scale.* must be the same": {"other_logit_scale": 2},
        f"weight has {2 * size} tokens and other_weight has {2 * size + 1}": {"other_weight": torch.ones(3, 4)},
    }
    for message, changes in mistakes.items():
        with pytest.raises(ValueError, match=message):
            rk.linear_divergence(**shared | (changes if rank == 1 else {}), group=world())
    with pytest.raises(ValueError, match="other_weight must be sharded as weight is"):
        rk.linear_divergence(**shared | {"other_weight": torch.ones({0: 1, 1: 3}.get(rank, 2), 4)}, group=world())
