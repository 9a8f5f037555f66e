"""Runs a second model beside the first, without a graph.

It makes each call of the first one's plan just before that one does. So both read the same rows, and nothing of the
second is kept beyond a call, except its trunks. The plan has the best layout that is exact for both.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from rlkernels.models import wrappers
from rlkernels.models.batch import Sequences
from rlkernels.models.dispatch import Partner, RunOptions, run_batch
from rlkernels.models.head import Head
from rlkernels.models.layouts import NO_LIMIT, Contradiction
from rlkernels.models.plan import Call
from rlkernels.models.readout import Readout, Targets
from rlkernels.models.run import Runner, Setup, Work

_Result = TypeVar("_Result")


class Other(NamedTuple):
    model: nn.Module
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # around whatever it runs

    @classmethod
    def of(cls, model: nn.Module, other: nn.Module | None) -> "Other":
        switch = _adapter_switch(model)
        if other is None:
            if switch is None:
                name = type(wrappers.causal_lm(model)).__name__
                raise ValueError(f"other=None stands for the model without its adapter, but this {name} has none")
            return cls(model, functools.partial(_without_adapter, model, switch))
        if not isinstance(other, nn.Module):
            raise TypeError(f"other must be a Transformers model, a wrapper of one or None; got {type(other).__name__}")
        if switch is not None and wrappers.causal_lm(other) is wrappers.causal_lm(model):
            raise ValueError("other has the same layers as model, adapter included; pass None to turn the adapter off")
        return cls(other)


class Follower:
    """The other model, on the calls of `leader`."""

    def __init__(self, other: Other, setup: Setup, leader: Runner) -> None:
        setup = setup._replace(layout=leader.setup.layout, width_multiple=leader.setup.width_multiple)
        self._context, self._leader = other.context, leader
        self._runner = Runner(setup, leader.batch, [call._replace(with_graph=False) for call in leader.calls])
        self._values: Tensor | None = None
        self._head: Head | None = None

    @property
    def work(self) -> Work:
        return self._runner.work

    def forward(self, call: Call) -> None:
        self._runner.changed_gradients = self._leader.changed_gradients
        try:
            with self._context():
                self._runner.forward(call._replace(with_graph=False), self._keep)
        except Contradiction as contradiction:
            raise _OfOther(contradiction, self._leader.changed_gradients) from None

    def beside(self, readout: Readout) -> Readout:
        """Its rows at the places of the leader's, on their device."""
        values, self._values, device = self._values, None, readout.values.device
        if values is None:  # a trunk in which no sequence ends has no rows, and may skip its head
            return readout
        self._head = self._head and self._head.mapped(lambda each: each.to(device))
        return Readout(values.to(device), self._head, readout.repeats)

    def release(self) -> None:
        self._runner.release()
        self._values = self._head = None

    def _keep(self, readout: Readout, _targets: Targets) -> tuple[()]:
        self._values = readout.values
        if self._head is None and readout.head is not None:
            is_freed = self._runner.setup.ranks.sharding.frees_weights
            self._head = readout.head.mapped(torch.clone if is_freed else torch.detach)
        return ()


class _OfOther(Exception):
    """Carries what the other model has contradicted past the leader, which would take it for its own."""


def run_pair(
    model: nn.Module,
    other: Other,
    batch: Sequences,
    options: RunOptions,
    run: Callable[[Runner, Follower], _Result],
) -> _Result:
    """`run_batch` for two models. `run` makes the leader's calls, and the follower's come of themselves."""

    def lead(setup: Setup, leader: Runner) -> _Result:
        follower = Follower(other, setup, leader)
        leader.before_forward = follower.forward
        try:
            return run(leader, follower)
        finally:
            leader.before_forward = None
            follower.release()

    def with_other_known(planned: Runner) -> _Result:
        as_other.close()
        try:
            beside_other = options._replace(partner=Partner(other.model, planned.setup.layout))
            return run_batch(model, batch, beside_other, functools.partial(lead, planned.setup))
        except _OfOther as carrier:
            contradiction, planned.changed_gradients = carrier.args
        as_other.enter_context(other.context())
        raise contradiction

    of_other = options._replace(with_graph=False, backward_between_calls=False, partner=Partner(model, NO_LIMIT.layout))
    with ExitStack() as as_other:
        as_other.enter_context(other.context())
        return run_batch(other.model, batch, of_other, with_other_known)


def _adapter_switch(model: nn.Module) -> Callable[[], AbstractContextManager[Any]] | None:
    """PEFT's for a model that it wraps, and Transformers' for one that has loaded an adapter itself."""
    peft_models: list[Any] = [each for each in wrappers.around(model) if hasattr(type(each), "disable_adapter")]
    if peft_models:
        return peft_models[0].disable_adapter
    inner = wrappers.causal_lm(model)
    return functools.partial(_loaded_adapter_off, inner) if inner._hf_peft_config_loaded else None


@contextmanager
def _loaded_adapter_off(causal_lm: Any) -> Iterator[None]:
    causal_lm.disable_adapters()
    try:
        yield
    finally:
        causal_lm.enable_adapters()


@contextmanager
def _without_adapter(model: nn.Module, switch: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """The switch also freezes weights, which a sharded model would remember, and then thaws even the frozen ones."""
    trainable = [(weight, weight.requires_grad) for weight in model.parameters() if weight.is_leaf]

    def restore() -> None:
        for weight, requires_grad in trainable:
            weight.requires_grad = requires_grad

    try:
        with switch():
            restore()
            yield
    finally:
        restore()
