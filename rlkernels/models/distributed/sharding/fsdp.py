"""Both versions of FSDP, which gather the weights of one unit at a time."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from rlkernels.models import wrappers
from rlkernels.models.distributed.sharding.base import Sharding
from rlkernels.ops.arguments import is_dtensor
from rlkernels.ops.distributed.collectives import Group


class _InUnits(Sharding, ABC):
    def __init__(self, model: nn.Module, units: list[Any]) -> None:
        super().__init__(model)
        self._units, self.frees_weights = units, bool(units)

    @contextmanager
    def completing_forward(self) -> Iterator[None]:
        """Ranks that all raise at one place make the same gathers here, so they stay in step too."""
        entered: list[nn.Module] = []
        with ExitStack() as hooks:
            for unit in self._units:
                hooks.enter_context(self._inside(unit).register_forward_pre_hook(functools.partial(_note, entered)))
            try:
                yield
            except Exception:
                self._catch_up(entered)
                raise

    def _catch_up(self, entered: list[nn.Module]) -> None:
        inner = wrappers.causal_lm(self.model)
        on_text = {*inner.get_decoder().modules(), inner.get_output_embeddings()}
        is_in_tower = bool(entered) and on_text.isdisjoint(entered[-1].modules())  # as that for images
        done = {self._state(unit) for unit in self._units if self._inside(unit) in entered}
        for unit in self._units:
            if self._state(unit) not in done and (is_in_tower or not on_text.isdisjoint(unit.modules())):
                done.add(self._state(unit))
                self._enter(unit)
                if not self._state(unit)._is_root:
                    self._leave(unit)
        for unit in reversed(self._units):
            if self._is_in_forward(unit):
                self._leave(unit)

    @abstractmethod
    def _inside(self, unit: Any) -> nn.Module:
        """The module whose pre-hooks run once the unit is gathered."""

    @abstractmethod
    def _state(self, unit: Any) -> Any: ...

    @abstractmethod
    def _is_in_forward(self, unit: Any) -> bool: ...

    @abstractmethod
    def _enter(self, unit: Any) -> None: ...

    @abstractmethod
    def _leave(self, unit: Any) -> None: ...


@torch.compiler.disable
def _note(entered: list[nn.Module], module: nn.Module, _inputs: Any) -> None:
    entered.append(module)


class FSDP2(_InUnits):
    """Also any other use of DTensors, which has no units. Its hooks are part of each graph."""

    def groups(self) -> "list[Group | None]":
        # Between calls a unit's weights may be gathered, which hides their mesh.
        sharded = [each.sharded_param for unit in self._units for each in self._parameters(unit)[:1]]
        weights: list[Any] = [*sharded, *self.model.parameters()]
        meshes = dict.fromkeys(weight.device_mesh for weight in weights if is_dtensor(weight))
        return [group for mesh in meshes for group in mesh.get_all_groups()]

    def abandon(self) -> None:
        """`zero_grad` sees neither a gradient that awaits its reduction, nor the shard of a gathered weight."""
        roots = [state for state in map(self._state, self._units) if state._is_root]
        if broken_off := [root for root in roots if root._state_ctx.post_backward_final_callback_queued]:
            for each in (each for unit in self._units for each in self._parameters(unit)):
                each.unsharded_accumulated_grad = None
                if hasattr(each, "_unsharded_param"):
                    each.unsharded_param.grad = None
            for root in broken_off:
                root._root_post_backward_final_callback()
        for unit in self._units:
            unit.reshard()

    def _parameters(self, unit: Any) -> list[Any]:
        state = self._state(unit)
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        return [each for group in groups if group is not None for each in group.fsdp_params]

    def _inside(self, unit: Any) -> nn.Module:
        return unit

    def _state(self, unit: Any) -> Any:
        return unit._get_fsdp_state()

    def _is_in_forward(self, unit: Any) -> bool:
        return self._state(unit)._training_state.name == "FORWARD"

    def _enter(self, unit: Any) -> None:
        self._state(unit)._pre_forward(unit, (None,), {})

    def _leave(self, unit: Any) -> None:
        self._state(unit)._modules_to_run_forward.clear()
        self._state(unit)._post_forward(unit, None, None)


class FSDP1(_InUnits):
    """It keeps one hook on each unit's flat parameter, which a forward arms and the next backward takes off."""

    def __init__(self, model: nn.Module, units: list[Any]) -> None:
        from torch.distributed.fsdp import _runtime_utils

        super().__init__(model, units)
        self._runtime: Any = _runtime_utils

    def groups(self) -> "list[Group | None]":
        return [self._units[0].process_group, vars(self._units[0]).get("_inter_node_pg")]

    def set_aside(self) -> Callable[[], None]:
        """The hook must go back on the same node: under mixed precision each forward has its own."""
        order = self._units[0]._exec_order_data
        handles = list(dict.fromkeys(reversed(order.handles_post_forward_order)))[::-1]
        resumes = [self._set_unit_aside(unit) for unit in self._units if unit._handle]
        order.handles_post_forward_order.clear()

        def resume() -> None:
            for each in resumes:
                each()
            for handle in handles:  # by which the backward prefetches
                order.record_post_forward(handle)

        return resume

    def _set_unit_aside(self, unit: Any) -> Callable[[], None]:
        handle, flat = unit._handle, unit._handle.flat_param
        armed = vars(flat).pop("_post_backward_hook_state", None)
        if armed and flat.requires_grad:
            armed[1].remove()
        needs_gather, views = handle._needs_pre_backward_unshard, flat._tensors and list(flat._tensors)
        handle._post_forward_index = None

        def resume() -> None:
            # A checkpointed layer runs again on the views of the weights that its own forward had.
            handle._needs_pre_backward_unshard, flat._tensors = needs_gather, views
            if armed and flat.requires_grad:
                hook = functools.partial(self._runtime._post_backward_hook, unit, handle)
                flat._post_backward_hook_state = armed[0], armed[0].register_hook(hook)
            elif armed:
                flat._post_backward_hook_state = armed

        return resume

    def abandon(self) -> None:
        for unit in self._units:
            if unit._is_root and getattr(unit, "_post_backward_callback_queued", False):
                self._runtime._post_backward_final_callback(unit, unit)
        self.set_aside()

    def _inside(self, unit: Any) -> nn.Module:
        return unit.module

    def _state(self, unit: Any) -> Any:
        return unit

    def _is_in_forward(self, unit: Any) -> bool:
        return unit.training_state.name == "FORWARD_BACKWARD"

    def _enter(self, unit: Any) -> None:
        self._runtime._root_pre_forward(unit, unit, (None,), {})
        self._runtime._pre_forward(unit, unit._handle, self._runtime._pre_forward_unshard, unit.module, (), {})

    def _leave(self, unit: Any) -> None:
        self._runtime._post_forward(unit, unit._handle, self._runtime._post_forward_reshard, unit, None, None)
