"""Counts the collectives and bytes of each call with a group, as torch's dispatcher sees them."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rlkernels as rk
from tests.ops.distributed.common import world
from tests.support.tokens import make_batch

# The name of each collective, and which of its arguments is this rank's input.
COLLECTIVES = {
    "allgather_": ("all-gather", 1),
    "allreduce_": ("all-reduce", 0),
    "all_gather_into_tensor": ("all-gather", 0),
    "reduce_scatter_tensor": ("reduce-scatter", 0),
}
NOT_COLLECTIVES = ("wait_tensor", "_wrap_tensor_autograd")


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in op.namespace and op._opname not in NOT_COLLECTIVES:
            name, position = COLLECTIVES[op._opname]
            (message,) = tree_leaves(arguments[position])
            # NCCL takes only contiguous tensors, and not every dtype that gloo does.
            assert message.is_contiguous()
            assert message.dtype in (torch.int64, torch.float64, torch.float32)
            self.sent.append((name, message.nbytes))
        return op(*arguments, **(keywords or {}))


def counted(function, *arguments, **options):
    with Traffic() as traffic:
        result = function(*arguments, **options)
    return result, traffic.sent


def check_traffic_of_the_statistics_does_not_grow_with_the_tokens(rank, size):
    for length in (1, 20_000):
        new, *others = make_batch((1 + rank, length))
        for dtype, n_passes in ((torch.float32, 4), (torch.float64, 8)):
            for quantiles in ((0.5,), (0.5, 0.9, 0.99), ()):
                accumulator = rk.DriftAccumulator(quantiles=quantiles)
                assert counted(accumulator.update, new.to(dtype), *others[:2])[1] == []
                assert counted(accumulator.compute)[1] == []
                histograms = [("all-reduce", 4096 * len(quantiles))] * (n_passes if quantiles else 0)
                assert counted(accumulator.compute, world())[1] == [("all-gather", 160), *histograms]
        stats = [rk.policy_loss(new, *others, objective=rk.PPO()).stats] * 3
        assert counted(rk.merge_loss_stats, stats, group=world())[1] == [("all-gather", 96)]
        assert counted(rk.global_normalizer, [others[2]] * 3, group=world())[1] == [("all-gather", 24)]


def check_traffic_of_a_sharded_vocabulary_does_not_grow_with_it(rank, size):
    for n_tokens, n_extra, width, vocab in ((5, 0, 8, 3), (5, 0, 8, 5000), (70, 4, 24, 3)):
        ids = torch.zeros(n_tokens, dtype=torch.int64)
        options = {"extra_ids": ids[:, None].expand(-1, n_extra), "entropy": True, "group": world()}
        partials = ("all-gather", 8 * n_tokens * (4 + n_extra))

        scores, sent = counted(rk.token_logprobs, torch.ones(n_tokens, vocab, requires_grad=True), ids, **options)
        assert sent == [("all-gather", 48), partials]
        assert counted(scores.logprobs.sum().backward)[1] == []

        for trains_hidden in (True, False):
            hidden = torch.ones(n_tokens, width, dtype=torch.bfloat16, requires_grad=trains_hidden)
            weight = torch.ones(vocab, width, dtype=torch.bfloat16, requires_grad=True)
            scores, sent = counted(rk.linear_logprobs, hidden, weight, ids, **options)
            assert sent == [("all-gather", 56), partials]
            assert counted(scores.logprobs.sum().backward)[1] == [("all-reduce", 4 * n_tokens * width)] * trains_hidden

            tokens = ids, None, torch.ones(n_tokens)
            result, sent = counted(rk.linear_policy_loss, hidden, weight, *tokens, objective=rk.Reinforce(), **options)
            assert sent == [("all-gather", 72), partials] + [("all-reduce", 4 * n_tokens * width)] * trains_hidden
            assert counted(result.loss.backward)[1] == []


def check_traffic_of_dtensors(rank, size):
    n_tokens, width, vocab = 5, 8, 600
    mesh, ids = init_device_mesh("cpu", (size,)), torch.zeros(n_tokens, dtype=torch.int64)
    weight = distribute_tensor(torch.ones(vocab, width), mesh, [Shard(0)]).requires_grad_()
    hidden = torch.ones(n_tokens, width, requires_grad=True)

    scores, sent = counted(rk.linear_logprobs, hidden, weight, ids)
    assert sent == [("all-gather", 4 * vocab * width // size)]
    assert counted(scores.logprobs.sum().backward)[1] == [("reduce-scatter", 4 * vocab * width)]

    replicated = distribute_tensor(hidden.detach(), mesh, [Replicate()]).requires_grad_()
    for states, group in ((hidden, world()), (replicated, None)):
        scores, sent = counted(rk.linear_logprobs, states, weight, ids, group=group)
        assert sent == [("all-gather", 56), ("all-gather", 32 * n_tokens)]
        assert counted(scores.logprobs.sum().backward)[1] == [("all-reduce", 4 * n_tokens * width)]

    logits = distribute_tensor(torch.ones(n_tokens, vocab), mesh, [Shard(1)])
    assert counted(rk.token_logprobs, logits, ids)[1] == [("all-gather", 48), ("all-gather", 32 * n_tokens)]


def check_traffic_of_a_head_under_both_fsdp2_and_tensor_parallelism(rank, size):
    n_tokens, width, vocab, n_dp = 5, 8, 600, 2 if size == 4 else 1
    mesh = init_device_mesh("cpu", (n_dp, size // n_dp), mesh_dim_names=("dp", "tp"))
    head = parallelize_module(torch.nn.Linear(width, vocab, bias=False), mesh["tp"], ColwiseParallel())
    fully_shard(head, mesh=mesh["dp"])
    hidden, ids = torch.ones(n_tokens, width, requires_grad=True), torch.zeros(n_tokens, dtype=torch.int64)

    replicated = distribute_tensor(hidden.detach(), mesh["tp"], [Replicate()]).requires_grad_()
    own = 4 * vocab * width // size
    for states, group in ((hidden, mesh.get_group("tp")), (replicated, None)):
        scores, sent = counted(rk.linear_logprobs, states, head.weight, ids, group=group)
        assert sent[-2:] == [("all-gather", 56), ("all-gather", 32 * n_tokens)]
        if torch.__version__ < "2.11":
            continue  # its DTensor undoes FSDP2's sharding by way of the whole head
        assert sent[:-2] == [("all-gather", own)] * (n_dp > 1)
        sent = counted(scores.logprobs.sum().backward)[1]
        assert sent == [("all-reduce", 4 * n_tokens * width)] + [("reduce-scatter", own * n_dp)] * (n_dp > 1)
