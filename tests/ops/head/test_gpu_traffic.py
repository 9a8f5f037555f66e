"""What the head asks of a GPU at the size of an 8B model, counted on meta tensors. docs/gpu.md quotes these counts.

Every row has a gradient. `gigabytes` is what is read and written beyond the bare products, and `share` is its time as a
part of theirs, on a model of an H100. The launches include torch's own.
"""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rlkernels as rk
from rlkernels import backends
from rlkernels.backends.interface import LossOutput
from rlkernels.backends.vocab_interface import empty
from rlkernels.ops.head import products

WIDTH, VOCAB_SIZE = 4096, 151_936
H100_BYTES, H100_FLOPS = 3.0e12, 750e12  # a second
aten = torch.ops.aten


class Card(TorchDispatchMode):
    """Stands in for the kernels and counts. `moved` is every byte beyond what bare bfloat16 products would move."""

    def __init__(self):
        super().__init__()
        self.flops = self.moved = self.launches = self.allocated = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket in (aten.mm, aten.addmm):
            out, adds = kwargs["out"], op.overloadpacket is aten.addmm
            self.flops += 2 * out.numel() * args[adds].shape[1]
            # What a sum reads and writes counts in full, less one bfloat16 result for each gradient.
            self.count(out.nbytes * (1 + bool(kwargs.get("beta", 1))) if adds else 0)
            return out
        result = op(*args, **kwargs)
        if op.overloadpacket in (aten.index_select, aten.index):
            self.count(2 * result.nbytes)
        elif op.overloadpacket is aten.index_copy_:
            self.count(2 * args[3].nbytes)
        elif not op.is_view and "empty" not in op.name():
            touched = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
            self.count(sum(x.nbytes for x in touched[op.overloadpacket in (aten.copy_, aten.zero_) :]))
        return result

    def count(self, n_bytes):
        self.moved, self.launches = self.moved + n_bytes, self.launches + 1

    def kernels(self):
        def allocate(shape, dtype, device):
            buffer = empty(shape, dtype, device)
            self.allocated += buffer.nbytes * (len(shape) == 1)  # gradients have more dimensions than scratch
            return buffer

        def policy_loss(tokens, spec, with_gradient):
            self.count(0), self.count(20 * tokens.logprobs.numel())
            like = tokens.logprobs
            return LossOutput(like.new_empty(()), torch.empty_like(like), like.new_empty(()), like.new_empty(10))

        return SimpleNamespace(
            empty=allocate,
            policy_loss=policy_loss,
            scan_logits=lambda tile, *_: self.count(tile.logits.nbytes),
            merge_partials=lambda partials, *_: self.count(partials.nbytes),
            logits_gradient=lambda tile, *_: self.count(2 * tile.logits.nbytes),
            divergence_sums=lambda policy, *_: self.count(2 * policy.logits.nbytes),
            divergence_gradient=lambda policy, *rest: self.count(2 * policy.logits.nbytes + rest[-1].nbytes),
        )


def count(step, n_rows, monkeypatch):
    card = Card()
    monkeypatch.setattr(backends, "select", lambda *_: card.kernels())
    monkeypatch.setattr(products, "has_float32_output", lambda _: True)
    monkeypatch.setattr(products, "FULL_OUT_DTYPE", True)
    with torch.device("meta"):
        leaves = [torch.empty(n, WIDTH, dtype=torch.bfloat16, requires_grad=True) for n in (n_rows, VOCAB_SIZE)]
        ids, values = torch.empty(n_rows, dtype=torch.int64), torch.empty(n_rows)
    with card:
        torch.autograd.grad(step(*leaves, ids, values), leaves)
    moved = card.moved - sum(leaf.nbytes for leaf in leaves)
    counts = SimpleNamespace(
        products=card.flops / (2 * n_rows * WIDTH * VOCAB_SIZE),
        gigabytes=moved / 1e9,
        share=(moved / H100_BYTES) / (card.flops / H100_FLOPS),
        launches=card.launches,
        allocated=card.allocated,
    )
    print(n_rows, counts)
    return counts


@pytest.mark.parametrize("n_rows", [8192, 32_768])
def test_the_loss_takes_three_products_and_little_else(n_rows, monkeypatch):
    def step(hidden, weight, ids, values):
        return rk.linear_policy_loss(hidden, weight, ids, values, values, objective=rk.PPO(), sync_free=True).loss

    counts = count(step, n_rows, monkeypatch)
    assert counts.products == 3 and counts.share < 0.15 and counts.allocated < 2e9


@pytest.mark.parametrize("n_rows", [8192, 32_768])
def test_the_logprobs_take_four_products_and_little_else(n_rows, monkeypatch):
    def step(hidden, weight, ids, values):
        return rk.linear_logprobs(hidden, weight, ids, sync_free=True).logprobs.sum()

    counts = count(step, n_rows, monkeypatch)
    assert counts.products == 4 and counts.share < 0.15 and counts.launches < 150 * n_rows / 8192


@pytest.mark.parametrize(("logits_dtype", "most"), [(None, 0.5), (torch.bfloat16, 0.25)], ids=str)
def test_the_divergence_takes_four_products(logits_dtype, most, monkeypatch):
    def step(hidden, weight, ids, values):
        options = {"metric": "reverse_kl", "reduction": "token-mean", "logits_dtype": logits_dtype, "sync_free": True}
        return rk.linear_divergence(hidden, weight, hidden, weight, **options)

    counts = count(step, 8192, monkeypatch)
    assert counts.products == 4 and counts.share < most and counts.allocated < 2e9
