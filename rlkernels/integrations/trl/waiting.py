"""`WaitingTrainer`: a loop whose micro-batches wait for the last of their optimiser step, and then run together."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from accelerate import DistributedType
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers.distributed.fsdp import is_fsdp_managed_module
from trl.extras.profiling import profiling_context

from rlkernels.integrations.trl.base import Inputs, TrainerBase, overrides
from rlkernels.integrations.trl.prefill import shared_prefill
from rlkernels.models.api import depends_on_tokens_alone, drops_earlier_backwards

_logger = logging.getLogger(__package__)


class WaitingTrainer(TrainerBase):
    """For TRL's trainers that generate in their own process. Each adds `_update`."""

    _loss_methods: ClassVar[tuple[str, ...]]  # a subclass that has one of these expects to see each micro-batch
    _current_train_step_time: float

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._waiting: list[Inputs] = []
        self._told: set[str] = set()

    @property
    def _n_micro_batches(self) -> int:
        """Of this optimiser step."""
        return self.current_gradient_accumulation_steps if self.model.training else 1

    @property
    def _has_savings(self) -> bool:
        return getattr(self.args, "savings", True)

    def _peers(self) -> Any:
        """The ranks among which rollouts may move. Those of a tensor-parallel model must keep equal inputs."""
        is_split = getattr(self.accelerator.parallelism_config, "tp_enabled", False)
        return torch.distributed.group.WORLD if self.accelerator.num_processes > 1 and not is_split else None

    def _generate_single_turn(self, *args: Any, **keywords: Any) -> Any:
        is_own = not (self.use_vllm or getattr(self, "use_transformers_continuous_batching", False))
        with self.accelerator.autocast():
            shares = is_own and self._has_savings and depends_on_tokens_alone(self.model, self.accelerator.device)
        with shared_prefill(self.model) if shares else nullcontext():
            return super()._generate_single_turn(*args, **keywords)

    def _reason_against_waiting(self) -> str | None:
        """Why each micro-batch must have its backward in its own `training_step`."""
        if not self._has_savings:
            return "the savings are turned off"
        if name := next((name for name in self._loss_methods if overrides(self, name)), None):
            return f"{type(self).__name__} overrides {name}"
        if overrides(self, "training_step", only_later_bases=True):
            return f"a base of {type(self).__name__} that is listed after ours overrides training_step"
        if "lomo" in self.args.optim:
            return "LOMO changes the weights in each backward"
        if self.args.ddp_static_graph:
            return "ddp_static_graph needs one backward for each forward"
        # Accelerate tells DeepSpeed which backward is the last, which is enough unless the gradients are offloaded.
        engine = self.deepspeed if self.args.gradient_accumulation_steps == 1 else None
        if engine is not None and engine.zero_cpu_offload() and drops_earlier_backwards(engine):
            return "this version of DeepSpeed can keep only the last of a step's offloaded gradients"
        return None

    def _tell(self, reason: str) -> None:
        if reason not in self._told and self._has_savings and self.accelerator.is_main_process:
            self._told.add(reason)
            message = (
                "Micro-batches run one by one, so they share no prompt, and token_budget and score_all do not apply"
            )
            _logger.warning("%s: %s", message, reason)

    def get_batch_samples(self, *args: Any, **keywords: Any) -> Any:
        self._waiting = []  # a callback may have ended the last step before its update
        return super().get_batch_samples(*args, **keywords)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Each micro-batch waits for the step's last, which runs them all and returns the sum of their losses."""
        if (reason := self._reason_against_waiting()) is not None:
            self._tell(reason)
            return super().training_step(model, inputs, num_items_in_batch)
        start, loss = time.perf_counter(), torch.zeros((), device=self.args.device)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # a schedule-free one has modes
            self.optimizer.train()
        self._waiting.append(self._prepare_inputs(inputs))
        if self.accelerator.sync_gradients:
            batches, self._waiting, self._awaiting_drift = self._waiting, [], None
            if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
                clear_device_cache()
            with profiling_context(self, "compute_loss"):
                loss = self._update(model, batches).to(loss.device)
        self._step += 1
        self._current_train_step_time += time.perf_counter() - start
        if self._step % self.current_gradient_accumulation_steps == 0:
            self._metrics["train"]["step_time"].append(self._current_train_step_time)
            self._current_train_step_time = 0.0
        return loss

    def _update(self, model: nn.Module, batches: list[Inputs]) -> Tensor:
        """Adds the gradient of a step's micro-batches, logs their metrics, and returns the sum of their losses."""
        raise NotImplementedError

    def _backward(self, loss: Tensor) -> None:
        is_deepspeed = self.accelerator.distributed_type == DistributedType.DEEPSPEED
        self.accelerator.backward(loss, **({"scale_wrt_gas": False} if is_deepspeed else {}))

    @contextmanager
    def _before_last_backward(self, model: nn.Module) -> Iterator[None]:
        """As Transformers treats every micro-batch but the last: DeepSpeed takes no step, and FSDP reduces nothing."""
        accelerator = self.accelerator
        # Unreduced gradients take memory, which a run without accumulation has never needed.
        reduces_each = (
            self._n_micro_batches == 1
            or accelerator.distributed_type == DistributedType.DEEPSPEED
            or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        )
        is_sharded_at_load = self.is_distributed_loading_by_transformers and is_fsdp_managed_module(self.model)
        deferring = self._defer_fsdp_gradient_reduction if is_sharded_at_load else partial(accelerator.no_sync, model)
        accelerator.sync_gradients = False
        try:
            with nullcontext() if reduces_each else deferring():
                yield
        finally:
            accelerator.sync_gradients = True
