"""Forks a process whose OpenMP workers have run, and calls the ops in the child. Run by test_concurrency.py."""

import multiprocessing
from types import SimpleNamespace

import torch

import rlkernels as rk
from tests.release.every_op import make_inputs, run_every_op
from tests.support.tokens import assert_same_bits

# tests.support.targets would load the C++ module, which `import rlkernels` must do by itself.
CPU = SimpleNamespace(backend="cpu", device="cpu")


def in_a_child(action):
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join(timeout=60)
    if child.is_alive():
        child.kill()
        raise TimeoutError(f"{action.__name__} hangs after a fork")
    assert child.exitcode == 0


def main():
    torch.set_num_threads(2)
    inputs = make_inputs(seed=0)
    (new, *rest), (logits, token_ids), _, (top, old_top, _, _) = inputs

    def kernels():
        """With two threads. Torch's own large ops would hang here, so there are none."""
        leaves = new.detach().requires_grad_(), logits.detach().requires_grad_()
        loss, stats = rk.policy_loss(leaves[0], *rest, objective=rk.DPPO(), backend="cpu")
        logprobs = rk.token_logprobs(leaves[1], token_ids, backend="cpu").logprobs
        gradients = torch.autograd.grad([loss, logprobs.sum()], leaves)
        mask, drift = rk.dppo_mask(new, *rest, backend="cpu"), rk.drift_stats(new, *rest, backend="cpu")
        divergence = rk.topk_divergence(top, old_top, backend="cpu")
        return [loss, stats.to_dict(), logprobs, *gradients, mask, drift.to_dict(), divergence]

    in_a_child(kernels)  # so far only torch has used the workers
    expected = kernels()

    def same_kernels():
        actual = kernels()
        torch.set_num_threads(1)
        assert_same_bits(actual, expected)

    in_a_child(same_kernels)

    torch.set_num_threads(1)
    expected_of_all = run_every_op(CPU, inputs)
    torch.set_num_threads(2)

    def every_op_as_in_a_data_loader():
        torch.set_num_threads(1)
        assert_same_bits(run_every_op(CPU, inputs), expected_of_all)

    in_a_child(every_op_as_in_a_data_loader)
    assert_same_bits(kernels(), expected)


if __name__ == "__main__":
    main()
