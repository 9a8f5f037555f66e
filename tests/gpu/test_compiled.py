"""The ops between Inductor's own GPU kernels."""

import pytest
import torch

import rlkernels as rk
from tests.support.steps import make_inputs
from tests.support.vocab import assert_near, leaf, with_gradients


def two_losses(hidden, weight, ids, mask, advantages, value):
    options = {"temperature": 1 + value}
    scores = rk.linear_logprobs(hidden, weight, ids, mask, **options).logprobs
    from_logits = rk.token_logprobs(hidden @ weight.T, ids, mask, inplace_backward=True, **options).logprobs
    old, objective = torch.full_like(scores, -6), rk.CISPO(1 + value)
    return [rk.policy_loss(x, old, advantages, mask, objective=objective).loss * 2 for x in (scores, from_logits)]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_schedule_is_followed_with_and_without_cuda_graphs(gpu, mode):
    torch.compiler.reset()
    compiled = torch.compile(two_losses, mode=mode, fullgraph=True, dynamic=True)
    # A CUDA graph is warmed up, recorded and then replayed.
    for seed, value in enumerate((0.1, 0.2, 0.3, 0.4)):
        torch.compiler.cudagraph_mark_step_begin()
        x = make_inputs(gpu, seed=seed)
        head = [leaf(tensor.float(), gpu) for tensor in (x.hidden, x.weight)]
        inputs = *head, x.ids, x.mask, x.advantages, value
        assert_near(*(with_gradients(function(*inputs), head) for function in (compiled, two_losses)))
