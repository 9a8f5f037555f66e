"""The kernels that this machine can run, and a quick measure of their speed. The careful one is in benchmarks/."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from rlkernels import backends
from rlkernels.audit.batches import generated_batch
from rlkernels.objectives import DPPO
from rlkernels.ops.tokens.policy_loss import policy_loss
from rlkernels.recording.batches import Batch

SPEED_SHAPE = (64, 4096)
_ROUNDS = 20


class Target(NamedTuple):
    backend: str
    instruction_set: str  # or the GPU's name, or "interpreter"
    device: torch.device

    @property
    def interpreted(self) -> bool:
        return self.instruction_set == "interpreter"

    @contextmanager
    def active(self) -> Iterator[None]:
        """Meanwhile every op that names no backend runs here, or raises."""
        settings = {"RLKERNELS_BACKEND": self.backend}
        if self.backend == "cpu":
            settings["RLKERNELS_CPU_ISA"] = self.instruction_set
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings:
                del os.environ[name]
            os.environ.update(before)


REFERENCE = Target("reference", "torch", torch.device("cpu"))


def find_targets() -> tuple[list[Target], dict[str, str]]:
    """The targets, and for each backend without one the reason."""
    targets, missing = [], {}
    try:
        backends.load("cpu")
        from rlkernels.backends.cpu import INSTRUCTION_SETS

        targets += [Target("cpu", name, torch.device("cpu")) for name in INSTRUCTION_SETS]
    except ImportError as error:
        missing["cpu"] = str(error)

    if not torch.cuda.is_available() and "TRITON_INTERPRET" not in os.environ:
        missing["triton"] = "no GPU; TRITON_INTERPRET=1 audits the kernels in Triton's interpreter"
        return targets, missing
    try:
        if backends.triton_is_interpreted():
            return [*targets, Target("triton", "interpreter", torch.device("cpu"))], missing
    except ImportError as error:
        return targets, missing | {"triton": str(error)}
    # One card of each model.
    cards = {torch.cuda.get_device_name(index): index for index in reversed(range(torch.cuda.device_count()))}
    targets += [Target("triton", name, torch.device("cuda", index)) for name, index in cards.items()]
    return targets, missing if cards else missing | {"triton": "no GPU"}


def _plain_dppo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    with torch.no_grad():
        weight = (logprobs - old_logprobs).clamp(-20, 20).exp().clamp(max=10)
        drift = logprobs.exp() - old_logprobs.exp()
        keep = mask & torch.where(advantages > 0, drift <= 0.15, drift >= -0.15)
    return (-advantages * weight * keep * logprobs).sum() / mask.sum()


def speedup(target: Target) -> float:
    """Of the DPPO loss over plain torch: forward plus backward, the best of a few rounds each."""
    batch = Batch(*(tensor.to(target.device) for tensor in generated_batch(*SPEED_SHAPE)))
    batch.logprobs.requires_grad_()

    def fused(*tensors: Tensor) -> Tensor:
        return policy_loss(*tensors, objective=DPPO(), backend=target.backend).loss

    def seconds(loss: Callable[..., Tensor]) -> float:
        start = time.perf_counter()
        torch.autograd.grad(loss(*batch), batch.logprobs)
        if target.device.type == "cuda":
            torch.cuda.synchronize(target.device)
        return time.perf_counter() - start

    with torch.enable_grad():
        plain, ours = (min(seconds(loss) for _ in range(_ROUNDS)) for loss in (_plain_dppo, fused))
    return plain / ours
