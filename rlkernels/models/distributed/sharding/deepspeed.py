"""DeepSpeed, which reduces in every backward. Stage 3 also gathers the weights of each module as it runs."""

import functools
import importlib.metadata
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from packaging.version import Version
from torch import Tensor, nn

from rlkernels.models.distributed.sharding.base import Sharding
from rlkernels.ops.distributed.collectives import Group

COUNTERS = "ds_grads_remaining", "applied_pre_backward_ref_cnt"  # on each module, of the backward hooks to come
_ADDS_UP_BACKWARDS = Version("0.20.4")  # the oldest that is tested
_Event = tuple[int, bool]  # a module's index, and whether its forward starts or ends
# Modules do not run in the order of their definition, so only a complete forward can tell what a failed one owes.
_last_forward: WeakKeyDictionary[nn.Module, list[_Event]] = WeakKeyDictionary()


class DeepSpeed(Sharding):
    def __init__(self, model: nn.Module, engine: Any) -> None:
        super().__init__(model)
        self._engine = engine
        self._hooked = [module for module in model.modules() if "ds_id" in vars(module)]
        self.frees_weights = bool(self._hooked)

    def groups(self) -> "list[Group | None]":
        if self._engine is not None:
            return [self._engine.seq_data_parallel_group]
        return [vars(weight).get("ds_process_group") for weight in self.model.parameters()]

    @contextmanager
    def completing_forward(self) -> Iterator[None]:
        events: list[_Event] = []
        try:
            with ExitStack() as hooks:
                for index, module in enumerate(self._hooked):
                    hooks.enter_context(module.register_forward_pre_hook(functools.partial(_note, events, index, True)))
                    hooks.enter_context(module.register_forward_hook(functools.partial(_note, events, index, False)))
                yield
        except Exception:
            if self._hooked and events[-1:] != [(0, False)]:
                self._catch_up(events)
            raise
        _last_forward[self.model] = events

    def _catch_up(self, events: list[_Event]) -> None:
        """Runs DeepSpeed's hooks, on no tensors, for the rest of the modules."""
        complete = _last_forward.get(self.model)
        if complete is None or complete[: len(events)] != events:
            self.is_out_of_step = True
            return
        for index, starts in complete[len(events) :]:
            module = self._hooked[index]
            hooks, arguments = (module._forward_pre_hooks, [()]) if starts else (module._forward_hooks, [(), ()])
            for hook in hooks.values():
                if getattr(hook, "__module__", "").startswith("deepspeed."):
                    hook(module, *arguments)

    def set_aside(self) -> Callable[[], None]:
        """A module's weights are released when this count reaches 0 in the backward. Each forward starts it anew."""
        counts = [(module, vars(module).get("ds_grads_remaining", 0)) for module in self._hooked]

        def resume() -> None:
            for module, count in counts:
                vars(module)["ds_grads_remaining"] = count

        return resume

    def abandon(self) -> None:
        for module in self._hooked:
            vars(module).update(dict.fromkeys(COUNTERS, 0))

    def backward(self, loss: Tensor) -> None:
        """The engine scales what passes through the model's logits, and the gradient of a fused head does not."""
        if self._engine is not None and drops_earlier_backwards(self._engine):
            raise RuntimeError(
                f"ZeRO stages 1 and 2 need DeepSpeed {_ADDS_UP_BACKWARDS} or later, since an older one can keep only "
                "the last of a step's backwards"
            )
        (Tensor.backward if self._engine is None else self._engine.backward)(loss)


def drops_earlier_backwards(engine: Any) -> bool:
    """Whether it may, when a step has more backwards than its `gradient_accumulation_steps`."""
    return (
        engine.zero_optimization_stage() in (1, 2)
        and Version(importlib.metadata.version("deepspeed")) < _ADDS_UP_BACKWARDS
    )


@torch.compiler.disable
def _note(events: list[_Event], index: int, starts: bool, *_: Any) -> None:
    events.append((index, starts))
