"""A head and the PPO loss, forward and backward: the batch, the rivals and the floor that its benchmarks share."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import rlkernels as rk
from benchmarks.harness.contest import NEEDS_GPU, Case, Contender, assert_near, ours, rival
from benchmarks.harness.machine import DEVICE, ON_GPU, seconds_of
from benchmarks.logprob_formulas import cross_entropy, one_exp_logprobs
from benchmarks.loss_formulas import clipped
from rlkernels.ops.head.head import CPU_SCRATCH_BYTES

N_SEQUENCES = 8
PRODUCTS = "floor: the bare products"
_TILE_WIDTHS = (8192, 32768, 1 << 18) if ON_GPU else (512, 2048, 8192)
_TRIALS = 3


class Batch(NamedTuple):
    ids: Tensor
    mask: Tensor
    old_logprobs: Tensor
    advantages: Tensor

    @property
    def has_gradient(self) -> Tensor:
        return self.mask & (self.advantages[:, None] != 0)


def one_op(hidden, weight, batch):
    tokens = batch.ids, batch.old_logprobs, batch.advantages, batch.mask
    return rk.linear_policy_loss(hidden, weight, *tokens, objective=rk.PPO()).loss


def two_ops(hidden, weight, batch):
    logprobs = rk.linear_logprobs(hidden, weight, batch.ids, batch.mask).logprobs
    return rk.policy_loss(logprobs, batch.old_logprobs, batch.advantages, batch.mask, objective=rk.PPO()).loss


def with_backward(loss):
    """The weight is frozen unless it requires a gradient."""

    def step(hidden, weight, batch):
        hidden = hidden.detach().requires_grad_()
        value = loss(hidden, weight, batch)
        return value, *torch.autograd.grad(value, [hidden, weight] if weight.requires_grad else [hidden])

    return step


def on_live_rows(head):
    """A rival that can be is handed the live rows alone, which spares it the padding as well."""

    def loss(hidden, weight, batch):
        live = batch.mask.nonzero(as_tuple=True)
        logprobs = head(hidden[live], weight, batch.ids[live])
        return clipped((logprobs - batch.old_logprobs[live]).exp(), batch.advantages[live[0]])[0].mean()

    return with_backward(loss)


def plain(hidden, weight, ids):
    return cross_entropy(hidden @ weight.T, ids)


def load_compiled():
    graph = torch.compile(lambda hidden, weight, ids: one_exp_logprobs(hidden @ weight.T, ids), fullgraph=True)

    def head(hidden, weight, ids):
        for tensor in (hidden, ids):
            torch._dynamo.mark_dynamic(tensor, 0)
        return graph(hidden, weight, ids)

    return on_live_rows(head)


def load_trl():
    """On a GPU its tiles go through Triton kernels."""
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

    options = 1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, (), None, None
    return on_live_rows(
        lambda hidden, weight, ids: ChunkedLogProbFunction.apply(hidden, weight, None, ids, *options)[0]
    )


def load_verl():
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    head = FusedLinearForPPO()
    return on_live_rows(lambda *inputs: head(*inputs)[0])


def load_verl_triton():
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    return on_live_rows(lambda *inputs: linear_cross_entropy(*inputs, 1.0, "none", None)[0])


def load_liger():
    """One chunk for the whole batch: its default of one a sequence passes over the weight's gradient eight times.

    `compiled` would cover only the arithmetic on one number a token.
    """
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    grpo = LigerFusedLinearGRPOLoss(0.0, compiled=False, use_ref_model=False, chunk_size=N_SEQUENCES, loss_type="bnpo")

    def loss(hidden, weight, batch):
        return grpo(hidden, weight, batch.ids, batch.mask, batch.advantages, old_per_token_logps=batch.old_logprobs)[0]

    return with_backward(loss)


def make_inputs(dtype_name, length, width, vocab_size, *, ragged, frozen=False):
    """Ragged: lengths from a quarter to the whole, and a quarter of the sequences with zero advantage."""
    torch.manual_seed(1)
    dtype, bound = getattr(torch, dtype_name), 3 / width**0.5
    with DEVICE:
        weight = torch.empty(vocab_size, width).uniform_(-bound, bound).to(dtype)
        hidden = torch.randn(N_SEQUENCES, length, width).to(dtype)
        ids = torch.randint(vocab_size, (N_SEQUENCES, length))
        lengths = torch.linspace(length / 4 if ragged else length, length, N_SEQUENCES).round()
        advantages = torch.tensor([1, -1, 0, 0.5, -0.5, 0, 2, -2] if ragged else [1, -1, 3, 0.5, -0.5, -3, 2, -2])
        mask = torch.arange(length) < lengths[:, None]
    old_logprobs = rk.linear_logprobs(hidden, weight, ids, mask).logprobs  # so PPO clips no token
    return hidden, weight.requires_grad_(not frozen), Batch(ids, mask, old_logprobs, advantages)


def rivals(weight, batch):
    """By name."""
    n_logits, chunked = int(batch.mask.sum()) * len(weight), 14 * weight.numel()
    contenders = [
        Contender("compiled", load_compiled, needs_bytes=weight.itemsize * n_logits),
        rival("eager", on_live_rows(plain), needs_bytes=12 * n_logits),
        Contender("TRL", load_trl, needs_bytes=chunked),
        Contender("verl", load_verl, needs_bytes=chunked),
        Contender("verl, Triton", load_verl_triton, skip=NEEDS_GPU),
        Contender("Liger", load_liger, needs_bytes=chunked),
    ]
    return {contender.name: contender for contender in contenders}


def product_forms(live, rows, weight):
    """A function for each product: the logits of `live`, and the gradients from `rows`, if there are any.

    They write to memory that is already mapped. Each takes the tile width and the layout that are fastest for it alone,
    so no one choice can beat them.
    """
    matrix = weight.detach()
    widths = {min(width, len(matrix)) for width in _TILE_WIDTHS}
    logits = matrix.new_empty(len(live) * max(widths)).normal_()  # a GPU multiplies zeros faster
    out = matrix.new_zeros(max(len(live), matrix.shape[1]) * max(*widths, matrix.shape[1]))

    def gradient(tile):
        return logits[: len(rows) * len(tile)].view(len(rows), len(tile))

    def multiply(operands, width, transposed, n_columns=None):
        for tile in matrix[:n_columns].split(width):
            left, right = operands(tile)
            left, right = (right.T, left.T) if transposed else (left, right)
            torch.mm(left, right, out=out[: len(left) * right.shape[1]].view(len(left), -1))

    def seconds_a_column(form):
        n_columns = min(max(form.args[1], 2048), len(matrix))
        return seconds_of(partial(form, n_columns)) / n_columns

    def fastest_form(operands):
        forms = [partial(multiply, operands, width, transposed) for width in widths for transposed in (False, True)]
        return min(forms * _TRIALS, key=seconds_a_column)  # in rotation, so that no slow spell decides

    products = [lambda tile: (live, tile.T)]
    products += [lambda tile: (gradient(tile), tile)] if len(rows) else []
    products += [lambda tile: (gradient(tile).T, rows)] if len(rows) and weight.requires_grad else []
    return [*map(fastest_form, products)]


def bare_products(hidden, weight, batch):
    def load():
        forms = product_forms(hidden[batch.mask], hidden[batch.has_gradient], weight)
        return lambda given, *_: [form() for form in forms if given is hidden]  # they need no warm-up

    return Contender(PRODUCTS, load, "floor")


def head_case(hidden, weight, batch, *, own=None, against=None):
    """`own` are our contenders, by default `linear_policy_loss`, and `against` names the rivals, by default all."""

    def digest(outputs):
        loss, of_hidden, *of_weight = outputs
        samples = (part for whole in of_weight for part in (whole[batch.ids[:, 0]], whole[::97].clone()))
        return loss.detach(), of_hidden, *samples

    def check(theirs, expected):
        # On a GPU, Triton multiplies float32 in TF32.
        tolerance = 2e-2 if weight.dtype is torch.bfloat16 or ON_GPU else 1e-3
        # The loss is a mean of terms near ±1 that almost cancel, so its own size is no scale for its error.
        assert abs(theirs[0] - expected[0]) <= tolerance / 4, f"loss {theirs[0]:.4g} for {expected[0]:.4g}"
        for gradient, our_gradient in zip(theirs[1:], expected[1:], strict=True):
            assert_near(gradient, our_gradient, tolerance)
        assert torch.equal(theirs[1].any(-1), batch.has_gradient), "other rows have a gradient than the floor assumes"

    others = rivals(weight, batch)
    scratch = min(others["compiled"].needs_bytes, CPU_SCRATCH_BYTES)
    return Case(
        (hidden, weight, batch),
        [
            *(replace(contender, needs_bytes=scratch) for contender in own or [ours(with_backward(one_op))]),
            *(others[name] for name in against or others),
            bare_products(hidden, weight, batch),
        ],
        check,
        digest,
        small_inputs=(hidden[:, :2], weight, Batch(*(part[:, :2] for part in batch[:3]), batch.advantages)),
        fresh_memory=True,
        output_bytes=hidden.nbytes + weight.nbytes * weight.requires_grad,
    )
