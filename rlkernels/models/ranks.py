"""The ranks that a sharded model lies on. They gather its weights in each call, so all must make the same calls."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from rlkernels.models import wrappers
from rlkernels.models.layouts import Contradiction, Unsupported
from rlkernels.ops.arguments import is_dtensor
from rlkernels.ops.distributed.collectives import Group

_Value = TypeVar("_Value")


class Ranks(NamedTuple):
    """A model that is whole on this rank, as under DDP, has no groups, and then nothing here communicates."""

    groups: list[Group]  # one for each dimension of the sharding
    # FSDP1 and DeepSpeed arm their backward in a forward, and the next backward disarms it.
    keeps_graphs: bool = True

    @classmethod
    def of(cls, model: nn.Module) -> "Ranks":
        if not dist.is_available() or not dist.is_initialized():
            return cls([])
        modules = list(model.modules())
        weights: list[Any] = list(model.parameters())
        if engines := _instances(modules, "deepspeed", "DeepSpeedEngine"):
            return cls._among([engines[0].seq_data_parallel_group], keeps_graphs=False)
        if partitioned := [weight for weight in weights if hasattr(weight, "ds_process_group")]:
            return cls._among([partitioned[0].ds_process_group], keeps_graphs=False)
        if units := _instances(modules, "torch.distributed.fsdp", "FullyShardedDataParallel"):
            return cls._among([units[0].process_group, vars(units[0]).get("_inter_node_pg")], keeps_graphs=False)
        # Between calls, FSDP2 may have left a unit's weights gathered, which hides their mesh.
        sharded = [each.sharded_param for unit in _fsdp2_units(model) for each in _fsdp2_parameters(unit)[:1]]
        meshes = dict.fromkeys(weight.device_mesh for weight in (*sharded, *weights) if is_dtensor(weight))
        return cls._among([group for mesh in meshes for group in mesh.get_all_groups()])

    @classmethod
    def _among(cls, groups: list[Any], keeps_graphs: bool = True) -> "Ranks":
        return cls([group for group in dict.fromkeys(groups) if group is not None and group.size() > 1], keeps_graphs)

    def gather(self, value: _Value) -> list[_Value]:
        """Each rank's `value`."""
        by_rank = {dist.get_rank() if self.groups else 0: value}
        for group in self.groups:
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, by_rank, group)
            by_rank = {rank: each for part in parts for rank, each in part.items()}
        return [by_rank[rank] for rank in sorted(by_rank)]

    def first(self, value: _Value | None) -> _Value | None:
        """The same on every rank: that of the lowest which has one."""
        return next((each for each in self.gather(value) if each is not None), None)

    @property
    def can_catch_up(self) -> bool:
        return not self.groups or self.keeps_graphs

    @contextmanager
    def together(self, model: nn.Module) -> Iterator[None]:
        """Around a forward. If it raises on any rank, it raises the same kind of error on all."""
        if not self.groups:
            yield
            return
        own, told = None, None
        try:
            with self._catching_up(model):
                yield
        except Exception as error:
            if not self.can_catch_up and not isinstance(error, Contradiction):
                raise
            own, told = error, _for_other_ranks(error)
        if (first := self.first(told)) is not None:
            for unit in _fsdp2_units(model):  # the ranks have been left with different weights gathered
                unit.reshard()
            raise own if own is not None and first.args == told.args else first  # type: ignore[union-attr]

    @contextmanager
    def _catching_up(self, model: nn.Module) -> Iterator[None]:
        """If a forward on text raises, the gathers that other ranks wait for still come.

        Ranks that all raise at one place make the same gathers here, so they stay in step too.
        """
        units, entered = _fsdp2_units(model), set()
        with ExitStack() as stack:
            for unit in units:
                stack.enter_context(unit.register_forward_pre_hook(lambda unit, _: entered.add(unit._get_fsdp_state())))
            try:
                yield
            except Exception:
                for unit in _on_text(model, units):
                    if unit._get_fsdp_state() not in entered:
                        entered.add(unit._get_fsdp_state())
                        unit.unshard()
                        unit.reshard()
                raise


def _for_other_ranks(error: Exception) -> Exception:
    """Any other error may hold what cannot be pickled."""
    if isinstance(error, Unsupported):
        return Unsupported(str(error), error.at_best)
    if isinstance(error, Contradiction):
        return type(error)(str(error))
    kind = torch.OutOfMemoryError if isinstance(error, torch.OutOfMemoryError) else RuntimeError
    return kind(f"the model failed on rank {dist.get_rank()} with {type(error).__name__}: {error}")


def _fsdp2_units(model: nn.Module) -> list[Any]:
    return _instances(list(model.modules()), "torch.distributed.fsdp", "FSDPModule")


def _fsdp2_parameters(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [each for group in groups if group is not None for each in group.fsdp_params]


def _on_text(model: nn.Module, units: list[Any]) -> list[Any]:
    inner = wrappers.causal_lm(model)
    used = {*inner.get_decoder().modules(), inner.get_output_embeddings()}
    return [unit for unit in units if not used.isdisjoint(unit.modules())]


def _instances(modules: list[nn.Module], package: str, name: str) -> list[Any]:
    """A package that nobody has imported has wrapped nothing."""
    return [module for module in modules if isinstance(module, getattr(sys.modules.get(package), name, ()))]
